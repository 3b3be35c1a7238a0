"""Batches of torch tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ringfeed import _device_cuda
from ringfeed._batch import Batch
from ringfeed._device import Peeking, parse_device
from ringfeed._device_copy import Copier, move, move_soon
from ringfeed._framework import Arrays, Epoch, Form, Moving

# Given a capsule, the public function only calls the private one.
_from_dlpack = getattr(torch._C, "_from_dlpack", torch.from_dlpack)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Tensors(Arrays):
    device: torch.device | None = None

    def adopt(self, name: str, array: NDArray[Any]) -> Any:
        tensor = torch.as_tensor(array, device="cpu")
        if self.device is None:
            return tensor
        # CUDA has staged an array that is not pinned by the time that the call returns.
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def move(
        self, fields: dict[str, Any], device: Any, non_blocking: bool
    ) -> tuple[dict[str, Any], Arrays]:
        device = parse_device(device)
        fields = {name: _from_numpy(value) for name, value in fields.items()}
        if device.type != "cuda":
            return move(fields, device), Tensors(device)
        cuda = _device_cuda.Cuda(device)
        fields = move_soon(fields, cuda) if non_blocking else move(fields, cuda.device)
        return fields, Tensors(cuda.device)


def _from_numpy(value: Any) -> Any:
    """A view of an array of numbers. Any other value stays as it is."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "biufc":
        return torch.from_numpy(np.asarray(value, order="C"))
    if value.dtype.name == "bfloat16":
        return _from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return value


class _OnCuda(Form):
    def __init__(self, device: torch.device) -> None:
        super().__init__(Tensors(), _from_dlpack, copies_small_fields=False)
        self._device = device
        self._copier: Copier | None = None
        self.gpu = device.index

    def deliver(self, epoch: Epoch) -> Iterator[Batch]:
        # A plain "cuda" is settled here, as frameworks choose their GPU after loaders are made.
        cuda = _device_cuda.Cuda(self._device)
        if self._copier is None or self._copier.cuda.device != cuda.device:
            self._copier = Copier(cuda)
        return Peeking(epoch, self._copier, Tensors(cuda.device))

    def close(self) -> None:
        if self._copier:
            self._copier.unpin()


def form(device: Any) -> Form:
    device = torch.device("cpu") if device is None else parse_device(device)
    if device.type == "cpu":
        return Form(Tensors(), _from_dlpack)
    return _OnCuda(device) if device.type == "cuda" else Moving(device, Tensors(), _from_dlpack)
