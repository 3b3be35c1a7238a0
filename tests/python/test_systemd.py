"""The daemon under a service manager: the units, socket activation and the notify protocol."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ringfeed
from harness import command, npy_spec, python, wait_until
from users import ALICE, BOB, STRANGER, TEAM, as_user, command_as, needs_root

UNITS = Path(__file__).parents[2] / "config/systemd"
KINDS = ["system", "user"]

needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-socket-activate"), reason="needs Debian's systemd"
)


class Manager:
    """The manager's end of a notify socket."""

    def __init__(self, name):
        self.name = name
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(re.sub("^@", "\0", name))

    def env(self, *more):
        return ["env", f"NOTIFY_SOCKET={self.name}", *more]

    def next(self, key, wanted=""):
        """The next message with this key, and `wanted` in its value."""
        deadline = time.monotonic() + 30
        while True:
            self.socket.settimeout(max(deadline - time.monotonic(), 0))
            lines = self.socket.recv(4096).decode().splitlines()
            message = dict(line.split("=", 1) for line in lines)
            if key in message and wanted in message[key]:
                return message

    def unread(self):
        self.socket.setblocking(False)
        text = ""
        with contextlib.suppress(BlockingIOError):
            while True:
                text += self.socket.recv(4096).decode()
        return text


@pytest.fixture
def manager(runtime):
    found = Manager(str(runtime.with_name("notify")))
    with found.socket:
        yield found


@pytest.fixture
def spec(tmp_path):
    return npy_spec(tmp_path, {"size": 2}, {"x": np.arange(6000)})


@pytest.fixture
def start():
    """Starts processes, and kills them after the test."""
    with contextlib.ExitStack() as stack:

        def begin(*words, **options):
            process = stack.enter_context(subprocess.Popen(list(map(str, words)), **options))
            stack.callback(process.kill)
            return process

        yield begin


def passing(listener, variables="LISTEN_FDS=1 LISTEN_PID=$$"):
    """Arguments for `start` that pass a socket as systemd does, and keep it open."""
    script = f'{variables} exec ringfeed serve --workers 1 "$@" 3<&0 </dev/null'
    return ["sh", "-c", script, "sh"], {"stdin": listener, "stderr": -1, "text": True}


def setting(unit, key):
    return re.search(rf"^{key}=(.*)", (UNITS / unit).read_text(), re.MULTILINE)[1]


def manager_variables(pid):
    names = Path(f"/proc/{pid}/environ").read_text().split("\0")
    return [name for name in names if name.startswith(("NOTIFY_", "LISTEN_", "WATCHDOG_"))]


@needs_systemd
@pytest.mark.parametrize("kind", KINDS)
def test_systemd_has_no_complaint_about_the_units(kind, tmp_path):
    def verify(folder):
        words = ["systemd-analyze", "verify", f"--{kind}", *folder.glob("ringfeed.*")]
        done = subprocess.run(words, capture_output=True, text=True)
        return done.returncode, [line for line in done.stderr.splitlines() if "ringfeed." in line]

    assert verify(UNITS / kind) == (0, [])
    # It exits with 0 over a key that it does not know.
    unit = shutil.copytree(UNITS / kind, tmp_path / kind) / "ringfeed.service"
    unit.write_text(unit.read_text().replace("KillMode=", "KillMood="))
    assert "KillMood" in verify(unit.parent)[1][0]


CONFINE = """
import ctypes, os, sys
library, kill, allow = ctypes.CDLL("libseccomp.so.2"), 0x80000000, 0x7FFF0000
library.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(library.seccomp_init(kill))
for name in sys.argv[1].split():
    library.seccomp_rule_add(rules, allow, library.seccomp_syscall_resolve_name(name.encode()), 0)
assert library.seccomp_load(rules) == 0
# PR_SET_MDWE, which systemd uses where the kernel has it.
ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, [1, 0, 0, 0]))
os.execvp(sys.argv[2], sys.argv[2:])
"""


def system_calls(name):
    if not name.startswith("@"):
        return [name]
    listing = subprocess.check_output(["systemd-analyze", "syscall-filter", name], text=True)
    members = re.findall(r"^ +([@\w-]+)$", listing, re.MULTILINE)
    return [call for member in members for call in system_calls(member)]


@needs_systemd
def test_the_daemon_and_its_workers_make_only_the_calls_that_the_units_allow(serve, spec, tmp_path):
    (allowed,) = {setting(f"{kind}/ringfeed.service", "SystemCallFilter") for kind in KINDS}
    confined = [sys.executable, "-c", CONFINE, " ".join(system_calls(allowed))]
    choked = subprocess.run([*confined[:-1], "execve", "true"], cwd=tmp_path)
    assert choked.returncode == -signal.SIGSYS
    (tmp_path / "a").mkdir()
    Image.new("RGB", (64, 48)).save(tmp_path / "a/0.jpg")
    source = {"kind": "image_folder", "path": tmp_path}
    images = {"source": source, "ops": [{"op": "decode_image"}], "batch": {"size": 1}}
    (config := tmp_path / "daemon.toml").write_text('[daemon]\nmetrics = "127.0.0.1:0"')
    daemon = serve("--config", config, "--workers", 2, wrapper=confined)
    for each, count in [(spec, 6000), (images, 1)]:
        with daemon.loader(each, timeout=1) as loader:
            assert sum(batch.count for batch in loader) == count
    config.write_text('[daemon]\nusers = ["root"]\ngroups = ["root"]')
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in daemon.log.read_text())
    daemon.process.terminate()
    assert (daemon.process.wait(30), "SIGSYS" in daemon.log.read_text()) == (0, False)


