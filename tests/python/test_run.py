"""`ringfeed run`: signals, exit codes, and a daemon that lasts exactly as long as the command."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path
from socket import create_server

import numpy as np
import psutil
import pytest

from harness import command, is_alive, npy_spec, wait_until
from terminals import Terminal

# The first is the wheel's entry point or the binary, as PATH has it. The second is always Python.
PROGRAMS = [["ringfeed"], [sys.executable, "-m", "ringfeed"]]
BOTH_PROGRAMS = pytest.mark.parametrize("program", PROGRAMS, ids=["command", "module"])
NAMES = ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM"]
PASSED_ON = [signal.Signals[f"SIG{name}"] for name in NAMES]

# Prints its socket, then each signal as it comes. SIGALRM is a mark that a test can wait for.
LISTENER = f"""
import os, signal
heard = {set(map(int, PASSED_ON))}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print(os.environ["RINGFEED_SOCKET"], flush=True)
while True:
    print(signal.Signals(signal.sigwait(heard)).name, flush=True)
"""

# Prints its socket, and takes an epoch for each line of its input and for SIGTERM or SIGUSR1.
TRAINER = """
import json, os, signal, sys, ringfeed
loader = ringfeed.Loader(json.loads(sys.argv[1]))
def epoch(*_):
    os.write(1, b"%d\\n" % sum(int(batch["x"].sum()) for batch in loader))
signal.signal(signal.SIGTERM, epoch)
signal.signal(signal.SIGUSR1, epoch)
print(os.environ["RINGFEED_SOCKET"], flush=True)
for _ in sys.stdin:
    epoch()
