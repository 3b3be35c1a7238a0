"""Processes of other Unix users, and a daemon for several."""

import json
import os
import shutil
import subprocess
import sys

import pytest

ALICE, BOB, STRANGER, TEAM = 61001, 61002, 61003, 61100

needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv"
)


def plainly_as(uid, gid=None, groups=()):
    """The words that run a command as a user with no privilege at all."""
    others = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={gid or uid}", others]


def as_user(uid, **ids):
    """The same for one who may read every file, since Python may lie in root's home."""
    return [
        *plainly_as(uid, **ids),
        "--inh-caps=+dac_read_search",
        "--ambient-caps=+dac_read_search",
    ]


def command_as(uid, *args, **ids):
    words = [*as_user(uid, **ids), "ringfeed", *map(str, args)]
    return subprocess.run(words, capture_output=True, text=True, timeout=100)


SERVANT = """
import json, os, sys, ringfeed
for line in sys.stdin:
    result = None
    try:
        exec(json.loads(line))
    except ringfeed.Error as error:
        result = f"{type(error).__name__}: {error}"
    print(json.dumps(result), flush=True)
"""


class Trainer:
    """A Python process of another user, which runs the code that it is given."""

    def __init__(self, uid):
        words = [*as_user(uid), sys.executable, "-c", SERVANT]
        self.process = subprocess.Popen(words, stdin=-1, stdout=-1, text=True)

    def __call__(self, code):
        """Returns what the code leaves in `result`, or its ringfeed error as text."""
        print(json.dumps(code), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
