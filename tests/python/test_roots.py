"""Links in and around a daemon's roots, as another Unix user meets them."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

from users import ALICE, Trainer, needs_root

pytestmark = needs_root

REFUSAL = "leads outside the daemon's `roots`"


@pytest.fixture
def top():
    with tempfile.TemporaryDirectory(prefix="ringfeed-test-", dir="/tmp") as name:
        top = Path(name).resolve()
        top.chmod(0o755)
        for side in ["root", "secret"]:
            (top / side / "images/cat").mkdir(parents=True)
            (top / side / "images/cat/1.jpg").write_text(side)
            np.save(top / side / "x.npy", np.frombuffer(side.encode(), "u1")[None])
        (top / "secret").chmod(0o700)
        yield top


@pytest.fixture
def daemon(serve, top):
    """Its cache lies under its root."""
    (top / "daemon.toml").write_text(f'[daemon]\nworkers = 1\nusers = [{ALICE}]\nroots = ["root"]')
    wrapper = ["env", f"XDG_CACHE_HOME={top}/root/cache"]
    return serve("--config", top / "daemon.toml", socket=top / "run/socket", wrapper=wrapper)


@pytest.fixture
def alice(daemon):
    """Gives the samples of a source as text, or the error."""
    with Trainer(ALICE) as trainer:

        def read(source=None):
            spec = {"source": source, "batch": {"size": 1}, "prefetch": 2}
            make = f"loader = ringfeed.Loader({spec!r}, socket='{daemon.socket}')\n"
            loop = "result = [bytes(next(iter(b.values()))[0]).decode('latin-1') for b in loader]"
            return trainer(make + loop if source else loop)

        yield read


def npy(path):
    return {"kind": "npy", "fields": {"x": str(path)}}


def images(path):
    return {"kind": "image_folder", "path": str(path)}


def test_a_path_counts_by_where_it_ends(daemon, alice, top):
    (top / "alias").symlink_to("root")
    (top / "root/out").symlink_to("../secret")
    assert alice(npy(top / "alias/x.npy")) == ["root"]
    ways = [top / "secret", top / "root/../secret", top / "root/out", f"/proc/1/root{top}/secret"]
    for way in ways:
        there, absent = (alice(npy(f"{way}/{name}")) for name in ["x.npy", "y.npy"])
        assert there.startswith(f"SpecError: source.fields.x: cannot read {way}/x.npy")
        assert f"{REFUSAL} ({top}/root)" in there
        assert absent == there.replace("x.npy", "y.npy")
    assert len(daemon.loader({"source": npy(top / "root/out/x.npy"), "batch": {"size": 1}})) == 1


def test_what_the_daemon_s_own_user_has_listed_stays_hidden(daemon, alice, top):
    (top / "root/images/dog").symlink_to(top / "secret/images/cat")
    source = images(top / "root/images")
    assert len(daemon.loader({"source": source, "batch": {"size": 1}})) == 2
    assert f"root/images/dog: it {REFUSAL}" in alice(source)
    (listing,) = (top / "root/cache/ringfeed/listings").iterdir()
    assert REFUSAL in alice({"kind": "tokens", "path": str(listing), "dtype": "uint8", "length": 8})


def test_a_link_that_is_swapped_in_during_the_run_is_refused(alice, top):
    for n in range(2, 10):
        (top / f"root/images/cat/{n}.jpg").write_text("root")
    assert alice(images(top / "root/images")) == ["root"] * 9
    (top / "root/images/cat/9.jpg").unlink()
    (top / "root/images/cat/9.jpg").symlink_to(top / "secret/images/cat/1.jpg")
    error = alice()
    assert error.startswith("SampleError")
    assert f"cat/9.jpg: it {REFUSAL}" in error
