"""Copies to a GPU and the leases that they hold, with a real daemon and a GPU that is late."""

import collections
import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import ringfeed
from harness import npy_spec, numbered, rings, wait_until
from late_gpu import LateGpu
from ringfeed import _device_copy, _device_cuda
from ringfeed._device import deliver

X = numbered(240, 64)
Pair = collections.namedtuple("Pair", "left right")
EITHER = pytest.mark.parametrize("ahead", [True, False])


def threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ringfeed")]


@pytest.fixture
def gpu(monkeypatch):
    """The collector is off, so whatever is freed is in no cycle."""
    late = LateGpu()
    monkeypatch.setattr(_device_cuda, "Cuda", late)
    gc.disable()
    yield late
    gc.enable()
    late.may_run.set()
    assert late.faults == []


@pytest.fixture
def spec(tmp_path):
    return npy_spec(tmp_path, {"size": 4}, {"x": X}, prefetch=4)


def on_gpu(loader, spec):
    return loader(spec, framework="torch", device="cuda")


def fill_ring(daemon, slots=4):
    wait_until(lambda: daemon.status()["trainers"][-1]["slots_ready"] == slots)


WAYS = {
    "device": on_gpu,
    "deliver": lambda loader, spec: deliver(tensors(loader, spec), "cuda", False),
    "inline": lambda loader, spec: deliver(tensors(loader, spec), "cuda", False, ahead=False),
    "to": lambda loader, spec: (b.to("cuda", non_blocking=True) for b in loader(spec)),
}


def tensors(loader, spec):
    return map(dict, loader(spec, framework="torch"))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("holds", [True, False])
def test_a_slot_is_not_reused_before_a_pending_copy_ends(
    gpu, loader, spec, monkeypatch, way, holds
):
    if not holds:
        # This shows that the test can fail: with no hold, the same loop gets other rows.
        monkeypatch.setattr(_device_copy.Transfer, "_hold", lambda *_: None)
    if way == "to":
        gpu.may_run.clear()
    # The rows that a slot held when it was handed out are read only once the ring has gone round.
    batches = iter(WAYS[way](loader, spec))
    copies = [next(batches)["x"] for _ in range(3 if way == "to" else 60)]
    if way == "to":
        monkeypatch.setattr(ringfeed.Batch, "to", lambda batch, *_, **__: batch)
        # Short of the next epoch, whose first batches have the same rows.
        for _ in range(30):
            next(batches)
        assert gpu.pending() == 3
    gpu.may_run.set()
    gpu.run()
    assert np.array_equal(torch.cat(copies), X[: 4 * len(copies)]) == holds
    del batches
    wait_until(lambda: not threads())


def test_to_frees_the_slot_when_its_copy_ends_and_pins_nothing(gpu, daemon, spec):
    gc.collect()
    before = len(rings())
    gpu.may_run.clear()
    with daemon.loader(spec) as batches:
        batch = next(iter(batches)).to("cuda:1", non_blocking=True)
    assert len(rings()) == before + 1
    gpu.may_run.set()
    wait_until(lambda: len(rings()) == before)
    assert (batch["x"].tolist(), batch.count, gpu.registered) == (X[:4].tolist(), 4, [])


def test_copies_run_one_batch_ahead_unseen_by_the_counts(gpu, daemon, loader, tmp_path):
    spec = npy_spec(tmp_path, {"size": 4}, {"x": X[:12]}, prefetch=4)
    batches = on_gpu(loader, spec)
    epoch = iter(batches)
    fill_ring(daemon)
    assert (gpu.started, batches.epoch) == (0, 0)
    # The last batch of an epoch has none after it.
    for step, started in enumerate([2, 3, 3]):
        assert next(epoch).step == step
        assert (gpu.started, gpu.handed_over[-1]) == (started, (step + 1, 1))
        assert (batches.stats()["delivered"], batches.epoch) == (4 * step + 4, 0)
    assert (list(epoch), batches.epoch, gpu.pending()) == ([], 1, 0)


def test_a_batch_that_was_only_looked_at_is_never_counted_or_delivered(gpu, daemon, loader, spec):
    batches = on_gpu(loader, spec)
    fill_ring(daemon)
    old = iter(batches)
    next(old)
    assert gpu.started == 2
    batches.set_epoch(5)
    with pytest.raises(ringfeed.Error, match="ended by set_epoch"):
        next(old)
    next(iter(batches))
    rest = list(batches)
    assert [(batch.epoch, batch.step) for batch in rest] == [(6, step) for step in range(60)]
    assert np.array_equal(torch.cat([batch["x"] for batch in rest]), X)
    assert batches.stats()["delivered"] == 4 + 4 + 240


