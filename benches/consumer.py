"""The training loop that every contender feeds, and the checks on what arrives."""

import os
import time
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from benches import data, references
from benches.contenders import Epochs
from benches.workloads import SORT_WINDOW, Workload

PAGE_BYTES = 4096
MOST_PADDING = 0.15


class DeliveryError(Exception):
    """A contender did other work than the workload asks for."""


def consume(batches: Iterable[np.ndarray], workload: Workload, waits: array) -> int:
    """Reads one byte of every page, and notes each wait in seconds. Returns the sample count."""
    clock, samples = time.perf_counter, 0
    shape, dtype = workload.sample_shape, np.dtype(workload.dtype)
    budget, padded = workload.batch_size if workload.ragged else None, workload.padded
    asked = clock()
    for batch in batches:
        waits.append(clock() - asked)
        if budget:
            if batch.ndim != 2 or batch.size > budget or batch.dtype != dtype:
                raise DeliveryError(f"a batch is {batch.shape} {batch.dtype}, not {budget} {dtype}")
        elif batch.shape[1 + padded :] != shape or batch.dtype != dtype:
            raise DeliveryError(f"a batch is {batch.shape} {batch.dtype}, not n x {shape} {dtype}")
        np.frombuffer(batch, np.uint8)[::PAGE_BYTES].tobytes()
        samples += len(batch)
        asked = clock()
    return samples


def run_epochs(
    epochs: Epochs,
    workload: Workload,
    waits: array | None = None,
    *,
    seconds: float = 0,
    count: int = 1,
) -> int:
    """Consumes whole epochs, at least `count` and for at least `seconds`. Returns how many."""
    end, done = time.perf_counter() + seconds, 0
    steps = -(-workload.samples // workload.batch_size)
    spare = os.cpu_count() if workload.streamed else 0
    while done < count or time.perf_counter() < end:
        noted = array("d")
        samples = consume(epochs(), workload, noted)
        if samples != workload.samples:
            raise DeliveryError(f"an epoch had {samples} samples, not {workload.samples}")
        if not workload.ragged and not 0 <= len(noted) - steps <= spare:
            raise DeliveryError(f"an epoch had {len(noted)} batches, not {steps}")
        if waits is not None:
            waits.extend(noted)
        done += 1
    return done


def endless(epochs: Epochs) -> Iterator[np.ndarray]:
    while True:
        yield from epochs()


def steady_rate(epochs: Epochs, workload: Workload, warm_up: float, seconds: float) -> float:
    """Samples a second after a warm-up. Neither span is rounded to whole epochs."""
    batches = endless(epochs)

    def run(seconds: float) -> float:
        start = time.perf_counter()

        def some() -> Iterator[np.ndarray]:
            while time.perf_counter() - start < seconds:
                yield next(batches)

        return consume(some(), workload, array("d")) / (time.perf_counter() - start)

    next(batches)
    run(warm_up)
    return run(seconds)


def check_rows(batches: Iterable[np.ndarray], workload: Workload) -> None:
    """Checks that an epoch holds every row of the workload's .npy once, and is shuffled."""
    expected = _fingerprints(np.load(workload.path(), mmap_mode="r"))
    found = np.concatenate([_fingerprints(batch) for batch in batches])
    if not np.array_equal(np.sort(found), np.sort(expected)):
        raise DeliveryError("an epoch did not hold every row once")
    if np.array_equal(found, expected):
        raise DeliveryError("an epoch was not shuffled")


def check_sequences(batches: Iterable[np.ndarray], workload: Workload) -> None:
    """Checks that an epoch holds every sequence once, padded with 0, shuffled and then sorted."""
    values, offsets = data.load_sequences(workload.path())
    weights = np.random.default_rng(0).integers(1 << 32, size=data.LONGEST)
    expected = np.array(
        [values[start:end] @ weights[: end - start] for start, end in pairwise(offsets.tolist())]
    )
    found, elements = [], 0
    for batch in batches:
        found.append(batch @ weights[: batch.shape[1]])
        elements += batch.size
    if not np.array_equal(np.sort(np.concatenate(found)), np.sort(expected)):
        raise DeliveryError("an epoch did not hold every sequence once")
    if np.isin(found[0], expected[:SORT_WINDOW]).all():
        raise DeliveryError("an epoch was not shuffled")
    if (padding := 1 - len(values) / elements) > MOST_PADDING:
        raise DeliveryError(f"an epoch was {padding:.0%} padding, so it was not sorted by length")


def check_padded(batches: Iterable[np.ndarray], workload: Workload) -> None:
    """Checks that an epoch holds every sample once, as the reference library reads it."""
    if not np.array_equal(references.sums(batches), references.expected(workload)):
        raise DeliveryError("an epoch did not hold every sample once")


def _fingerprints(rows: np.ndarray) -> np.ndarray:
    """The first and last eight bytes of each row, which are random."""
    words = rows.reshape(len(rows), -1).view(np.uint64)
    return words[:, 0] ^ words[:, -1]
