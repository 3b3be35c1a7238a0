"""The limit for rows: threads that do nothing but copy shuffled rows into reused buffers."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np

from benches import usage
from benches.trial import Result
from benches.workloads import WARM_UP_SECONDS, WINDOW_SECONDS, Workload

NAME = "memcpy"


def measure(workload: Workload, workers: int | None) -> Result:
    threads = workers or usage.cores()
    rows = np.asarray(np.load(workload.path(), mmap_mode="r"))
    rows.max()  # Faults in the whole mapping.
    together = Barrier(threads)

    def copy_for(seconds: float, buffer: np.ndarray, rng: np.random.Generator) -> tuple[int, float]:
        start, copied = time.perf_counter(), 0
        while time.perf_counter() < start + seconds:
            # One call, without the GIL, makes one libc copy a row. In the default mode, `take`
            # would go through a temporary.
            indices = rng.choice(len(rows), len(buffer), replace=False)
            rows.take(indices, axis=0, out=buffer, mode="clip")
            copied += len(buffer)
        return copied, time.perf_counter() - start

    def run(seed: int) -> tuple[float, int, float]:
        rng = np.random.default_rng(seed)
        buffer = np.empty((workload.batch_size, *workload.sample_shape), workload.dtype)
        copy_for(WARM_UP_SECONDS, buffer, rng)
        together.wait()
        cpu = time.thread_time()
        copied, seconds = copy_for(WINDOW_SECONDS, buffer, rng)
        return copied / seconds, copied, time.thread_time() - cpu

    with ThreadPoolExecutor(threads) as pool:
        rate, copied, cpu = np.sum(list(pool.map(run, range(threads))), axis=0)
    return Result(rate, cpu / copied * 1000)
