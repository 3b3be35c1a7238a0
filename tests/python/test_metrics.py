"""Prometheus metrics, fetched over loopback."""

import contextlib
import http.client
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from harness import command, npy_spec, wait_until

ANY_PORT = "127.0.0.1:0"
ODD = 'a"} 1\n\x1b[2J\\'
REQUEST = b"GET /metrics HTTP/1.1\r\n\r\n"

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


@pytest.fixture
def spec(tmp_path):
    return npy_spec(tmp_path, {"size": 4, "last": "drop"}, {"x": np.arange(402)})


def address(daemon):
    return "127.0.0.1", int(re.search(r"http://127.0.0.1:(\d+)/metrics", daemon.log.read_text())[1])


def scrape(daemon):
    with contextlib.closing(http.client.HTTPConnection(*address(daemon), timeout=30)) as client:
        client.request("GET", "/metrics")
        response = client.getresponse()
        assert response.status == 200
        assert response.getheader("Content-Type").startswith("text/plain; version=0.0.4")
        return response.read().decode()


def series(daemon):
    lines = [line.rsplit(" ", 1) for line in scrape(daemon).splitlines() if line[0] != "#"]
    assert len(dict(lines)) == len(lines)
    return {key.removeprefix("ringfeed_"): float(value) for key, value in lines}


def values(found, name):
    return [value for key, value in found.items() if key.partition("{")[0] == name]


def ports(pid):
    """How many TCP sockets a process has."""
    links = set()
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(fd))
    rows = [
        row for table in Path("/proc/net").glob("tcp*") for row in table.read_text().split("\n")
    ]
    return len(links & {f"socket:[{row.split()[9]}]" for row in rows if row})


def test_metrics_are_off_unless_asked_for_and_workers_never_get_the_port(daemon, serve, tmp_path):
    assert ports(daemon.process.pid) == 0
    (tmp_path / "daemon.toml").write_text('[daemon]\nmetrics = "localhost:0"')
    asked = serve("--config", tmp_path / "daemon.toml", "--workers", 1)
    assert [ports(pid) for pid in [asked.process.pid, *asked.worker_pids(1)]] == [1, 0]
    assert series(asked)["workers"] == 1


def test_metrics_agree_with_the_status_and_no_counter_falls(serve, spec):
    daemon = serve("--metrics", ANY_PORT, "--workers", 2, "--memory", "64MiB")
    pages = []
    with daemon.loader(spec) as one, daemon.loader(spec) as two:
        for loader in [one, two, one]:
            list(loader)
            pages.append(series(daemon))

        def at_rest():
            before, found, after = daemon.status(), series(daemon), daemon.status()
            sent = [[t["samples_sent"] for t in s["trainers"]] for s in [before, after]]
            same = sent[0] == sent[1] and before["samples_loaded"] == after["samples_loaded"]
            return same and (found, after)

        found, status = wait_until(at_rest)
        trainers = status["trainers"]
        assert values(found, "trainer_samples_total") == [t["samples_sent"] for t in trainers]
        assert values(found, "trainer_batches_total") == [t["samples_sent"] / 4 for t in trainers]
        assert found["samples_loaded_total"] == status["samples_loaded"] >= 1200
        assert sum(values(found, "worker_samples_loaded_total")) == status["samples_loaded"]
        assert sum(values(found, "feed_samples_loaded_total")) == status["samples_loaded"]
        assert sum(values(found, "trainer_dropped_samples_total")) >= 6
        assert (found["trainers"], found["memory_budget_bytes"]) == (2, 64 << 20)
    os.kill(daemon.worker_pids(2)[0], signal.SIGKILL)
    wait_until(lambda: daemon.status()["trainers"] == [])
    pages += [found, series(daemon)]
    assert values(pages[-1], "trainer_info") == []
    for earlier, later in itertools.pairwise(pages):
        counters = [key for key in earlier.keys() & later.keys() if "_total" in key]
        assert counters
        assert all(earlier[key] <= later[key] for key in counters)


@needs_promtool
def test_promtool_accepts_the_metrics_whatever_the_names(serve, spec, tmp_path):
    config = tmp_path / "daemon.toml"
    source = '{ kind = "npy", fields.x = "x.npy" }'
    config.write_text(f"[streams.{json.dumps(ODD)}]\nsource = {source}\nbatch.size = 4")
    daemon = serve("--config", config, "--metrics", ANY_PORT, "--workers", 1)
    with ringfeed.Loader.attach(ODD, job=ODD, socket=daemon.socket) as odd, daemon.loader(spec):
        list(odd)
        text = scrape(daemon)
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=text.encode(), capture_output=True
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")
    for label in ["stream", "job_name"]:
        assert label + r'="a\"} 1\\n\\u{1b}[2J\\"' in text
    assert "\x1b" not in text


