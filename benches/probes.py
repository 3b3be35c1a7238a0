"""Measures what only ringfeed has a target for: memory, start, idle load, packing and scale.

Each function expects a fresh process.
"""

import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ringfeed
from benches import consumer, daemon, data, usage
from benches.contenders import Setup, ringfeed_loader
from benches.workloads import (
    IMAGES,
    LARGE,
    ROWS,
    TINY,
    TOKENS,
    WARM_UP_SECONDS,
    WINDOW_SECONDS,
    Workload,
)

BILLION = 1_000_000_000
LATER_EPOCHS = 3
IDLE_SECONDS = 3.0
SETTLE_SECONDS = 0.5
PACE_SECONDS = 3.0


@dataclass(frozen=True)
class Memory:
    """In bytes, over all processes, less what the trainer had before it made its loader."""

    early: int
    late: int
    epochs_between: int
    rings: int
    native_processes: int


def memory(workload: Workload, workers: int | None) -> Memory:
    with daemon.serve(workers) as server:
        interpreter = usage.memory_bytes([os.getpid()])
        epochs = ringfeed_loader.load(Setup(workload, workers or usage.cores(), server.socket))
        consumer.run_epochs(epochs, workload, seconds=WARM_UP_SECONDS)
        early = usage.memory_bytes(usage.family()) - interpreter
        between = consumer.run_epochs(epochs, workload, seconds=WINDOW_SECONDS, count=LATER_EPOCHS)
        late = usage.memory_bytes(usage.family()) - interpreter
        rings = server.status()["memory"]["used_bytes"]
        return Memory(early, late, between, rings, len(server.pids()))


@dataclass(frozen=True)
class Pace:
    rate: float
    memory: int
    """In bytes, as in `Memory`."""
    index: int
    """The size of the indexes that the daemon and its workers have mapped."""


def pace(workload: Workload, workers: int | None) -> Pace:
    # Or the smaller data alone would reach the later epochs, which the JPEG index speeds up.
    os.environ["RINGFEED_JPEG_INDEX"] = "0"
    with daemon.serve(workers) as server:
        interpreter = usage.memory_bytes([os.getpid()])
        epochs = ringfeed_loader.load(Setup(workload, workers or usage.cores(), server.socket))
        rate = consumer.steady_rate(epochs, workload, PACE_SECONDS / 2, PACE_SECONDS)
        used = usage.memory_bytes(usage.family()) - interpreter
        index = usage.mapped_bytes(server.pids(), "/memfd:ringfeed-index")
    return Pace(rate * workload.units() / workload.samples, used, index)


def index_share(workers: int | None) -> float:
    """The JPEG index's room on the disk after some epochs, over that of the images' bytes."""
    with daemon.serve(workers) as server:
        epochs = ringfeed_loader.load(Setup(IMAGES, workers or usage.cores(), server.socket))
        consumer.run_epochs(epochs, IMAGES, count=LATER_EPOCHS)
    files = data.files_in(Path(os.environ["XDG_CACHE_HOME"], "ringfeed/jpeg"))
    size = sum(file.stat().st_blocks * 512 for file in files)
    return size / (data.mean_file_size(IMAGES.path()) * IMAGES.samples)


def draft_errors(workers: int | None) -> tuple[float, float]:
    """The mean difference that a draft makes to an epoch's levels, and its 99.9th percentile."""
    with daemon.serve(workers) as server:
        setup = Setup(LARGE, workers or usage.cores(), server.socket)
        drafts, wholes = (ringfeed_loader.load(setup, draft=draft)() for draft in (True, False))
        errors = [np.abs(a.astype(np.int16) - b) for a, b in zip(drafts, wholes, strict=True)]
    return float(np.mean(errors)), float(np.percentile(errors, 99.9))


def packed_share(workers: int | None) -> float:
    """The share of an epoch's packed rows that is real tokens."""
    batch = {"pack": data.LONGEST, "size": TOKENS.batch_size // data.LONGEST}
    real = elements = 0
    with daemon.serve(workers) as server:
        spec = ringfeed_loader.ragged_spec(TOKENS.path(), batch)
        with ringfeed.Loader(spec, socket=str(server.socket)) as loader:
            for rows in loader:
                real += np.count_nonzero(rows["x"])
                elements += rows["x"].size
    if real != TOKENS.units():
        raise consumer.DeliveryError(f"a packed epoch had {real} tokens, not {TOKENS.units()}")
    return real / elements


def start_of_billion(workers: int | None, step: int = 0) -> float:
    with tempfile.TemporaryDirectory(prefix="ringfeed-bench-") as folder:
        path = Path(folder) / "billion.npy"
        data.write_sparse(path, BILLION)
        return _first_batch_seconds(
            ringfeed_loader.array_spec(path, TINY.batch_size), workers, step
        )


def resume_of_billion(workers: int | None) -> float:
    return start_of_billion(workers, BILLION // TINY.batch_size - 10)


def start_of_images(workers: int | None) -> float:
    return _first_batch_seconds(ringfeed_loader.spec(IMAGES), workers)


def idle(workers: int | None) -> float:
    """The share of one core that the daemon and its workers use while three trainers pause."""
    with daemon.serve(workers) as server:
        specs = map(ringfeed_loader.spec, (IMAGES, ROWS, TINY))
        paused = [iter(ringfeed.Loader(spec, socket=str(server.socket))) for spec in specs]
        for batches in paused:
            next(batches)
        _wait_for_full_rings(server)
        pids = server.pids()
        cpu, start = usage.cpu_seconds(pids), time.perf_counter()
        time.sleep(IDLE_SECONDS)
        return (usage.cpu_seconds(pids) - cpu) / (time.perf_counter() - start)


def _first_batch_seconds(spec: dict[str, Any], workers: int | None, step: int = 0) -> float:
    with daemon.serve(workers) as server:
        start = time.perf_counter()
        with ringfeed.Loader(spec, socket=str(server.socket)) as loader:
            if step:
                place = {"step": step, "offset": step * spec["batch"]["size"]}
                loader.load_state_dict(loader.state_dict() | place)
            batch = next(iter(loader))
            seconds = time.perf_counter() - start
            if (batch.step, batch.count) != (step, spec["batch"]["size"]):
                raise consumer.DeliveryError(
                    f"step {batch.step} came first, with {batch.count} samples"
                )
    return seconds


def _wait_for_full_rings(server: daemon.Daemon) -> None:
    deadline, loaded = time.monotonic() + daemon.PATIENCE_SECONDS, None
    while loaded != (loaded := server.status()["samples_loaded"]):
        if time.monotonic() > deadline:
            raise RuntimeError("the workers keep loading although no trainer reads")
        time.sleep(SETTLE_SECONDS)
