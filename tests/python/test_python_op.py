"""The `python` op: what its function gets and may return, and the batches after it."""

import functools
import os
import random

import ml_dtypes
import numpy as np
import pytest
import torch

import ringfeed
from harness import command, npy_spec, numbered
from sequences import (
    all_indices,
    assert_same,
    content,
    dropped_by,
    merged,
    picture_spec,
    ragged_spec,
    random_pictures,
    random_sequences,
    run_ranks,
    with_batch,
)

MEASURED = {"deterministic": True, "version": 1}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The workers are this process's, and so is their cache folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ringfeed" / "lengths"


def op(fn, **keys):
    return {"op": "python", "fn": fn, "workers": 2, **keys}


@pytest.fixture
def counting(tmp_path):
    """Makes specs whose sample `i` is `{"i": i}`."""
    spec = npy_spec(tmp_path, {"size": 4}, {"i": np.arange(12)})
    return lambda *ops, **keys: {**spec, "ops": ops, **keys}


def contents(batches):
    return [content(batch) for batch in batches]


@pytest.mark.parametrize("keys", [{}, MEASURED], ids=["on_load", "index"])
def test_a_lambda_feeds_packed_batches(daemon, loader, tmp_path, keys):
    samples, end = random_sequences(0, 300, 30), 7
    step = lambda s: {"tokens": [*s["tokens"][::2].tolist(), end]} if len(s["tokens"]) % 5 else None  # noqa: E731
    expected = {i: [*s[::2], end] for i, s in enumerate(samples) if len(s) % 5}
    spec = ragged_spec(tmp_path, {"pack": 32, "size": 4}, samples, ops=[op(step, **keys)])
    before = daemon.status()["samples_loaded"]
    packed, found = loader({**spec, "shuffle": True}), []
    for batch in packed:
        assert (batch["tokens"].dtype, batch["tokens"].shape[1]) == (np.int64, 32)
        rows = zip(batch["tokens"], batch["segment_ids"], strict=True)
        parts = [row[ids == n + 1].tolist() for row, ids in rows for n in range(ids.max())]
        found += zip(batch.indices.tolist(), parts, strict=True)
    assert sorted(found) == sorted(expected.items())
    assert dropped_by(packed.stats()) == {"filtered": 300 - len(expected)}
    assert daemon.status()["samples_loaded"] - before >= len(expected)


def test_functions_and_native_ops_alternate_before_dynamic_batching(loader, tmp_path):
    samples = random_sequences(1, 200, 20)
    ops = [
        {"op": "filter", "min_length": 3},
        op(lambda s, times: {"x": np.tile(s["tokens"], times), "n": 1}, args={"times": 2}),
        {"op": "truncate", "max_length": 25},
        op(lambda s: {"x": s["x"] + s["n"]} if s["x"][0] % 3 else None),
        {"op": "cast", "dtype": "float32"},
    ]
    kept = {i: s for i, s in enumerate(samples) if len(s) >= 3 and s[0] % 3}
    batches = list(loader(ragged_spec(tmp_path, {"max_elements": 100}, samples, ops=ops)))
    assert all_indices(batches) == list(kept)
    for batch in batches:
        rows = [np.float32(np.tile(kept[i], 2)[:25] + 1) for i in batch.indices]
        assert_same(batch["x"], merged(rows))
        assert batch["x"].size <= 100


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_image_ops_after_it_draw_as_they_would_in_its_place(loader, tmp_path, axes):
    pictures = [np.tile(picture, (5, 5, 1)) for picture in random_pictures(2, 10, 6)]
    native = (
        {"op": "channels_first"} if axes[0] else {"op": "cast", "field": "label", "dtype": "int64"}
    )
    own = op(lambda s: {**s, "image": s["image"].transpose(axes)})
    after = [
        {"op": "random_resized_crop", "size": 8},
        {"op": "normalize", "mean": [0.1, 0.2, 0.3], "std": 0.5},
    ]
    specs = [picture_spec(tmp_path, {"size": 4}, pictures, ops=[o, *after]) for o in (own, native)]
    assert contents(loader(specs[0])) == contents(loader(specs[1]))


