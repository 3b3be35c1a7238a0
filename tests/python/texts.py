"""Text files in the forms that people save, and what a stream makes of each row."""

import gzip

import pytest
import zstandard

import ringfeed
from shards import samples

BOM = "\ufeff"

# Each takes the text of a clean file. None may change its samples.
FORMS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: (BOM + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "crcrlf": lambda text: text.replace("\n", "\r\r\n").encode(),
    "blank": lambda text: ("\n" + text.replace("\n", "\n\n  \n")).encode(),
    "unended": lambda text: text.rstrip("\n").encode(),
    "dos": lambda text: text.encode() + b"\x1a",
    "joined": lambda text: (BOM + text.replace("\n", "\n" + BOM)).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: zstandard.compress(text.encode("utf-16")),
}


class Files:
    """Reads files of one kind that are made on the spot."""

    def __init__(self, kind, loader, folder):
        self.kind, self.loader, self.folder = kind, loader, folder
        self.count = 0

    def spec(self, *contents, size=64, **keys):
        self.count += 1
        (folder := self.folder / str(self.count)).mkdir()
        paths = [folder / f"{name}.{self.kind}" for name in "abcdefgh"[: len(contents)]]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        source = {"kind": self.kind, "path": [*map(str, paths)], **keys}
        return {"source": source, "batch": {"size": size}}

    def open(self, *contents, **keys):
        return self.loader(self.spec(*contents, **keys))

    def read(self, *contents, **keys):
        with self.open(*contents, **keys) as loader:
            return samples(loader)

    def column(self, name, *contents, **keys):
        return [sample[name] for sample in self.read(*contents, **keys)]

    def outcomes(self, *contents, **keys):
        """The samples that load, and the messages of those that fail."""
        good, bad = [], []
        with self.open(*contents, size=1, **keys) as loader:
            batches = iter(loader)
            while True:
                try:
                    good += samples([next(batches)])
                except ringfeed.SampleError as error:
                    bad.append(str(error))
                except StopIteration:
                    return good, bad

    def refusal(self, *contents, **keys):
        with pytest.raises(ringfeed.SpecError) as raised:
            self.open(*contents, **keys)
        return str(raised.value)


def assert_says(messages, *parts):
    """Each message has its own part, in order."""
    assert len(messages) == len(parts), messages
    for message, part in zip(messages, parts, strict=True):
        assert part in message
