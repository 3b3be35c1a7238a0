"""Files that change during a run, a full disk under the cache, and too few descriptors."""

import os
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from harness import wait_until

COUNT, WIDTH = 60, 1024
ROWS = np.arange(COUNT, dtype="u1").repeat(WIDTH).reshape(COUNT, WIDTH)


def make(kind, folder):
    """A source whose sample n is ROWS[n % COUNT], and a file that some samples need."""
    rows, values, offsets = (folder / f"{name}.npy" for name in ["rows", "values", "offsets"])
    np.save(rows, ROWS)
    np.save(values, ROWS.ravel())
    np.save(offsets, np.arange(COUNT + 1) * WIDTH)
    if kind == "images":
        (folder / "images").mkdir()
        for n, row in enumerate(ROWS):
            row.tofile(folder / f"images/{n:02}.jpg")
        path = folder / f"images/{COUNT - 1}.jpg"
        return {"kind": "image_folder", "path": str(path.parent)}, path
    npy = {"kind": "npy", "fields": {"tokens": str(rows)}}
    ragged = {"kind": "ragged", "values": str(values), "offsets": str(offsets)}
    tokens = {"kind": "tokens", "path": str(values), "length": WIDTH}
    return {
        "npy": (npy, rows),
        "values": (ragged, values),
        "offsets": (ragged, offsets),
        "tokens": (tokens, values),
        "concat": ({"kind": "concat", "sources": [npy, ragged]}, values),
        "mix": ({"kind": "mix", "sources": [tokens, npy]}, rows),
    }[kind]


def other_bytes(path):
    whole = path.read_bytes()
    return whole[:128] + b"\xff" * (len(whole) - 128)


def rewrite(path):
    with path.open("r+b") as file:
        file.write(other_bytes(path))


def replace(path):
    """With a file of the same size and time, as rsync would."""
    new, old = path.with_suffix(".new"), path.stat()
    new.write_bytes(other_bytes(path))
    os.utime(new, ns=(old.st_atime_ns, old.st_mtime_ns))
    new.replace(path)


CHANGES = {
    "cut": (lambda path: os.truncate(path, 200), "(cut short|changed)"),
    "rewrite": (rewrite, "changed"),
    "replace": (replace, "replaced"),
    "delete": (Path.unlink, "removed"),
}


def start(loader, source, **batch):
    batches = iter(loader({"source": source, "batch": {"size": 2, **batch}, "prefetch": 2}))
    next(batches)
    time.sleep(0.02)  # Past the tick of the file system's clock in which the loader attached.
    return batches


def read(batches):
    count = 0
    for batch in batches:
        rows = batch["image"] if "image" in batch else batch["tokens"]
        assert [bytes(row) for row in rows] == [bytes(row) for row in ROWS[batch.indices % COUNT]]
        count += batch.count
    return count


def assert_fails(batches, path, words):
    with pytest.raises(ringfeed.SampleError, match=f"{path}: the file was {words}"):
        read(batches)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["npy", "values", "offsets", "tokens", "concat", "mix", "images"])
def test_a_changed_file_is_an_error_and_never_wrong_bytes(daemon, loader, tmp_path, kind, change):
    (source, path), (do, words) = make(kind, tmp_path), CHANGES[change]
    batches, workers = start(loader, source), daemon.worker_pids(2)
    do(path)
    assert_fails(batches, path, words)
    assert daemon.worker_pids(2) == workers


@pytest.mark.parametrize("kind", ["npy", "values", "tokens", "mix", "images"])
def test_a_new_worker_does_not_take_the_new_file_for_the_old(serve, tmp_path, kind):
    daemon, (source, path) = serve("--workers", 1), make(kind, tmp_path)
    batches, (worker,) = start(daemon.loader, source), daemon.worker_pids(1)
    replace(path)
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: daemon.worker_pids(1) != [worker])
    assert_fails(batches, path, "replaced")


@pytest.mark.parametrize("change", CHANGES)
def test_a_sizes_file_is_not_read_after_the_attach(loader, tmp_path, change):
    (source, _), sizes = make("values", tmp_path), tmp_path / "sizes.npy"
    np.save(sizes, np.full(COUNT, WIDTH))
    batches = start(loader, {**source, "sizes": str(sizes)})
    CHANGES[change][0](sizes)
    assert read(batches) == COUNT - 2


def test_a_worker_with_no_descriptor_left_says_so(serve, tmp_path):
    daemon, (source, _) = serve("--workers", 1), make("images", tmp_path)
    batches = start(daemon.loader, source)
    # By now the rings have all their segments, each of which takes a descriptor to pass.
    for _ in range(10):
        next(batches)
    resource.prlimit(*daemon.worker_pids(1), resource.RLIMIT_NOFILE, (3, 3))
    with pytest.raises(ringfeed.SampleError, match=r"\.jpg: Too many open files"):
        read(batches)


def test_a_full_disk_under_the_cache_is_a_warning_and_leaves_no_file(serve, tmp_path, caplog):
    (cache := tmp_path / "cache").mkdir()
    mount = f'mount -t tmpfs -o size=4k full {cache} && XDG_CACHE_HOME={cache} exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs root, to mount a small file system")
    (images := tmp_path / "images").mkdir()
    for n in range(500):
        (images / f"{n}.pgm").write_bytes(b"P5 1 %d 255 abc" % (1 + n % 3))
    daemon = serve("--workers", 1, wrapper=wrapper)
    source = {"kind": "image_folder", "path": str(images)}
    stream = daemon.loader(
        {"source": source, "ops": [{"op": "decode_image"}], "batch": {"max_elements": 900}}
    )
    assert len(stream) > 1, "the lengths were measured"
    assert sum(batch.count for batch in stream) == 500
    assert "listings (No space left on device" in caplog.text
    assert "lengths (No space left on device" in daemon.log.read_text()
    left = Path(f"/proc/{daemon.process.pid}/root{cache}").rglob("*")
    assert sorted(path.name for path in left) == ["lengths", "listings", "ringfeed"]
