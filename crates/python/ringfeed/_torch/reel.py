"""One pass over a sampler or an iterable dataset, which can be taken up again in the middle.

One that has `state_dict` and `load_state_dict` is put back by those. Any other is replayed from its
start, and checked against a digest of what it gave the first time.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import pickle
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ringfeed._native import SampleError
from ringfeed._torch.generators import GLOBAL, Generators, States
from ringfeed._torch.sampling import Dealer, Share, Whole

# A digest takes this many parts of a value, to this depth, and this many elements of each.
_PARTS, _DEPTH, _ELEMENTS = 4, 3, 32


class Place(NamedTuple):
    """Between two steps. Positions count samples over all ranks."""

    offset: int = 0
    base: int = 0
    """The end of the latest whole step at or before it."""
    check: int | None = None
    """A digest of the batches before `base`."""
    own: Any = None
    """The user's state at `base`."""
    origin: States | None = None
    """The generators that the pass drew from as it started, as they were before."""


@dataclass(frozen=True)
class Source:
    thing: Any
    """The sampler or the dataset."""
    open: Callable[[], Iterator[Any]]
    """Gives its batches, as lists."""
    size: int | None
    dealer: Dealer | None
    generators: Generators
    watched: tuple[str, ...]
    """The generators that a replay would not find as the first pass did."""
    borrows: bool
    """Whether the global ones are the trainer's, which a replay must not disturb."""


def keeps_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def between(thing: Any) -> Place:
    """The place of a sampler or a dataset that is between two passes."""
    # A user who never saves a state must not be troubled by one that cannot be taken.
    with contextlib.suppress(Exception):
        if keeps_state(thing):
            return Place(own=pickle.loads(pickle.dumps(thing.state_dict())))
    return Place()


