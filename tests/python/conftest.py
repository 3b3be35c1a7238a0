import contextlib
import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import Daemon, command

LAUNCHER_VARIABLES = ["RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_JOB_ID", "RINGFEED_SOCKET"]
DAEMON_VARIABLES = ["RINGFEED_IDLE", "RINGFEED_MEMORY", "RINGFEED_LOG"]


@pytest.fixture(autouse=True)
def _no_launcher(runtime, monkeypatch):
    # `runtime` comes first, so a test's own patches are undone before its daemon is stopped.
    for name in LAUNCHER_VARIABLES + DAEMON_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@contextlib.contextmanager
def _own_default_socket():
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="ringfeed-test-", dir="/tmp") as folder:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_RUNTIME_DIR", folder)
            yield Path(folder, "ringfeed")
        for path in Path(folder).glob("ringfeed/*.sock"):
            command("stop", "--socket", path)


@pytest.fixture(scope="session", autouse=True)
def _session_folders(tmp_path_factory):
    """Keeps fixtures that outlast a test from the user's daemon, and all from the user's cache."""
    with _own_default_socket(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_cloud():
    """Without keys, an s3:// path would ask the machine's metadata service for some, and without an
    endpoint it would go to Amazon. This port is held, and refuses every connection."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name in ["RINGFEED_DISK_CACHE", "RINGFEED_RETRY_SECONDS"]:
            patch.delenv(name, raising=False)
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_REGION", "us-east-1")
        for name in ["AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"]:
            patch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


@pytest.fixture(autouse=True)
def runtime():
    """The folder of this test's default socket. A daemon that starts there is stopped after it."""
    with _own_default_socket() as folder:
        yield folder


@pytest.fixture(scope="session")
def daemon():
    """A daemon that tests share. One that must stop or starve it uses `serve`."""
    with Daemon("--workers", 2) as shared:
        yield shared


@pytest.fixture
def loader(daemon):
    """Makes loaders on the shared daemon, and closes them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda spec, **options: stack.enter_context(daemon.loader(spec, **options))


@pytest.fixture
def serve():
    """Starts daemons with the given flags, and stops them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Daemon(*args, **options))


@pytest.fixture(scope="session")
def examples():
    """Each Rust example's program. The Rust tests have usually built them."""
    words = "cargo build -q --locked --workspace --exclude ringfeed-python --examples"
    root = Path(__file__).parents[2]
    lines = subprocess.check_output([*words.split(), "--message-format=json"], cwd=root)
    programs = (json.loads(line).get("executable") for line in lines.splitlines())
    return {Path(program).name: program for program in programs if program}
