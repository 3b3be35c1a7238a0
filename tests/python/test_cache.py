"""`cache`: samples as they are before the first random op, kept in the daemon's memory."""

import contextlib
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ringfeed
from harness import npy_spec, numbered, wait_until
from streams import KINDS, epochs, gist, stream

MIB = 1 << 20
COUNT = 24
DECODE, FLIP = {"op": "decode_image"}, {"op": "random_hflip"}
CROP = {"op": "random_resized_crop", "size": 16}


@pytest.fixture
def daemon(serve):
    return serve("--workers", 2)


@pytest.fixture
def photos(tmp_path):
    """JPEGs of odd sizes and every subsampling. Decoded, each takes 15 to 20 KB."""
    random = np.random.default_rng(0)
    for number in range(COUNT):
        path = tmp_path / "photos" / "ab"[number % 2] / f"{number:02}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(61 + number % 5, 83 + number, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path, subsampling=number % 3)
    source = {"kind": "image_folder", "path": tmp_path / "photos"}
    keys = {"shuffle": True, "prefetch": 1, "cache": "64MiB"}
    return {"source": source, "ops": [DECODE, CROP, FLIP], "batch": {"size": 4}, **keys}


def run(daemon, spec, count=1, **keys):
    with daemon.loader(spec | keys) as loader:
        found = epochs(loader, count)
    wait_until(lambda: not daemon.status()["trainers"])
    return found


def caches(daemon):
    return daemon.status()["caches"]


def taken(daemon):
    """The memory that the caches' files really take."""
    size = 0
    for fd in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            size += 512 * fd.stat().st_blocks * ("ringfeed-cache" in os.readlink(fd))
    return size


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_stream_has_the_same_bytes(daemon, tmp_path, kind):
    spec = stream(kind, tmp_path)
    assert run(daemon, spec, 3, cache="1MiB") == run(daemon, spec, 3)
    assert caches(daemon)[0]["hits"] > 0


@pytest.mark.parametrize("size", ["64MiB", "200KiB"])
@pytest.mark.parametrize(
    "ops",
    [
        [DECODE, CROP, FLIP, {"op": "channels_first"}, {"op": "normalize", "mean": 0.5, "std": 2}],
        [DECODE, {"op": "resize", "size": 55}, {"op": "random_crop", "size": 20, "padding": 3}],
        [DECODE, {"op": "channels_first"}, CROP],
        [{**DECODE, "draft": True}, CROP, {"op": "random_erasing"}],
        [{**DECODE, "draft": True}, {"op": "resize", "size": [25, 30]}, {"op": "random_erasing"}],
        [
            {**DECODE, "output": "whole"},
            {**CROP, "output": "part"},
            {"op": "keep", "fields": ["whole", "part"]},
        ],
        [DECODE, {"op": "filter", "max_length": 63}, CROP],
        [DECODE, {"op": "center_crop", "size": 60}],
    ],
)
def test_images_have_the_same_bytes_in_a_full_cache_too(daemon, photos, ops, size):
    spec = photos | {"ops": ops}
    assert run(daemon, spec, 3, cache=size) == run(daemon, spec, 3, cache=0)
    assert caches(daemon)[0]["hits"] > 0


def test_later_epochs_read_no_file(daemon, photos, tmp_path):
    due = run(daemon, photos, 3, cache=0)
    with daemon.loader(photos) as loader:
        first = epochs(loader)
        for path in tmp_path.glob("photos/*/*"):
            path.unlink()
        assert first + epochs(loader, 2) == due
        stages = lambda: {it["name"] for it in daemon.status()["trainers"][0]["stages"]}  # noqa: E731
        assert stages() == {"source", "decode_image", "cache", "random_resized_crop + random_hflip"}


def test_it_is_kept_for_later_jobs_with_the_same_source_and_leading_ops(daemon, photos):
    run(daemon, photos)
    (before,) = caches(daemon)
    assert (before["trainers"], before["misses"]) == (0, COUNT)
    other = photos | {"ops": [DECODE, FLIP, {**CROP, "size": 9}], "seed": 3, "batch": {"size": 5}}
    assert run(daemon, other) == run(daemon, other, cache=0)
    (after,) = caches(daemon)
    assert (after["misses"], after["hits"] - before["hits"] >= COUNT) == (COUNT, True)
    run(daemon, photos, ops=[{**DECODE, "mode": "L"}, CROP])
    assert len(caches(daemon)) == 2


