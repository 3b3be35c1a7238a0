"""The data, and a loader for each kind of stream."""

import io
import random
import time
from pathlib import Path
from typing import Any

# The `python` op imports it, which would cost each new trainer a second.
import ml_dtypes  # noqa: F401
import numpy as np
from PIL import Image

import ringfeed


def make_data(folder: Path) -> None:
    draw = np.random.default_rng(0)
    for label in range(32):
        coarse = Image.fromarray(draw.integers(0, 256, (24, 32, 3), np.uint8))
        coarse.resize((320, 240), Image.Resampling.BICUBIC).save(jpeg := io.BytesIO(), "JPEG")
        (place := folder / "images" / str(label)).mkdir(parents=True)
        for number in range(16):
            (place / f"{number}.jpg").write_bytes(jpeg.getvalue())
    offsets = np.cumsum([0, *draw.integers(1, 500, 1500)])
    np.save(folder / "offsets.npy", offsets)
    np.save(folder / "values.npy", draw.integers(0, 50_000, offsets[-1], np.int32))
    np.save(folder / "rows.npy", draw.random((400, 1024), np.float32))


def loader(kind: str, folder: Path, seed: int, workers: int, wait: float, **place: Any) -> Any:
    """A Python stream brings `workers`, which `wait` at each sample as if for a disk. That keeps
    them occupied and the cores free. `place` is the rank, the world size and the socket."""
    if kind == "drop-in":
        dataset = _Noisy(np.load(folder / "rows.npy"), wait)
        return ringfeed.DataLoader(dataset, 4, True, num_workers=workers, seed=seed, **place)
    spec = {**_spec(kind, folder, workers, wait), "shuffle": True, "seed": seed, "prefetch": 8}
    return ringfeed.Loader(spec, job=f"{kind} {seed}", **place)


def _spec(kind: str, folder: Path, workers: int, wait: float) -> dict[str, Any]:
    text = {"kind": "ragged", "values": folder / "values.npy", "offsets": folder / "offsets.npy"}
    rows = {"kind": "npy", "fields": {"x": folder / "rows.npy"}}
    crop = [{"op": "random_resized_crop", "size": 64}, {"op": "random_hflip"}]
    return {
        "images": {
            "source": {"kind": "image_folder", "path": folder / "images"},
            "ops": [{"op": "decode_image"}, *crop],
            "batch": {"size": 16},
        },
        "windowed text": {
            "source": text,
            "batch": {"max_elements": 4096, "lengths": "on_load", "window": 128},
        },
        "packed text": {"source": text, "batch": {"size": 4, "pack": 1024}},
        "rows": {"source": rows, "batch": {"size": 8}},
        "python op": {
            "source": rows,
            "ops": [{"op": "python", "fn": _add_noise, "args": {"wait": wait}, "workers": workers}],
            "batch": {"size": 4},
        },
    }[kind]


def _add_noise(sample: dict[str, Any], wait: float) -> dict[str, Any]:
    time.sleep(wait)
    return {"x": sample["x"] + np.float32(np.random.rand() + random.random())}


class _Noisy:
    """A dataset for torch."""

    def __init__(self, rows: np.ndarray, wait: float) -> None:
        self._rows, self._wait = rows, wait

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        import torch

        sample = _add_noise({"x": self._rows[index]}, self._wait)
        return {**sample, "index": index, "draw": torch.rand(3)}