def test_a_file_arrives_as_bytes_and_may_go_on_to_be_decoded(loader, tmp_path):
    pictures = random_pictures(3, 5, 6)
    spec = picture_spec(tmp_path, {"size": 5}, pictures)
    peek = op(lambda s: {"image": s["image"], "kind": s["image"][1:4].decode()})
    stream = loader({**spec, "ops": [peek, *spec["ops"]]})
    (batch,) = stream
    assert_same(batch["image"], merged(pictures))
    assert (batch["kind"], stream.classes) == (["PNG"] * 5, ["a"])


def test_every_kind_of_value_arrives_unchanged(loader, counting):
    grid = numbered(3, 4)
    values = {
        "strided": (grid.T[::-1], grid.T[::-1]),
        "swapped": (grid.astype(">f8"), grid.astype(float)),
        "broadcast": (np.broadcast_to(np.uint16(9), (2, 2)), np.full((2, 2), 9, np.uint16)),
        "empty": (np.zeros((0, 3), np.int8),) * 2,
        "long_long": (np.ones(2, np.longlong), np.ones(2, np.int64)),
        "scalar": (np.float16(0.1),) * 2,
        "tensor": (torch.tensor(grid).T, grid.T),
        "gradient": (torch.ones(2, requires_grad=True), np.ones(2, np.float32)),
        "bfloat": (torch.tensor(grid).bfloat16().T, grid.T.astype(ml_dtypes.bfloat16)),
        "bool": (True, np.bool_(True)),
        "int": (-(2**63), np.int64(-(2**63))),
        "float": (0.1, np.float64(0.1)),
        "nested": ([[1, 2.5], (True, 4)], np.array([[1, 2.5], [1, 4]])),
        "arrays": (list(grid), grid),
        "mixed": ([1, np.uint64(2**62 + 1)], np.array([1, 2**62 + 1])),
    }
    given = {name: value for name, (value, _) in values.items()}
    step = op(lambda s: {**given, "bytes": b"\0" * s["i"].item(), "text": f"é{s['i']}"})
    batch = next(iter(loader(counting(step))))
    assert list(batch) == [*values, "bytes", "text"]
    for name, (_, expected) in values.items():
        assert_same(batch[name], np.stack([expected] * 4))
    assert batch["bytes"] == [b"", b"\0", b"\0\0", b"\0\0\0"]
    assert batch["text"] == ["é0", "é1", "é2", "é3"]


def test_python_numbers_and_empty_lists_take_the_fields_dtype(loader, counting):
    boxes = [[], [], np.float32([[1, 2]]), [[3, 4.5], [5, 6]]]
    step = op(lambda s: {"boxes": boxes[s["i"] % 4], "weight": 1 if s["i"] else 0.5})
    batch = next(iter(loader(counting(step))))
    assert_same(batch["boxes"], merged([np.float32(box).reshape(-1, 2) for box in boxes]))
    assert batch.lengths("boxes").tolist() == [0, 0, 1, 2]
    assert_same(batch["weight"], np.array([0.5, 1, 1, 1]))


def test_the_function_may_keep_and_change_its_arrays(loader, tmp_path):
    rows, kept = numbered(40, 3), []

    def step(sample):
        sample["x"] *= -1
        kept.append((sample["x"], sample["x"].tolist()))
        assert all(array.tolist() == copy for array, copy in kept)
        return sample

    stream = loader(npy_spec(tmp_path, {"size": 8}, {"x": rows}, ops=[op(step)]))
    for _ in range(2):
        assert_same(np.concatenate([batch["x"] for batch in stream]), -rows)


