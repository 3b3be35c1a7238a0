"""Runs ringfeed and its peers in turn, and prints Markdown tables. Progress goes to stderr."""

import argparse
import ast
from dataclasses import replace
from typing import Any

from benches import memcpy, publish, race, report, targets
from benches.contenders import ENTRIES, RINGFEED
from benches.report import Section
from benches.studies import STUDIES
from benches.workloads import ROWS, WORKLOADS, Workload

PARTS = [*WORKLOADS, *STUDIES, *targets.PROBES]
CONTENDERS = [*dict.fromkeys(entry.contender for entry in ENTRIES), memcpy.NAME]


def main() -> None:
    options = _parse()
    header = report.header(options.rounds, options.workers)
    print(header, flush=True)
    verdicts: list[targets.Verdict] = []
    for part in options.parts:
        section = _run(part, options)
        verdicts += section.verdicts
        if section.text:
            print(f"\n{section.text}", flush=True)
        if options.only == CONTENDERS:
            publish.keep(part, header, section)
    if verdicts:
        print(f"\n**Targets**\n\n{report.verdicts(verdicts)}")
    if options.publish:
        publish.write(PARTS, header)


def _run(part: str, options: argparse.Namespace) -> Section:
    if part in WORKLOADS:
        return _race(WORKLOADS[part], options)
    if RINGFEED not in options.only:
        return Section()
    if part in STUDIES:
        return STUDIES[part](options.rounds, options.workers)
    return Section(verdicts=[*targets.PROBES[part](options.rounds, options.workers)])


def _race(workload: Workload, options: argparse.Namespace) -> Section:
    entries = [it for it in ENTRIES if it.workload == workload and it.contender in options.only]
    notes = [f"{it.contender} is left out: it needs {it.lacks()}." for it in entries if it.lacks()]
    entries = [
        replace(entry, settings=entry.settings | dict(options.set))
        for entry in entries
        if not entry.lacks()
    ]
    with_limit = workload == ROWS and memcpy.NAME in options.only
    if not entries and not with_limit:
        return Section("\n".join(notes))
    scores = race.run(workload, entries, with_limit, options.rounds, options.workers)
    text = "\n\n".join([report.scores(workload, scores), *notes])
    return Section(text, [*targets.speed(workload, scores)], report.headline(workload, scores))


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
    add(
        "--publish",
        action="store_true",
        help="then rewrite the manual's figures and chart, from each part's latest run",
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
