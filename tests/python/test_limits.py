"""A daemon, a worker or a trainer that runs short of memory or of descriptors says so."""

import contextlib
import json
import os
import resource
import signal
import socket as sockets
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from harness import command, npy_spec, numbered, python, wait_until
from users import needs_root

MIB = 1 << 20
ROWS = numbered(64, 8)


@pytest.fixture
def spec(tmp_path):
    return npy_spec(tmp_path, {"size": 4}, {"x": ROWS})


def assert_whole(*ranks):
    rows = [batch["x"].copy() for step in zip(*ranks, strict=True) for batch in step]
    np.testing.assert_array_equal(np.concatenate(rows), ROWS)


def assert_asleep(daemon):
    """A busy loop would always be found running."""
    stat = Path(f"/proc/{daemon.process.pid}/stat")
    wait_until(lambda: all(stat.read_text().split(") ")[1][0] == "S" for _ in range(50)))


def limit_files(count):
    return ["prlimit", f"--nofile={count}"]


def test_64_trainers_on_16_streams_fit_in_1024_descriptors_and_a_small_budget(serve, spec):
    daemon = serve("--memory", "16MiB", "--workers", 2, wrapper=limit_files(1024))
    jobs = [
        [daemon.loader(spec, rank=rank, world_size=4, job=str(job)) for rank in range(4)]
        for job in range(16)
    ]
    for ranks in jobs:
        assert_whole(*ranks)
    status = daemon.status()
    assert (len(status["trainers"]), status["memory"]["used_bytes"] <= 16 * MIB) == (64, True)
    assert "WARN" not in daemon.log.read_text()


def test_an_overloaded_budget_is_never_exceeded_and_those_left_out_are_told(serve, tmp_path):
    daemon = serve("--memory", "8MiB", "--workers", 1)
    rows = numbered(4, MIB // 4)
    spec = npy_spec(tmp_path, {"size": 1}, {"x": rows})
    loaders, errors = [daemon.loader(spec) for _ in range(16)], []
    for loader in loaders:
        try:
            np.testing.assert_array_equal(np.concatenate([b["x"].copy() for b in loader]), rows)
        except ringfeed.DaemonError as error:
            errors.append(str(error))
    assert 0 < len(errors) < 16
    assert all("budget is 8.0 MiB, of which other streams have" in error for error in errors)
    files = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
    rings = [fd.stat().st_size for fd in files if "ringfeed-ring" in os.readlink(fd)]
    assert 0 < sum(rings) <= 8 * MIB


def test_a_batch_that_is_held_outlasts_sigterm(serve, spec):
    daemon = serve("--workers", 1)
    batch = next(iter(daemon.loader(spec)))
    daemon.process.terminate()
    assert daemon.process.wait() == 0
    np.testing.assert_array_equal(batch["x"], ROWS[:4])


# One limit for each descriptor that a loader takes, so that each is once the first too many.
@pytest.mark.parametrize("files", range(40, 44))
def test_a_daemon_out_of_descriptors_refuses_newcomers_and_serves_the_rest(serve, spec, files):
    daemon = serve("--workers", 1, wrapper=limit_files(files))
    (worker,), served = daemon.worker_pids(1), []
    cause = f"too many open files in process {daemon.process.pid}, whose limit is {files}; raise"

    def crowd():
        for _ in range(files):
            assert_whole(loader := daemon.loader(spec))
            served.append(loader)

    with pytest.raises(ringfeed.DaemonError, match=cause):
        crowd()
    with contextlib.ExitStack() as stack:

        def is_full():
            for _ in range(files):
                stack.enter_context(sockets.socket(sockets.AF_UNIX)).connect(str(daemon.socket))
            return cause in command("status", "--socket", daemon.socket).stderr

        # The loader that was refused may give its descriptors back late.
        wait_until(is_full)
        os.kill(worker, signal.SIGKILL)
        for loader in served * 10:
            assert_whole(loader)
        assert_asleep(daemon)
    served.pop().close()
    served.pop().close()
    wait_until(lambda: command("status", "--socket", daemon.socket).returncode == 0)
    assert_whole(daemon.loader(spec))


def test_a_daemon_that_cannot_even_accept_says_why_and_waits(serve, spec):
    daemon = serve("--workers", 1)
    daemon.worker_pids(1)
    soft, hard = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, hard))
    with sockets.socket(sockets.AF_UNIX) as peer:
        peer.connect(str(daemon.socket))
        wait_until(lambda: "cannot accept a connection: too many open" in daemon.log.read_text())
        assert_asleep(daemon)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (soft, hard))
    assert_whole(daemon.loader(spec))


def test_a_worker_out_of_descriptors_is_replaced_and_the_log_says_why(serve, spec):
    daemon = serve("--workers", 1)
    (worker,) = daemon.worker_pids(1)
    first = daemon.loader(spec, rank=0, world_size=2)
    resource.prlimit(worker, resource.RLIMIT_NOFILE, (3, 3))
    # The second rank shares the index, so the worker's next descriptor is the one it is sent.
    assert_whole(first, daemon.loader(spec, rank=1, world_size=2))
    wait_until(lambda: f"worker {worker} had too many open files" in daemon.log.read_text())


SHORT = """
import numpy, resource
def read():
    with ringfeed.Loader(json.loads(sys.argv[1]), socket=sys.argv[2]) as loader:
        return sum(batch.count for batch in loader)
read()
os.close(first_free := os.dup(0))
for spare in range(6):
    resource.setrlimit(resource.RLIMIT_NOFILE, (first_free + spare, 100))
    try:
        print(read())
    except ringfeed.DaemonError as error:
        print(error)
"""


