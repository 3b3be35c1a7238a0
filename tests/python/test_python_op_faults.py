"""The `python` op with wrong keys, wrong results, exceptions and crashes."""

import ctypes
import gc
import os
import re
import signal
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from harness import is_alive, npy_spec, python, rings, wait_until

MEASURED = {"deterministic": True, "version": 1}


@pytest.fixture
def spec(tmp_path, monkeypatch):
    """Makes specs of three batches, whose sample `i` is `{"i": i}` before the op."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    base = npy_spec(tmp_path, {"size": 4}, {"i": np.arange(12)})
    return lambda fn, **keys: {**base, "ops": [{"op": "python", "fn": fn, "workers": 2, **keys}]}


def descendants(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return {*children, *(other for child in children for other in descendants(child))}


@pytest.mark.parametrize(
    ("fn", "keys", "message"),
    [
        (
            dict,
            {"determinstic": True},
            '.determinstic: unknown key; the nearest is "deterministic"',
        ),
        (None, {}, ".fn: this key is required"),
        (3, {}, '.fn: expected a callable or "module:name", found 3'),
        ("os.getcwd", {}, '.fn: expected a callable or "module:name"'),
        ("os:nothing", {}, '.fn: cannot import "os:nothing" in the trainer: AttributeError'),
        ("os:sep", {}, '.fn: "os:sep" is of type str, which cannot be called'),
        (dict, {"args": [1]}, ".args: expected a dict of keyword arguments"),
        (dict, {"workers": 0}, ".workers: expected an integer from 1 to 1024"),
        (dict, {"version": [1]}, ".version: expected a string or a number"),
        (dict, {"field": "j"}, '.field: unknown value "j"; the nearest is "i"'),
        (dict, {"output": "i"}, '.output: there is a field "i" already'),
        (lambda s: None, {}, ": no sample is left after this op"),
        (lambda s: {"x": []}, {}, ': "x" is an empty list in the first 12 samples'),
        (lambda s: [s], {}, ": no sample came through. The first failure: ops[0], on sample 0"),
    ],
)
def test_a_wrong_op_is_refused_at_attach(loader, spec, fn, keys, message):
    before = descendants(os.getpid())
    with pytest.raises(ringfeed.SpecError, match=re.escape("ops[0]" + message)):
        loader(spec(fn, **keys))
    assert descendants(os.getpid()) <= before


def test_a_result_that_does_not_fit_fails_its_batch_and_says_why(loader, spec, tmp_path):
    usual = {"x": np.float32([1]), "n": 1}
    cycle = []
    cycle.append(cycle)
    wrong = [
        (
            {"x": np.float64([1])},
            '"x" is float64 of shape [1], but the first samples made it float32',
        ),
        ({"x": np.float32([[1]])}, '"x" is float32 of shape [1, 1], but'),
        ({"x": b"1"}, '"x" is undecoded bytes, but'),
        ({"x": [0.1]}, '"x" holds 0.1, but the first samples made it float32'),
        ({"n": 0.5}, '"n" holds 0.5, but the first samples made it int64'),
        ({"n": 2**63}, f'"n" holds {2**63}, but'),
        ({"n": 2**64}, '"n" holds an integer of more than 64 bits'),
        ({"n": []}, '"n" is an empty list, but the first samples made it int64 of shape []'),
        ({"n": None}, '"n" holds a value of type NoneType'),
        ({"x": [[1], [2, 3]]}, '"x" has lists of unequal lengths'),
        ({"x": [[], 1]}, '"x" has lists of unequal lengths'),
        ({"x": [1, []]}, '"x" has lists of unequal lengths'),
        ({"x": cycle}, '"x" cannot be read: RecursionError'),
        ({"x": np.array([1j])}, '"x" has the dtype complex128'),
        ({"x": np.array([None])}, '"x" has the dtype object'),
        ({"x": np.ma.array([1], mask=True)}, '"x" cannot be read: TypeError: a masked array'),
        ({"x": "\ud800"}, '"x" is a str that UTF-8 cannot hold'),
        ({"y": 1}, '"y" is a new field; return the keys of the first samples'),
        ({5: 1}, "fn returned the key 5"),
    ]
    results = [usual, *(usual | change for change, _ in wrong), {"n": 1}, {}, [usual], usual]
    messages = [*(message for _, message in wrong), '"x" is missing', "fn returned an empty dict"]
    messages.append("fn returned a value of type list; return a dict, or None")
    ops = spec(lambda s: results[s["i"]])["ops"]
    batches = iter(loader(npy_spec(tmp_path, {"size": 1}, {"i": np.arange(len(results))}, ops=ops)))
    assert next(batches).indices.tolist() == [0]
    for sample, message in enumerate(messages, 1):
        pattern = rf"sample {sample} \(row {sample} of .*\): {re.escape(message)}"
        with pytest.raises(ringfeed.SampleError, match=pattern):
            next(batches)
    assert next(batches).indices.tolist() == [len(results) - 1]


class OwnError(Exception):
    pass


def raise_on(sample, bad, kind=OwnError):
    if sample["i"] in bad:
        raise kind("no good")
    return sample


@pytest.mark.parametrize("keys", [{}, MEASURED], ids=["on_load", "index"])
@pytest.mark.parametrize("bad", [0, 6, 11])
def test_an_exception_arrives_at_its_batch(loader, spec, bad, keys):
    own = spec(raise_on, args={"bad": [bad]}, **keys)
    batches = iter(loader({**own, "ops": [*own["ops"], {"op": "cast", "dtype": "int8"}]}))
    before = [next(batches) for _ in range(bad // 4)]
    with pytest.raises(OwnError, match=rf"(?s)no good.*sample {bad} .* in ops\[0\]") as caught:
        next(batches)
    assert "in raise_on" in "".join(traceback.format_exception(caught.value))
    rest = [i for batch in [*before, *batches] for i in batch["i"]]
    assert rest == [i for i in range(12) if i != bad]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_failures_up_to_the_end_all_arrive_and_the_next_epoch_follows(loader, spec, accumulate):
    own = spec(raise_on, args={"bad": range(4, 12)})
    stream = loader({**own, "batch": {"size": 4, "accumulate": accumulate}})
    for _ in range(2):
        batches, outcomes = iter(stream), []
        for _ in range(9):
            try:
                outcomes.append(next(batches).count)
            except OwnError:
                outcomes.append(0)
        # A batch waits for the rest of its update, and failures do not.
        assert outcomes == ([4] + [0] * 8 if accumulate == 1 else [0] * 8 + [4])
        assert next(batches, None) is None


def test_a_function_that_always_raises_does_so_at_attach(loader, spec):
    with pytest.raises(OwnError, match=r"(?s)no good.*sample 0"):
        loader(spec(raise_on, args={"bad": range(12)}))


def test_stop_iteration_does_not_pass_for_the_end_of_the_epoch(loader, spec):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader(spec(raise_on, args={"bad": [6], "kind": StopIteration})))


def segfault():
    # Python's report of the crash would only clutter the output.
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("crash", "how", "keys"),
    [(segfault, "SIGSEGV", {}), (lambda: os._exit(3), "exit code 3", MEASURED)],
)
def test_a_crash_names_its_cause_and_the_sample(loader, spec, crash, how, keys):
    batches = iter(loader(spec(lambda s: crash() if s["i"] == 6 else s, **keys)))
    assert next(batches)["i"].tolist() == [0, 1, 2, 3]
    with pytest.raises(ringfeed.Error, match=how) as caught:
        next(batches)
    assert "sample 6" in str(caught.value)
    assert [batch["i"].tolist() for batch in batches] == [[4, 5, 7, 8], [9, 10, 11]]


def test_a_crash_on_the_first_sample_fails_the_attach(loader, spec):
    with pytest.raises(ringfeed.Error, match=r"exit code 3.*sample 0"):
        loader(spec(lambda s: os._exit(3)))


def test_the_function_always_runs_on_a_batch_process_main_thread(loader, spec):
    def step(sample):
        assert threading.current_thread() is threading.main_thread()
        assert os.sched_getscheduler(0) == os.SCHED_BATCH
        return sample

    assert len(loader(spec(step, **MEASURED))) == 3


@pytest.mark.parametrize("ranks", [None, 1000])
def test_the_ranks_of_a_node_divide_its_cores(loader, spec, monkeypatch, ranks):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    if ranks:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    before, workers = descendants(os.getpid()), 1 if ranks else len(os.sched_getaffinity(0))
    list(loader(spec(dict, workers=None)))
    wait_until(lambda: len(descendants(os.getpid()) - before) == 1 + workers)


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed_twice", "dropped"])
def test_a_loader_that_ends_in_mid_epoch_leaves_nothing(serve, spec, is_closed):
    daemon = serve("--workers", 1)
    daemon.worker_pids(1)
    gc.collect()
    before = descendants(os.getpid()), len(rings()), len(os.listdir("/proc/self/fd"))
    loader = daemon.loader(spec(dict))
    batches = iter(loader)
    next(batches)
    assert descendants(os.getpid()) > before[0]
    if is_closed:
        loader.close()
        loader.close()
        assert descendants(os.getpid()) == before[0]
    del loader, batches
    assert (descendants(os.getpid()), len(rings()), len(os.listdir("/proc/self/fd"))) == before
    wait_until(lambda: daemon.status()["memory"]["used_bytes"] == 0)


def test_a_loop_keeps_its_workers_when_the_loader_is_dropped(daemon, spec):
    batches = iter(daemon.loader({**spec(dict), "steps_per_epoch": 200, "prefetch": 1}))
    gc.collect()
    assert sum(batch.count for batch in batches) == 800


@pytest.mark.parametrize("keys", [{}, MEASURED], ids=["loading", "measuring"])
def test_a_killed_trainer_leaves_nothing(serve, spec, keys):
    daemon = serve("--workers", 1)
    code = f"""
def stuck(sample):
    if sample["i"] == 6:
        print(flush=True)
        time.sleep(100)
    return sample
list(ringfeed.Loader({spec("__main__:stuck", **keys)!r}, socket=sys.argv[1]))"""
    with python(code, daemon.socket) as trainer:
        try:
            assert trainer.stdout.readline() == "\n"
            crew = descendants(trainer.pid)
        finally:
            trainer.kill()
    assert len(crew) >= 2
    wait_until(lambda: not any(map(is_alive, crew)))
    wait_until(lambda: daemon.status()["memory"]["used_bytes"] == 0)
