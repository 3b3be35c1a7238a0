"""Measures the coordinator's own CPU time, with workers that have next to nothing to load."""

import multiprocessing
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benches import daemon, data, usage

WARM_UP_SECONDS = 1.5
WINDOW_SECONDS = 2.5


@dataclass(frozen=True)
class Case:
    workers: int
    trainers: int
    batch_size: int
    task_size: int
    """At most. A task is about 8 ms of work, which is 16 JPEGs."""


TARGET = Case(128, 8, 256, 256)
CASES = (
    Case(2, 1, 256, 256),
    TARGET,
    Case(128, 8, 256, 16),
    Case(128, 8, 256, 1),
    Case(128, 64, 32, 16),
    Case(256, 8, 256, 16),
)


def measure(case: Case) -> tuple[float, float]:
    """The CPU seconds of the coordinator's threads for each sample, and the samples a second."""
    import ringfeed
    from benches.contenders import ringfeed_loader

    with (
        tempfile.TemporaryDirectory(prefix="ringfeed-bench-") as folder,
        daemon.serve(case.workers, f"max_group = {case.task_size}") as server,
    ):
        # Rows of one byte, few enough for the processor's cache.
        path = Path(folder) / "rows.npy"
        data.write_sparse(path, 1 << 22)
        spec = ringfeed_loader.array_spec(path, case.batch_size) | {"steps_per_epoch": 1 << 20}

        def train(rank: int) -> None:
            ranks = {"rank": rank, "world_size": case.trainers}
            for _ in ringfeed.Loader(spec, socket=str(server.socket), **ranks):
                pass

        def reading() -> tuple[float, int, float]:
            status = server.status()
            assert (len(status["trainers"]), len(status["workers"])) == (
                case.trainers,
                case.workers,
            )
            assert {trainer["path"] for trainer in status["trainers"]} == {"planned"}
            return usage.cpu_seconds([status["pid"]]), status["samples_loaded"], time.perf_counter()

        processes = multiprocessing.get_context("fork")
        ranks = range(case.trainers)
        trainers = [processes.Process(target=train, args=[rank], daemon=True) for rank in ranks]
        for trainer in trainers:
            trainer.start()
        server.wait(lambda status: sum(it["step"] > 8 for it in status["trainers"]) == len(ranks))
        time.sleep(WARM_UP_SECONDS)
        before = reading()
        time.sleep(WINDOW_SECONDS)
        cpu, samples, seconds = (now - then for now, then in zip(reading(), before, strict=True))
        for trainer in trainers:
            trainer.kill()
    return cpu / samples, samples / seconds