@needs_systemd
def test_the_user_unit_s_socket_is_the_default_one_and_a_trainer_activates_it(
    start, runtime, manager, spec, tmp_path
):
    path = Path(setting("user/ringfeed.socket", "ListenStream").replace("%t", str(runtime.parent)))
    (tmp_path / "ringfeed").mkdir()
    (tmp_path / "ringfeed/daemon.toml").touch()
    words = setting("user/ringfeed.service", "ExecStart").replace("%E", str(tmp_path)).split()
    kept = [f"--setenv={name}" for name in ["XDG_CACHE_HOME", "XDG_RUNTIME_DIR", "PYTHONPATH"]]
    watched = manager.env("WATCHDOG_USEC=60000000")
    service = start("systemd-socket-activate", "-l", path, "--fdname=a", *kept, *watched, *words)
    wait_until(lambda: re.search(f" 00010000 .* {path}\n", Path("/proc/net/unix").read_text()))
    inode = path.stat().st_ino
    assert manager.unread() == ""

    with ringfeed.Loader(spec) as loader:
        assert sum(batch.count for batch in loader) == 6000
    manager.next("READY")
    children = Path(f"/proc/{service.pid}/task/{service.pid}/children").read_text().split()
    assert len(children) > 0
    listener = os.readlink(f"/proc/{service.pid}/fd/3")
    for worker in children:
        assert manager_variables(worker) == []
        assert listener not in map(os.readlink, Path(f"/proc/{worker}/fd").iterdir())

    second = command("serve")
    assert (second.returncode, "in use by a running daemon" in second.stderr) == (1, True)
    assert command("stop").returncode == 0
    assert (service.wait(30), path.stat().st_ino) == (0, inode)


def test_trainers_queue_on_the_manager_s_socket_across_a_restart(start, runtime, spec):
    path = runtime.with_name("held")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        words, options = passing(listener)
        first = start(*words, "--socket", runtime.with_name("other"), **options)
        with ringfeed.Loader(spec, socket=path) as loader:
            batches = iter(loader)
            seen = next(batches)["x"].tolist()
            first.terminate()
            assert "ignoring --socket" in first.communicate()[1]
            assert (first.returncode, runtime.with_name("other").exists()) == (0, False)
            start(*words, **options)
            assert seen + [x for batch in batches for x in batch["x"].tolist()] == [*range(6000)]


@needs_root
def test_the_system_unit_s_config_serves_its_group_on_a_socket_of_root_s(start, runtime):
    group = re.search(r"^g (\S+)", (UNITS / "sysusers.conf").read_text(), re.MULTILINE)[1]
    config, path = runtime.with_name("daemon.toml"), runtime.with_name("held")
    config.write_text((UNITS / "daemon.toml").read_text().replace(f'"{group}"', str(TEAM)))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        path.chmod(int(setting("system/ringfeed.socket", "SocketMode"), 8))
        words, options = passing(listener)
        daemon = start(*as_user(BOB), *words, "--config", config, **options)
        wait_until(lambda: command_as(BOB, "status", "--socket", path).returncode == 0)
        assert command_as(ALICE, "status", "--socket", path, groups=[TEAM]).returncode == 0
        assert "neither `users`" in command_as(STRANGER, "status", "--socket", path).stderr
        daemon.terminate()
        assert daemon.wait(30) == 0


def test_a_passed_socket_that_will_not_do_is_an_error(start, runtime):
    def refusal(passed, *variables):
        words, options = passing(passed, *variables)
        daemon = start(*words, **options)
        assert daemon.wait(30) == 1
        return daemon.stderr.read()

    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(socket.AF_UNIX) as unix,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as packets,
    ):
        packets.bind(str(runtime.with_name("packets")))
        packets.listen()
        for passed in [tcp, unix, packets, subprocess.DEVNULL]:
            assert "must be a listening Unix stream socket" in refusal(passed)
        unix.bind("")
        unix.listen()
        assert "with a path" in refusal(unix)
        assert "there are 2" in refusal(unix, "LISTEN_FDS=2 LISTEN_PID=$$")


def test_what_was_meant_for_another_process_is_ignored(serve, manager):
    theirs = ["LISTEN_FDS=1", "LISTEN_PID=1", "WATCHDOG_USEC=1000", "WATCHDOG_PID=1"]
    daemon = serve("--workers", 1, wrapper=manager.env(*theirs))
    daemon.worker_pids(1)
    daemon.process.terminate()
    daemon.process.wait()
    assert re.findall("READY|WATCHDOG|STOPPING", manager.unread()) == ["READY", "STOPPING"]


