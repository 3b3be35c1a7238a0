"""torch's default collation, with arrays and tensors stacked straight into a slot."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from ringfeed._raised import explain

# As torch has them, before a user or a worker replaces any.
_TORCHS = dict(default_collate_fn_map)


class Memory(Protocol):
    def allocate(self, len: int) -> NDArray[np.uint8]: ...
    def stack(self, arrays: Sequence[Any]) -> NDArray[np.uint8] | None: ...


class OwnMemory:
    """For loading in the trainer."""

    def allocate(self, len: int) -> NDArray[np.uint8]:
        return torch.empty(len, dtype=torch.uint8).numpy()

    def stack(self, arrays: Sequence[Any]) -> None:
        return None


def is_plain(tensor: Any) -> bool:
    """Whether its dtype, its shape and the bytes in this process's memory say all about it."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def view(data: NDArray[np.uint8], dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    if data.size == 0:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(data).view(dtype).view(shape)


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype | None:
    try:
        return torch.from_numpy(np.empty(0, dtype)).dtype
    except (TypeError, ValueError):
        return None


def keep_out_of_dev_shm() -> None:
    """In a worker, torch's collation makes a new file in /dev/shm for every tensor."""
    if default_collate_fn_map[torch.Tensor] is _TORCHS[torch.Tensor]:
        default_collate_fn_map[torch.Tensor] = _stack_apart


def _stack_apart(column: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return _stack_tensors(OwnMemory(), column, collate_fn_map=collate_fn_map)


def _stack_tensors(memory: Memory, column: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = column[0]
    if first.is_nested or first.layout is not torch.strided:
        return _TORCHS[torch.Tensor](column, collate_fn_map=collate_fn_map)
    if isinstance(memory, OwnMemory) or not is_plain(first) or first.requires_grad:
        return torch.stack(list(column))
    data = memory.allocate(len(column) * first.nbytes)
    return torch.stack(list(column), out=view(data, first.dtype, (len(column), *first.shape)))


def _stack_arrays(memory: Memory, column: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = column[0]
    dtype = torch_dtype(first.dtype)
    if dtype is not None and (data := memory.stack(column)) is not None:
        return view(data, dtype, (len(column), *first.shape))
    return _TORCHS[np.ndarray](column, collate_fn_map=collate_fn_map)


def into(memory: Memory, samples: Any, indices: Sequence[Any]) -> Any:
    """What `default_collate` gives. `indices` name the samples in errors, if there are any."""
    rules = dict(default_collate_fn_map)
    if rules.get(torch.Tensor) in (_TORCHS[torch.Tensor], _stack_apart):
        rules[torch.Tensor] = functools.partial(_stack_tensors, memory)
        if rules.get(np.ndarray) is _TORCHS[np.ndarray]:
            rules[np.ndarray] = functools.partial(_stack_arrays, memory)
    try:
        return collate(samples, collate_fn_map=rules)
    except Exception as error:
        if isinstance(samples, list | tuple):
            names = [f"the sample at index {index!r}" for index in [*indices][: len(samples)]]
            names += [f"row {row}" for row in range(len(names), len(samples))]
            if why := _fault(samples, names, "sample"):
                explain(error, f"The batch cannot be collated: {why}.")
        raise


def _form(value: Any) -> str:
    """What must be the same in every sample."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"has shape {list(value.shape)}"
    if isinstance(value, str | bytes):
        return "is text"
    if isinstance(value, int | float | np.number | np.bool_):
        return "is a number"
    if isinstance(value, Mapping):
        return "is a mapping"
    if isinstance(value, Sequence):
        return f"has length {len(value)}"
    return f"is of type {type(value).__name__}"


def _fault(column: Sequence[Any], names: list[str], path: str) -> str | None:
    """Why the values at `path` in each sample do not go together."""
    if not column:
        return None
    first, form = column[0], _form(column[0])
    for value, name in zip(column, names, strict=True):
        if _form(value) != form:
            return f"{path} {form} in {names[0]}, but {_form(value)} in {name}"
        for key in first if isinstance(first, Mapping) else ():
            if key not in value:
                return f"{path}[{key!r}] is in {names[0]}, but not in {name}"
    if isinstance(first, Mapping):
        parts = [(f"[{key!r}]", [value[key] for value in column]) for key in first]
    elif form.startswith("has length"):
        fields = [f".{field}" for field in getattr(first, "_fields", ())]
        keys = fields or [f"[{at}]" for at in range(len(first))]
        parts = list(zip(keys, map(list, zip(*column, strict=True)), strict=True))
    else:
        try:
            collate(column, collate_fn_map=default_collate_fn_map)
        except Exception:
            kinds = {str(getattr(value, "dtype", type(value).__name__)) for value in column}
            return f"{path} holds {' and '.join(sorted(kinds))}"
        return None
    return next(filter(None, (_fault(part, names, path + key) for key, part in parts)), None)
