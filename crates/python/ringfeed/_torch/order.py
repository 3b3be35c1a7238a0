"""A drop-in's epochs, and this rank's indices in each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, SequentialSampler

from ringfeed import _native
from ringfeed._torch.sampling import Dealer, KeyedShuffle, Share, agreed, chunks


class Sampling:
    """A loader and its loops share one. `source` is the batch sampler, if there is one."""

    def __init__(
        self, source: Any, is_batched: bool, seed: int | None, dealer: Dealer | None
    ) -> None:
        self._batching = source if type(source) is BatchSampler and is_batched else None
        self._sampler = source if self._batching is None else source.sampler
        is_plain = self._batching is not None or not is_batched
        is_keyed = is_plain and isinstance(self._sampler, KeyedShuffle)
        self._shuffle: KeyedShuffle | None = self._sampler if is_keyed else None
        self._is_users = not (is_keyed or (is_plain and type(self._sampler) is SequentialSampler))
        self._is_batched = is_batched
        self._seed = seed or 0
        self.dealer = dealer
        self.depends_on_epoch = seed is not None or dealer is not None
        self._epoch = 0

    @property
    def epoch(self) -> int:
        """The one that the next loop starts. The shuffle keeps it, so that either can be told."""
        return self._shuffle.epoch if self._shuffle is not None else self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if self._shuffle is not None:
            self._shuffle.set_epoch(epoch)

    def key(self, epoch: int) -> int:
        return _native.key((self._seed, epoch))

    def shares(self, sampled: Iterator[Any], epoch: int) -> Iterator[Share]:
        """From what the batch sampler, or with no batching the sampler, yields."""
        if self._shuffle is not None:
            # By the time that a batch sampler asked it, the epoch would have moved on.
            sampled = self._batched(self._shuffle.order(epoch, 0))
        batches = sampled if self._is_batched else map(_alone, sampled)
        if self.dealer is None:
            return _Counted(batches)
        shares = self.dealer.deal(map(list, batches))
        return agreed(shares, self.key(epoch)) if self._is_users else shares

    def _batched(self, indices: Iterator[int]) -> Iterator[Any]:
        if self._batching is None:
            return indices
        size, drop_last = self._batching.batch_size, self._batching.drop_last
        return (batch for batch in chunks(indices, size) if len(batch) == size or not drop_last)


def _alone(index: Any) -> list[Any]:
    return [index]


class _Counted(Iterator[Share]):
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches
        self._position = 0

    def __next__(self) -> Share:
        indices = next(self._batches)
        if not hasattr(indices, "__len__"):
            indices = list(indices)
        start, self._position = self._position, self._position + len(indices)
        return Share(indices, start, self._position)
