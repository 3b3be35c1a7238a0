"""Turning a loop's requests into batches: in the trainer, or through its workers."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from typing import Any

from ringfeed import _native, _raised
from ringfeed._crew import Crew
from ringfeed._seeding import Apart
from ringfeed._torch import parcel
from ringfeed._torch.collate import OwnMemory
from ringfeed._torch.course import Course, Streamed
from ringfeed._torch.fetch import Fetcher, doing
from ringfeed._torch.job import Job, Request
from ringfeed._torch.stream import Exhausted, Stream
from ringfeed._torch.worker import BATCH, EXHAUSTED, RAISED, Worker

_log = logging.getLogger("ringfeed")

# A batch is given up when this many workers have died on it.
_MAX_DEATHS = 3


class WorkerError(_native.SampleError, RuntimeError):
    """A batch's workers died, or it did not come in time. torch raises a RuntimeError for these."""


class InTrainer(Iterator[tuple[Any, int]]):
    """Batches with their tickets. With `apart`, the user's code does not draw from the trainer's
    generators."""

    def __init__(self, job: Job, course: Course, apart: Apart | None) -> None:
        progress = [-1]
        self._stream = Stream(job, progress, None)
        self._fetcher = Fetcher(job, OwnMemory(), progress, self._stream)
        self._course = course
        self._start = course.places[0] if isinstance(course, Streamed) else None
        self._apart = apart

    def __next__(self) -> tuple[Any, int]:
        request = next(self._course)
        if self._start is not None:
            request, self._start = request._replace(start=self._start), None
        try:
            with self._apart or contextlib.nullcontext():
                batch, _ = self._fetcher.fetch(request)
            return batch, self._course.receive(0, request, self._stream.place())
        except Exhausted:
            if isinstance(self._course, Streamed):
                self._course.end(0, self._stream.ending())
            raise StopIteration from None
        except StopIteration as error:
            raise RuntimeError(f"StopIteration while {self._fetcher.doing(request)}") from error
        except Exception as error:
            _raised.explain(error, f"It was raised while {self._fetcher.doing(request)}.")
            raise


class Workers:
    """A stream in the daemon, and the processes that fill it."""

    def __init__(
        self,
        worker: Worker,
        depth: int,
        hang_seconds: float,
        context: Any,
        socket: str | PathLike[str] | None,
        rank: tuple[int, int] | None,
        gpu: int | None,
    ) -> None:
        self.job, self.count, self.depth = worker.job, worker.count, depth
        self.relay, link = _native.Relay.connect(depth, hang_seconds, rank, socket, gpu)
        self._crew = Crew(worker.count, worker, context)
        self._crew.serve(link)
        self.close = weakref.finalize(self, _close, self.relay, self._crew)

    def reconnect(self) -> bool:
        """If the daemon was lost, waits for the next. All workers are then new."""
        link = self.relay.reconnect()
        if link is not None:
            self._crew.serve(link)
        return link is not None


def _close(relay: _native.Relay, crew: Crew) -> None:
    relay.close()
    crew.close()


@dataclass(eq=False)
class _Asked:
    request: Request
    seat: int
    number: int = -1
    deaths: int = 0


class FromWorkers(Iterator[tuple[Any, int]]):
    """Batches with their tickets. Requests go to the workers in turn, and at the same moments, as
    in torch. `requests` are those of `course`."""

    def __init__(
        self,
        workers: Workers,
        course: Course,
        requests: Iterator[Request],
        in_order: bool,
        timeout: float,
    ) -> None:
        self._workers = workers
        self._course = course
        self._requests = requests
        self._in_order = in_order
        self._timeout = timeout or math.inf
        # In the order in which their batches are due.
        self._open: list[_Asked] = []
        self._turns = (turn % workers.count for turn in itertools.count(course.turn))
        self._exhausted: set[int] = set()
        # The seats whose workers have been told where in an iterable dataset to start.
        self._started: set[int] = set()
        workers.relay.forget(None)
        for _ in range(workers.depth):
            self._ask()

    def __next__(self) -> tuple[Any, int]:
        while self._open:
            asked = self._wait()
            try:
                answer = self._workers.relay.take(asked.number)
                if isinstance(answer, _native.Lost):
                    self._ask_again(asked, answer)
                    continue
                kind, content, place = parcel.unpack(*answer)
            except Exception as error:
                self._fail(asked, error)
                raise
            if kind not in (BATCH, RAISED, EXHAUSTED):
                self._restart(asked.seat)
                continue
            if kind == EXHAUSTED and isinstance(self._course, Streamed):
                self._course.end(asked.seat, place)
                self._exhausted.add(asked.seat)
            self._open.remove(asked)
            self._ask()
            if kind == BATCH:
                return content, self._course.receive(asked.seat, asked.request, place)
            if kind == RAISED:
                raise _raised.unpack(content)
        raise StopIteration

    def _wait(self) -> _Asked:
        """The request whose answer is next."""
        while True:
            try:
                due = self._open[0].number if self._in_order else None
                number = self._workers.relay.wait(due, self._timeout)
            except _native.DaemonError as cause:
                if not self._workers.reconnect():
                    raise
                _log.warning("%s; attached again", cause)
                self._started.clear()
                for asked in self._open:
                    self._send(asked)
                continue
            if number is None:
                raise WorkerError(f"DataLoader timed out after {self._timeout} seconds")
            return next(asked for asked in self._open if asked.number == number)

    def _ask(self) -> None:
        count = self._workers.count
        if len(self._exhausted) == count or (request := next(self._requests, None)) is None:
            return
        if self._in_order:
            seat = next(seat for seat in self._turns if seat not in self._exhausted)
        else:
            busy = [asked.seat for asked in self._open]
            seat = min(set(range(count)) - self._exhausted, key=busy.count)
        asked = _Asked(request, seat)
        self._send(asked)
        self._open.append(asked)

    def _send(self, asked: _Asked) -> None:
        request = asked.request
        if isinstance(self._course, Streamed) and asked.seat not in self._started:
            self._started.add(asked.seat)
            request = request._replace(start=self._course.places[asked.seat])
        asked.number = self._workers.relay.request(asked.seat, parcel.dumps(tuple(request)))

    def _restart(self, seat: int) -> None:
        """Has a new worker take up an iterable dataset where its predecessor's answers ended."""
        self._started.discard(seat)
        for asked in self._open:
            if asked.seat == seat:
                self._workers.relay.forget(asked.number)
                self._send(asked)

    def _ask_again(self, asked: _Asked, lost: _native.Lost) -> None:
        """Has the worker's successor redo a request, or raises."""
        job = self._workers.job
        if lost.how:
            where = doing(job, asked.request.indices, lost.at)
            asked.deaths += 1
            if asked.deaths == _MAX_DEATHS:
                raise WorkerError(f"{asked.deaths} workers died while {where}; the last {lost.how}")
            _log.warning("worker %d %s while %s; it is replaced", asked.seat, lost.how, where)
        if job.is_iterable:
            self._restart(asked.seat)
        else:
            self._send(asked)

    def _fail(self, asked: _Asked, error: Exception) -> None:
        self._open.remove(asked)
        # An iterable dataset has no way around an item that kills its worker.
        if self._workers.job.is_iterable and isinstance(error, WorkerError):
            self._exhausted.update(range(self._workers.count))
            self._open.clear()
        self._ask()
