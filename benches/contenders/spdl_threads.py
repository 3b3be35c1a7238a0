"""SPDL: FFmpeg decodes, crops, resizes and flips, on threads in the trainer's process."""

import random
from collections.abc import Iterator

import numpy as np
import spdl.io
from spdl.pipeline import PipelineBuilder

from benches.contenders import Epochs, Setup, crops
from benches.workloads import CROP


def images(setup: Setup, extra_workers: int = 0, prefetch: int = 2) -> Epochs:
    samples, threads = crops.labelled(setup.workload.path()), setup.workers_plus(extra_workers)

    def decode(sample: tuple[str, int]) -> tuple[object, int]:
        packets = spdl.io.demux_image(sample[0])
        top, left, height, width = crops.draw(packets.height, packets.width)
        steps = [f"crop={width}:{height}:{left}:{top}", f"scale={CROP}:{CROP}:flags=bilinear"]
        steps += ["hflip"] * random.getrandbits(1) + ["format=rgb24"]
        return spdl.io.decode_packets(packets, filter_desc=",".join(steps)), sample[1]

    def collate(decoded: list[tuple[object, int]]) -> tuple[np.ndarray, np.ndarray]:
        frames, labels = zip(*decoded, strict=True)
        return spdl.io.to_numpy(spdl.io.convert_frames(frames)), np.array(labels)

    def epoch() -> Iterator[np.ndarray]:
        builder = PipelineBuilder().add_source(random.sample(samples, len(samples)))
        builder.pipe(decode, concurrency=threads, max_failures=0)
        builder.aggregate(setup.workload.batch_size).pipe(collate).add_sink(prefetch)
        pipeline = builder.build(num_threads=threads)
        with pipeline.auto_stop():
            yield from (batch for batch, _labels in pipeline)

    return epoch
