"""What is fetched from a bucket, and what is kept of it on disk."""

import contextlib
import fcntl
import os
import shutil
import signal
import threading

import numpy as np
import pytest

import ringfeed
from harness import numbered, wait_until
from servers import Bucket, Proxy, gist, read, running, spec, with_variables, write_tar

MIB = 1 << 20
SHUFFLED = {"shuffle": True, "shuffle_blocks": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its six shards have two large pieces each."""
    folder = tmp_path_factory.mktemp("bucket")
    for number in range(6):
        write_tar(folder / f"{number}.tar", 40, 205_000)
    return folder


@pytest.fixture(scope="module")
def local(daemon, folder):
    return read(daemon, spec("tar", folder / "*.tar", **SHUFFLED), epochs=2)


@pytest.fixture
def proxy(folder):
    with running(Bucket(folder, 0)) as bucket, running(Proxy(bucket.endpoint)) as proxy:
        yield proxy


@pytest.fixture
def bounded(serve, proxy):
    def start(limit, **more):
        variables = {"AWS_ENDPOINT_URL": proxy.endpoint, "RINGFEED_DISK_CACHE": f"{limit}MiB"}
        daemon = serve("--workers", 2, wrapper=with_variables(**variables, **more))
        daemon.pieces = daemon.cache / "ringfeed/objects"
        return daemon

    return start


def stored(daemon):
    """The bytes in the cache, counted under its lock."""
    total = 0
    with contextlib.suppress(FileNotFoundError), (daemon.pieces / "ledger").open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        for path in daemon.pieces.iterdir():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size if path.name != "ledger" else 0
    return total


def test_two_workers_fetch_each_piece_about_once(bounded, proxy, folder, local):
    daemon, size = bounded(1024), sum(path.stat().st_size for path in folder.glob("*.tar"))
    for _ in ["with the index", "without"]:
        proxy.log.clear()
        assert read(daemon, spec("tar", "s3://b/*.tar", **SHUFFLED), epochs=2) == local
        assert size <= proxy.bytes_sent() < 1.2 * size
        shutil.rmtree(daemon.pieces, ignore_errors=True)


@pytest.mark.parametrize("limit", [0, 1, 9, 36])
def test_the_cache_stays_within_its_bound(bounded, local, limit):
    daemon, sizes = bounded(limit), []
    with daemon.loader(spec("tar", "s3://b/*.tar", **SHUFFLED)) as loader:
        for batch, expected in zip(loader, local, strict=False):
            assert gist(batch) == expected
            sizes.append(stored(daemon))
    assert len(sizes) == len(local) // 2
    assert limit * MIB / 2 * (limit > 1) <= max(sizes) <= limit * MIB


def test_a_cache_folder_that_cannot_be_written_costs_only_time(bounded, folder, local):
    daemon = bounded(64, XDG_CACHE_HOME=folder / "0.tar")
    assert read(daemon, spec("tar", "s3://b/*.tar", **SHUFFLED)) == local[: len(local) // 2]


def test_what_a_killed_worker_was_fetching_is_fetched_again_or_swept(bounded, proxy, local):
    daemon = bounded(36)
    daemon.loader(spec("tar", "s3://b/*.tar", **SHUFFLED)).close()
    shutil.rmtree(daemon.pieces, ignore_errors=True)
    proxy.rule = lambda it: setattr(it, "fault", "stall" if len(it.body) > MIB else "")
    with daemon.loader(spec("tar", "s3://b/*.tar", **SHUFFLED)) as loader:
        batches = []
        reading = threading.Thread(target=lambda: batches.extend(map(gist, loader)))
        reading.start()
        wait_until(lambda: stored(daemon) > 4 * MIB and list(daemon.pieces.glob("*.part")))
        orphan = daemon.pieces / f"{0:032}.part"
        orphan.write_bytes(b"x")
        proxy.rule = lambda it: None
        for pid in daemon.worker_pids(2):
            os.kill(pid, signal.SIGKILL)
        reading.join()
    assert batches == local[: len(local) // 2]
    assert not orphan.exists()


def test_an_array_stays_mapped_while_other_data_passes_through(bounded, folder, proxy, local):
    array = numbered(1024, 1024)
    np.save(folder / "x.npy", array)
    stream = {"source": {"kind": "npy", "fields": {"x": "s3://b/x.npy"}}, "batch": {"size": 16}}
    daemon = bounded(24)
    with daemon.loader({**stream, "prefetch": 2}) as loader:
        assert read(daemon, spec("tar", "s3://b/*.tar", **SHUFFLED)) == local[: len(local) // 2]
        proxy.log.clear()
        assert np.array_equal(np.concatenate([batch["x"] for batch in loader]), array)
    assert not any("x.npy" in target for target, _, _ in proxy.log)
    with pytest.raises(ringfeed.SpecError, match=r"x\.npy \(4\.0 MiB\) is over its limit of 3"):
        bounded(3).loader(stream)


def test_a_long_array_comes_in_several_requests(bounded, folder):
    array = numbered(40, 1 << 17)
    np.save(folder / "long.npy", array)
    source = {"kind": "npy", "fields": {"x": "s3://b/long.npy"}}
    with bounded(64).loader({"source": source, "batch": {"size": 4}}) as loader:
        assert np.array_equal(np.concatenate([batch["x"] for batch in loader]), array)


def test_one_column_does_not_cost_the_file(bounded, proxy, folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    blobs = [np.random.default_rng(at).bytes(100_000) for at in range(200)]
    table = pa.table({"blob": blobs, "id": range(200)})
    pq.write_table(table, folder / "t.parquet", row_group_size=20, compression="none")
    stream = spec("parquet", "s3://b/t.parquet")
    stream["source"]["columns"] = ["id"]
    with bounded(64).loader(stream) as loader:
        assert [at for batch in loader for at in batch["id"]] == list(range(200))
    assert proxy.bytes_sent() < (folder / "t.parquet").stat().st_size / 10
