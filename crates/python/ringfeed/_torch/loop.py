"""The iterator of a drop-in.

torch's base class draws the seeds and starts the sampler, so both happen just as they do in torch.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.dataloader import _BaseDataLoaderIter, _sharding_worker_init_fn
from torch.utils.data.graph_settings import apply_sharding

from ringfeed import _native
from ringfeed._device import deliver
from ringfeed._seeding import Apart
from ringfeed._torch.batches import FromWorkers, InTrainer, Workers
from ringfeed._torch.job import Request
from ringfeed._torch.worker import Worker

if TYPE_CHECKING:
    from ringfeed._torch.loader import DataLoader

# Batches that `deliver` takes before the loop does.
_LOOK_AHEAD = 1


class Loop(_BaseDataLoaderIter):
    """It has no reference to its loader, which holds it if workers are persistent."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._pid = os.getpid()
        self._sampling = loader._sampling
        self._device = loader.device
        self._in_order = loader.in_order
        self._job = job = loader._job()
        self._loops = itertools.count()
        self._batches: Iterator[Any] = iter(())
        self._epoch: int | None = None
        self._workers = None
        self._drawn: _Drawn | None = None
        if job.is_seeded:
            self._base_seed = self._sampling.key(self._sampling.epoch) >> 2
        is_pipe = isinstance(job.dataset, IterDataPipe | MapDataPipe)
        if loader.num_workers > 0:
            init_fn = loader.worker_init_fn
            if is_pipe:
                ranks = self._world_size, self._rank
                init_fn = functools.partial(_sharding_worker_init_fn, init_fn, *ranks)
            self._workers = Workers(
                Worker(job, loader.num_workers, int(self._base_seed), init_fn),
                (loader.prefetch_factor or 1) * loader.num_workers,
                loader.hang_seconds,
                loader.multiprocessing_context,
                loader.socket,
                (job.dealer.rank, job.dealer.world_size) if job.dealer else None,
            )
            self._reset(loader, first_iter=True)
        else:
            if is_pipe:
                apply_sharding(job.dataset, self._world_size, self._rank)
            self._start()

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        shared_seed = self._shared_seed
        super()._reset(loader, first_iter)
        # torch draws a second one, but its workers have started with the first.
        if first_iter:
            self._shared_seed = shared_seed
        self._start()

    def _start(self) -> None:
        job, epoch = self._job, self._sampling.epoch
        self._epoch, self._batches = epoch, iter(())
        request = functools.partial(Request, next(self._loops), epoch, self._shared_seed)
        if job.is_iterable:
            requests: Iterator[Request] = itertools.repeat(request(0, []))
        else:
            shares = self._sampling.shares(self._sampler_iter, epoch)
            requests = map(lambda share: request(share.position, share.samples), shares)  # noqa: C417
        is_delivered = self._device is not None or self._pin_memory
        if self._workers:
            if is_delivered:
                requests = self._drawn = _Drawn(requests, self._workers.depth + _LOOK_AHEAD)
            self._batches = FromWorkers(self._workers, requests, self._in_order, self._timeout)
        else:
            apart = Apart(self._sampling.key(epoch)) if job.is_seeded else None
            self._batches = InTrainer(job, requests, apart)
        if is_delivered:
            ahead = self._workers is not None
            self._batches = deliver(self._batches, self._device, self._pin_memory, ahead=ahead)

    def _next_data(self) -> Any:
        # Frameworks call `iter` more often than they loop, so the epoch is spent only now.
        if self._epoch is not None:
            if self._epoch != self._sampling.epoch and self._sampling.depends_on_epoch:
                self._sampler_iter = iter(self._index_sampler)
                self._start()
            self._epoch = None
            self._sampling.epoch += 1
        if self._drawn is not None:
            self._drawn.draw()
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(())
            if self._workers and not self._persistent_workers:
                self._workers.close()
            raise

    def is_usable(self) -> bool:
        return self._pid == os.getpid() and not isinstance(self._batches, _Closed)

    def close(self) -> None:
        self._batches = _Closed()
        if self._workers:
            self._workers.close()

    # Frameworks call this on torch's iterator to end its workers.
    _shutdown_workers = close


class _Drawn(Iterator[Request]):
    """Requests for another thread to take. The sampler runs in the trainer's own, or it would race
    with the model for the global generators."""

    def __init__(self, requests: Iterator[Request], ahead: int) -> None:
        self._requests = requests
        self._queue: deque[Request | Exception] = deque()
        for _ in range(ahead):
            self.draw()

    def draw(self) -> None:
        try:
            self._queue.extend(itertools.islice(self._requests, 1))
        except Exception as error:
            self._queue.append(error)

    def __next__(self) -> Request:
        if not self._queue:
            raise StopIteration
        if isinstance(request := self._queue.popleft(), Exception):
            raise request
        return request


class _Closed(Iterator[Any]):
    def __next__(self) -> Any:
        raise _native.DaemonError("the loader is closed")
