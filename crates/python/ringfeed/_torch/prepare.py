"""`ringfeed.prepare`.

Accelerate's `prepare` builds a torch loader around its own sharding, and wraps that. The wrapper
does all the rest, so it is kept, and only the loader inside it is replaced.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from accelerate import data_loader as wrappers  # type: ignore[import-untyped]
from torch.utils import data

from ringfeed import _native
from ringfeed._loader import Loader
from ringfeed._torch.loader import DataLoader
from ringfeed._torch.sampling import KeyedShuffle

_WRAPPERS = wrappers.DataLoaderShard, wrappers.DataLoaderDispatcher
_TORCHS = inspect.signature(data.DataLoader).parameters.keys()
_OURS = inspect.signature(DataLoader).parameters.keys()


def prepare(accelerator: Any, loader: data.DataLoader[Any] | Loader) -> Any:
    """What `accelerator.prepare(loader)` returns, with ringfeed doing the loading.

    Args:
        accelerator: An `accelerate.Accelerator`.
        loader: A `DataLoader` of ringfeed's or torch's, a `Loader`, or what Accelerate's `prepare`
            or `skip_first_batches` returned. One that is sharded already is not sharded again.
    """
    if isinstance(loader, _WRAPPERS):
        return _take_over(loader)
    if not isinstance(loader, data.DataLoader | Loader):
        raise TypeError(
            f"ringfeed.prepare takes an Accelerator and a loader, not {type(loader).__name__}; "
            "give models, optimisers and schedulers to accelerator.prepare"
        )
    ours = loader if isinstance(loader, DataLoader | Loader) else _rebuilt(loader, {})
    if isinstance(ours, Loader) or _is_sharded(ours):
        prepared, options = _wrap_sharded(accelerator, ours), {}
    else:
        sampler = wrappers.get_sampler(ours)
        prepared = accelerator.prepare(ours)
        if not isinstance(prepared, _WRAPPERS):
            raise _native.SpecError(
                f"ringfeed.prepare does not support {accelerator.distributed_type}; give the "
                "loader rank and world_size, and use it as it is"
            )
        if isinstance(sampler, KeyedShuffle):
            # `use_seedable_sampler` has put one with another seed in its place.
            prepared.set_sampler(sampler)
        options = ours._options._asdict()
    inner = prepared.base_dataloader
    inner.worker_init_fn = _Options(options, inner.worker_init_fn)
    prepared.iteration = _epoch(ours)
    return _take_over(prepared)


@dataclass(frozen=True)
class _Options:
    """Accelerate copies only torch's arguments, so ours ride on `worker_init_fn`."""

    arguments: dict[str, Any]
    init_fn: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if self.init_fn:
            self.init_fn(worker)


def _take_over(prepared: Any) -> Any:
    inner = prepared.base_dataloader
    if isinstance(inner, DataLoader | _PassThrough):
        return prepared
    if isinstance(inner.dataset, _Batches):
        prepared.base_dataloader = _PassThrough(inner.dataset)
        ours = inner.dataset.loader
    else:
        init_fn = inner.worker_init_fn
        options = init_fn.arguments if isinstance(init_fn, _Options) else {}
        prepared.base_dataloader = ours = _rebuilt(inner, options)
        prepared.set_epoch = partial(_set_epoch, prepared, ours)
    prepared.load_state_dict = partial(_load_state_dict, prepared, ours)
    if isinstance(prepared, wrappers.DataLoaderDispatcher) and prepared.state.num_processes > 1:
        prepared.state_dict = prepared.load_state_dict = _refuse_state
    prepared._update_state_dict()
    return prepared


def _set_epoch(prepared: Any, ours: DataLoader[Any], epoch: int) -> None:
    # The wrapper tells the samplers, but the samples' seeds follow the epoch too.
    type(prepared).set_epoch(prepared, epoch)
    ours._sampling.epoch = epoch
    # It does not reach through all the layers that `skip_first_batches` leaves.
    if isinstance(ours._sampling.inner, KeyedShuffle):
        ours._sampling.inner.set_epoch(epoch)


def _refuse_state(*_: object) -> NoReturn:
    raise _native.SpecError(
        "under dispatch_batches the first process reads ahead for the others, so its state would "
        "lose samples; use skip_first_batches, or dispatch_batches=False"
    )


def _load_state_dict(prepared: Any, ours: Any, state: dict[str, Any]) -> None:
    # Each of the wrapper's loops starts by setting the epoch to its own count.
    ours.load_state_dict({key: state[key] for key in state if key != "_iterator_finished"})
    prepared.iteration = _epoch(ours)
    prepared._update_state_dict()


def _epoch(loader: DataLoader[Any] | Loader) -> int:
    return loader.epoch if isinstance(loader, Loader) else loader._sampling.epoch


def _rebuilt(loader: data.DataLoader[Any], options: dict[str, Any]) -> DataLoader[Any]:
    # torch fills in the attributes that it was not given, and refuses them as arguments.
    if isinstance(loader.dataset, data.IterableDataset):
        derived = {"sampler", "batch_sampler"}
    elif loader.batch_size is None and loader.batch_sampler is not None:
        derived = {"sampler", "batch_size"}
    else:
        derived = {"batch_sampler"}
    names = (_OURS & _TORCHS) - derived - {"shuffle"}
    return DataLoader(**{name: getattr(loader, name) for name in names}, **options)


def _is_sharded(loader: DataLoader[Any]) -> bool:
    samplers = loader.sampler, loader.batch_sampler, wrappers.get_sampler(loader)
    return loader._options.rank is not None or any(
        isinstance(s, data.DistributedSampler) for s in samplers
    )


def _wrap_sharded(accelerator: Any, loader: DataLoader[Any] | Loader) -> Any:
    prepared = wrappers.DataLoaderShard(
        _Batches(loader),
        batch_size=None,
        collate_fn=_as_it_is,
        device=accelerator.device if accelerator.device_placement else None,
        rng_types=[kind for kind in accelerator.rng_types if kind != "generator"],
        _non_blocking=accelerator.non_blocking,
    )
    # With this mark the accelerator only takes note of it, now and whenever it is given it again.
    prepared._is_accelerate_prepared = True
    return accelerator.prepare_data_loader(prepared)


class _Batches(data.IterableDataset[Any]):
    """A loader that shards itself, posing as the dataset. `skip_first_batches` builds a new loader
    from the dataset, and with the real one that would give every process all the samples."""

    def __init__(self, loader: DataLoader[Any] | Loader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __len__(self) -> int:
        """In samples, which is what `len(loader.dataset)` is asked for."""
        if isinstance(self.loader, Loader):
            raise TypeError("a Loader has no dataset; len(loader) counts its batches")
        return len(self.loader.dataset)  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)


class _PassThrough(data.DataLoader[Any]):
    """Passes on a loader's batches, and the methods that torch's class lacks."""

    dataset: _Batches

    def __init__(self, batches: _Batches) -> None:
        super().__init__(batches, batch_size=None, collate_fn=_as_it_is)

    def __iter__(self) -> Any:
        return iter(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset.loader, name)


def _as_it_is(batch: Any) -> Any:
    return batch
