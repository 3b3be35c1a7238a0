"""Iterators that deliver torch batches on a device, or in pinned memory, one batch ahead."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from ringfeed import _device_cuda, _native
from ringfeed._batch import Batch
from ringfeed._device_copy import Copier, Transfer, move
from ringfeed._framework import Arrays, Epoch

T = TypeVar("T")

_PATIENCE = 1.0
"""Seconds that dropping an iterator waits for its thread, which may be stuck in a slow item."""


def parse_device(device: Any) -> torch.device:
    """A device that this process has. This does not start CUDA."""
    try:
        # A bare number is a GPU's.
        parsed = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise _native.SpecError(
            f'torch has no device {device!r}; give a torch.device, or a name such as "cuda:1"'
        ) from error
    if parsed.type == "cuda" and (parsed.index or 0) >= (count := _device_cuda.Cuda.count()):
        raise _native.SpecError(
            f'there is no device "{parsed}": torch sees {count} GPUs; check CUDA_VISIBLE_DEVICES'
        )
    return parsed


def deliver(
    items: Iterator[T], device: torch.device | str | None, pin: bool, *, ahead: bool = True
) -> Iterator[T]:
    """`items` on `device`; or, with `pin` and no device but the CPU, in torch's pinned memory.

    For a GPU and for pinning, a thread takes each item while the caller works on the one before.
    With `ahead=False` the calling thread does it all, for items that run the user's code. Either
    way an error arrives in its item's place, and the iterator goes on after it.
    """
    device = torch.device("cpu") if device is None else parse_device(device)
    stage: _Stage
    if device.type == "cuda":
        stage = _Copying(Copier(_device_cuda.Cuda(device)))
    elif device.type != "cpu":
        return map(partial(move, device=device), items)
    elif not pin:
        return items
    elif _device_cuda.Cuda.count():
        stage = _Pinning(_device_cuda.Cuda(torch.device("cuda")))
    else:
        warnings.warn("pin_memory is set, but there is no GPU, so nothing is pinned", stacklevel=3)
        return items
    return _Threaded(items, stage) if ahead else _Inline(items, stage)


class _Stage:
    """What is done to each item. Only `hand_over` must run on the caller's thread."""

    def enter_thread(self) -> None:
        raise NotImplementedError

    def start(self, item: Any) -> Any:
        raise NotImplementedError

    def hand_over(self, started: Any) -> Any:
        return started

    def settle(self) -> None:
        """Lets go of the latest item's sources."""

    def close(self) -> None:
        """Lets go of everything."""


class _Pinning(_Stage):
    def __init__(self, cuda: _device_cuda.Cuda) -> None:
        self._cuda = cuda

    def enter_thread(self) -> None:
        self._cuda.enter_thread()
        # The setting is the thread's own. Without it, each copy would take every core.
        torch.set_num_threads(1)

    def start(self, item: Any) -> Any:
        return pin_memory(item)  # type: ignore[no-untyped-call]


class _Copying(_Stage):
    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._latest: Transfer | None = None

    def enter_thread(self) -> None:
        self._copier.cuda.enter_thread()

    def start(self, item: Any) -> Transfer:
        self._latest = self._copier.start(item)
        return self._latest

    def hand_over(self, started: Transfer) -> Any:
        return started.hand_over()

    def settle(self) -> None:
        latest, self._latest = self._latest, None
        if latest:
            latest.finish()
        self._copier.sweep()

    def close(self) -> None:
        self._copier.unpin()
        self.settle()


class _Inline(Iterator[T]):
    def __init__(self, items: Iterator[T], stage: _Stage) -> None:
        self._items, self._stage = items, stage

    def __next__(self) -> T:
        self._stage.settle()
        try:
            item = next(self._items)
        except StopIteration:
            self._stage.close()
            raise
        delivered: T = self._stage.hand_over(self._stage.start(item))
        return delivered


_Outcome = tuple[Any, BaseException | None]


class _Threaded(Iterator[T]):
    """Has a thread take one item more than the caller has asked for.

    The thread never sees this object, so dropping it ends the thread.
    """

    def __init__(self, items: Iterator[T], stage: _Stage) -> None:
        self._stage, self._pid = stage, os.getpid()
        self._wanted: SimpleQueue[bool] = SimpleQueue()
        self._outcomes: SimpleQueue[_Outcome] = SimpleQueue()
        self._thread = threading.Thread(
            target=_work,
            args=(items, stage, self._wanted, self._outcomes),
            name="ringfeed-deliver",
            daemon=True,
        )
        self._stop = weakref.finalize(self, _stop, self._thread, self._wanted, self._pid)

    def __next__(self) -> T:
        if self._pid != os.getpid():
            raise _native.DaemonError("a loader cannot be used in a forked child")
        if not self._stop.alive:
            raise StopIteration
        if self._thread.ident is None:
            self._wanted.put(True)
            self._thread.start()
        started, error = self._outcomes.get()
        if error is None:
            self._wanted.put(True)
            delivered: T = self._stage.hand_over(started)
            return delivered
        if isinstance(error, StopIteration):
            self._stop()
        else:
            self._wanted.put(True)
        try:
            raise error
        finally:
            # Its traceback holds this frame.
            del error


def _work(
    items: Iterator[Any], stage: _Stage, wanted: SimpleQueue[bool], outcomes: SimpleQueue[_Outcome]
) -> None:
    has_entered = False

    def step() -> Any:
        nonlocal has_entered
        if not has_entered:
            stage.enter_thread()
            has_entered = True
        return stage.start(next(items))

    while wanted.get():
        outcomes.put(_attempt(step))
        # If the GPU has failed, the caller's own stream says so.
        _attempt(stage.settle)
    # An error that nobody took would hold its own queue through its traceback.
    with contextlib.suppress(Empty):
        outcomes.get_nowait()
    _attempt(stage.close)


def _attempt(act: Callable[[], Any]) -> _Outcome:
    try:
        return act(), None
    except StopIteration:
        return None, StopIteration()
    except BaseException as error:
        return None, error


def _stop(thread: threading.Thread, wanted: SimpleQueue[bool], pid: int) -> None:
    if pid != os.getpid() or not thread.is_alive():
        return
    with contextlib.suppress(Empty):
        wanted.get_nowait()
    wanted.put(False)
    if thread is not threading.current_thread():
        thread.join(_PATIENCE)


class Peeking(Iterator[Batch]):
    """A loader's batches on a GPU. It needs no thread, as a loader can show its next batch.

    Peeking neither waits nor moves the loop, so errors, counts and the epoch are those of a loop
    with no device.
    """

    def __init__(self, epoch: Epoch, copier: Copier, arrays: Arrays) -> None:
        self._epoch, self._copier, self._arrays = epoch, copier, arrays
        self._latest: Transfer | None = None
        self._ahead: Transfer | None = None
        self._lock = threading.RLock()

    def __next__(self) -> Batch:
        with self._lock:
            # The latest batch's copy has had a whole step, and the ring may need its slot.
            if self._latest:
                self._latest.finish()
            transfer, self._latest, self._ahead = self._ahead, None, None
            try:
                batch = next(self._epoch)
            finally:
                self._copier.sweep()
            self._latest = transfer or self._copier.start(batch._movable())
            batch = batch._with(batch._fields | self._latest.hand_over(), self._arrays)
            # A copy that fails now is tried again, and raises, at its own batch.
            with contextlib.suppress(Exception):
                if (ahead := self._epoch.peek()) is not None:
                    self._ahead = self._copier.start(ahead._fields)
            return batch
