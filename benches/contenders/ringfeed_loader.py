"""ringfeed's `Loader`, on a daemon that is already running."""

from operator import itemgetter
from pathlib import Path
from typing import Any

import ringfeed
from benches import data
from benches.contenders import Epochs, Setup
from benches.workloads import CROP, IMAGES, SORT_WINDOW, Workload


def load(setup: Setup, lengths: str | None = None, **stream_keys: Any) -> Epochs:
    stream = spec(setup.workload) | stream_keys
    if lengths:
        stream["batch"]["lengths"] = lengths
    loader = ringfeed.Loader(stream, socket=str(setup.socket))
    field = itemgetter("image" if setup.workload == IMAGES else "x")
    return lambda: map(field, loader)


def spec(workload: Workload) -> dict[str, Any]:
    if workload.ragged:
        batch = {"key": "x", "max_elements": workload.batch_size, "window": SORT_WINDOW}
        return ragged_spec(workload.path(), batch)
    if workload != IMAGES:
        return array_spec(workload.path(), workload.batch_size)
    return {
        "source": {"kind": "image_folder", "path": str(workload.path())},
        "shuffle": True,
        "ops": [
            {"op": "decode_image"},
            # The default scale and ratio are torchvision's, and so the workload's.
            {"op": "random_resized_crop", "size": CROP},
            {"op": "random_hflip"},
        ],
        "batch": {"size": workload.batch_size},
    }


def ragged_spec(folder: Path, batch: dict[str, Any]) -> dict[str, Any]:
    files = {"values": str(folder / data.VALUES), "offsets": str(folder / data.OFFSETS)}
    return {"source": {"kind": "ragged", **files, "field": "x"}, "shuffle": True, "batch": batch}


def array_spec(path: Path, batch_size: int) -> dict[str, Any]:
    return {
        "source": {"kind": "npy", "fields": {"x": str(path)}},
        "shuffle": True,
        "batch": {"size": batch_size},
    }
