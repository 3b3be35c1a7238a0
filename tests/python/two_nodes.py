"""`two_nodes.py torchrun|ray FOLDER` runs that example on two nodes that are both this host, kills
the second node's daemon after the first epoch, and prints what it saw as JSON."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from harness import command

EXAMPLES = Path(__file__).parents[2] / "config" / "launchers"
LIMIT = time.monotonic() + 270


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.processes = folder, []
        # Ray's own folder, whose path must be short enough for a socket's.
        self.short = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.callback(lambda: (folder / "log").write_text(self.log()))

    def start(self, *words, **environment):
        environment = {**os.environ, **{name: str(it) for name, it in environment.items()}}
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                list(map(str, words)), env=environment, cwd=self.folder, stdout=log, stderr=log
            )
        self.enter_context(process)
        self.callback(process.terminate)
        self.processes.append(process)
        return process

    def log(self):
        # The driver would get these late, and from each of the nodes on this host.
        workers = self.short.glob("ray/session_latest/logs/worker-*.out")
        return "".join(file.read_text() for file in [self.folder / "log", *workers])

    def wait_until(self, condition):
        while not (result := condition()):
            assert not any(process.poll() for process in self.processes), "a process failed"
            assert time.monotonic() < LIMIT, "it never happened"
            time.sleep(0.01)
        return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(cluster):
    """Returns the nodes, and the processes that end with the job."""
    words = [EXAMPLES / "torchrun.sh", EXAMPLES / "train.py", "job.toml"]
    shared = {"NODES": 2, "RANKS_PER_NODE": 2, "MASTER_PORT": free_port()}
    nodes = [cluster.start(*words, NODE_RANK=node, **shared) for node in range(2)]
    return nodes, nodes


def ray(cluster):
    # Ray looks for outside addresses as it starts.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must not have a network"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_ADDRESS="127.0.0.2:6379",
        RAY_TMPDIR=str(cluster.short),
        RAY_LOG_TO_DRIVER="0",
        RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="0",
    )
    nodes = []
    # Ray would replace 127.0.0.1 with an address that it looks for.
    for role, address in [("head", "127.0.0.2"), ("127.0.0.2:6379", "127.0.0.3")]:
        options = ["--num-cpus=2", "--object-store-memory=80000000", "--node-ip-address", address]
        nodes.append(cluster.start(EXAMPLES / "ray_node.sh", role, *options))
        cluster.wait_until(lambda: cluster.log().count("Ray runtime started") == len(nodes))
    words = [EXAMPLES / "ray_train.py", "job.toml", "--workers=4", "--storage=runs"]
    return nodes, [cluster.start(sys.executable, *words)]


def daemon_of(node):
    """Its pid and its socket."""
    for child in psutil.Process(node.pid).children():
        with contextlib.suppress(psutil.Error, ValueError):
            words = child.cmdline()
            return child.pid, words[words.index("--socket", words.index("serve")) + 1]


def trainers(daemon):
    return json.loads(command("status", "--json", "--socket", daemon[1]).stdout)["trainers"]


def main(launcher, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    with Cluster(Path(folder)) as cluster:
        nodes, job = {"torchrun": torchrun, "ray": ray}[launcher](cluster)
        daemons = [cluster.wait_until(lambda node=node: daemon_of(node)) for node in nodes]
        cluster.wait_until(lambda: "epoch 0:" in cluster.log())
        # The job stands still while it is looked at, however busy the machine is.
        os.kill(daemons[1][0], signal.SIGSTOP)
        seen = {"ranks": [sorted(it["rank"] for it in trainers(daemon)) for daemon in daemons]}
        seen["epoch_at_kill"] = max(it["epoch"] for it in trainers(daemons[1]))
        os.kill(daemons[1][0], signal.SIGKILL)
        cluster.wait_until(lambda: all(process.poll() == 0 for process in job))
    seen["sockets_left"] = [path for _, path in daemons if os.path.exists(path)]
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
