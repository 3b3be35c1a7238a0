"""torch's `DataLoader` on sequences, with a batch sampler that keeps to a budget of elements."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Sampler

from benches import data
from benches.contenders import Epochs, Setup
from benches.contenders.torch_arrays import worker_options
from benches.workloads import SORT_WINDOW


class Sequences(Dataset):
    """The ordinary dataset: one sequence a call, for `pad_sequence`."""

    def __init__(self, path: Path) -> None:
        self.values, self.offsets = data.load_sequences(path)
        self.lengths = np.diff(self.offsets).astype(np.int16)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.values[self.offsets[index] : self.offsets[index + 1]])


class Batches(Sequences):
    """Gathers and pads a whole batch with no loop over its sequences."""

    def __init__(self, path: Path, gather: str) -> None:
        super().__init__(path)
        self.gather = {"take": self._take, "strided": self._strided}[gather]
        self.columns = np.arange(data.LONGEST, dtype=np.int16)
        if gather == "strided":
            # Row i is what follows token i. The last rows need room, which takes a copy.
            self.runs = sliding_window_view(np.pad(self.values, (0, data.LONGEST)), data.LONGEST)
            # Row n has all bits set in its first n elements.
            edge = np.repeat(np.int32([-1, 0]), data.LONGEST)
            self.masks = sliding_window_view(edge, data.LONGEST)[::-1]

    def __getitems__(self, indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.gather(self.offsets.take(indices), self.lengths.take(indices)))

    def _take(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Makes an index for each element."""
        columns = self.columns[: lengths[-1]]
        batch = self.values.take(starts[:, None] + columns, mode="clip")
        batch *= columns < lengths[:, None]
        return batch

    def _strided(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Copies each row whole, with the start of the next sequence, and then clears that."""
        width = lengths[-1]
        batch = self.runs[starts, :width]
        if lengths[0] != width:
            batch &= self.masks[lengths, :width]
        return batch


class Budget(Sampler):
    """Shuffles, sorts each window by length, cuts it by the budget, and shuffles its batches."""

    def __init__(self, lengths: np.ndarray, budget: int) -> None:
        self.lengths, self.budget = lengths, budget

    def __iter__(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng()
        order = random.permutation(len(self.lengths))
        for at in range(0, len(order), SORT_WINDOW):
            batches = list(self._cut(order[at : at + SORT_WINDOW]))
            random.shuffle(batches)
            yield from batches

    def _cut(self, window: np.ndarray) -> Iterator[np.ndarray]:
        # On 16 bits, NumPy's stable sort is a radix sort.
        window = window.take(self.lengths.take(window).argsort(kind="stable"))
        # Where a batch may start at the earliest if it ends with each sequence. This ascends.
        earliest = np.arange(1, len(window) + 1) - self.budget // self.lengths.take(window)
        start = 0
        while start < len(window):
            end = earliest.searchsorted(start, "right")
            yield window[start:end]
            start = end


def workers(
    setup: Setup, gather: str = "strided", extra_workers: int = 0, prefetch: int = 2
) -> Epochs:
    return _load(setup, gather, **worker_options(setup, extra_workers, prefetch))


def inline(setup: Setup, gather: str = "strided") -> Epochs:
    torch.set_num_threads(setup.workers)
    return _load(setup, gather)


def _load(setup: Setup, gather: str, **options: Any) -> Epochs:
    path = setup.workload.path()
    if gather == "pad_sequence":
        dataset, collate = Sequences(path), lambda rows: pad_sequence(rows, batch_first=True)
    else:
        dataset, collate = Batches(path, gather), lambda batch: batch
    sampler = Budget(dataset.lengths, setup.workload.batch_size)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, **options)
    return lambda: map(torch.Tensor.numpy, loader)
