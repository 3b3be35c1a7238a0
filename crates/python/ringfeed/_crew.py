"""A trainer's own workers, and the template process that forks, replaces and reaps them.

The template is forked once, so a worker that replaces a dead one starts from the same state as the
first did, however the trainer has changed since.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import mmap
import multiprocessing
import os
import signal
import socket
import time
import weakref
from collections.abc import Callable
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

from ringfeed import _native

Work = Callable[[int, int, memoryview], None]
"""Takes a seat, a socket and a cell for the sample that it is on. Runs until the socket ends."""

# Seconds that workers have to end by themselves, and that the template has.
_WORKER_GRACE = 1.0
_TEMPLATE_GRACE = 5.0

# A worker that lives less than the longest pause doubles the pause before its successor.
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0

# Each worker's cell has a cache line to itself.
_CELL_BYTES = 64


class Crew:
    """Keeps `seats` workers running until their stream is over. It takes over `link`."""

    def __init__(self, link: int, seats: int, work: Work, context: Any = None) -> None:
        context = context or multiprocessing.get_context("fork")
        with socket.socket(fileno=link) as sponsor:
            template = context.Process(
                target=_template, args=(sponsor, seats, work), name="ringfeed-template", daemon=True
            )
            template.start()
        self._finalizer = weakref.finalize(self, _dismiss, template, os.getpid())

    def close(self) -> None:
        """Returns when the processes are gone."""
        self._finalizer()


def _dismiss(template: BaseProcess, owner: int) -> None:
    if os.getpid() == owner:
        template.terminate()
        template.join(_TEMPLATE_GRACE)
        template.kill()
        template.join()


def _template(link: socket.socket, seats: int, work: Work) -> None:
    # Collecting would write to every object, and so copy the trainer's pages into each worker.
    gc.freeze()
    # Only a process that is not daemonic may have children.
    multiprocessing.current_process().daemon = False
    _Template(_native.Sponsor(link.detach()), seats, work).run()


class _Template:
    def __init__(self, sponsor: _native.Sponsor, seats: int, work: Work) -> None:
        self._sponsor = sponsor
        self._work = work
        self._cells = memoryview(mmap.mmap(-1, seats * _CELL_BYTES))
        self._workers: dict[int, tuple[BaseProcess, float]] = {}
        self._due = dict.fromkeys(range(seats), 0.0)
        self._pauses = [0.0] * seats
        self._signals, self._bell = socket.socketpair()

    def run(self) -> None:
        # Ctrl-C reaches the whole group, and it is for the trainer to say what it means.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._bell.setblocking(False)
        signal.set_wakeup_fd(self._bell.fileno())
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        try:
            while self._hire() and self._wait():
                self._reap()
        finally:
            # The daemon then closes the workers' sockets, if it has not already.
            self._sponsor.close()
            deadline = time.monotonic() + _WORKER_GRACE
            for worker, _ in self._workers.values():
                worker.join(max(0, deadline - time.monotonic()))
                worker.kill()
                worker.join()

    def _hire(self) -> bool:
        """Fills the seats that are due. Like `_wait`, returns whether the stream goes on."""
        for seat in [seat for seat, due in self._due.items() if due <= time.monotonic()]:
            fd = self._sponsor.hire(seat)
            if fd is None:
                return False
            self._cell(seat)[0] = -1
            worker = multiprocessing.get_context("fork").Process(
                target=self._worker, args=(seat, fd, os.getpid()), name=f"ringfeed-worker-{seat}"
            )
            worker.start()
            os.close(fd)
            self._workers[seat] = worker, time.monotonic()
            del self._due[seat]
        return True

    def _wait(self) -> bool:
        limit = min(self._due.values()) - time.monotonic() if self._due else None
        ready = connection.wait([self._sponsor.fileno(), self._signals], limit)
        if self._sponsor.fileno() in ready:
            return False
        return not ready or signal.SIGTERM not in self._signals.recv(4096)

    def _reap(self) -> None:
        for seat, (worker, started) in list(self._workers.items()):
            if worker.exitcode is None:
                continue
            at = self._cell(seat)[0]
            self._sponsor.ended(seat, _describe(worker.exitcode), at if at >= 0 else None)
            now = time.monotonic()
            longer = min(max(2 * self._pauses[seat], _FIRST_PAUSE), _LONGEST_PAUSE)
            self._pauses[seat] = longer if now - started < _LONGEST_PAUSE else 0
            self._due[seat] = now + self._pauses[seat]
            del self._workers[seat]

    def _cell(self, seat: int) -> memoryview:
        return self._cells[seat * _CELL_BYTES :][:8].cast("q")

    def _worker(self, seat: int, fd: int, template: int) -> None:
        _native.die_with_parent()
        if os.getppid() != template:
            return
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        self._sponsor.close()
        faulthandler.enable(2, all_threads=False)
        # A batch process that wakes preempts nobody, so the trainer and the daemon go first.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._work(seat, fd, self._cell(seat))


def _describe(exit_code: int) -> str:
    if exit_code >= 0:
        return f"ended with exit code {exit_code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"
