"""The iterator of a drop-in.

torch's base class draws the seeds and starts the sampler, so both happen just as they do in torch.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.dataloader import _BaseDataLoaderIter, _sharding_worker_init_fn
from torch.utils.data.graph_settings import apply_sharding

from ringfeed import _native
from ringfeed._device import deliver
from ringfeed._seeding import Apart
from ringfeed._torch.ahead import Ahead
from ringfeed._torch.batches import FromWorkers, InTrainer, Workers
from ringfeed._torch.course import Course, Indexed, Streamed
from ringfeed._torch.generators import GLOBAL, States
from ringfeed._torch.job import Request
from ringfeed._torch.state import Saved
from ringfeed._torch.worker import Worker

if TYPE_CHECKING:
    from ringfeed._torch.loader import DataLoader

# Batches that `deliver` takes before the loop does.
_LOOK_AHEAD = 1


def _chosen_context() -> Any:
    """The one from `set_start_method`, if that was called."""
    method = multiprocessing.get_start_method(allow_none=True)
    return method and multiprocessing.get_context(method)


class Loop(_BaseDataLoaderIter):
    """It has no reference to its loader, which holds it if workers are persistent."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._sampling = loader._sampling
        with self._opening():
            super().__init__(loader)
        self._pid = os.getpid()
        self._device, self._in_order = loader._options.device, loader.in_order
        self._peeked: Ahead[tuple[Any, int]] = Ahead()
        self._is_busy = False
        self._job = job = loader._job()
        self._loops = itertools.count()
        self._batches: Iterator[tuple[Any, int]] = iter(())
        self._workers: Workers | None = None
        self._drawn: _Drawn | None = None
        self._init_fn = loader.worker_init_fn
        self._hire: Callable[[Worker], Workers] = functools.partial(
            Workers,
            depth=(loader.prefetch_factor or 1) * loader.num_workers,
            hang_seconds=loader._options.hang_seconds,
            gpu=self._device.index if self._device else None,
            context=loader.multiprocessing_context or _chosen_context(),
            socket=loader._options.socket,
            rank=(job.dealer.rank, job.dealer.world_size) if job.dealer else None,
        )
        is_pipe = isinstance(job.dataset, IterDataPipe | MapDataPipe)
        if loader.num_workers > 0:
            if is_pipe:
                ranks = self._world_size, self._rank
                self._init_fn = functools.partial(_sharding_worker_init_fn, self._init_fn, *ranks)
            self._reset(loader, first_iter=True)
        else:
            if is_pipe:
                apply_sharding(job.dataset, self._world_size, self._rank)
            self._start()

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        """Around torch's start of a loop, which draws seeds and makes the sampler's iterator."""
        generators, is_resumed = self._sampling.generators, self._sampling.start().is_under_way
        is_watched = is_resumed or (self._sampling.is_users and not self._sampling.is_iterable)
        with generators.watch((generators.own + GLOBAL) * is_watched) as drawn:
            yield
        self._origin: States = {}
        if is_resumed:
            # The run that saved the state has drawn these already.
            generators.set(drawn)
        elif not inspect.isgenerator(self._sampler_iter):
            self._origin = drawn

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        shared_seed = self._shared_seed
        with self._opening():
            super()._reset(loader, first_iter)
        # torch draws a second one, but its workers have started with the first.
        if first_iter:
            self._shared_seed = shared_seed
        self._start()

    def _start(self) -> None:
        job, sampling = self._job, self._sampling
        start = sampling.start()
        self._from: Saved | None = start
        self._batches = iter(())
        self._peeked.clear()
        if self._workers and job.is_iterable and start.places:
            self._workers.close()
            self._workers = None
        elif self._workers and sampling.course:
            start = replace(start, places=start.places or sampling.course.carried())
        if self._workers is None:
            if job.is_seeded:
                self._base_seed = sampling.key(start.epoch) >> 2
            self._base_seed = start.seeds[0] or self._base_seed
            if self._num_workers > 0:
                worker = Worker(job, self._num_workers, int(self._base_seed), self._init_fn)
                self._workers = self._hire(worker)
        self._shared_seed = start.seeds[1] or self._shared_seed
        seeds = int(self._base_seed) if job.is_iterable else None, self._shared_seed, start.seeds[2]
        start = replace(start, seeds=seeds, told=sampling.told())
        blank = Request(next(self._loops), start.epoch, self._shared_seed, 0, 0, [])
        self._course: Course
        if job.is_iterable:
            seats = max(self._num_workers, 1)
            self._course = Streamed(start, blank, seats, self._persistent_workers)
        else:
            sampled, origin = self._sampler_iter, self._origin
            self._course = Indexed(sampling, start, blank, sampled, origin, self._in_order)
        is_delivered = self._device is not None or self._pin_memory
        if self._workers:
            requests: Iterator[Request] = self._course
            if is_delivered and not job.is_iterable:
                requests = self._drawn = _Drawn(requests, self._workers.depth + _LOOK_AHEAD)
            self._batches = FromWorkers(
                self._workers, self._course, requests, self._in_order, self._timeout
            )
        else:
            apart = Apart(sampling.key(start.epoch)) if job.is_seeded else None
            self._batches = InTrainer(job, self._course, apart)
        if is_delivered:
            ahead = self._workers is not None
            self._batches = deliver(self._batches, self._device, self._pin_memory, ahead=ahead)

    def _start_again(self) -> None:
        """As a new iterator would."""
        if self._workers and not self._persistent_workers:
            self._workers.close()
            self._workers = None
        with self._opening():
            self._sampler_iter = iter(self._index_sampler)
        self._start()

    def _take_effect(self, start: Saved) -> None:
        sampling, now = self._sampling, self._sampling.start()
        is_loaded = sampling.pending is now or bool(start.places)
        has_moved = now.epoch != start.epoch and sampling.depends_on_epoch
        if now is not start and (is_loaded or has_moved):
            self._start_again()
        self._from = None
        sampling.epoch, sampling.pending = sampling.epoch + 1, None
        sampling.course, sampling.under_way, sampling.is_over = self._course, now, False

    def _next_data(self) -> Any:
        # Frameworks call `iter` more often than they loop, so the epoch is spent only now.
        if self._from is not None and self.is_usable():
            self._take_effect(self._from)
        if self._drawn is not None:
            self._drawn.draw()
        batch, ticket = self._peeked.pop() if self._peeked else self._take()
        self._course.reach(ticket)
        return batch

    def _take(self) -> tuple[Any, int]:
        self._is_busy = True
        try:
            return next(self._batches)
        except StopIteration:
            self._batches, self._course.is_over = iter(()), True
            self._sampling.is_over |= self._sampling.course is self._course
            if self._workers and not self._persistent_workers:
                self._workers.close()
            raise
        finally:
            self._is_busy = False

    def peek(self) -> None:
        """Loads an iterable dataset's next batch, since nothing else tells if it has one."""
        is_current = self._sampling.course is self._course and self._sampling.under_way
        can_take = self.is_usable() and not self._is_busy
        if is_current and self._job.is_iterable and can_take and not self._peeked:
            self._peeked.draw(self._take)

    def is_usable(self) -> bool:
        return self._pid == os.getpid() and not isinstance(self._batches, _Closed)

    def close(self) -> None:
        self._batches = _Closed()
        self._peeked.clear()
        if self._workers:
            self._workers.close()

    # Frameworks call this on torch's iterator to end its workers.
    _shutdown_workers = close


class _Drawn(Iterator[Request]):
    """Requests for another thread to take. The sampler runs in the trainer's own, or it would race
    with the model for the global generators."""

    def __init__(self, requests: Iterator[Request], ahead: int) -> None:
        self._requests = requests
        self._queue: Ahead[Request] = Ahead()
        for _ in range(ahead):
            self.draw()

    def draw(self) -> None:
        self._queue.draw(self._requests.__next__)

    def __next__(self) -> Request:
        if not self._queue:
            raise StopIteration
        return self._queue.pop()


class _Closed(Iterator[Any]):
    def __next__(self) -> Any:
        raise _native.DaemonError("the loader is closed")
