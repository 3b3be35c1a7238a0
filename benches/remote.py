"""Measures tar shards of images from a slow bucket, beside the same shards from the disk."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benches import consumer, daemon, isolate, usage
from benches.contenders import Setup, ringfeed_loader
from benches.workloads import SHARDS, TENFOLD

WORKLOAD = TENFOLD[SHARDS]
DELAY_SECONDS = 0.03

# An eighth of the data. The warm-up fills it, so the timed window also evicts.
DISK_CACHE = "512MiB"
WARM_UP_SECONDS = 2.0
WINDOW_SECONDS = 6.0

# The same address in every round, because an index is cached by its object's URL.
BUCKET = "s3://bench/"


def compare(cache: Path, workers: int | None) -> tuple[float, float]:
    """The local rate and the bucket's. The server shares the cores, and its time counts."""
    local = isolate.call(rate, None, workers, cache=cache)
    command = [sys.executable, "-m", "benches.bucket", WORKLOAD.path(), str(DELAY_SECONDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            endpoint = server.stdout.readline().strip()
            return local, isolate.call(rate, endpoint, workers, cache=cache)
        finally:
            server.kill()


def rate(endpoint: str | None, workers: int | None) -> float:
    """Times part of one epoch, so that no sample is read twice."""
    source = {"kind": "tar", "path": BUCKET if endpoint else str(WORKLOAD.path())}
    if endpoint:
        os.environ.update(
            AWS_ENDPOINT_URL=endpoint,
            AWS_ACCESS_KEY_ID="bench",
            AWS_SECRET_ACCESS_KEY="bench",
            AWS_SESSION_TOKEN="bench",
            RINGFEED_DISK_CACHE=DISK_CACHE,
        )
    with daemon.serve(workers) as server:
        setup = Setup(WORKLOAD, workers or usage.cores(), server.socket)
        epochs = ringfeed_loader.load(setup, source=source, shuffle_blocks=8)
        # Indexing has fetched every shard, and has left the last ones behind.
        shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "ringfeed/objects"), ignore_errors=True)
        return consumer.steady_rate(epochs, WORKLOAD, WARM_UP_SECONDS, WINDOW_SECONDS)
