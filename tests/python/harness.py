"""Real daemons for tests, and small helpers around them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ringfeed


def command(*args, **options):
    """Runs `ringfeed ARGS` to its end."""
    words = ["ringfeed", *map(str, args)]
    return subprocess.run(words, capture_output=True, text=True, timeout=100, **options)


def python(code, *args, **options):
    """Starts a Python process that has imported what trainers need."""
    prelude = "import json, os, signal, sys, time, ringfeed\n"
    words = [sys.executable, "-c", prelude + code, *map(str, args)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def own_workers(daemon, count):
    def pids():
        found = [w["pid"] for trainer in daemon.status()["trainers"] for w in trainer["workers"]]
        return len(found) == count and found

    return wait_until(pids)


def parent(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return int(stat.read().rpartition(")")[2].split()[1])


def rings(pid="self"):
    """The address ranges at which a process has mapped rings."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    bounds = (line.split()[0].split("-") for line in lines if "memfd:ringfeed-ring" in line)
    return [range(int(start, 16), int(end, 16)) for start, end in bounds]


def is_shared(array):
    return any(array.ctypes.data in ring for ring in rings())


def npy_spec(folder, batch, arrays, **keys):
    """Saves `arrays`, and returns a spec that reads them."""
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    fields = {name: str(folder / f"{name}.npy") for name in arrays}
    return {"source": {"kind": "npy", "fields": fields}, "batch": batch, **keys}


def numbered(count, width):
    """Rows in which every element is different."""
    return np.arange(count * width, dtype=np.int32).reshape(count, width)


class Daemon:
    """`ringfeed serve` with a socket, a cache and a log of its own."""

    def __init__(self, *args, socket=None, wrapper=()):
        # pytest's own folders can be too long for a socket's path.
        self._folder = tempfile.TemporaryDirectory(prefix="ringfeed-test-", dir="/tmp")
        folder = Path(self._folder.name)
        self.socket = socket or folder / "socket"
        self.log = folder / "log"
        self.cache = folder / "cache"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, "ringfeed", "serve", "--socket", self.socket, *map(str, args)],
                env={**os.environ, "XDG_CACHE_HOME": str(self.cache)},
                stderr=log,
            )
        wait_until(lambda: self.process.poll() is not None or "listening" in self.log.read_text())
        assert self.process.poll() is None, self.log.read_text()

    def loader(self, spec, **options):
        return ringfeed.Loader(spec, socket=self.socket, **options)

    def status(self):
        done = command("status", "--json", "--socket", self.socket)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def worker_pids(self, count):
        """Waits until `count` workers have started."""
        wait_until(lambda: len(self.status()["workers"]) == count)
        return [worker["pid"] for worker in self.status()["workers"]]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(10)
        finally:
            self.process.kill()
            self._folder.cleanup()
