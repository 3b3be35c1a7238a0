"""The JPEG index changes no byte, whatever becomes of it or of the files."""

import contextlib
import os
import zlib

import numpy as np
import pytest

import ringfeed
from pictures import encode, patched, picture
from servers import with_variables
from shards import tar_bytes

CROP = {"op": "random_resized_crop", "size": 32, "scale": [0.01, 1]}
CODINGS = [
    {},
    {"optimize": True},
    {"restart_marker_blocks": 1},
    {"restart_marker_blocks": 29, "optimize": True},
    {"restart_marker_rows": 2},
    {"progressive": True},
]


def jpegs():
    """Of every kind, each with an odd or an even size of its own."""
    kinds = [("L", 0), ("RGB", 0), ("RGB", 1), ("RGB", 2), ("CMYK", 0)]
    pairs = enumerate((kind, coding) for kind in kinds for coding in CODINGS)
    files = [
        encode(picture(151 + n, 203 - n, mode), "JPEG", quality=97, subsampling=sampling, **coding)
        for n, ((mode, sampling), coding) in pairs
    ]
    # Pillow does not write 4:4:0 or 4:1:1. These have as many blocks to an MCU as the originals.
    wide, square = (encode(picture(192, 192), "JPEG", quality=97, subsampling=n) for n in (1, 2))
    return [*files, patched(wide, 0xC0, 7, b"\x12"), patched(square, 0xC0, 7, b"\x41")]


def write(folder, files, kind="image_folder"):
    (folder / "class").mkdir(parents=True, exist_ok=True)
    named = [(f"{n:04}.jpg", file) for n, file in enumerate(files)]
    for name, data in [("0.tar", tar_bytes(named))] if kind == "tar" else named:
        (folder / "class" / name).write_bytes(data)
    source = {"kind": kind, "path": str(folder / "class" if kind == "tar" else folder)}
    ops = [{"op": "decode_image"}, CROP]
    return {"source": source, "shuffle": True, "ops": ops, "batch": {"size": 16}, "prefetch": 2}


def crops(daemon, spec, epochs=5):
    with daemon.loader(spec) as loader:
        batches = (batch for _ in range(epochs) for batch in loader)
        return [zlib.crc32(row) for batch in batches for row in next(iter(batch.values()))]


def index_files(daemon):
    return sorted(daemon.cache.glob("ringfeed/jpeg/*"))


@pytest.fixture
def plain(serve):
    daemon = serve("--workers", 2, wrapper=with_variables(RINGFEED_JPEG_INDEX=0))
    yield daemon
    assert index_files(daemon) == []


@pytest.fixture
def indexed(serve):
    return serve("--workers", 2)


@pytest.mark.parametrize("kind", ["image_folder", "tar"])
def test_ten_thousand_crops_are_the_same_with_the_index(plain, indexed, tmp_path, kind):
    files = jpegs()
    spec = write(tmp_path, files, kind)
    found = crops(indexed, spec, 320)
    assert (len(set(found)) > 10_000, found == crops(plain, spec, 320)) == (True, True)
    [index] = index_files(indexed)
    assert 0.005 < index.stat().st_size / sum(map(len, files)) < 0.03


def test_a_later_daemon_reads_the_index_and_adds_nothing(serve, indexed, tmp_path):
    spec = write(tmp_path, jpegs())
    spec["ops"][1] = {"op": "center_crop", "size": 40}
    due = crops(indexed, spec)
    [index] = index_files(indexed)
    before = index.read_bytes()
    later = serve("--workers", 2, wrapper=with_variables(XDG_CACHE_HOME=indexed.cache))
    assert (crops(later, spec), index_files(indexed), index.read_bytes()) == (due, [index], before)


def test_a_damaged_jpeg_gives_the_same_with_the_index(plain, indexed, tmp_path):
    random, files = np.random.default_rng(0), []
    for file in jpegs() * 3:
        start = random.integers(700, len(file) - 9)
        end = start + random.choice([0, 3, 3000])
        files.append(file[:start] + random.bytes(3) + file[min(end, len(file) - 2) :])
    files[0] = files[0][:-500]
    spec = write(tmp_path, files) | {"on_error": "skip"}
    found = crops(indexed, spec, 20)
    assert found == crops(plain, spec, 20)
    assert 60 * 20 < len(found) < len(files) * 20


