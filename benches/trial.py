"""Measures one contender on one workload."""

import os
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, takewhile

import numpy as np

from benches import consumer, daemon, usage
from benches.contenders import OURS, Entry, Epochs, Setup
from benches.workloads import WARM_UP_SECONDS, Workload

MEMORY_SECONDS = 0.6
MEMORY_INTERVAL_SECONDS = 0.02


@dataclass(frozen=True)
class Result:
    rate: float
    """The workload's units per second."""
    cpu_seconds: float
    """Per 1,000 samples, over all processes."""
    memory_bytes: float | None = None
    first_batch_seconds: float | None = None
    median_wait_seconds: float | None = None
    p99_wait_seconds: float | None = None


def measure(entry: Entry, workers: int | None) -> Result:
    """Call this in a fresh process: it counts all the process's descendants as the loader's."""
    make, workload = entry.factory(), entry.workload
    os.environ.update(entry.environment)
    with daemon.serve(workers) if entry.contender in OURS else nullcontext() as server:
        setup = Setup(workload, workers or usage.cores(), server.socket if server else None)
        waits = array("d")
        cpu, start = usage.cpu_seconds(usage.family()), time.perf_counter()
        epochs = make(setup, **entry.settings)
        making = time.perf_counter() - start
        if workload.first_epoch:
            count = consumer.run_epochs(epochs, workload, waits)
            first_batch = making + waits[0]
        else:
            first_batch = making + _warm_up(epochs, workload)
            cpu, start = usage.cpu_seconds(usage.family()), time.perf_counter()
            count = consumer.run_epochs(epochs, workload, waits, seconds=workload.window_seconds)
        seconds = time.perf_counter() - start
        cpu = usage.cpu_seconds(usage.family()) - cpu

        median_wait, p99_wait = np.percentile(waits, (50, 99))
        del waits
        if workload.padded:
            consumer.check_padded(epochs(), workload)
        memory = _peak_memory(epochs, workload)
    rate, samples = count * workload.units() / seconds, count * workload.samples
    return Result(rate, cpu / samples * 1000, memory, first_batch, median_wait, p99_wait)


def _warm_up(epochs: Epochs, workload: Workload) -> float:
    """Runs untimed epochs and checks the first. Returns the wait for its first batch."""
    start = time.perf_counter()
    if workload.later_epochs:
        consumer.run_epochs(epochs, workload, waits := array("d"))
        return waits[0]
    batches = epochs()
    first = next(batches)
    first_wait = time.perf_counter() - start
    batches = chain([first.copy()], batches)
    del first  # A batch that is kept may hold a loader's buffer.
    check = consumer.check_sequences if workload.ragged else consumer.check_rows
    check(batches, workload)
    left = start + WARM_UP_SECONDS - time.perf_counter()
    consumer.run_epochs(epochs, workload, seconds=left, count=0)
    return first_wait


def _peak_memory(epochs: Epochs, workload: Workload) -> int:
    """Goes on with the same loop, untimed, while a thread samples the memory."""
    pids = usage.family()

    def sample() -> int:
        end, peak = time.perf_counter() + MEMORY_SECONDS, 0
        while time.perf_counter() < end:
            peak = max(peak, usage.memory_bytes(pids))
            time.sleep(MEMORY_INTERVAL_SECONDS)
        return peak

    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(sample)
        consumer.consume(
            takewhile(lambda _: not peak.done(), consumer.endless(epochs)), workload, array("d")
        )
        return peak.result()
