"""Which indices make each batch: a shuffle that ranks agree on, and dealing batches to ranks."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import RandomSampler, SequentialSampler

from ringfeed import _native
from ringfeed._seeding import Apart

# Indices are worked out this many at a time.
_STRETCH = 4096


class KeyedShuffle(RandomSampler):
    """An order that follows from a seed and an epoch alone.

    Frameworks treat a `RandomSampler` as a wish to shuffle, so it is one.
    """

    def __init__(self, data_source: Sized, seed: int) -> None:
        super().__init__(data_source)
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        return self.order(self.epoch, 0)

    def order(self, epoch: int, start: int) -> Iterator[int]:
        count, seed = len(self), self.seed
        starts = range(start, count, _STRETCH)
        stretches = (_native.shuffled(count, seed, epoch, at, at + _STRETCH) for at in starts)
        return itertools.chain.from_iterable(stretches)


class InOrder(SequentialSampler):
    """It has an epoch for the samples' seeds, since frameworks tell that to the sampler alone."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class Whole(list[Any]):
    """Holds a batch that has no single indices, such as a slice for `__getitems__`."""


class Share(NamedTuple):
    """This rank's part of a step. Positions count samples over all ranks."""

    samples: list[Any]
    position: int
    step_end: int


@dataclass(frozen=True)
class Dealer:
    """Gives every rank as many batches, none of them empty, and repeats no sample."""

    rank: int
    world_size: int
    size: int | None
    """Of every batch but the last; None where a batch sampler decides."""
    drop_last: bool

    def steps(self, count: int) -> int:
        """How many batches a rank gets of `count` samples, or with no `size` of `count` batches."""
        if self.size is None:
            return -(-count // self.world_size)
        whole, rest = divmod(count, self.size * self.world_size)
        can_spread = rest >= self.world_size or (rest > 0 and whole > 0 and self.size > 1)
        return whole + (can_spread and not self.drop_last)

    def deal(self, batches: Iterator[list[Any]], position: int = 0) -> Iterator[Share]:
        for step in self._steps(batches):
            before = sum(map(len, step[: self.rank]))
            end = position + sum(map(len, step))
            yield Share(step[self.rank], position + before, end)
            position = end

    def _steps(self, batches: Iterator[list[Any]]) -> Iterator[list[list[Any]]]:
        # The step before the last is held back, since the last may need some of its samples.
        held: list[list[Any]] = []
        while self._is_whole(step := list(itertools.islice(batches, self.world_size))):
            if held:
                yield held
            held = step
        count = sum(map(len, step))
        if count == 0 or self.drop_last:
            ending = held
        elif count >= self.world_size:
            ending = held + self._spread(step, self.world_size)
        elif count + sum(map(len, held)) >= 2 * self.world_size:
            ending = self._spread(held + step, 2 * self.world_size)
        else:
            ending = held
            warnings.warn(
                f"the epoch's last {count} samples are too few for {self.world_size} ranks, "
                "and are dropped",
                stacklevel=2,
            )
        for start in range(0, len(ending), self.world_size):
            yield ending[start : start + self.world_size]

    def _is_whole(self, step: list[list[Any]]) -> bool:
        return len(step) == self.world_size and self.size in (None, len(step[-1]))

    def _spread(self, batches: list[list[Any]], count: int) -> list[list[Any]]:
        if self.size is None:
            # A batch sampler may have put samples together for a reason, so it is only halved.
            batches = list(batches)
            while len(batches) < count:
                at = max(range(len(batches)), key=lambda at: len(batches[at]))
                half = (len(batches[at]) + 1) // 2
                batches[at : at + 1] = batches[at][:half], batches[at][half:]
            return batches
        each, more = divmod(sum(map(len, batches)), count)
        samples = itertools.chain.from_iterable(batches)
        return [list(itertools.islice(samples, each + (at < more))) for at in range(count)]


def in_turn(batches: Iterator[list[Any]], position: int) -> Iterator[Share]:
    """As `Dealer.deal`, for a rank that is alone."""
    for batch in batches:
        yield Share(batch, position, position := position + len(batch))


def chunks(samples: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(samples)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def agreed(shares: Iterator[Share], key: int) -> Iterator[Share]:
    """The same, with the global generators seeded alike on every rank while it runs."""
    apart = Apart(key)
    while True:
        with apart:
            share = next(shares, None)
        if share is None:
            return
        yield share
