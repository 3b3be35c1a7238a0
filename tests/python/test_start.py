"""A loader that finds no daemon starts one."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from harness import command, is_alive, npy_spec, python, wait_until

READ = """
loader = ringfeed.Loader(json.loads(sys.argv[1]))
print(json.dumps([int(x) for batch in loader for x in batch["x"]]), flush=True)
"""
ALL = list(range(64))


@pytest.fixture
def spec(tmp_path):
    return npy_spec(tmp_path, {"size": 4}, {"x": np.arange(64)})


@pytest.fixture
def hook(tmp_path):
    """Gives an environment in which each Python runs `code` first, with `word` its subcommand."""

    def environment(code):
        folder = tmp_path / "hook"
        folder.mkdir()
        prelude = "import os, sys, time\nword = [*sys.argv, '', ''][1]\n"
        (folder / "sitecustomize.py").write_text(prelude + code)
        path = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}

    return environment


def read(spec, **options):
    with ringfeed.Loader(spec, **options) as loader:
        return [x for batch in loader for x in batch["x"]]


def output(trainer):
    """What a trainer printed. It waits for the end of the pipe, as `| tee` does."""
    text, _ = trainer.communicate(timeout=60)
    assert trainer.returncode == 0
    return json.loads(text)


def status():
    done = command("status", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def proc_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: value.strip() for key, value in (line.split(":", 1) for line in lines)}


def log_of(runtime):
    (log,) = runtime.glob("*.log")
    return log


def has_socket(pid):
    try:
        return any("socket" in os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir())
    except FileNotFoundError:
        return False


def test_eight_ranks_that_start_at_once_get_one_daemon(spec, hook, tmp_path):
    ran = tmp_path / "ran"
    environment = hook(f"with open({str(ran)!r}, 'a') as ran: print(word, file=ran)")
    gate, opener = os.pipe()
    code = "print(flush=True); sys.stdin.read()" + READ + "time.sleep(100)"
    ranks = [
        python(
            code,
            json.dumps(spec),
            stdin=gate,
            env={**environment, "RANK": str(rank), "WORLD_SIZE": "8"},
        )
        for rank in range(8)
    ]
    try:
        for rank in ranks:
            rank.stdout.readline()
        os.close(opener)
        assert sorted(x for rank in ranks for x in json.loads(rank.stdout.readline())) == ALL
        attached = {(trainer["rank"], trainer["pid"]) for trainer in status()["trainers"]}
        assert attached == {(number, rank.pid) for number, rank in enumerate(ranks)}
    finally:
        os.close(gate)
        for rank in ranks:
            rank.kill()
            rank.communicate()
    words = ran.read_text().split()
    assert (words.count("launch"), words.count("serve")) == (1, 1)


def test_the_daemon_takes_nothing_from_its_trainer(tmp_path, runtime):
    npy_spec(tmp_path, {}, {"x": np.arange(64)})
    spec = {"source": {"kind": "npy", "fields": {"x": "x.npy"}}, "batch": {"size": 4}}
    code = """
os.dup2(1, 50)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
for ignored in [signal.SIGHUP, signal.SIGUSR2, signal.SIGCHLD]:
    signal.signal(ignored, signal.SIG_IGN)
