"""Sources whose samples differ in shape, and what their batches should hold."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

PATHS = ["index", "on_load"]
BOTH_PATHS = pytest.mark.parametrize("lengths", PATHS)


def sequences(lengths, *inner):
    """Samples in which every element is different and above 0."""
    values = np.arange(1, 1 + sum(lengths) * np.prod(inner, dtype=int), dtype=np.int32)
    return np.split(values.reshape(-1, *inner), np.cumsum(lengths)[:-1])


def random_sequences(seed, count, longest, shortest=1):
    return sequences(np.random.default_rng(seed).integers(shortest, longest + 1, count))


def ragged_spec(folder, batch, samples, **keys):
    """Saves `samples` in a new subfolder, and returns a spec that reads them as `tokens`."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    np.save(folder / "values.npy", np.concatenate(samples))
    np.save(folder / "offsets.npy", np.cumsum([0, *map(len, samples)]))
    source = {"kind": "ragged", "values": folder / "values.npy", "offsets": folder / "offsets.npy"}
    return {"source": source, "batch": batch, **keys}


def picture_spec(folder, batch, samples, **keys):
    """The same for uint8 samples of height x width x 1 or 3, as `image`. Both extents can vary."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    (folder / "a").mkdir()
    grey = samples[0].shape[2] == 1
    for number, sample in enumerate(samples):
        Image.fromarray(sample[..., 0] if grey else sample).save(folder / "a" / f"{number:04}.png")
    ops = [{"op": "decode_image", "mode": "L" if grey else "RGB"}, *keys.pop("ops", [])]
    return {"source": {"kind": "image_folder", "path": folder}, "ops": ops, "batch": batch, **keys}


def random_pictures(seed, count, side):
    random = np.random.default_rng(seed)
    shapes = random.integers(1, side + 1, (count, 2))
    return [random.integers(1, 200, (*shape, 3), np.uint8) for shape in shapes]


def with_batch(spec, **keys):
    return {**spec, "batch": {**spec["batch"], **keys}}


def merged(samples, pad=0, concat=None):
    """Stacks or concatenates samples, with every other axis padded at its end."""
    largest = np.max([sample.shape for sample in samples], axis=0)

    def padded(sample):
        widths = [(0, 0 if axis == concat else n) for axis, n in enumerate(largest - sample.shape)]
        return np.pad(sample, widths, constant_values=pad)

    parts = [padded(sample) for sample in samples]
    return np.stack(parts) if concat is None else np.concatenate(parts, concat)


def placed(samples, shape, pad=0):
    """One-dimensional samples as the first rows of an array of this shape."""
    rows = np.full(shape, pad, np.int32)
    for row, sample in zip(rows[: len(samples)], samples, strict=True):
        row[: len(sample)] = sample
    return rows


def assert_same(found, expected):
    """Unlike NumPy's default, this broadcasts nothing and compares dtypes."""
    np.testing.assert_array_equal(found, expected, strict=True)


def indices(batches):
    return [batch.indices.tolist() for batch in batches]


def all_indices(*epochs):
    return sorted(index for batches in epochs for batch in indices(batches) for index in batch)


def content(batch):
    """Everything that a batch tells, in a form that compares and holds no slot."""
    arrays = {name: np.asarray(value) for name, value in batch.items()}
    fields = {name: (value.shape, value.dtype, value.tobytes()) for name, value in arrays.items()}
    place = (batch.epoch, batch.step, batch.last_chunk)
    return place, batch.count, batch.step_elements, batch.indices.tolist(), fields


def run_ranks(daemon, spec, world_size):
    """Each rank's batches of the first epoch, and its `stats()` after them."""
    epochs, stats = [], []
    for rank in range(world_size):
        with daemon.loader(spec, rank=rank, world_size=world_size) as loader:
            epochs.append(list(loader))
            stats.append(loader.stats())
    return epochs, stats


def dropped_by(*stats):
    """The reasons that occur, with their counts over all the ranks."""
    totals = {why: sum(rank["dropped_by"][why] for rank in stats) for why in stats[0]["dropped_by"]}
    assert sum(totals.values()) == sum(rank["dropped"] for rank in stats)
    return {why: count for why, count in totals.items() if count}
