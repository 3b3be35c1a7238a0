"""`ringfeed check`: every fault in one run, and figures that a real epoch bears out."""

import functools
import gzip
import http.server
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from harness import is_alive, wait_until
from jobs import COMMAND, documents, job, numbers, picture, pictures, run, shard, tone
from servers import Server, running

DECODE = [{"op": "decode_image"}]
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}


def check(*args, **options):
    """The exit code, and for each heading the lines under each label."""
    done, report = run("check", *args, **options), {}
    for line in done.stdout.splitlines():
        if line.startswith("  "):
            label, text = line.split(maxsplit=1)
            report[next(reversed(report))].setdefault(label, []).append(text)
        else:
            report[line.removeprefix("stream ")] = {}
    assert report, done.stderr
    return done.returncode, report


def assert_lines(lines, *patterns):
    assert len(lines) == len(patterns), lines
    for line, pattern in zip(lines, patterns, strict=True):
        assert re.search(pattern, line), (pattern, lines)


def test_planted_faults_are_all_listed_in_one_run(tmp_path):
    folder = pictures(tmp_path, 40)
    (tmp_path / "pets/cat/003.png").write_bytes(picture(3, kind="JPEG")[:-200])
    (tmp_path / "pets/cat/004.png").write_bytes(b"")
    (tmp_path / "pets/dog/\x1b[2J.png").write_bytes(b"no image")
    (tmp_path / "pets/dog/039.png").unlink()
    (tmp_path / "pets/dog/039.png").symlink_to("gone")
    (tmp_path / "pets/dog/README.txt").touch()

    members = {f"{n}.{kind}": data for n in range(9) for kind, data in members_of(n).items()}
    shard(tmp_path / "0.tar", {**members, "2.png": b"junk", "7.cls": b"seven"})
    shard(tmp_path / "1.tar.gz", {name: data for name, data in members.items() if name != "5.cls"})
    shard(tmp_path / "2.tar.gz", members)
    (tmp_path / "2.tar.gz").write_bytes((tmp_path / "2.tar.gz").read_bytes()[:-900])
    (tmp_path / "3.tar").write_bytes(b"no archive" * 200)
    tars = {"kind": "tar", "path": "?.tar*"}

    lengths = [5] * 30
    lengths[2] = lengths[17] = 99
    batch = {"size": 4}
    code, report = check(
        job(
            tmp_path,
            {"memory": "lots"},
            absent={"source": {"kind": "tar", "path": "none/*.tar"}, "batch": batch},
            folder={"source": folder, "ops": DECODE, "shuffle": True, "batch": batch},
            tars={"source": tars, "ops": DECODE, "on_error": "skip", "batch": batch},
            packed={"source": documents(tmp_path, lengths), "batch": {"size": 2, "pack": 16}},
            sound={"source": numbers(tmp_path, 10), "batch": batch},
        )
    )
    assert code == 1
    assert_lines(report["daemon"]["fault"], r"job\.toml:2: daemon\.memory: expected a size")
    assert_lines(report["absent"]["fault"], r"job\.toml:4: source\.path: .*none/\*\.tar")
    assert_lines(
        report["folder"]["fault"],
        r"cat/003\.png",
        r"cat/004\.png",
        r"dog/\\u\{1b\}\[2J\.png",
        r"dog/039\.png: it is a link to nothing",
    )
    assert "README.txt" in report["folder"]["warning"][0]
    assert_lines(
        report["tars"]["fault"],
        r"cannot load .*2\.tar\.gz",
        r"cannot load .*3\.tar",
        r"\b2\b.* of .*0\.tar",
        r"7\.cls.*0\.tar|0\.tar.*7\.cls",
        r"\b5\b.*1\.tar\.gz.*cls",
    )
    assert_lines(report["packed"]["fault"], "sample 2 has length 99", "sample 17 has length 99")
    assert "fault" not in report["sound"]
    assert report["sound"]["steps"] == ["3 in an epoch on one rank"]


