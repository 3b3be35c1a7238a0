"""Runs the contenders in turn, round after round, so that a drifting machine hits all alike."""

import sys
from collections import defaultdict
from dataclasses import astuple, dataclass
from statistics import median

from benches import data, isolate, memcpy, references, trial
from benches.contenders import Entry
from benches.trial import Result
from benches.workloads import Workload


@dataclass(frozen=True)
class Score:
    """One contender's rounds on one workload."""

    median: Result
    lowest_rate: float
    highest_rate: float


def run(
    workload: Workload, entries: list[Entry], with_limit: bool, rounds: int, workers: int | None
) -> dict[str, Score]:
    """The scores by contender."""
    trials = [(entry.contender, trial.measure, entry) for entry in entries]
    if with_limit:
        trials.insert(1, (memcpy.NAME, memcpy.measure, workload))
    if workload.padded:
        references.expected(workload)  # Makes the data that the trials compare with.
    results: dict[str, list[Result]] = defaultdict(list)
    for number in range(1, rounds + 1):
        for name, measure, subject in trials:
            (data.evict if workload.cold else data.warm)(workload.path())
            result = isolate.call(measure, subject, workers)
            results[name].append(result)
            rate = f"{result.rate:,.0f} {workload.unit}/s"
            print(f"{workload.name}, round {number} of {rounds}: {name} {rate}", file=sys.stderr)
    return {name: _score(found) for name, found in results.items()}


def _score(results: list[Result]) -> Score:
    columns = zip(*map(astuple, results), strict=True)
    medians = Result(*(None if None in column else median(column) for column in columns))
    rates = [result.rate for result in results]
    return Score(medians, min(rates), max(rates))
