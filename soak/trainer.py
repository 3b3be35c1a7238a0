"""One rank of a training job: it hashes its batches, holds some, and keeps a checkpoint."""

import hashlib
import json
import os
import re
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ringfeed
from soak import family, journal, streams

# A trainer goes round this many epochs, so that a short quiet run covers a soak of any length.
EPOCHS = 3

# The exit code after ringfeed has, by design, given up a sample whose workers kept dying.
GAVE_UP = 75

_SAMPLE_SECONDS = 0.004
_CHECKPOINT_STEPS = 7
_HOLD_STEPS = 16
_HELD = 2


@dataclass(frozen=True)
class Trainer:
    kind: str
    seed: int
    rank: int
    world_size: int
    workers: int
    step_seconds: float
    folder: Path
    is_quiet: bool = False
    """A quiet one waits for nothing, and ends after one round."""

    def __str__(self) -> str:
        return f"{'quiet ' * self.is_quiet}{self.kind} {self.seed}, rank {self.rank}"

    def file(self, suffix: str) -> Path:
        return self.folder / f"{re.sub('[ ,]+', '-', str(self))}.{suffix}"

    def main(self, socket: Path) -> int:
        place = {"rank": self.rank, "world_size": self.world_size, "socket": socket}
        crew = self.workers, 0 if self.is_quiet else _SAMPLE_SECONDS
        try:
            with streams.loader(self.kind, self.folder, self.seed, *crew, **place) as loader:
                self._train(loader)
        except ringfeed.Error as error:
            if not re.search(r"\d workers died .* was killed by SIGKILL", str(error)):
                raise
            return GAVE_UP
        return 0

    def _train(self, loader: Any) -> None:
        position, epoch = 0, 0
        if self.file("json").exists():
            position, state = json.loads(self.file("json").read_text())
            loader.load_state_dict(state)
            epoch = state["epoch"]
        held: deque[tuple[int, Any, int]] = deque()
        with self.file("journal").open("ab", buffering=0) as records:
            while not (self.is_quiet and epoch == EPOCHS):
                if epoch == EPOCHS:
                    loader.set_epoch(epoch := 0)
                for batch in loader:
                    now, digest = time.time(), _digest(batch)
                    if position % _HOLD_STEPS == 0:
                        held.append((position, batch, digest))
                    if rehashed := len(held) > _HELD:
                        _check(*held.popleft())
                    pid = os.getpid()
                    record = position, digest, now, pid, rehashed, family.descriptors(pid)
                    records.write(np.array(record, journal.RECORD).tobytes())
                    position += 1
                    if position % _CHECKPOINT_STEPS == 0:
                        self.file("new").write_text(json.dumps([position, loader.state_dict()]))
                        self.file("new").replace(self.file("json"))
                    time.sleep(self.step_seconds)
                epoch += 1


def _check(position: int, batch: Any, digest: int) -> None:
    if _digest(batch) != digest:
        raise AssertionError(f"the batch of step {position} changed while it was held")


def _digest(batch: Any) -> int:
    parts = dict(batch)
    if isinstance(batch, ringfeed.Batch):
        place = [batch.epoch, batch.step, batch.count, batch.step_elements or 0]
        parts |= {"place": place, "indices": batch.indices}
    digest = hashlib.sha256()
    for name, part in parts.items():
        array = np.ascontiguousarray(part)
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array)
    return int.from_bytes(digest.digest()[:8], "little")
