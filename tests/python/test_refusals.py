"""Bad specs, bad sockets and bad peers each get a clear error."""

import socket as sockets
import struct
import threading

import numpy as np
import pytest

import ringfeed
from harness import command, npy_spec, wait_until

JOB = """\
[streams.train]
source = { kind = "npy", fields = { x = "x.npy" } }
shuffle = true
ops = [
  { op = "cast", dtype = "float32" },
]

[streams.train.batch]
size = 2
"""


@pytest.fixture
def spec(tmp_path):
    return npy_spec(tmp_path, {"size": 2}, {"x": np.arange(4, dtype=np.uint8)})


@pytest.mark.usefixtures("spec")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shuffle", "shufle", '3: shufle: unknown key; the nearest is "shuffle"'),
        ("size", "sise", '9: batch.sise: unknown key; the nearest is "size"'),
        ("size = 2", "size = 0", "9: batch.size: expected an integer from 1"),
        ("size = 2", "", "8: batch.size: this key is required"),
        ("size = 2", "size = 2\npad.z = 1", '10: batch.pad.z: no such field; the nearest is "x"'),
        ("true", '"yes"', '3: shuffle: expected true or false, found "yes"'),
        ("true", "True", "3: not valid TOML"),
        ("fields", "feilds", '2: source.feilds: unknown key; the nearest is "fields"'),
        ('"npy"', '"numpy"', '2: source.kind: unknown value "numpy"; the nearest is "npy"'),
        ('"cast"', '"casts"', '5: ops[0].op: unknown value "casts"; the nearest is "cast"'),
        ("dtype", "type", '5: ops[0].type: unknown key; the nearest is "dtype"'),
        (
            "streams.train",
            "streams.training",
            '1: streams.train: no such stream; the nearest is "t',
        ),
        ("streams", "stream", '1: stream: unknown key; the nearest is "streams"'),
    ],
)
def test_a_spec_error_names_the_key_its_line_and_the_nearest_key(
    daemon, tmp_path, old, new, message
):
    job = tmp_path / "job.toml"
    job.write_text(JOB.replace(old, new))
    with pytest.raises(ringfeed.SpecError) as refusal:
        ringfeed.Loader.from_file(job, "train", socket=daemon.socket)
    assert str(refusal.value).startswith(f"{job}:{message}")


@pytest.mark.usefixtures("spec")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_file_as_windows_saves_it_reads_like_a_clean_one(daemon, tmp_path, encoding):
    job = tmp_path / "job.toml"
    job.write_text(f"# café\n{JOB}", encoding, newline="\r\n")
    assert len(ringfeed.Loader.from_file(job, socket=daemon.socket)) == 2
    job.write_text(JOB.replace("= true", "=\u00a0true"), encoding)
    with pytest.raises(ringfeed.SpecError, match=r"job\.toml:3: .* the character U\+00A0"):
        ringfeed.Loader.from_file(job, socket=daemon.socket)
    job.write_text(f"\n# café\n{JOB}", "cp1252")
    with pytest.raises(ringfeed.SpecError, match=r"job\.toml:2: the text is not UTF-8"):
        ringfeed.Loader.from_file(job, socket=daemon.socket)


def test_mistakes_in_a_dict_or_in_the_arguments_are_named(loader, spec):
    endless = {}
    endless["size"] = endless
    for wrong, options, message in [
        ({"batch": {"size": 2, "pad": {"x": -1}}}, {}, "batch.pad.x: -1 does not fit .* uint8"),
        ({"batch": {"size": 2.5}}, {}, "batch.size: expected an integer"),
        ({"batch": endless}, {}, "nested at most"),
        ({"ops": [len]}, {}, r"ops\[0\]: expected a string"),
        ({"\x1b[2J": 1}, {}, r"\\u\{1b\}\[2J: unknown key"),
        ({}, {"rank": 1}, "together"),
        ({}, {"rank": 2, "world_size": 2}, r"rank \(2\) must be less than world_size \(2\)"),
        ({}, {"rank": -1, "world_size": 2}, "rank must be from 0"),
    ]:
        with pytest.raises(ringfeed.SpecError, match=message):
            loader({**spec, **wrong}, **options)


