"""Files that are not in the page cache are requested before their turn."""

import ctypes
import json
import mmap
import os
from pathlib import Path

import pytest

from shards import tar_bytes

COUNT, SIZE = 300, 32768


def is_cached(path, offset):
    """Whether the page at `offset` is in memory. Asking does not read it."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        page, found = ctypes.c_void_p(start + offset // 4096 * 4096), ctypes.c_ubyte()
        assert ctypes.CDLL(None).mincore(page, ctypes.c_size_t(1), ctypes.byref(found)) == 0
    return bool(found.value & 1)


def evict(paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("kind", ["image_folder", "tar", "jsonl"])
def test_the_next_file_is_often_there_before_it_is_read(loader, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    Path("all/any").mkdir(parents=True)
    contents = [n.to_bytes(2, "big") * (SIZE // 2) for n in range(COUNT)]
    paths = [f"all/any/{n:03}.{'tar' if kind == 'tar' else 'jpg'}" for n in range(COUNT)]
    for path, data in zip(paths, contents, strict=True):
        Path(path).write_bytes(tar_bytes([("0.image", data)]) if kind == "tar" else data)
    Path("all.jsonl").write_text("".join(json.dumps({"image": path}) + "\n" for path in paths))
    evict(paths)
    if is_cached(paths[0], SIZE // 2):
        pytest.skip("needs a temporary folder that is on a disk")

    def look(sample):
        number = int.from_bytes(sample["image"][:2], "big")
        # Attaching has read some of them.
        if number == 10:
            evict(paths)
        return sample | {"next": is_cached(paths[(number + 1) % COUNT], SIZE // 2)}

    ops = [{"op": "load_file"}] * (kind == "jsonl") + [{"op": "python", "fn": look, "workers": 1}]
    path = {"image_folder": "all", "tar": "all/any", "jsonl": "all.jsonl"}[kind]
    source = {"kind": "concat", "sources": [{"kind": kind, "path": path}]}
    batches = [dict(it) for it in loader({"source": source, "ops": ops, "batch": {"size": 1}})]
    assert [batch["image"][0] for batch in batches] == contents
    assert sum(batch["next"][0] for batch in batches[20:]) > 10
