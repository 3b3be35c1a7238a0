"""One loop's requests, and how far the user has got with their batches.

Batches are loaded ahead, so each comes with a ticket that is handed in when the user gets it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ringfeed._torch.ahead import Ahead
from ringfeed._torch.generators import GLOBAL, States
from ringfeed._torch.job import Request
from ringfeed._torch.order import Sampling, draw_seed
from ringfeed._torch.reel import Place, Reel, Source, keeps_state
from ringfeed._torch.sampling import Share, agreed, in_turn
from ringfeed._torch.state import Saved


class Indexed(Iterator[Request]):
    """Over a dataset with indices. A ticket is a step.

    `sampled` is the iterator that torch has made of the sampler, and `origin` what that drew from.
    """

    def __init__(
        self,
        sampling: Sampling,
        start: Saved,
        blank: Request,
        sampled: Iterator[Any],
        origin: States,
        in_order: bool,
    ) -> None:
        self._sampling, self._start, self._blank, self._in_order = sampling, start, blank, in_order
        self._seed = start.seeds[2]
        self._place = place = start.places[0] if start.places else Place()
        self._step, self._done = start.step, set(start.done)
        self._earlier = self._step, place
        self._steps = itertools.count(start.step)
        self._places: dict[int, Place] = {}
        """After each step that was drawn, from `_step` on."""
        self._peeked: Ahead[Request] = Ahead()
        self._reel = None
        self.turn = start.step
        self.is_over = False
        dealer = sampling.dealer
        self._shares: Iterator[Share]
        if sampling.is_direct:
            batches = sampling.direct(start.epoch, place.offset)
            self._shares = (dealer.deal if dealer else in_turn)(batches, place.offset)
            return
        # Ranks agree only on what is drawn under `agreed`.
        self._sampled = iter([sampled] if place == Place() and not dealer else [])
        are_globals = not dealer and not sampling.draws_seed
        source = Source(
            sampling.sampler,
            self._open,
            getattr(sampling.batching, "batch_size", None),
            dealer,
            sampling.generators,
            sampling.generators.own + GLOBAL * are_globals,
            borrows=not dealer,
        )
        if place == Place() and are_globals and not keeps_state(sampling.sampler):
            place = Place(origin=origin)
        self._shares = self._reel = Reel(source, place)
        if dealer:
            self._shares = agreed(self._reel, sampling.key(start.epoch))

    def _open(self) -> Iterator[Any]:
        sampling = self._sampling
        if sampling.draws_seed:
            self._seed = draw_seed() if self._seed is None else self._seed
            return sampling.seeded(self._seed)
        sampled = next(self._sampled, None)
        return sampling.lists(iter(sampling.source) if sampled is None else sampled)

    def __next__(self) -> Request:
        if self._peeked:
            return self._peeked.pop()
        while True:
            samples, position, end = next(self._shares)
            step = next(self._steps)
            self._places[step] = self._reel.place() if self._reel else Place(end)
            if step not in self._start.done:
                return Request(*self._blank[:3], step, position, samples)

    def receive(self, seat: int, request: Request, place: Place | None) -> int:
        return request.step

    def reach(self, ticket: int) -> None:
        self._earlier = self._step, self._place
        # In order, a batch that failed is left behind by the next one that does not.
        self._done.update(range(self._step, ticket + 1) if self._in_order else [ticket])
        self._settle()

    def _settle(self) -> None:
        while self._step in self._done and self._step in self._places:
            self._done.remove(self._step)
            self._place = self._places.pop(self._step)
            self._step += 1

    def save(self, is_behind: bool) -> Saved:
        if not (self._places or self._peeked or self.is_over):
            self._peeked.draw(self.__next__)
        self._settle()
        if self.is_over or not (self._places or self._peeked or is_behind):
            return Saved(self._start.epoch + 1)
        step, place = self._earlier if is_behind else (self._step, self._place)
        if self._done and place == Place() and self._reel:
            place = Place(origin=self._reel.place().origin)
        seeds, done = (*self._start.seeds[:2], self._seed), tuple(sorted(self._done))
        return replace(self._start, step=step, places=(place,), done=done, seeds=seeds)

    def carried(self) -> tuple[Place, ...]:
        return ()


class Streamed(Iterator[Request]):
    """Over an iterable dataset, of which each of `seats` workers reads a copy.

    With `lasts`, the same workers serve the next loop.
    """

    def __init__(self, start: Saved, blank: Request, seats: int, lasts: bool) -> None:
        self._start, self._blank, self._lasts = start, blank, lasts
        self.places = [*start.places, *[Place()] * seats][:seats]
        """After each worker's latest answer."""
        self._reached = self._earlier = replace(start, places=tuple(self.places))
        self._tickets = itertools.count()
        self._unreached: dict[int, tuple[int, Place]] = {}
        self._endings: dict[int, Place] = {}
        self.turn = start.turn
        self.is_over = False

    def __next__(self) -> Request:
        return self._blank

    def receive(self, seat: int, request: Request, place: Place | None) -> int:
        self.places[seat] = place or Place()
        self._unreached[ticket := next(self._tickets)] = seat, self.places[seat]
        return ticket

    def end(self, seat: int, place: Place | None) -> None:
        """`place` is where its worker would start the next loop."""
        self._endings[seat] = place or Place()

    def reach(self, ticket: int) -> None:
        (seat, place), last = self._unreached.pop(ticket), self._reached
        places = (*last.places[:seat], place, *last.places[seat + 1 :])
        self._earlier = last
        self._reached = replace(last, step=last.step + 1, places=places, turn=seat + 1)

    def save(self, is_behind: bool) -> Saved:
        if self.is_over and len(self._endings) == len(self.places):
            return Saved(self._start.epoch + 1)
        saved = self._earlier if is_behind else self._reached
        # One that has not answered yet starts from the dataset as it will be made then, and only a
        # replay can tell whether that fits the others.
        if not self._start.places and any(place.offset == 0 for place in saved.places):
            return replace(saved, places=tuple(place._replace(own=None) for place in saved.places))
        return saved

    def carried(self) -> tuple[Place, ...]:
        """Where new workers would have to start the next loop, to stand in for those that last."""
        latest = enumerate(Place(own=place.own) for place in self.places)
        places = tuple(self._endings.get(seat, place) for seat, place in latest)
        is_needed = any(place.own is not None or place.origin for place in places)
        return places if self._lasts and is_needed else ()


Course = Indexed | Streamed
