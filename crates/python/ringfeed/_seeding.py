"""The global random generators that the user's code draws from."""

from __future__ import annotations

import random
import sys
from typing import Any


def seed_all(key: int) -> None:
    """Seeds Python's and NumPy's generators, and torch's CPU generator if torch is in use."""
    import numpy as np

    random.seed(key)
    # Without a word of its own, NumPy's generator would give the same numbers as Python's.
    np.random.seed((key & 0xFFFF_FFFF, key >> 32, 1))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key)


class Apart:
    """Within it, the generators run on from `key`. Outside it they are as if it never ran."""

    def __init__(self, key: int) -> None:
        self._key = key
        self._other: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        import numpy as np
        import torch

        other = self._other
        self._other = random.getstate(), np.random.get_state(), torch.get_rng_state()
        if other is None:
            seed_all(self._key)
        else:
            random.setstate(other[0])
            np.random.set_state(other[1])
            torch.set_rng_state(other[2])