@pytest.mark.parametrize("name", ["{}", "@{}"], ids=["path", "abstract"])
def test_the_manager_hears_of_readiness_trainers_reloads_and_the_stop(
    serve, runtime, spec, tmp_path, name
):
    manager, config = Manager(name.format(runtime.with_name("notify"))), tmp_path / "daemon.toml"
    config.write_text('[daemon]\nworkers = 1\nmemory = "64MiB"')
    with manager.socket:
        daemon = serve("--config", config, wrapper=manager.env())
        assert manager.next("READY")["STATUS"] == "trainers: 0, workers: 1, memory: 0 B of 64.0 MiB"
        with daemon.loader(spec):
            manager.next("STATUS", "trainers: 1")
        for text, status in [('"\\nREADY=1" = 1', "the last reload failed"), ("", "trainers: 0")]:
            config.write_text(text)
            before = time.monotonic()
            daemon.process.send_signal(signal.SIGHUP)
            assert before <= int(manager.next("RELOADING")["MONOTONIC_USEC"]) / 1e6 + 1e-6
            manager.next("READY")
            message = manager.next("STATUS", status)
            assert (list(message), "failed" in message["STATUS"]) == (["STATUS"], bool(text))
        daemon.process.terminate()
        manager.next("STOPPING")


def test_under_a_manager_sighup_does_not_stop_a_daemon_with_no_config(serve, manager):
    daemon = serve("--workers", 1, wrapper=manager.env())
    manager.next("READY")
    daemon.process.send_signal(signal.SIGHUP)
    manager.next("STATUS", "no --config file")
    assert daemon.status()["state"] == "running"


def test_a_daemon_whose_workers_cannot_start_is_never_ready(start, manager, tmp_path):
    os.mkfifo(config := tmp_path / "config")
    words = [*manager.env(f"LD_LIBRARY_PATH={tmp_path}"), "ringfeed", "serve", "--workers=1"]
    daemon = start(*words, "--config", config, stderr=-1, text=True)
    # The daemon has its libraries by now, and its workers have not.
    with config.open("w"):
        (tmp_path / "libc.so.6").touch()
    assert (daemon.wait(30), "no worker can be started" in daemon.stderr.read()) == (1, True)
    assert "READY" not in manager.unread()


def test_the_watchdog_is_fed_while_idle_and_only_by_the_event_loop(serve, manager):
    daemon = serve("--workers", 1, wrapper=manager.env("WATCHDOG_USEC=60000"))
    for _ in range(10):
        assert manager.next("WATCHDOG") == {"WATCHDOG": "1"}
    # Tracing stops one thread, where a signal would stop them all.
    tracer = python(
        "import ctypes\n"
        "ptrace, pid = ctypes.CDLL(None).ptrace, int(sys.argv[1])\n"
        "seize, interrupt = 0x4206, 0x4207\n"
        "print(ptrace(seize, pid, None, None) or ptrace(interrupt, pid, None, None), flush=True)\n"
        "sys.stdin.read()",
        daemon.process.pid,
        stdin=-1,
    )
    with tracer:
        if tracer.stdout.readline() != "0\n":
            pytest.skip("needs the right to trace a process")
        wait_until(lambda: "tracing stop" in Path(f"/proc/{daemon.process.pid}/status").read_text())
        manager.unread()
        time.sleep(0.3)
        assert manager.unread() == ""
    manager.next("WATCHDOG")


def test_a_manager_that_does_not_read_stops_nothing_and_misses_no_readiness(serve, manager, spec):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other:
        other.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                other.sendto(b"", manager.name)
        daemon = serve("--workers", 1, wrapper=manager.env("WATCHDOG_USEC=3000"))
        with daemon.loader(spec) as loader:
            assert sum(batch.count for batch in loader) == 6000
        manager.next("READY")


def test_a_manager_that_is_not_there_is_warned_of_once(serve, runtime):
    daemon = serve(
        "--workers", 1, wrapper=["env", f"NOTIFY_SOCKET={runtime}", "WATCHDOG_USEC=3000"]
    )
    daemon.worker_pids(1)
    assert daemon.log.read_text().count("cannot reach the service manager") == 1


def test_a_daemon_that_a_service_s_loader_starts_does_not_speak_for_that_service(
    manager, spec, monkeypatch
):
    monkeypatch.setenv("NOTIFY_SOCKET", manager.name)
    with ringfeed.Loader(spec) as loader:
        next(iter(loader))
    assert command("stop").returncode == 0
    assert manager.unread() == ""


def test_the_journal_gets_priorities_and_no_second_timestamp(serve):
    journal = ["sh", "-c", 'JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2) exec "$@"', "sh"]
    daemon = serve("--workers", 1, wrapper=journal)
    os.kill(daemon.worker_pids(1)[0], signal.SIGKILL)
    wait_until(lambda: "\n<4>worker " in daemon.log.read_text())
    assert daemon.log.read_text().startswith("<6>listening on ")
    redirected = serve("--workers", 1, wrapper=["env", "JOURNAL_STREAM=1:2"])
    assert " INFO listening on " in redirected.log.read_text()
