"""Copies to a device, and what must stay alive and pinned while they run.

torch tracks an asynchronous copy only from memory that it pinned itself. A slot whose last view
died during a copy would be filled again under it, so a `Transfer` keeps the views.
"""

from __future__ import annotations

import copy
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping, MutableMapping
from numbers import Number
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.overrides import TorchFunctionMode

from ringfeed import _native
from ringfeed._device_cuda import Cuda

_log = logging.getLogger("ringfeed")


_PLAIN = (str, bytes, Number, type(None), range, os.PathLike)
"""Values that cannot hold a view of a ring."""


def _can_call_cuda(pid: int) -> bool:
    """A forked child has no context, and at exit torch is half gone and nothing needs undoing."""
    return pid == os.getpid() and not sys.is_finalizing()


def _map(item: Any, act: Callable[[Any], Any], left: set[type]) -> Any:
    """`item` with `act` applied to everything in it that has a method `to`.

    `left` gains the types of the values that stay as they are.
    """
    if callable(getattr(type(item), "to", None)):
        moved = act(item)
        return item if moved is None else moved
    if isinstance(item, Mapping):
        values = {key: _map(value, act, left) for key, value in item.items()}
        if type(item) is dict:
            return values
        if isinstance(item, MutableMapping):
            item = copy.copy(item)
            for key, value in values.items():
                item[key] = value
            return item
        try:
            return type(item)(values)  # type: ignore[call-arg]
        except TypeError:
            return values
    if isinstance(item, list | tuple):
        parts = [_map(part, act, left) for part in item]
        if isinstance(item, list):
            item = copy.copy(item)
            item[:] = parts
            return item
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    left.add(type(item))
    return item


def move(item: Any, device: torch.device) -> Any:
    """`item` on `device`. Its copies have ended when this returns."""
    return _map(item, lambda value: value.to(device), set())


class _Pin:
    """Keeps a ring registered with CUDA, and mapped until it no longer is."""

    def __init__(self, ring: _native.Ring, cuda: Cuda) -> None:
        self.ring, self._cuda, self._pid = ring, cuda, 0
        self.refusal = cuda.register(ring.start, ring.size)
        self._pid = 0 if self.refusal else os.getpid()

    def __del__(self) -> None:
        if _can_call_cuda(self._pid):
            self._cuda.unregister(self.ring.start)


_pins: WeakValueDictionary[int, _Pin] = WeakValueDictionary()
"""By address. CUDA refuses to register a range twice, so copiers share them."""


class _Watch(TorchFunctionMode):
    """Shows the tensors that an object's own `to` reads and makes, wherever it keeps them."""

    def __init__(self, read: Callable[[Any], None], made: Callable[[Any], None]) -> None:
        super().__init__()
        self._read, self._made = read, made

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in args:
            if isinstance(value, torch.Tensor):
                self._read(value)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._made(result)
        return result


class Transfer:
    """One item's copies, started on the current stream. Dropping it waits for them."""

    def __init__(self, item: Any, cuda: Cuda, pin: Callable[[int], object] | None = None) -> None:
        self._cuda, self._pin, self._pid = cuda, pin, os.getpid()
        self._held: list[object] = []
        self._made: list[torch.Tensor] = []
        self._event: Any = None
        left: set[type] = set()
        try:
            self._item = _map(item, self._copy, left)
        finally:
            # If one copy fails, those before it are still running.
            self._event = cuda.mark()
        self.leaves_views = not all(issubclass(kind, _PLAIN) for kind in left)
        """Whether something that stays on the CPU may hold a view of a ring."""

    def _copy(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._hold(value)
            moved = self._cuda.copy(value)
            self._note(moved)
            return moved
        with _Watch(self._hold, self._note):
            try:
                return value.to(self._cuda.device, non_blocking=True)
            except TypeError:
                return value.to(self._cuda.device)

    def _hold(self, tensor: torch.Tensor) -> None:
        if not tensor.is_cpu:
            return
        # An alias, since `to` may point the tensor itself at the copy.
        self._held.append(tensor.detach())
        if self._pin and tensor.layout == torch.strided:
            self._held.append(self._pin(tensor.data_ptr()))

    def _note(self, tensor: torch.Tensor) -> None:
        if tensor.device == self._cuda.device:
            self._made.append(tensor)

    def take(self) -> Any:
        """The item on the device, for use on the stream that copies it."""
        item, self._item, self._made = self._item, None, []
        return item

    def hand_over(self) -> Any:
        """The item on the device, for use on the current stream."""
        self._cuda.hand_over(self._event, self._made)
        return self.take()

    def holds_sources(self) -> bool:
        return bool(self._held)

    def finish(self) -> None:
        """Waits for the copies, and lets go of their sources."""
        if self._held and self._event is not None:
            self._event.synchronize()
        self._held.clear()

    def __del__(self) -> None:
        if _can_call_cuda(self._pid):
            self.finish()


def move_soon(item: Any, cuda: Cuda) -> Any:
    """`item` on the GPU, copied on the current stream while the caller goes on.

    It pins no ring: the caller has other views of it, whose copies nothing would track.
    """
    transfer = Transfer(item, cuda)

    def finish() -> None:
        cuda.enter_thread()
        transfer.finish()

    item = transfer.take()
    if transfer.holds_sources():
        threading.Thread(target=finish, name="ringfeed-copy").start()
    return item


class Copier:
    """Starts transfers on the side stream, and keeps the rings that they read pinned."""

    def __init__(self, cuda: Cuda) -> None:
        self.cuda = cuda
        self._pins: dict[int, _Pin] = {}
        self._may_pin = True
        self._has_warned = False

    def start(self, item: Any) -> Transfer:
        with self.cuda.aside():
            transfer = Transfer(item, self.cuda, self._pin if self._may_pin else None)
        if transfer.leaves_views and self._may_pin:
            # The user may copy such a view, and from a pinned ring nothing would track that.
            _log.info("batches hold objects that stay on the CPU, so their ring is not pinned")
            self._may_pin = False
            self.unpin()
            transfer.finish()
        return transfer

    def _pin(self, address: int) -> _Pin | None:
        ring = _native.ring_at(address)
        if ring is None:
            return None
        pin = _pins.get(ring.start) or _Pin(ring, self.cuda)
        self._pins[ring.start] = _pins[ring.start] = pin
        if pin.refusal and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "cannot pin a ring of %d bytes (%s), so copies to %s are slower and block the loop",
                ring.size,
                pin.refusal,
                self.cuda.device,
            )
        return pin

    def sweep(self) -> None:
        """Unpins the rings that their stream has given up, which unmaps them.

        A stream does that only while it is asked for a batch, so call this after each.
        """
        for start, pin in list(self._pins.items()):
            if pin.ring.is_abandoned():
                self._pins.pop(start, None)

    def unpin(self) -> None:
        """Unpins every ring, as soon as no transfer reads it."""
        self._pins.clear()
