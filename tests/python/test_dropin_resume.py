"""Saving a drop-in's position, and going on from it."""

import itertools
import json
import os
import random
import signal

import numpy as np
import pytest
import torch
from torch.utils import data

import ringfeed
from harness import own_workers
from sequences import ragged_spec, sequences
from streams import stream
from torch_data import Made, Shuffled, Stream, assert_same, draws, seed_everything


class Counting:
    """A sampler with a state of its own, whose order no replay could find."""

    def __init__(self):
        self.seed, self.at = random.SystemRandom().getrandbits(32), 0

    def __iter__(self):
        order = np.random.default_rng(self.seed).permutation(11).tolist()
        while self.at < 11:
            self.at += 1
            yield order[self.at - 1]
        self.seed, self.at = self.seed + 1, 0

    def state_dict(self):
        return {"seed": self.seed, "at": self.at}

    def load_state_dict(self, state):
        self.seed, self.at = state["seed"], state["at"]


class CountingStream(Counting, data.IterableDataset):
    pass


class Eager:
    def __iter__(self):
        return iter(torch.randperm(11).tensor_split(4))


def rows(**options):
    return lambda: {"dataset": Made(int, 11), "batch_size": 3, **options}


def made(**makers):
    return lambda: {**rows()(), **{name: make() for name, make in makers.items()}}


TWO = {"rank": 1, "world_size": 2}

# Stored states name these loaders, so a case never changes.
CASES = {
    "in order": rows(),
    "seeded": rows(dataset=Made(draws, 11), shuffle=True, seed=3),
    "seeded ranks": rows(dataset=Made(draws, 13), shuffle=True, seed=3, **TWO),
    "shuffled": rows(shuffle=True),
    "generator": made(shuffle=lambda: True, generator=lambda: torch.Generator().manual_seed(1)),
    "weighted": made(sampler=lambda: data.WeightedRandomSampler(range(1, 12), 11)),
    "weighted ranks": rows(sampler=data.WeightedRandomSampler(range(1, 12), 19), **TWO),
    "eager": rows(batch_size=1, batch_sampler=Eager()),
    "distributed": made(sampler=lambda: data.DistributedSampler(range(11), 2, 1)),
    "own state": made(sampler=Counting),
    "own state ranks": made(sampler=Counting, batch_size=lambda: 2, rank=int, world_size=lambda: 2),
    "iterable": rows(dataset=Stream(count=10)),
    "shuffled iterable": rows(dataset=Shuffled(7)),
    "iterable ranks": rows(dataset=Shuffled(13), **TWO),
    "iterable with state": made(dataset=CountingStream),
}


def as_stored(state):
    return json.loads(json.dumps(state))


def generators():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def restore(states):
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("case", CASES)
def test_a_resume_at_every_step_gives_the_same_batches(daemon, case, workers):
    def make():
        return ringfeed.DataLoader(**CASES[case](), num_workers=workers, socket=daemon.socket)

    def run(loader, count):
        """Two epochs at the most, with a model that draws too."""
        for batch in itertools.islice(itertools.chain(loader, loader), count):
            yield (batch, torch.rand(1)), as_stored(loader.state_dict()), generators()

    seed_everything(0)
    first = make()
    whole = list(run(first, None))
    length = len(whole) // 2
    # Every step costs two sets of processes with workers.
    for at in (
        range(length)
        if workers == 0
        else (int(case == "iterable with state"), length - 2, length - 1)
    ):
        _, state, drawn = whole[at]
        resumed = make()
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        restore(drawn)
        rest = list(run(resumed, len(whole) - at - 1))
        # Workers that do not last start each epoch from the trainer's dataset.
        kept = length - at - 1 if case == "iterable with state" and workers else len(rest)
        assert len(rest) == len(whole) - at - 1
        assert_same([step[0] for step in rest[:kept]], [step[0] for step in whole[at + 1 :][:kept]])
        assert [step[1] for step in rest[: length - at - 1]] == [
            s[1] for s in whole[at + 1 : length]
        ]


@pytest.mark.parametrize("case", ["shuffled", "weighted", "eager", "shuffled iterable"])
def test_the_order_is_kept_without_the_users_generators(daemon, case):
    first, resumed = (ringfeed.DataLoader(**CASES[case]()) for _ in range(2))
    loop = iter(first)
    next(loop)
    resumed.load_state_dict(first.state_dict())
    rest = list(loop)
    seed_everything(9)
    before = torch.get_rng_state()
    assert_same(list(resumed), rest)
    assert torch.get_rng_state().equal(before)


