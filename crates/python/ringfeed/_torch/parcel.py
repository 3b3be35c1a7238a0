"""A batch as a pickle that leaves out its arrays and tensors, which lie beside it in the slot."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringfeed._torch.collate import is_plain


def pack(batch: Any) -> tuple[bytes, list[NDArray[Any]]]:
    out = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(out, 5, buffer_callback=buffers.append).dump(batch)
    return out.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def dumps(value: Any) -> bytes:
    """A pickle by itself, with no more of a tensor's storage than the tensor views."""
    out = io.BytesIO()
    _Pickler(out, 5).dump(value)
    return out.getvalue()


def unpack(pickled: bytes, buffers: list[NDArray[np.uint8]]) -> Any:
    return pickle.loads(pickled, buffers=buffers)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            order: Any = "F" if value.flags.f_contiguous else "C"
            data: Any = np.require(value, requirements=[order, "W"]).reshape(-1, order=order)
            if value.nbytes > 0:
                buffer = pickle.PickleBuffer(data.view(np.uint8))
                return _array, (buffer, value.dtype, value.shape, order)
        elif is_plain(value):
            return _reduce_tensor(value)
        elif isinstance(value, torch.Tensor) and type(value) is not torch.Tensor:
            # Subclasses such as torchvision's add only attributes.
            state = vars(value)
            if _adds_only_attributes(type(value)) and is_plain(
                plain := value.as_subclass(torch.Tensor)
            ):
                return _subclass, (plain, type(value), state)
        return NotImplemented


def _adds_only_attributes(kind: type[Any]) -> bool:
    own = ("__reduce_ex__", "__torch_dispatch__", "__getstate__", "__setstate__", "__slots__")
    added = kind.__mro__[: kind.__mro__.index(torch.Tensor)]
    return not any(name in vars(base) for base in added for name in own)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.numel() == 0:
        return _empty, (tuple(tensor.shape), tensor.dtype, tensor.requires_grad)
    dense = tensor
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        dense = tensor.detach().resolve_conj().resolve_neg()
    if not dense.is_contiguous():
        # A clone has no gaps, and keeps the order of the axes, such as channels-last.
        dense = dense.clone()
    data: Any = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    form = dense.dtype, tuple(dense.shape), dense.stride(), tensor.requires_grad
    return _tensor, (pickle.PickleBuffer(data), *form)


def _tensor(
    data: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], grad: bool
) -> torch.Tensor:
    # Unlike a view, this has no base of another dtype, which `torch.save` would refuse.
    tensor = torch.frombuffer(data, dtype=dtype).as_strided_(shape, strides)
    return tensor.requires_grad_() if grad else tensor


def _empty(shape: tuple[int, ...], dtype: torch.dtype, grad: bool) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def _array(data: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, data, order=order)


def _subclass(tensor: torch.Tensor, kind: type[torch.Tensor], state: dict[str, Any]) -> Any:
    made = tensor.as_subclass(kind)
    vars(made).update(state)
    return made