loader = ringfeed.Loader(json.loads(sys.argv[1]), rank=0, world_size=1)
print(sum(batch.count for batch in loader), flush=True)
os.killpg(0, signal.SIGKILL)
"""
    trainer = python(
        code,
        json.dumps(spec),
        cwd=tmp_path,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        env={**os.environ, "RANK": "nonsense", "WORLD_SIZE": "0"},
    )
    assert trainer.communicate(timeout=60)[0] == "64\n"
    assert trainer.returncode == -signal.SIGKILL

    pid = status()["pid"]
    assert os.getsid(pid) == pid
    assert [os.readlink(f"/proc/{pid}/{link}") for link in ["cwd", "fd/0", "fd/1", "fd/2"]] == [
        "/",
        "/dev/null",
        *[str(log_of(runtime))] * 2,
    ]
    assert os.sched_getaffinity(pid) >= os.sched_getaffinity(0)
    found = proc_status(pid)
    changed = int(found["SigBlk"], 16) | int(found["SigIgn"], 16)
    assert [changed >> (n - 1) & 1 for n in [signal.SIGUSR1, signal.SIGUSR2]] == [0, 0]
    os.kill(pid, signal.SIGHUP)
    wait_until(lambda: not is_alive(pid))


def test_the_trainer_is_left_with_no_child(spec):
    code = READ + "assert not open(f'/proc/self/task/{os.getpid()}/children').read()"
    assert output(python(code, json.dumps(spec))) == ALL
    assert is_alive(status()["pid"])


def test_python_starts_its_own_installation(spec, tmp_path):
    own, decoy = tmp_path / "own" / "ringfeed", tmp_path / "decoy" / "ringfeed"
    shutil.copytree(Path(ringfeed.__file__).parent, own)
    decoy.mkdir(parents=True)
    (decoy / "__init__.py").write_text("raise SystemExit('the wrong package')")
    code = f"import json, sys; sys.path.insert(0, {str(own.parent)!r}); import ringfeed" + READ
    trainer = subprocess.Popen(
        [sys.executable, "-c", code, json.dumps(spec)],
        cwd=decoy.parent,
        env={**os.environ, "PATH": "/nowhere", "PYTHONPATH": str(decoy.parent)},
        stdout=subprocess.PIPE,
    )
    assert output(trainer) == ALL
    for pid in [status()["pid"], status()["workers"][0]["pid"]]:
        assert str(own / "_native") in Path(f"/proc/{pid}/maps").read_text()


def test_the_package_runs_as_a_module():
    words = [sys.executable, "-m", "ringfeed", "--version"]
    assert subprocess.check_output(words, text=True) == f"ringfeed {ringfeed.__version__}\n"


def test_it_stays_for_a_trainer_and_leaves_in_spite_of_status(spec, runtime, monkeypatch):
    monkeypatch.setenv("RINGFEED_IDLE", "1")
    monkeypatch.setenv("RINGFEED_MEMORY", "32MiB")
    with ringfeed.Loader(spec) as loader:
        time.sleep(1.5)
        assert [x for batch in loader for x in batch["x"]] == ALL
        before = status()
    assert before["memory"]["budget_bytes"] == 32 << 20
    wait_until(lambda: command("status").returncode == 1)
    wait_until(lambda: not any(is_alive(each["pid"]) for each in [before, *before["workers"]]))
    assert list(runtime.iterdir()) == [log_of(runtime)]
    assert "after 1 s without a trainer" in log_of(runtime).read_text()


def test_it_sleeps_until_it_is_time_to_leave(spec):
    assert read(spec) == ALL
    pid = status()["pid"]

    def sleeps_for_a_second():
        before = proc_status(pid)
        time.sleep(1)
        after = proc_status(pid)
        return all(before[key] == after[key] for key in before if "ctxt_switches" in key)

    wait_until(sleeps_for_a_second)


def test_a_daemon_that_no_trainer_ever_uses_leaves_too(serve):
    assert serve("--idle", 1, "--workers", 1).process.wait(30) == 0


def test_a_killed_daemon_s_log_is_named_and_its_socket_taken_over(spec, runtime, caplog):
    loader = ringfeed.Loader(spec)
    pid = status()["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))
    wait_until(lambda: list(loader) and "has died" in caplog.text)
    assert str(log_of(runtime)) in caplog.text
    assert len(list(runtime.glob("*.sock"))) == 1
    assert read(spec) == ALL
    assert status()["pid"] != pid


@pytest.mark.parametrize("ending", ["idle", signal.SIGTERM, signal.SIGKILL])
def test_a_loader_that_attaches_as_the_daemon_leaves_gets_another(spec, monkeypatch, ending):
    with monkeypatch.context() as patch:
        patch.setenv("RINGFEED_IDLE", "2" if ending == "idle" else "60")
        with ringfeed.Loader(spec):
            old = status()["pid"]
    wait_until(lambda: not status()["trainers"])
    # While it is stopped, the kernel queues the connection.
    os.kill(old, signal.SIGSTOP)
    try:
        trainer = python(READ, json.dumps(spec), stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT)
        wait_until(lambda: has_socket(trainer.pid))
        time.sleep(2) if ending == "idle" else os.kill(old, ending)
    finally:
        if ending != signal.SIGKILL:
            os.kill(old, signal.SIGCONT)
    assert output(trainer) == ALL
    assert status()["pid"] != old


@pytest.mark.parametrize("killed", [["trainer"], ["trainer", "launcher"]], ids="+".join)
def test_a_starter_that_is_killed_holds_nobody_up(spec, hook, tmp_path, runtime, killed):
    note, go = tmp_path / "launcher", tmp_path / "go"
    environment = hook(f"""
