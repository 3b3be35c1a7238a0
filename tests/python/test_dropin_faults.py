"""The drop-in under exceptions, crashes and tight memory, and what it leaves behind."""

import ctypes
import gc
import os
import signal
import subprocess
import threading
import time
import traceback

import numpy as np
import pytest
import torch
from torch.utils import data

import ringfeed
from harness import is_alive, own_workers, parent, python, rings, wait_until
from torch_data import Made, Stream, assert_same, block, draws


@pytest.fixture
def dropin(daemon):
    return lambda *arguments, **options: ringfeed.DataLoader(
        *arguments, **{"num_workers": 2, "socket": daemon.socket, **options}
    )


def outcomes(loader):
    """Each batch, or the exception in its place."""
    loop, seen = iter(loader), []
    while True:
        try:
            seen.append(next(loop))
        except StopIteration:
            return seen
        except Exception as error:
            seen.append(error)


def shown(error):
    return "".join(traceback.format_exception(error))


def failing(at, act):
    def the_users_function(index):
        return act() if index == at else index

    return the_users_function


def throw(error):
    def act():
        raise error

    return act


class Fussy(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.detail = detail


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "error",
    [ValueError("bad"), KeyError("k"), FileNotFoundError(2, "gone", "a.jpg"), Fussy(3, detail=4)],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_comes_at_its_batch_with_its_type_traceback_and_index(dropin, error, workers):
    dataset = data.Subset(Made(failing(9, throw(error))), range(23))
    seen = outcomes(dropin(dataset, 4, num_workers=workers))
    assert [type(outcome) for outcome in seen] == [torch.Tensor] * 2 + [type(error)] + [
        torch.Tensor
    ] * 3
    assert "in the_users_function" in shown(seen[2])
    assert "the sample at index 9" in "".join(traceback.format_exception_only(seen[2]))
    for name in ("errno", "filename", "detail"):
        assert getattr(seen[2], name, None) == getattr(error, name, None)


def test_an_exception_that_cannot_be_pickled_keeps_as_much_as_it_can(dropin):
    class Local(LookupError):
        pass

    [locked] = outcomes(dropin(Made(failing(0, throw(Fussy(1, detail=threading.Lock()))), 1)))
    assert type(locked) is Fussy
    assert "the_users_function" in shown(locked)
    [local] = outcomes(dropin(Made(failing(0, throw(Local("why"))), 1)))
    assert type(local) is LookupError
    assert "Local: why" in str(local)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stop_iteration_in_a_dataset_does_not_end_the_epoch_in_silence(dropin, workers):
    seen = outcomes(dropin(Made(failing(1, throw(StopIteration())), 3), num_workers=workers))
    assert [type(outcome) for outcome in seen] == [torch.Tensor, RuntimeError, torch.Tensor]


@pytest.mark.parametrize(
    ("arguments", "where"),
    [
        ({"dataset": Made(int, 2), "worker_init_fn": lambda _: 1 / 0}, "starting worker 0"),
        ({"dataset": Made(int, 2), "collate_fn": lambda _: 1 / 0}, "batch of indices [0, 1]"),
        ({"dataset": Stream(failing(1, lambda: 1 / 0), 2)}, "item 1 of the iterable"),
    ],
)
def test_other_code_of_the_users_is_named_too(dropin, arguments, where):
    with pytest.raises(ZeroDivisionError) as raised:
        list(dropin(**arguments, batch_size=2))
    assert where in str(raised.value)


def test_an_iterable_that_raises_goes_on_as_in_torch(dropin):
    dataset = Stream(failing(5, throw(ValueError())), 12)
    ours, theirs = (
        [type(seen) if isinstance(seen, Exception) else seen for seen in outcomes(loader)]
        for loader in (dropin(dataset, 2), data.DataLoader(dataset, 2, num_workers=2))
    )
    assert_same(ours, theirs)


def test_a_batch_that_cannot_be_pickled_is_an_error(dropin):
    with pytest.raises(TypeError, match="cannot pickle"):
        list(dropin(Made(int), collate_fn=lambda _: threading.Lock()))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("odd", "kind", "words"),
    [
        (
            {"x": [torch.ones(3, 4)]},
            RuntimeError,
            "sample['x'][0] has shape [2, 4] in the sample at index 4, "
            "but has shape [3, 4] in the sample at index 6",
        ),
        (
            {"x": [np.ones((2, 4)), 1]},
            RuntimeError,
            "sample['x'] has length 1 in the sample at index 4, but has length 2",
        ),
        (
            {"y": 1},
            KeyError,
            "sample['x'] is in the sample at index 4, but not in the sample at index 6",
        ),
        ({"x": [None]}, TypeError, "but is of type NoneType in the sample at index 6"),
    ],
)
def test_samples_that_do_not_go_together_are_named(dropin, workers, odd, kind, words):
    dataset = Made(lambda index: odd if index == 6 else {"x": [torch.ones(2, 4)]}, 8)
    error = outcomes(dropin(dataset, 4, num_workers=workers))[1]
    assert type(error) is kind
    assert words in shown(error)


