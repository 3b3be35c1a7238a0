"""The command line, as the wheel installs it."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ringfeed
from harness import command, is_alive, npy_spec, wait_until

PHOTOGRAPHS = Path("/usr/share/backgrounds/mate/nature")
CONFIG = Path(__file__).parents[2] / "config"


def test_the_demo_accounts_for_every_image_and_cleans_up(tmp_path):
    done = command("demo", env={**os.environ, "TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert "each of 250 images came exactly once in each of 8 epochs" in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(not PHOTOGRAPHS.exists(), reason="needs Debian's mate-backgrounds")
def test_the_demo_runs_on_real_photographs():
    done = command("demo", PHOTOGRAPHS)
    assert done.returncode == 0, done.stderr
    assert f"each of {len(list(PHOTOGRAPHS.glob('*.jpg')))} images came exactly once" in done.stdout


def test_the_demo_names_a_missing_folder_and_a_bad_image(tmp_path):
    done = command("demo", tmp_path / "absent")
    assert (done.returncode, "absent" in done.stderr) == (1, True)
    (tmp_path / "\x1b[2Jempty.jpg").touch()
    done = command("demo", tmp_path)
    assert (done.returncode, r"\u{1b}[2Jempty.jpg" in done.stdout) == (1, True)
    assert "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(tmp_path, how):
    def children(pid):
        return [int(pid) for pid in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(["ringfeed", "demo"], env=environment, stdout=subprocess.PIPE) as demo:
        wait_until(lambda: len(children(demo.pid)) == 3)
        family = children(demo.pid)
        family += children(family[0])
        demo.send_signal(how)
    wait_until(lambda: not any(map(is_alive, family)))
    assert demo.returncode == (1 if how == signal.SIGINT else -how)


def test_the_example_job_runs_and_bench_times_its_stages(tmp_path):
    job = tmp_path / "images.toml"
    job.write_text((CONFIG / "images.toml").read_text().replace("{ size = 256", "{ size = 4"))
    for part in ["train", "val"]:
        (tmp_path / "data" / part / "a").mkdir(parents=True)
        for number in range(9):
            Image.new("RGB", (300, 200)).save(tmp_path / "data" / part / "a" / f"{number}.jpg")
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    for part in ["train", "val"]:
        done = command("bench", job, part, "--seconds", 0.2, env=environment)
        assert done.returncode == 0, done.stderr
        assert re.search(r"rate +[1-9]\d* samples/s", done.stdout)
        assert re.search(r"\d+% +.*decode_image", done.stdout)
    assert "name one of the streams: train, val" in command("bench", job).stderr


def test_the_example_text_job_runs(daemon, tmp_path):
    job = tmp_path / "text.toml"
    job.write_text((CONFIG / "text.toml").read_text())
    offsets = np.cumsum([0, 5000, *range(1, 100)])
    (tmp_path / "data").mkdir()
    npy_spec(tmp_path / "data", {}, {"tokens": np.ones(offsets[-1], np.uint16), "offsets": offsets})
    padded, packed = (
        ringfeed.Loader.from_file(job, name, socket=daemon.socket) for name in ["padded", "packed"]
    )
    assert sum(batch["tokens"].sum() for batch in padded) == 2048 + sum(range(90))
    assert sum(batch["input_ids"].sum() for batch in packed) == offsets[-1]
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    assert "padding " in command("bench", job, "padded", "--seconds", 0.1, env=environment).stdout


def test_the_example_daemon_config_sets_the_budget_and_serves_its_stream(serve, tmp_path):
    config = tmp_path / "daemon.toml"
    config.write_text((CONFIG / "daemon.toml").read_text())
    (tmp_path / "data").mkdir()
    npy_spec(tmp_path / "data", {}, {"features": np.ones((600, 4)), "labels": np.arange(600)})
    daemon = serve("--config", config, "--workers", 3)
    assert daemon.status()["memory"]["budget_bytes"] == 1 << 30
    assert len(daemon.worker_pids(3)) == 3
    assert [b.count for b in ringfeed.Loader.attach("table", socket=daemon.socket)] == [512, 88]


def test_status_shows_a_trainer_s_text_as_text(daemon, loader, tmp_path):
    loader(npy_spec(tmp_path, {"size": 1}, {"x": np.arange(3)}), job="a\n\x1b[2Jb")
    assert daemon.status()["trainers"][-1]["job"] == "a\n\x1b[2Jb"
    text = command("status", "--socket", daemon.socket).stdout
    assert re.search(rf"{os.getpid()} +0/1 +planned .* a\\n\\u{{1b}}\[2Jb\n", text)


def test_the_default_socket_is_the_user_s_alone():
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        environment = {**os.environ, "XDG_RUNTIME_DIR": runtime, "SLURM_JOB_ID": "42"}
        socket = Path(runtime, "ringfeed", "v3-42.sock")
        with subprocess.Popen(["ringfeed", "serve"], env=environment):
            try:
                wait_until(lambda: command("status", env=environment).returncode == 0)
                modes = [path.stat().st_mode & 0o777 for path in [socket.parent, socket]]
            finally:
                command("stop", env=environment)
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["sevre"],
        ["serve", "--workers", "0"],
        ["serve", "--memory", "lots"],
        ["serve", "--memory", "8"],
        ["bench"],
    ],
)
def test_wrong_usage_exits_with_2(words):
    done = command(*words)
    assert (done.returncode, done.stdout) == (2, "")
