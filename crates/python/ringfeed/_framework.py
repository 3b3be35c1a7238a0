"""The choice of a framework and a device, and NumPy's part in it.

torch and JAX each have a module of their own, which is imported only when it is chosen.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from ringfeed import _native
from ringfeed._batch import Batch

if TYPE_CHECKING:
    import jax
    import torch
    from numpy.typing import NDArray

    Device: TypeAlias = str | int | torch.device | jax.Device


class Arrays:
    """A framework's arrays on one device. These are NumPy's, which every batch starts from."""

    def adopt(self, name: str, array: NDArray[Any]) -> Any:
        """`array` in this framework and on this device."""
        return array

    def move(
        self, fields: dict[str, Any], device: Any, non_blocking: bool
    ) -> tuple[dict[str, Any], Arrays]:
        """The fields on `device`, and what kind of arrays they are there."""
        # NumPy has no devices, so the device says which framework is meant.
        imported = sys.modules.get("jax")
        framework = "jax" if imported and isinstance(device, imported.Device) else "torch"
        return choose(framework, None).arrays.move(fields, device, non_blocking)


class Epoch(Protocol):
    """One loop over a stream."""

    def __iter__(self) -> Iterator[Batch]: ...
    def __next__(self) -> Batch: ...
    def peek(self) -> Batch | None: ...


class Form:
    """How one loader hands out its batches. The extension module reads the attributes."""

    def __init__(
        self, arrays: Arrays, from_dlpack: Any = None, copies_small_fields: bool = True
    ) -> None:
        self.arrays = arrays
        self.from_dlpack = from_dlpack
        self.copies_small_fields = copies_small_fields
        self.gpu: int | None = None
        """The number of the GPU that they are for, if it is known."""

    def deliver(self, epoch: Epoch) -> Iterator[Batch]:
        return epoch

    def close(self) -> None:
        """Lets go of the loader's rings."""


class Moving(Form):
    """Moves each batch to `device` when it is taken, with no look ahead."""

    def __init__(self, device: Any, arrays: Arrays, from_dlpack: Any = None) -> None:
        super().__init__(arrays, from_dlpack)
        self._device = device

    def deliver(self, epoch: Epoch) -> Iterator[Batch]:
        # Unlike a generator, a map goes on after an error.
        return map(partial(Batch.to, device=self._device), epoch)


def choose(framework: str, device: Any) -> Form:
    if framework == "numpy":
        if device is not None and str(device) != "cpu":
            raise _native.SpecError(
                f'NumPy has no device {device!r}; set framework to "torch" or "jax" as well'
            )
        return Form(Arrays())
    try:
        if framework == "torch":
            from ringfeed import _framework_torch

            return _framework_torch.form(device)
        if framework == "jax":
            from ringfeed import _framework_jax

            return _framework_jax.form(device)
    except ModuleNotFoundError as error:
        if error.name != framework:
            raise
        raise _native.SpecError(
            f'framework "{framework}" is not installed; run: pip install {framework}'
        ) from error
    raise _native.SpecError(f'framework must be "numpy", "torch" or "jax", not {framework!r}')
