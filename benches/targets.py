"""The targets, and the verdict on each. A target with a contender left out gets none."""

import tempfile
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median

from benches import data, isolate, memcpy
from benches.contenders import (
    ENTRIES,
    FFCV,
    MLX_DATA,
    OURS,
    RINGFEED,
    RINGFEED_DRAFT,
    RINGFEED_DROP_IN,
    RINGFEED_WINDOWED,
    TORCH_WORKERS,
    TORCH_WORKERS_GETITEMS,
)
from benches.race import Score
from benches.units import MB, duration, megabytes, rate
from benches.workloads import (
    CACHED,
    HANDOFF,
    IMAGES,
    LARGE,
    LARGE_LATER,
    LATER,
    RECORDINGS,
    ROWS,
    SHARDS,
    TENFOLD,
    TEXTS,
    TINY,
    TOKENS,
    Workload,
)

PROCESS_BYTES = 40 * MB
SAMPLE_BYTES = 64
FLAT_BYTES = 1 * MB
START_SECONDS = 0.3
IDLE_SHARE = 0.01
PACKED_SHARE = 0.99
DRIFT = 0.15
BUCKET_SHARE = 0.8
INDEX_SHARE = 0.03


@dataclass(frozen=True)
class Verdict:
    subject: str
    target: str
    measured: str
    met: bool


@dataclass(frozen=True)
class Lead:
    """The rate of `ours` must be above `factor` times that of the fastest of `rivals`."""

    workload: Workload
    target: str
    factor: float
    rivals: tuple[str, ...] = ()
    """Every peer, if empty."""
    ours: str = RINGFEED


LEADS = (
    Lead(IMAGES, "first epoch: 1.5 x the fastest peer", 1.5),
    Lead(LATER, "2.2 x the fastest peer", 2.2),
    Lead(CACHED, "3.5 x FFCV on decoded pixels", 3.5, (FFCV,)),
    Lead(LARGE, "draft: twice the rate", 2, (RINGFEED,), RINGFEED_DRAFT),
    Lead(LARGE_LATER, "draft: twice the rate", 2, (RINGFEED,), RINGFEED_DRAFT),
    Lead(IMAGES, "drop-in: not behind torch with workers", 1, (TORCH_WORKERS,), RINGFEED_DROP_IN),
    Lead(ROWS, "drop-in: 5 x torch with workers", 5, (TORCH_WORKERS,), RINGFEED_DROP_IN),
    Lead(TINY, "drop-in: not behind torch with workers", 1, (TORCH_WORKERS,), RINGFEED_DROP_IN),
    Lead(ROWS, "0.85 x the memcpy limit", 0.85, (memcpy.NAME,)),
    Lead(ROWS, "1.25 x the fastest peer", 1.25),
    Lead(ROWS, "8 x torch with workers", 8, (TORCH_WORKERS, TORCH_WORKERS_GETITEMS)),
    Lead(TINY, "3 x the fastest peer", 3),
    Lead(HANDOFF, "50 x less time a batch than torch with workers", 50, (TORCH_WORKERS,)),
    Lead(TOKENS, "planned: 3 x the fastest peer", 3),
    Lead(TOKENS, "windowed: 2 x mlx-data", 2, (MLX_DATA,), RINGFEED_WINDOWED),
    Lead(SHARDS, "2 x webdataset with torch's workers", 2),
    Lead(TEXTS, "5 x datasets, streaming", 5),
    Lead(RECORDINGS, "1.5 x soundfile with torch's workers", 1.5),
)


def speed(workload: Workload, scores: dict[str, Score]) -> Iterator[Verdict]:
    rates = {name: score.median.rate for name, score in scores.items()}
    peers = {entry.contender for entry in ENTRIES if entry.workload == workload} - OURS
    for lead in LEADS:
        rivals = lead.rivals or peers
        if lead.workload != workload or not {lead.ours, *rivals} <= rates.keys():
            continue
        rival = max(rivals, key=rates.__getitem__)
        ratio = rates[lead.ours] / rates[rival]
        measured = f"{ratio:.2f} x {rival}"
        if workload == HANDOFF:
            measured = (
                f"{ratio:.0f} x less: {duration(1 / rates[RINGFEED])} "
                f"against {duration(1 / rates[rival])}"
            )
        yield Verdict(workload.name, lead.target, measured, ratio > lead.factor)


# The probes import ringfeed, so they are imported late: the peers can run without it.