class Reel(Iterator[Share]):
    """`passing` gets each batch that a replay passes over. No generator function is involved, so
    it goes on after an exception if its source does."""

    def __init__(
        self, source: Source, start: Place, passing: Callable[[list[Any]], object] = len
    ) -> None:
        self._source, self._start, self._passing = source, start, passing
        self._keeps_state = keeps_state(source.thing)
        self._is_replayed = start.own is None or not self._keeps_state
        self._origin = start.origin
        self._position = self._offset = 0 if self._is_replayed else start.base
        self._check = 0 if self._position == 0 else start.check
        self._bases: deque[Place] = deque()
        self._batches: Iterator[Any] | None = None
        self._shares: Iterator[Share] | None = None

    def place(self) -> Place:
        """After the latest share."""
        while len(self._bases) > 1 and self._bases[1].base <= self._offset:
            self._bases.popleft()
        if not self._bases or self._offset < self._start.offset:
            return self._start
        _, base, check, own, _ = self._bases[0]
        return Place(self._offset, base, check, own, self._origin)

    def __next__(self) -> Share:
        if self._shares is None and self._start.offset == 0 and not self._keeps_state:
            with self._source.generators.watch(self._source.watched) as drawn:
                share = self._next()
            self._origin = {**(self._origin or {}), **drawn}
            return share
        if self._offset < self._start.offset:
            return self._catch_up()
        return self._next()

    def _next(self) -> Share:
        if self._shares is None:
            dealer, batches = self._source.dealer, map(self._batch, itertools.count(1))
            self._shares = (
                dealer.deal(batches, self._position) if dealer else map(self._whole, batches)
            )
        share = next(self._shares)
        self._offset = share.step_end
        return share

    def _whole(self, batch: Any) -> Share:
        return Share(batch, self._position - len(batch), self._position)

    def _catch_up(self) -> Share:
        """Returns the first share after the start."""
        generators = self._source.generators
        theirs = generators.get(GLOBAL if self._source.borrows else ())
        if self._shares is None:
            generators.set(self._origin or {})
        started = None
        try:
            while self._offset < self._start.offset:
                samples, position, end = self._next()
                # With another batch size, the start lies within a step.
                if end > self._start.offset:
                    had = 0 if self._source.dealer else self._start.offset - position
                    return Share([*samples][had:], position + had, end)
                self._passing(samples)
                started = started or generators.get(theirs)
            return self._next()
        except StopIteration:
            if self._start.check is not None and self._offset < self._start.offset:
                raise self._astray() from None
            raise
        finally:
            # One that it draws from all the time is its alone, or the replay would not have agreed.
            idle = generators.unchanged(started) if started else theirs
            generators.set({name: theirs[name] for name in idle})

    def _open(self) -> Any:
        """Returns the first batch."""
        thing, start = self._source.thing, self._start
        if not self._is_replayed:
            thing.load_state_dict(copy.deepcopy(start.own))
        self._note(self._own() if self._is_replayed else start.own)
        self._batches = iter(())
        self._batches = self._source.open()
        first = next(self._batches, None)
        # A state from between two passes may say that the earlier one is over.
        if first is None and not self._is_replayed and start.base == 0:
            self._batches = self._source.open()
            return next(self._batches, None)
        return first

    def _own(self) -> Any:
        return between(self._source.thing).own if self._keeps_state else None

    def _note(self, own: Any) -> None:
        self._bases.append(Place(self._position, self._position, self._check, own))

    def _batch(self, count: int) -> Any:
        batch = self._open() if self._batches is None else next(self._batches, None)
        if batch is None:
            raise StopIteration
        batch = _sized(batch, as_list=self._source.dealer is not None)
        before, self._position = self._position, self._position + len(batch)
        if len(batch) and self._check is not None:
            with contextlib.suppress(Exception):
                self._check = _digest(next(iter(batch)), self._check + len(batch), _DEPTH)
            if before < self._start.base <= self._position:
                self._confirm()
        # By a short batch its source has ended, and its state may be the next pass's.
        is_whole = not self._keeps_state or self._source.size in (None, len(batch))
        dealer = self._source.dealer
        if is_whole and count % (dealer.world_size if dealer else 1) == 0:
            self._note(self._own())
        return batch

    def _confirm(self) -> None:
        start = self._start
        if start.check is not None and (start.base, start.check) != (self._position, self._check):
            raise self._astray()

    def _astray(self) -> Exception:
        self._batches, self._start = iter(()), self._start._replace(check=None)
        return SampleError(
            f"the {type(self._source.thing).__name__} did not repeat its first "
            f"{self._start.offset} samples, so going on would lose some and repeat others; seed "
            "it, or give it the methods state_dict and load_state_dict"
        )


def _sized(batch: Any, as_list: bool) -> Any:
    """Where it can be, it stays what the batch sampler made it, for `__getitems__`."""
    if not isinstance(batch, Iterable):
        return Whole([batch])
    return batch if hasattr(batch, "__len__") and not as_list else list(batch)


def _digest(value: Any, crc: int, depth: int) -> int:
    """Of a little of `value`, the same in every process. Saved states hold it."""
    if isinstance(value, torch.Tensor):
        text = _numbers(value.detach().reshape(-1)[:_ELEMENTS].tolist())
    elif isinstance(value, str | bytes):
        text = ascii((len(value), value[: 4 * _ELEMENTS]))
    elif isinstance(value, np.ndarray | np.generic):
        text = _numbers(value.flat[:_ELEMENTS].tolist())
    elif isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        for part in itertools.islice(parts, _PARTS if depth else 0):
            crc = _digest(part, crc, depth - 1)
        text = ""
    else:
        text = _numbers([value])
    return zlib.crc32(text.encode(), crc & 0xFFFF_FFFF)


def _numbers(values: list[Any]) -> str:
    """Floats are rounded, since another processor may not give their last bits."""
    numbers = (value for value in values if isinstance(value, int | float))
    return " ".join(format(value, ".3g" if isinstance(value, float) else "d") for value in numbers)
