"""The processes that descend from this one: forking, finding, killing and reaping them."""

import contextlib
import ctypes
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from benches import usage

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def fenced() -> Iterator[None]:
    """Within the block no orphan leaves the family, and after it none of the family is left."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        while pids := usage.descendants():
            for pid in pids:
                kill(pid)
            time.sleep(0.01)
            reap()


def fork(main: Callable[[], int], log: Path) -> int:
    """Runs `main` in a child that appends its output to `log`, and that dies with this process."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    code = 1
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        code = main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def reap() -> dict[int, int]:
    """The exit code of each child that has ended, adopted ones too."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    return ended


def kill(pid: int) -> bool:
    """Sends SIGKILL if the process lives and descends from this one, and returns whether it did."""
    try:
        handle = os.pidfd_open(pid)
    except ProcessLookupError:
        return False
    try:
        # Should the id pass to a stranger from here on, the handle still means the one that ended.
        ancestor = _parent(pid)
        while ancestor and ancestor != os.getpid():
            ancestor = _parent(ancestor)
        if ancestor:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        return bool(ancestor)
    except ProcessLookupError:
        return False
    finally:
        os.close(handle)


def is_alive(pid: int) -> bool:
    return _parent(pid) is not None


def children(pid: int) -> list[int]:
    """The living children of a process's main thread."""
    return [*filter(is_alive, map(int, _read(pid, f"task/{pid}/children").split()))]


def shared_memory(pid: int) -> list[tuple[int, str]]:
    """The inode and the name of each mapping of ringfeed's memfds and pages."""
    lines = (line.split() for line in _read(pid, "maps").splitlines() if "ringfeed-" in line)
    kinds = ("/memfd:", "/dev/shm/ringfeed-")
    return [(int(words[4]), words[5]) for words in lines if words[5].startswith(kinds)]


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def _parent(pid: int) -> int | None:
    """None if the process has ended."""
    fields = _read(pid, "stat").rpartition(")")[2].split()
    return int(fields[1]) if fields and fields[0] not in "ZX" else None


def _read(pid: int, name: str) -> str:
    """Nothing if the process has ended. The kernel may deny a dying one's files."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl {option} failed")
