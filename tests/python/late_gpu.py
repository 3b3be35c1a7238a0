"""A stand-in for `ringfeed._device_cuda.Cuda`, whose copies run only when they are waited for.

Like a real copy engine, it reads a bare address and keeps no reference to the source. Its
"device" is the CPU, and a tensor that has not been copied yet holds -1.
"""

import contextlib
import ctypes
import threading

import torch

from harness import rings


class LateGpu:
    """The state that all of a test's `Cuda` objects share. Calling it makes one."""

    def __init__(self):
        self.device = torch.device("cpu")
        self.refusal = None
        self.pinned = {}
        self.registered = []
        self.faults = []
        self.started = 0
        self.from_pinned = 0
        self.failing = set()
        """The numbers of the copies that run out of memory."""
        self.handed_over = []
        self.may_run = threading.Event()
        self.may_run.set()
        self._queued = {}
        self._lock = threading.Lock()

    def __call__(self, device):
        return self

    def count(self):
        return 2

    def enter_thread(self):
        pass

    def register(self, start, size):
        if start in self.pinned or not any(start in ring for ring in rings()):
            self.faults.append("pinned twice, or no ring")
        self.registered.append(start)
        if not self.refusal:
            self.pinned[start] = range(start, start + size)
        return self.refusal

    def unregister(self, start):
        pinned = self.pinned.pop(start)
        if not any(start in ring for ring in rings()):
            self.faults.append("unmapped while pinned")
        if any(source in pinned for source, _ in list(self._queued.values())):
            self.faults.append("unpinned during a copy")

    def aside(self):
        return contextlib.nullcontext()

    def copy(self, tensor):
        assert tensor.is_contiguous()
        self.started += 1
        if self.started in self.failing:
            raise torch.OutOfMemoryError("the GPU is full")
        self.from_pinned += any(tensor.data_ptr() in ring for ring in self.pinned.values())
        target = torch.full_like(tensor, -1)
        self._queued[self.started] = tensor.data_ptr(), target
        return target

    def mark(self):
        return _Event(self, self.started)

    def hand_over(self, event, tensors):
        self.handed_over.append((event.number, len(tensors)))

    def pending(self):
        return len(self._queued)

    def run(self, last=float("inf")):
        """Ends the copies up to number `last`."""
        self.may_run.wait()
        with self._lock:
            for number in [number for number in list(self._queued) if number <= last]:
                source, target = self._queued.pop(number)
                ctypes.memmove(target.data_ptr(), source, target.nbytes)


class _Event:
    def __init__(self, gpu, number):
        self._gpu, self.number = gpu, number

    def synchronize(self):
        self._gpu.run(self.number)
