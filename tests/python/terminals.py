"""A program in a real terminal, and the screen that a person would see."""

import contextlib
import fcntl
import os
import re
import select
import signal
import subprocess
import termios
import time

import pyte


class Terminal:
    def __init__(self, words, columns=100, lines=30, **environment):
        self.screen = pyte.Screen(columns, lines)
        self._stream = pyte.ByteStream(self.screen)
        self.output = b""
        self._ours, self._theirs = os.openpty()
        termios.tcsetwinsize(self._ours, (lines, columns))
        self.first_settings = self.settings()
        self.process = subprocess.Popen(
            words,
            env={**os.environ, "TERM": "xterm", **environment},
            start_new_session=True,
            preexec_fn=self._take_control,
            **dict.fromkeys(["stdin", "stdout", "stderr"], self._theirs),
        )

    @staticmethod
    def _take_control():
        fcntl.ioctl(0, termios.TIOCSCTTY)
        # Tests that were started in the background have these ignored.
        for number in [signal.SIGINT, signal.SIGQUIT, signal.SIGHUP]:
            signal.signal(number, signal.SIG_DFL)

    def settings(self):
        return termios.tcgetattr(self._theirs)

    def text(self, wait=0):
        while select.select([self._ours], [], [], wait)[0]:
            data = os.read(self._ours, 1 << 16)
            self.output += data
            self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def wait_for(self, pattern):
        deadline = time.monotonic() + 30
        while not (found := re.search(pattern, text := self.text(0.01))):
            assert time.monotonic() < deadline, f"{pattern} never showed in:\n{text}"
        return found

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def resize(self, columns, lines):
        self.text()
        self.screen.resize(lines, columns)
        self.screen.erase_in_display(2)
        termios.tcsetwinsize(self._ours, (lines, columns))

    def hang_up(self):
        os.close(self._ours)
        self._ours = os.open(os.devnull, os.O_RDONLY)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)
