"""Batches are views of shared memory, and a held one never changes or blocks the loader."""

import gc
import json
import os

import numpy as np
import pytest

from harness import is_shared, npy_spec, numbered, python, rings, wait_until

BOTH_PATHS = pytest.mark.parametrize("lengths", ["index", "on_load"])


@BOTH_PATHS
def test_every_batch_lies_in_a_few_reused_slots(loader, tmp_path, lengths):
    spec = npy_spec(tmp_path, {"size": 8, "lengths": lengths}, {"x": numbered(803, 30)}, prefetch=4)
    batches, addresses = loader(spec), set()
    for _ in range(2):
        for batch in batches:
            assert is_shared(batch["x"])
            assert batch["x"].flags.c_contiguous
            addresses.add(batch["x"].ctypes.data)
    assert all(address % 64 == 0 for address in addresses)
    assert len(addresses) <= 8
    assert batches.stats()["copied_batches"] == 0


@BOTH_PATHS
@pytest.mark.parametrize("prefetch", [1, 2, 4, None])
def test_batches_held_over_three_epochs_never_change(daemon, loader, tmp_path, prefetch, lengths):
    x = numbered(2000, 16)
    batch = {"size": 8, "lengths": lengths}
    batches = loader(npy_spec(tmp_path, batch, {"x": x}, shuffle=True, prefetch=prefetch))
    held = [(batch.indices, batch["x"][:, 1:]) for _ in range(3) for batch in batches]
    assert len(held) == 750
    assert any(is_shared(view) for _, view in held[:4]) == (prefetch != 1)
    assert daemon.status()["trainers"][-1]["used_bytes"] < x.nbytes * 2
    batches.close()
    list(loader(npy_spec(tmp_path, batch, {"other": -x})))
    for indices, view in held:
        np.testing.assert_array_equal(view, x[indices, 1:])


def test_a_lease_ends_when_the_last_view_dies(loader, tmp_path):
    batches = iter(loader(npy_spec(tmp_path, {"size": 2}, {"x": numbered(100, 4)}, prefetch=4)))
    views = [memoryview(next(batches)["x"][1].reshape(2, 2)) for _ in range(3)]
    assert not is_shared(next(batches)["x"])
    views.pop()
    assert is_shared(next(batches)["x"])


def test_keeping_labels_and_indices_holds_no_slot(loader, tmp_path):
    arrays = {"x": numbered(400, 100), "label": np.arange(400)}
    batches = loader(npy_spec(tmp_path, {"size": 4}, arrays, prefetch=4))
    kept = [(batch["label"], batch.indices) for batch in batches]
    assert batches.stats()["copied_batches"] == 0
    assert np.concatenate(kept, axis=1).tolist() == [list(range(400))] * 2


@BOTH_PATHS
def test_writing_into_a_batch_touches_no_other(loader, tmp_path, lengths):
    x = numbered(50, 3)
    batches = loader(npy_spec(tmp_path, {"size": 4, "lengths": lengths}, {"x": x}, prefetch=4))
    for _ in range(2):
        for batch in batches:
            np.testing.assert_array_equal(batch["x"], x[batch.indices])
            batch["x"] *= -1


def test_a_closed_loader_leaves_no_memory_or_descriptor(serve, tmp_path):
    daemon = serve("--workers", 2)
    spec = npy_spec(tmp_path, {"size": 500}, {"x": numbered(2000, 5000)})
    processes = ["self", daemon.process.pid, *daemon.worker_pids(2)]
    gc.collect()

    def holdings():
        return [(len(os.listdir(f"/proc/{pid}/fd")), len(rings(pid))) for pid in processes]

    before = holdings()
    for _ in range(3):
        next(iter(daemon.loader(spec)))
    wait_until(lambda: daemon.status()["memory"]["used_bytes"] == 0)
    wait_until(lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)))
    assert [mapped for _, mapped in holdings()[1:]] == [0, 0, 0]


FORK = """
import numpy as np
loader = ringfeed.Loader(json.loads(sys.argv[1]), socket=sys.argv[2])
batches = iter(loader)
first = next(batches)["x"]
if os.fork() == 0:
    try:
        next(batches)
    except ringfeed.DaemonError as error:
        print(error, flush=True)
    del first, batches, loader
    os._exit(0)
os.wait()
print(sum(batch.count for batch in batches), first.tolist())
"""


def test_a_forked_child_neither_takes_batches_nor_ends_leases(daemon, tmp_path):
    spec = npy_spec(tmp_path, {"size": 2}, {"x": np.arange(100)}, prefetch=4)
    output, _ = python(FORK, json.dumps(spec), daemon.socket).communicate()
    assert output.splitlines() == [
        "a loader cannot be used in a forked child; make one there instead",
        "98 [0, 1]",
    ]
