"""When a process dies or freezes, the others get an error or carry on, and nothing is left."""

import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from harness import command, is_alive, npy_spec, numbered, python, wait_until


@pytest.fixture
def spec(tmp_path):
    return npy_spec(tmp_path, {"size": 10}, {"x": numbered(1000, 50)}, shuffle=True, prefetch=4)


def page_of(daemon):
    maps = Path(f"/proc/{daemon.process.pid}/maps").read_text().split()
    (page,) = {word for word in maps if word.startswith("/dev/shm/ringfeed-")}
    return Path(page)


@pytest.mark.parametrize("lengths", ["index", "on_load"])
def test_a_killed_worker_is_replaced_and_its_rows_are_redone(serve, spec, lengths):
    daemon = serve("--workers", 1)
    x, order = numbered(1000, 50), []
    for batch in daemon.loader({**spec, "batch": {"size": 10, "lengths": lengths}}):
        np.testing.assert_array_equal(batch["x"], x[batch.indices])
        order.extend(batch.indices)
        if batch.step % 20 == 10:
            # Frozen with a full ring, it is sure to die with the tasks that the next releases make.
            wait_until(lambda: daemon.status()["trainers"][0]["slots_ready"] == 4)
            (worker,) = daemon.worker_pids(1)
            os.kill(worker, signal.SIGSTOP)
        elif batch.step % 20 == 12:
            wait_until(lambda: daemon.status()["trainers"][0]["slots_filling"] > 0)
            os.kill(worker, signal.SIGKILL)
    assert sorted(order) == list(range(1000))
    wait_until(lambda: daemon.log.read_text().count("was killed by SIGKILL") == 5)


HOLDER = """
batch = next(iter(loader := ringfeed.Loader(json.loads(sys.argv[1]), socket=sys.argv[2])))
print(os.fork() or sys.stdin.read(), flush=True)
sys.stdin.read()
"""


def test_a_killed_trainer_frees_its_memory_though_its_child_has_the_socket(serve, spec):
    daemon = serve()
    with python(HOLDER, json.dumps(spec), daemon.socket, stdin=-1) as trainer:
        child = int(trainer.stdout.readline())
        assert daemon.status()["memory"]["used_bytes"] > 0
        trainer.kill()
        wait_until(lambda: daemon.status()["trainers"] == [])
        assert is_alive(child)
    assert daemon.status()["memory"]["used_bytes"] == 0
    assert len(list(daemon.loader(spec))) == 100


@pytest.mark.alone
def test_a_killed_daemon_leaves_an_error_and_a_page_that_the_next_start_sweeps(serve, spec):
    daemon = serve("--workers", 2)
    workers, page = daemon.worker_pids(2), page_of(daemon)
    batches = iter(daemon.loader(spec, timeout=0))
    held = next(batches)
    os.kill(workers[0], signal.SIGSTOP)
    daemon.process.kill()
    daemon.process.wait()
    with pytest.raises(ringfeed.DaemonError, match="has died"):
        list(batches)
    np.testing.assert_array_equal(held["x"], numbered(1000, 50)[held.indices])
    wait_until(lambda: not any(map(is_alive, workers)))

    last = command("status", "--json", "--socket", daemon.socket)
    assert (last.returncode, json.loads(last.stdout)["state"]) == (1, "dead")
    assert page.exists()
    serve()
    assert not page.exists()
    assert len(list(serve(socket=daemon.socket).loader(spec))) == 100


@pytest.mark.parametrize("how", ["stop", signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stopped_daemon_tells_its_trainers_and_leaves_nothing(serve, spec, how):
    daemon = serve("--workers", 2)
    # After the other signals a service manager may start it again, so trainers wait.
    timeout = 999 if how in ("stop", signal.SIGINT) else 0
    workers, page, batches = (
        daemon.worker_pids(2),
        page_of(daemon),
        daemon.loader(spec, timeout=timeout),
    )
    if how == "stop":
        assert command("stop", "--socket", daemon.socket).returncode == 0
    else:
        daemon.process.send_signal(how)
        daemon.process.wait()
    assert not any([daemon.socket.exists(), page.exists(), *map(is_alive, workers)])
    assert daemon.process.wait() == 0
    with pytest.raises(ringfeed.DaemonError, match="was stopped"):
        list(batches)


def test_a_log_that_nobody_reads_does_not_stop_the_daemon(daemon, tmp_path):
    folder = tmp_path / ("long" * 50) / "a"
    folder.mkdir(parents=True)
    (folder / "empty.jpg").touch()
    source = {"kind": "image_folder", "path": folder.parent}
    spec = {"source": source, "ops": [{"op": "decode_image"}], "batch": {"size": 1}}
    socket = daemon.socket.with_name("unread")
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen(
        ["ringfeed", "serve", "--socket", socket], stderr=-1, env=environment
    ) as unread:
        try:
            batches = ringfeed.Loader(spec, socket=socket)
            for _ in range(2000):
                with pytest.raises(ringfeed.SampleError):
                    list(batches)
            unread.terminate()
            assert unread.wait(30) == 0
        finally:
            unread.kill()


def test_status_answers_for_a_frozen_daemon(serve, spec):
    daemon = serve("--workers", 2)
    batches = daemon.loader(spec, rank=1, world_size=2)
    list(batches)
    # The page is kept up to date unasked.
    wait_until(lambda: b'"epoch":1' in page_of(daemon).read_bytes())
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        status = daemon.status()
        text = command("status", "--socket", daemon.socket).stdout
        with pytest.raises(ringfeed.DaemonError, match="did not answer"):
            daemon.loader(spec, timeout=0)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert (status["state"], status["pid"]) == ("unresponsive", daemon.process.pid)
    assert [(t["pid"], t["rank"]) for t in status["trainers"]] == [(os.getpid(), 1)]
    assert status["samples_loaded"] >= 460
    assert "not answering" in text
    assert daemon.status()["state"] == "running"