def test_its_own_sampling_goes_from_4_to_3_to_8_ranks_and_reads_nothing_twice():
    read, state = [], None
    dataset = Made(lambda index: read.append(index) or index, 101)
    for world_size, steps in [(4, 3), (3, 2), (8, None)]:
        states = []
        for rank in range(world_size):
            loader = ringfeed.DataLoader(dataset, 3, True, rank=rank, world_size=world_size)
            if state:
                loader.load_state_dict(state)
            promised, taken = len(loader), len(list(itertools.islice(loader, steps)))
            assert steps or promised == state["step"] + taken
            states.append(as_stored(loader.state_dict()))
        state = states[0]
        assert states == [state] * world_size
        assert len(json.dumps(state)) < 500
    assert (sorted(read), state["epoch"]) == ([*range(101)], 1)


def test_persistent_workers_resume_a_later_epoch(daemon):
    options = {"num_workers": 2, "persistent_workers": True, "socket": daemon.socket}
    first, resumed = (ringfeed.DataLoader(Shuffled(9), 2, **options) for _ in range(2))
    list(first), list(resumed)
    loop = iter(first)
    assert len(list(itertools.islice(loop, 3))) == 3
    resumed.load_state_dict(as_stored(first.state_dict()))
    assert_same([*resumed, *resumed], [*loop, *first])


class Cursor(data.IterableDataset):
    """Each pass takes the next four numbers."""

    at = 0

    def __iter__(self):
        for _ in range(4 - self.at % 4):
            self.at += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": torch.tensor(self.at)}

    def load_state_dict(self, state):
        self.at = int(state["at"])


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_an_iterables_own_state_lasts_between_epochs(serve, workers):
    daemon = serve("--workers", 1)
    first, resumed = (
        ringfeed.DataLoader(Cursor(), 2, socket=daemon.socket, **workers) for _ in range(2)
    )
    loop = iter(first)
    assert len(list(itertools.islice(loop, 2))) == 2
    assert (first.state_dict()["epoch"], first.state_dict()["step"], list(loop)) == (1, 0, [])
    first.set_epoch(1)
    resumed.load_state_dict(first.state_dict())
    if workers:
        os.kill(own_workers(daemon, 1)[0], signal.SIGKILL)
    for loader in (first, resumed):
        assert torch.cat(list(loader)).tolist() == [4, 5, 6, 7]


