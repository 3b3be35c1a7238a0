"""SIGHUP, and what it does to the named streams and to their trainers."""

import fcntl
import os
import signal
import subprocess

import numpy as np
import pytest

import ringfeed
from harness import command, wait_until


def stream(name="table", size=2, more=""):
    source = 'source = { kind = "npy", fields.x = "x.npy" }'
    return f"[streams.{name}]\n{source}\nbatch.size = {size}\n{more}\n"


@pytest.fixture
def config(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6000))
    path = tmp_path / "daemon.toml"
    path.write_text(stream())
    return path


def endings(daemon):
    lines = daemon.log.read_text().splitlines()
    return [line for line in lines if " reloaded " in line or "cannot reload" in line]


def reload(daemon):
    """Returns what the reload has logged."""
    count, start = len(endings(daemon)), len(daemon.log.read_text())
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: len(endings(daemon)) > count)
    return daemon.log.read_text()[start:]


def attach(daemon, name="table"):
    return ringfeed.Loader.attach(name, socket=daemon.socket)


def size_of(daemon, name="table"):
    with attach(daemon, name) as loader:
        return next(iter(loader)).count


def test_attach_works_across_a_reload_that_disturbs_no_running_stream(serve, config):
    config.write_text(stream(more="shuffle = true") + stream("old", 3) + stream("same", 4))
    daemon = serve("--config", config, "--workers", 2)
    workers = daemon.worker_pids(2)
    with attach(daemon) as alone:
        expected = [[batch["x"].tolist() for batch in alone] for _ in range(2)]
    with attach(daemon) as changed, attach(daemon, "old") as removed:
        batches = iter(changed)
        first = next(batches)
        wait_until(lambda: len(daemon.status()["trainers"]) == 2)
        ids = [trainer["id"] for trainer in daemon.status()["trainers"]]

        config.write_text(stream(size=5) + stream("new", 7) + stream("same", 4))
        log = reload(daemon)
        assert 'added "new"; changed "table"; removed "old"' in log
        assert 'the stream "table" has trainers (1)' in log
        assert "need a restart" not in log

        assert [batch["x"].tolist() for batch in [first, *batches]] == expected[0]
        assert [batch["x"].tolist() for batch in changed] == expected[1]
        assert [batch.count for batch in removed] == [3] * 2000
        assert [trainer["id"] for trainer in daemon.status()["trainers"]] == ids
    assert [size_of(daemon, name) for name in ["table", "new", "same"]] == [5, 7, 4]
    with pytest.raises(ringfeed.SpecError, match="no such stream"):
        attach(daemon, "old")
    assert daemon.worker_pids(2) == workers
    assert "no stream has changed" in reload(daemon)


def test_a_bad_config_keeps_the_old_one_and_the_log_says_why(serve, config):
    daemon = serve("--config", config, "--workers", 1)
    good = stream(size=9)
    for text, why in [
        (good + "= =", ":5: not valid TOML"),
        (good + stream("b", more="shufle = true"), 'the nearest is "shuffle"'),
        (good + "[daemon]\nworkers = 0", "daemon.workers: expected an integer"),
        (good + '[daemon]\nusers = ["no such one"]', "there is no user"),
        (good + '[daemon]\nmetrics = "9477"', "daemon.metrics: expected an IP address"),
        (good + "\0", "not UTF-8"),
    ]:
        config.write_text(text)
        log = reload(daemon)
        assert f"cannot reload, so nothing has changed: {config}" in log
        assert why in log
    config.unlink()
    assert "cannot read the file" in reload(daemon)
    os.mkfifo(config)
    assert "only a regular file" in reload(daemon)
    assert size_of(daemon) == 2
    config.unlink()
    config.write_text(good)
    assert 'changed "table"' in reload(daemon)
    assert size_of(daemon) == 9


def test_a_config_that_came_through_a_pipe_is_not_read_again_as_empty(serve, config):
    config.write_text(stream().replace("x.npy", str(config.with_name("x.npy"))))
    piped = ["bash", "-c", 'exec "$@" --config <(cat "$0")', config]
    daemon = serve("--workers", 1, wrapper=piped)
    assert "only a regular file" in reload(daemon)
    assert size_of(daemon) == 2


