"""NVIDIA DALI with no GPU: its decoder makes only the random crop."""

from collections.abc import Iterator

import numpy as np
from nvidia.dali import fn, pipeline_def

from benches.contenders import Epochs, Setup
from benches.workloads import CROP, CROP_RATIO, CROP_SCALE


def images(setup: Setup, extra_workers: int = 0, prefetch: int = 2) -> Epochs:
    workload, threads = setup.workload, setup.workers_plus(extra_workers)

    @pipeline_def(batch_size=workload.batch_size, num_threads=threads, device_id=None)
    def crops():
        jpegs, labels = fn.readers.file(file_root=str(workload.path()), shuffle_after_epoch=True)
        parts = fn.decoders.image_random_crop(
            jpegs, random_area=CROP_SCALE, random_aspect_ratio=CROP_RATIO
        )
        # A negative size mirrors, which saves a pass.
        width = CROP - 2.0 * CROP * fn.random.coin_flip()
        return fn.resize(parts, resize_x=width, resize_y=CROP), labels

    pipeline = crops(prefetch_queue_depth=prefetch)
    rest = np.empty((0, CROP, CROP, 3), np.uint8)

    def epoch() -> Iterator[np.ndarray]:
        # Its batches run on across epochs. What one has too many stands in for the next one's last.
        nonlocal rest
        for _ in range(workload.samples // workload.batch_size):
            yield np.asarray(pipeline.run()[0].as_tensor())
        left = workload.samples % workload.batch_size
        if len(rest) < left:
            rest = np.array(pipeline.run()[0].as_tensor())
        last, rest = rest[:left], rest[left:]
        yield last

    return epoch
