"""ringfeed's `Loader`, on a daemon that is already running."""

from operator import itemgetter
from pathlib import Path
from typing import Any

import ringfeed
from benches import data, formats
from benches.contenders import Epochs, Setup
from benches.workloads import CROP, IMAGES, MAX_TOKENS, SORT_WINDOW, Workload

# The field that a trainer reads, by workload; "image" or "x" for the others.
FIELDS = {"shards": "jpg", "texts": "tokens", "recordings": "audio"}


def load(
    setup: Setup, lengths: str | None = None, draft: bool = False, **stream_keys: Any
) -> Epochs:
    stream = spec(setup.workload) | stream_keys
    if lengths:
        stream["batch"]["lengths"] = lengths
    if draft:
        stream["ops"][0]["draft"] = draft
    loader = ringfeed.Loader(stream, socket=str(setup.socket))
    field = itemgetter(FIELDS.get(setup.workload.name, "image" if "ops" in stream else "x"))
    return lambda: map(field, loader)


def spec(workload: Workload) -> dict[str, Any]:
    if workload.ragged:
        batch = {"key": "x", "max_elements": workload.batch_size, "window": SORT_WINDOW}
        return ragged_spec(workload.path(), batch)
    match workload.name:
        case name if workload.sample_shape == IMAGES.sample_shape:
            kind = "tar" if name == "shards" else "image_folder"
            # The default scale and ratio are torchvision's, and so the workload's.
            crop = {"op": "random_resized_crop", "size": CROP}
            ops = [{"op": "decode_image"}, crop, {"op": "random_hflip"}]
        case "texts":
            kind, tokenizer = "parquet", str(formats.tokenizer())
            ops = [{"op": "tokenize", "tokenizer": tokenizer, "max_length": MAX_TOKENS}]
        case "recordings":
            kind, ops = "audio_folder", [{"op": "decode_audio"}]
        case _:
            return array_spec(workload.path(), workload.batch_size)
    source, batch = {"kind": kind, "path": str(workload.path())}, {"size": workload.batch_size}
    return {"source": source, "shuffle": True, "ops": ops, "batch": batch}


def ragged_spec(folder: Path, batch: dict[str, Any]) -> dict[str, Any]:
    files = {"values": str(folder / data.VALUES), "offsets": str(folder / data.OFFSETS)}
    return {"source": {"kind": "ragged", **files, "field": "x"}, "shuffle": True, "batch": batch}


def array_spec(path: Path, batch_size: int) -> dict[str, Any]:
    return {
        "source": {"kind": "npy", "fields": {"x": str(path)}},
        "shuffle": True,
        "batch": {"size": batch_size},
    }
