"""`batch.length_field`: dynamic batches that are planned from a column."""

import io
import math
import tarfile

import numpy as np
import pytest

import ringfeed
from harness import command
from sequences import (
    all_indices,
    assert_same,
    dropped_by,
    indices,
    merged,
    ragged_spec,
    run_ranks,
    sequences,
    with_batch,
)
from shards import add_member

TENTHS = np.random.default_rng(0).integers(1, 60, 120)
SECONDS = TENTHS / 10
# The real lengths have nothing to do with the column.
CLIPS = sequences([1 + at * at % 7 for at in range(len(TENTHS))])


def shard(path, durations, clips=CLIPS):
    """A duration that is bytes is written as it is."""
    with tarfile.open(path, "w") as archive:
        for at, (duration, clip) in enumerate(zip(durations, clips, strict=False)):
            for name, value in {"audio": clip, "duration": duration}.items():
                file = io.BytesIO()
                file.write(value) if isinstance(value, bytes) else np.save(file, value)
                add_member(archive, f"{at:03}.{name}.npy", file.getvalue())
    return {"kind": "tar", "path": path}


def budget(most, **keys):
    return {"length_field": "duration.npy", "max_elements": most, **keys}


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    source = shard(tmp_path_factory.mktemp("speech") / "a.tar", SECONDS)
    return {"source": source, "batch": budget(20.5, window=50), "shuffle": True}


def table(folder, durations, most, **keys):
    """Every shape is fixed here, so workers write straight into the slots."""
    np.savez(folder / "a.npz", duration=durations, x=np.arange(len(durations)))
    batch = {"length_field": "duration", "max_elements": most, **keys}
    return {"source": {"kind": "npz", "path": folder / "a.npz"}, "batch": batch}


def python(fn, **keys):
    return {"op": "python", "fn": fn, "workers": 1, **keys}


def assert_clips(batches):
    for batch in filter(lambda batch: batch.count, batches):
        assert_same(batch["audio.npy"][: batch.count], merged([CLIPS[i] for i in batch.indices]))


@pytest.mark.parametrize(
    "keys",
    [{}, {"max_samples": 5, "lengths": "on_load"}, {"sizes": [2, 4]}, {"min_elements": 15.5}],
)
def test_the_plan_is_that_of_samples_with_those_lengths(loader, speech, tmp_path, keys):
    stream = loader(with_batch(speech, **keys))
    tenfold = {name: 155 if name == "min_elements" else value for name, value in keys.items()}
    real = {"max_elements": 205, "window": 50, **tenfold}
    expected = list(loader(ragged_spec(tmp_path, real, sequences(TENTHS), shuffle=True)))
    assert len(stream) == len(expected)
    batches = list(stream)
    assert indices(batches) == indices(expected)
    assert [b.step_elements for b in batches] == [math.ceil(b.step_elements / 10) for b in expected]
    assert_clips(batches)


def test_a_rank_loads_only_its_own_and_resumes_at_any_world_size(daemon, loader, speech, tmp_path):
    log = tmp_path / "log"

    def note(sample):
        with log.open("a") as file:
            print(sample["audio.npy"][0], file=file)
        return {"audio.npy": sample["audio.npy"]}

    spec = {**speech, "ops": [python(note, deterministic=True, version=1)], "steps_per_epoch": 8}
    half = loader({**spec, "prefetch": 1}, rank=1, world_size=2)
    assert len(half) == 8
    whole, batches = indices(loader({**speech, "steps_per_epoch": 16})), iter(half)
    assert indices(next(batches) for _ in range(2)) == whole[1:4:2]
    own = {CLIPS[i][0] for batch in [[0], *whole[1::2]] for i in batch}
    assert {int(call) for call in log.read_text().split()} <= own

    first, whole = loader(speech, rank=0, world_size=2), indices(loader(speech))
    batches = iter(first)
    assert indices(next(batches) for _ in range(2)) == whole[0:4:2]
    resumed = loader(speech)
    resumed.load_state_dict(first.state_dict())
    assert indices(resumed) == whole[4:]
    ranks, _ = run_ranks(daemon, speech, 3)
    assert all_indices(*ranks) == list(range(len(CLIPS)))
    for step in zip(*ranks, strict=True):
        assert {b.step_elements for b in step} == {math.ceil(TENTHS[all_indices(step)].sum() / 10)}