def test_the_log_names_the_keys_that_wait_for_a_restart_until_they_are_changed_back(serve, config):
    config.write_text('[daemon]\nmemory = "64MiB"\n')
    daemon = serve("--config", config, "--workers", 1)
    # Flags override `workers` and `socket`, so a restart would not change those.
    config.write_text(
        '[daemon]\nmemory = "32MiB"\nworkers = 3\nsocket = "/s"\nmax_group = 8\nusers = [7]\n'
        'groups = [7]\nroots = ["."]\nmetrics = "127.0.0.1:0"\n' + stream()
    )
    for _ in range(2):
        assert "restart: memory, max_group, metrics, users, groups, roots\n" in reload(daemon)
    assert (size_of(daemon), daemon.status()["memory"]["budget_bytes"]) == (2, 64 << 20)
    config.write_text(f"[daemon]\nmemory = {64 << 20}\n")
    assert "restart" not in reload(daemon)


def test_names_stay_text_in_the_log_of_a_reload(serve, config):
    config = config.rename(config.with_name("a\n\x1b[2J.toml"))
    daemon = serve("--config", config, "--workers", 1)
    config.write_text(stream(r'"b\"\n\u001b[2J"'))
    log = reload(daemon)
    assert r'a\n\u{1b}[2J.toml: added "b\"\n\u{1b}[2J"' in log
    assert size_of(daemon, 'b"\n\x1b[2J') == 2
    config.write_text(stream(more=r'"b\n\u001b[2J" = 1'))
    assert r"b\n\u{1b}[2J" in reload(daemon)
    assert "\x1b" not in daemon.log.read_text()
    assert all(line[:4].isdigit() for line in daemon.log.read_text().splitlines())


def test_a_config_that_blocks_stops_neither_the_trainers_nor_the_next_reload(serve, config):
    daemon = serve("--config", config, "--workers", 1)
    # While a file is leased, opening it blocks, as on a mount that does not answer.
    with config.open("r+") as leased:
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: fcntl.fcntl(leased, fcntl.F_GETLEASE) != fcntl.F_WRLCK)
        config.unlink()
        config.write_text(stream(size=9))
        daemon.process.send_signal(signal.SIGHUP)
        assert daemon.status()["state"] == "running"
        assert size_of(daemon) in (2, 9)
        wait_until(lambda: len(endings(daemon)) == 2)
        assert "could not be read within 10 s" in endings(daemon)[0]
        assert size_of(daemon) == 9
        assert command("stop", "--socket", daemon.socket).returncode == 0
        assert daemon.process.wait(30) == 0


def test_the_last_of_many_edits_and_signals_counts(serve, config):
    daemon = serve("--config", config, "--workers", 1)
    draft = config.with_name("draft")
    for size in range(3, 201):
        draft.write_text(stream(size=size))
        draft.rename(config)
        daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: size_of(daemon) == 200)
    assert "cannot reload" not in daemon.log.read_text()


def test_nohup_keeps_no_reload_away_and_still_shields_a_daemon_with_no_config(serve, config):
    nohup = ["sh", "-c", 'exec nohup "$@" >/dev/null', "sh"]
    assert "reloaded" in reload(serve("--config", config, "--workers", 1, wrapper=nohup))
    daemon = serve("--workers", 1, wrapper=nohup)
    daemon.process.send_signal(signal.SIGHUP)
    assert len(daemon.worker_pids(1)) == 1
    with pytest.raises(subprocess.TimeoutExpired):
        daemon.process.wait(0.2)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (stream(more="prefetch = 3"), None),
        (stream(size=4), "another spec: batch.size was 2 and is 4"),
        (stream("other"), "no such stream"),
    ],
    ids=["same batches", "changed", "removed"],
)
def test_after_a_restart_a_trainer_gets_its_own_batches_or_an_error(serve, config, text, error):
    daemon = serve("--config", config, "--workers", 1)
    with attach(daemon) as loader:
        batches = iter(loader)
        seen = next(batches)["x"].tolist()
        config.write_text(text)
        reload(daemon)
        daemon.process.terminate()
        daemon.process.wait()
        serve("--config", config, "--workers", 1, socket=daemon.socket)
        rest = (x for batch in batches for x in batch["x"].tolist())
        if error:
            with pytest.raises(ringfeed.SpecError, match=error):
                seen.extend(rest)
            assert loader.state_dict()
        else:
            seen.extend(rest)
            assert len(seen) == 6000
    assert seen == list(range(len(seen)))
