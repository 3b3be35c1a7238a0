"""A drop-in's saved state. Users store it, so every later release must read it."""

from __future__ import annotations

import json
import logging
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ringfeed._native import SpecError
from ringfeed._torch.generators import States, from_text, to_text
from ringfeed._torch.reel import Place

_VERSION = 1
_LOADER = "DataLoader"


@dataclass(frozen=True)
class Saved:
    """Where a loader goes on."""

    epoch: int
    step: int = 0
    places: tuple[Place, ...] = ()
    """The sampler's, or for an iterable dataset each worker's."""
    done: tuple[int, ...] = ()
    """With `in_order=False`: the later steps that were delivered."""
    turn: int = 0
    """The worker whose batch is next."""
    seeds: tuple[int | None, ...] = (None, None, None)
    """What the loop drew: for the workers, for a DataPipe, and for a `RandomSampler`."""
    told: tuple[int | None, ...] = (None, None, None)
    """The `epoch` of the batch sampler, the sampler and the dataset, if they have `set_epoch`."""
    generators: States | None = None
    """The user's own."""

    @property
    def is_under_way(self) -> bool:
        return self.step > 0 or bool(self.done)

    def unchecked(self) -> Saved:
        return replace(self, places=tuple(place._replace(check=None) for place in self.places))


@dataclass(frozen=True)
class Identity:
    """What a position is a position in."""

    spec: dict[str, Any]
    """It must always be the same."""
    workers: int | None
    """For an iterable dataset."""
    rank: tuple[int, int] | None
    """With the world size, unless every rank has the same state at any world size."""
    is_dealt: bool
    """Whether all ranks read the same, and each keeps its part."""


def write(saved: Saved, identity: Identity, rank: tuple[int, int]) -> dict[str, Any]:
    """Every state has the same keys with no table below them, except `spec`, whose keys are fixed
    too. A checkpoint that is stored key by key reads back only those that a new loader has."""
    owns = tuple(place.own for place in saved.places)
    is_plain = _is_json([*owns])
    places = [
        [offset, base, check, own if is_plain else None, to_text(origin or {})]
        for offset, base, check, own, origin in saved.places
    ]
    position = {
        "places": places,
        "done": saved.done,
        "turn": saved.turn,
        "seeds": saved.seeds,
        "told": saved.told,
        "generators": to_text(saved.generators or {}),
    }
    index, world_size = identity.rank or (rank if saved.done else (None, None))
    return {
        "version": _VERSION,
        "loader": _LOADER,
        "epoch": saved.epoch,
        "step": saved.step,
        "position": json.dumps(position),
        "own": None if is_plain else owns,
        "spec": identity.spec,
        "workers": identity.workers,
        "rank": None if identity.is_dealt and not saved.done else index,
        "world_size": world_size,
    }


def _is_json(value: Any) -> bool:
    """Whether it comes back from JSON just as it is."""
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)


def read(
    state: Mapping[str, Any], identity: Identity, rank: tuple[int, int], strict: bool
) -> Saved:
    _check_kind(state)
    try:
        saved = _parse(state)
        difference = _difference(state, saved, identity, rank)
    except Exception as error:
        raise SpecError(f"the state is damaged: {error!r}") from None
    if difference and strict:
        raise SpecError(f"the state is from {difference}; strict=False takes its position anyway")
    if difference:
        logging.getLogger("ringfeed").warning("the state is from %s", difference)
    # Lightning gives every rank the state of the first, whose samples are others.
    return saved if strict and state["rank"] in (None, rank[0]) else saved.unchecked()


def _check_kind(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise SpecError(f"a state is the dict that state_dict gave, not {type(state).__name__}")
    version, loader = state.get("version"), state.get("loader")
    if type(version) is not int or type(loader) is not str or version < 1:
        raise SpecError('this is not a loader\'s state: it lacks "version" or "loader"')
    if version > _VERSION:
        raise SpecError(
            f"the state has version {version}, and this release reads up to version {_VERSION}; "
            "upgrade ringfeed"
        )
    if loader != _LOADER:
        raise SpecError(f"the state is from a {repr(loader)[1:-1]}, not from a {_LOADER}")


def _count(value: Any) -> int:
    if not 0 <= operator.index(value) < 1 << 64:
        raise ValueError(f"{value} is out of range")
    return operator.index(value)


def _three(values: Any) -> tuple[int | None, ...]:
    first, second, third = (None if value is None else int(value) for value in values)
    return first, second, third


def _parse(state: Mapping[str, Any]) -> Saved:
    position = json.loads(state["position"])
    places = [
        Place(_count(offset), _count(base), check, own, from_text(origin) or None)
        for offset, base, check, own, origin in position["places"]
    ]
    if state["own"] is not None:
        places = [place._replace(own=own) for place, own in zip(places, state["own"], strict=True)]
    if state["step"] and not places:
        raise ValueError("it has a step and no position")
    return Saved(
        _count(state["epoch"]),
        _count(state["step"]),
        tuple(places),
        tuple(map(_count, position["done"])),
        _count(position["turn"]),
        _three(position["seeds"]),
        _three(position["told"]),
        from_text(position["generators"]),
    )


def _difference(
    state: Mapping[str, Any], saved: Saved, identity: Identity, rank: tuple[int, int]
) -> str | None:
    """It reads on after "is from"."""
    workers, index, world_size = state["workers"], state["rank"], state["world_size"]
    for key, now in identity.spec.items():
        if (was := state["spec"].get(key)) != now:
            what = "other data" if key == "samples" else "another loader"
            return f"{what}: {key} was {was!r} and is {now!r}"
    has_own = any(place.own is not None for place in saved.places)
    if not (saved.is_under_way or has_own):
        return None
    if workers != identity.workers:
        return f"another loader: num_workers was {workers!r} and is {identity.workers}"
    if world_size not in (None, rank[1]):
        return (
            f"world size {world_size!r}, and this is world size {rank[1]}; only a loader that "
            "samples by itself, in order, can change that within an epoch"
        )
    if index not in (None, rank[0]) and (has_own or saved.done):
        return f"rank {index!r}, and this is rank {rank[0]}; each rank must save its own"
    return None
