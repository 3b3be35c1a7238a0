"""A drop-in's epochs: how its indices are drawn, and where it is."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ringfeed import _native
from ringfeed._torch.generators import Generators
from ringfeed._torch.reel import Place, between
from ringfeed._torch.sampling import Dealer, InOrder, KeyedShuffle, chunks
from ringfeed._torch.state import Saved


def draw_seed() -> int:
    """As torch does, for its workers and in `RandomSampler`."""
    return int(torch.empty((), dtype=torch.int64).random_().item())


class Progress(Protocol):
    def save(self, is_behind: bool) -> Saved: ...
    def carried(self) -> tuple[Place, ...]: ...


class Sampling:
    """A loader and its loops share one."""

    def __init__(self, loader: DataLoader[Any], seed: int | None, dealer: Dealer | None) -> None:
        self.seed, self.dealer = seed, dealer
        self.depends_on_epoch = seed is not None or dealer is not None
        self._epoch = 0
        self._counter: KeyedShuffle | InOrder | None = None
        self.pending: Saved | None = None
        """A state that was loaded, until a loop has started from it."""
        self.course: Progress | None = None
        """The latest loop's."""
        self.under_way: Saved | None = None
        """Where that started, unless the loader has been sent elsewhere since."""
        self.is_over = False
        self.bind(loader)
        self._followed = self.told()[1]

    def bind(self, loader: DataLoader[Any]) -> None:
        """Looks at the loader's samplers, which programs do replace or change."""
        epoch, counter = self.epoch, self._counter
        self.source = source = loader._index_sampler
        self._is_batched = is_batched = loader._auto_collation
        self.batching = source if type(source) is BatchSampler and is_batched else None
        self.sampler = source if self.batching is None else source.sampler
        kind = type(self.sampler) if self.batching is not None or not is_batched else None
        self.is_iterable = isinstance(loader.dataset, IterableDataset)
        self.is_direct = kind in (KeyedShuffle, InOrder, SequentialSampler)
        """Whether any position of an epoch can be reached without those before it."""
        self.draws_seed = kind is RandomSampler and self.sampler.generator is None
        self.is_users = not self.is_direct and kind is not RandomSampler
        self._counter = self.sampler if kind in (KeyedShuffle, InOrder) else None
        if self._counter is not counter:
            self.epoch = epoch
        batches: Any = loader.batch_sampler
        # Accelerate wraps one batch sampler in another.
        while hasattr(batches, "batch_sampler"):
            batches = batches.batch_sampler
        self.inner = inner = getattr(batches, "sampler", loader.sampler)
        self.listeners: list[Any] = [loader.batch_sampler, inner, loader.dataset]
        """Those that may have `set_epoch`."""
        own = {"sampler": getattr(inner, "generator", None), "loader": loader.generator}
        self.generators = Generators(**own)
        is_copied = self.is_iterable and loader.num_workers > 0
        self._keeper = None if is_copied else loader.dataset if self.is_iterable else self.sampler
        """What in this process may have a state of its own."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "course": None, "under_way": None}

    @property
    def epoch(self) -> int:
        """The one that the next loop starts. Our sampler keeps it, so that either can be told."""
        return self._counter.epoch if self._counter is not None else self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if self._counter is not None:
            self._counter.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self.under_way = epoch, None
        for listener in self.listeners:
            if hasattr(listener, "set_epoch"):
                listener.set_epoch(epoch)
        self._followed = self.told()[1]

    def told(self) -> tuple[int | None, ...]:
        epochs = (
            hasattr(each, "set_epoch") and getattr(each, "epoch", None) for each in self.listeners
        )
        return tuple(epoch if type(epoch) is int else None for epoch in epochs)

    def start(self) -> Saved:
        """Where the next loop starts."""
        # Most users and frameworks tell the epoch to the sampler alone.
        told, followed = self.told()[1], self._followed
        is_news = isinstance(self.inner, DistributedSampler) and told != followed
        if is_news and told is not None and 0 <= told < 1 << 64:
            self.epoch = self._followed = told
        if self.pending is None or (self.pending.is_under_way and self.pending.epoch != self.epoch):
            return Saved(self.epoch)
        # The user's own states from between two epochs hold for whichever comes next.
        if self.pending.epoch != self.epoch:
            self.pending = replace(self.pending, epoch=self.epoch)
        return self.pending

    def resumed_at(self) -> tuple[int, int]:
        """The step and the position at which the loop under way started, or the next one will."""
        start = self.under_way if self.under_way and not self.is_over else self.start()
        return start.step, start.places[0].offset if start.places else 0

    def save(self, is_behind: bool) -> Saved:
        """With `is_behind`, a loop's latest batch does not count until the loop has ended."""
        saved = self.course.save(is_behind) if self.course and self.under_way else self.start()
        if saved is self.pending:
            return saved
        if not saved.places and self._keeper is not None:
            saved = replace(saved, places=(between(self._keeper),))
        elif not saved.places and self.course:
            saved = replace(saved, places=self.course.carried())
        # Those that a replay starts from are saved with it.
        replayed = {name for place in saved.places for name in place.origin or ()}
        return replace(saved, generators=self.generators.get(set(self.generators.own) - replayed))

    def load(self, saved: Saved) -> None:
        self.generators.set(saved.generators or {})
        for listener, epoch in zip(self.listeners, saved.told, strict=True):
            if epoch is not None and hasattr(listener, "set_epoch"):
                listener.set_epoch(epoch)
        self._followed = self.told()[1]
        self.epoch, self.pending, self.under_way = saved.epoch, saved, None

    def key(self, epoch: int) -> int:
        return _native.key((self.seed or 0, epoch))

    def direct(self, epoch: int, offset: int) -> Iterator[list[Any]]:
        """The batches from a position on, if `is_direct`."""
        if isinstance(self.sampler, KeyedShuffle):
            return self._batched(self.sampler.order(epoch, offset))
        return self._batched(iter(range(offset, len(self.sampler))))

    def seeded(self, seed: int) -> Iterator[list[Any]]:
        """The batches that the sampler gives when it has drawn `seed`, if it `draws_seed`."""
        sampler = copy.copy(self.sampler)
        sampler.generator = torch.Generator().manual_seed(seed)
        return self._batched(iter(sampler))

    def lists(self, sampled: Iterator[Any]) -> Iterator[Any]:
        """The batches from an iterator of `source`."""
        return sampled if self._is_batched else map(_alone, sampled)

    def _batched(self, indices: Iterator[int]) -> Iterator[list[Any]]:
        if self.batching is None:
            return map(_alone, indices)
        size = self.batching.batch_size
        batches = chunks(indices, size)
        return (
            filter(functools.partial(_is_full, size), batches)
            if self.batching.drop_last
            else batches
        )


def _alone(index: Any) -> list[Any]:
    return [index]


def _is_full(size: int, batch: list[Any]) -> bool:
    return len(batch) == size
