"""Nested fields: in batches, and through the `python` op."""

import json
import math
import pickle
import tarfile
import types

import numpy as np
import pytest

import ringfeed
from shards import add_member

VALUES = [
    7,
    {"a": [1, 2.5, None], "é\n": {"b": "\U0001f600"}},
    [],
    "text",
    None,
    [[1], [2, 3]],
    [1, 2],
    2**70,
    True,
    0.1,
]


def shard(path, values):
    with tarfile.open(path, "w") as archive:
        for at, value in enumerate(values):
            members = {"cls": str(at), "json": json.dumps(value, ensure_ascii=False)}
            for name, text in members.items():
                add_member(archive, f"{at:03}.{name}", text.encode())
    return {"kind": "tar", "path": path}


@pytest.fixture
def spec(tmp_path):
    source = shard(tmp_path / "a.tar", VALUES)

    def make(fn=None, batch=None, **keys):
        ops = [{"op": "python", "fn": fn, "workers": 1, **keys}] if fn else []
        return {"source": source, "ops": ops, "batch": batch or {"size": len(VALUES)}}

    return make


def assert_equal(found, expected):
    """To `==`, True is 1 and NaN is not itself."""
    assert repr(found) == repr(expected)


def test_a_batch_has_a_value_for_each_row(loader, spec):
    batches = list(loader(spec(batch={"size": 4, "last": "pad"})))
    assert_equal([value for batch in batches for value in batch["json"]], [*VALUES, None, None])
    assert_equal(pickle.loads(pickle.dumps(batches[0]))["json"], VALUES[:4])
    (idle,) = loader(spec(), rank=10, world_size=11)
    assert (idle.count, idle["json"]) == (0, [None])


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_frameworks_and_devices_leave_it_alone(loader, spec, framework):
    (batch,) = loader(spec(), framework=framework)
    assert_equal(batch["json"], VALUES)
    moved = batch.to("cpu").to("cpu")
    assert list(moved) == list(batch)
    assert moved["json"] is batch["json"]


def test_what_takes_its_place_is_moved(loader, spec):
    import torch

    (batch,) = loader(spec(), framework="torch")
    batch["json"] = [torch.ones(1)]
    assert batch.to("meta")["json"][0].is_meta


def test_it_goes_past_copies_to_a_gpu(loader, spec, monkeypatch):
    from late_gpu import LateGpu
    from ringfeed import _device_cuda

    monkeypatch.setattr(_device_cuda, "Cuda", gpu := LateGpu())
    batches = list(loader(spec(batch={"size": 1}), framework="torch", device="cuda"))
    assert_equal([batch["json"] for batch in batches], [[value] for value in VALUES])
    assert gpu.started == len(VALUES)


def test_a_function_gets_the_value_and_may_return_it(loader, spec):
    (batch,) = loader(spec(lambda s: {**s, "seen": repr(s["json"])}))
    assert_equal(batch["json"], VALUES)
    assert batch["seen"] == [*map(repr, VALUES)]
    (batch,) = loader(spec(lambda value: value, field="json"))
    assert_equal(batch["json"], [value for value in VALUES if value is not None])
    (batch,) = loader(spec(repr, field="json", output="seen"))
    assert_equal(batch["json"], VALUES)


def test_an_array_under_its_name_is_an_array(loader, spec):
    (batch,) = loader(spec(lambda s: {"json": [1, 2] if s["cls"] else np.int8([3])}))
    assert (batch["json"].dtype, batch["json"][:2].tolist()) == (np.int8, [[3, 0], [1, 2]])


def test_new_nested_values_make_a_field(loader, spec):
    same = {
        "chat": [{"role": "user", "content": "é"}],
        "words": ["a", "b"],
        "ragged": [[], ["a"], ["b", "c"]],
        "gaps": [1, None],
        "empty": {},
        "odd": {"nan": math.nan, "inf": -math.inf, "half": "\ud800"},
    }
    made = types.MappingProxyType({1: (np.float32(0.5), np.eye(1, dtype=int))})

    def step(sample):
        at = int(sample["cls"])
        late = [[], ["a"], [1], 2, "b", None][at % 6]
        return {**same, "made": made, "late": late, "numbers": [at], "text": "a"}

    (batch,) = loader(spec(step))
    for name, value in {**same, "made": {"1": [0.5, [[1]]]}}.items():
        assert_equal(batch[name], [value] * len(VALUES))
    assert batch["late"][:6] == [[], ["a"], [1], 2, "b", None]
    assert (batch["numbers"].shape, batch["text"][0]) == ((len(VALUES), 1), "a")


def test_it_has_a_value_for_each_segment_of_packed_rows(loader, spec):
    step = lambda s: {"tokens": [1] * (1 + s["cls"] % 3), "json": s["json"]}  # noqa: E731
    batches = list(loader(spec(step, {"pack": 4, "size": 2})))
    found = [pair for b in batches for pair in zip(b.indices.tolist(), b["json"], strict=True)]
    assert_equal(sorted(found), [*enumerate(VALUES)])


def test_what_it_cannot_hold_is_that_samples_error(loader, spec):
    cycle = {}
    cycle["self"] = cycle
    wrong = [
        ({"x": {"a": b""}}, '"x" cannot be read: TypeError: JSON cannot hold the bytes in it'),
        ({"x": cycle}, '"x" cannot be read: ValueError: Circular'),
        ({"x": np.ones(2)}, r'"x" is float64 of shape \[2\], but .* made it nested data'),
        ({"n": ["a"]}, '"n" is nested data, but the first samples made it int64'),
    ]
    changes = [{}, *(change for change, _ in wrong), *[{}] * 5]
    batches = iter(loader(spec(lambda s: {"x": {}, "n": 1} | changes[s["cls"]], {"size": 1})))
    next(batches)
    for sample, (_, message) in enumerate(wrong, 1):
        with pytest.raises(ringfeed.SampleError, match=f"on sample 00{sample} .*: {message}"):
            next(batches)
    assert next(batches)["x"] == [{}]


def test_refusals_call_it_nested(loader, spec):
    with pytest.raises(ringfeed.SpecError, match='"json" holds nested data, which is never padded'):
        loader(spec(batch={"size": 1, "pad": {"json": 1}}))
    sources = [spec()["source"], {**spec()["source"], "decode": False}]
    sources = [{**source, "columns": ["json"]} for source in sources]
    with pytest.raises(ringfeed.SpecError, match='"json" is bytes here, but nested data in'):
        loader({**spec(), "source": {"kind": "concat", "sources": sources}})
