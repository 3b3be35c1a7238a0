"""The table of contenders, with the best settings found for each workload.

A contender is a function `(Setup, **settings) -> Epochs`. Its module is imported only in the
process that measures it, so that no contender pays for another's libraries.
"""

from collections.abc import Callable, Iterator
from ctypes.util import find_library
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from benches.workloads import (
    CACHED,
    COLD,
    HANDOFF,
    IMAGES,
    LARGE,
    LARGE_LATER,
    LATER,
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
    environment: dict[str, str] = field(default_factory=dict)

    def lacks(self) -> str | None:
        """The system packages that it needs, if they are missing."""
        if self.contender == FFCV and not find_spec("ffcv"):
            return "libopencv-dev and libturbojpeg0-dev"
        return "ffmpeg" if self.contender == SPDL and not find_library("avfilter") else None

    def factory(self) -> Callable[..., Epochs]:
        return resolve_name(f"{__name__}.{self.function}")


RINGFEED = "ringfeed"
RINGFEED_WINDOWED = "ringfeed-windowed"
RINGFEED_DROP_IN = "ringfeed-drop-in"
RINGFEED_NO_INDEX = "ringfeed-no-index"
RINGFEED_DRAFT = "ringfeed-draft"
OURS = frozenset({RINGFEED, RINGFEED_WINDOWED, RINGFEED_DROP_IN, RINGFEED_NO_INDEX, RINGFEED_DRAFT})
TORCH_WORKERS = "torch-workers"
TORCH_WORKERS_GETITEMS = "torch-workers-getitems"
TORCH_INLINE = "torch-inline"
TORCH_INLINE_SLICES = "torch-inline-slices"
MLX_DATA = "mlx-data"
SPDL = "spdl"
DALI = "dali"
GRAIN = "grain"
FFCV = "ffcv"
WEBDATASET = "webdataset"
DATASETS = "datasets"
DATASETS_THREADS = "datasets-threads"
SOUNDFILE = "soundfile"


# docs/benchmarks.md lists the settings that were tried.
def _on_jpegs(workload: Workload, *only: str) -> list[Entry]:
    entries = [
        Entry(RINGFEED, workload, "ringfeed_loader:load"),
        Entry(TORCH_WORKERS, workload, "torch_images:load", {"prefetch": 8}),
        Entry(MLX_DATA, workload, "mlx_data:images", {"by_sample": True}),
        Entry(SPDL, workload, "spdl_threads:images", {"extra_workers": 1}),
        Entry(DALI, workload, "dali_cpu:images"),
        Entry(GRAIN, workload, "grain_opencv:images", {"extra_workers": 1}),
    ]
    return [entry for entry in entries if not only or entry.contender in only]


SWEEP_ENTRIES = (
    Entry(RINGFEED, IMAGES, "ringfeed_loader:load", {"share": True}),
    Entry(TORCH_WORKERS, IMAGES, "torch_images:load", {"prefetch": 8, "extra_workers": -1}),
)

ENTRIES = (
    *_on_jpegs(IMAGES),
    Entry(RINGFEED_DROP_IN, IMAGES, "torch_images:load", {"prefetch": 8}),
    *_on_jpegs(LATER),
    Entry(RINGFEED_NO_INDEX, LATER, "ringfeed_loader:load", {}, {"RINGFEED_JPEG_INDEX": "0"}),
    Entry(RINGFEED, CACHED, "ringfeed_loader:load", {"cache": "4GiB"}),
    Entry(FFCV, CACHED, "ffcv_raw:images"),
    *_on_jpegs(COLD, RINGFEED, TORCH_WORKERS, MLX_DATA),
    *_on_jpegs(LARGE, RINGFEED, MLX_DATA),
    Entry(RINGFEED_DRAFT, LARGE, "ringfeed_loader:load", {"draft": True}),
    *_on_jpegs(LARGE_LATER, RINGFEED),
    Entry(RINGFEED_DRAFT, LARGE_LATER, "ringfeed_loader:load", {"draft": True}),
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