def test_arrays_of_other_shapes_are_named(dropin):
    with pytest.raises(RuntimeError, match=r"sample has shape \[0\] .* but has shape \[1\]"):
        list(dropin(Made(np.ones), 4))


@pytest.mark.parametrize(
    ("act", "how"),
    [(lambda: ctypes.string_at(0), "was killed by SIGSEGV"), (lambda: os._exit(3), "exit code 3")],
)
def test_a_crash_names_its_cause_and_its_sample_and_the_loop_goes_on(dropin, act, how):
    seen = outcomes(dropin(Made(failing(9, act)), 4))
    error = seen.pop(2)
    assert isinstance(error, ringfeed.SampleError)
    assert isinstance(error, RuntimeError)
    assert how in str(error)
    assert "the sample at index 9" in str(error)
    assert torch.cat(seen).tolist() == [*range(8), *range(12, 23)]


def test_a_crash_in_an_iterable_or_at_the_start_is_named(dropin):
    with pytest.raises(ringfeed.SampleError, match=r"item 5 of the iterable") as raised:
        list(dropin(Stream(failing(5, lambda: os._exit(0))), 2))
    assert "exit code 0" in str(raised.value)
    with pytest.raises(ringfeed.SampleError, match="SIGABRT"):
        list(dropin(Made(int), worker_init_fn=lambda _: os.abort()))


def test_killed_workers_change_no_byte_with_a_seed(serve):
    daemon = serve("--workers", 1)
    loader = ringfeed.DataLoader(
        Made(draws, 60), 4, True, num_workers=2, seed=1, socket=daemon.socket
    )
    seen = []
    for step, batch in enumerate(loader):
        seen.append(batch)
        if step in (1, 7):
            os.kill(own_workers(daemon, 2)[step % 2], signal.SIGKILL)
    assert_same(seen, list(ringfeed.DataLoader(Made(draws, 60), 4, True, seed=1)))


def test_a_slow_batch_times_out_and_still_comes(dropin, tmp_path):
    os.mkfifo(tmp_path / "gate")
    loop = iter(dropin(Made(lambda _: (tmp_path / "gate").read_text(), 1), timeout=0.2))
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        next(loop)
    (tmp_path / "gate").write_text("late")
    assert [outcome for outcome in outcomes(loop) if not isinstance(outcome, Exception)] == [
        ["late"]
    ]


def test_held_batches_never_change_and_never_block_a_small_budget(serve):
    daemon = serve("--workers", 1, "--memory", "2MiB")
    dataset = Made(lambda index: block(index, 1 + index * 997 % 50_000), 150)
    held = list(
        ringfeed.DataLoader(dataset, num_workers=2, prefetch_factor=8, socket=daemon.socket)
    )
    assert_same(held, list(data.DataLoader(dataset)))