@pytest.mark.parametrize(
    ("durations", "most", "counts"),
    [
        (np.float64([0.1] * 4), 0.3, [3, 1]),
        (np.float32([40.2] * 6), 201, [5, 1]),
        (np.float16([0.5] * 3), 1, [2, 1]),
        (np.float64([1.000001] * 2), 2, [1, 1]),
        (np.uint8([200] * 3), 400.5, [2, 1]),
        (np.int64([[10**10]] * 3), 2 * 10**10, [2, 1]),
        (np.zeros(3), 1, [3]),
    ],
)
def test_decimals_fill_a_budget_exactly(loader, tmp_path, durations, most, counts):
    assert [batch.count for batch in loader(table(tmp_path, durations, most))] == counts


@pytest.mark.parametrize("axis", [0, 1])
def test_concatenated_samples_cost_their_sum(loader, tmp_path, axis):
    source = shard(tmp_path / "a.tar", [0.1, 0.2, 0.3], sequences([1, 2, 3], 2))
    spec = {"source": source, "batch": budget(0.3, concat={"audio.npy": axis})}
    assert indices(loader(spec)) == [[0, 1], [2]]


def test_outliers_are_named_in_the_columns_unit(loader, tmp_path):
    spec = table(tmp_path, [1, 30.25, 2], 4.5)
    assert indices(loader(spec)) == [[0, 2], [1]]
    assert indices(loader(with_batch(spec, outliers="drop"))) == [[0, 2]]
    with pytest.raises(ringfeed.SampleError, match=r"sample 1 has the length 30.25, .* \(4.5\)"):
        list(loader(with_batch(spec, outliers="error")))


def test_padding_is_counted_in_real_elements(loader, speech):
    keep = {"op": "keep", "fields": ["audio.npy"]}
    for spec in (with_batch(speech, key="audio.npy"), {**speech, "ops": [keep]}):
        stream = loader(spec)
        size = sum(batch["audio.npy"].size for batch in stream)
        assert stream.stats()["padding_share"] == pytest.approx(1 - sum(map(len, CLIPS)) / size)


@pytest.mark.parametrize(
    "op",
    [{"op": "filter", "min_length": 3}, python(lambda s: s if len(s["audio.npy"]) >= 3 else None)],
    ids=["filter", "python"],
)
def test_what_the_ops_drop_leaves_its_batch(daemon, speech, op):
    spec = with_batch(speech, max_elements=8)
    planned, _ = run_ranks(daemon, spec, 2)
    ranks, stats = run_ranks(daemon, {**spec, "ops": [op]}, 2)
    for own, plan in zip(ranks, planned, strict=True):
        assert indices(own) == [[i for i in b if len(CLIPS[i]) >= 3] for b in indices(plan)]
        assert_clips(own)
    assert {len(batch["audio.npy"]) for batch in ranks[0] if not batch.count} == {1}
    assert dropped_by(*stats) == {"filtered": sum(len(clip) < 3 for clip in CLIPS)}


def test_a_bad_value_is_its_samples_error(loader, tmp_path, caplog):
    durations = [1.0, -1.0, 1.0, math.nan, b"junk", 1.0, math.inf, 1.0]
    ops = [{"op": "keep", "fields": ["audio.npy"]}, {"op": "filter", "max_length": 4}]
    spec = {"source": shard(tmp_path / "a.tar", durations), "ops": ops}
    batches = iter(loader({**spec, "batch": budget(9, window=1)}))
    for at, why in {1: "has -1.0 in", 3: "has NaN", 4: "004.duration.npy", 6: "has inf"}.items():
        with pytest.raises(ringfeed.SampleError, match=rf"sample 00{at} of \S*a.tar.* {why}"):
            list(batches)
    skipping = loader({**spec, "batch": budget(9), "on_error": "skip"})
    (batch,) = skipping
    assert batch.indices.tolist() == [0, 7]
    assert_clips([batch])
    assert (skipping.stats()["failed"], dropped_by(skipping.stats())) == (4, {"filtered": 2})
    assert "sample 003 of" in caplog.text


