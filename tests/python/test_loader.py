"""The Python interface: loops and epochs, ranks, batches as mappings, and waiting."""

import copy
import json
import logging
import os
import pickle
import signal
import threading
from collections.abc import MutableMapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import ringfeed
from harness import npy_spec, numbered, python, wait_until


@pytest.fixture
def spec(tmp_path):
    arrays = {"x": numbered(50, 2), "y": np.arange(50)}
    return npy_spec(tmp_path, {"size": 4}, arrays, shuffle=True, seed=3)


def order(batches):
    return [index for batch in batches for index in batch.indices.tolist()]


def test_each_loop_starts_the_next_epoch_after_a_break_too(loader, spec):
    reference, batches = loader(spec), loader(spec)
    orders = [order(reference) for _ in range(4)]
    iter(batches)
    assert (batches.epoch, len(batches), batches.steps(7)) == (0, 13, 13)
    for batch in batches:
        assert (batches.epoch, batch.epoch, batch.step) == (0, 0, 0)
        break
    assert order(batches) == orders[1]
    assert batches.epoch == 2
    for epoch in [3, 0, 0]:
        batches.set_epoch(epoch)
        assert (batches.epoch, order(batches)) == (epoch, orders[epoch])
    assert batches.stats()["delivered"] == 4 + 4 * 50
    assert order(loader({**spec, "seed": 4})) not in orders


def test_the_epoch_stays_until_its_loop_is_over(loader, spec):
    batches = loader(spec)
    assert {(batch.epoch, batches.epoch) for batch in batches} == {(0, 0)}
    assert batches.epoch == 1


def test_threads_can_share_a_loop(loader, spec):
    epoch = iter(loader(spec))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(i for part in pool.map(order, [epoch] * 4) for i in part) == [*range(50)]


def test_a_loop_that_was_overtaken_says_so_and_a_finished_one_just_ends(loader, spec):
    batches = loader(spec)
    finished = iter(batches)
    for _ in range(len(batches)):
        next(finished)
    older, newer = iter(batches), iter(batches)
    assert (next(older).epoch, next(newer).epoch) == (1, 2)
    assert next(finished, None) is None
    with pytest.raises(ringfeed.Error, match="ended by set_epoch or by a newer loop"):
        next(older)


def test_a_batch_is_a_mapping_that_can_be_copied_and_pickled(loader, spec):
    batch = next(iter(loader({**spec, "shuffle": False})))
    assert isinstance(batch, MutableMapping)
    assert (lambda x, y: (x.shape, y.dtype))(**batch) == ((4, 2), np.int64)
    assert batch.lengths("x").tolist() == [2] * 4
    with pytest.raises(ValueError, match="no length"):
        batch.lengths("y")
    for twin in [copy.copy(batch), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))]:
        twin["z"] = twin.pop("y")
        assert (list(twin), twin.count, twin["z"].tolist()) == (["x", "z"], 4, [0, 1, 2, 3])
    assert repr(batch) == "<Batch epoch=0 step=0 count=4, 'x': int32[4, 2], 'y': int64[4]>"


def test_a_source_too_small_for_a_batch_gives_empty_epochs_and_a_warning(loader, spec, caplog):
    batches = loader({**spec, "batch": {"size": 51, "last": "drop"}})
    assert (list(batches), list(batches), len(batches), batches.epoch) == ([], [], 0, 2)
    assert batches.stats()["dropped"] == 100
    assert "no batch from the 50 samples" in caplog.text


