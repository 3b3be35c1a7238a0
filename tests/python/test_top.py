"""`ringfeed top`, in a terminal and without one."""

import contextlib
import json
import os
import re
import signal
import sys
import termios

import numpy as np
import pytest

import ringfeed
from harness import command, npy_spec, python, wait_until
from terminals import Terminal

ENTER, LEAVE = b"\x1b[?1049h", b"\x1b[?1049l"

# Takes batches for ever, with a pause after each. A delay is the time that a sample takes to load.
TRAINER = """
spec, socket, pause, delay = json.loads(sys.argv[1]), sys.argv[2], *map(float, sys.argv[3:])
if delay:
    spec["ops"] = [{"op": "python", "fn": lambda it: time.sleep(delay) or it, "workers": 1}]
loader = ringfeed.Loader(spec, socket=socket)
while True:
    for batch in loader:
        if loader.stats()["delivered"] == batch.count:
            print(flush=True)
        time.sleep(pause)
"""


@pytest.fixture
def spec(tmp_path):
    return npy_spec(tmp_path, {"size": 10}, {"x": np.arange(10_000)}, prefetch=4)


@pytest.fixture
def train(spec):
    with contextlib.ExitStack() as stack:

        def train(daemon, pause=0.0, delay=0.0):
            process = python(TRAINER, json.dumps(spec), daemon.socket, pause, delay)
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout.readline()
            return process

        yield train


def top(daemon, program=("ringfeed",), **options):
    return Terminal([*program, "top", "--socket", daemon.socket], **options)


def is_restored(terminal):
    terminal.text()
    return (
        terminal.settings() == terminal.first_settings
        and terminal.output.rfind(LEAVE) > terminal.output.rfind(ENTER) >= 0
        and not terminal.screen.cursor.hidden
    )


def test_it_tells_a_trainer_that_waits_from_one_that_does_not(serve, train):
    daemon = serve("--workers", 1)
    with top(daemon) as terminal:
        terminal.wait_for("No trainer is attached")
        fed = train(daemon, pause=0.1)
        # At most 10 batches of 10 in a second, and what was prefetched.
        terminal.wait_for(
            rf"(?s)Batches are ready.*{fed.pid} +0/1 +1?\d\d +[0-4]% .*\] [1-4]/4  npy"
        )
        starved = train(daemon, delay=0.01)
        terminal.wait_for(
            rf"(?s)^bottleneck The trainer's own workers.*try +More `workers`"
            rf".*{starved.pid} +0/1 +[1-9]\d+ +(100|[6-9]\d)% .*by 1 own worker"
        )
        starved.kill()
        terminal.wait_for("^bottleneck Not the data")


def test_it_outlasts_a_daemon_that_hangs_dies_and_stops(serve, spec):
    daemon = serve("--workers", 1)
    with top(daemon) as terminal, daemon.loader(spec):
        terminal.wait_for(rf"(?s)No batch is being taken.*\n *{os.getpid()} ")
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            terminal.wait_for(rf"(?s)does not answer.*\n *{os.getpid()} ")
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        terminal.wait_for("No batch is being taken")
        daemon.process.kill()
        # Any other daemon that starts removes the dead one's page.
        terminal.wait_for("The daemon has died|no daemon is listening")
        second = serve("--workers", 2, socket=daemon.socket)
        terminal.wait_for(rf"pid {second.process.pid},.* over the last 1\.\d s\nworkers +2,")
        second.process.terminate()
        terminal.wait_for("Waiting for a daemon: no daemon is listening")
        terminal.type("q")
        assert terminal.process.wait(30) == 0


def test_many_trainers_scroll_and_any_size_will_do(serve, spec):
    daemon = serve("--workers", 1)
    with contextlib.ExitStack() as stack:
        for rank in range(40):
            stack.enter_context(daemon.loader(spec, rank=rank, world_size=40, job="sweep"))
        terminal = stack.enter_context(top(daemon, lines=20))
        terminal.wait_for(r"(?s)^bottleneck.* 0/40 .*sweep.*\n1-19 of \d+ lines")
        for keys, first in [("j\x1b[B", 3), ("\x1b[A", 2), ("\x1b[6~", 20), ("g", 1), ("k", 1)]:
            terminal.type(keys)
            terminal.wait_for(rf"\n{first}-{first + 18} of")
        terminal.type("G")
        terminal.wait_for(r"(?s) 39/40 .*40 trainers.*-(\d+) of \1 lines")
        terminal.resize(100, 70)
        terminal.wait_for(r"(?s)^bottleneck.* 0/40 .* 39/40 .*\nq quits$")
        terminal.resize(30, 24)
        terminal.wait_for(rf"pid  samples/s  waits\n *{os.getpid()} +\S+ +\d+%\n")
        terminal.resize(1, 1)
        terminal.wait_for("^b$")
        terminal.resize(80, 24)
        terminal.wait_for(r"pid +rank +samples/s +waits .*ring")


