"""Kills workers, templates, trainers and the daemon at random, under eight trainers."""

import random
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ringfeed
from benches import units
from soak import family, journal, recovery, report
from soak.node import PATIENCE_SECONDS, POLL_SECONDS, Node
from soak.recovery import DAEMON, OWN_WORKER, TEMPLATE, TRAINER, WORKER, Kill
from soak.report import Violation
from soak.trainer import Trainer

# Each kind of stream, and the seconds of its step. Those with none keep their workers occupied.
STREAMS = {"images": 0, "windowed text": 0.02, "python op": 0, "drop-in": 0}
RANKS = 2

# In the order in which those of one volley die: none is dying already with its parent.
SHARES = {WORKER: 40, OWN_WORKER: 35, TEMPLATE: 8, TRAINER: 12, DAEMON: 5}
TARGET_SECONDS = {WORKER: 0.2, OWN_WORKER: 0.2, DAEMON: 1.0}

# The pauses are exponential, so many a kill comes during the recovery from another.
_MEAN_PAUSE = 0.19
_VOLLEYS = {1: 85, 2: 10, 3: 5}

# The last daemon is spared for this part of the kills, so that what it leaks has time to show.
_SPARED = 0.2

# Kills wait for a rank that has been silent for longer, or one of them might cure a hang unseen.
_SILENCE_SECONDS = 1.0

# More steps than a ring has slots.
_LAST_STEPS = 20


def run(folder: Path, count: int, seed: int) -> list[str]:
    # This imports torch, once for all the trainers that will be forked.
    _ = ringfeed.DataLoader
    node = Node(folder)
    trainers = [
        Trainer(kind, seed % 2**32, rank, RANKS, 2, step_seconds, folder)
        for kind, step_seconds in STREAMS.items()
        for rank in range(RANKS)
    ]
    node.run_quietly(trainers)
    for trainer in trainers:
        node.start(trainer)
    node.advance(1)
    killer, start = _Killer(node, trainers, seed), time.monotonic()
    killer.run(count)
    seconds = time.monotonic() - start
    node.advance(_LAST_STEPS)
    violations = node.finish()
    records = np.concatenate([*node.journals().values()])
    recovery.measure(killer.kills, recovery.read_log(node.log), records)
    print(
        f"{len(killer.kills):,} kills in {seconds:.0f} s with seed {seed}, under {len(trainers)} "
        f"trainers. {len(records):,} batches were compared with a quiet run's, and "
        f"{records['rehashed'].sum():,} hashed again after being held. Trainers that resumed after "
        f"three workers in a row had died on one sample: {node.given_up}.\n"
    )
    print(report.table([_row(kind, killer.kills) for kind in SHARES]))
    return violations + [
        f"{kill.kind.lower()}, process {kill.pid}: nothing shows a recovery"
        for kill in killer.kills
        if kill.seconds is None and not kill.is_overtaken
    ]


@dataclass
class _Remains:
    """Of a trainer that was killed."""

    kill: Kill
    pids: list[int]
    rings: set[int]


class _Killer:
    def __init__(self, node: Node, trainers: list[Trainer], seed: int) -> None:
        self.kills: list[Kill] = []
        self._node, self._draw = node, random.Random(seed)
        self._remains: list[_Remains] = []
        self._heard = {trainer: (0, time.monotonic()) for trainer in trainers}

    def run(self, count: int) -> None:
        while (done := len(self.kills)) < count:
            self._pause(self._draw.expovariate(1 / _MEAN_PAUSE))
            shares = SHARES | ({DAEMON: 0} if done >= count * (1 - _SPARED) else {})
            [size] = self._draw.choices([*_VOLLEYS], [*_VOLLEYS.values()])
            kinds = self._draw.choices([*shares], [*shares.values()], k=min(size, count - done))
            for kind in sorted(kinds, key=[*SHARES].index):
                self._kill(kind, self._draw.random())
            if len(self.kills) // 100 > done // 100:
                report.progress(f"{len(self.kills)} kills")
        while self._remains:
            self._pause(POLL_SECONDS)

    def _kill(self, kind: str, choice: float) -> None:
        if not (candidates := self._candidates(kind)):
            return
        kill = candidates[int(choice * len(candidates))]
        pids, rings = [kill.pid], set()
        if kind == TRAINER:
            for pid in pids:
                pids += family.children(pid)
            rings = _rings(pids)
        kill.time = time.time()
        if self._node.kill(kill.pid):
            self.kills.append(kill)
            if kind == TRAINER:
                self._remains.append(_Remains(kill, pids, rings))

    def _candidates(self, kind: str) -> list[Kill]:
        def below(parents: list[Kill], kind: str) -> list[Kill]:
            found = [Kill(kind, pid, p.trainer) for p in parents for pid in family.children(p.pid)]
            return spared(found)

        def spared(found: list[Kill]) -> list[Kill]:
            return [each for each in found if each.pid not in self._node.killed]

        if kind in (DAEMON, WORKER):
            daemons = spared([Kill(DAEMON, self._node.daemon_pid)])
            return daemons if kind == DAEMON else below(daemons, WORKER)
        trainers = spared([Kill(TRAINER, pid, pid) for pid in self._node.trainers])
        if kind == TRAINER:
            return trainers
        templates = below(trainers, TEMPLATE)
        return templates if kind == TEMPLATE else below(templates, OWN_WORKER)

    def _pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 or self._is_any_silent():
            time.sleep(left if 0 < left < POLL_SECONDS else POLL_SECONDS)
            self._node.tend()
            self._watch_remains()

    def _is_any_silent(self) -> bool:
        now = time.monotonic()
        for trainer, (before, since) in self._heard.items():
            if (length := journal.length(trainer.file("journal"))) > before:
                self._heard[trainer] = length, now
            elif now - since > PATIENCE_SECONDS:
                raise Violation(f"{trainer} has had no batch for {PATIENCE_SECONDS} s")
        return any(now - since > _SILENCE_SECONDS for _, since in self._heard.values())

    def _watch_remains(self) -> None:
        for remains in [*self._remains]:
            kill, daemon = remains.kill, self._node.daemon_pid
            is_left = any(map(family.is_alive, remains.pids))
            is_left = is_left or remains.rings & _rings([daemon, *family.children(daemon)])
            if not is_left:
                kill.seconds = time.time() - kill.time
                self._remains.remove(remains)
            elif time.time() - kill.time > PATIENCE_SECONDS:
                raise Violation(f"the memory of trainer {kill.pid} did not come back")


def _rings(pids: list[int]) -> set[int]:
    return {inode for pid in pids for inode, name in family.shared_memory(pid) if "-ring" in name}


def _row(kind: str, kills: list[Kill]) -> dict[str, object]:
    kills = [kill for kill in kills if kill.kind == kind]
    timed = [kill for kill in kills if kill.seconds is not None]
    whole = [kill.seconds for kill in timed if not kill.is_overtaken]
    median, p99 = np.percentile(whole, [50, 99]) if whole else (None, None)
    target, is_worker = TARGET_SECONDS.get(kind), kind in (WORKER, OWN_WORKER)
    return {
        "Victim": kind,
        "Kills": len(kills),
        "While filling": sum(kill.unfinished > 0 for kill in kills) if is_worker else "",
        "Overtaken": sum(kill.is_overtaken for kill in kills),
        "Median recovery": units.duration(median),
        "p99": units.duration(p99),
        "Maximum": units.duration(max((kill.seconds for kill in timed), default=None)),
        "Target": units.duration(target),
        "Over it": sum(kill.seconds > target for kill in timed) if target else "",
    }