def overwrite(path, data, at=0):
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        file.seek(at)
        file.write(data)


DAMAGE = {
    "emptied": lambda path, size: os.truncate(path, 0),
    "cut": lambda path, size: os.truncate(path, size // 2),
    "noise": lambda path, size: overwrite(path, np.random.default_rng(0).bytes(size)),
    "some bytes": lambda path, size: [overwrite(path, b"\x55", at) for at in range(3, size, 97)],
    "another's records": lambda path, size: overwrite(path, path.read_bytes()[8:256]),
    "removed": lambda path, size: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_index_gives_no_wrong_pixel_and_is_rebuilt(plain, indexed, tmp_path, damage):
    spec = write(tmp_path, jpegs())
    due = crops(plain, spec, 10)
    with indexed.loader(spec) as loader:
        found = [zlib.crc32(row) for _ in range(3) for batch in loader for row in batch["image"]]
        [index] = index_files(indexed)
        DAMAGE[damage](index, index.stat().st_size)
        found += [zlib.crc32(row) for _ in range(7) for batch in loader for row in batch["image"]]
    assert (found, crops(indexed, spec, 10)) == (due, due)
    # Each record that the table leads to is its own sample's again.
    words = np.frombuffer(index.read_bytes()[: 32 * 8], np.uint64).tolist()
    owners = {n: index.read_bytes()[at + 3 : at + 8] for n, at in enumerate(words)}
    assert sum(owner == n.to_bytes(5, "little") for n, owner in owners.items()) >= 16


def test_files_that_were_replaced_do_not_get_their_old_entries(plain, indexed, tmp_path):
    files = jpegs()
    crops(indexed, write(tmp_path, files))
    # The same sizes, and bits that no longer mean the same.
    changed = [file[:800] + bytes([file[800] // 2]) + file[801:] for file in files]
    for others in [changed, files[::-1]]:
        spec = write(tmp_path, others)
        assert crops(indexed, spec) == crops(plain, spec)
    assert len(index_files(indexed)) == 1


def test_the_index_keeps_to_its_limit_and_an_unused_one_makes_way(serve, plain, tmp_path):
    daemon = serve("--workers", 1, wrapper=with_variables(RINGFEED_JPEG_INDEX="16KiB"))
    one, other = (write(tmp_path / name, jpegs() * 4) for name in "ab")
    assert crops(daemon, one) == crops(plain, one)
    [first] = index_files(daemon)
    assert 8192 < first.stat().st_size <= 16384 + 4096
    assert "RINGFEED_JPEG_INDEX has no more room" in daemon.log.read_text()
    crops(daemon, other)
    assert first in index_files(daemon)
    os.utime(first, (0, 0))
    crops(daemon, other)
    [second] = index_files(daemon)
    assert (second != first, second.stat().st_size > 8192) == (True, True)


def test_an_index_that_is_removed_as_it_grows_is_begun_anew(serve, tmp_path):
    indexed = serve("--workers", 1, wrapper=with_variables(RINGFEED_JPEG_INDEX="1MiB"))
    with indexed.loader(write(tmp_path, jpegs() * 8)) as loader:
        for batch in loader:
            if batch.step == 0:
                index_files(indexed)[0].unlink()
    assert len(index_files(indexed)) == 1


def test_a_cache_folder_that_cannot_be_written_costs_only_a_warning(plain, indexed, tmp_path):
    (indexed.cache / "ringfeed").mkdir(parents=True, exist_ok=True)
    (indexed.cache / "ringfeed/jpeg").touch()
    spec = write(tmp_path, jpegs())
    assert crops(indexed, spec) == crops(plain, spec)
    assert "JPEGs get no index" in indexed.log.read_text()


def test_a_limit_that_is_no_size_is_refused(serve, tmp_path):
    daemon = serve("--workers", 1, wrapper=with_variables(RINGFEED_JPEG_INDEX="off"))
    with pytest.raises(ringfeed.SpecError, match="RINGFEED_JPEG_INDEX: expected a size"):
        daemon.loader(write(tmp_path, jpegs()[:1]))
