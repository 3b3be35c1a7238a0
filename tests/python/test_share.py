"""`share = true`: jobs with one spec read the same slots, and each gets what it would alone."""

import fcntl
import json
import os
import signal
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from harness import npy_spec, numbered, python, wait_until
from streams import KINDS, epochs, gist, stream

ROWS, SIZE = 2400, 8
STEPS = ROWS // SIZE


@pytest.fixture
def daemon(serve):
    """Its own, since the tests count what is loaded."""
    return serve("--workers", 2)


@pytest.fixture
def spec(tmp_path):
    keys = {"shuffle": True, "share": True, "prefetch": 4}
    return npy_spec(tmp_path, {"size": SIZE}, {"x": numbered(ROWS, 5000)}, **keys)


def alone(daemon, spec, count=1, **options):
    with daemon.loader({**spec, "share": False}, **options) as loader:
        found = epochs(loader, count)
    wait_until(lambda: not daemon.status()["trainers"])
    return found


def feeds(daemon):
    return len({trainer["feed"] for trainer in daemon.status()["trainers"]})


def loaded(daemon):
    return daemon.status()["samples_loaded"]


def in_step(loaders):
    """One epoch of each, taken in turn."""
    rounds = zip(*(map(gist, loader) for loader in loaders), strict=True)
    return [list(batches) for batches in zip(*rounds, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_stream_is_what_it_is_alone(daemon, loader, tmp_path, kind):
    spec = {**stream(kind, tmp_path), "share": True}
    due = alone(daemon, spec, 2, rank=1, world_size=2)
    jobs = [loader(spec, rank=1, world_size=2, job=name) for name in "aab"]
    first, second = in_step(jobs), in_step(jobs)
    assert [a + b for a, b in zip(first, second, strict=True)] == [due] * 3
    assert feeds(daemon) == 1
    assert len({json.dumps(job.stats()["dropped_by"]) for job in jobs}) == 1


JOB = """
import zlib
spec, socket, role = json.loads(sys.argv[1]), sys.argv[2], sys.argv[3]
loader = ringfeed.Loader(spec, socket=socket, job=role)
print(flush=True)
input()
sums = []
for batch in loader:
    sums.append(zlib.crc32(batch["x"]))
    if role == "scribbles":
        batch["x"][:] = -1
    if role == "dies" and batch.step == 100:
        os.kill(os.getpid(), signal.SIGKILL)
print(sums)
"""


def start_together(jobs):
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        print(file=job.stdin, flush=True)


def test_four_jobs_load_once_while_one_scribbles_and_one_is_killed(daemon, spec):
    due = [batch[-1]["x"][1] for batch in alone(daemon, spec)]
    before, jobs = loaded(daemon), []
    for role in ["dies", "scribbles", "reads", "reads too"]:
        jobs.append(python(JOB, json.dumps(spec), daemon.socket, role, stdin=-1))
    start_together(jobs)
    outputs = [job.communicate()[0] for job in jobs]
    assert jobs[0].returncode == -signal.SIGKILL
    assert list(map(json.loads, outputs[1:])) == [due] * 3
    assert loaded(daemon) - before <= 1.1 * ROWS


def test_writes_reach_neither_another_job_nor_a_later_batch(daemon, loader, spec):
    due = alone(daemon, spec)
    writer, reader = loader(spec, framework="torch"), loader(spec)
    for mine, theirs, right in zip(writer, reader, due, strict=True):
        assert gist(mine) == right
        mine["x"].zero_()
        assert (gist(theirs), mine["x"].any()) == (right, False)
    assert writer.stats()["copied_batches"] == reader.stats()["copied_batches"] == 0


def test_a_trainer_can_only_read_the_ring(loader, spec):
    def modes():
        for fd in os.listdir("/proc/self/fd"):
            if "ringfeed-ring" in os.path.realpath(f"/proc/self/fd/{fd}"):
                yield fcntl.fcntl(int(fd), fcntl.F_GETFL) & os.O_ACCMODE

    batch = next(iter(loader(spec)))
    assert set(modes()) == {os.O_RDONLY}
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    bounds = [(range(*(int(at, 16) for at in line[0].split("-"))), line) for line in maps]
    (line,) = [line for span, line in bounds if batch["x"].ctypes.data in span]
    assert (line[1], line[5]) == ("rw-p", "/memfd:ringfeed-ring")


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_batch_outlasts_its_loader_while_the_others_go_on(daemon, loader, spec, leaver):
    due, jobs = alone(daemon, spec), [loader(spec), loader(spec)]
    held = next(iter(jobs[leaver]))
    jobs[leaver].close()
    assert epochs(jobs[1 - leaver]) == due
    assert gist(held) == due[0]


def test_a_job_that_pauses_is_left_behind_and_shares_again_in_the_next_epoch(daemon, loader, spec):
    due, jobs = alone(daemon, spec, 2), [loader(spec), loader(spec)]
    paused = map(gist, jobs[1])
    start = [next(paused) for _ in range(5)]
    assert epochs(jobs[0]) == due[:STEPS]
    assert feeds(daemon) == 2
    assert [*start, *paused] == due[:STEPS]
    before = loaded(daemon)
    assert in_step(jobs) == [due[STEPS:]] * 2
    assert (feeds(daemon), loaded(daemon) - before <= 1.1 * ROWS) == (1, True)


@pytest.mark.parametrize("stride", [1, 5])
def test_a_job_that_starts_late_catches_up(daemon, loader, spec, stride):
    """At the first job's own speed, it does so by loading the steps between them."""
    due, first = alone(daemon, spec), map(gist, loader(spec))
    ahead = [next(first) for _ in range(16 * stride)]
    late, behind = map(gist, loader(spec)), []
    while len(ahead) < 200:
        ahead.append(next(first))
        behind += [next(late) for _ in range(min(stride, len(ahead) - len(behind)))]
    assert feeds(daemon) == 1
    assert [*ahead, *first] == [*behind, *late] == due


def test_with_wait_the_others_wait_until_the_job_goes_on_or_ends(daemon, loader, spec):
    spec["on_lag"] = "wait"
    due, fast, slow, found = alone(daemon, spec), loader(spec), loader(spec), []
    thread = threading.Thread(target=lambda: found.extend(map(gist, fast)))
    thread.start()
    # Well past the time after which it would have detached.
    wait_until(lambda: daemon.status()["trainers"][0]["wait_seconds"] > 2)
    assert found == due[:4]
    steps = map(gist, slow)
    assert [next(steps) for _ in range(50)] == due[:50]
    assert len(found) <= 54
    slow.close()
    thread.join()
    assert found == due


VALIDATING = """
import zlib
spec, socket, step, sums = json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3]), []
loader, validation = (ringfeed.Loader(spec | {"seed": n}, socket=socket) for n in (0, 1))
print(flush=True)
input()
for batch in loader:
    sums.append(zlib.crc32(batch["x"]))
    if batch.step == step:
        assert sum(1 for _ in validation) == len(loader)
print(sums)
"""


def test_jobs_that_validate_at_different_steps_do_not_wait_for_each_other(daemon, spec):
    spec["on_lag"] = "wait"
    due = [batch[-1]["x"][1] for batch in alone(daemon, spec)]
    jobs = [
        python(VALIDATING, json.dumps(spec), daemon.socket, step, stdin=-1) for step in (20, 90)
    ]
    start_together(jobs)
    assert [json.loads(job.communicate()[0]) for job in jobs] == [due] * 2


@pytest.mark.parametrize(("count", "memory"), [(2, "960KiB"), (3, "1280KiB")])
def test_jobs_that_pause_need_no_more_memory_than_alone(serve, spec, count, memory):
    daemon = serve("--workers", 2, "--memory", memory)
    loops = [iter(daemon.loader(spec)) for _ in range(count)]
    taken = [sum(1 for _ in islice(loop, 5 + 12 * n)) for n, loop in enumerate(loops)]
    assert [sum(1 for _ in loop) for loop in loops] == [STEPS - first for first in taken]


def test_a_job_does_not_follow_those_that_paused_to_their_feeds(daemon, loader, spec):
    running, *_paused = [iter(loader({**spec, "prefetch": 2})) for _ in range(3)]
    assert sum(1 for _ in islice(running, 40)) == 40
    first, *others = daemon.status()["trainers"]
    assert first["feed"] == first["id"]
    assert first["feed"] not in [other["feed"] for other in others]


def test_jobs_that_resume_from_one_state_share_and_any_state_is_taken(daemon, loader, spec):
    due, solo = alone(daemon, spec), loader({**spec, "share": False, "cache": "1MiB"})
    for batch in solo:
        if batch.step == 99:
            break
    state = solo.state_dict()
    solo.close()
    jobs = [loader(spec), loader({**spec, "on_lag": "wait"})]
    for job in jobs:
        job.load_state_dict(state)
    assert in_step(jobs) == [due[100:]] * 2
    assert feeds(daemon) == 1


def test_only_the_same_batches_are_shared(daemon, loader, spec, tmp_path, monkeypatch):
    loader(spec)
    monkeypatch.chdir(tmp_path)
    loader(spec)
    assert feeds(daemon) == 1
    loader({**spec, "seed": 1})
    loader(spec, rank=0, world_size=2)
    loader({**spec, "share": False})
    assert feeds(daemon) == 4

    # One value in a file that keeps its size and its time.
    path = tmp_path / "x.npy"
    times = path.stat()
    np.load(path, mmap_mode="r+")[1234, 0] = -7
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    loader(spec)
    assert feeds(daemon) == 5


def test_functions_are_shared_only_if_they_are_the_same_and_have_a_version(
    daemon, loader, spec, caplog
):
    def adding(amount, **keys):
        step = {"op": "python", "fn": lambda it: {"x": it["x"][:3] + amount}, "workers": 1}
        return {**spec, "steps_per_epoch": 20, "ops": [step | keys]}

    due = [alone(daemon, adding(amount)) for amount in (1, 2)]
    jobs = [loader(adding(amount, version=1)) for amount in (1, 1, 2)]
    assert (in_step(jobs), feeds(daemon)) == ([due[0], due[0], due[1]], 2)
    # The second job's own workers take over.
    jobs[0].close()
    jobs[1].set_epoch(0)
    assert epochs(jobs[1]) == due[0]
    assert "nothing is shared" not in caplog.text
    loader(adding(1)), loader(adding(1))
    assert (feeds(daemon), "give every python op a version" in caplog.text) == (4, True)


def test_jobs_take_turns_in_a_budget_that_holds_few_batches(serve, spec):
    daemon = serve("--workers", 2, "--memory", "512KiB")
    due = alone(daemon, spec)
    with daemon.loader(spec) as one, daemon.loader(spec) as other, daemon.loader(spec) as third:
        assert in_step([one, other, third]) == [due] * 3


def test_jobs_share_again_on_the_next_daemon(serve, daemon, loader, spec):
    due, jobs = alone(daemon, spec), [map(gist, loader(spec)) for _ in range(2)]
    found = [[next(job) for job in jobs] for _ in range(50)]
    daemon.process.kill()
    daemon.process.wait()
    successor = serve("--workers", 2, socket=daemon.socket)
    found += map(list, zip(*jobs, strict=True))
    assert (found, feeds(successor)) == ([[batch] * 2 for batch in due], 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"share": "yes"}, "share: expected true or false"), ({"on_lag": "wai"}, '"wait"')],
)
def test_refusals(loader, spec, keys, message):
    with pytest.raises(ringfeed.SpecError, match=message):
        loader(spec | keys)