def test_a_trainer_out_of_descriptors_is_told_so(daemon, spec):
    with python(SHORT, json.dumps(spec), daemon.socket) as trainer:
        lines = trainer.stdout.read().splitlines()
    errors = [line for line in lines if line != "64"]
    assert (len(lines), lines[-1]) == (6, "64")
    assert all("too many open files" in error.lower() for error in errors), errors
    assert f"in process {trainer.pid}, whose limit is" in errors[-1]


@needs_root
def test_descriptors_that_nobody_receives_hold_trainers_back_only_while_they_last(serve, spec):
    humble = ["setpriv", "--bounding-set=-sys_resource,-sys_admin"]
    daemon = serve("--workers", 1, wrapper=[*limit_files(200), *humble])
    loader = daemon.loader(spec)
    assert_whole(loader)
    # Linux counts them for the user, so the test's own count against the daemon's limit.
    here, there = sockets.socketpair()
    code = "print(len(list(ringfeed.Loader(json.loads(sys.argv[1]), socket=sys.argv[2]))))"
    with here, there:
        sockets.send_fds(here, [b"x"], [2] * 250)
        newcomer = python(code, json.dumps(spec), daemon.socket)
        wait_until(lambda: "too many descriptors wait unread" in daemon.log.read_text())
        assert_whole(loader)
        assert_asleep(daemon)
    assert newcomer.communicate()[0] == "16\n"


class Cgroup:
    """A memory cgroup of version 1, inside this process's own."""

    def __init__(self, folder):
        self.folder = folder
        self.wrapper = ["sh", "-c", f'echo $$ > {folder}/inner/cgroup.procs && exec "$@"', "sh"]

    def sacrifice(self, pid):
        """Has the OOM killer take this process."""
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
        # The hog leaves by itself once its victim is gone, or the killer would take it too.
        hog = f"""
import os, select
victim, hoard = os.pidfd_open({pid}), []
while not select.select([victim], [], [], 0)[0]:
    hoard.append(b"x" * (1 << 18))
"""
        subprocess.run([*self.wrapper, sys.executable, "-S", "-c", hog], timeout=60)


@pytest.fixture
def cgroup():
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = [line.split(":", 2)[2] for line in lines if line.split(":")[1] == "memory"]
    if not own or not os.access(parent := f"/sys/fs/cgroup/memory{own[0]}", os.W_OK):
        pytest.skip("needs root and version 1 of the memory cgroup")
    folder = Path(parent, f"ringfeed-test-{os.getpid()}")
    with contextlib.ExitStack() as stack:
        for made in [folder, folder / "inner"]:
            made.mkdir()
            stack.callback(made.rmdir)
        stack.callback(wait_until, lambda: not (folder / "inner" / "tasks").read_text())
        (folder / "memory.limit_in_bytes").write_text(str(256 * MIB))
        (folder / "inner" / "memory.swappiness").write_text("0")
        (folder / "memory.swappiness").write_text("0")
        yield Cgroup(folder)


def test_the_budget_stays_under_the_limit_of_a_cgroup_above_the_daemon_s(cgroup, serve, tmp_path):
    assert serve(wrapper=cgroup.wrapper).status()["memory"]["budget_bytes"] == 64 * MIB
    daemon = serve("--memory", "1GiB", "--workers", 1, wrapper=cgroup.wrapper)
    assert "cut from 1.0 GiB to 192.0 MiB, three quarters of the 256.0" in daemon.log.read_text()
    spec = npy_spec(tmp_path, {"size": 4}, {"x": numbered(4, MIB // 4)}, prefetch=1024)
    loader = daemon.loader(spec | {"steps_per_epoch": 100})
    wait_until(lambda: daemon.status()["trainers"][0]["slots_ready"] >= 40)
    assert sum(batch.count for batch in loader) == 400
    assert daemon.status()["memory"]["used_bytes"] <= 192 * MIB
    assert "oom_kill 0" in (cgroup.folder / "inner" / "memory.oom_control").read_text()


OOM = "probably taken by the kernel's OOM killer"


@pytest.mark.alone
def test_a_worker_that_the_oom_killer_took_is_named_so_in_the_log(cgroup, serve, spec):
    daemon = serve("--workers", 1, wrapper=cgroup.wrapper)
    (first,) = daemon.worker_pids(1)
    cgroup.sacrifice(first)
    wait_until(lambda: f"worker {first} was killed by SIGKILL ({OOM});" in daemon.log.read_text())
    assert_whole(daemon.loader(spec))
    # This brings the status page up to date, so that kill is not blamed for the next death too.
    daemon.status()
    daemon.process.kill()
    daemon.process.wait()
    assert "has died; this is its last" in command("status", "--socket", daemon.socket).stderr


@pytest.mark.alone
def test_a_daemon_that_the_oom_killer_took_is_named_so(cgroup, serve, spec):
    daemon = serve("--workers", 1, wrapper=cgroup.wrapper)
    loader = daemon.loader(spec | {"prefetch": 2}, timeout=0)
    cgroup.sacrifice(daemon.process.pid)
    assert daemon.process.wait() == -signal.SIGKILL
    with pytest.raises(ringfeed.DaemonError, match=f"has died, {OOM}"):
        list(loader)
    assert f"has died, {OOM}; this is" in command("status", "--socket", daemon.socket).stderr
