"""Many streams on one daemon: shares of the workers, and one memory budget."""

import subprocess
from unittest.mock import ANY

import numpy as np
import pytest
from PIL import Image

import ringfeed
from harness import is_shared, npy_spec, numbered, wait_until

BOTH_PATHS = pytest.mark.parametrize("lengths", ["index", "on_load"])
MIB = 1 << 20


def megabyte_rows(folder, count, size, lengths="index", **keys):
    batch = {"size": size, "lengths": lengths}
    return npy_spec(folder, batch, {"x": numbered(count, MIB // 4)}, **keys)


def firsts(batches):
    return [int(first) // (MIB // 4) for batch in batches for first in batch["x"][:, 0]]


@BOTH_PATHS
def test_a_stalled_trainer_takes_nothing_from_another_stream(serve, tmp_path, lengths):
    daemon = serve("--workers", 1)
    spec = npy_spec(
        tmp_path, {"size": 10, "lengths": lengths}, {"x": numbered(5000, 8)}, prefetch=4
    )
    stalled = iter(daemon.loader(spec))
    held = [next(stalled), next(stalled)]
    wait_until(lambda: daemon.status()["trainers"][0]["slots_ready"] == 4)
    before = daemon.status()["trainers"][0] | {"attached_seconds": ANY}

    other = daemon.loader(spec)
    assert sum(batch.count for _ in range(3) for batch in other) == 15000
    # Not a moment of the only worker went to the stalled stream meanwhile.
    assert daemon.status()["trainers"][0] == before
    assert [batch.step for batch in [*held, *stalled]] == list(range(500))


def test_the_ranks_of_a_job_agree_on_the_samples_while_files_are_added(loader, tmp_path):
    (tmp_path / "a").mkdir()
    spec = {"source": {"kind": "image_folder", "path": tmp_path}, "batch": {"size": 1}}

    def add(names):
        for name in names:
            Image.new("L", (1, 1)).save(tmp_path / "a" / f"{name}.png")

    add("ab")
    first = loader(spec, rank=0, world_size=2, job="one")
    add("cd")
    assert (len(first), len(loader(spec, rank=1, world_size=2, job="one"))) == (1, 1)
    assert len(loader(spec, rank=1, world_size=2, job="another")) == 2
    assert len(loader(spec, rank=0, world_size=2, job="one")) == 2


def test_a_rank_does_not_join_a_listing_that_its_peer_has_left_behind(loader, tmp_path, caplog):
    spec = {"source": {"kind": "image_folder", "path": tmp_path}, "batch": {"size": 1}}
    (tmp_path / "a.jpg").touch()
    loader(spec, rank=0, world_size=2, job="preview")
    for name in "bcd":
        (tmp_path / f"{name}.jpg").touch()
    assert [len(loader(spec, rank=rank, world_size=2, job="preview")) for rank in (0, 1)] == [2, 2]
    assert "this loader has 4 samples, and one of another rank has 1" in caplog.text


def test_a_held_small_batch_leaves_room_for_a_large_one(serve, tmp_path):
    for number in range(240):
        Image.new("RGB", (1200 if number == 200 else 60,) * 2).save(tmp_path / f"{number:03}.png")
    spec = {"source": {"kind": "image_folder", "path": tmp_path}, "batch": {"size": 1}}
    spec["ops"] = [{"op": "decode_image"}]
    assert sum(batch.count for batch in serve("--memory", "10MiB").loader(spec)) == 240


@BOTH_PATHS
def test_a_small_budget_shortens_the_prefetch(serve, tmp_path, lengths):
    daemon = serve("--memory", "9MiB")
    batches = daemon.loader(megabyte_rows(tmp_path, 22, 4, lengths, prefetch=16))
    held = [batch for _ in range(2) for batch in batches]
    assert firsts(held) == [*range(22)] * 2
    assert 0 < daemon.status()["memory"]["used_bytes"] <= 9 * MIB


def test_eight_ranks_fit_where_each_can_have_a_slot(serve, tmp_path):
    daemon = serve("--memory", "10MiB")
    spec = megabyte_rows(tmp_path, 24, 1, prefetch=8)
    ranks = [daemon.loader(spec, rank=rank, world_size=8) for rank in range(8)]
    assert firsts(batch for step in zip(*ranks, strict=True) for batch in step) == [*range(24)]


@BOTH_PATHS
def test_a_batch_larger_than_the_budget_is_refused_with_its_size(serve, tmp_path, lengths):
    needs = "10.0 MiB" if lengths == "index" else "20.0 MiB"
    with pytest.raises(
        ringfeed.DaemonError, match=f"needs at least {needs}.* is 8.0 MiB.*--memory"
    ):
        serve("--memory", "8MiB").loader(megabyte_rows(tmp_path, 10, 10, lengths))


def test_a_batch_that_turns_out_too_large_fails_alone(serve, tmp_path):
    (tmp_path / "a").mkdir()
    sizes = [1000, 1000, 3 * MIB, 3 * MIB, 1000, 3 * MIB, 1000, 1000]
    for number, size in enumerate(sizes):
        (tmp_path / "a" / f"{number}.jpg").write_bytes(bytes(size))
    spec = {"source": {"kind": "image_folder", "path": tmp_path}, "batch": {"size": 2}}
    batches = iter(serve("--memory", "7MiB").loader(spec))
    assert next(batches).step == 0
    with pytest.raises(ringfeed.DaemonError, match=r"needs at least 12\.0 MiB"):
        next(batches)
    assert [len(row) for batch in batches for row in batch["image"]] == sizes[4:]


def test_a_stream_that_finds_the_budget_taken_says_so_and_runs_once_it_is_free(serve, tmp_path):
    daemon = serve("--memory", "7MiB")
    spec = megabyte_rows(tmp_path, 8, 4)
    first, second = daemon.loader(spec), daemon.loader(spec)
    with pytest.raises(ringfeed.DaemonError, match=r"other streams have 4\.0 MiB"):
        next(iter(second))
    first.close()
    assert firsts(second) == [*range(8)]


def test_rings_are_not_bounded_by_a_64_mb_dev_shm(serve, tmp_path):
    unshare, mount = ["unshare", "--mount"], "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if subprocess.run(f"unshare --mount {mount}", shell=True).returncode != 0:
        pytest.skip("needs root, to mount a small /dev/shm")
    for fill in ["true", "head -c 64M /dev/zero > /dev/shm/full"]:
        daemon = serve(wrapper=[*unshare, "sh", "-c", f'{mount} && {fill} && exec "$@"', "sh"])
        batches = daemon.loader(megabyte_rows(tmp_path, 100, 40))
        assert is_shared(next(iter(batches))["x"])
        assert firsts(batches) == [*range(100)]
        assert daemon.status()["memory"]["used_bytes"] > 64 * MIB
        assert ("without a status page" in daemon.log.read_text()) == (fill != "true")


def test_many_streams_interleave(loader, tmp_path):
    specs = [
        npy_spec(tmp_path, {"size": 5, "lengths": lengths}, {f"x{n}": np.arange(100) * n})
        for n, lengths in enumerate(["index", "on_load"] * 16)
    ]
    for step, batches in enumerate(zip(*map(loader, specs), strict=True)):
        for n, batch in enumerate(batches):
            assert batch[f"x{n}"].tolist() == [n * row for row in range(5 * step, 5 * step + 5)]