def test_check_lists_bad_values_and_counts_what_is_filtered(tmp_path):
    shard(tmp_path / "a.tar", [1.0, -1.0, 1.0, math.nan, b"junk", 1.0, 1.0, 1.0])
    (tmp_path / "job.toml").write_text(
        '[streams.s]\nsource = { kind = "tar", path = "a.tar" }\n'
        'ops = [{ op = "filter", max_length = 4 }]\n'
        'batch = { length_field = "duration.npy", max_elements = 2.5 }\n'
    )
    done = command("check", tmp_path / "job.toml")
    lines = [line.split(maxsplit=1) for line in done.stdout.splitlines() if line.startswith("  ")]
    faults = [text for label, text in lines if label == "fault"]
    assert done.returncode == 1
    for fault, why in zip(faults, ["has -1.0", "has NaN", "004.duration.npy"], strict=True):
        assert why in fault
    assert ["dropped", "2: 2 filtered"] in lines


def test_any_number_of_bad_values_in_a_long_column(loader, tmp_path):
    durations = np.arange(70_000) % 50 - 1
    spec = table(tmp_path, durations, 10**5)
    stream = loader({**spec, "on_error": "skip"})
    batches = list(stream)
    assert all_indices(batches) == np.flatnonzero(durations >= 0).tolist()
    assert stream.stats()["failed"] == 1400
    for batch in batches:
        assert_same(batch["x"], batch.indices)
        assert batch.count * batch["duration"].max() <= 10**5
    late = loader({**spec, "select": [{"view": "range", "start": 69_000}]})
    with pytest.raises(ringfeed.SampleError, match="sample 69000 has no usable"):
        list(late)


def test_the_column_is_cached_and_a_changed_one_refuses_a_state(daemon, tmp_path):
    durations = np.ones(1000)
    np.save(tmp_path / "d.npy", durations)
    source = {"kind": "npy", "fields": {"duration.npy": tmp_path / "d.npy"}}
    spec = {"source": source, "batch": budget(10)}

    def cached():
        return {(path, path.stat().st_ino) for path in daemon.cache.glob("ringfeed/lengths/*")}

    before = cached()
    with daemon.loader(spec) as stream:
        state, written = stream.state_dict(), cached()
    assert len(written - before) == 1
    with daemon.loader(with_batch(spec, max_elements=20)) as stream:
        assert (len(stream), cached()) == (50, written)
    # The digest of other specs reads a few samples, and not this one.
    durations[1] = 10
    np.save(tmp_path / "d.npy", durations)
    with daemon.loader(spec) as stream:
        assert len(stream) == 101
        with pytest.raises(ringfeed.Error, match="other data"):
            stream.load_state_dict(state)


@pytest.mark.parametrize("kind", [{"kind": "concat"}, {"kind": "mix", "weights": [1, 3]}])
def test_joined_sources_and_views(loader, speech, tmp_path, kind):
    sources = [speech["source"], shard(tmp_path / "b.tar", SECONDS[::-1])]
    select = [{"view": "filter", "field": "duration.npy", "min": 1}]
    batches = list(loader({**speech, "source": {**kind, "sources": sources}, "select": select}))
    assert sum(batch.count for batch in batches) == 2 * sum(SECONDS >= 1)
    assert 18 < max(batch.count * batch["duration.npy"].max() for batch in batches) < 20.5001


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"length_field": "made"}, 'length_field: unknown value "made".*before the ops'),
        ({"length_field": "audio.npy"}, "is not a single number"),
        ({"length_field": 1}, "length_field: expected a string"),
        ({"pack": 8}, "length_field: cannot go with batch.pack"),
        ({"pad_to": [8]}, "length_field: cannot go with batch.pad_to"),
        ({"max_elements": None, "window": None, "size": 8}, "no effect without batch.max_elem"),
        ({"max_elements": 0}, "max_elements: expected a number from 0.000001 to 1e12"),
        ({"max_elements": math.inf}, "max_elements: expected a number from"),
        ({"min_elements": 20.6}, r"20.5 is less than batch.min_elements \(20.6\)"),
        ({"length_field": None}, "max_elements: expected an integer"),
    ],
)
def test_refusals(loader, speech, keys, message):
    ops = [{"op": "copy", "field": "duration.npy", "output": "made"}]
    with pytest.raises(ringfeed.SpecError, match=message):
        loader({**with_batch(speech, **keys), "ops": ops})


def test_bools_and_commands_are_refused(loader, speech, tmp_path):
    with pytest.raises(ringfeed.SpecError, match='"duration" holds bools'):
        loader(table(tmp_path, [True], 1))
    with pytest.raises(ringfeed.SpecError, match=r'length_field: cannot go with .* "command"'):
        loader({**speech, "source": {"kind": "command", "command": ["true"]}})
