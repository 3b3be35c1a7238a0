"""Many trainers on one daemon for a long time, with an eye on memory."""

import itertools
import time
from pathlib import Path

import numpy as np
import psutil

from benches import units, usage
from soak import family, report
from soak.node import Node
from soak.trainer import Trainer

KINDS = ("windowed text", "images", "packed text", "rows", "python op")
RANKS = 4

_SAMPLES = 60

# Of the time that is measured.
_WARM_UP = 0.1

# A gauge has grown if it gained this part of its start, and for bytes this many too. Anonymous
# RSS has less leeway: the others rise a little as rings gain a segment or are first written to.
_GROWTH = 0.05
_RSS_GROWTH = 0.02
_GROWTH_BYTES = units.MB

# A trainer starves if it waits this long once, or takes less than this part of the median's steps.
_STARVING_SECONDS = 10
_STARVING_SHARE = 0.5


def run(folder: Path, seconds: int, streams: int, step_seconds: float) -> list[str]:
    node, trainers = Node(folder), []
    for seed, kind in zip(range(streams), itertools.cycle(KINDS)):
        ranks = [Trainer(kind, seed, rank, RANKS, 1, step_seconds, folder) for rank in range(RANKS)]
        node.run_quietly(ranks)
        trainers += ranks
    for trainer in trainers:
        node.start(trainer)
    node.advance(1)
    report.progress(f"{len(trainers)} trainers are warming up")
    _pause(node, time.time() + seconds * _WARM_UP)
    pids = usage.descendants()
    start, cpu, times, samples = time.time(), usage.cpu_seconds(pids), [], []
    for due in np.linspace(0, seconds, min(_SAMPLES, 2 * seconds) + 1):
        _pause(node, start + due)
        times.append(time.time() - start)
        samples.append(_gauges(node))
    end = time.time()
    if set(usage.descendants()) != set(pids):
        raise report.Violation("a process has ended, though none was killed")
    cores = (usage.cpu_seconds(pids) - cpu) / (end - start)
    violations = node.finish()

    journals, steps, waits = node.journals(), {}, {}
    for trainer, records in journals.items():
        taken = records["time"][(records["time"] > start) & (records["time"] < end)]
        steps[trainer], waits[trainer] = len(taken), np.diff([start, *taken, end]).max()
    median = np.median([*steps.values()])
    print(
        f"{len(trainers)} trainers on {streams} streams for {end - start:.0f} s, with steps of "
        f"{units.duration(step_seconds)}, used {cores:.2f} of {usage.cores()} cores. "
        f"{sum(map(len, journals.values())):,} batches were compared with a quiet run's. The "
        f"slowest trainer took {min(steps.values()):,} steps and the median {median:,.0f}; the "
        f"longest time between two batches was {units.duration(max(waits.values()))}.\n"
    )
    gauges = {name: [sample[name] for sample in samples] for name in samples[0]}
    print(report.table([_row(name, times, values) for name, values in gauges.items()]))
    violations += [f"{name} grew" for name, values in gauges.items() if has_grown(name, values)]
    return violations + [
        f"{trainer} starved: {steps[trainer]} steps, and a wait of {units.duration(waits[trainer])}"
        for trainer in trainers
        if steps[trainer] < median * _STARVING_SHARE
        or waits[trainer] > step_seconds + _STARVING_SECONDS
    ]


def _pause(node: Node, until: float) -> None:
    time.sleep(max(0, until - time.time()))
    node.tend()


def _gauges(node: Node) -> dict[str, int]:
    """Anonymous RSS is what a leak adds to. PSS also grows as a fork writes to inherited pages."""
    daemon, workers = [node.daemon_pid], family.children(node.daemon_pid)
    trainers = [*{*usage.descendants()} - {*daemon, *workers}]
    gauges = {}
    for whose, pids in {"Daemon": daemon, "Workers": workers, "Trainers": trainers}.items():
        memory = [psutil.Process(pid).memory_info() for pid in pids]
        gauges[f"{whose}: anonymous RSS"] = sum(each.rss - each.shared for each in memory)
        gauges[f"{whose}: descriptors"] = sum(map(family.descriptors, pids))
    gauges["All: PSS"] = usage.memory_bytes([*daemon, *workers, *trainers])
    gauges["Rings: used_bytes"] = node.daemon.status()["memory"]["used_bytes"]
    return gauges


def _ends(values: list[int]) -> tuple[float, float]:
    """The medians of the first and of the last tenth."""
    tenth = max(1, len(values) // 10)
    return np.median(values[:tenth]), np.median(values[-tenth:])


def has_grown(name: str, values: list[int]) -> bool:
    first, last = _ends(values)
    share = _RSS_GROWTH if name.endswith("RSS") else _GROWTH
    return last - first > max(first * share, _GROWTH_BYTES if _is_bytes(name) else 0)


def _is_bytes(name: str) -> bool:
    return not name.endswith("descriptors")


def _row(name: str, times: list[float], values: list[int]) -> dict[str, object]:
    scale, unit, digits = (units.MB, " MB", 1) if _is_bytes(name) else (1, "", 0)
    first, last = (f"{value / scale:,.{digits}f}{unit}" for value in _ends(values))
    slope = np.polyfit(times, np.subtract(values, values[0]), 1)[0] * 60 / scale
    return {"Gauge": name, "Start": first, "End": last, "Slope a minute": f"{slope:+.2f}{unit}"}
