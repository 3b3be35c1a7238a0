"""Servers on loopback for tests of URLs, and data to put on them."""

import contextlib
import http.client
import http.server
import itertools
import logging
import runpy
import sys
import tarfile
import threading
import time
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from shards import add_member

Bucket = runpy.run_path(str(Path(__file__).parents[2] / "benches/bucket.py"))["Bucket"]


@contextlib.contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, *args):
        # Clients hang up on purpose.
        if not isinstance(sys.exception(), OSError):
            super().handle_error(*args)


class Moto:
    """moto's S3 server, with the bucket `data`."""

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self.server.start()
        self.endpoint = "http://{}:{}".format(*self.server.get_host_and_port())
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.backend.create_bucket("data", "us-east-1")

    def put(self, key, data):
        return self.backend.put_object("data", key, data)

    def upload(self, folder):
        """Copies a folder, with a marker for each folder in it, and returns its URL."""
        for path in [folder, *folder.rglob("*")]:
            key = str(path.relative_to(folder.parent))
            self.put(*((f"{key}/", b"") if path.is_dir() else (key, path.read_bytes())))
        return f"s3://data/{folder.name}"


@dataclass
class Exchange:
    """A request and its answer, which a rule may change."""

    number: int
    target: str
    asked: dict
    status: int = 0
    headers: dict = None
    body: bytes = b""
    # "cut" or "stall" after half of the body, or "trickle".
    fault: str = ""

    def refuse(self, status, code="", **headers):
        self.status, self.headers = status, {k.replace("_", "-"): v for k, v in headers.items()}
        self.body = f"<Error><Code>{code}</Code>{self.target} {self.asked}</Error>".encode()


class Proxy(Server):
    """Passes requests on to `upstream`, and each exchange through `rule`."""

    def __init__(self, upstream=None):
        super().__init__(Relay)
        self.reset(upstream)

    def reset(self, upstream):
        self.upstream, self.rule, self.log = upstream, lambda _: None, []

    def bytes_sent(self):
        return sum(size for _, _, size in self.log)


class Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        proxy, asked = self.server, {name.lower(): value for name, value in self.headers.items()}
        log, rule = proxy.log, proxy.rule
        with contextlib.closing(http.client.HTTPConnection(urlsplit(proxy.upstream).netloc)) as up:
            up.request("GET", self.path, headers=asked)
            answer = up.getresponse()
            headers = {name.lower(): value for name, value in answer.getheaders()}
            it = Exchange(len(log), self.path, asked, answer.status, headers, answer.read())
        log.append((it.target, asked, len(it.body)))
        for name in ["content-length", "connection", "transfer-encoding"]:
            headers.pop(name, None)
        rule(it)
        self.send_response_only(it.status)
        for name, value in {"content-length": len(it.body), **it.headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.close_connection = bool(it.fault) or "content-length" in it.headers
        self.wfile.write(it.body[: len(it.body) // 2] if it.fault else it.body)
        if it.fault == "stall":
            self.rfile.read(1)
        for at in range(len(it.body) // 2, len(it.body)) if it.fault == "trickle" else []:
            time.sleep(0.02)
            self.wfile.write(it.body[at : at + 1])


def mischief():
    """A rule under which each request fails twice, each time in the next of several ways."""
    faults = ["503", "cut", "429", "short", "500", "stall", "cut", "trickle", "503"]
    turns, tries = itertools.cycle(faults), Counter()

    def rule(it):
        # A request that goes on from where it was cut off ends where it did.
        request = it.target, it.asked.get("range", "").partition("-")[2]
        tries[request] += 1
        fault = next(turns) if tries[request] <= 2 else ""
        rule.seen.add(fault)
        if fault.isdigit():
            it.refuse(int(fault), "SlowDown")
        elif fault == "short" and it.status == 206:
            it.body = it.body[: len(it.body) // 2]
        elif fault != "short":
            it.fault = fault

    rule.seen, rule.all = {""}, {"", *faults}
    return rule


def write_tar(path, count, size, seed=0):
    random = np.random.default_rng([seed, zlib.crc32(path.name.encode())])
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"mode": "w:gz", "compresslevel": 1} if path.suffix == ".gz" else {"mode": "w"}
    with tarfile.open(path, format=tarfile.USTAR_FORMAT, **options) as tar:
        for at in range(count):
            for extension, data in [("bin", random.bytes(size)), ("cls", b"%d" % at)]:
                add_member(tar, f"{at:05}.{extension}", data)


def spec(kind, path, size=8, **keys):
    return {"source": {"kind": kind, "path": str(path)}, "batch": {"size": size}, **keys}


def gist(batch):
    def digest(value):
        if isinstance(value, np.ndarray):
            return zlib.crc32(np.ascontiguousarray(value))
        return [zlib.crc32(it) if isinstance(it, bytes) else it for it in value]

    return batch.indices.tolist(), {name: digest(value) for name, value in batch.items()}


def read(daemon, spec, epochs=1):
    with daemon.loader(spec) as loader:
        batches = [gist(batch) for _ in range(epochs) for batch in loader]
    assert batches
    return batches


def with_variables(**variables):
    """The `wrapper` of a daemon that has them."""
    return ["env", *(f"{name}={value}" for name, value in variables.items())]
