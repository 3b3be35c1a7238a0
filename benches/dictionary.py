"""Turns the entries of a real dictionary, Debian's `dict-gcide`, into sequences of token ids."""

import base64
import gzip
import re
from collections import defaultdict
from itertools import count

import numpy as np

from benches import debian

TOKEN = re.compile(rb"\w+|[^\w\s]")


def entries() -> list[bytes]:
    with debian.files("dict-gcide", "usr/share/dictd/gcide.*") as found:
        paths = {path.suffix: path for path in found}
        text = gzip.decompress(paths[".dz"].read_bytes())
        lines = paths[".index"].read_bytes().splitlines()
    # A line is a headword, an offset and a size. Several headwords can share one entry.
    spans = sorted({tuple(map(_number, line.split(b"\t")[1:3])) for line in lines})
    return [text[start : start + size] for start, size in spans]


def sequences(longest: int) -> list[np.ndarray]:
    """One for each entry, cut to `longest`. Ids start at 1, so that 0 is always padding."""
    ids: dict[bytes, int] = defaultdict(count(1).__next__)
    cut = (TOKEN.findall(entry)[:longest] for entry in entries())
    return [np.array([ids[token] for token in entry], np.int32) for entry in cut]


def _number(digits: bytes) -> int:
    """dictd writes numbers in the digits of Base64, where A is zero."""
    return int.from_bytes(base64.b64decode(digits.rjust(8, b"A")), "big")
