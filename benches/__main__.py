"""Runs ringfeed and its peers in turn, and prints Markdown tables. Progress goes to stderr."""

import argparse
import ast
from dataclasses import replace
from typing import Any

from benches import memcpy, race, report, targets
from benches.contenders import ENTRIES, RINGFEED
from benches.workloads import ROWS, WORKLOADS

PARTS = [*WORKLOADS, *targets.PROBES]
CONTENDERS = [*dict.fromkeys(entry.contender for entry in ENTRIES), memcpy.NAME]


def main() -> None:
    options = _parse()
    print(report.header(options.rounds, options.workers), flush=True)
    verdicts: list[targets.Verdict] = []
    for part in options.parts:
        if part in WORKLOADS:
            verdicts += _run_workload(part, options)
        elif RINGFEED in options.only:
            verdicts += targets.PROBES[part](options.rounds, options.workers)
    if verdicts:
        print(f"\n{report.verdicts(verdicts)}")


def _run_workload(name: str, options: argparse.Namespace) -> list[targets.Verdict]:
    workload = WORKLOADS[name]
    entries = [
        replace(entry, settings=entry.settings | dict(options.set))
        for entry in ENTRIES
        if entry.workload == workload and entry.contender in options.only
    ]
    with_limit = workload == ROWS and memcpy.NAME in options.only
    if not entries and not with_limit:
        return []
    scores = race.run(workload, entries, with_limit, options.rounds, options.workers)
    print(f"\n{report.scores(workload, scores)}", flush=True)
    return list(targets.speed(workload, scores))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benches/run",
        description=__doc__,
        epilog="`benches/run micro` runs the Criterion benchmarks instead.",
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    add(
        "--only",
        nargs="+",
        choices=CONTENDERS,
        default=CONTENDERS,
        metavar="CONTENDER",
        help=f"{', '.join(CONTENDERS)} (default: all)",
    )
    add("--rounds", type=_positive, default=3, help="turns for each contender (default: 3)")
    add("--workers", type=_positive, help="workers or threads of each contender (default: cores)")
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="try another setting for the one contender in --only, such as prefetch=4",
    )
    options = parser.parse_args()
    options.parts = options.parts or PARTS
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is named {unknown[0]}; choose from {', '.join(PARTS)}")
    if options.set and (len(options.only) != 1 or options.only == [memcpy.NAME]):
        parser.error("--set needs --only with one loader")
    return options


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text} is not KEY=VALUE")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value


if __name__ == "__main__":
    main()
