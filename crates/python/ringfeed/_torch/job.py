"""What it takes to load a loader's batches, in whichever process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ringfeed._torch.reel import Place
from ringfeed._torch.sampling import Dealer


@dataclass(frozen=True)
class Job:
    dataset: Any
    is_iterable: bool
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    """False for `batch_size=None`: a request has one index, and `collate_fn` gets its sample."""
    batch_size: int | None
    drop_last: bool
    seed: int | None
    dealer: Dealer | None

    @property
    def is_seeded(self) -> bool:
        """Whether nothing that is random may differ between runs or, for an iterable, ranks."""
        return self.dealer is not None if self.is_iterable else self.seed is not None


class Request(NamedTuple):
    loop: int
    """Tells one loop from the next, so that an iterable dataset starts again."""
    epoch: int
    shared_seed: int | None
    """For the shufflers of a DataPipe."""
    step: int
    position: int
    """Of its first index, in the epoch."""
    indices: list[Any]
    """Empty for an iterable dataset."""
    start: Place | None = None
    """For an iterable dataset: set in the first request that a worker gets in a loop."""
