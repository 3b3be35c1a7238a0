"""The `ringfeed` command, as the wheel installs it and as loaders start it."""

import importlib
import os
import signal
import sys

from ringfeed import _native

# Run by its path, it imports nothing else of the package, so a worker starts sooner.
_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")


def main() -> int:
    # Python's own handler would only set a flag, which no Python code is running to look at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv[1:], [sys.executable, _SCRIPT])


def import_from(folder: str) -> None:
    """Lets a job's `python` ops be found where a trainer's would: beside it, or in this folder."""
    # First, so that a file there cannot stand in for a module of ours.
    importlib.import_module("ringfeed._python_op")
    sys.path[:0] = [folder, os.getcwd()]


def start_daemons_from_here() -> None:
    """Makes loaders start this installation's daemon, whatever is on PATH."""
    # The executable of a frozen program is no Python: it would run the trainer again.
    if sys.executable and not getattr(sys, "frozen", False) and os.path.isfile(_SCRIPT):
        _native.set_program([sys.executable, _SCRIPT])
