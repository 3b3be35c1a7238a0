"""The drop-in's `seed`, `rank` and `world_size`."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

import ringfeed
from harness import npy_spec
from torch_data import Made, Stream, assert_same, draws, seed_everything

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def on_ranks(world_size, *arguments, **options):
    """Each rank's batches, with each rank's generators in another state."""
    ranks = []
    for rank in range(world_size):
        seed_everything(rank)
        loader = ringfeed.DataLoader(*arguments, **options, rank=rank, world_size=world_size)
        ranks.append([torch.as_tensor(batch).reshape(-1).tolist() for batch in loader])
    return ranks


def flat(ranks):
    return [index for step in zip(*ranks, strict=True) for batch in step for index in batch]


def test_with_a_seed_batches_depend_on_neither_workers_nor_the_trainers_generators(daemon):
    runs = []
    for workers in (0, 1, 3):
        seed_everything(workers)
        loader = ringfeed.DataLoader(
            Made(draws), 4, True, num_workers=workers, seed=7, socket=daemon.socket
        )
        runs.append([list(loader), list(loader)])
    assert_same(runs[1], runs[0])
    assert_same(runs[2], runs[0])
    first, second = ([torch.cat(field) for field in zip(*epoch, strict=True)] for epoch in runs[0])
    assert first[0].tolist() != second[0].tolist()
    numbers = torch.cat([field.flatten().double() for field in first[1:] + second[1:]])
    assert len(numbers.unique()) == len(numbers)


def test_a_sample_that_comes_twice_gets_other_draws():
    batch = next(iter(ringfeed.DataLoader(Made(draws), 2, sampler=[3, 3], seed=0)))
    assert batch[1][0] != batch[1][1]


def test_a_seed_leaves_the_trainers_generators_alone():
    def after(dataset):
        seed_everything()
        list(ringfeed.DataLoader(dataset, 4, seed=1))
        return draws(0)

    assert_same(after(Made(draws)), after(Made(int, 1)))


def test_a_seed_shuffles_as_a_spec_does(loader, tmp_path):
    spec = npy_spec(tmp_path, {"size": 10_000}, {"x": np.arange(10_000)}, shuffle=True, seed=3)
    ours = ringfeed.DataLoader(range(10_000), 10_000, True, seed=3)
    assert next(iter(ours)).tolist() == next(iter(loader(spec))).indices.tolist()


@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_is_spent_by_its_first_batch_and_can_be_set(daemon, workers):
    def make():
        return ringfeed.DataLoader(
            range(50), 50, True, num_workers=workers, seed=0, socket=daemon.socket
        )

    plain = make()
    epochs = [next(iter(plain)).tolist() for _ in range(3)]
    loader = make()
    iter(loader)
    assert next(iter(loader)).tolist() == epochs[0]
    loop = iter(loader)
    loader.set_epoch(2)
    assert next(loop).tolist() == epochs[2]
    loader.sampler.set_epoch(1)
    assert next(iter(loader)).tolist() == epochs[1] != epochs[2]


def test_the_last_step_is_spread_over_the_ranks():
    def sizes(*arguments):
        return [[len(batch) for batch in rank] for rank in on_ranks(*arguments)]

    assert sizes(2, range(21), 4) == [[4, 4, 3], [4, 4, 2]]
    assert sizes(3, range(13), 4) == [[3, 2], [2, 2], [2, 2]]


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_get_equal_steps_and_each_sample_once_or_a_warning(drop_last):
    for count, size, world in itertools.product(range(1, 20), (1, 2, 4), (1, 2, 3)):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            ranks = on_ranks(world, range(count), size, True, drop_last=drop_last)
        seen = flat(ranks)
        loader = ringfeed.DataLoader(
            range(count), size, drop_last=drop_last, rank=0, world_size=world
        )
        assert len(ranks[0]) == len(loader)
        assert len(set(seen)) == len(seen)
        assert all(0 < len(batch) <= size for rank in ranks for batch in rank)
        if drop_last:
            assert len(seen) == count - count % (size * world)
        else:
            assert len(seen) == (count - count % world if size == 1 or count < world else count)
            assert len(warned) == (world if len(seen) < count else 0)


def test_a_samples_draws_do_not_depend_on_the_world_size():
    dataset = Made(lambda index: random.getrandbits(60))
    assert flat(on_ranks(3, dataset, 2, True, seed=1)) == flat(
        on_ranks(1, dataset, 5, True, seed=1)
    )


def test_a_users_samplers_are_dealt_to_the_ranks():
    sampler = data.SubsetRandomSampler(range(0, 40, 2))
    assert sorted(flat(on_ranks(3, range(40), 2, sampler=sampler))) == [*range(0, 40, 2)]
    batches = [[0, 1], [2], [3, 4, 5]]
    assert on_ranks(2, range(6), batch_sampler=batches) == [[[0, 1], [3, 4]], [[2], [5]]]
    assert on_ranks(2, range(4), None) == [[[0], [2]], [[1], [3]]]


class Shuffling(Stream):
    def __iter__(self):
        items = list(super().__iter__())
        return iter(random.sample(items, len(items)))


@pytest.mark.parametrize(("workers", "expected"), [(0, []), (2, range(100, 116))])
def test_an_iterable_is_dealt_to_the_ranks(daemon, workers, expected):
    ranks = on_ranks(2, Shuffling(), 3, num_workers=workers, socket=daemon.socket)
    assert sorted(flat(ranks)) == [*range(23), *expected]


def test_it_does_not_shard_by_itself_or_twice(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(list(ringfeed.DataLoader(range(8)))) == 8
    sampler = data.DistributedSampler(range(8), 2, 0)
    with pytest.raises(ringfeed.SpecError, match="twice"):
        ringfeed.DataLoader(range(8), sampler=sampler, rank=0, world_size=2)
    with pytest.raises(ringfeed.SpecError, match="together"):
        ringfeed.DataLoader(range(8), rank=0)
    with pytest.raises(ringfeed.SpecError, match=r"rank \(2\) must be less"):
        ringfeed.DataLoader(range(8), rank=2, world_size=2)