def test_field_and_output_name_one_value_and_leave_the_others(loader, tmp_path):
    rows = numbered(4, 3)
    ops = [
        op(np.flip, field="x"),
        op(np.sum, field="x", output="sum", args={"dtype": np.int16}),
        op(lambda s: s.pop("x")[: s["y"]] if s["y"] else None, output="start"),
    ]
    (batch,) = loader(npy_spec(tmp_path, {"size": 4}, {"x": rows, "y": np.arange(4)}, ops=ops))
    assert {name: value.tolist() for name, value in batch.items()} == {
        "x": [[5, 4, 3], [8, 7, 6], [11, 10, 9]],
        "y": [1, 2, 3],
        "sum": [12, 21, 30],
        "start": [[5, 0, 0], [8, 7, 0], [11, 10, 9]],
    }
    assert batch["sum"].dtype == np.int16


def test_a_named_function_is_imported_by_the_trainer_alone(serve, tmp_path, monkeypatch):
    np.save(tmp_path / "i.npy", np.arange(4))
    (tmp_path / "user_steps.py").write_text(
        "import os\nclass Steps:\n    importer = os.getpid()\n"
        "    def add(s, by): return {'i': s['i'] + by['n'][0], 'pid': Steps.importer}\n"
    )
    job = tmp_path / "job.toml"
    job.write_text(
        '[streams.s]\nsource = { kind = "npy", fields = { i = "i.npy" } }\nbatch = { size = 4 }\n'
        'ops = [{ op = "python", fn = "user_steps:Steps.add", args = { by = { n = [10] } } }]\n'
    )
    socket = serve("--config", job, "--workers", 1).socket
    with pytest.raises(ringfeed.SpecError, match=r"job.toml:4: ops\[0\].fn: cannot import.*steps"):
        ringfeed.Loader.from_file(job, socket=socket)
    monkeypatch.syspath_prepend(tmp_path)
    for make in (functools.partial(ringfeed.Loader.from_file, job), ringfeed.Loader.attach):
        with make("s", socket=socket) as stream:
            (batch,) = stream
        assert (batch["i"].tolist(), batch["pid"][0]) == ([10, 11, 12, 13], os.getpid())
    bench = command("bench", job, "--workers", 1)
    assert bench.returncode == 1
    assert "needs a Python trainer" in bench.stderr


def draw(sample, name="draws"):
    return {**sample, name: [random.random(), np.random.rand(), torch.rand(()).item()]}


def test_draws_depend_on_the_spec_and_the_occasion_alone(daemon, loader, counting):
    def spec(workers, **keys):
        ops = op(draw, workers=workers), op(draw, workers=1, args={"name": "more"})
        return counting(*ops, steps_per_epoch=6, **keys)

    def draws(batches):
        return np.concatenate([np.hstack([b["draws"], b["more"]]) for b in batches])

    alone = loader(spec(1))
    first, second = draws(alone), draws(alone)
    assert_same(draws(loader(spec(3))), first)
    everything = np.stack([first, second, draws(loader(spec(1, seed=1)))])
    assert len(np.unique(everything)) == everything.size == 3 * 24 * 6
    ranks, _ = run_ranks(daemon, {**spec(2), "steps_per_epoch": 3}, 2)
    assert sorted(draws(ranks[0] + ranks[1]).tolist()) == sorted(first.tolist())


def test_ranks_agree_on_what_is_dropped_at_random(daemon, tmp_path):
    step = op(lambda s: s if random.random() < 0.5 else None)
    spec = ragged_spec(tmp_path, {"max_elements": 40}, random_sequences(4, 200, 9), ops=[step])
    (alone,), _ = run_ranks(daemon, spec, 1)
    ranks, _ = run_ranks(daemon, spec, 2)
    assert all_indices(*ranks) == all_indices(alone)
    assert 60 < len(all_indices(alone)) < 140