def test_names_stay_text(serve, spec, tmp_path):
    name = '犬"\n\x1b]0;x\x07'
    fields = json.dumps(spec["source"]["fields"]["x"])
    (tmp_path / "daemon.toml").write_text(
        f"[streams.{json.dumps(name, ensure_ascii=False)}]\nbatch = {{ size = 1 }}\n"
        f'source = {{ kind = "npy", fields = {{ x = {fields} }} }}\n'
    )
    daemon = serve("--workers", 1, "--config", tmp_path / "daemon.toml")
    shown = r'犬"\n\u{1b}]0;x\u{7}'
    with (
        ringfeed.Loader.attach(name, socket=daemon.socket, job="\x1b[2J"),
        top(daemon, columns=120) as terminal,
    ):
        terminal.wait_for(re.escape(shown + r"  \u{1b}[2J"))
        assert (terminal.screen.title, b"\x07" in terminal.output) == ("", False)
        for subcommand in ["top", "status"]:
            text = command(subcommand, "--socket", daemon.socket).stdout
            assert re.search(rf"stream +{re.escape(shown)}\n", text)
            assert "\x1b" not in text


@pytest.mark.parametrize("program", [["ringfeed"], [sys.executable, "-m", "ringfeed"]])
@pytest.mark.parametrize("end", ["q", "\x03", signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_the_terminal_is_put_back_however_it_ends(daemon, program, end):
    with top(daemon, program) as terminal:
        terminal.wait_for("q quits")
        assert not terminal.settings()[3] & termios.ECHO
        is_key = isinstance(end, str)
        (terminal.type if is_key else terminal.process.send_signal)(end)
        assert terminal.process.wait(30) == (0 if is_key else -end)
        assert is_restored(terminal)


def test_it_ends_when_its_terminal_goes_even_under_nohup(daemon):
    with top(daemon, ["sh", "-c", 'trap "" HUP; exec ringfeed "$@"', "sh"]) as terminal:
        terminal.wait_for("q quits")
        terminal.hang_up()
        assert terminal.process.wait(30) in (0, 1)


def test_ctrl_z_gives_the_terminal_back_until_it_is_continued(daemon):
    # Unlike bash, dash does not mend the terminal's settings itself.
    with Terminal(["sh", "-i"], PS1="ready> ", ENV="") as terminal:
        terminal.wait_for("ready>")
        terminal.type(f"ringfeed top --socket {daemon.socket}\n")
        terminal.wait_for("q quits")
        terminal.type("\x1a")
        terminal.wait_for("Stopped")
        assert terminal.settings()[3] & termios.ECHO
        assert terminal.output.count(LEAVE) == 1
        terminal.type("fg\n")
        wait_until(lambda: terminal.text() and terminal.output.count(ENTER) > 1)
        terminal.type("q")
        wait_until(lambda: is_restored(terminal))


def test_without_a_terminal_it_prints_one_reading(serve, train):
    daemon = serve("--workers", 1)
    starved = train(daemon, delay=0.01)
    done = command("top", "--socket", daemon.socket)
    assert (done.returncode, done.stderr, "\x1b" in done.stdout) == (0, "", False)
    assert re.search(rf"(?s)over the last \d.*\n *{starved.pid} +0/1 .* [1-9]\d+% ", done.stdout)
    text = command("status", "--socket", daemon.socket).stdout
    assert re.search(rf"{starved.pid} .*% +[1-9]\d*%  parent-\d+\n +stream npy /", text)
    with top(daemon, TERM="dumb") as terminal:
        terminal.wait_for("samples/s")
        assert (terminal.process.wait(30), b"\x1b" in terminal.output) == (0, False)


def test_with_no_daemon_it_fails_and_leaves_the_terminal_alone():
    assert command("top").returncode == 1
    with Terminal(["ringfeed", "top"]) as terminal:
        terminal.wait_for("no daemon is listening")
        assert (terminal.process.wait(30), b"\x1b" in terminal.output) == (1, False)
