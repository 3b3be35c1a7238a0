"""Reads the CPU time and the memory of this process and of everything that it started."""

import ctypes
import os
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

_libc = ctypes.CDLL(None)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def descendants() -> list[int]:
    return [child.pid for child in psutil.Process().children(recursive=True)]


def family() -> list[int]:
    return [os.getpid(), *descendants()]


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time of all threads. The CPU clocks are exact, unlike /proc's ticks."""
    return sum(time.clock_gettime(_cpu_clock(pid)) for pid in pids)


def memory_bytes(pids: Iterable[int]) -> int:
    """`Pss_Anon` + `Pss_Shmem`: shared pages count once in all, and the page cache does not.

    The kernel walks the page tables to answer, so never call this inside a timed window.
    """
    return sum(
        int(line.split()[1]) * 1024
        for pid in pids
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        if line.startswith(("Pss_Anon:", "Pss_Shmem:"))
    )


def mapped_bytes(pids: Iterable[int], name: str) -> int:
    """The size of the mapped files of this name. One that several processes map counts once."""
    sizes = {}
    for pid in pids:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            addresses, _, _, _, inode, *path = line.split()
            if name in path:
                start, end = (int(address, 16) for address in addresses.split("-"))
                sizes[inode] = end - start
    return sum(sizes.values())


def _cpu_clock(pid: int) -> int:
    clock = ctypes.c_int()
    if error := _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, f"cannot read the CPU clock of process {pid}")
    return clock.value
