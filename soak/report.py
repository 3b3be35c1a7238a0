"""What the runs tell their user."""

import sys


class Violation(Exception):
    """A broken promise after which the run cannot go on."""


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(rows: list[dict[str, object]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
