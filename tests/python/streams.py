"""One stream of each kind, and batches as plain values that can be compared."""

import zlib

import numpy as np

from harness import npy_spec, numbered
from sequences import picture_spec, ragged_spec, sequences

KINDS = [
    "fixed",
    "cycling",
    "chunks",
    "dynamic",
    "dynamic on load",
    "packed",
    "packed on load",
    "mixed",
    "filtered on load",
    "augmented",
]


def stream(kind, folder):
    """Stored states name these specs and their data, so a kind never changes."""
    lengths = [1 + at * at * 7 % 23 for at in range(61)]
    keys = {"shuffle": True, "seed": 5}

    def rows(batch, **more):
        return npy_spec(folder, batch, {"x": numbered(61, 3)}, **keys, **more)

    def text(batch, **more):
        on_load = {"lengths": "on_load"} if kind.endswith("on load") else {}
        return ragged_spec(folder, {**batch, **on_load}, sequences(lengths), **keys, **more)

    match kind.removesuffix(" on load"):
        case "fixed":
            return rows({"size": 3, "accumulate": 4})
        case "cycling":
            return rows({"size": 7}, steps_per_epoch=11)
        case "chunks":
            return rows({"size": 7, "sizes": [2, 4]})
        case "dynamic":
            return text({"max_elements": 40, "min_elements": 30, "window": 6, "accumulate": 2})
        case "packed":
            return text({"size": 2, "pack": 16, "window": 9, "overlong": "split"})
        case "mixed":
            parts = [ragged_spec(folder, {}, sequences(lengths[at:]))["source"] for at in (20, 50)]
            source = {"kind": "mix", "sources": parts, "weights": [1, 2]}
            return {"source": source, "batch": {"size": 3}, **keys}
        case "filtered":
            return text({"size": 3}, ops=[{"op": "filter", "max_length": 12}])
        case "augmented":
            pictures = [
                (numbered(6, 18) * at).astype(np.uint8).reshape(6, 6, 3) for at in range(25)
            ]
            ops = [{"op": "random_crop", "size": 3}, {"op": "random_hflip"}]
            return picture_spec(folder, {"size": 3}, pictures, ops=ops, **keys)


def gist(batch):
    """All that a batch says, in the types of JSON."""
    fields = {
        name: [list(np.shape(value)), zlib.crc32(np.ascontiguousarray(value))]
        for name, value in batch.items()
    }
    place = [batch.epoch, batch.step, batch.last_chunk, batch.count, batch.step_elements]
    return [*place, batch.sources.tolist(), batch.indices.tolist(), fields]


def epochs(loader, count=1):
    return [gist(batch) for _ in range(count) for batch in loader]
