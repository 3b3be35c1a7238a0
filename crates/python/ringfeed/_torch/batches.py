"""Turning a loop's requests into batches: in the trainer, or through its workers."""

from __future__ import annotations

import itertools
import logging
import math
import pickle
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
from ringfeed._torch.fetch import Exhausted, Fetcher, doing
from ringfeed._torch.job import Job, Request
from ringfeed._torch.worker import BATCH, RAISED, Worker

_log = logging.getLogger("ringfeed")

# A batch is given up when this many workers have died on it.
_MAX_DEATHS = 3


class WorkerError(_native.SampleError, RuntimeError):
    """A batch's workers died, or it did not come in time. torch raises a RuntimeError for these."""


class InTrainer(Iterator[Any]):
    """With `apart`, the user's code does not draw from the trainer's generators."""

    def __init__(self, job: Job, requests: Iterator[Request], apart: Apart | None) -> None:
        self._fetcher = Fetcher(job, OwnMemory(), [-1])
        self._requests = requests
        self._apart = apart

    def __next__(self) -> Any:
        request = next(self._requests)
        try:
            if self._apart is None:
                return self._fetcher.fetch(request)[0]
            with self._apart:
                return self._fetcher.fetch(request)[0]
        except Exhausted:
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
    ) -> None:
        self.job, self.count, self.depth = worker.job, worker.count, depth
        self.relay, link = _native.Relay.connect(depth, hang_seconds, rank, socket)
        crew = Crew(worker.count, worker, context)
        crew.serve(link)
        self.close = weakref.finalize(self, _close, self.relay, crew)


def _close(relay: _native.Relay, crew: Crew) -> None:
    relay.close()
    crew.close()


@dataclass
class _Asked:
    request: Request
    seat: int
    number: int = -1
    deaths: int = 0


class FromWorkers(Iterator[Any]):
    """Gives out requests to the workers in turn, and at the same moments, as torch does."""

    def __init__(
        self, workers: Workers, requests: Iterator[Request], in_order: bool, timeout: float
    ) -> None:
        self._workers = workers
        self._requests = requests
        self._in_order = in_order
        self._timeout = timeout or math.inf
        # In the order in which their batches are due.
        self._open: list[_Asked] = []
        self._turns = itertools.cycle(range(workers.count))
        self._exhausted: set[int] = set()
        workers.relay.forget()
        for _ in range(workers.depth):
            self._ask()

    def __next__(self) -> Any:
        relay = self._workers.relay
        while self._open:
            number = relay.wait(self._open[0].number if self._in_order else None, self._timeout)
            if number is None:
                raise WorkerError(f"DataLoader timed out after {self._timeout} seconds")
            at = next(at for at, asked in enumerate(self._open) if asked.number == number)
            asked = self._open.pop(at)
            try:
                answer = relay.take(number)
                if isinstance(answer, _native.Lost):
                    self._ask_again(asked, answer)
                    self._open.insert(at, asked)
                    continue
                kind, content = parcel.unpack(*answer)
            except Exception:
                self._ask()
                raise
            if kind not in (BATCH, RAISED):
                self._exhausted.add(asked.seat)
            self._ask()
            if kind == BATCH:
                return content
            if kind == RAISED:
                raise _raised.unpack(content)
        raise StopIteration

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
        payload = pickle.dumps(tuple(asked.request), 5)
        asked.number = self._workers.relay.request(asked.seat, payload)

    def _ask_again(self, asked: _Asked, lost: _native.Lost) -> None:
        """Has the worker's successor redo a request, or raises."""
        job = self._workers.job
        where = doing(job, asked.request.indices, lost.at)
        if job.is_iterable:
            self._exhausted.update(range(self._workers.count))
            self._open.clear()
            raise WorkerError(f"worker {asked.seat} {lost.how} while {where}")
        if lost.how:
            asked.deaths += 1
            if asked.deaths == _MAX_DEATHS:
                raise WorkerError(f"{asked.deaths} workers died while {where}; the last {lost.how}")
            _log.warning("worker %d %s while %s; it is replaced", asked.seat, lost.how, where)
        self._send(asked)
