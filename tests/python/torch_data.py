"""Datasets for the drop-in's tests, and a strict comparison of what loaders yield."""

import collections
import dataclasses
import random

import numpy as np
import torch
from torch.utils import data

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Made(data.Dataset):
    def __init__(self, make, count=23):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


class Stream(data.IterableDataset):
    """Each worker has a part of its own length."""

    def __init__(self, make=int, count=23):
        self.make, self.count = make, count

    def __iter__(self):
        info = data.get_worker_info()
        seat = info.id if info else 0
        return map(self.make, range(100 * seat, 100 * seat + self.count - 7 * seat))


class Shuffled(data.IterableDataset):
    """Each worker shuffles its part with a global generator, and draws from another all along."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        info = data.get_worker_info()
        order = [1000 * (info.id if info else 0) + at for at in range(self.count)]
        random.shuffle(order)
        return ((index, np.random.rand()) for index in order)


def block(index, *shape):
    return torch.arange(int(np.prod(shape))).reshape(shape) + 1000 * index


def draws(index):
    return index, random.random(), np.random.rand(), torch.rand(2)


def nested(index):
    return {
        "pair": Pair(block(index, 2, 3), [np.float32(index), (index, index / 2)]),
        "ordered": collections.OrderedDict(z=index % 2 == 0, a=np.full(3, index, np.uint16)),
        "user": collections.UserDict(text=f"sample {index} \N{SNOWMAN}", raw=bytes([index])),
        7: range(index, index + 2),
    }


def strided(index):
    array = block(index, 4, 6).numpy()
    last = block(index, 1, 3, 4, 5).float().to(memory_format=torch.channels_last)
    views = block(index, 4, 6).T, block(index, 8)[1::3], torch.tensor(index).expand(2, 2)
    return *views, last[0], array.T, array[::2, 1:4], np.asfortranarray(array)


def dtypes(index):
    kinds = torch.bfloat16, torch.float16, torch.bool, torch.int8, torch.complex64, torch.uint32
    floats = torch.full((3,), index / 4)
    arrays = [np.full(2, index, kind) for kind in ("u1", "f2", "c16", "?", "i4")]
    return [*(floats.to(kind) for kind in kinds), floats.to(torch.float8_e4m3fn), *arrays]


def empties(index):
    return (
        torch.empty(0),
        torch.empty(3, 0, dtype=torch.int16),
        np.empty((0, 2)),
        np.array(index),
        [],
    )


def assert_same(ours, theirs, path="batches"):
    assert type(ours) is type(theirs), path
    if isinstance(ours, torch.Tensor):
        assert ours.requires_grad == theirs.requires_grad, path
        assert (ours.dtype, ours.shape, ours.layout) == (
            theirs.dtype,
            theirs.shape,
            theirs.layout,
        ), path
        ours, theirs = (t.detach().to_dense().resolve_conj().contiguous() for t in (ours, theirs))
        assert ours.flatten().view(torch.uint8).equal(theirs.flatten().view(torch.uint8)), path
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=path)
        assert ours.flags.writeable >= theirs.flags.writeable, path
    elif isinstance(ours, collections.abc.Mapping):
        assert list(ours) == list(theirs), path
        for key in ours:
            assert_same(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs), path
        for at, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(one, other, f"{path}[{at}]")
    elif isinstance(ours, Box):
        assert_same(ours.content, theirs.content, f"{path}.content")
    else:
        assert ours == theirs, path


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
