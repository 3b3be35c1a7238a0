"""The template process, which forks, replaces, kills and reaps a trainer's own workers.

It is forked once and outlives any daemon, so a worker that replaces another starts from the same
state as the first did, however the trainer has changed since.
"""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import gc
import logging
import math
import mmap
import multiprocessing
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from ringfeed import _native

Work = Callable[[int, int, memoryview], None]
"""Takes a seat, a socket and a cell for the sample that it is on. Runs until the socket ends."""

_log = logging.getLogger("ringfeed")

# Seconds that workers have to end by themselves, and that a hung one has to write its stack.
GRACE = 5.0
_STACK_GRACE = 0.1
_MAX_STACK = 16 << 10

# Nobody else is likely to use it, and by default it ends the process.
_STACK_SIGNAL = signal.SIGRTMAX - 1

# A worker with a short life doubles the pause before its successor, and any other ends the pauses.
_SHORT_LIFE = 0.25
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 1.0

# How often a template with no daemon looks whether its trainer lives. Its socket may not tell,
# since any child of the trainer can have a copy of the other end.
_ORPHAN_CHECK = 0.1

# Each worker's cell has a cache line to itself.
_CELL_BYTES = 64

# The template's answer to an offer. Anything else is why it gave up.
_TAKEN = b"."
_MAX_ANSWER = 1024


def greet(orders: socket.socket, limit: float | None) -> bool:
    """For the trainer: lets a new template go ahead, unless it shows no life within `limit`."""
    if limit is not None and not connection.wait([orders], limit):
        return False
    # One that has ended is found out by its link.
    with contextlib.suppress(OSError):
        orders.recv(1)
        orders.send(_TAKEN, socket.MSG_NOSIGNAL)
    return True


def offer(orders: socket.socket, sponsor: socket.socket) -> bool:
    """For the trainer: hands over a new link, and returns whether a template has taken it."""
    answer = b""
    with contextlib.suppress(OSError):
        with contextlib.suppress(ConnectionError):
            socket.send_fds(orders, [b"."], [sponsor.fileno()], socket.MSG_NOSIGNAL)
        answer = orders.recv(_MAX_ANSWER)
    if why := answer.removeprefix(_TAKEN):
        raise _native.DaemonError(why.decode())
    return bool(answer)


def main(
    link: socket.socket, orders: socket.socket, trainers_end: socket.socket, seats: int, work: Work
) -> None:
    trainers_end.close()
    # Collecting would write to every object, and so copy the trainer's pages into each worker.
    gc.freeze()
    # Only a process that is not daemonic may have children.
    multiprocessing.current_process().daemon = False
    # Ctrl-C reaches the whole group, and it is for the trainer to say what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        # Until the answer comes, the trainer may give the link to another.
        orders.send(_TAKEN)
        if orders.recv(1):
            _serve(link.detach(), orders, seats, work)
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        # Another template would have the same limit.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        why = (
            f"cannot start the trainer's workers: too many open files in process {os.getpid()}, "
            f"whose limit is {limit}; raise it with `ulimit -n`"
        )
        with contextlib.suppress(OSError):
            orders.send(why.encode())


def _serve(link: int, orders: socket.socket, seats: int, work: Work) -> None:
    _native.adopt_orphans()
    parent, signals = os.getppid(), _Signals()
    links = [link]
    while links:
        _Shift(_native.Sponsor(links[0]), orders, signals, seats, work).run()
        while not signals.is_terminated() and os.getppid() == parent:
            if orders in connection.wait([orders, signals.bell], _ORPHAN_CHECK):
                links = socket.recv_fds(orders, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]
                with contextlib.suppress(OSError):
                    orders.send(_TAKEN)
                break
        else:
            return


