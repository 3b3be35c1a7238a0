import contextlib

import pytest

from harness import Daemon

LAUNCHER_VARIABLES = ["RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_JOB_ID", "RINGFEED_SOCKET"]


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in LAUNCHER_VARIABLES:
        monkeypatch.delenv(name, raising=False)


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