def test_a_batch_over_the_budget_says_what_it_needs_and_the_loop_goes_on(serve):
    daemon = serve("--workers", 1, "--memory", "1MiB")
    dataset = Made(lambda index: torch.zeros(1 << 20 if index == 1 else 9), 4)
    seen = outcomes(ringfeed.DataLoader(dataset, num_workers=2, socket=daemon.socket))
    assert [type(outcome) is ringfeed.DaemonError for outcome in seen] == [
        False,
        True,
        False,
        False,
    ]
    assert "4.0 MiB" in str(seen[1])


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("end", ["drop", "close", "finish"])
def test_a_loader_leaves_no_process_or_memory(serve, end, persistent):
    daemon = serve("--workers", 1)
    gc.collect()
    mapped, descriptors = rings(), len(os.listdir("/proc/self/fd"))
    dataset = Made(lambda index: block(index, 100_000))
    loader = ringfeed.DataLoader(
        dataset, num_workers=2, persistent_workers=persistent, socket=daemon.socket
    )
    loop = iter(loader)
    kept = next(loop)
    pids = own_workers(daemon, 2)
    pids.append(parent(pids[0]))
    if end == "close":
        loader.close()
        loader.close()
        with pytest.raises(ringfeed.DaemonError, match="closed"):
            next(loop)
    if end == "finish":
        assert sum(1 for _ in loop) == 22
    if end == "drop" or (end == "finish" and persistent):
        del loader, loop
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    wait_until(lambda: daemon.status()["memory"]["used_bytes"] == 0)
    assert kept.equal(block(0, 1, 100_000))
    del kept
    loader = loop = None
    gc.collect()
    assert (rings(), len(os.listdir("/proc/self/fd"))) == (mapped, descriptors)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to open a mapping")
def test_rings_are_freed_though_a_later_template_has_them_mapped(dropin):
    # With one batch, no worker can still be writing to its slot.
    loop = iter(dropin(Made(lambda index: block(index, 1_000_000), 1)))
    address = next(loop).data_ptr()
    [ring] = [ring for ring in rings() if address in ring]
    later = iter(dropin(Made(int)))
    with open(f"/proc/self/map_files/{ring.start:x}-{ring.stop:x}", "rb") as memory:
        assert os.fstat(memory.fileno()).st_blocks > 0
        del loop
        wait_until(lambda: os.fstat(memory.fileno()).st_blocks == 0)
    assert len(list(later)) == 23


def test_workers_finish_their_batch_and_take_their_children_along(dropin, tmp_path):
    def load(index):
        with open(tmp_path / str(index), "w") as file:
            child = subprocess.Popen(["sleep", "99"])
            time.sleep(0.3 * index)
            print(child.pid, file=file)
        return index

    loop = iter(dropin(Made(load, 2)))
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    del loop
    pids = [int((tmp_path / name).read_text()) for name in "01"]
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_worker_that_is_stuck_is_killed_with_its_loader(serve):
    daemon = serve("--workers", 1)
    loop = iter(
        ringfeed.DataLoader(Made(lambda _: time.sleep(999)), num_workers=1, socket=daemon.socket)
    )
    [pid] = own_workers(daemon, 1)
    del loop
    assert not is_alive(pid)


def test_a_forked_child_starts_its_own_loop_and_leaves_its_parents_alone(serve):
    daemon = serve("--workers", 1)
    loader = ringfeed.DataLoader(
        Made(int), num_workers=1, persistent_workers=True, socket=daemon.socket
    )
    loop = iter(loader)
    next(loop)

    def in_child():
        with pytest.raises(ringfeed.DaemonError, match="forked child"):
            next(loop)
        assert len(list(loader)) == 23
        loader.close()

    child = torch.multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert torch.cat(list(loop)).tolist() == [*range(1, 23)]
    assert len(daemon.status()["trainers"]) == 1


TRAINER = """
class Slow:
    def __len__(self): return 99
    def __getitem__(self, index): return time.sleep(0.2 * index) or index
loop = iter(ringfeed.DataLoader(Slow(), num_workers=2, socket=sys.argv[1]))
try:
    print(int(next(loop)), flush=True)
    time.sleep(99)
except KeyboardInterrupt:
    print(int(next(loop)), int(next(loop)), flush=True)
time.sleep(99)
"""


def test_workers_survive_ctrl_c_and_die_with_their_trainer(serve):
    daemon = serve("--workers", 1)
    with python(TRAINER, daemon.socket, start_new_session=True, stderr=subprocess.PIPE) as trainer:
        try:
            assert trainer.stdout.readline() == "0\n"
            pids = own_workers(daemon, 2)
            pids.append(parent(pids[0]))
            os.killpg(trainer.pid, signal.SIGINT)
            assert trainer.stdout.readline() == "1 2\n"
        finally:
            trainer.kill()
        assert trainer.stderr.read() == ""
    wait_until(lambda: not any(map(is_alive, pids)))
    wait_until(lambda: daemon.status()["memory"]["used_bytes"] == 0)
