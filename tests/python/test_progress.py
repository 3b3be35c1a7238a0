"""The progress bar of a slow index, on a real terminal."""

import contextlib
import os
import pty
import re
import select
import subprocess
import time

import pytest

from harness import python, wait_until
from jobs import COMMAND, job, numbers, picture

# Measuring stands still at half of the samples, until the test lets it go on.
STEPS = """
import os, pathlib, time

def gated(sample):
    while sample["x"] == 50 and not os.path.exists("open"):
        pathlib.Path(f"waiting-{os.getpid()}").touch()
        time.sleep(0.02)
    return sample
"""
TRAINER = "print(len(ringfeed.Loader.from_file('job.toml', socket=sys.argv[1])))"
BAR = r"ringfeed: measuring lengths [^%]* 50%"


@pytest.fixture(autouse=True)
def _slow_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "steps.py").write_text(STEPS)
    op = {"op": "python", "fn": "steps:gated", "deterministic": True, "version": 1, "workers": 1}
    job(tmp_path, train={"source": numbers(tmp_path, 100), "ops": [op], "batch": {"size": 10}})
    yield
    (tmp_path / "open").touch()


class Terminal:
    def __init__(self):
        self._screen, self.device = pty.openpty()
        self._text = b""

    def text(self):
        """All that has been written to it."""
        while select.select([self._screen], [], [], 0)[0]:
            self._text += os.read(self._screen, 1 << 16)
        return self._text.decode(errors="replace")

    def close(self):
        os.close(self._screen)
        os.close(self.device)


@pytest.fixture
def terminal():
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Terminal()))


def test_one_rank_of_a_job_draws_the_bar_and_clears_it(daemon, terminal, tmp_path):
    screens = [terminal(), terminal()]
    ranks = []
    for rank, stderr in enumerate([subprocess.PIPE, screens[0].device, screens[1].device]):
        environment = {**os.environ, "RANK": str(rank), "WORLD_SIZE": "3"}
        ranks.append(python(TRAINER, daemon.socket, stderr=stderr, env=environment))
        wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == len(ranks))
    drawn = len(screens[0].text())
    wait_until(lambda: len(re.findall(BAR, screens[0].text()[drawn:])) >= 5)
    assert screens[1].text() == ""
    (tmp_path / "open").touch()
    assert [rank.communicate() for rank in ranks] == [("4\n", ""), ("4\n", None), ("4\n", None)]
    assert re.search(r"\x1b\[2K\r?$", screens[0].text())


def test_the_daemon_s_own_workers_report_too(serve, terminal, tmp_path):
    # Far more to decode than the test waits for.
    (tmp_path / "large.png").write_bytes(picture(0, (1000, 1000)))
    (tmp_path / "data/a").mkdir(parents=True)
    for number in range(10_000):
        os.link("large.png", f"data/a/{number}.png")
    source = {"kind": "image_folder", "path": "data"}
    ops = [{"op": "decode_image"}]
    job(tmp_path, train={"source": source, "ops": ops, "batch": {"max_elements": 1 << 24}})
    screen = terminal()
    with python(TRAINER, serve("--workers", 1).socket, stderr=screen.device) as trainer:
        try:
            wait_until(lambda: re.search(r"measuring lengths [^%]* \d+%", screen.text()))
        finally:
            trainer.kill()


def test_nothing_is_drawn_in_the_first_half_second(daemon, terminal, tmp_path):
    screen = terminal()
    code = f"print(time.monotonic(), flush=True)\n{TRAINER}"
    with python(code, daemon.socket, stderr=screen.device) as trainer:
        start = float(trainer.stdout.readline())
        wait_until(screen.text)
        assert time.monotonic() - start > 0.5
        (tmp_path / "open").touch()


@pytest.mark.parametrize("word", ["check", "peek"])
def test_check_and_peek_draw_it_too(terminal, tmp_path, word):
    screen = terminal()
    with subprocess.Popen(
        [*COMMAND, word, "job.toml"], stdout=subprocess.PIPE, stderr=screen.device
    ) as process:
        try:
            wait_until(lambda: re.search(BAR, screen.text()))
        finally:
            (tmp_path / "open").touch()
        assert b"\x1b" not in process.communicate()[0]
    assert process.returncode == 0
