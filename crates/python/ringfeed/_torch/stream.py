"""Taking batches from one copy of an iterable dataset."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterDataPipe, default_collate
from torch.utils.data.graph_settings import apply_random_seed

from ringfeed._torch.generators import GLOBAL, Generators, States
from ringfeed._torch.job import Job, Request
from ringfeed._torch.reel import Place, Reel, Source, between
from ringfeed._torch.sampling import chunks


class Exhausted(Exception):
    """The dataset has no more batches."""


class Stray(Exception):
    """The request was meant for the worker before this one, which knew where it was."""


class Stream:
    """`keep_alive` is called during a replay. It is None in the trainer."""

    def __init__(self, job: Job, progress: Any, keep_alive: Callable[[], None] | None) -> None:
        self._job, self._progress, self._keep_alive = job, progress, keep_alive
        self._loop: int | None = None
        self._reel: Reel | None = None
        self._seeded: States = {}
        """A worker's global generators as it started."""

    def place(self) -> Place | None:
        """After the latest batch."""
        return self._reel.place() if self._reel else None

    def ending(self) -> Place:
        """Where the next loop would start, once this one is exhausted."""
        now = Generators().get(self._seeded)
        drawn = {name: state for name, state in now.items() if state != self._seeded[name]}
        return between(self._job.dataset)._replace(origin=drawn or None)

    def take(self, request: Request) -> list[Any]:
        job = self._job
        if request.start is not None:
            self._begin(request, request.start)
        elif request.loop != self._loop:
            raise Stray
        share = next(self._reel, None) if self._reel else None
        if share is None or (job.drop_last and len(share.samples) < (job.batch_size or 1)):
            self._reel = None
            raise Exhausted
        return share.samples

    def _begin(self, request: Request, start: Place) -> None:
        job, is_trainer = self._job, self._keep_alive is None
        if request.shared_seed is not None and isinstance(job.dataset, IterDataPipe):
            apply_random_seed(job.dataset, torch.Generator().manual_seed(request.shared_seed))
        borrows = is_trainer and not job.is_seeded
        # A new worker has just been seeded, as one that replays will have been.
        watched = GLOBAL if borrows or self._loop is not None or start.origin else ()
        if self._loop is not None and start.offset == 0:
            # The dataset has the state already, which is there for a worker that replaces this one.
            start = Place()
        elif self._loop is None and not is_trainer:
            self._seeded = Generators().get(GLOBAL)
            Generators().set(start.origin or {})
        size = job.batch_size or 1
        opener = functools.partial(_open, job.dataset, size, self._progress)
        source = Source(job.dataset, opener, size, job.dealer, Generators(), watched, borrows)
        self._loop, self._reel = request.loop, Reel(source, start, self._pass)

    def _pass(self, samples: list[Any]) -> None:
        if self._keep_alive:
            self._keep_alive()
        # It may draw from a generator that the dataset draws from too.
        if self._job.collate_fn is not default_collate:
            self._job.collate_fn(samples if self._job.is_batched else samples[0])


def _open(dataset: Any, size: int, progress: Any) -> Iterator[list[Any]]:
    """With no generator function in it, it can go on after the dataset has raised."""
    noted = map(functools.partial(operator.setitem, progress, 0), itertools.count())
    samples = map(operator.itemgetter(1), zip(noted, dataset, strict=False))
    batches, is_short = chunks(samples, size), False

    def batch() -> list[Any]:
        # As in torch, an iterator that has ended is not asked again.
        nonlocal is_short
        taken = [] if is_short else next(batches, [])
        is_short = len(taken) < size
        return taken

    return iter(batch, [])
