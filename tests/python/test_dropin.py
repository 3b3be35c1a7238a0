"""`ringfeed.DataLoader` against torch's, on the same datasets and arguments."""

import inspect
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import tv_tensors

import ringfeed
from harness import rings
from torch_data import (
    Box,
    Made,
    Pair,
    Stream,
    assert_same,
    block,
    draws,
    dtypes,
    empties,
    nested,
    seed_everything,
    strided,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*pin_memory")


class Batched(Made):
    def __getitems__(self, indices):
        return [(index, len(indices)) for index in indices]


class Changing(data.Dataset):
    """It grows and changes between epochs, and counts its calls in each worker."""

    epoch = calls = 0

    def __len__(self):
        return 10 + 3 * self.epoch

    def __getitem__(self, index):
        self.calls += 1
        return torch.full((1 + 5000 * self.epoch,), index), self.epoch, self.calls


def about_worker(index):
    info = data.get_worker_info()
    return (info.id, info.num_workers, info.seed, info.dataset.mark) if info else ()


def mark_worker(seat):
    data.get_worker_info().dataset.mark = f"worker {seat} with {torch.get_num_threads()} thread"


def pad(samples):
    padded = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
    return Box({"padded": padded, "lengths": np.array([len(sample) for sample in samples])})


def oddities(indices):
    table = block(indices[0], 4, 4).float()
    return {
        "twice": [table, table],
        "grad": table.clone().requires_grad_(),
        "image": tv_tensors.Image(table),
        "parameter": torch.nn.Parameter(table.clone()),
        "records": np.array([(indices[0], "ab")], "i2,U2"),
        "objects": np.array([None, indices[0]]),
        "dates": np.array(indices, "datetime64[D]"),
        "read-only": np.broadcast_to(np.arange(3), (2, 3)),
        "default": data.default_collate([(table, index) for index in indices]),
    }


def generator():
    return torch.Generator().manual_seed(5)


def four(dataset, **arguments):
    return {"dataset": dataset, "batch_size": 4, **arguments}


def pipe():
    return data.datapipes.iter.IterableWrapper(range(30)).shuffle().sharding_filter()


CASES = {
    "nested": lambda: four(Made(nested)),
    "strings": lambda: four(Made(lambda index: ("é" * index, {"b": b"\0" * index}))),
    "strided": lambda: four(Made(strided)),
    "dtypes": lambda: four(Made(dtypes)),
    "empty arrays": lambda: four(Made(empties)),
    "empty dataset": lambda: four(Made(int, 0)),
    "mixed dtypes": lambda: four(
        Made(lambda i: (torch.tensor(i / 1 if i % 4 == 0 else i), i or 0.5))
    ),
    "large": lambda: four(Made(lambda index: (block(index, 300, 300).numpy(), index))),
    "default size": lambda: {"dataset": Made(int, 5)},
    "drop_last": lambda: four(Made(int), drop_last=True),
    "shuffle": lambda: four(Made(int), shuffle=True),
    "generator": lambda: four(Made(draws), shuffle=True, generator=generator()),
    "random samples": lambda: four(Made(draws)),
    "weighted": lambda: four(Made(int), sampler=data.WeightedRandomSampler(range(1, 24), 30)),
    "distributed": lambda: four(Made(int), sampler=data.DistributedSampler(Made(int), 3, 1)),
    "batch_sampler": lambda: {"dataset": Made(int), "batch_sampler": [[3], (1, 1, 2), range(9)]},
    "array batches": lambda: {"dataset": Made(int), "batch_sampler": np.arange(12).reshape(3, 4)},
    "any index": lambda: four(Made(repr), sampler=["a", ("b", 2), slice(1, 3), None, Pair(1, 2)]),
    "tensor indices": lambda: four(Made(int), sampler=torch.arange(9)),
    "no batching": lambda: {"dataset": Made(nested, 6), "batch_size": None},
    "no batching, strided": lambda: {"dataset": Made(strided, 6), "batch_size": None},
    "no batching, lists": lambda: {
        "dataset": data.TensorDataset(block(0, 9, 2)),
        "sampler": data.BatchSampler(range(9), 4, False),
        "batch_size": None,
    },
    "getitems": lambda: four(Batched(int), shuffle=True),
    "subsets": lambda: four(data.random_split(Batched(int), [0.5, 0.5])[0]),
    "padding": lambda: four(Made(lambda index: block(index, 1 + index**3)), collate_fn=pad),
    "odd values": lambda: four(Made(int, 9), collate_fn=oddities),
    "samples as they are": lambda: four(Made(dtypes), collate_fn=list),
    "iterable": lambda: four(Stream(draws)),
    "iterable, drop_last": lambda: four(Stream(nested, 20), drop_last=True),
    "iterable, no batching": lambda: {"dataset": Stream(count=9), "batch_size": None},
    "pipe": lambda: four(pipe(), shuffle=True),
    "changing": lambda: four(Changing(), shuffle=True),
    "worker info": lambda: four(Made(about_worker), worker_init_fn=mark_worker),
    "pin_memory": lambda: four(Made(nested), pin_memory=True),
}
SETTINGS = {
    "0": {},
    "2": {"num_workers": 2, "timeout": 60},
    "3 persistent": {"num_workers": 3, "persistent_workers": True, "prefetch_factor": 1},
}


def two_epochs(kind, arguments, **more):
    seed_everything()
    loader = kind(**arguments(), **more)
    epochs = []
    for epoch in range(2):
        if isinstance(loader.dataset, Changing):
            loader.dataset.epoch = epoch
        # The trainer's own draws show that the generators are used just as torch uses them.
        epochs.append([(batch, torch.rand(1)) for batch in loader])
    return epochs, None if isinstance(loader.dataset, data.IterableDataset) else len(loader)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("case", CASES)
def test_it_yields_what_torch_yields(daemon, case, settings):
    before = daemon.status()["samples_loaded"]
    ours = two_epochs(ringfeed.DataLoader, CASES[case], socket=daemon.socket, **settings)
    loaded = daemon.status()["samples_loaded"] - before
    assert_same(ours, two_epochs(data.DataLoader, CASES[case], **settings))
    batches = sum(map(len, ours[0]))
    assert loaded >= batches if settings else loaded == 0
    assert batches > 0 or case == "empty dataset"


def test_a_loop_that_is_left_early_leaves_the_next_as_torch_does(daemon):
    def run(kind, **more):
        seed_everything()
        loader = kind(Made(draws, 40), 2, True, num_workers=2, persistent_workers=True, **more)
        iter(loader)
        return next(iter(loader)), list(loader)

    assert_same(run(ringfeed.DataLoader, socket=daemon.socket), run(data.DataLoader))


def test_it_has_torchs_class_signature_and_attributes():
    theirs = inspect.signature(data.DataLoader.__init__).parameters
    ours = inspect.signature(ringfeed.DataLoader.__init__).parameters
    assert list(ours) == [*theirs, "device", "seed", "rank", "world_size", "socket", "hang_seconds"]
    assert all((ours[n].default, ours[n].kind) == (p.default, p.kind) for n, p in theirs.items())
    loader = ringfeed.DataLoader(Made(int), 4)
    assert isinstance(loader, data.DataLoader)
    assert vars(data.DataLoader(Made(int), 4)).keys() <= vars(loader).keys()
    with pytest.raises(ValueError, match="mutually exclusive"):
        ringfeed.DataLoader(Made(int), shuffle=True, sampler=[1], seed=1)


def test_importing_ringfeed_does_not_import_torch():
    code = "import sys, ringfeed; from ringfeed import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("collate_fn", [None, lambda samples: data.default_collate(samples)])
def test_large_tensors_are_views_of_the_ring_and_labels_are_not(daemon, collate_fn):
    dataset = Made(lambda index: (block(index, 100, 100), np.full(9000, index), index))
    loader = ringfeed.DataLoader(
        dataset, 4, num_workers=2, collate_fn=collate_fn, socket=daemon.socket
    )
    for batch in loader:
        shared = [any(field.data_ptr() in ring for ring in rings()) for field in batch]
        assert shared == [True, True, False]


def test_channels_last_survives_and_a_batch_can_be_saved_and_changed(daemon, tmp_path):
    def collate(samples):
        return torch.stack(samples).to(memory_format=torch.channels_last), torch.ones(9).half()

    dataset = Made(lambda index: block(index, 3, 8, 8))
    batch = next(
        iter(
            ringfeed.DataLoader(dataset, 4, num_workers=1, collate_fn=collate, socket=daemon.socket)
        )
    )
    assert batch[0].is_contiguous(memory_format=torch.channels_last)
    batch[0].add_(1)
    torch.save(batch, tmp_path / "batch")
    assert_same(torch.load(tmp_path / "batch"), batch)


def test_a_users_own_rule_for_default_collation_is_followed(daemon, monkeypatch):
    rules = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(rules, Box, lambda boxes, **_: [box.content for box in boxes])
    monkeypatch.setitem(rules, torch.Tensor, lambda tensors, **_: torch.cat(tensors))
    dataset = Made(lambda index: (Box(index), np.ones(index), torch.ones(index)))
    ours = ringfeed.DataLoader(dataset, 4, num_workers=1, socket=daemon.socket)
    assert_same(list(ours), list(data.DataLoader(dataset, 4)))


def test_out_of_order_batches_pass_a_slow_one(daemon, tmp_path):
    os.mkfifo(tmp_path / "gate")
    dataset = Made(lambda index: index or len((tmp_path / "gate").read_text()), 12)
    loop = iter(ringfeed.DataLoader(dataset, num_workers=2, in_order=False, socket=daemon.socket))
    early = [int(next(loop)) for _ in range(8)]
    (tmp_path / "gate").write_text("")
    assert 0 not in early
    assert sorted(early + [int(batch) for batch in loop]) == list(range(12))


def test_two_loops_over_one_loader_run_side_by_side(daemon):
    loader = ringfeed.DataLoader(Made(int), 4, num_workers=1, socket=daemon.socket)
    assert [one.equal(other) for one, other in zip(loader, loader, strict=True)] == [True] * 6


def test_workers_can_be_spawned(daemon):
    arguments = {"batch_size": 4, "num_workers": 2}
    seed_everything()
    ours = list(
        ringfeed.DataLoader(
            Made(draws), **arguments, multiprocessing_context="spawn", socket=daemon.socket
        )
    )
    seed_everything()
    assert_same(ours, list(data.DataLoader(Made(draws), **arguments)))


class Filling(Made):
    def __getitem__(self, index):
        assert self.make is None or index % 4 == 0, "only the first sample is asked for its form"
        return {
            "x": block(index, 50, 50).bfloat16(),
            "y": Pair(np.full(3, index, "i2"), (index, 0.5)),
        }

    def get_into(self, index, out):
        out["x"].copy_(block(index, 50, 50))
        out["y"].left[:] = index
        out["y"].right[0][...] = index
        out["y"].right[1][...] = 0.5


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_can_fill_its_rows_in_place(daemon, workers):
    ours = ringfeed.DataLoader(Filling(int), 4, num_workers=workers, socket=daemon.socket)
    assert_same(list(ours), list(data.DataLoader(Filling(None), 4)))


def test_a_sample_with_text_is_not_filled_in_place():
    dataset = Made(lambda index: (index, str(index)))
    dataset.get_into = None
    assert_same(list(ringfeed.DataLoader(dataset, 4)), list(data.DataLoader(dataset, 4)))


class Indexing(data.Dataset):
    """Takes tensors and slices as indices, and gives empty views of much memory."""

    table = torch.arange(8_000_000)

    def __getitem__(self, index):
        return self.table[index], self.table[:0]


class Slicing(Indexing):
    def __getitems__(self, rows):
        return list(self.table[rows])


@pytest.mark.parametrize(
    ("dataset", "arguments"),
    [
        (Indexing(), {"sampler": [*Indexing.table[:64]], "batch_size": 32}),
        (Indexing(), {"sampler": Indexing.table.split(9)[:4], "batch_size": None}),
        (Indexing(), {"batch_sampler": [{1, 2}, np.arange(3)], "collate_fn": list}),
        (Slicing(), {"batch_sampler": [slice(3), slice(3, 5)]}),
    ],
)
def test_views_travel_without_their_storage(serve, dataset, arguments):
    socket = serve("--workers", 1, "--memory", "4MiB").socket
    ours = ringfeed.DataLoader(dataset, num_workers=2, socket=socket, **arguments)
    assert_same(list(ours), list(data.DataLoader(dataset, **arguments)))


def test_samplers_may_be_replaced_later_and_its_own_arguments_may_not():
    loader = ringfeed.DataLoader(Made(int, 6), 3)
    loader.batch_sampler.sampler = [5, 4]
    assert [batch.tolist() for batch in loader] == [[5, 4]]
    object.__setattr__(loader, "batch_sampler", [[1], [0]])
    assert [batch.tolist() for batch in loader] == [[1], [0]]
    with pytest.raises(ValueError, match="seed cannot be set"):
        loader.seed = 2


def test_a_subclass_keeps_its_own_attributes():
    class Mine(ringfeed.DataLoader):
        def __init__(self):
            self.rank = "mine"
            super().__init__(Made(int, 2), 2)
            self.device = "meta"

    assert (Mine().rank, next(iter(Mine())).tolist()) == ("mine", [0, 1])


def test_a_subclass_that_changes_its_samples_is_not_filled_in_place():
    class Negated(Filling):
        def __getitem__(self, index):
            return -index

    assert next(iter(ringfeed.DataLoader(Negated(int), 3))).tolist() == [0, -1, -2]


def test_an_iterable_needs_no_state_or_digest_that_can_be_taken(daemon):
    class Odd(Stream):
        load_state_dict = state_dict = lambda *_: lambda: 0

    dataset = Odd(lambda index: torch.tensor([[index]]).to_sparse(), 3)
    loader = ringfeed.DataLoader(dataset, None, num_workers=1, socket=daemon.socket)
    assert [batch.to_dense().item() for batch in loader] == [0, 1, 2]


def test_a_conjugate_keeps_its_sign(daemon):
    # torch's own workers lose it.
    dataset = Made(lambda index: torch.tensor([complex(1, index)]).conj())
    loader = ringfeed.DataLoader(dataset, None, num_workers=1, socket=daemon.socket)
    assert [batch.item() for batch in loader] == [complex(1, -index) for index in range(23)]


def test_batches_go_to_the_device(daemon):
    loader = ringfeed.DataLoader(
        Made(nested), 4, num_workers=1, device="meta", socket=daemon.socket
    )
    assert [batch["pair"].left.device.type for batch in loader] == ["meta"] * 6


def test_a_loader_with_no_daemon_starts_one(runtime):
    assert torch.cat(list(ringfeed.DataLoader(Made(int), 4, num_workers=1))).tolist() == [
        *range(23)
    ]
    assert len(list(runtime.glob("*.sock"))) == 1
