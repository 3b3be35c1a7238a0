"""Python trainers that are fed by workers written in Rust, and shuffling by blocks."""

import gzip
import json
import os
import signal

import numpy as np
import pytest

import ringfeed
from harness import is_alive, own_workers, python, wait_until

# The fixture may have to build all the dependencies.
pytestmark = pytest.mark.timeout(120, func_only=True)


def test_a_rust_worker_feeds_a_python_trainer(daemon, loader, examples, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    documents = [random.integers(1, 999, random.integers(1, 30)).tolist() for _ in range(400)]
    shards = [f"{shard}.jsonl.gz" for shard in range(10)]
    for shard, name in enumerate(shards):
        lines = [json.dumps({"tokens": tokens}) for tokens in documents[40 * shard :][:40]]
        (tmp_path / name).write_bytes(gzip.compress("\n".join(lines).encode()))
    monkeypatch.chdir(tmp_path)
    source = {"kind": "command", "command": [examples["gzip_worker"]], "args": shards}
    spec = {"source": source, "shuffle": True, "batch": {"max_elements": 128, "window": 100}}

    before, seen = daemon.status()["samples_loaded"], []
    for batch in loader(spec):
        for index, row, length in zip(
            batch.indices, batch["tokens"], batch.lengths("tokens"), strict=True
        ):
            assert row[:length].tolist() == documents[index]
            seen.append(index)
    assert sorted(seen) == list(range(400)) != seen
    assert daemon.status()["samples_loaded"] >= before + 400

    (tmp_path / shards[3]).write_bytes((tmp_path / shards[3]).read_bytes()[:-99])
    with pytest.raises(ringfeed.SpecError, match=r"cannot read 3\.jsonl\.gz"):
        loader(spec)


TRAINER = """
loader = ringfeed.Loader(json.loads(sys.argv[1]), socket=sys.argv[2])
if os.fork() == 0:
    loader.close()
    del loader
    sys.exit()
os.wait()
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    print("ready", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    print("interrupted", flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$0"; exit $?']], ids=["bare", "script"])
def test_workers_outlast_a_fork_and_ctrl_c_but_not_their_trainer(
    serve, examples, tmp_path, wrapper
):
    daemon, log = serve("--workers", 1), tmp_path / "log"
    args = {"len": 100, "fault": ["hang", 4], "log": str(log)}
    command = [*wrapper, examples["faulty"]]
    source = {"kind": "command", "command": command, "workers": 2, "args": args}
    spec = json.dumps({"source": source, "batch": {"size": 2}})
    with python(TRAINER, spec, daemon.socket, start_new_session=True) as trainer:
        try:
            assert trainer.stdout.readline() == "ready\n"
            pids = own_workers(daemon, 2)
            wait_until(log.exists)
            os.killpg(trainer.pid, signal.SIGINT)
            assert trainer.stdout.readline() == "interrupted\n"
            assert own_workers(daemon, 2) == pids
            assert all(map(is_alive, pids))
        finally:
            trainer.kill()
    wait_until(lambda: not any(map(is_alive, pids)))
    assert "own worker" not in daemon.log.read_text()


def test_the_files_of_built_in_sources_are_blocks(loader, tmp_path):
    for shard in range(12):
        np.save(tmp_path / f"{shard}.npy", np.arange(10 * shard, 10 * shard + 10))
    halves = [str(tmp_path / "[0-5].npy"), [str(tmp_path / f"{n}.npy") for n in range(6, 12)]]
    sources = [{"kind": "npy", "fields": {"x": half}} for half in halves]
    spec = {"source": {"kind": "concat", "sources": sources}, "batch": {"size": 30}}

    def epoch(**keys):
        return [batch["x"].tolist() for batch in loader({**spec, **keys})]

    runs = epoch(shuffle=True, shuffle_blocks=3)
    assert sorted(np.concatenate(runs)) == list(range(120))
    assert [len({x // 10 for x in run}) for run in runs] == [3] * 4
    assert epoch(shuffle=True, shuffle_blocks=0) == epoch(shuffle=True) != runs
    with pytest.raises(ringfeed.SpecError, match="shuffle_blocks: this needs shuffle = true"):
        epoch(shuffle_blocks=3)


def test_a_sizes_file_stands_in_for_shapes_that_a_source_does_not_tell(loader, examples, tmp_path):
    np.save(tmp_path / "sizes.npy", 1 + np.arange(50) % 7)
    args = {"len": 50, "ragged": True}
    source = {"kind": "command", "command": [examples["faulty"]], "args": args}
    spec = {"source": source, "shuffle": True, "batch": {"max_elements": 20}}
    untold = loader(spec)
    with pytest.raises(TypeError):
        len(untold)
    told = loader({**spec, "source": {**source, "sizes": str(tmp_path / "sizes.npy")}})
    batches = [batch["x"].tolist() for batch in told]
    assert batches == [batch["x"].tolist() for batch in untold]
    assert told.steps(0) == len(batches)
