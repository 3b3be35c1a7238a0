"""Loops that go on with the same bytes after a hang, or the loss of their daemon or template."""

import json
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

import ringfeed
from harness import command, is_alive, numbered, own_workers, parent, python, wait_until
from streams import KINDS, epochs, gist, stream
from torch_data import Made, Shuffled, assert_same, draws


class Restarting:
    """A daemon that comes back on the same socket."""

    def __init__(self, serve):
        self._serve = serve
        self.daemon = serve("--workers", 1)
        self.socket = self.daemon.socket

    def end(self, how=signal.SIGKILL):
        self.daemon.process.send_signal(how)
        self.daemon.process.wait()

    def start(self):
        self.daemon = self._serve("--workers", 1, socket=self.socket)

    def restart(self, how=signal.SIGKILL):
        self.end(how)
        self.start()


@pytest.fixture
def node(serve):
    return Restarting(serve)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trainer_goes_on_at_the_same_step_and_keeps_its_batches(node, tmp_path, kind, caplog):
    spec = {**stream(kind, tmp_path), "prefetch": 2}
    quiet = node.daemon.loader(spec)
    whole = epochs(quiet, 2)
    batches, held = node.daemon.loader(spec), []
    for _ in range(2):
        for batch in batches:
            held.append(batch)
            if len(held) % 7 == 1:
                node.restart(signal.SIGKILL if len(held) % 2 else signal.SIGTERM)
    assert list(map(gist, held)) == whole
    assert {**batches.stats(), "wait_seconds": 0, "copied_batches": 0} == {
        **quiet.stats(),
        "wait_seconds": 0,
        "copied_batches": 0,
    }
    assert "attached again" in caplog.text


def test_it_waits_for_the_daemon_and_can_be_saved_and_interrupted_meanwhile(node, tmp_path):
    batches = node.daemon.loader({**stream("fixed", tmp_path), "prefetch": 2})
    loop, steps, saved = iter(batches), [], []
    node.end()

    def save_and_stop(*_):
        saved.append(batches.state_dict()["step"])
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGUSR1, save_and_stop)
    try:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        with pytest.raises(KeyboardInterrupt):
            steps.extend(batch.step for batch in loop)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert saved == [len(steps)]
    threading.Timer(0.1, node.start).start()
    assert steps + [batch.step for batch in loop] == [*range(21)]


def test_a_daemon_that_stays_away_is_an_error_that_keeps_the_state(node, tmp_path):
    batches = node.daemon.loader({**stream("fixed", tmp_path), "prefetch": 2}, timeout=0.2)
    loop = iter(batches)
    steps = [next(loop).step]
    node.end()
    with pytest.raises(ringfeed.DaemonError, match=r"has died.*no daemon is listening"):
        steps.extend(batch.step for batch in loop)
    assert list(loop) == []
    with pytest.raises(ringfeed.DaemonError):
        list(batches)
    assert (batches.state_dict()["epoch"], batches.state_dict()["step"]) == (0, len(steps))


@pytest.mark.parametrize(
    ("rows", "words"), [(70, "there were 61 samples and are 70"), (61, "a file of the source has")]
)
def test_data_that_changed_while_the_daemon_was_away_is_an_error(node, tmp_path, rows, words):
    batches = node.daemon.loader({**stream("fixed", tmp_path), "prefetch": 2})
    node.end()
    np.save(tmp_path / "x.npy", numbered(rows, 3))
    node.start()
    with pytest.raises(ringfeed.SpecError, match=f"other data: {words}"):
        list(batches)


def test_a_loader_replaces_the_daemon_that_it_started(tmp_path, runtime):
    batches = ringfeed.Loader({**stream("fixed", tmp_path), "prefetch": 2})
    os.kill(json.loads(command("status", "--json").stdout)["pid"], signal.SIGKILL)
    assert [batch.step for batch in batches] == [*range(21)]


