"""What it takes for Lightning's checkpoints to hold a loader's true position."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sized
from dataclasses import dataclass


def reads_ahead(loader: Sized) -> bool:
    """For `state_dict`: whether its caller has taken a batch that it has not trained on.

    Lightning does so with a loader that has no length, to learn which batch is the last, and has no
    way to tell the loader. A resume from the plain state would lose that batch.
    """
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if not caller.endswith(".utilities.combined_loader"):
        return False
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return True
    return False


@dataclass(frozen=True)
class Listener:
    """Lightning tells the epoch only to a loader's `sampler`."""

    set_epoch: Callable[[int], None]
