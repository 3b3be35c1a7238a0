"""Soaks the `ringfeed` that is on PATH and PYTHONPATH. It prints Markdown, and fails if a promise
was broken. Progress goes to stderr."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from soak import crowd, family, kills
from soak.report import Violation


def main() -> int:
    options = _parse()
    folder = Path(tempfile.mkdtemp(prefix="ringfeed-soak-"))
    try:
        with family.fenced():
            if options.part == "kills":
                violations = kills.run(folder, options.kills, options.seed)
            else:
                violations = crowd.run(folder, options.seconds, options.streams, options.step)
    except Violation as violation:
        violations = [str(violation)]
    for violation in violations:
        print(f"\n**Violation:** {violation}")
    if violations:
        print(f"The logs are in {folder}.", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    print("\nNo violation.")
    return 0


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="soak/run", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    style = argparse.ArgumentDefaultsHelpFormatter
    part = parts.add_parser("kills", help="kill processes at random", formatter_class=style)
    part.add_argument("--kills", type=_positive, default=1000, help="SIGKILLs in all")
    part.add_argument("--seed", type=int, default=0, help="of the victims and the moments")
    part = parts.add_parser("crowd", help="watch memory under many trainers", formatter_class=style)
    part.add_argument("--seconds", type=_positive, default=600, help="after the warm-up")
    part.add_argument("--streams", type=_positive, default=16, help=f"of {crowd.RANKS} ranks each")
    part.add_argument("--step", type=float, default=0.4, help="seconds that a step takes")
    return parser.parse_args()


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
