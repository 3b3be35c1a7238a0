"""Writes the results as Markdown."""

import platform
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from benches import data, memcpy, units, usage
from benches.contenders import OURS, RINGFEED
from benches.race import Score
from benches.targets import Verdict
from benches.workloads import Workload

PACKAGES = (
    "ringfeed",
    "torch",
    "torchvision",
    "mlx-data",
    "spdl",
    "nvidia-dali-cuda130",
    "grain",
    "ffcv",
    "numpy",
    "webdataset",
    "datasets",
    "tokenizers",
    "soundfile",
)


@dataclass(frozen=True)
class Headline:
    """ringfeed beside its fastest peer."""

    title: str
    unit: str
    rate: float
    peer: str
    peer_rate: float


@dataclass(frozen=True)
class Section:
    """What one part has found."""

    text: str = ""
    verdicts: list[Verdict] = field(default_factory=list)
    headline: Headline | None = None


def headline(workload: Workload, found: dict[str, Score]) -> Headline | None:
    rates = {name: score.median.rate for name, score in found.items()}
    peer = max(rates.keys() - OURS - {memcpy.NAME}, key=rates.__getitem__, default=None)
    if not (workload.headline and peer and RINGFEED in rates):
        return None
    return Headline(workload.headline, workload.unit, rates[RINGFEED], peer, rates[peer])


def header(rounds: int, workers: int | None) -> str:
    versions = ", ".join(f"{name} {_version(name)}" for name in PACKAGES)
    kernel = platform.release().partition("-")[0]
    return (
        f"{_processor()}, {usage.cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"Linux {kernel}, Python {platform.python_version()}.\n"
        f"{versions}.\n"
        f"Workers: {workers or 'as many as cores'}. Rounds: {rounds}; figures are medians."
    )


def scores(workload: Workload, found: dict[str, Score]) -> str:
    def row(name: str, score: Score) -> dict[str, str]:
        result = score.median
        lead = found[RINGFEED].median.rate / result.rate if RINGFEED in found else None
        return {
            "Contender": name,
            f"{workload.unit.capitalize()}/s": units.rate(result.rate),
            "Range": f"{units.rate(score.lowest_rate)}-{units.rate(score.highest_rate)}",
            "ringfeed's lead": f"{units.number(lead)} x" if lead and name != RINGFEED else "",
            "CPU-s per 1,000": units.number(result.cpu_seconds),
            "Peak memory": units.megabytes(result.memory_bytes),
            "First batch": units.duration(result.first_batch_seconds),
            "Median wait": units.duration(result.median_wait_seconds),
            "p99 wait": units.duration(result.p99_wait_seconds),
        }

    title = f"**{workload.name}**: {workload.summary}. {_amounts(workload)}."
    return f"{title}\n\n{table([row(name, score) for name, score in found.items()])}"


def verdicts(found: list[Verdict]) -> str:
    rows = [
        {
            "Subject": verdict.subject,
            "Target": verdict.target,
            "Measured": verdict.measured,
            "Verdict": "met" if verdict.met else "**missed**",
        }
        for verdict in found
    ]
    return table(rows)


def _amounts(workload: Workload) -> str:
    path, size = workload.path(), f"{workload.batch_size:,}"
    mean = sum(file.stat().st_size for file in data.files_in(path)) / workload.samples
    kind = f"samples of mean {units.number(mean / 1000)} KB on disk" if path.is_dir() else "rows"
    if workload.ragged:
        kind, size = f"sequences with {workload.units():,} tokens", f"at most {size} elements"
    return f"{workload.samples:,} {kind}, in batches of {size}"


def table(rows: list[dict[str, str]]) -> str:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