def test_faults_in_text_and_audio_name_their_lines(tmp_path):
    for name in ["good", "cut"]:
        tone(tmp_path / f"{name}.wav", 440)
    os.truncate(tmp_path / "cut.wav", 30)
    lines = [json.dumps({"path": f"{name}.wav"}) for name in ["good", "cut", "good", "gone"]]
    (tmp_path / "0.jsonl").write_text("\n".join(lines))
    (tmp_path / "1.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode())[:-12])
    (tmp_path / "2.jsonl").write_text(
        f'{lines[0]}\n\n{{"path": "good.wav"\n{lines[0]}\n{{"path": 7}}'
    )
    (tmp_path / "0.csv").write_text("a,b\n1,x\n2\n3,y\n4,y,z\n")
    ops = [{"op": "load_file", "field": "path", "output": "audio"}, {"op": "decode_audio"}]
    code, report = check(
        job(
            tmp_path,
            speech={
                "source": {"kind": "jsonl", "path": "?.jsonl*"},
                "ops": ops,
                "batch": {"max_elements": 9999},
            },
            table={"source": {"kind": "csv", "path": "0.csv"}, "batch": {"size": 2}},
        )
    )
    assert code == 1
    assert_lines(
        report["speech"]["fault"],
        r"cannot load .*1\.jsonl\.gz",
        r"line 2 of .*0\.jsonl",
        r"(?=.*gone\.wav).*line 4 of .*0\.jsonl",
        r"line 3 of .*2\.jsonl",
        r"line 5 of .*2\.jsonl",
    )
    assert_lines(report["table"]["fault"], r"line 3 of .*0\.csv", r"line 5 of .*0\.csv")


def test_remote_files_are_read_and_a_missing_one_is_named(tmp_path):
    pictures(tmp_path, 40)
    paths = sorted(path.relative_to(tmp_path) for path in tmp_path.glob("pets/*/*"))
    (tmp_path / "list.txt").write_text("\n".join(map(str, paths)))
    (tmp_path / paths[7]).unlink()
    (tmp_path / paths[33]).write_bytes(b"junk")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with running(Server(handler)) as server:
        source = {"kind": "lines", "path": f"{server.endpoint}/list.txt"}
        spec = {"source": source, "ops": [{"op": "load_file"}, *DECODE], "batch": {"size": 4}}
        faults = check(job(tmp_path, train=spec))[1]["train"]["fault"]
    assert_lines(faults, r"(?=.*cat/007\.png).*line 8 of", "line 34 of")


def test_a_server_that_keeps_failing_is_given_up(tmp_path, monkeypatch):
    class Failing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(0.05)
            self.send_error(503)

    monkeypatch.setenv("RINGFEED_RETRY_SECONDS", "0.3")
    with running(Server(Failing)) as server:
        (tmp_path / "list.txt").write_text("".join(f"{server.endpoint}/{n}\n" for n in range(9999)))
        source = {"kind": "lines", "path": "list.txt"}
        spec = {"source": source, "ops": [{"op": "load_file"}], "batch": {"size": 4}}
        done = run("check", job(tmp_path, train=spec))
    assert done.returncode == 1
    assert "gave up after 16 slow reads in a row had failed" in done.stdout


@pytest.mark.parametrize(
    "line",
    [
        'source = "URL"',
        "source = { kind = 'lines', path = URL }",
        "source = { kind = 'lines', path = ' URL' }",
    ],
)
def test_a_slip_in_a_spec_shows_no_secret(tmp_path, line):
    line = line.replace("URL", "https://me:secret@127.0.0.1:1/a.txt?key=secret")
    (tmp_path / "job.toml").write_text(f"[streams.train]\nbatch.size = 1\n{line}\n")
    done = run("check", tmp_path / "job.toml")
    said = done.stdout + done.stderr
    assert (done.returncode, "job.toml:3" in said, "secret" in said) == (1, True, False)


def members_of(number):
    return {"png": picture(number), "cls": str(number).encode()}


def test_a_slip_in_the_spec_hides_no_fault_in_the_data(tmp_path):
    folder = pictures(tmp_path, 8)
    (tmp_path / "pets/dog/006.png").write_bytes(b"")
    plain = {"source": folder, "ops": DECODE, "batch": {"size": 2}}
    joined = {
        "kind": "concat",
        "sources": [{**folder, "path": "a"}, folder, {**folder, "path": "b"}],
    }
    code, report = check(
        job(
            tmp_path,
            key={**plain, "shufle": True, "select": [{"view": "splat"}]},
            op={**plain, "ops": [*DECODE, {"op": "resise"}]},
            batch={**plain, "batch": {"size": 2, "pad": {"imag": 0}}},
            joined={**plain, "source": joined},
        )
    )
    bad = r"dog/006\.png"
    assert code == 1
    assert_lines(report["key"]["fault"], ":5: shufle: unknown key", r":6: select\[0\]", bad)
    assert_lines(report["op"]["fault"], r'ops\[1\]\.op: unknown value "resise"', bad)
    assert report["op"]["unchecked"] == ["ops[1] and later", "the batches"]
    assert_lines(report["batch"]["fault"], r"batch\.pad\.imag", bad)
    assert_lines(report["joined"]["fault"], r"sources\[0\].*/a\b", bad, r"sources\[2\].*/b\b")


def test_only_the_named_stream_and_the_samples_that_it_selects_are_read(tmp_path):
    folder = pictures(tmp_path, 10)
    (tmp_path / "pets/dog/009.png").write_bytes(b"")
    halves = {
        name: {
            "source": folder,
            "select": [{"view": "split", "fraction": 0.8, "part": part}],
            "ops": DECODE,
            "batch": {"size": 2},
        }
        for part, name in enumerate(["train", "val"])
    }
    code, report = check(job(tmp_path, **halves), "train")
    assert (code, list(report)) == (0, ["train", "no fault"])
    assert report["train"]["samples"] == ["8, selected from 10"]
    assert report["train"]["field"] == ["image: uint8 [16, 24, 3]", "label: int64 []"]
    assert report["train"]["classes"] == ["2: cat, dog"]
    assert_lines(check(tmp_path / "job.toml", "val")[1]["val"]["fault"], r"009\.png")
    done = run("check", tmp_path / "job.toml", "trian")
    assert (done.returncode, 'the nearest is "train"' in done.stderr) == (1, True)


def figure_streams(folder):
    text = documents(folder, np.random.default_rng(0).integers(1, 200, 900))
    mix = {"kind": "mix", "sources": [numbers(folder, 50), numbers(folder, 9, "y")]}
    common = {"source": text, "shuffle": True}
    short = [{"op": "filter", "max_length": 150}]
    budget = {"max_elements": 1500, "window": 300}
    return {
        "fixed": {**common, "batch": {"size": 64, "last": "drop"}},
        "dynamic": {**common, "ops": short, "batch": budget},
        "on_load": {**common, "ops": short, "batch": {**budget, "lengths": "on_load"}},
        "packed": {
            **common,
            "batch": {"size": 8, "pack": 128, "overlong": "split", "format": "hf"},
        },
        "chunks": {**common, "steps_per_epoch": 9, "batch": {"size": 21, "sizes": [4, 16]}},
        "mix": {"source": mix, "batch": {"size": 8, "last": "pad"}},
        "images": {
            "source": pictures(folder, 30, lambda number: (40 + 3 * number, 90 - number)),
            "shuffle": True,
            "ops": DECODE,
            "batch": {"size": 8},
        },
    }


def test_the_figures_are_those_of_a_real_epoch(daemon, tmp_path):
    streams = figure_streams(tmp_path)
    code, report = check(job(tmp_path, **streams))
    assert code == 0
    for name in streams:
        with ringfeed.Loader.from_file(tmp_path / "job.toml", name, socket=daemon.socket) as loader:
            steps, stats = sum(batch.last_chunk for batch in loader), loader.stats()
        reasons = ", ".join(f"{n} {reason}" for reason, n in stats["dropped_by"].items() if n)
        assert report[name]["steps"] == [f"{steps} in an epoch on one rank"], name
        assert report[name]["dropped"] == [f"{stats['dropped']}: {reasons}".strip(": ")], name
        assert report[name]["padding"] == [f"{stats['padding_share']:.1%}"], name
    assert report["images"]["field"][0] == "image: uint8 [61 to 90, 40 to 127, 3]"


@pytest.mark.parametrize("ops", [[], [{"op": "resize", "size": [200, 200]}]])
def test_the_least_memory_is_what_the_epoch_needs(serve, tmp_path, ops):
    folder = pictures(tmp_path, 12, lambda number: (150 + 5 * number, 180))
    spec = {"source": folder, "ops": DECODE + ops, "batch": {"size": 6}}
    line = check(job(tmp_path, train=spec))[1]["train"]["memory"][0]
    number, unit = re.match(r"at least ([\d.]+) (\w+)", line).groups()
    least = float(number) * UNITS[unit]

    file = job(tmp_path, {"memory": int(least * 1.1)}, train=spec)
    assert len(list(ringfeed.Loader.from_file(file, socket=serve("--config", file).socket))) == 2
    file = job(tmp_path, {"memory": int(least * 0.9)}, train=spec)
    assert_lines(check(file)[1]["train"]["fault"], "needs at least .* of shared memory")
    with pytest.raises(ringfeed.DaemonError, match="needs at least"):
        list(ringfeed.Loader.from_file(file, socket=serve("--config", file).socket))


def test_sizes_that_are_wrong_are_named(tmp_path):
    sizes = np.tile([16, 24, 3], (12, 1))
    sizes[[3, 4], 0] = 17
    np.save(tmp_path / "sizes.npy", sizes)
    source = {**pictures(tmp_path, 12), "sizes": "sizes.npy"}
    spec = {"source": source, "ops": DECODE, "batch": {"max_elements": 9999}}
    faults = check(job(tmp_path, train=spec))[1]["train"]["fault"]
    assert_lines(faults, r"003\.png: .*but \[17, 24, 3\]", r"004\.png: .*but \[17, 24, 3\]")


def test_the_indexes_are_left_in_the_cache(tmp_path):
    shard(tmp_path / "0.tar", {f"{n}.png": picture(n) for n in range(5)})
    source = {"kind": "tar", "path": "0.tar"}
    file = job(tmp_path, train={"source": source, "ops": DECODE, "batch": {"max_elements": 9999}})
    assert check(file, env={**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")})[0] == 0
    cached = {path.parent.name for path in (tmp_path / "cache").rglob("*") if path.is_file()}
    assert cached == {"indexes", "lengths"}


STEPS = """
import os, resource, time

def troubled(sample):
    x = int(sample["x"])
    if x == 20:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    if x == 30:
        open("/no/such/file")
    if x == 40:
        time.sleep(100)
    return {"x": 1 // (x - 10)} if x % 7 else None

def logged(sample):
    with open("log", "a") as log:
        log.write(f"{os.getpid()} {sample['x']}\\n")
    return sample

def stuck(sample):
    if sample["x"]:
        logged(sample)
        time.sleep(0.2)
    return sample
"""


def with_step(folder, name, count, **keys):
    (folder / "steps.py").write_text(STEPS)
    ops = [{"op": "python", "fn": f"steps:{name}", "workers": 2}]
    spec = {"source": numbers(folder, count), "ops": ops, "batch": {"size": 4}, **keys}
    return job(folder, train=spec)


def test_a_python_op_may_raise_crash_and_hang(tmp_path):
    code, report = check(with_step(tmp_path, "troubled", 50, hang_seconds=0.3))
    assert code == 1
    assert_lines(
        report["train"]["fault"],
        "ZeroDivisionError.*sample 10",
        r"row 20 of .*x\.npy: 3 workers died .* SIGABRT",
        "FileNotFoundError.*sample 30",
        r"row 40 of .*: 3 workers died .* hung for 0\.3 s",
    )
    assert report["train"]["dropped"] == ["8: 8 filtered"]


# The fixture may have to build all the dependencies.
@pytest.mark.timeout(120, func_only=True)
def test_a_command_s_own_workers_are_used(examples, tmp_path):
    def stream(*command, **args):
        source = {"kind": "command", "command": list(command), "args": {"len": 30, **args}}
        return {"source": source, "batch": {"size": 4}}

    faulty = examples["faulty"]
    file = job(
        tmp_path,
        absent=stream("./absent"),
        aborts=stream(faulty, fault=["abort", 17]),
        sound=stream(faulty, ragged=True),
    )
    report = check(file)[1]
    assert_lines(report["absent"]["fault"], r"job\.toml:2: source\.command: .* cannot be run")
    assert_lines(report["aborts"]["fault"], "sample 17: 3 workers died .* SIGABRT")
    assert "fault" not in report["sound"]
    assert report["sound"]["field"] == ["x: int32 [1 to 7]", "odd: bool []"]
    assert "sample 9\n  x: [3] 90 91 92\n" in run("peek", file, "sound", "--step", 2).stdout


def test_a_shuffled_stream_is_read_once_in_source_order(tmp_path):
    assert check(with_step(tmp_path, "logged", 3000, shuffle=True), cwd=tmp_path)[0] == 0
    # The first call finds the fields.
    calls = np.loadtxt(tmp_path / "log", int)[1:]
    assert sorted(calls[:, 1]) == list(range(3000))
    jumps = sum((np.diff(calls[calls[:, 0] == pid, 1]) != 1).sum() for pid in set(calls[:, 0]))
    assert jumps < 30


def test_a_built_in_worker_that_dies_is_replaced(tmp_path):
    spec = {"source": pictures(tmp_path, 20), "ops": DECODE, "batch": {"size": 4}}
    # The first to index and the first to read die as they start.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'worker' in sys.orig_argv:\n"
        "    log = open('starts', 'ab', buffering=0)\n"
        "    if log.write(b'.') and log.tell() in (1, 4):\n"
        "        os.kill(os.getpid(), 9)\n"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    code, report = check(
        job(tmp_path, train=spec), cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}
    )
    assert (code, report["train"]["steps"]) == (0, ["5 in an epoch on one rank"])
    assert (tmp_path / "starts").stat().st_size >= 5


def test_a_killed_check_leaves_no_process(tmp_path):
    def family(pid):
        tasks = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for task in tasks for child in task.read_text().split()]
        return children + [later for child in children for later in family(child)]

    words = [*COMMAND, "check", with_step(tmp_path, "stuck", 9999)]
    with subprocess.Popen(words, cwd=tmp_path) as process:
        wait_until((tmp_path / "log").exists)
        others = family(process.pid)
        process.send_signal(signal.SIGKILL)
    assert len(others) >= 2
    wait_until(lambda: not any(map(is_alive, others)))


@pytest.mark.parametrize(
    ("encoding", "newline", "cause"),
    [
        ("utf-8-sig", "\n", None),
        ("utf-16", "\r\n", None),
        ("utf-16-be with a mark", "\n\n \t\n", None),
        ("utf-16-le", "\n", "job.toml:1: the text is not UTF-8"),
        ("utf-32", "\n", "job.toml:1: the text is not UTF-8"),
        ("utf-8", "\r", "job.toml:1: not valid TOML: carriage return"),
    ],
)
def test_a_job_file_saved_another_way_gives_the_same_or_the_cause(
    tmp_path, encoding, newline, cause
):
    file = job(tmp_path, train={"source": numbers(tmp_path, 10), "batch": {"size": 4}})
    encoding, _, mark = encoding.partition(" ")
    text = "\ufeff" * bool(mark) + file.read_text().replace("\n", newline)
    file.write_bytes(text.encode(encoding))
    done = run("check", file)
    assert done.returncode == (1 if cause else 0)
    assert cause in done.stderr if cause else "3 in an epoch" in done.stdout