"""
TOTAL = str(sum(range(1000)))


def status(socket):
    """That of a daemon that answers."""
    found = json.loads(command("status", "--json", "--socket", socket).stdout or "{}")
    return found if found.get("state") == "running" else None


def pages(pid):
    """The status pages that a daemon has written."""

    def is_its(page):
        with contextlib.suppress(OSError):
            return b'[{"pid":%d,' % pid in page.read_bytes()

    return list(filter(is_its, Path("/dev/shm").glob("ringfeed-*")))


def has_started_all(pid):
    """Whether the daemon, the command and the process that witnesses signals are there."""
    return "cat" in [child.name() for child in psutil.Process(pid).children()]


class Job:
    def __init__(self, process):
        self.process, self.pid = process, process.pid
        self.socket = Path(self.line())
        wait_until(lambda: has_started_all(self.pid))

    def line(self):
        return self.process.stdout.readline().strip()

    def epoch(self):
        print(file=self.process.stdin, flush=True)
        return self.line()

    def family(self):
        return [child.pid for child in psutil.Process(self.pid).children(recursive=True)]

    def heard(self, name):
        """Checks that the command gets this signal, and nothing more before a later one."""
        assert self.line() == name
        self.process.send_signal(signal.SIGALRM)
        assert self.line() == "SIGALRM"


@pytest.fixture
def start():
    """Starts Python code under `run`, in a process group of its own."""
    with contextlib.ExitStack() as stack:

        def start(code, *args, flags=(), program=PROGRAMS[0]):
            words = [*program, "run", "--workers=1", *flags, "--", sys.executable, "-c", code]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = subprocess.Popen([*words, *args], text=True, start_new_session=True, **pipes)
            stack.enter_context(process)

            @stack.callback
            def end():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

            return Job(process)

        yield start


@pytest.fixture
def spec(tmp_path):
    return json.dumps(npy_spec(tmp_path, {"size": 10}, {"x": np.arange(1000)}, prefetch=2))


def run(*words, program=PROGRAMS[0], **options):
    words = [*program, "run", "--workers=1", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, timeout=100, **options)


@BOTH_PROGRAMS
def test_the_command_has_a_daemon_its_own_streams_and_its_arguments(program, tmp_path):
    (tmp_path / "daemon.toml").write_text('[daemon]\nmemory = "3MiB"\nsocket = "unused"\n')
    script = 'cat; printf "%s|" "$@" >&2; cd /; ringfeed status --json; exit 7'
    words = ["--config", "daemon.toml", "--", "sh", "-c", script, "sh", "a b", "--", "$HOME", ""]
    done = run(*words, program=program, cwd=tmp_path, input=" \n")
    assert (done.returncode, done.stderr, done.stdout[:3]) == (7, "a b|--|$HOME||", " \n{")
    told = json.loads(done.stdout)
    assert told["memory"]["budget_bytes"] == 3 << 20
    assert not is_alive(told["pid"])
    assert pages(told["pid"]) == []


@BOTH_PROGRAMS
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGPIPE, 40])
def test_it_dies_of_the_signal_that_killed_the_command(program, number):
    done = run("--", "sh", "-c", f"echo $RINGFEED_SOCKET; kill -{int(number)} $$", program=program)
    assert (done.returncode, done.stderr) == (-number, "")
    assert not Path(done.stdout.strip()).exists()


def test_a_command_that_cannot_start_gets_a_shell_s_exit_code(tmp_path):
    (tmp_path / "plain").touch()
    for name, code, why in [
        ("no\x1b[2Jsuch", 127, r"no\u{1b}[2Jsuch: No such file"),
        ("./plain", 126, "./plain: Permission denied"),
        ("/", 126, "/: Permission denied"),
    ]:
        done = run("--", name, cwd=tmp_path)
        assert done.returncode == code
        assert done.stderr.startswith(f"ringfeed: cannot run {why}")


def test_the_command_does_not_start_without_its_own_daemon(daemon, runtime, tmp_path):
    (tmp_path / "bad.toml").write_text("[daemon]\nworker = 2\n")
    file = runtime.with_name("file")
    file.write_text("kept")
    for flags, code, why in [
        (["--socket", daemon.socket], 1, "in use by a running daemon"),
        (["--socket", file], 1, "not a socket"),
        (["--socket", "/" + "x" * 200], 1, "too long"),
        (["--config", tmp_path / "bad.toml"], 1, "bad.toml:2"),
        (["--memory", "lots"], 2, "lots"),
        (["--metrics", "nowhere"], 2, "nowhere"),
    ]:
        done = run(*flags, "--", "echo", "started")
        assert (done.returncode, done.stdout, why in done.stderr) == (code, "", True), done.stderr
    assert [run().returncode, run("--").returncode] == [2, 2]
    assert (file.read_text(), daemon.status()["state"]) == ("kept", "running")


@BOTH_PROGRAMS
def test_each_signal_reaches_the_command_once_whoever_else_is_sent_it(start, program):
    job = start(LISTENER, program=program)
    daemon = status(job.socket)["pid"]
    for number in PASSED_ON:
        job.process.send_signal(number)
        job.heard(number.name)
    for number in [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP]:
        os.killpg(job.pid, number)
        job.heard(number.name)
        job.process.send_signal(number)
        job.heard(number.name)
    assert status(job.socket)["pid"] == daemon


def test_a_command_that_has_left_the_group_still_gets_the_group_s_signals(start):
    job = start("import os; os.setsid()" + LISTENER.replace("while True", "for _ in 'ab'"))
    os.killpg(job.pid, signal.SIGTERM)
    job.heard("SIGTERM")
    assert job.process.wait() == 0


def test_a_terminal_s_keys_reach_the_command_once_and_miss_the_daemon(tmp_path):
    (tmp_path / "listener.py").write_text(LISTENER)
    with Terminal(["ringfeed", "run", "--", sys.executable, tmp_path / "listener.py"]) as terminal:
        socket = terminal.wait_for(r"/tmp/\S+\.sock")[0]
        daemon = status(socket)["pid"]
        for count, (key, name) in enumerate([("\x03", "SIGINT"), ("\x1c", "SIGQUIT")], 1):
            terminal.type(key)
            terminal.wait_for(name)
            terminal.process.send_signal(signal.SIGALRM)
            terminal.wait_for(rf"(?s)(SIGALRM.*){{{count}}}")
            assert terminal.text().count(name) == 1
        assert status(socket)["pid"] == daemon
    wait_until(lambda: not is_alive(daemon))


@BOTH_PROGRAMS
def test_the_command_starts_with_the_signal_settings_that_it_would_have_alone(program):
    def settings(*words):
        def unusual():
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

        words = [*words, "grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]
        return subprocess.check_output(words, preexec_fn=unusual, timeout=100)

    assert settings(*program, "run", "--workers=1", "--") == settings()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_the_command_can_go_on_loading_after_a_signal_to_every_process(start, spec, number):
    job = start(TRAINER, spec)
    before = status(job.socket)
    for pid in [job.pid, *job.family()]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    assert job.line() == TOTAL
    assert job.epoch() == TOTAL
    after = wait_until(lambda: status(job.socket))
    assert (after["pid"] == before["pid"]) == (number == signal.SIGUSR1)
    job.process.stdin.close()
    assert job.process.wait() == 0


@BOTH_PROGRAMS
def test_a_daemon_that_is_killed_is_replaced(start, spec, program):
    job = start(TRAINER, spec, program=program)
    for _ in range(2):
        os.kill(status(job.socket)["pid"], signal.SIGKILL)
        assert job.epoch() == TOTAL
    _, errors = job.process.communicate()
    assert (job.process.returncode, errors.count("SIGKILL)); starting another")) == (0, 2)
    assert not job.socket.exists()


def test_a_daemon_that_cannot_start_again_is_tried_until_it_can(start, spec, tmp_path):
    config = tmp_path / "daemon.toml"
    config.touch()
    job = start(TRAINER, spec, flags=["--config", config])

    def spoil():
        config.write_text("[daemon")
        daemon = status(job.socket)["pid"]
        assert pages(daemon)
        os.kill(daemon, signal.SIGKILL)
        assert any("daemon.toml" in line for line in job.process.stderr)
        return daemon

    spoil()
    config.write_text("")
    assert job.epoch() == TOTAL
    # What the dead one left is removed at the end, with no daemon to do that.
    daemon = spoil()
    job.process.stdin.close()
    assert (job.process.wait(), job.socket.exists(), pages(daemon)) == (0, False, [])


@BOTH_PROGRAMS
def test_nothing_is_left_if_it_is_killed(start, program):
    sleeper = "import os, time; print(os.environ['RINGFEED_SOCKET'], flush=True); time.sleep(200)"
    job = start(sleeper, program=program)
    daemon = wait_until(lambda: (told := status(job.socket))["workers"] and told["pid"])
    family = job.family()
    assert (len(family), len(pages(daemon)), job.socket.parent) == (4, 1, Path("/tmp"))
    job.process.kill()
    wait_until(lambda: not any(map(is_alive, family)))
    assert (job.socket.exists(), pages(daemon)) == (False, [])


def test_a_signal_before_the_daemon_is_up_ends_it_without_the_command(tmp_path):
    # The daemon cannot get past reading this.
    os.mkfifo(tmp_path / "hold")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nif 'serve' in sys.orig_argv: open({str(tmp_path / 'hold')!r})"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    words = [*PROGRAMS[1], "run", "--", "touch", tmp_path / "started"]
    with subprocess.Popen(words, env={**os.environ, "PYTHONPATH": path}) as process:
        [daemon] = wait_until(psutil.Process(process.pid).children)
        process.terminate()
    assert (process.returncode, is_alive(daemon.pid)) == (-signal.SIGTERM, False)
    assert not (tmp_path / "started").exists()


def test_metrics_are_served_by_each_daemon_and_need_a_free_port(start):
    with create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        done = run("--metrics", address, "--", "echo", "started")
        assert (done.returncode, done.stdout, address in done.stderr) == (1, "", True)
    job = start(LISTENER, flags=["--metrics", address])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(2):
        daemon = wait_until(lambda: status(job.socket))["pid"]
        with direct.open(f"http://{address}/metrics") as answer:
            assert b"ringfeed_" in answer.read()
        os.kill(daemon, signal.SIGKILL)


def test_two_at_once_have_a_daemon_each_whatever_the_environment_names(
    start, spec, daemon, monkeypatch
):
    monkeypatch.setenv("RINGFEED_SOCKET", str(daemon.socket))
    first, second = start(TRAINER, spec), start(TRAINER, spec)
    assert len({first.socket, second.socket, daemon.socket}) == 3
    assert [len(status(job.socket)["trainers"]) for job in [first, second]] == [1, 1]
    assert first.process.communicate("\n") == (TOTAL + "\n", "")
    assert second.epoch() == TOTAL


def test_as_a_container_s_first_process_it_reaps_orphans_and_tells_a_signal_by_its_code():
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a pid namespace")
    orphan = "pid=$(sh -c 'sleep 0.1 & echo $!'); while [ -e /proc/$pid ]; do sleep 0.01; done"
    script = f"{orphan}; kill -TERM 1; exec sleep 200"
    done = run("--", "sh", "-c", script, program=[*container, "ringfeed"])
    assert (done.returncode, done.stderr) == (128 + signal.SIGTERM, "")
