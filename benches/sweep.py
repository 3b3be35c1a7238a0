"""Measures four jobs with one spec, each in a process of its own."""

import multiprocessing
import time
from contextlib import nullcontext
from dataclasses import dataclass

from benches import consumer, daemon, usage
from benches.contenders import OURS, Entry, Setup

JOBS = 4


@dataclass(frozen=True)
class Sweep:
    rate: float
    """Of all jobs together."""
    loads: float
    """For each sample of the epoch."""


def measure(entry: Entry, workers: int | None) -> Sweep:
    """Times the first epoch, from the making of the loaders to the end of the last."""
    make, workload = entry.factory(), entry.workload
    processes = multiprocessing.get_context("fork")
    together = processes.Barrier(JOBS + 1, timeout=600)
    with daemon.serve(workers) if entry.contender in OURS else nullcontext() as server:
        setup = Setup(workload, workers or usage.cores(), server.socket if server else None)

        def train() -> None:
            try:
                together.wait()
                epochs = make(setup, **entry.settings)
                consumer.run_epochs(epochs, workload)
                together.wait()
            except BaseException:
                together.abort()
                raise

        jobs = [processes.Process(target=train) for _ in range(JOBS)]
        for job in jobs:
            job.start()
        together.wait()
        start = time.perf_counter()
        together.wait()
        seconds = time.perf_counter() - start
        for job in jobs:
            job.join()
        loads = server.status()["samples_loaded"] / workload.samples if server else JOBS
    return Sweep(JOBS * workload.samples / seconds, loads)
