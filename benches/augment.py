"""Times each augmenting op beside torchvision's transform, on one core and real photographs."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benches import daemon, data
from benches.workloads import CROP

IMAGES = 256
SECONDS = 1.0
JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}

# The op, torchvision's class, the keys of both, and the dtype of the images.
CASES = (
    ("color_jitter", "ColorJitter", JITTER, "uint8"),
    ("rand_augment", "RandAugment", {}, "uint8"),
    ("rand_augment", "RandAugment", {"interpolation": "bilinear"}, "uint8"),
    ("trivial_augment", "TrivialAugmentWide", {}, "uint8"),
    ("random_erasing", "RandomErasing", {"p": 1}, "uint8"),
    ("random_erasing", "RandomErasing", {"p": 1}, "float32"),
    ("random_erasing", "RandomErasing", {"p": 1, "value": "random"}, "float32"),
)


def measure() -> list[tuple[float, float]]:
    """For each case, ringfeed's seconds an image and torchvision's. Channels are first."""
    from PIL import Image

    files = data.files_in(data.images())[:: data.IMAGE_COUNT // IMAGES][:IMAGES]
    pixels = np.stack([Image.open(file).resize((CROP, CROP)) for file in files])
    pixels = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
    return [
        (_ours(op, keys, pixels.astype(dtype)), _theirs(name, keys, pixels.astype(dtype)))
        for op, name, keys, dtype in CASES
    ]


def _ours(op: str, keys: dict[str, Any], images: np.ndarray) -> float:
    """The op's own stage, as the daemon's status tells it."""
    import ringfeed
    from benches.contenders import ringfeed_loader

    with tempfile.TemporaryDirectory(prefix="ringfeed-bench-") as folder, daemon.serve(1) as server:
        np.save(path := Path(folder) / "images.npy", images)
        spec = ringfeed_loader.array_spec(path, 8) | {"ops": [{"op": op, **keys}]}
        with ringfeed.Loader(spec, socket=str(server.socket)) as loader:
            end = time.perf_counter() + SECONDS
            while time.perf_counter() < end:
                sum(batch.count for batch in loader)
            [trainer] = server.status()["trainers"]
    [seconds] = [stage["seconds"] for stage in trainer["stages"] if stage["name"] == op]
    return seconds / trainer["samples_loaded"]


def _theirs(name: str, keys: dict[str, Any], images: np.ndarray) -> float:
    """Each image is in the processor's cache when its turn comes, as it is after an earlier op."""
    import torch
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    in_place = {"inplace": True} if name == "RandomErasing" else {}
    transform, times = getattr(v2, name)(**keys, **in_place), []
    while sum(times[IMAGES:]) < SECONDS:
        image = torch.from_numpy(images[len(times) % IMAGES].copy())
        start = time.perf_counter()
        transform(image)
        times.append(time.perf_counter() - start)
    return float(np.mean(times[IMAGES:]))
