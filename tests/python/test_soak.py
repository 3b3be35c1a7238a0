"""Short runs of the soak tool, and proof that its checks can fail."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]

SPOIL_ONE_HASH = """
import sys
from soak import __main__, journal
read = journal.read
def spoiled(path):
    records = read(path)
    if path.name == "windowed-text-0-rank-2.journal":
        records["digest"][3] ^= 1
    return records
journal.read = spoiled
sys.exit(__main__.main())
"""


@pytest.fixture
def soak(runtime):
    def run(*words):
        # A run that fails leaves its logs behind.
        variables = {**os.environ, "TMPDIR": str(runtime.parent)}
        words = [sys.executable, *map(str, words)]
        return subprocess.run(words, cwd=ROOT, env=variables, capture_output=True, text=True)

    return run


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"soak.{name}")


def test_a_few_kills_change_nothing(soak):
    done = soak("-m", "soak", "kills", "--kills", 12, "--seed", 1)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("|")][2:]
    assert sum(int(row[1]) for row in rows) == 12
    # So the tool has understood the daemon's log.
    assert int(rows[0][2]) + int(rows[1][2]) > 0
    assert rows[0][4] or rows[1][4]


def test_a_crowd_is_faulted_for_one_wrong_hash(soak):
    done = soak("-c", SPOIL_ONE_HASH, "crowd", "--streams", 5, "--seconds", 1, "--step", 0.1)
    assert done.returncode == 1
    assert "20 trainers on 5 streams" in done.stdout, done.stdout + done.stderr
    # So short a run says nothing about memory or progress.
    found = re.findall(r"\*\*Violation:\*\* (?!.*(?:grew|starved))(.*)", done.stdout)
    assert found == ["windowed text 0, rank 2: step 3 differs from the quiet run's (1 in all)"]


@pytest.mark.parametrize(
    ("positions", "pids", "fault"),
    [
        ([0, 1, 2, 1, 2, 3], [1, 1, 1, 2, 2, 2], None),
        ([0, 1, 3], [1, 1, 2], "it jumped to step 3"),
        ([0, 1, 1], [1, 1, 1], "it jumped to step 1"),
        ([1, 2], [1, 1], "it jumped to step 1"),
        ([], [], "it took no batch"),
    ],
)
def test_only_a_new_process_may_repeat_steps_and_none_may_skip_one(module, positions, pids, fault):
    journal = module("journal")
    records = np.zeros(len(positions), journal.RECORD)
    records["position"], records["pid"] = positions, pids
    assert journal.compare(records, np.zeros(2, journal.RECORD)) == fault


def test_a_trainer_that_gathers_descriptors_is_faulted(module):
    journal = module("journal")
    quiet, records = np.zeros((2, 1), journal.RECORD)
    quiet["descriptors"], records["descriptors"] = 9, 15
    assert journal.compare(records, quiet) == "it had 15 descriptors, and 9 in the quiet run"


def test_a_slow_leak_is_growth_and_a_spike_is_not(module):
    has_grown = module("crowd").has_grown
    assert has_grown("RSS", [20_000_000 + 30_000 * at for at in range(61)])
    assert not has_grown("RSS", [20_000_000] * 60 + [90_000_000])


def test_only_descendants_are_killed(module, monkeypatch):
    family = module("family")
    one, sibling = (subprocess.Popen(["cat"], stdin=subprocess.PIPE) for _ in range(2))
    with one, sibling:
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: sibling.pid)
            assert not family.kill(one.pid)
        assert family.kill(sibling.pid)
    assert (one.returncode, sibling.returncode) == (0, -9)