def test_another_batch_size_loses_no_sample_without_strict(caplog):
    first, resumed = (ringfeed.DataLoader(Made(int), size, True) for size in (3, 5))
    seen = list(itertools.islice(first, 2))
    resumed.load_state_dict(first.state_dict(), strict=False)
    assert sorted(torch.cat([*seen, *resumed]).tolist()) == [*range(23)]
    assert "batch_size was 3 and is 5" in caplog.text


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints_hold_both_kinds_of_state(loader, tmp_path):
    from torch.distributed import checkpoint

    spec = stream("fixed", tmp_path)

    def make(spec):
        cases = {case: ringfeed.DataLoader(**CASES[case]()) for case in ("weighted", "own state")}
        return {**cases, "tensors": ringfeed.DataLoader(Cursor(), 2), "spec": loader(spec)}

    first, resumed = make(spec), make(spec)
    loops = {name: iter(each) for name, each in first.items()}
    assert all(len(next(loop)) for loop in loops.values())
    checkpoint.save(first, checkpoint_id=tmp_path / "saved")
    checkpoint.load(resumed, checkpoint_id=tmp_path / "saved")
    assert resumed.pop("spec").state_dict() == first["spec"].state_dict()
    for name, each in resumed.items():
        assert_same(list(each), list(loops[name]))
    other = loader({key: spec[key] for key in ("source", "batch", "seed")})
    with pytest.raises(BaseException, match="shuffle was true"):
        checkpoint.load({"spec": other}, checkpoint_id=tmp_path / "saved")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "step"),
    [
        *itertools.product(["iterable", "seeded", "spec", "spec on load"], [2, 3]),
        *itertools.product(["seeded", "spec"], [None]),
    ],
)
def test_lightnings_checkpoints_resume_exactly(loader, tmp_path, kind, step):
    import lightning

    lengths = "on_load" if kind == "spec on load" else "index"
    spec = ragged_spec(
        tmp_path, {"max_elements": 6, "lengths": lengths}, sequences([3] * 8), shuffle=True
    )
    make = {
        "iterable": lambda: ringfeed.DataLoader(Stream(count=8), 2),
        "seeded": lambda: ringfeed.DataLoader(Made(lambda _: random.random(), 8), 2, seed=1),
    }.get(kind, lambda: loader(spec, framework="torch"))

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch, _):
            self.seen.append((batch["tokens"] if "spec" in kind else batch).tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(*callbacks, start=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options = {"callbacks": [*callbacks], "enable_checkpointing": bool(callbacks), **quiet}
        trainer, model = lightning.Trainer(accelerator="cpu", max_epochs=2, **options), Model()
        trainer.fit(model, make(), ckpt_path=start)
        return model.seen

    saving = {"every_n_train_steps": step and 1, "save_top_k": -1}
    whole = fit(lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", **saving))
    assert len(whole) == 8
    assert fit(start=tmp_path / f"step={step or 4}.ckpt") == whole[step or 4 :]


def test_batches_out_of_order_are_each_delivered_once(daemon, tmp_path):
    def load(index):
        while index == 1 and not (tmp_path / "go").exists():
            pass
        return index

    options = {"num_workers": 2, "in_order": False, "socket": daemon.socket}
    with ringfeed.DataLoader(Made(load), **options) as first:
        seen = list(itertools.islice(first, 6))
        state = as_stored(first.state_dict())
    (tmp_path / "go").touch()
    resumed = ringfeed.DataLoader(Made(load), **options)
    resumed.load_state_dict(state)
    assert sorted(map(int, [*seen, *resumed])) == [*range(23)]


def test_accelerates_wrapper_resumes_and_keeps_its_count_of_epochs(daemon):
    from accelerate import Accelerator

    def make():
        loader = ringfeed.DataLoader(
            Made(draws), 4, True, num_workers=1, seed=1, socket=daemon.socket
        )
        return ringfeed.prepare(Accelerator(cpu=True), loader)

    first, resumed = make(), make()
    list(first)
    loop = iter(first)
    assert len(list(itertools.islice(loop, 2))) == 2
    resumed.load_state_dict(as_stored(first.state_dict()))
    assert_same([*resumed, *resumed], [*loop, *first])


def test_a_look_ahead_to_the_device_does_not_move_the_state(daemon):
    loader = ringfeed.DataLoader(Made(int), 2, num_workers=1, device="meta", socket=daemon.socket)
    next(iter(loader))
    assert loader.state_dict()["step"] == 1


def test_a_state_may_be_loaded_after_iter_and_set_epoch_keeps_it():
    loader = ringfeed.DataLoader(Made(int), 4, True, seed=1)
    whole = list(loader)
    loader.set_epoch(0)
    next(iter(loader))
    state = loader.state_dict()
    loop = iter(loader)
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert_same(list(loop), whole[1:])
    loader.load_state_dict(state)
    loader.set_epoch(1)
    assert len(list(loader)) == len(whole)


def test_the_epoch_follows_a_distributed_sampler():
    def make():
        sampler = data.DistributedSampler(range(8), 1, 0)
        return ringfeed.DataLoader(Made(draws), 2, sampler=sampler, seed=1)

    told, followed = make(), make()
    told.set_epoch(4)
    followed.sampler.set_epoch(4)
    assert_same(list(followed), list(told))


def test_a_sampler_that_does_not_repeat_itself_is_an_error():
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000).tolist())

    loader = ringfeed.DataLoader(Made(int, 1000), 2, sampler=Unseeded())
    assert len(list(itertools.islice(loader, 3))) == 3
    state = loader.state_dict()
    loader.load_state_dict(state)
    with pytest.raises(ringfeed.SampleError, match="Unseeded did not repeat its first 6"):
        list(loader)
    loader.load_state_dict(state, strict=False)
    assert len(list(loader)) == 497


@pytest.mark.parametrize(
    ("case", "change", "words"),
    [
        ("in order", {"dataset": Made(int, 12)}, "other data: samples was 11 and is 12"),
        ("in order", {"batch_size": 2}, "batch_size was 3 and is 2"),
        ("in order", {"shuffle": True}, "sampler was 'no shuffle'"),
        ("seeded", {"seed": 4}, "seed was '3' and is '4'"),
        ("weighted ranks", {"world_size": 3}, "world size 2, and this is world size 3"),
        ("distributed", {"sampler": data.DistributedSampler(range(11), 3, 1)}, "world size 2"),
        ("iterable ranks", {"world_size": 3}, "world size 2"),
        ("iterable", {"num_workers": 1}, "num_workers was 0 and is 1"),
    ],
)
def test_a_state_from_another_loader_is_refused(case, change, words):
    first = ringfeed.DataLoader(**CASES[case]())
    next(iter(first))
    with pytest.raises(ringfeed.SpecError, match=words):
        ringfeed.DataLoader(**{**CASES[case](), **change}).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "has version 2.*upgrade ringfeed"),
        ({"loader": "Loader"}, "from a Loader"),
        ({"step": -1}, "damaged"),
        ({"step": 2, "position": "{}"}, "damaged"),
    ],
)
def test_a_newer_or_damaged_state_is_refused(change, words):
    loader = ringfeed.DataLoader(Made(int))
    with pytest.raises(ringfeed.SpecError, match=words):
        loader.load_state_dict({**loader.state_dict(), **change})
