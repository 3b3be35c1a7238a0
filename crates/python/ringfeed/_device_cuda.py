"""Every call to CUDA. Tests with no GPU put another class in `Cuda`'s place."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

_PORTABLE = 1
"""`cudaHostRegisterPortable`: the memory counts as pinned for every GPU."""


class Cuda:
    """One GPU, and a side stream on it."""

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", index)
        self._side: Any = None
        self._followed: Any = None

    @staticmethod
    def count() -> int:
        # Unlike `is_available`, this leaves CUDA usable in a child that is forked later.
        return torch.cuda.device_count()

    def enter_thread(self) -> None:
        """A new thread starts on GPU 0, and would make a context there."""
        torch.cuda.set_device(self.device)

    def register(self, start: int, size: int) -> str | None:
        """Pins a range of memory, or says why it cannot."""

        def attempt() -> str | None:
            self.enter_thread()
            runtime = _runtime()
            code = runtime.cudaHostRegister(start, size, _PORTABLE)
            return str(runtime.cudaGetErrorString(code)) if int(code) else None

        # A failure stays behind as its thread's last error, which torch would blame on the next
        # kernel and has no call to clear.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(attempt).result()

    def unregister(self, start: int) -> None:
        with torch.cuda.device(self.device):
            _runtime().cudaHostUnregister(start)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Makes the side stream the current one."""
        if self._side is None:
            self._side = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        if self._followed is not None:
            self._side.wait_stream(self._followed)
        with torch.cuda.stream(self._side):
            yield

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Starts to copy a tensor on the current stream."""
        return tensor.to(self.device, non_blocking=True)

    def mark(self) -> Any:
        """An event that fires when all that is now on the current stream has ended."""
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.device))
        return event

    def hand_over(self, event: Any, tensors: list[torch.Tensor]) -> None:
        """Lets the current stream use tensors that the side stream is filling until `event`."""
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(event)
        # Once such a tensor is freed, torch would give its memory to the side stream's next copy,
        # though kernels that read it may still be queued.
        for tensor in tensors:
            if tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested:
                tensor.record_stream(consumer)
            else:
                # These cannot be recorded, so from now on copies wait for the consumer instead.
                self._followed = consumer


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]