def test_looking_ahead_does_not_wait_for_a_slow_batch(gpu, serve, spec):
    daemon = serve("--workers", 1)
    with on_gpu(daemon.loader, spec) as batches:
        fill_ring(daemon)
        os.kill(daemon.process.pid, signal.SIGSTOP)
        try:
            epoch = iter(batches)
            assert [next(epoch).step for _ in range(4)] == [0, 1, 2, 3]
        finally:
            os.kill(daemon.process.pid, signal.SIGCONT)
        assert [batch.step for batch in epoch] == list(range(4, 60))


def test_a_bad_sample_is_raised_at_its_own_batch(gpu, daemon, loader, tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(12):
        Image.new("L", (8, 8), number).save(tmp_path / "a" / f"{number:02}.png")
    (tmp_path / "a" / "05.png").write_bytes(b"")
    source = {"kind": "image_folder", "path": tmp_path}
    batches = on_gpu(
        loader, {"source": source, "ops": [{"op": "decode_image"}], "batch": {"size": 4}}
    )
    wait_until(lambda: daemon.status()["trainers"][-1]["epoch"] > 0)
    epoch = iter(batches)
    assert (next(epoch).step, batches.stats()["failed"]) == (0, 0)
    with pytest.raises(ringfeed.SampleError, match=r"05\.png"):
        next(epoch)
    assert [batch["image"][:, 0, 0, 0].tolist() for batch in list(epoch)] == [[8, 9, 10, 11]]
    assert (batches.stats()["delivered"], batches.stats()["failed"]) == (8, 4)


def test_a_copy_that_fails_is_raised_at_its_own_batch(gpu, daemon, loader, spec):
    epoch = iter(on_gpu(loader, spec))
    fill_ring(daemon)
    gpu.failing = {2, 3}
    assert next(epoch).step == 0
    with pytest.raises(torch.OutOfMemoryError):
        next(epoch)
    assert np.array_equal(torch.cat([batch["x"] for batch in list(epoch)]), X[8:])


@pytest.mark.parametrize("prefetch", [1, 2, 3, 4])
def test_a_short_ring_never_blocks_the_loop(gpu, loader, spec, prefetch):
    batches = on_gpu(loader, {**spec, "prefetch": prefetch})
    assert np.array_equal(torch.cat([batch["x"] for batch in list(batches)]), X)
    assert batches.stats()["copied_batches"] == (60 if prefetch == 1 else 0)


@pytest.mark.parametrize("end", ["close", "drop"])
def test_a_ring_is_pinned_once_and_unpinned_before_it_is_unmapped(gpu, daemon, tmp_path, end):
    gc.collect()
    before = len(rings())
    spec = npy_spec(tmp_path, {"size": 4}, {"x": X, "label": X[:, 0]}, prefetch=4)
    batches = on_gpu(daemon.loader, spec)
    kept = [batch for _ in range(3) for batch in batches]
    kept.append(next(iter(batches)))
    assert gpu.from_pinned == gpu.started >= 2 * 181
    assert sorted(gpu.registered) == sorted(gpu.pinned) != []
    if end == "close":
        batches.close()
    else:
        del batches
    assert (gpu.pinned, gpu.pending(), len(rings())) == ({}, 0, before)


def test_pinning_keeps_no_ring_that_the_daemon_has_taken_back(gpu, serve, tmp_path):
    daemon = serve("--workers", 1, "--memory", "16MiB")
    spec = npy_spec(tmp_path, {"size": 1}, {"x": numbered(24, 1 << 17)}, prefetch=24)
    with on_gpu(daemon.loader, spec) as batches:
        list(batches)
        list(batches)
        pinned = sum(map(len, gpu.pinned.values()))
        # Other streams make its part of the budget smaller.
        with daemon.loader(spec) as a, daemon.loader(spec) as b, daemon.loader(spec) as c:

            def has_shrunk():
                assert all(sum(1 for _ in loop) == 24 for loop in (a, b, c, batches))
                return sum(map(len, gpu.pinned.values())) < pinned

            wait_until(has_shrunk)


def test_a_ring_that_cannot_be_pinned_is_copied_from_with_one_warning(gpu, loader, spec, caplog):
    gpu.refusal = "out of memory"
    assert np.array_equal(torch.cat([batch["x"] for batch in list(on_gpu(loader, spec))]), X)
    assert caplog.text.count("cannot pin a ring") == 1
    assert len(gpu.registered) == len(set(gpu.registered))


class Opaque:
    """Moves itself in place, as transformers' `BatchEncoding` does."""

    def __init__(self, tensor):
        self.hidden = [tensor]

    def to(self, device):
        self.hidden = [self.hidden[0].to(device)]
        return self


@EITHER
@pytest.mark.parametrize("device", ["cuda", "meta"])
def test_deliver_keeps_the_nesting(gpu, device, ahead):
    gpu.device = torch.device("meta")
    gpu.copy = lambda tensor: tensor.to("meta")
    x = torch.ones(2)
    item = collections.OrderedDict(a=[x, (x, "text")], b=Pair(x, None), c=Opaque(x), d=range(2))
    (moved,) = deliver(iter([item]), device, False, ahead=ahead)
    kinds = [moved, moved["a"], moved["a"][1], moved["b"]]
    assert list(map(type, kinds)) == [collections.OrderedDict, list, tuple, Pair]
    found = moved["a"][0], moved["a"][1][0], moved["b"].left, moved["c"].hidden[0]
    assert all(tensor.is_meta for tensor in found)
    assert (moved["a"][1][1], moved["b"].right, moved["d"]) == ("text", None, range(2))
    assert item["a"][0] is x
    assert [count for _, count in gpu.handed_over] == ([4] if device == "cuda" else [])


def test_an_object_that_moves_itself_holds_its_slot_too(gpu, daemon, spec):
    gpu.device = torch.device("meta")
    gc.collect()
    before = len(rings())
    with daemon.loader(spec, framework="torch") as batches:
        source = [Opaque(next(iter(batches))["x"])]
        items = deliver(iter(source), "cuda", False, ahead=False)
        assert next(items).hidden[0].is_meta
    assert (len(gpu.pinned), len(rings())) == (1, before + 1)
    del items
    assert (len(gpu.pinned), len(rings())) == (0, before)


@EITHER
def test_a_ring_is_not_pinned_while_the_user_has_a_view_of_it(gpu, loader, spec, ahead):
    batches = loader(spec, framework="torch")
    items = ((b["x"], b["x"].numpy() if b.step >= 3 else "text") for b in batches)
    for step, (_, rest) in enumerate(deliver(items, "cuda", False, ahead=ahead)):
        assert isinstance(rest, str) or not gpu.pinned
        assert gpu.pinned or step >= 2
    assert (step, gpu.from_pinned) == (59, 4)


class Flaky:
    """Yields tensors of 0 to 4, but raises in place of 2."""

    def __init__(self):
        self.taken = 0
        self.threads = set()

    def __iter__(self):
        return self

    def __next__(self):
        self.taken += 1
        self.threads.add(threading.current_thread())
        if self.taken == 3:
            raise KeyError("two")
        if self.taken > 5:
            raise StopIteration
        return torch.tensor([self.taken - 1])


@pytest.fixture
def pinners(monkeypatch):
    """The threads that have pinned a tensor."""
    seen = set()

    def pin(tensor):
        seen.add(threading.current_thread())
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    return seen


@EITHER
@pytest.mark.parametrize("device", ["cuda", None])
def test_deliver_goes_on_after_an_error(gpu, pinners, device, ahead):
    source = Flaky()
    items = deliver(source, device, True, ahead=ahead)
    assert source.taken == 0
    first = [next(items), next(items)]
    with pytest.raises(KeyError, match="two"):
        next(items)
    assert torch.cat([*first, *items]).tolist() == [0, 1, 3, 4]
    assert (list(items), threads(), gpu.registered) == ([], [], [])
    assert (threading.current_thread() in source.threads) != ahead
    assert pinners == (set() if device else source.threads)


@pytest.mark.parametrize("device", ["cuda", None])
@pytest.mark.parametrize("taken", [0, 1, 2])
def test_dropping_the_iterator_frees_everything(gpu, pinners, device, taken):
    source = Flaky()
    items = deliver(source, device, True)
    for _ in range(taken):
        next(items)
    # After two, the item that waits is an error.
    wait_until(lambda: source.taken == (taken + 1 if taken else 0))  # noqa: F821
    alive = weakref.ref(source)
    del source, items
    assert (alive(), threads(), gpu.pending()) == (None, [], 0)


def test_deliver_does_not_wait_for_a_slow_item(gpu):
    release = threading.Event()

    def slow():
        yield torch.ones(1)
        release.wait()
        yield torch.ones(1)

    items = deliver(slow(), "cuda", False)
    next(items)
    release.set()
    assert len(list(items)) == 1


def test_without_a_gpu_nothing_is_pinned(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    items = Flaky()
    assert deliver(items, "cpu", False) is items
    with pytest.warns(UserWarning, match="no GPU"):
        assert deliver(items, None, True) is items
