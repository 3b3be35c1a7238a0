"""A daemon and trainers, which are started again when they die, as a service manager would."""

import gc
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from benches import usage
from benches.daemon import Daemon
from soak import family, journal, streams
from soak.report import Violation
from soak.trainer import GAVE_UP, Trainer

PATIENCE_SECONDS = 30
POLL_SECONDS = 0.005


class Node:
    def __init__(self, folder: Path) -> None:
        streams.make_data(folder)
        self.daemon = Daemon(folder / "socket")
        self.log = folder / "daemon.log"
        self.daemon_pid: int | None = None
        self.trainers: dict[int, Trainer] = {}
        """Those that run, by process."""
        self.killed: set[int] = set()
        self.given_up = 0
        self._folder = folder
        self._quiet: dict[Trainer, np.ndarray] = {}
        self._restarts = True
        # Or each forked trainer's collector would copy this process's pages.
        gc.freeze()
        self._start_daemon()
        self.wait("the daemon did not start", self._has_workers)
        self._pages = [name for _, name in family.shared_memory(self.daemon_pid) if "/shm/" in name]
        self._fresh = self._holdings()

    def _start_daemon(self) -> None:
        words = ["ringfeed", "serve", "--socket", str(self.daemon.socket)]
        variables = {**os.environ, "RINGFEED_LOG": "debug", "XDG_CACHE_HOME": str(self._folder)}
        self.daemon_pid = family.fork(lambda: os.execvpe(words[0], words, variables), self.log)

    def _has_workers(self) -> bool:
        if not self.daemon.socket.exists():
            return False
        return 0 < len(self.daemon.pids()) - 1 == len(family.children(self.daemon_pid))

    def start(self, trainer: Trainer) -> None:
        trainer.file("journal").touch()
        pid = family.fork(lambda: trainer.main(self.daemon.socket), trainer.file("log"))
        self.trainers[pid] = trainer

    def run_quietly(self, trainers: Iterable[Trainer]) -> None:
        """Learns what these trainers get when nothing is killed."""
        quiet = {each: replace(each, is_quiet=True, step_seconds=0) for each in trainers}
        for trainer in quiet.values():
            self.start(trainer)
        self.wait("the quiet run did not end", lambda: not self.trainers)
        self._quiet |= {each: journal.read(twin.file("journal")) for each, twin in quiet.items()}

    def kill(self, pid: int) -> bool:
        if pid in self.killed or not family.kill(pid):
            return False
        self.killed.add(pid)
        return True

    def tend(self) -> None:
        """Replaces what was killed. Any other death is a violation."""
        for pid, code in family.reap().items():
            was_killed = pid in self.killed and code == -signal.SIGKILL
            if pid == self.daemon_pid:
                self.daemon_pid = None
                if was_killed:
                    self._start_daemon()
                elif code or self._restarts:
                    raise Violation(f"the daemon ended with code {code}")
            elif trainer := self.trainers.pop(pid, None):
                self.given_up += code == GAVE_UP
                if was_killed or (code == GAVE_UP and self.killed):
                    if self._restarts:
                        self.start(trainer)
                elif code or not trainer.is_quiet:
                    words = trainer.file("log").read_text().strip().rpartition("\n")[2]
                    raise Violation(f"{trainer} ended with code {code}: {words}")

    def wait(self, failure: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise Violation(f"{failure} within {PATIENCE_SECONDS} s")
            time.sleep(POLL_SECONDS)
            self.tend()

    def advance(self, steps: int) -> None:
        """Waits until every rank has taken this many more."""
        paths = [trainer.file("journal") for trainer in self._quiet]
        goals = {path: journal.length(path) + steps for path in paths}
        self.wait(
            f"not every rank took {steps} more steps",
            lambda: all(journal.length(path) >= goal for path, goal in goals.items()),
        )

    def journals(self) -> dict[Trainer, np.ndarray]:
        return {trainer: journal.read(trainer.file("journal")) for trainer in self._quiet}

    def finish(self) -> list[str]:
        """Kills the trainers and stops the daemon. Returns what differed, and what was left."""
        self._restarts = False
        for pid in self.trainers:
            self.kill(pid)
        violations = self._leftovers()
        self.daemon.command("stop")
        self.wait("the daemon did not stop", lambda: self.daemon_pid is None)
        violations += [f"process {pid} outlived the daemon" for pid in usage.descendants()]
        files = [self.daemon.socket, *map(Path, self._pages)]
        violations += [f"{file} outlived the daemon" for file in files if file.exists()]
        for trainer, records in self.journals().items():
            if fault := journal.compare(records, self._quiet[trainer]):
                violations.append(f"{trainer}: {fault}")
        return violations

    def _leftovers(self) -> list[str]:
        deadline = time.monotonic() + PATIENCE_SECONDS / 3
        while True:
            time.sleep(0.1)
            self.tend()
            if (found := self._holdings()) == self._fresh or time.monotonic() > deadline:
                return [
                    f"with no trainer left, {name} is {found[name]} and was {self._fresh[name]} "
                    "when the first daemon was fresh"
                    for name in sorted({*found, *self._fresh})
                    if found[name] != self._fresh[name]
                ]

    def _holdings(self) -> Counter[str]:
        status = self.daemon.status()
        # The daemon needs a moment to close that connection.
        time.sleep(0.1)
        found = Counter(
            {
                "used_bytes": status["memory"]["used_bytes"],
                "the number of attached trainers": len(status["trainers"]),
                "the number of processes": len(usage.descendants()),
            }
        )
        workers = family.children(self.daemon_pid)
        for whose, pids in {"the daemon's": [self.daemon_pid], "its workers'": workers}.items():
            for pid in pids:
                found[f"the number of {whose} descriptors"] += family.descriptors(pid)
                mapped = family.shared_memory(pid)
                found.update(f"the number of {whose} mappings of {name}" for _, name in mapped)
        return found
