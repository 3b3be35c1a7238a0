"""Grain, which has no decoder, around OpenCV's."""

import random
from collections.abc import Iterator
from itertools import count

import cv2
import grain
import numpy as np

from benches.contenders import Epochs, Setup, crops
from benches.workloads import CROP


def _load(sample: tuple[str, int]) -> tuple[np.ndarray, int]:
    image = cv2.imread(sample[0], cv2.IMREAD_COLOR_RGB)
    top, left, height, width = crops.draw(*image.shape[:2])
    # The only one of OpenCV's filters that antialiases.
    part = image[top : top + height, left : left + width]
    image = cv2.resize(part, (CROP, CROP), interpolation=cv2.INTER_AREA)
    return cv2.flip(image, 1) if random.getrandbits(1) else image, sample[1]


def images(setup: Setup, by_sample: bool = False, extra_workers: int = 0) -> Epochs:
    """`by_sample` spreads samples over the threads instead of batches."""
    cv2.setNumThreads(0)
    size, threads = setup.workload.batch_size, setup.workers_plus(extra_workers)
    samples, seeds = grain.MapDataset.source(crops.labelled(setup.workload.path())), count()

    def epoch() -> Iterator[np.ndarray]:
        loaded = samples.shuffle(next(seeds)).map(_load)
        if by_sample:
            batches = loaded.to_iter_dataset(grain.ReadOptions(threads, 2 * size)).batch(size)
        else:
            batches = loaded.batch(size).to_iter_dataset(grain.ReadOptions(threads, 2 * threads))
        return (batch for batch, _labels in batches)

    return epoch