@needs_promtool
def test_the_manual_s_queries_are_valid_and_it_lists_every_metric(serve, spec, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    queries = re.findall(r"^[^#\n].*", manual.split("```promql")[1].split("```")[0], re.MULTILINE)
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "manual", "rules": rules}]}))
    done = subprocess.run(["promtool", "check", "rules", tmp_path / "rules"], capture_output=True)
    assert (done.returncode, len(queries) > 3) == (0, True), done
    listed = set(re.findall(r"`(\w+)`", manual))
    assert set(re.findall(r"ringfeed_(\w+)", " ".join(queries))) <= listed
    daemon = serve("--metrics", ANY_PORT, "--workers", 1)
    with daemon.loader(spec):
        assert set(re.findall(r"# TYPE ringfeed_(\w+)", scrape(daemon))) <= listed


def test_a_failed_reload_shows_until_one_succeeds(serve, tmp_path):
    config = tmp_path / "daemon.toml"
    config.touch()
    daemon = serve("--config", config, "--metrics", ANY_PORT, "--workers", 1)
    assert series(daemon)["reload_failed"] == 0
    for text, failed in [("[", 1), ("", 0)]:
        config.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda failed=failed: series(daemon)["reload_failed"] == failed)


def test_a_bad_request_gets_its_status_and_a_slow_one_its_page(serve):
    daemon = serve("--metrics", ANY_PORT, "--workers", 1)
    for parts, code in [
        ([b"GET / HTTP/1.1\r\n\r\n"], b"404"),
        ([b"POST /metrics HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\nab"], b"405"),
        ([b"\xff\x00\n\n"], b"400"),
        ([b"GET /metrics HTTP/1.1\r\nA: " + b"a" * 20_000], b"431"),
        ([b"GET /metrics?a=b HTTP/1.0\n\n"], b"200"),
        ([bytes([byte]) for byte in REQUEST], b"200"),
    ]:
        with socket.create_connection(address(daemon), 30) as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for part in parts:
                client.sendall(part)
            client.shutdown(socket.SHUT_WR)
            with client.makefile("rb") as response:
                assert response.read().split()[1] == code


def test_silent_and_endless_clients_are_bounded_and_stall_nobody(serve, spec):
    daemon = serve("--metrics", ANY_PORT, "--workers", 1)
    with contextlib.ExitStack() as stack:
        for number in range(100):
            client = stack.enter_context(socket.create_connection(address(daemon), 30))
            client.sendall([b"", REQUEST[:9], REQUEST][number % 3])
        with daemon.loader(spec) as loader:
            assert sum(batch.count for batch in loader) == 400
        assert series(daemon)["samples_loaded_total"] >= 400
        assert 1 < ports(daemon.process.pid) <= 33
        endless = stack.enter_context(socket.create_connection(address(daemon), 30))
        with pytest.raises(ConnectionError):
            endless.sendall(bytes(256 << 20))
        wait_until(lambda: ports(daemon.process.pid) == 1)


def test_a_second_daemon_is_told_of_the_socket_or_the_port_and_leaves_the_first_alone(
    serve, runtime
):
    daemon = serve("--metrics", ANY_PORT, "--workers", 1)
    taken, free = "{}:{}".format(*address(daemon)), runtime.with_name("free")
    in_use = f"cannot listen on {daemon.socket}: the socket is in use by a running daemon"
    for flags, why in [
        (["--socket", daemon.socket], in_use),
        (["--socket", daemon.socket, "--metrics", taken], in_use),
        (["--socket", free, "--metrics", taken], f"cannot serve metrics on {taken}: Address"),
    ]:
        done = command("serve", *flags)
        assert (done.returncode, why in done.stderr) == (1, True), done.stderr
    assert not free.exists()
    assert daemon.status()["pid"] == daemon.process.pid
    scrape(daemon)
    assert command("stop", "--socket", daemon.socket).returncode == 0
    assert series(serve("--metrics", taken, "--workers", 1))["trainers"] == 0


@pytest.mark.parametrize("text", ["9477", ":9477", "127.0.0.1", "127.0.0.1:65536", ""])
def test_an_address_needs_a_host_and_a_port(text):
    done = command("serve", "--metrics", text)
    assert (done.returncode, "such as 127.0.0.1:9477" in done.stderr) == (2, True)
