"""Runs a ringfeed daemon for the length of a `with` block."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benches import usage

PATIENCE_SECONDS = 60
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Daemon:
    socket: Path

    def status(self) -> dict[str, Any]:
        return json.loads(self.command("status", "--json"))

    def pids(self) -> list[int]:
        status = self.status()
        return [status["pid"], *(worker["pid"] for worker in status["workers"])]

    def wait(self, condition: Callable[[dict[str, Any]], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition(self.status()):
            if time.monotonic() > deadline:
                raise RuntimeError("the daemon's status never showed what was awaited")
            time.sleep(POLL_SECONDS)

    def command(self, *words: str) -> bytes:
        command = ["ringfeed", *words, "--socket", self.socket]
        return subprocess.check_output(command, timeout=PATIENCE_SECONDS)


@contextmanager
def serve(workers: int | None, keys: str = "") -> Iterator[Daemon]:
    """A daemon on a socket of its own, with its workers started. `keys` are for `[daemon]`."""
    with tempfile.TemporaryDirectory(prefix="ringfeed-") as folder:
        daemon = Daemon(Path(folder) / "socket")
        options = ["--workers", str(workers)] if workers else []
        if keys:
            (config := Path(folder) / "daemon.toml").write_text(f"[daemon]\n{keys}")
            options += ["--config", str(config)]
        process = subprocess.Popen(["ringfeed", "serve", "--socket", daemon.socket, *options])
        try:
            _wait_until_ready(daemon, process)
            yield daemon
            daemon.command("stop")
            process.wait(PATIENCE_SECONDS)
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(daemon: Daemon, process: subprocess.Popen[bytes]) -> None:
    """Waits until it has workers, and all its processes have gone quiet."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        # It cannot answer while it starts many more workers than there are cores.
        pids = [process.pid, *(child.pid for child in psutil.Process(process.pid).children())]
        before = usage.cpu_seconds(pids)
        time.sleep(POLL_SECONDS)
        if len(pids) > 1 and usage.cpu_seconds(pids) - before < POLL_SECONDS / 10:
            return
    raise RuntimeError("`ringfeed serve` did not start and come to rest")