@pytest.mark.parametrize("victim", ["daemon", "template"])
def test_a_python_op_goes_on(node, tmp_path, victim):
    added = [0]
    op = {"op": "python", "workers": 2, "fn": lambda s: {"x": s["x"] + added[0] + np.random.rand()}}
    spec = {**stream("fixed", tmp_path), "ops": [op], "prefetch": 2}
    with node.daemon.loader(spec) as quiet:
        whole = epochs(quiet)
    wait_until(lambda: not node.daemon.status()["trainers"])
    seen = []
    with node.daemon.loader(spec) as batches:
        for batch in batches:
            seen.append(gist(batch))
            if batch.step == 3:
                pids = own_workers(node.daemon, 2)
                if victim == "template":
                    os.kill(parent(pids[0]), signal.SIGKILL)
                else:
                    # The template outlives the daemon, so its workers do not see this.
                    added[0] = 1
                    node.restart()
    assert seen == whole
    wait_until(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize("victim", ["daemon", "template", "worker"])
@pytest.mark.parametrize("dataset", [Made(draws, 60), Shuffled(30)], ids=["map", "iterable"])
def test_a_drop_in_goes_on(node, victim, dataset):
    def run(kill):
        options = {"seed": 1, "generator": torch.Generator().manual_seed(2), "socket": node.socket}
        with ringfeed.DataLoader(
            dataset, 2, num_workers=2, persistent_workers=True, **options
        ) as loader:
            for _ in range(2):
                for step, batch in enumerate(loader):
                    yield batch
                    if step == 7:
                        kill(own_workers(node.daemon, 2)[1])

    def end(process, worker):
        os.kill(process, signal.SIGKILL)
        wait_until(lambda: not is_alive(worker))

    kills = {
        "daemon": lambda _: node.restart(),
        "template": lambda pid: end(parent(pid), pid),
        "worker": lambda pid: end(pid, pid),
    }
    assert_same(list(run(kills[victim])), list(run(int)))


def test_persistent_workers_that_are_lost_between_epochs_go_on_with_their_generators(node):
    def make():
        options = {"generator": torch.Generator().manual_seed(2), "socket": node.socket}
        return ringfeed.DataLoader(
            Shuffled(6), 2, num_workers=2, persistent_workers=True, **options
        )

    with make() as quiet:
        whole = [*quiet, *quiet, *quiet]
    with make() as first, make() as resumed:
        seen = list(first)
        node.restart()
        seen += first
        resumed.load_state_dict(first.state_dict())
        assert_same([*seen, *resumed], whole)


def test_an_iterable_that_does_not_repeat_itself_is_an_error_after_a_crash(node):
    class Unseeded(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000))

    loop = iter(ringfeed.DataLoader(Unseeded(), 2, num_workers=1, socket=node.socket))
    assert len(next(loop)) + len(next(loop)) == 4
    os.kill(own_workers(node.daemon, 1)[0], signal.SIGKILL)
    with pytest.raises(ringfeed.SampleError, match="Unseeded did not repeat"):
        list(loop)


STUCK_ONCE = """
forks = []
os.register_at_fork(
    before=lambda: forks.append(0), after_in_child=lambda: len(forks) > 1 or time.sleep(99)
)
spec = {**json.loads(sys.argv[1]), "ops": [{"op": "python", "fn": dict, "workers": 1}]}
print(len(list(ringfeed.Loader(spec, socket=sys.argv[2]))))
"""


def test_a_template_that_deadlocks_in_its_fork_is_replaced(daemon, tmp_path):
    with python(STUCK_ONCE, json.dumps(stream("fixed", tmp_path)), daemon.socket) as trainer:
        assert trainer.stdout.read() == "21\n"


def test_a_frozen_worker_of_the_daemons_is_replaced(node, tmp_path):
    spec = {**stream("fixed", tmp_path), "prefetch": 2, "hang_seconds": 0.5}
    batches = node.daemon.loader(spec)
    whole = epochs(batches)
    [worker] = node.daemon.worker_pids(1)
    os.kill(worker, signal.SIGSTOP)
    batches.set_epoch(0)
    assert epochs(batches) == whole
    assert f"worker {worker} hung for 0.5 s" in node.daemon.log.read_text()


def stuck_in_here():
    time.sleep(99)


@pytest.mark.parametrize("api", ["op", "drop-in"])
def test_a_hung_python_worker_is_replaced_and_its_stack_is_logged(node, tmp_path, api):
    def load(value):
        if value == 12 and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            stuck_in_here()
        return value

    if api == "op":
        np.save(tmp_path / "x.npy", np.arange(23))
        op = {"op": "python", "workers": 1, "fn": lambda sample: {"x": load(sample["x"])}}
        source = {"kind": "npy", "fields": {"x": tmp_path / "x.npy"}}
        spec = {"source": source, "ops": [op], "batch": {"size": 1}, "hang_seconds": 0.5}
        seen = [batch["x"].item() for batch in node.daemon.loader(spec)]
    else:
        loader = ringfeed.DataLoader(
            Made(load), num_workers=1, hang_seconds=0.5, socket=node.socket
        )
        seen = [batch.item() for batch in loader]
    assert seen == [*range(23)]
    wait_until(lambda: "in stuck_in_here" in node.daemon.log.read_text())


def test_a_sample_that_always_hangs_is_named(node):
    dataset = Made(lambda index: stuck_in_here() if index == 2 else index)
    loader = ringfeed.DataLoader(dataset, 4, num_workers=1, hang_seconds=0.2, socket=node.socket)
    with pytest.raises(ringfeed.SampleError, match=r"at index 2; the last hung for 0.2 s"):
        list(loader)
