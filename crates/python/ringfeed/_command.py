"""The `ringfeed` command, as the wheel installs it."""

import os
import signal
import sys

from ringfeed import _native


def main() -> int:
    # Python's own handler would only set a flag, which no Python code is running to look at.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv[1:], [sys.executable, os.path.abspath(sys.argv[0])])
