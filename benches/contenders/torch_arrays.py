"""torch's `DataLoader` on arrays: with workers, by sample or by batch, and without workers.

The drop-in runs the code for workers by sample.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from benches.contenders import Epochs, Setup

# Nothing writes to the mapped rows, and more workers than cores is a setting to try.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")
warnings.filterwarnings("ignore", "This DataLoader will create")


class Rows(Dataset):
    """The ordinary dataset: one row a call, stacked by torch's collation."""

    def __init__(self, path: Path) -> None:
        # A plain ndarray, because indexing the memmap subclass runs Python code.
        self.array = np.asarray(np.load(path, mmap_mode="r"))
        self.tensor = torch.from_numpy(self.array)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.tensor[index]


class Batches(Rows):
    """Gathers a whole batch in one call."""

    def __init__(self, path: Path, gather: str) -> None:
        super().__init__(path)
        self.gather = {"take": self._take, "select": self._select, "shared": self._shared}[gather]

    def __getitems__(self, indices: Sequence[int]) -> torch.Tensor:
        return self.gather(np.asarray(indices))

    def _take(self, indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self.array.take(indices, axis=0))

    def _select(self, indices: np.ndarray) -> torch.Tensor:
        """Uses all of torch's threads."""
        return self.tensor.index_select(0, torch.from_numpy(indices))

    def _shared(self, indices: np.ndarray) -> torch.Tensor:
        """Writes into shared memory, which saves a worker the copy on sending."""
        shape = (len(indices), *self.array.shape[1:])
        storage = torch.UntypedStorage._new_shared(len(indices) * self.array[0].nbytes)
        batch = self.tensor.new_empty(0).set_(storage).view(shape)
        self.array.take(indices, axis=0, out=batch.numpy(), mode="clip")
        return batch


class Slices(Sampler):
    """Slices of one permutation: torch's own samplers make a Python integer of every index."""

    def __init__(self, samples: int, batch_size: int) -> None:
        self.samples, self.batch_size = samples, batch_size

    def __iter__(self) -> Iterator[np.ndarray]:
        order = np.random.default_rng().permutation(self.samples)
        return (order[at : at + self.batch_size] for at in range(0, self.samples, self.batch_size))


def per_sample(setup: Setup, extra_workers: int = 0, prefetch: int = 2) -> Epochs:
    workload = setup.workload
    options = worker_options(setup, extra_workers, prefetch)
    return _arrays(
        loader_class(setup)(Rows(workload.path()), workload.batch_size, shuffle=True, **options)
    )


def per_batch(
    setup: Setup,
    gather: str = "take",
    slices: bool = False,
    extra_workers: int = 0,
    prefetch: int = 2,
) -> Epochs:
    return _batches(setup, gather, slices, **worker_options(setup, extra_workers, prefetch))


def inline(setup: Setup, gather: str = "take", slices: bool = False) -> Epochs:
    torch.set_num_threads(setup.workers)
    return _batches(setup, gather, slices)


def _batches(setup: Setup, gather: str, slices: bool, **options: Any) -> Epochs:
    workload = setup.workload
    if slices:
        options["batch_sampler"] = Slices(workload.samples, workload.batch_size)
    else:
        options |= {"batch_size": workload.batch_size, "shuffle": True}
    dataset = Batches(workload.path(), gather)
    return _arrays(DataLoader(dataset, collate_fn=lambda batch: batch, **options))


def _arrays(loader: DataLoader) -> Epochs:
    return lambda: map(torch.Tensor.numpy, loader)


def loader_class(setup: Setup) -> Callable[..., DataLoader]:
    """The one line that a user changes. Only ringfeed's contenders have a daemon."""
    if setup.socket is None:
        return DataLoader
    import ringfeed

    return partial(ringfeed.DataLoader, socket=setup.socket)


def worker_options(setup: Setup, extra_workers: int, prefetch: int) -> dict[str, Any]:
    return {
        "num_workers": setup.workers_plus(extra_workers),
        "prefetch_factor": prefetch,
        "persistent_workers": True,
        "multiprocessing_context": "fork",  # The fastest to start, and shares the mapping.
    }