if word == "launch":
    os.symlink(str(os.getpid()), {str(note)!r})
    for _ in range(3000):
        os.path.exists({str(go)!r}) or time.sleep(0.01)
""")
    with python(READ, json.dumps(spec), env=environment) as first:
        wait_until(note.is_symlink)
        pids = {"trainer": first.pid, "launcher": int(os.readlink(note))}
        for name in killed:
            os.kill(pids[name], signal.SIGKILL)
    if "launcher" not in killed:
        # The launcher has the lock now, and nobody else may start a daemon.
        with pytest.raises(ringfeed.DaemonError, match=f"within 2.0 s.*{log_of(runtime)}"):
            read(spec, timeout=0)
        go.touch()
    assert read(spec) == ALL
    wait_until(lambda: log_of(runtime).read_text().count("listening") == 1)


def test_ctrl_c_ends_the_wait_for_a_start(spec, hook):
    environment = hook("if word == 'launch': os.kill(os.getppid(), 2); time.sleep(100)")
    code = """
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    ringfeed.Loader(json.loads(sys.argv[1]))
except KeyboardInterrupt:
    print(json.dumps(open(f"/proc/self/task/{os.getpid()}/children").read()))
"""
    assert output(python(code, json.dumps(spec), env=environment)) == ""
    assert read(spec) == ALL


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("RINGFEED_MEMORY", "8", "RINGFEED_MEMORY: 8 bytes is under the least"),
        ("RINGFEED_IDLE", "0", "RINGFEED_IDLE: give a whole number of seconds"),
        ("PYTHONHOME", "/nowhere", "encodings"),
    ],
)
def test_a_failed_start_is_quoted_without_waiting(spec, runtime, monkeypatch, name, value, why):
    with monkeypatch.context() as patch:
        patch.setenv(name, value)
        with pytest.raises(ringfeed.DaemonError, match=f"cannot start a daemon.*{why}") as raised:
            read(spec, timeout=1e6)
    assert str(log_of(runtime)) in str(raised.value)
    assert read(spec) == ALL


def test_the_daemon_s_own_complaint_is_quoted_without_older_lines(spec, runtime):
    assert read(spec) == ALL
    assert command("stop").returncode == 0
    log_of(runtime).with_suffix(".sock").write_text("precious")
    with pytest.raises(ringfeed.DaemonError, match="not a socket has that name") as raised:
        read(spec)
    assert "attached" not in str(raised.value)


def test_the_log_is_private_and_keeps_only_its_newest_lines(spec, runtime):
    assert read(spec) == ALL
    log = log_of(runtime)
    assert [path.stat().st_mode & 0o777 for path in [runtime, log]] == [0o700, 0o600]
    with log.open("a") as file:
        file.write("".join(f"old line {number}\n" for number in range(100_000)))
    read(spec, rank=3, world_size=5)
    assert command("stop").returncode == 0
    text = log.read_text()
    assert len(text) < 1 << 20
    assert re.search(r"\Aold line \d+\n.*old line 99999\n.*rank 3 of 5", text, re.DOTALL)


def test_no_daemon_is_started_for_a_named_socket(spec, runtime, monkeypatch):
    monkeypatch.setenv("RINGFEED_SOCKET", str(runtime / "named.sock"))
    with pytest.raises(ringfeed.DaemonError, match="no daemon is listening"):
        read(spec, timeout=0)
    assert not runtime.exists()


def test_a_command_of_another_release_does_not_take_the_socket(runtime):
    done = command("launch", 999, runtime / "v999.sock", stdin=subprocess.DEVNULL)
    assert (done.returncode, "install the same release" in done.stderr) == (1, True)
    assert not runtime.exists()
