"""Batches of JAX arrays."""

from __future__ import annotations

import logging
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ringfeed import _native
from ringfeed._batch import Batch
from ringfeed._framework import Arrays, Form, Moving

_log = logging.getLogger("ringfeed")

# This lets a jitted function take a batch. It arrives as a dict: were the count or the step part of
# the tree, each batch would compile the function anew.
jax.tree_util.register_pytree_node(
    Batch,
    lambda batch: ([batch[name] for name in sorted(batch)], tuple(sorted(batch))),
    lambda names, values: dict(zip(names, values, strict=True)),  # type: ignore[arg-type,return-value]
)

_rounded: set[str] = set()
"""The float64 fields that have had their warning."""


class _Capsule:
    """JAX takes no bare capsule."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


class JaxArrays(Arrays):
    def __init__(self, device: Any = None) -> None:
        self._device = device

    def adopt(self, name: str, array: Any) -> Any:
        device = self._device
        if not isinstance(array, np.ndarray):
            return jax.device_put(array, device) if isinstance(array, jax.Array) else array
        array = _narrow(name, array)
        # A view is committed to the CPU, and would take the computation off JAX's accelerator.
        if (jax.default_backend() if device is None else device.platform) == "cpu":
            capsule = _native.to_dlpack(array, array.dtype.name)
            if capsule is not None:
                return jax.dlpack.from_dlpack(_Capsule(capsule), device=device)
        # JAX keeps the array, and so its lease, until the copy has ended.
        return jax.device_put(array, device)

    def move(
        self, fields: dict[str, Any], device: Any, non_blocking: bool
    ) -> tuple[dict[str, Any], Arrays]:
        there = JaxArrays(_parse_device(device))
        return {name: there.adopt(name, value) for name, value in fields.items()}, there

    def __reduce__(self) -> tuple[Any, ...]:
        # A device cannot be pickled, and JAX's own arrays leave theirs behind too.
        return JaxArrays, ()


def _narrow(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """`array` in 32 bits if JAX is set to have no more, where JAX itself would wrap silently."""
    if array.dtype.itemsize < 8:
        return array
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
    if dtype == array.dtype:
        return array
    advice = 'call jax.config.update("jax_enable_x64", True) to keep 64 bits'
    if dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        for value in int(array.min()), int(array.max()):
            if not limits.min <= value <= limits.max:
                raise _native.SampleError(
                    f'"{name}" holds {value}, which JAX\'s {dtype} cannot; {advice}'
                )
    elif dtype.kind not in "iu" and name not in _rounded:
        _rounded.add(name)
        _log.warning('JAX rounds "%s" from %s to %s; %s', name, array.dtype, dtype, advice)
    return array.astype(dtype)


def _parse_device(device: Any) -> Any:
    if device is None or isinstance(device, jax.Device):
        return device
    why = 'give a jax.Device, or a name such as "cpu" or "cuda:1"'
    if isinstance(device, str):
        platform, _, index = device.partition(":")
        if platform and (index or "0").isdecimal():
            try:
                return jax.local_devices(backend=platform)[int(index or 0)]
            except (RuntimeError, IndexError):
                why = f"it has {jax.local_devices()}"
    raise _native.SpecError(f"JAX has no device {device!r}; {why}")


def form(device: Any) -> Form:
    return Moving(_parse_device(device), JaxArrays())
