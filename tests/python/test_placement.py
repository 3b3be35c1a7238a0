"""Workers and rings on a made-up machine with two sockets and eight GPUs."""

import os
from pathlib import Path

import pytest

from harness import Daemon, npy_spec, numbered, wait_until

CORES = sorted(os.sched_getaffinity(0))
HALVES = [CORES[: len(CORES) // 2], CORES[len(CORES) // 2 :]]
VARIABLES = ["CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "SLURM_LOCALID"]

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """GPUs 0 to 3 are on node 0. Their device files are numbered in another order."""
    root = tmp_path / "machine"
    for node, cores in enumerate(HALVES):
        write(root / f"sys/devices/system/node/node{node}", cpulist=",".join(map(str, cores)))
    pci = root / "sys/bus/pci/devices"
    for gpu, bus in enumerate(["18", "2a", "3a", "5d", "9a", "ab", "ba", "db"]):
        address = f"0000:{bus}:00.0"
        write(pci / address, vendor="0x10de", numa_node=gpu // 4, **{"class": "0x030200"})
        facts = f"Model: \t H100\nGPU UUID: \t GPU-{gpu}{bus}-cafe\nDevice Minor: \t {7 - gpu}"
        write(root / "proc/driver/nvidia/gpus" / address, information=facts)
        write(root / "dev", **{f"nvidia{gpu}": ""})
    # A switch between the GPUs, and the board's own display.
    write(pci / "0000:07:00.0", vendor="0x10de", numa_node=1, **{"class": "0x068000"})
    write(pci / "0000:02:00.0", vendor="0x1a03", numa_node=1, **{"class": "0x030000"})
    monkeypatch.setenv("RINGFEED_TEST_ROOT", str(root))
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return root


@pytest.fixture
def spec(tmp_path):
    return npy_spec(tmp_path, {"size": 4}, {"x": numbered(400, 8)}, prefetch=2)


@pytest.fixture
def node_of(serve, spec, monkeypatch):
    daemon = serve("--workers", 2)

    def find(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            with daemon.loader(spec):
                return daemon.status()["trainers"][-1]["numa_node"]

    return find


def test_a_trainer_is_on_the_node_of_its_gpu(node_of):
    assert [node_of(LOCAL_RANK=rank) for rank in range(9)] == [0, 0, 0, 0, 1, 1, 1, 1, None]
    assert (node_of(), node_of(SLURM_LOCALID=6), node_of(LOCAL_RANK="x")) == (None, 1, None)


@pytest.mark.parametrize(
    ("visible", "nodes"),
    [
        ("7,0", [1, 0]),
        ("5", [1, 1]),
        ("GPU-unknown,GPU-49a", [None, None]),
        ("GPU-12a-cafe,GPU-49a", [0, 1]),
        ("0,-1,7", [0, 0]),
        ("", [None, None]),
    ],
)
def test_only_the_visible_gpus_count(node_of, visible, nodes):
    assert [node_of(CUDA_VISIBLE_DEVICES=visible, LOCAL_RANK=rank) for rank in (0, 1)] == nodes


def test_a_container_counts_only_its_own_gpus(machine, node_of):
    for gpu in [0, 1, 2, 5, 6, 7]:
        (machine / f"dev/nvidia{7 - gpu}").unlink()
    assert [node_of(LOCAL_RANK=rank) for rank in (0, 1)] == [0, 1]


def test_workers_are_pinned_and_fill_the_rings_of_their_node(serve, spec, monkeypatch):
    daemon = serve("--workers", 4)
    # A successor takes its place.
    os.kill(first := daemon.worker_pids(4)[1], 9)
    wait_until(lambda: first not in daemon.worker_pids(4))
    workers = daemon.status()["workers"]
    assert sorted(worker["numa_node"] for worker in workers) == [0, 0, 1, 1]
    for worker in workers:
        assert sorted(os.sched_getaffinity(worker["pid"])) == HALVES[worker["numa_node"]]

    for rank, node in [(6, 1), (1, 0)]:
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        before = daemon.status()["workers"]
        with daemon.loader(spec | {"prefetch": 1, "batch": {"size": 1}}) as loader:
            assert sum(batch.count for batch in loader) == 400
        pairs = zip(daemon.status()["workers"], before, strict=True)
        busy = [now for now, then in pairs if now["samples_loaded"] > then["samples_loaded"] + 1]
        assert {worker["numa_node"] for worker in busy} == {node}


def test_the_workers_follow_the_affinity_and_one_node_needs_no_placing(serve, spec, monkeypatch):
    daemon = serve(wrapper=["taskset", "--cpu-list", ",".join(map(str, HALVES[0]))])
    monkeypatch.setenv("LOCAL_RANK", "7")
    with daemon.loader(spec) as loader:
        assert sum(batch.count for batch in loader) == 400
        assert daemon.status()["trainers"][0]["numa_node"] is None
    assert f"with {len(HALVES[0])} workers" in daemon.log.read_text()
    assert {worker["numa_node"] for worker in daemon.status()["workers"]} == {None}


def test_the_workers_follow_the_quota_of_a_cgroup():
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = [path for _, controllers, path in lines if "cpu" in controllers.split(",")]
    if not own or not os.access(parent := f"/sys/fs/cgroup/cpu{own[0]}", os.W_OK):
        pytest.skip("needs root and version 1 of the cpu cgroup")
    folder = Path(parent, f"ringfeed-test-{os.getpid()}")
    write(folder, **{"cpu.cfs_period_us": 100_000, "cpu.cfs_quota_us": 100_000})
    try:
        enter = ["sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"]
        with Daemon(wrapper=enter) as daemon:
            assert "with 1 worker" in daemon.log.read_text()
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()
