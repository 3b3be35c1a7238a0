"""The `ringfeed` command, as the wheel installs it and as loaders start it."""

import os
import signal
import sys

from ringfeed import _native


def main() -> int:
    # Python's own handler would only set a flag, which no Python code is running to look at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv[1:], [sys.executable, os.path.abspath(sys.argv[0])])


def start_daemons_from_here() -> None:
    """Makes loaders start this installation's daemon, whatever is on PATH."""
    script = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
    # The executable of a frozen program is no Python: it would run the trainer again.
    if sys.executable and not getattr(sys, "frozen", False) and os.path.isfile(script):
        _native.set_program([sys.executable, script])