def test_a_changed_file_is_never_served_from_an_earlier_job_s_cache(daemon, photos, tmp_path):
    before = run(daemon, photos)
    path = tmp_path / "photos/b/07.jpg"
    times, data = path.stat(), bytearray(path.read_bytes())
    # A quantisation step, so that the size stays.
    data[data.index(b"\xff\xdb") + 5] += 9
    path.write_bytes(data)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert run(daemon, photos) == run(daemon, photos, cache=0) != before


def test_a_full_cache_keeps_what_it_has(daemon, photos):
    def hits(epoch):
        before = sum(cache["hits"] for cache in caches(daemon))
        with daemon.loader(photos | {"cache": "200KiB", "seed": epoch}) as loader:
            epochs(loader, 4)
        return caches(daemon)[0]["hits"] - before

    hits(0)
    # Ten or more of the 24 fit.
    assert hits(1) >= 4 * 10
    assert 150 << 10 < taken(daemon) <= caches(daemon)[0]["used_bytes"] <= 200 << 10


@pytest.fixture
def rows(tmp_path):
    """16 MiB."""
    return npy_spec(tmp_path, {"size": 2}, {"x": numbered(256, 16384)}, prefetch=2, cache="1GiB")


def test_rings_come_before_caches_in_the_budget(serve, rows):
    daemon = serve("--workers", 2, "--memory", "8MiB")
    large = {"batch": {"size": 100}, "cache": 0}
    due, due_large = run(daemon, rows, 3, cache=0), run(daemon, rows, **large)
    with daemon.loader(rows) as loader:
        found = epochs(loader)
        assert 5 * MIB < taken(daemon) <= 7 * MIB
        with daemon.loader(rows | large) as greedy:
            assert epochs(greedy) == due_large
            wait_until(lambda: taken(daemon) < 2 * MIB)
            assert daemon.status()["memory"]["used_bytes"] <= 8 * MIB
            found += epochs(loader)
        assert found + epochs(loader) == due
        assert taken(daemon) > 4 * MIB


def test_a_cache_in_use_displaces_one_that_is_not(serve, rows):
    daemon = serve("--workers", 2, "--memory", "24MiB")
    run(daemon, rows)
    (first,) = caches(daemon)
    run(daemon, rows, 2, ops=[{"op": "cast", "dtype": "float32"}])
    (second,) = caches(daemon)
    assert (first["id"] != second["id"], second["used_bytes"] > 16 * MIB) == (True, True)


def test_workers_that_are_killed_while_they_fill_it_change_nothing(daemon, rows):
    due, found = run(daemon, rows, 2, cache=0), []
    with daemon.loader(rows | {"prefetch": 16}) as loader:
        for batch in loader:
            found.append(gist(batch))
            if batch.step % 30 == 0:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(daemon.worker_pids(2)[0], signal.SIGKILL)
        assert found + epochs(loader) == due


def test_a_bad_sample_fails_in_every_epoch(daemon, photos, tmp_path):
    (tmp_path / "photos/a/04.jpg").write_bytes(b"")
    spec = photos | {"on_error": "skip"}
    assert run(daemon, spec, 3) == run(daemon, spec, 3, cache=0)
    with pytest.raises(ringfeed.SampleError, match=r"04\.jpg"):
        run(daemon, photos)


@pytest.mark.parametrize("keys", [{}, {"deterministic": True, "version": 1}])
def test_a_function_is_cached_only_if_it_is_deterministic(daemon, tmp_path, keys):
    def noted(sample, log):
        with open(log, "a") as file:
            file.write("+")
        return None if sample["x"] % 5 == 0 else {"x": sample["x"] * 2}

    log = tmp_path / "log"
    step = {"op": "python", "fn": noted, "args": {"log": str(log)}, "workers": 1, **keys}
    spec = npy_spec(tmp_path, {"size": 4}, {"x": np.arange(40)}, ops=[step], prefetch=1)
    due = run(daemon, spec, 3)
    assert run(daemon, spec, 3, cache="1MiB") == due
    log.write_text("")
    assert run(daemon, spec, 3, cache="1MiB") == due
    # Every attach makes a few calls, to find the fields.
    assert (len(log.read_text()) < 80) == bool(keys)


def test_a_cache_too_small_for_its_table_is_a_warning(daemon, rows, caplog):
    assert run(daemon, rows, cache=1000) == run(daemon, rows, cache=0)
    assert ("nothing is cached" in caplog.text, caches(daemon)) == (True, [])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cache": True}, 'cache: expected a size such as "4GiB"'),
        ({"source": {"kind": "command", "command": ["true"]}}, "cache: cannot go with"),
    ],
)
def test_refusals(loader, rows, keys, message):
    with pytest.raises(ringfeed.SpecError, match=message):
        loader(rows | keys)
