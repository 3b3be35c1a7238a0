"""Checks of the arguments that both kinds of loader take."""

import operator

from ringfeed._native import SpecError


def whole(name: str, value: int, bits: int) -> int:
    if not 0 <= operator.index(value) < 1 << bits:
        raise SpecError(f"{name} must be from 0 to 2**{bits} - 1, not {value}")
    return operator.index(value)


def given_rank(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise SpecError("give rank and world_size together, or neither")
    return whole("rank", rank, 32), whole("world_size", world_size, 32)