def noting(sample, log, every=3, **_):
    """Notes each call, and drops some samples."""
    with open(log, "a") as file:
        print(sample["tokens"][0], file=file)
    return {"tokens": sample["tokens"][1:]} if len(sample["tokens"]) % every else None


def test_a_deterministic_function_is_measured_once(daemon, loader, tmp_path, cache):
    samples, log = random_sequences(5, 400, 12, 2), tmp_path / "log"
    spec = ragged_spec(tmp_path, {"max_elements": 64}, samples)

    def calls(fn=noting, args=None, **keys):
        """On samples that are dropped, which only measuring loads if the drops are known."""
        log.write_text("")
        step = op(fn, args={"log": log, **(args or {})}, **{**MEASURED, **keys})
        with daemon.loader({**spec, "ops": [step]}) as stream:
            assert len(stream) == len(list(stream))
        dropped = {str(s[0]) for s in samples[20:] if len(s) % 6 == 0}
        return sum(call in dropped for call in log.read_text().split()) / len(dropped)

    assert [calls(), calls(), calls(workers=1), calls(version="2")] == [1, 0, 0, 1]
    assert [calls(args={"every": np.int8(2)}) for _ in range(2)] == [1, 0]
    twins = [lambda s, log: noting(s, log, 2), lambda s, log: noting(s, log, 3)]
    twins += map(lambda every: lambda s, log: noting(s, log, every), (2, 3))
    assert [calls(fn) for fn in twins + twins] == [1] * 4 + [0] * 4
    assert len(list(cache.iterdir())) == 7

    spec["ops"] = [op(noting, args={"log": log}, **MEASURED)]
    planned, _ = run_ranks(daemon, spec, 2)
    loaded, _ = run_ranks(daemon, with_batch(spec, lengths="on_load"), 2)
    assert [*map(contents, planned)] == [*map(contents, loaded)]


def test_a_measured_rank_loads_only_its_own_batches(loader, tmp_path):
    samples, log = random_sequences(6, 400, 12, 2), tmp_path / "log"
    step = op(noting, args={"log": log}, **MEASURED)
    spec = ragged_spec(tmp_path, {"max_elements": 64}, samples, ops=[step])
    loader(spec).close()
    log.write_text("")
    own = all_indices(list(loader(spec, rank=1, world_size=2)))
    called = {int(call) for call in log.read_text().split()}
    assert called - {s[0] for s in samples[:3]} == {samples[i][0] for i in own if i >= 3}


@pytest.mark.parametrize("keys", [{}, {"deterministic": True}, {"version": 1}])
def test_without_both_keys_nothing_is_measured(loader, counting, cache, keys):
    with pytest.raises(TypeError, match="only loading"):
        len(loader(counting(op(dict, **keys))))
    assert not cache.exists()


def test_what_follows_a_random_op_is_not_measured(loader, tmp_path, caplog):
    ops = [{"op": "random_hflip"}, op(dict, **MEASURED)]
    with pytest.raises(TypeError, match="only loading"):
        len(loader(picture_spec(tmp_path, {"size": 2}, random_pictures(7, 4, 5), ops=ops)))
    assert "ops[1] is random, and feeds the python op" in caplog.text


def test_args_with_no_digest_are_measured_but_not_cached(loader, counting, cache, caplog):
    step = op(lambda s, other: s, args={"other": (n for n in ())}, **MEASURED)
    assert len(loader(counting(step))) == 3
    assert "every attach measures the lengths: in ops[0], its args" in caplog.text
    assert not cache.exists()


@pytest.mark.parametrize("order", [{}, {"shuffle": True, "shuffle_blocks": 2}])
def test_the_one_sample_that_is_kept_is_found(loader, tmp_path, order):
    step = op(lambda s: s if s["i"] == 777 else None)
    spec = npy_spec(tmp_path, {"size": 50}, {"i": np.arange(1000)}, ops=[step], **order)
    (batch,) = loader(spec)
    assert batch["i"].tolist() == [777]
