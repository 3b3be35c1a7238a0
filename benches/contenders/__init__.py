"""The table of contenders, with the best settings found for each workload.

A contender is a function `(Setup, **settings) -> Epochs`. Its module is imported only in the
process that measures it, so that no contender pays for another's libraries.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from benches.workloads import (
    HANDOFF,
    IMAGES,
    RECORDINGS,
    ROWS,
    SHARDS,
    TEXTS,
    TINY,
    TOKENS,
    Workload,
)

Epochs = Callable[[], Iterator[np.ndarray]]
"""Each call starts a newly shuffled epoch, and yields each batch's main field, contiguous."""


@dataclass(frozen=True)
class Setup:
    workload: Workload
    workers: int
    socket: Path | None = None

    def workers_plus(self, extra: int) -> int:
        return max(1, self.workers + extra)


@dataclass(frozen=True)
class Entry:
    """How one contender runs one workload."""

    contender: str
    workload: Workload
    function: str
    settings: dict[str, Any] = field(default_factory=dict)

    def factory(self) -> Callable[..., Epochs]:
        return resolve_name(f"{__name__}.{self.function}")


RINGFEED = "ringfeed"
RINGFEED_WINDOWED = "ringfeed-windowed"
RINGFEED_DROP_IN = "ringfeed-drop-in"
OURS = frozenset({RINGFEED, RINGFEED_WINDOWED, RINGFEED_DROP_IN})
TORCH_WORKERS = "torch-workers"
TORCH_WORKERS_GETITEMS = "torch-workers-getitems"
TORCH_INLINE = "torch-inline"
TORCH_INLINE_SLICES = "torch-inline-slices"
MLX_DATA = "mlx-data"
WEBDATASET = "webdataset"
DATASETS = "datasets"
DATASETS_THREADS = "datasets-threads"
SOUNDFILE = "soundfile"

# docs/benchmarks.md lists the settings that were tried.
ENTRIES = (
    Entry(RINGFEED, IMAGES, "ringfeed_loader:load"),
    Entry(RINGFEED_DROP_IN, IMAGES, "torch_images:load", {"prefetch": 8}),
    Entry(TORCH_WORKERS, IMAGES, "torch_images:load", {"prefetch": 8}),
    Entry(MLX_DATA, IMAGES, "mlx_data:images", {"by_sample": True}),
    Entry(RINGFEED, ROWS, "ringfeed_loader:load"),
    Entry(RINGFEED_DROP_IN, ROWS, "torch_arrays:per_sample", {"extra_workers": 1}),
    Entry(TORCH_WORKERS, ROWS, "torch_arrays:per_sample", {"extra_workers": 1}),
    Entry(TORCH_WORKERS_GETITEMS, ROWS, "torch_arrays:per_batch", {"gather": "shared"}),
    Entry(TORCH_INLINE, ROWS, "torch_arrays:inline"),
    Entry(MLX_DATA, ROWS, "mlx_data:arrays", {"take": True}),
    Entry(RINGFEED, TINY, "ringfeed_loader:load"),
    Entry(RINGFEED_DROP_IN, TINY, "torch_arrays:per_sample", {"prefetch": 4}),
    Entry(TORCH_WORKERS, TINY, "torch_arrays:per_sample", {"prefetch": 4}),
    Entry(TORCH_WORKERS_GETITEMS, TINY, "torch_arrays:per_batch", {"slices": True}),
    Entry(TORCH_INLINE, TINY, "torch_arrays:inline"),
    Entry(TORCH_INLINE_SLICES, TINY, "torch_arrays:inline", {"slices": True, "gather": "select"}),
    Entry(MLX_DATA, TINY, "mlx_data:arrays", {"take": True, "extra_workers": -1, "prefetch": 16}),
    Entry(RINGFEED, HANDOFF, "ringfeed_loader:load"),
    Entry(TORCH_WORKERS, HANDOFF, "torch_arrays:per_sample"),
    Entry(RINGFEED, TOKENS, "ringfeed_loader:load"),
    Entry(RINGFEED_WINDOWED, TOKENS, "ringfeed_loader:load", {"lengths": "on_load"}),
    Entry(TORCH_WORKERS_GETITEMS, TOKENS, "torch_tokens:workers", {"prefetch": 8}),
    Entry(TORCH_INLINE_SLICES, TOKENS, "torch_tokens:inline"),
    Entry(MLX_DATA, TOKENS, "mlx_data:tokens"),
    Entry(RINGFEED, SHARDS, "ringfeed_loader:load"),
    Entry(WEBDATASET, SHARDS, "torch_formats:shards", {"prefetch": 8}),
    Entry(RINGFEED, TEXTS, "ringfeed_loader:load"),
    Entry(DATASETS, TEXTS, "torch_formats:texts", {"prefetch": 8}),
    Entry(DATASETS_THREADS, TEXTS, "torch_formats:texts", {"threads": True}),
    Entry(RINGFEED, RECORDINGS, "ringfeed_loader:load"),
    Entry(SOUNDFILE, RECORDINGS, "torch_formats:recordings"),
)