def memory(rounds: int, workers: int | None) -> Iterator[Verdict]:
    """One round is enough, because memory does not drift with the machine."""
    from benches import probes

    for workload in (IMAGES, ROWS, TINY):
        found = isolate.call(probes.memory, workload, workers)
        allowed = (
            found.rings
            + PROCESS_BYTES * found.native_processes
            + SAMPLE_BYTES * workload.samples
            + _name_bytes(workload.path())
        )
        peak, growth = max(found.early, found.late), found.late - found.early
        subject = f"memory, {workload.name}"
        yield Verdict(
            subject,
            f"under {megabytes(allowed)}: {megabytes(found.rings)} of rings, "
            f"{found.native_processes} processes, {workload.samples:,} samples",
            megabytes(peak),
            peak < allowed,
        )
        yield Verdict(
            subject,
            f"flat: grows by under {megabytes(FLAT_BYTES)}",
            f"{growth / MB:+.2f} MB in {found.epochs_between} epochs",
            growth < FLAT_BYTES,
        )


def index(rounds: int, workers: int | None) -> Iterator[Verdict]:
    """One round is enough, because the size is the same every time."""
    from benches import probes

    share = isolate.call(probes.index_share, workers)
    target = f"at most {INDEX_SHARE:.0%} of the files' size"
    yield Verdict("JPEG index", target, f"{share:.2%}", 0 < share <= INDEX_SHARE)


def start(rounds: int, workers: int | None) -> Iterator[Verdict]:
    from benches import probes

    data.warm(IMAGES.path())
    with tempfile.TemporaryDirectory(prefix="ringfeed-bench-") as folder:
        cache = Path(folder)
        isolate.call(probes.start_of_images, workers, cache=cache)  # Builds the index.
        for subject, probe in (
            ("start, a billion samples", probes.start_of_billion),
            ("start, resumed near the end of those", probes.resume_of_billion),
            ("start, indexed images", probes.start_of_images),
        ):
            seconds = median(isolate.call(probe, workers, cache=cache) for _ in range(rounds))
            target = f"the first batch within {START_SECONDS} s"
            yield Verdict(subject, target, duration(seconds), seconds < START_SECONDS)


def idle(rounds: int, workers: int | None) -> Iterator[Verdict]:
    """One round is enough, because the CPU clocks are exact."""
    from benches import probes

    share = isolate.call(probes.idle, workers)
    target = f"under {IDLE_SHARE:.0%} of a core with full rings"
    yield Verdict("idle", target, f"{share:.3%}", share < IDLE_SHARE)


def packing(rounds: int, workers: int | None) -> Iterator[Verdict]:
    """One round is enough, because the rows are the same every time."""
    from benches import probes

    share = isolate.call(probes.packed_share, workers)
    target = f"rows of {data.LONGEST:,} at least {PACKED_SHARE:.0%} full"
    yield Verdict("packing", target, f"{share:.2%}", share >= PACKED_SHARE)


def scale(rounds: int, workers: int | None) -> Iterator[Verdict]:
    for workload in TENFOLD:
        yield from _scale(workload, rounds, workers)


def _scale(workload: Workload, rounds: int, workers: int | None) -> Iterator[Verdict]:
    from benches import probes

    def run(workload: Workload) -> probes.Pace:
        data.warm(workload.path())
        return isolate.call(probes.pace, workload, workers)

    found = [(run(workload), run(TENFOLD[workload])) for _ in range(rounds)]
    less, more = (
        probes.Pace(*map(median, zip(*map(astuple, paces), strict=True)))
        for paces in zip(*found, strict=True)
    )
    subject, ratio = f"scale, {data.COPIES} x the {workload.name}", more.rate / less.rate
    yield Verdict(
        subject,
        f"the same rate, within the drift of {DRIFT:.0%}",
        f"{ratio:.2f} x: {rate(more.rate)} against {rate(less.rate)}",
        ratio > 1 - DRIFT,
    )
    growth, index = more.memory - less.memory, more.index - less.index
    yield Verdict(
        subject,
        f"memory grows by the index's {index / MB:.1f} MB, and under {megabytes(FLAT_BYTES)} more",
        f"{growth / MB:+.1f} MB",
        growth < index + FLAT_BYTES,
    )


def bucket(rounds: int, workers: int | None) -> Iterator[Verdict]:
    from benches import remote

    data.warm(SHARDS.path())
    with tempfile.TemporaryDirectory(prefix="ringfeed-bench-") as folder:
        found = [remote.compare(Path(folder), workers) for _ in range(rounds)]
    local, distant = map(median, zip(*found, strict=True))
    yield Verdict(
        f"bucket, {duration(remote.DELAY_SECONDS)} away",
        f"{BUCKET_SHARE:.0%} of the local rate on shards",
        f"{distant / local:.0%}: {rate(distant)} against {rate(local)}",
        distant / local >= BUCKET_SHARE,
    )


PROBES = {
    "memory": memory,
    "index": index,
    "start": start,
    "idle": idle,
    "packing": packing,
    "scale": scale,
    "bucket": bucket,
}


def _name_bytes(path: Path) -> int:
    files = data.files_in(path) if path.is_dir() else []
    return sum(len(bytes(file.relative_to(path))) for file in files)
