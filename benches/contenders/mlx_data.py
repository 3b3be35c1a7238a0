"""mlx-data's pipelines, which run on threads in the trainer's process."""

from collections.abc import Iterator
from itertools import pairwise
from operator import itemgetter

import mlx.data as dx
import numpy as np

from benches import data
from benches.contenders import Epochs, Setup
from benches.workloads import CROP, CROP_RATIO, CROP_SCALE, SORT_WINDOW


def images(
    setup: Setup, by_sample: bool = False, extra_workers: int = 0, prefetch: int = 2
) -> Epochs:
    """`by_sample` spreads samples over the threads instead of batches."""
    size, threads = setup.workload.batch_size, setup.workers_plus(extra_workers)
    files = dx.buffer_from_vector(
        [
            {"image": bytes(file), "label": label}
            for label, folder in enumerate(sorted(setup.workload.path().iterdir()))
            for file in folder.iterdir()
        ]
    )

    def epoch() -> Iterator[np.ndarray]:
        samples = (
            files.shuffle()
            .load_image("image")
            .image_random_area_crop("image", CROP_SCALE, CROP_RATIO)
            .image_resize("image", CROP, CROP)
            .image_random_h_flip("image", 0.5)
        )
        if by_sample:
            batches = samples.to_stream().prefetch(prefetch * size, threads).batch(size)
        else:
            batches = samples.batch(size).to_stream().prefetch(prefetch * threads, threads)
        return map(itemgetter("image"), batches)

    return epoch


def arrays(setup: Setup, take: bool = False, extra_workers: int = 0, prefetch: int = 2) -> Epochs:
    """`take` gathers each batch with NumPy, instead of with mlx-data's own `batch`."""
    size, threads = setup.workload.batch_size, setup.workers_plus(extra_workers)
    # mlx-data refuses read-only arrays; a copy-on-write mapping is as cheap while nothing writes.
    rows = np.asarray(np.load(setup.workload.path(), mmap_mode="c"))
    samples = None if take else dx.buffer_from_vector([{"x": row} for row in rows])

    def epoch() -> Iterator[np.ndarray]:
        if samples is None:
            order = np.random.default_rng().permutation(len(rows))
            slices = [{"x": order[at : at + size]} for at in range(0, len(rows), size)]
            batches = dx.buffer_from_vector(slices).key_transform("x", lambda at: rows.take(at, 0))
        else:
            batches = samples.shuffle().batch(size)
        return map(itemgetter("x"), batches.to_stream().prefetch(prefetch * threads, threads))

    return epoch


def tokens(setup: Setup, extra_workers: int = 0, prefetch: int = 0) -> Epochs:
    """The threads read the next window. Without `prefetch`, the loop's own thread pads."""
    budget, threads = setup.workload.batch_size, setup.workers_plus(extra_workers)
    values, offsets = data.load_sequences(setup.workload.path())
    samples = dx.buffer_from_vector([{"x": values[start:end]} for start, end in pairwise(offsets)])

    def epoch() -> Iterator[np.ndarray]:
        stream = samples.shuffle().to_stream()
        batches = stream.dynamic_batch(SORT_WINDOW, "x", budget, shuffle=True, num_threads=threads)
        if prefetch:
            batches = batches.prefetch(prefetch * threads, threads)
        try:
            yield from map(itemgetter("x"), batches)
        finally:
            # A stream that is freed while it reads ahead can hang for good. This waits for it.
            batches.reset()

    return epoch