def test_a_bad_sample_fails_its_own_batch_and_the_loop_can_go_on(loader, tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(12):
        Image.new("RGB", (8, 8)).save(tmp_path / "a" / f"{number:02}.png")
    for name in ["05.png", "07.png"]:
        (tmp_path / "a" / name).write_bytes(b"")
    source = {"kind": "image_folder", "path": tmp_path}
    batches = loader({"source": source, "ops": [{"op": "decode_image"}], "batch": {"size": 4}})
    epoch = iter(batches)
    assert next(epoch).step == 0
    with pytest.raises(ringfeed.SampleError, match=r"05\.png"):
        next(epoch)
    assert [batch.step for batch in epoch] == [2]
    assert (batches.stats()["delivered"], batches.stats()["failed"]) == (8, 4)


def test_a_closed_loader_refuses_to_loop(loader, spec):
    with loader(spec) as batches:
        list(batches)
    batches.close()
    assert batches.stats()["delivered"] == 50
    with pytest.raises(ringfeed.Error, match="closed"):
        list(batches)


@pytest.mark.parametrize(
    ("variables", "rank", "message"),
    [
        ({"RANK": "1", "WORLD_SIZE": "3", "SLURM_PROCID": "0"}, 1, "1 of 3, from RANK"),
        ({"SLURM_PROCID": "2", "SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0"}, 2, "2 of 4, from SLURM"),
        ({"SLURM_PROCID": "0", "SLURM_JOB_ID": "9"}, 0, "0 of 1, from the default"),
    ],
    ids=["torchrun", "srun", "a batch script"],
)
def test_the_rank_is_found_and_logged(
    daemon, loader, spec, monkeypatch, caplog, variables, rank, message
):
    for name, value in {"SLURM_NTASKS": "4", **variables}.items():
        monkeypatch.setenv(name, value)
    with caplog.at_level(logging.INFO, "ringfeed"):
        loader(spec)
    assert message in caplog.text
    found = daemon.status()["trainers"][-1]
    assert (found["pid"], found["rank"]) == (os.getpid(), rank)


def test_an_initialised_torch_distributed_comes_before_the_variables(daemon, spec, monkeypatch):
    code = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(len(ringfeed.Loader(json.loads(sys.argv[1]), socket=sys.argv[2])))
dist.destroy_process_group()
"""
    for name, value in {"RANK": "1", "WORLD_SIZE": "4", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    assert python(code, json.dumps(spec), daemon.socket).communicate()[0] == "13\n"


def test_relative_paths_start_at_the_file_or_at_the_working_directory(serve, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.arange(3))
    job = tmp_path / "job.toml"
    job.write_text('[streams.a]\nsource = {kind = "npy", fields = {x = "x.npy"}}\nbatch.size = 3')
    daemon = serve("--config", job)
    monkeypatch.setenv("RINGFEED_SOCKET", str(daemon.socket))
    loaders = [ringfeed.Loader.from_file(job, "a"), ringfeed.Loader.attach("a")]
    monkeypatch.chdir(tmp_path)
    source = {"kind": "npy", "fields": {"x": "x.npy"}}
    loaders.append(ringfeed.Loader({"source": source, "batch": {"size": np.int64(3)}}))
    assert [[batch["x"].tolist() for batch in loader] for loader in loaders] == [[[0, 1, 2]]] * 3


def test_waiting_lets_other_threads_run(serve, spec):
    daemon = serve("--workers", 1)
    batches = daemon.loader({**spec, "prefetch": 1})
    daemon.process.send_signal(signal.SIGSTOP)
    taken = []
    thread = threading.Thread(target=lambda: taken.extend(order(batches)))
    thread.start()
    try:
        wait_until(lambda: batches.stats()["wait_seconds"] > 0)
        assert thread.is_alive()
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    thread.join()
    assert sorted(taken) == list(range(50))


INTERRUPTED = """
def interrupt(*_):
    raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
spec, socket, daemon = json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3])
try:
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    ringfeed.Loader(spec, socket=socket + ".absent", timeout=float("inf"))
except KeyboardInterrupt:
    print("connecting", flush=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
batches, steps = iter(ringfeed.Loader(spec, socket=socket)), []
steps.append(next(batches).step)
os.kill(daemon, signal.SIGSTOP)
try:
    print("stopped", flush=True)
    steps.extend(batch.step for batch in batches)
except KeyboardInterrupt:
    os.kill(daemon, signal.SIGCONT)
    print(steps + [batch.step for batch in batches])
"""


def test_ctrl_c_ends_a_wait_and_loses_no_batch(serve, spec):
    daemon = serve("--workers", 1)
    spec = json.dumps({**spec, "prefetch": 1})
    trainer = python(INTERRUPTED, spec, daemon.socket, daemon.process.pid)
    assert [trainer.stdout.readline() for _ in range(2)] == ["connecting\n", "stopped\n"]
    with open(f"/proc/{trainer.pid}/stat") as stat:
        wait_until(lambda: stat.seek(0) == 0 and stat.read().split()[2] == "S")
    trainer.send_signal(signal.SIGINT)
    assert json.loads(trainer.communicate()[0]) == list(range(13))
