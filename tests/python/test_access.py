"""Who may use a daemon, and for what, shown with other Unix users."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from harness import command, npy_spec
from users import ALICE, BOB, STRANGER, TEAM, Trainer, as_user, command_as, needs_root, plainly_as

pytestmark = needs_root


@pytest.fixture
def folder():
    """Root's, and open for all to read."""
    with tempfile.TemporaryDirectory(prefix="ringfeed-test-", dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def spec(folder):
    (folder / "data").mkdir()
    return npy_spec(folder / "data", {"size": 2}, {"x": np.arange(4)})


@pytest.fixture
def share(serve, folder, spec):
    """Starts a daemon with these keys, and the stream "table"."""

    def start(keys=f"users = [{ALICE}, {BOB}]", socket=folder / "run" / "socket", **options):
        (folder / "daemon.toml").write_text(
            f"[daemon]\nworkers = 1\n{keys}\n[streams.table]\nbatch.size = 2\n"
            'source = { kind = "npy", fields.x = "data/x.npy" }'
        )
        return serve("--config", folder / "daemon.toml", socket=socket, **options)

    return start


@pytest.fixture
def alice():
    with Trainer(ALICE) as trainer:
        yield trainer


@pytest.fixture
def bob():
    with Trainer(BOB) as trainer:
        yield trainer


def load(daemon, spec="table", **options):
    """Code that makes `loader` and reads an epoch."""
    make = "ringfeed.Loader.attach" if isinstance(spec, str) else "ringfeed.Loader"
    return (
        f"loader = {make}({spec!r}, socket='{daemon.socket}', **{options!r})\n"
        "result = [batch['x'].tolist() for batch in loader]"
    )


TABLE = [[0, 1], [2, 3]]


def test_by_default_the_socket_is_closed_and_the_credentials_are_checked_too(share, alice):
    daemon = share("")
    modes = [path.stat().st_mode & 0o777 for path in [daemon.socket.parent, daemon.socket]]
    assert modes == [0o700, 0o600]
    assert f"is closed to uid {ALICE}; a daemon serves other users only if" in alice(load(daemon))
    daemon.socket.chmod(0o666)
    assert f"uid {ALICE} is in neither `users` nor `groups`" in alice(load(daemon))


def test_only_the_listed_users_and_groups_are_served(share):
    umask = ["sh", "-c", 'umask 077 && exec "$@"', "sh"]
    daemon = share(f'users = [{ALICE}, "nobody"]\ngroups = [{TEAM}]', wrapper=umask)
    assert daemon.socket.parent.stat().st_mode & 0o777 == 0o755
    status = ["status", "--socket", daemon.socket]
    assert command_as(ALICE, *status).returncode == 0
    assert command_as(65534, *status).returncode == 0
    assert command_as(BOB, *status, gid=TEAM).returncode == 0
    assert command_as(BOB, *status, groups=[7, TEAM]).returncode == 0
    refused = command_as(STRANGER, *status, groups=[7])
    assert (refused.returncode, refused.stdout) == (1, "")
    assert f"refused the connection: uid {STRANGER} is in neither" in refused.stderr


def test_without_roots_another_user_gets_only_the_named_streams(share, spec, alice):
    daemon = share()
    assert alice(load(daemon)) == TABLE
    assert alice(load(daemon, spec)).startswith(
        "SpecError: source: the daemon is another user's and has no `roots`"
    )
    assert len(daemon.loader(spec)) == 2


def test_with_roots_another_user_s_spec_is_served(share, spec, alice):
    assert alice(load(share(f'users = [{ALICE}]\nroots = ["data"]'), spec)) == TABLE


OWN_WORKERS = """
def sign(sample):
    return {{"x": sample["x"] * 0 + os.getuid()}}
spec = {spec!r} | {{"ops": [{{"op": "python", "fn": sign}}]}}
result = [batch["x"].tolist() for batch in ringfeed.Loader(spec, socket=socket)]

class Uids:
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return os.getuid()
drop_in = ringfeed.DataLoader(Uids(), batch_size=2, num_workers=1, socket=socket)
result += [batch.tolist() for batch in drop_in]
"""


def test_a_trainer_s_own_workers_read_as_its_user_and_need_no_roots(share, spec, alice):
    daemon = share()
    alice(f"socket = '{daemon.socket}'")
    assert alice(OWN_WORKERS.format(spec=spec)) == [[ALICE, ALICE]] * 4
    status = daemon.status()
    assert status["samples_loaded"] >= 8
    assert [worker["busy_seconds"] for worker in status["workers"]] == [0]


def test_users_with_the_same_job_name_do_not_share_a_listing(share, folder, alice, bob):
    daemon = share()
    assert alice(load(daemon, rank=0, world_size=2, job="same")) == [[0, 1]]
    np.save(folder / "data" / "new.npy", np.arange(10, 18))
    (folder / "data" / "new.npy").replace(folder / "data" / "x.npy")
    assert bob(load(daemon, rank=1, world_size=2, job="same")) == [[12, 13], [16, 17]]
    assert "the data has changed" not in daemon.log.read_text()


def memory_of(pid):
    """The inodes of the shared memory that a process has mapped or open."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    opened = [fd for fd in Path(f"/proc/{pid}/fd").iterdir() if "memfd:" in os.readlink(fd)]
    mapped = {int(line.split()[4]) for line in maps if "memfd:ringfeed" in line}
    return mapped | {fd.stat().st_ino for fd in opened}


def test_a_user_sees_and_maps_only_what_is_their_own(share, alice, bob):
    daemon = share()
    assert alice(load(daemon, job="alice's")) == bob(load(daemon, job="bob's")) == TABLE
    status = json.loads(command_as(ALICE, "status", "--json", "--socket", daemon.socket).stdout)
    assert [trainer["job"] for trainer in status["trainers"]] == ["alice's"]
    assert [trainer["job"] for trainer in daemon.status()["trainers"]] == ["alice's", "bob's"]

    # Each has a link and a ring.
    hers, his = memory_of(alice.process.pid), memory_of(bob.process.pid)
    assert (len(hers) >= 2, len(his) >= 2, hers & his) == (True, True, set())

    pid = daemon.process.pid
    links = {fd: os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()}
    rings = [fd for fd, target in links.items() if "ringfeed-ring" in target]
    (page,) = {target for target in links.values() if target.startswith("/dev/shm/")}
    assert len(rings) >= 2
    for path in [page, *rings]:
        peek = subprocess.run([*plainly_as(ALICE), "head", "-c1", path], capture_output=True)
        assert (peek.stdout, b"Permission denied" in peek.stderr) == (b"", True)


def test_another_user_may_not_stop_the_daemon(share):
    daemon = share()
    refused = command_as(ALICE, "stop", "--socket", daemon.socket)
    assert refused.returncode == 1
    assert "only the user that it runs as may stop it" in refused.stderr
    assert daemon.status()["state"] == "running"


def folder_of(uid, path, mode=0o755):
    path.mkdir()
    os.chown(path, uid, uid)
    path.chmod(mode)
    return path


def test_an_ordinary_user_s_daemon_is_trusted_only_where_it_was_given_the_place(
    share, folder, runtime
):
    home = folder_of(BOB, folder / "bob")
    daemon = share("users = [0]", socket=home / "socket", wrapper=as_user(BOB))
    assert len(ringfeed.Loader.attach("table", socket=daemon.socket)) == 2

    public = folder_of(0, folder / "tmp", 0o1777)
    places = [public, folder_of(BOB, public / "taken"), folder_of(ALICE, folder / "alice")]
    places.append(folder_of(BOB, folder / "group", 0o775))
    for place in places:
        os.link(daemon.socket, place / "socket")
    (public / "link").symlink_to(home)
    os.lchown(public / "link", BOB, BOB)
    for place in [*places, public / "link"]:
        with pytest.raises(ringfeed.DaemonError, match=rf"belongs to another user \(uid {BOB}\)"):
            ringfeed.Loader.attach("table", socket=place / "socket")
    for subcommand in ["status", "stop"]:
        assert (
            "belongs to another user" in command(subcommand, "--socket", public / "socket").stderr
        )

    # On the default socket, it is never trusted.
    default = command("status").stderr.removeprefix("ringfeed: no daemon is listening on ").strip()
    runtime.mkdir()
    os.link(daemon.socket, default)
    assert "belongs to another user" in command("status").stderr
    os.unlink(default)


def test_a_default_folder_that_another_user_made_is_refused(runtime, spec):
    folder_of(BOB, runtime, 0o777)
    with pytest.raises(ringfeed.DaemonError, match="its folder belongs to another user"):
        ringfeed.Loader(spec)
    assert "its folder belongs to another user" in command("serve").stderr
    assert list(runtime.iterdir()) == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('users = ["no such name"]', ':2: daemon.users[0]: there is no user "no such name"'),
        ("groups = [-1]", ":2: daemon.groups[0]: expected a name or a number, found -1"),
        ('roots = ["absent"]', "absent: No such file"),
        ('roots = ["daemon.toml"]', "daemon.toml: not a directory"),
        ("users = [7]", "needs a socket that they can reach"),
    ],
)
def test_a_mistake_in_the_access_keys_is_named(folder, keys, message):
    (folder / "daemon.toml").write_text(f"[daemon]\n{keys}")
    done = command("serve", "--config", folder / "daemon.toml")
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr


def test_another_user_has_lower_limits(share, spec, alice):
    daemon = share(f'users = [{ALICE}]\nroots = ["data"]')
    long = spec | {"ops": ["x" * (2 << 20)]}
    assert "2.0 MiB as JSON, and may have at most 1.0 MiB" in alice(load(daemon, long))
    alice(f"socket, kept = '{daemon.socket}', []")
    many = "while True: kept.append(ringfeed.Loader.attach('table', socket=socket))"
    assert "this user has 256 loaders, which is the limit for one" in alice(many)
    assert alice("result = len(kept)") == 256
    assert len(daemon.loader(spec)) == 2
