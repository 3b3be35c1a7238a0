"""Accelerate, Lightning and the transformers Trainer, each on two processes.

Their imports are slow, so one launch runs all of with_accelerate.py and with_lightning.py.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate import Accelerator, DataLoaderConfiguration

import ringfeed
from harness import Daemon, wait_until

COMPARED = [
    *("shuffled", "drop_last", "split_batches", "uneven", "seedable", "batch_sampler"),
    *("batches_as_indices", "dispatched", "iterable", "iterable_on_each"),
]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Each rank's. Only `socket=` leads to the second daemon."""
    folder = tmp_path_factory.mktemp("trainers")
    words = [sys.executable, Path(__file__).with_name("trainer_rank.py")]
    with Daemon("--workers", 1) as daemon, Daemon("--workers", 1) as other:
        environment = {
            **os.environ,
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2"),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "RINGFEED_SOCKET": str(daemon.socket),
            "OTHER_SOCKET": str(other.socket),
        }
        ranks = [
            subprocess.Popen(words, env={**environment, "RANK": n, "LOCAL_RANK": n}, cwd=folder)
            for n in "01"
        ]
        try:
            # A rank that fails closes its connections, which ends the other.
            assert [rank.wait(100) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
        wait_until(lambda: not daemon.status()["trainers"] and not other.status()["trainers"])
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def by_case(reports, framework):
    first, second = (report[framework] for report in reports)
    return {case: (first[case], second[case]) for case in first}


@pytest.fixture(scope="module")
def accelerate(reports):
    return by_case(reports, "accelerate")


@pytest.fixture(scope="module")
def lightning(reports):
    return by_case(reports, "lightning")


def results(ranks):
    return [rank["result"] for rank in ranks]


def samples(steps):
    return [sample for step in steps for sample in step["samples"]]


def assert_trained(ranks, count):
    """Each epoch has every sample once and its own order, and the ranks learnt the same line."""
    first, second = results(ranks)
    epochs = [one + two for one, two in zip(first["epochs"], second["epochs"], strict=True)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(count))] * len(epochs)
    assert len(set(map(tuple, epochs))) == len(epochs) > 1
    assert first["weight"] == second["weight"] == pytest.approx(3, abs=0.1)
    assert ranks[0]["loaded"] == count * len(epochs)


def test_training_through_accelerate(accelerate):
    assert_trained(accelerate["train"], 24)


@pytest.mark.parametrize("case", COMPARED)
def test_prepare_gives_each_rank_what_accelerates_own_gives(accelerate, case):
    ranks = accelerate[case]
    assert results(ranks) == [rank["torch"] for rank in ranks]
    epochs = [first + second for first, second in zip(*results(ranks), strict=True)]
    # Without batching, what one index gives counts as one sample.
    seen = epochs if case == "batches_as_indices" else [set(samples(epoch)) for epoch in epochs]
    assert ranks[0]["loaded"] >= sum(map(len, seen)) > 0


def test_gather_for_metrics_leaves_out_what_filled_the_last_step(accelerate):
    steps = results(accelerate["shuffled"])[0][0]
    assert sorted(sample for step in steps for sample in step["gathered"]) == list(range(23))
    assert [step["syncs"] for step in steps] == [False, True, True]


def test_prepare_keeps_the_seed_and_the_socket(accelerate):
    alone = ringfeed.DataLoader(range(24), 4, True, seed=3)
    orders = [[batch.tolist() for batch in alone] for _ in range(2)]
    for rank, result in enumerate(results(accelerate["seeded"])):
        for epoch, order in zip(result["epochs"], orders, strict=True):
            assert [index for index, _ in epoch] == [i for batch in order[rank::2] for i in batch]
        first, second = result["epochs"]
        assert len({draw for _, draw in first + second}) == 24
        assert result["again"] == second
        assert [index for index, _ in result["rest"]] == [index for index, _ in first[4:]]
    assert accelerate["seeded"][0]["loaded"] == 3 * 24 + 16


@pytest.mark.parametrize(("case", "count"), [("rank", 21), ("sampler", 22), ("spec", 21)])
def test_prepare_does_not_shard_a_loader_that_shards_itself(accelerate, case, count):
    first, second = results(accelerate[case])
    assert samples(first["epochs"][0]) != samples(first["epochs"][1])
    for one, two in zip(first["epochs"], second["epochs"], strict=True):
        assert sorted(samples(one + two)) == list(range(count))
        assert sorted(sample for step in one for sample in step["gathered"]) == list(range(count))
        assert [step["syncs"] for step in one] == [False, True, True]
    for result in first, second:
        assert result["length"] == 3
        assert list(map(samples, result["rests"])) == [samples(result["epochs"][0][1:])] * 2
    assert accelerate[case][0]["loaded"] >= 4 * count


@pytest.mark.parametrize("dispatch", [False, True])
def test_prepare_in_a_single_process(daemon, dispatch):
    def make():
        options = {"num_workers": 1, "persistent_workers": True, "socket": daemon.socket}
        return ringfeed.DataLoader(range(10), 4, True, seed=3, **options)

    def epoch(loader):
        return [batch.tolist() for batch in loader]

    configuration = DataLoaderConfiguration(dispatch_batches=dispatch)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    with make() as alone, make() as given:
        expected = [epoch(alone) for _ in range(3)]
        given.set_epoch(1)
        loader = ringfeed.prepare(accelerator, given)
    assert isinstance(loader, ringfeed.DataLoader)
    assert epoch(loader) == expected[1]
    copied = pickle.loads(pickle.dumps(loader))
    assert epoch(loader) == epoch(copied) == expected[2]
    rest = ringfeed.prepare(accelerator, accelerator.skip_first_batches(loader, 1))
    rest.set_epoch(0)
    assert epoch(rest) == expected[0][1:]
    for each in loader, copied, rest:
        each.close()


def test_prepare_refuses_what_is_no_loader():
    with pytest.raises(TypeError, match=r"not list; give models.* to accelerator\.prepare"):
        ringfeed.prepare(None, [])


def test_the_documented_trainer_trains_as_the_plain_one_does(accelerate):
    first, second = results(accelerate["trainer"])
    assert (first, second) == accelerate["plain trainer"]
    for start in 0, 3, 6:
        steps = first["seen"][start : start + 3] + second["seen"][start : start + 3]
        assert sorted(sample for step in steps for sample in step) == list(range(24))
    assert accelerate["trainer"][0]["loaded"] == 3 * 24


def test_the_documented_trainer_resumes_in_mid_epoch(accelerate):
    for whole, resumed in zip(
        *(results(accelerate[c]) for c in ("trainer", "resumed")), strict=True
    ):
        assert resumed["seen"] == whole["seen"][4:]
        assert resumed["loss"] == pytest.approx(whole["loss"])
    assert accelerate["resumed"][0]["loaded"] == 16 + 24


@pytest.mark.parametrize("case", ["argument", "hook"])
def test_lightning_shards_the_loader_and_keeps_its_arguments(lightning, case):
    assert_trained(lightning[case], 24)
    assert results(lightning[case])[0]["kept"] == ["DistributedSampler", 3, "cpu"]


def test_lightning_trains_on_a_loader_that_shards_itself(lightning):
    assert_trained(lightning["rank"], 21)
    assert all("use_distributed_sampler=False" in error for error in lightning["twice"])


def test_lightning_predicts_each_sample_once(lightning):
    first, second = results(lightning["predict"])
    assert sorted(sample for batch in first + second for sample in batch) == list(range(21))
    assert lightning["predict"][0]["loaded"] == 21