class _Signals:
    """`bell` becomes readable when a worker ends or the template is told to."""

    def __init__(self) -> None:
        self.bell, self._ringer = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._is_terminated = False
        signal.set_wakeup_fd(self._ringer.fileno())
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)

    def is_terminated(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            self._is_terminated |= signal.SIGTERM in self.bell.recv(4096)
        return self._is_terminated


@dataclass
class _Worker:
    process: BaseProcess
    started: float
    stack: int
    """A file for it to write its stack to."""
    kill_at: float = math.inf


class _Shift:
    """The workers for one stream of one daemon."""

    def __init__(
        self,
        sponsor: _native.Sponsor,
        orders: socket.socket,
        signals: _Signals,
        seats: int,
        work: Work,
    ) -> None:
        self._sponsor, self._orders, self._signals, self._work = sponsor, orders, signals, work
        self._cells = memoryview(mmap.mmap(-1, seats * _CELL_BYTES))
        self._workers: dict[int, _Worker] = {}
        self._due = dict.fromkeys(range(seats), 0.0)
        self._pauses = [0.0] * seats

    def run(self) -> None:
        try:
            while self._hire() and self._heed():
                alarms = [*self._due.values(), *(each.kill_at for each in self._workers.values())]
                limit = min(alarms) - time.monotonic() if min(alarms) < math.inf else None
                connection.wait([self._sponsor.fileno(), self._signals.bell], limit)
                if self._signals.is_terminated():
                    return
                self._reap()
        finally:
            # The daemon then closes the workers' sockets, if it has not already.
            self._sponsor.close()
            self._dismiss()

    def _dismiss(self) -> None:
        """Lets the workers finish what they are on, since they may hold a lock or write a file."""
        deadline = time.monotonic() + GRACE
        for worker in self._workers.values():
            while worker.process.is_alive() and (left := deadline - time.monotonic()) > 0:
                # A trainer that has died, or has found another daemon, leaves them no time.
                if self._orders in connection.wait([self._signals.bell, self._orders], left):
                    break
                self._signals.is_terminated()
            worker.process.kill()
            worker.process.join()
            os.close(worker.stack)
        _end_orphans()

    def _hire(self) -> bool:
        """Fills the seats that are due. Like `_heed`, returns whether the stream goes on."""
        for seat in [seat for seat, due in self._due.items() if due <= time.monotonic()]:
            fd = self._sponsor.hire(seat)
            if fd is None:
                return False
            self._cell(seat)[0] = -1
            stack = os.memfd_create("ringfeed-stack")
            process = multiprocessing.get_context("fork").Process(
                target=self._worker,
                args=(seat, fd, stack, os.getpid()),
                name=f"ringfeed-worker-{seat}",
            )
            process.start()
            os.close(fd)
            self._workers[seat] = _Worker(process, time.monotonic(), stack)
            del self._due[seat]
        return True

    def _heed(self) -> bool:
        """Ends the workers that the daemon has found to hang."""
        hung = self._sponsor.hung()
        for worker in filter(None, map(self._workers.get, hung or ())):
            # Starting a process may have reaped it, and then it has no id.
            if worker.process.is_alive() and worker.process.pid:
                os.kill(worker.process.pid, _STACK_SIGNAL)
            worker.kill_at = time.monotonic() + _STACK_GRACE
        return hung is not None

    def _reap(self) -> None:
        for seat, worker in list(self._workers.items()):
            now = time.monotonic()
            if worker.kill_at <= now:
                worker.process.kill()
                worker.kill_at = math.inf
            if (exit_code := worker.process.exitcode) is None:
                continue
            at = self._cell(seat)[0]
            with open(worker.stack, errors="replace") as file:
                file.seek(0)
                stack = file.read(_MAX_STACK).rstrip()
            if stack:
                _log.warning("worker %d hung, and is replaced\n%s", seat, stack)
            self._sponsor.ended(seat, _describe(exit_code), at if at >= 0 else None, stack)
            longer = min(max(2 * self._pauses[seat], _FIRST_PAUSE), _LONGEST_PAUSE)
            self._pauses[seat] = longer if now - worker.started < _SHORT_LIFE else 0
            self._due[seat] = now + self._pauses[seat]
            del self._workers[seat]

    def _cell(self, seat: int) -> memoryview:
        return self._cells[seat * _CELL_BYTES :][:8].cast("q")

    def _worker(self, seat: int, fd: int, stack: int, template: int) -> None:
        _native.die_with_parent()
        if os.getppid() != template:
            return
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        self._sponsor.close()
        self._orders.close()
        faulthandler.enable(2, all_threads=False)
        faulthandler.register(_STACK_SIGNAL, stack, all_threads=True, chain=True)
        # A batch process that wakes preempts nobody, so the trainer and the daemon go first.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._work(seat, fd, self._cell(seat))


def _end_orphans() -> None:
    """Those that the workers started, unless they have made themselves daemons."""
    with contextlib.suppress(OSError):
        for pid in map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()):
            if os.getsid(pid) == os.getsid(0):
                os.kill(pid, signal.SIGTERM)


def _describe(exit_code: int) -> str:
    if exit_code >= 0:
        return f"ended with exit code {exit_code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}"
