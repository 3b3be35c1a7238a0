"""A folder as an S3 bucket on loopback, quick enough to measure a loader against.

`python -m benches.bucket FOLDER DELAY_SECONDS` prints its endpoint and serves until it is ended.
Any bucket's name stands for the folder, and signatures are not checked.
"""

import contextlib
import os
import re
import socket
import socketserver
import sys
import time
from bisect import bisect_right
from email.utils import formatdate
from pathlib import Path
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

PAGE = 1000


def etag(stat: os.stat_result) -> str:
    return f'"{stat.st_ino:x}-{stat.st_size:x}-{stat.st_mtime_ns:x}"'


class Bucket(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, folder: Path, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), Connection)
        self.folder = folder.resolve()
        self.delay = delay
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"

    def keys(self, prefix: str, is_one_level: bool) -> list[str]:
        """In S3's order. A folder's ends with a slash."""
        found = []
        for folder, folders, files in os.walk(self.folder / prefix.rpartition("/")[0]):
            names = files + [f"{name}/" for name in folders if is_one_level]
            lead = f"{os.path.relpath(folder, self.folder)}/".removeprefix("./")
            found += [lead + name for name in names]
            if is_one_level:
                break
        return sorted(key for key in found if key.startswith(prefix))

    def listing(self, query: dict[str, str]) -> str:
        keys = self.keys(query.get("prefix", ""), "delimiter" in query)
        start = bisect_right(keys, bytes.fromhex(query.get("continuation-token", "")).decode())
        end = start + min(int(query.get("max-keys", PAGE)), PAGE)
        files, folders = "", ""
        for key in keys[start:end]:
            if key.endswith("/"):
                folders += f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
                continue
            stat = (self.folder / key).stat()
            modified = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(stat.st_mtime))
            files += (
                f"<Contents><Key>{escape(key)}</Key><Size>{stat.st_size}</Size>"
                f"<ETag>{etag(stat)}</ETag><LastModified>{modified}</LastModified></Contents>"
            )
        rest = f"<IsTruncated>{str(end < len(keys)).lower()}</IsTruncated>"
        if end < len(keys):
            rest += f"<NextContinuationToken>{keys[end - 1].encode().hex()}</NextContinuationToken>"
        return f"<ListBucketResult>{files}{folders}{rest}</ListBucketResult>"


class Connection(socketserver.StreamRequestHandler):
    server: Bucket
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            while line := self.rfile.readline():
                self.method, target, _ = line.decode().split(" ")
                headers = {}
                while header := self.rfile.readline().decode().strip():
                    name, _, value = header.partition(":")
                    headers[name.lower()] = value.strip()
                time.sleep(self.server.delay)
                self.answer(target, headers)

    def answer(self, target: str, headers: dict[str, str]) -> None:
        path, _, text = target.partition("?")
        key, query = unquote(path[1:].partition("/")[2]), dict(parse_qsl(text))
        if any(
            it.startswith("/") or ".." in it.split("/") for it in (key, query.get("prefix", ""))
        ):
            return self.refuse("400 Bad Request", "InvalidURI")
        if not key:
            return self.send("200 OK", self.server.listing(query))
        if not (self.server.folder / key).is_file():
            return self.refuse("404 Not Found", "NoSuchKey")
        with (self.server.folder / key).open("rb", buffering=0) as file:
            self.send_file(file.fileno(), headers)

    def send_file(self, file: int, headers: dict[str, str]) -> None:
        stat = os.fstat(file)
        if headers.get("if-match", etag(stat)) != etag(stat):
            return self.refuse("412 Precondition Failed", "PreconditionFailed")
        status, start, end = "200 OK", 0, stat.st_size
        more = f"ETag: {etag(stat)}\r\nLast-Modified: {formatdate(stat.st_mtime, usegmt=True)}\r\n"
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("range", "")):
            start, end = int(asked[1]), min(int(asked[2] or end) + 1, end)
            if start >= end:
                return self.refuse("416 Range Not Satisfiable", "InvalidRange")
            status = "206 Partial Content"
            more += f"Content-Range: bytes {start}-{end - 1}/{stat.st_size}\r\n"
        has_body = self.method != "HEAD" and start < end
        head = f"HTTP/1.1 {status}\r\n{more}Content-Length: {end - start}\r\n\r\n"
        self.connection.sendall(head.encode(), socket.MSG_MORE if has_body else 0)
        while has_body and start < end:
            if not (sent := os.sendfile(self.connection.fileno(), file, start, end - start)):
                raise ConnectionError("the file was cut short")
            start += sent

    def refuse(self, status: str, code: str) -> None:
        self.send(status, f"<Error><Code>{code}</Code></Error>")

    def send(self, status: str, text: str) -> None:
        body = text.encode()
        head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        self.connection.sendall(head if self.method == "HEAD" else head + body)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with Bucket(Path(sys.argv[1]), float(sys.argv[2])) as bucket:
        print(bucket.endpoint, flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            bucket.serve_forever()


if __name__ == "__main__":
    main()
