"""Batches for a dataset that fills its rows itself, with `get_into(index, out)`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ringfeed._torch.collate import Memory, is_plain, view

_Rows = Iterator[Any]


class Form:
    """The nesting, dtypes and shapes that all samples have."""

    def __init__(self, sample: Any) -> None:
        self._make = _maker(sample)

    @staticmethod
    def of(sample: Any) -> Form | None:
        """None if the sample holds something other than arrays and numbers."""
        try:
            return Form(sample)
        except TypeError:
            return None

    def allocate(self, memory: Memory, count: int) -> tuple[Any, _Rows]:
        """A batch as torch would collate it, and each row of it, nested as a sample is."""
        return self._make(memory, count)


def _maker(sample: Any) -> Callable[[Memory, int], tuple[Any, _Rows]]:
    if is_plain(sample) or isinstance(sample, np.ndarray | np.number | np.bool_ | int | float):
        one = default_collate([sample])
        return _Leaf(one.dtype, one.shape[1:], isinstance(sample, torch.Tensor))
    kind: Any = type(sample)
    parts: Any
    nest: Callable[[Any], Any]
    nest_batch: Callable[[Any], Any]
    if kind is dict:
        keys, parts = list(sample), sample.values()
        nest = nest_batch = lambda values: dict(zip(keys, values, strict=True))
    elif isinstance(sample, tuple) and hasattr(sample, "_fields"):
        parts = sample
        nest = nest_batch = kind._make
    elif kind in (tuple, list):
        parts, nest, nest_batch = sample, kind, list
    else:
        raise TypeError(kind)
    makers = [_maker(part) for part in parts]
    if not makers:
        raise TypeError(kind)

    def make(memory: Memory, count: int) -> tuple[Any, _Rows]:
        batches, rows = zip(*(maker(memory, count) for maker in makers), strict=True)
        return nest_batch(batches), map(nest, zip(*rows, strict=True))

    return make


class _Leaf:
    def __init__(self, dtype: torch.dtype, shape: torch.Size, is_tensor: bool) -> None:
        self._dtype, self._shape, self._is_tensor = dtype, shape, is_tensor

    def __call__(self, memory: Memory, count: int) -> tuple[Any, _Rows]:
        data = memory.allocate(count * math.prod(self._shape) * self._dtype.itemsize)
        batch = view(data, self._dtype, (count, *self._shape))
        if self._is_tensor:
            return batch, iter(batch.unbind())
        # The ellipsis makes the row of a number an array too, which can be written to.
        array = batch.numpy()
        return batch, (array[row, ...] for row in range(count))