def test_a_mistake_in_the_daemon_s_config_shows_its_line(serve, tmp_path):
    config = tmp_path / "daemon.toml"
    for text, message in [
        ("[daemon]\nworker = 2", ':2: daemon.worker: unknown key; the nearest is "workers"'),
        ('[daemon]\n\nmemory = "lots"', ":3: daemon.memory: expected a size"),
        (JOB.replace("size", "sise"), ":9: batch.sise"),
    ]:
        config.write_text(text)
        done = command("serve", "--config", config, "--socket", tmp_path / "s")
        assert (done.returncode, f"{config}{message}" in done.stderr) == (1, True), done.stderr
    config.write_text(JOB)
    daemon = serve("--config", config)
    with pytest.raises(ringfeed.SpecError, match=r"daemon\.toml:2: source\.fields\.x: .*x\.npy"):
        ringfeed.Loader.attach("train", socket=daemon.socket)
    with pytest.raises(ringfeed.SpecError, match='the nearest is "train"'):
        ringfeed.Loader.attach("trian", socket=daemon.socket)


def test_a_missing_daemon_is_waited_for_and_then_named(serve, daemon, spec):
    path = daemon.socket.with_name("later")
    with pytest.raises(ringfeed.DaemonError, match=f"no daemon is listening on {path}; start one"):
        ringfeed.Loader(spec, socket=path, timeout=0.05)
    for subcommand in ["status", "stop"]:
        done = command(subcommand, "--socket", path)
        assert (done.returncode, done.stderr) == (
            1,
            f"ringfeed: no daemon is listening on {path}\n",
        )
    starter = threading.Timer(0.2, lambda: serve(socket=path))
    starter.start()
    assert len(ringfeed.Loader(spec, socket=path)) == 2
    starter.join()


def test_a_socket_in_use_or_too_long_or_not_a_socket_is_refused(daemon, spec):
    precious = daemon.socket.with_name("precious")
    precious.write_text("data")
    long = "/tmp/" + "x" * 103
    for path, message in [
        (daemon.socket, "in use"),
        (precious, "not a socket"),
        (long, "too long"),
    ]:
        done = command("serve", "--socket", path)
        assert (done.returncode, message in done.stderr) == (1, True), done.stderr
    assert (precious.read_text(), daemon.status()["state"]) == ("data", "running")
    with pytest.raises(ringfeed.DaemonError, match="too long: it has 108 bytes"):
        ringfeed.Loader(spec, socket=long)


PROTOCOL = 3


def frame(version, body=b"", length=None):
    return struct.pack("<4sHHI", b"RNGF", version, 0, length or len(body)) + body


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (frame(99), f"speaks protocol version 99 and this end version {PROTOCOL}"),
        (b"HTTP/1.1", "not speak"),
    ],
)
def test_a_daemon_of_another_version_is_named(daemon, spec, answer, message):
    path = daemon.socket.with_name(f"mock{len(answer)}")
    with sockets.socket(sockets.AF_UNIX) as mock:
        mock.bind(str(path))
        mock.listen()

        def reply():
            for _ in range(2):
                with mock.accept()[0] as peer:
                    peer.sendall(answer)

        thread = threading.Thread(target=reply)
        thread.start()
        with pytest.raises(ringfeed.DaemonError, match=message):
            ringfeed.Loader(spec, socket=path)
        assert message in command("status", "--socket", path).stderr
        thread.join()


@pytest.mark.parametrize(
    ("junk", "logged"),
    [
        (frame(99), "protocol version 99"),
        (b"GET / HTTP/1.1\r\n", "does not speak"),
        (frame(PROTOCOL, length=1 << 31), "over the limit"),
        (frame(PROTOCOL, b"\xff" * 40), "malformed"),
        (frame(PROTOCOL, struct.pack("<QIQQ", 0, 3, 5, 5)), "it has no stream"),
    ],
)
def test_a_peer_that_sends_junk_is_cut_off_and_told_the_version(daemon, loader, spec, junk, logged):
    batches = loader(spec)
    with sockets.socket(sockets.AF_UNIX) as peer:
        peer.connect(str(daemon.socket))
        peer.sendall(junk)
        assert peer.makefile("rb").read().startswith(frame(PROTOCOL)[:6])
    wait_until(lambda: logged in daemon.log.read_text())
    assert len(list(batches)) == 2
