"""ringfeed's `Loader`, on a daemon that is already running."""

from operator import itemgetter
from pathlib import Path
from typing import Any

import ringfeed
from benches.contenders import Epochs, Setup
from benches.workloads import CROP, IMAGES, Workload


def load(setup: Setup, **stream_keys: Any) -> Epochs:
    loader = ringfeed.Loader(spec(setup.workload) | stream_keys, socket=str(setup.socket))
    field = itemgetter("image" if setup.workload == IMAGES else "x")
    return lambda: map(field, loader)


def spec(workload: Workload) -> dict[str, Any]:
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


def array_spec(path: Path, batch_size: int) -> dict[str, Any]:
    return {
        "source": {"kind": "npy", "fields": {"x": str(path)}},
        "shuffle": True,
        "batch": {"size": batch_size},
    }
