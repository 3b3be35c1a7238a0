"""The examples in config/launchers. Those that train start torch in many processes."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml

import ringfeed
import two_nodes
from harness import wait_until
from two_nodes import EXAMPLES

# 150 steps of four ranks, and one more in which a rank has no sample.
SAMPLES = 150 * 4 * 32 + 3
# Only a loopback interface, and processes that all end with the first.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture
def folder(tmp_path):
    """The example job, with data that can be learnt."""
    shutil.copy(EXAMPLES / "job.toml", tmp_path)
    (tmp_path / "data").mkdir()
    features = np.random.default_rng(0).normal(size=(SAMPLES, 16)).astype(np.float32)
    np.save(tmp_path / "data" / "features.npy", features)
    np.save(tmp_path / "data" / "labels.npy", features[:, :10].argmax(1))
    return tmp_path


def isolation():
    words = ISOLATED if os.geteuid() == 0 else [*ISOLATED, "--map-root-user"]
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs unshare, and ip from the package iproute2")
    if subprocess.run([*words, "ip", "link", "set", "lo", "up"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace, to keep Ray off the network")
    return words


@pytest.mark.timeout(330)
@pytest.mark.parametrize("launcher", ["torchrun", "ray"])
def test_two_nodes_see_every_sample_once_though_a_daemon_is_killed(folder, launcher):
    wrapper = isolation() if launcher == "ray" else []
    words = [*wrapper, sys.executable, two_nodes.__file__, launcher, folder]
    done = subprocess.run(words, capture_output=True, text=True, timeout=320)
    log = (folder / "log").read_text()
    assert done.returncode == 0, done.stderr + log
    seen = json.loads(done.stdout)
    assert sorted(seen["ranks"]) == [[0, 1], [2, 3]]
    assert (seen["epoch_at_kill"] < 3, seen["sockets_left"]) == (True, [])
    assert log.count("SIGKILL)); starting another") == 1
    epochs = re.findall(r"epoch (\d): (\d+) samples, (\d+) different, loss ([\d.]+)", log)
    assert [tuple(map(int, it[:3])) for it in epochs] == [(n, SAMPLES, SAMPLES) for n in range(3)]
    # Guessing would get 2.3.
    assert float(epochs[2][3]) < min(1, float(epochs[0][3]))


def test_the_sidecar_s_command_passes_its_probe_and_serves_the_trainer_s_socket(folder, runtime):
    """No cluster runs this. It has what the manifest says, with the volumes in a folder."""
    _, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    [sidecar], [trainer] = pod["initContainers"], pod["containers"]

    def socket(container):
        [path] = [it["value"] for it in container["env"] if it["name"] == "RINGFEED_SOCKET"]
        volumes = {it["mountPath"]: it["name"] for it in container["volumeMounts"]}
        return runtime / volumes[os.path.dirname(path)] / os.path.basename(path)

    environment = {**os.environ, "RINGFEED_SOCKET": str(socket(sidecar))}
    probe = sidecar["startupProbe"]["exec"]["command"]

    def is_up():
        return subprocess.run(probe, env=environment, capture_output=True).returncode == 0

    assert not is_up()
    with subprocess.Popen(sidecar["command"], env=environment) as daemon:
        try:
            wait_until(is_up)
            with ringfeed.Loader.from_file(folder / "job.toml", socket=socket(trainer)) as loader:
                assert sum(batch.count for batch in loader) == SAMPLES
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
