"""Replacing workers and attaching when the moment or the means are bad."""

import json
import os
import re
import resource
import signal
import socket
import threading
import time

import pytest

import ringfeed
from harness import own_workers, parent, python, wait_until
from ringfeed import _template
from streams import stream
from torch_data import Made


def test_a_daemon_that_dies_before_its_welcome_is_waited_for(serve, runtime, tmp_path):
    path = runtime.parent / "socket"

    def die_and_return(listener):
        with listener:
            listener.accept()[0].close()
        serve("--workers", 1, socket=path)

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    thread = threading.Thread(target=die_and_return, args=[listener])
    thread.start()
    try:
        with ringfeed.Loader(stream("fixed", tmp_path), socket=path) as loader:
            assert len(list(loader)) == 21
    finally:
        thread.join()


@pytest.mark.parametrize("api", ["op", "drop-in"])
def test_a_template_that_is_out_of_descriptors_says_so(serve, tmp_path, api):
    daemon = serve("--workers", 1)
    if api == "op":
        op = {"op": "python", "workers": 1, "fn": dict}
        loader = daemon.loader({**stream("fixed", tmp_path), "ops": [op], "prefetch": 2})
    else:
        loader = ringfeed.DataLoader(Made(int), num_workers=1, socket=daemon.socket)
    with loader:
        loop = iter(loader)
        next(loop)
        [worker] = own_workers(daemon, 1)
        template = parent(worker)
        resource.prlimit(template, resource.RLIMIT_NOFILE, (3, 3))
        os.kill(worker, signal.SIGKILL)
        why = f"too many open files in process {template}, whose limit is 3"
        with pytest.raises(ringfeed.DaemonError, match=why):
            list(loop)


def test_only_short_lives_earn_a_pause(serve, monkeypatch):
    monkeypatch.setattr(_template, "_FIRST_PAUSE", 1000)
    monkeypatch.setattr(_template, "_LONGEST_PAUSE", 1000)
    daemon = serve("--workers", 1)
    with ringfeed.DataLoader(Made(int), num_workers=1, socket=daemon.socket, timeout=20) as loader:
        loop = iter(loader)
        [worker] = own_workers(daemon, 1)
        time.sleep(0.5)
        os.kill(worker, signal.SIGKILL)
        assert len(list(loop)) == 23


def test_workers_inherit_numpys_generators(daemon, tmp_path):
    spec = json.dumps(stream("fixed", tmp_path))
    code = """
op = {"op": "python", "fn": dict}
with ringfeed.Loader({**json.loads(sys.argv[1]), "ops": [op]}, socket=sys.argv[2]):
    print("numpy.random" in sys.modules)"""
    assert python(code, spec, daemon.socket).communicate()[0] == "True\n"


def test_the_log_says_what_a_dead_worker_had_under_way(serve, tmp_path):
    def load(index):
        if index == 0 and not (tmp_path / "died").exists():
            wait_until((tmp_path / "asked").exists)
            (tmp_path / "died").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    daemon = serve("--workers", 1)
    options = {"num_workers": 1, "prefetch_factor": 2, "persistent_workers": True}
    with ringfeed.DataLoader(Made(load), socket=daemon.socket, **options) as loader:
        loop = iter(loader)
        wait_until(lambda: daemon.status()["trainers"][0]["slots_filling"] == 2)
        (tmp_path / "asked").touch()
        assert len(list(loop)) == 23
        [second], [idle] = own_workers(daemon, 1), daemon.worker_pids(1)
        os.kill(second, signal.SIGKILL)
        os.kill(idle, signal.SIGKILL)
        wait_until(lambda: daemon.log.read_text().count("unfinished tasks") == 3)
    first, trainer = (tmp_path / "died").read_text(), os.getpid()
    assert set(re.findall(r"killed by SIGKILL.*\((pid .*)\)", daemon.log.read_text())) == {
        f"pid {first}, trainer {trainer}, seat 0, unfinished tasks 2",
        f"pid {second}, trainer {trainer}, seat 0, unfinished tasks 0",
        f"pid {idle}, seat 0, unfinished tasks 0",
    }
