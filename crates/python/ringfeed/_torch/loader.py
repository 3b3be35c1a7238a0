"""`ringfeed.DataLoader`."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping, Sized
from os import PathLike
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils import data

from ringfeed import _lightning, _native, _ranks
from ringfeed._arguments import given_rank, whole
from ringfeed._device import parse_device
from ringfeed._torch import state
from ringfeed._torch.job import Job
from ringfeed._torch.loop import Loop
from ringfeed._torch.order import Sampling
from ringfeed._torch.sampling import Dealer, InOrder, KeyedShuffle

T_co = TypeVar("T_co", covariant=True)

# As saved states call them. Others go by the names of their classes.
_SAMPLERS: dict[type, str] = {
    data.SequentialSampler: "no shuffle",
    InOrder: "no shuffle",
    data.RandomSampler: "torch's shuffle",
    KeyedShuffle: "the seeded shuffle",
}


class Options(NamedTuple):
    """The arguments that torch's loader does not have."""

    device: torch.device | None
    seed: int | None
    rank: int | None
    world_size: int | None
    socket: str | PathLike[str] | None
    hang_seconds: float


class DataLoader(data.DataLoader[T_co]):
    """torch's `DataLoader`, with workers that write their batches into the daemon's rings.

    It takes torch's arguments, and these:

    Args:
        device: Batches are moved there, one ahead of the loop.
        seed: Seeds Python's, NumPy's and torch's generators for each sample, and the shuffle. The
            batches then depend on neither the number of workers nor their crashes.
        rank, world_size: Both or neither. With them, this process gets its part of each epoch.
        socket: The daemon's socket. By default `RINGFEED_SOCKET`, else the user's own, where a
            daemon is started if there is none.
        hang_seconds: A worker that takes longer over one batch is replaced.
    """

    # Frameworks rebuild a loader from its signature and from attributes of the same names.
    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        socket: str | PathLike[str] | None = None,
        hang_seconds: float = 600.0,
    ) -> None:
        if not hang_seconds > 0:
            raise _native.SpecError(f"hang_seconds must be more than 0, not {hang_seconds!r}")
        ranks = given_rank(rank, world_size)
        if ranks and not ranks[0] < ranks[1]:
            raise _native.SpecError(f"rank ({rank}) must be less than world_size ({world_size})")
        device = None if device is None else parse_device(device)
        seed = None if seed is None else whole("seed", seed, 64)
        # A subclass may have attributes of these names for purposes of its own.
        self._options = Options(device, seed, rank, world_size, socket, hang_seconds)
        for name, value in self._options._asdict().items():
            vars(self).setdefault(name, value)
        is_seeded = ranks is not None or seed is not None
        is_indexed = not isinstance(dataset, data.IterableDataset)
        if is_seeded and is_indexed and sampler is None and batch_sampler is None:
            if not shuffle:
                sampler = InOrder(dataset)  # type: ignore[arg-type]
            elif ranks or generator is None:
                sampler, shuffle = KeyedShuffle(dataset, seed or 0), None  # type: ignore[arg-type]
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        innermost = (
            self.sampler if batch_sampler is None else getattr(batch_sampler, "sampler", None)
        )
        if ranks and ranks[1] > 1 and isinstance(innermost, data.DistributedSampler):
            raise _native.SpecError(
                "a DistributedSampler and rank would shard the data twice; leave out rank and "
                "world_size, or the sampler (in Lightning: use_distributed_sampler=False)"
            )
        is_plain = batch_sampler is None or type(batch_sampler) is data.BatchSampler
        dealer = None
        if ranks:
            size = getattr(self.batch_sampler, "batch_size", 1) if is_plain else None
            drops = is_plain and getattr(self.batch_sampler, "drop_last", False)
            dealer = Dealer(*ranks, size, drops)
        self._sampling = Sampling(self, seed, dealer)
        self._loops: weakref.WeakSet[Loop] = weakref.WeakSet()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Options._fields and type(self) is DataLoader:
            raise ValueError(f"{name} cannot be set after a DataLoader is made")
        super().__setattr__(name, value)

    def _job(self) -> Job:
        return Job(
            dataset=self.dataset,
            is_iterable=isinstance(self.dataset, data.IterableDataset),
            collate_fn=self.collate_fn,
            is_batched=self._auto_collation,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            seed=self._options.seed,
            dealer=self._sampling.dealer,
        )

    def _get_iterator(self) -> Loop:
        loop = Loop(self)
        self._loops.add(loop)
        return loop

    def __iter__(self) -> Any:
        self._sampling.bind(self)
        # Persistent workers are their own process's, so a forked child starts others.
        if isinstance(self._iterator, Loop) and not self._iterator.is_usable():
            self._iterator = None
        return super().__iter__()

    def __len__(self) -> int:
        dealer = self._sampling.dealer
        if dealer is None:
            return super().__len__()
        if isinstance(self.dataset, data.IterableDataset):
            return dealer.steps(len(self.dataset))  # type: ignore[arg-type]
        self._sampling.bind(self)
        if self._sampling.is_direct and dealer.size:
            # The epoch may have begun at another world size.
            step, offset = self._sampling.resumed_at()
            return step + dealer.steps(max(0, len(self._sampling.sampler) - offset))
        counted = self.batch_sampler or self.sampler
        return dealer.steps(len(getattr(counted, "sampler", counted) if dealer.size else counted))  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop `epoch`, and tells the samplers and the dataset if they listen."""
        self._sampling.bind(self)
        self._sampling.set_epoch(whole("epoch", epoch, 64))

    def state_dict(self) -> dict[str, Any]:
        """The position after the latest batch. It is plain JSON if the user's own states are."""
        identity, is_ahead = self._identity(), _lightning.reads_ahead(self)
        for loop in [] if is_ahead else list(self._loops):
            loop.peek()
        return state.write(self._sampling.save(is_ahead), *identity)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Makes the next loop go on from there.

        With `strict`, a state from a loader that makes other batches is a `SpecError`.
        """
        self._sampling.load(state.read(state_dict, *self._identity(), strict))

    def _identity(self) -> tuple[state.Identity, tuple[int, int]]:
        """Also returns the rank and the world size."""
        sampling, dataset = self._sampling, self.dataset
        sampling.bind(self)
        inner = sampling.inner
        if sampling.dealer:
            rank = sampling.dealer.rank, sampling.dealer.world_size
        elif isinstance(inner, data.DistributedSampler):
            rank = inner.rank, inner.num_replicas
        else:
            rank = _ranks.of_world() or (0, 1)
        is_counted = isinstance(dataset, Sized) and not sampling.is_iterable
        kind = type(sampling.sampler)
        spec = {
            "sampler": None if sampling.is_iterable else _SAMPLERS.get(kind, kind.__name__),
            "samples": len(dataset) if is_counted else None,  # type: ignore[arg-type]
            "batch_size": getattr(self.batch_sampler, "batch_size", None),
            "drop_last": getattr(self.batch_sampler, "drop_last", None),
            "seed": None if sampling.seed is None else str(sampling.seed),
        }
        is_dealt = sampling.dealer is not None
        is_bound = sampling.is_users or (is_dealt and not sampling.is_direct)
        workers = self.num_workers if sampling.is_iterable else None
        return state.Identity(spec, workers, rank if is_bound else None, is_dealt), rank

    def close(self) -> None:
        """Ends its workers and frees their rings. Batches stay valid, and a loop may follow."""
        self._iterator = None
        for loop in list(self._loops):
            loop.close()

    def __enter__(self) -> DataLoader[T_co]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_loops": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loops=weakref.WeakSet(), _sampling=copy.copy(state["_sampling"]))
