"""How long each kill took to mend, by the daemon's log and the trainers' journals.

- A worker: from the kill until its replacement has finished a task.
- A template: from the kill until a worker of the trainer's next template has finished a task.
- The daemon: from when the next one listens until the last trainer has had a batch from it.
- A trainer: from the kill until its template and workers have ended, and neither the daemon nor a
  worker maps a ring that any of them had.

A recovery is overtaken if a later kill takes a process that it needs, or if the daemon had no
stream to mend, as at the end of a drop-in's epoch. It then counts only toward the maximum, with the
time until that kill.
"""

import math
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import numpy as np

WORKER, OWN_WORKER, TEMPLATE, TRAINER, DAEMON = (
    "The daemon's worker",
    "A trainer's worker",
    "A template",
    "A trainer",
    "The daemon",
)

_TALLY = re.compile(r"\(pid (\d+), (?:trainer (\d+), )?seat (\d+), unfinished tasks (\d+)\)$")
_VISIT = re.compile(r"INFO trainer (\d+) (attached|left)")


@dataclass
class Kill:
    kind: str
    pid: int
    trainer: int = 0
    """The process of the trainer that it belonged to."""
    time: float = 0
    seconds: float | None = None
    """Of the recovery, or of as much of it as there was before it was overtaken."""
    is_overtaken: bool = False
    unfinished: int = 0
    """A worker's tasks, by the daemon's count."""


class Line(NamedTuple):
    time: float
    event: str
    trainer: int = 0
    pid: int = 0
    seat: int = 0
    unfinished: int = 0


def read_log(path: Path) -> list[Line]:
    lines = []
    for text in path.read_text().splitlines():
        if tally := _TALLY.search(text):
            pid, trainer, seat, unfinished = map(int, tally.groups("0"))
            event = "loaded" if "first task" in text else "died"
            lines.append(Line(_time(text), event, trainer, pid, seat, unfinished))
        elif visit := _VISIT.search(text):
            lines.append(Line(_time(text), visit[2], int(visit[1])))
        elif "INFO listening on" in text:
            lines.append(Line(_time(text), "listening"))
    return lines


def _time(text: str) -> float:
    stamp = re.search(r"\d{4}-\S+Z", text)[0]
    found = datetime.strptime(stamp, "%Y-%m-%dT%H:%M:%S.%fZ")
    return found.replace(tzinfo=timezone.utc).timestamp()


def measure(kills: list[Kill], log: list[Line], records: np.ndarray) -> None:
    """Fills in all kills but those of trainers. `records` are those of all ranks."""
    for kill in kills:
        later = [line for line in log if line.time >= kill.time]
        if kill.kind == DAEMON:
            _daemon(kill, kills, later, records)
        elif kill.kind != TRAINER:
            _worker(kill, kills, later)


def _first(lines: list[Line], event: str, after: float = 0, **wanted: int) -> Line | None:
    found = (line for line in lines if line.event == event and line.time >= after)
    return next((line for line in found if wanted.items() <= line._asdict().items()), None)


def _worker(kill: Kill, kills: list[Kill], later: list[Line]) -> None:
    """Or a template."""
    ends = [
        other.time
        for other in kills
        if other.time > kill.time
        and (other.kind == DAEMON or (other.kind, other.trainer) in _above(kill))
    ]
    # A daemon that was dying already, or that was not back yet, overtakes it too.
    ends += [line.time for line in later if line.event == "listening"]
    whose = {"trainer": kill.trainer}
    if kill.kind == TEMPLATE:
        noticed = _first(later, "attached", **whose)
    else:
        # The daemon does not know the process of a trainer's worker that has not spoken.
        deaths = (line for line in later if line.event == "died" and line.trainer == kill.trainer)
        noticed = next((line for line in deaths if line.pid == kill.pid), None)
        noticed = noticed or _first(later, "died", pid=0, **whose)
        if left := _first(later, "left", **whose):
            ends.append(left.time)
        # With no leaving and no new daemon before that, its stream was over already.
        attached = _first(later, "attached", **whose)
        if attached and attached.time < min(ends, default=math.inf):
            ends.append(kill.time)
        if noticed and noticed.time < min(ends, default=math.inf):
            kill.unfinished = noticed.unfinished if noticed.pid else 0
            whose["seat"] = noticed.seat
            if again := _first(later, "died", noticed.time + 1e-6, **whose):
                ends.append(again.time)
    loaded = noticed and _first(later, "loaded", noticed.time, **whose)
    _settle(kill, kill.time, loaded.time if loaded else math.inf, min(ends, default=math.inf))


def _above(kill: Kill) -> list[tuple[str, int]]:
    return [(TRAINER, kill.trainer), (TEMPLATE, kill.trainer)]


def _daemon(kill: Kill, kills: list[Kill], later: list[Line], records: np.ndarray) -> None:
    others = (other.time for other in kills if other.kind == DAEMON and other.time > kill.time)
    end, back = min(others, default=math.inf), _first(later, "listening")
    if not back or back.time > end:
        kill.is_overtaken = True
        return
    served = []
    for pid in np.unique(records["pid"][records["time"] < kill.time]):
        death = next((other.time for other in kills if other.pid == pid), None)
        times = records["time"][records["pid"] == pid]
        # Until it attaches, its batches are those that the dead daemon had finished.
        attached = _first(later, "attached", back.time, trainer=pid)
        if attached and len(new := times[times > attached.time]):
            served.append(min(new[0], death or math.inf))
        elif death:
            served.append(death)
    _settle(kill, back.time, max([back.time, *served]), end)
    kill.is_overtaken |= kill.seconds == 0


def _settle(kill: Kill, start: float, mended: float, overtaken: float) -> None:
    """One that was neither mended nor overtaken keeps no time."""
    kill.is_overtaken = overtaken < mended
    if (end := min(mended, overtaken)) < math.inf:
        kill.seconds = end - start
