"""The parts that have a table of their own, other than a race."""

import json
import sys
from statistics import median

import numpy as np

from benches import augment, ceiling, data, isolate, race, report, sweep, units, usage
from benches.contenders import ENTRIES, MLX_DATA, RINGFEED, SWEEP_ENTRIES, TORCH_WORKERS
from benches.report import Headline, Section
from benches.targets import Verdict
from benches.workloads import IMAGES

SWEEP_LEAD = 6
SWEEP_LOADS = 1.1
COORDINATOR_SECONDS = 1e-6
OP_LEAD = 2


def sweeps(rounds: int, workers: int | None) -> Section:
    data.warm(IMAGES.path())
    found = [
        [isolate.call(sweep.measure, it, workers) for it in SWEEP_ENTRIES] for _ in range(rounds)
    ]
    rows, rates, loads = [], [], []
    for entry, own in zip(SWEEP_ENTRIES, zip(*found, strict=True), strict=True):
        rates.append(median(it.rate for it in own))
        loads.append(max(it.loads for it in own))
        rows.append(
            {
                "Contender": entry.contender,
                "Samples/s in all": units.rate(rates[-1]),
                "Range": "-".join(units.rate(end(it.rate for it in own)) for end in (min, max)),
                "Loads of each sample, at most": f"{loads[-1]:.2f}",
            }
        )
    title = f"**sweep**: {sweep.JOBS} jobs with the spec of images; the first epoch."
    lead = rates[0] / rates[-1]
    verdicts = [
        Verdict("sweep", f"{SWEEP_LEAD} x four torch loaders", f"{lead:.2f} x", lead > SWEEP_LEAD),
        Verdict(
            "sweep",
            f"at most {SWEEP_LOADS} loads a sample",
            f"{loads[0]:.2f}",
            loads[0] <= SWEEP_LOADS,
        ),
    ]
    headline = Headline(
        "JPEGs for four jobs at once", "samples", rates[0], TORCH_WORKERS, rates[-1]
    )
    return Section(f"{title}\n\n{report.table(rows)}", verdicts, headline)


def ceilings(rounds: int, _workers: int | None) -> Section:
    found = [[isolate.call(ceiling.measure, case) for case in ceiling.CASES] for _ in range(rounds)]
    medians = dict(zip(ceiling.CASES, np.median(found, axis=0), strict=True))
    rows = [
        {
            "Workers": str(case.workers),
            "Trainers": str(case.trainers),
            "Batch": str(case.batch_size),
            "Task": str(case.task_size),
            "Coordinator's CPU a sample": units.duration(cpu),
            "One core could serve": f"{units.rate(1 / cpu)}/s",
            "Delivered here": f"{units.rate(rate)}/s",
        }
        for case, (cpu, rate) in medians.items()
    ]
    title = (
        "**ceiling**: the coordinator alone, on the planned path with shuffled rows of one byte."
    )
    cpu, subject = medians[ceiling.TARGET][0], "ceiling, 128 workers and 8 trainers"
    target = f"under {units.duration(COORDINATOR_SECONDS)} of CPU a sample"
    verdict = Verdict(subject, target, units.duration(cpu), cpu < COORDINATOR_SECONDS)
    return Section(f"{title}\n\n{report.table(rows)}", [verdict])


def ops(rounds: int, _workers: int | None) -> Section:
    medians = np.median([isolate.call(augment.measure) for _ in range(rounds)], axis=0)
    rows = [
        {
            "Op": f"`{op}`",
            "Keys": ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items()),
            "Image": dtype,
            "ringfeed": units.duration(ours),
            "torchvision": units.duration(theirs),
            "ringfeed's lead": f"{units.number(theirs / ours)} x",
        }
        for (op, _, keys, dtype), (ours, theirs) in zip(augment.CASES, medians, strict=True)
    ]
    least = min(theirs / ours for ours, theirs in medians)
    title = "**ops**: the time for one image of 3 x 224 x 224, on one core."
    verdict = Verdict(
        "ops", f"each {OP_LEAD} x torchvision", f"{least:.2f} x at least", least > OP_LEAD
    )
    return Section(f"{title}\n\n{report.table(rows)}", [verdict])


def drafts(_rounds: int, workers: int | None) -> Section:
    """One round is enough, because the bytes are the same every time."""
    from benches import probes

    mean, high = isolate.call(probes.draft_errors, workers)
    return Section(
        f"**draft**: on large, a level of the result differs from a whole decode's by {mean:.2f} "
        f"of 255 on average, and 99.9% by at most {high:.0f}."
    )


def scaling(rounds: int, _workers: int | None) -> Section:
    names, rows = (RINGFEED, TORCH_WORKERS, MLX_DATA), []
    entries = [it for it in ENTRIES if it.workload == IMAGES and it.contender in names]
    for count in (1 << power for power in range(usage.cores().bit_length() + 1)):
        print(f"with {count} workers:", file=sys.stderr)
        scores = race.run(IMAGES, entries, False, rounds, count)
        rates = {name: units.rate(score.median.rate) for name, score in scores.items()}
        rows.append({"Workers or threads": str(count), **rates})
    title = f"**workers**: samples a second in the first epoch of images, on {usage.cores()} cores."
    return Section(f"{title}\n\n{report.table(rows)}")


STUDIES = {"sweep": sweeps, "draft": drafts, "ops": ops, "workers": scaling, "ceiling": ceilings}
