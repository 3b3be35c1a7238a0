"""Saving a loader's position, and going on from it."""

import collections
import itertools
import json
import shutil

import numpy as np
import pytest

import ringfeed
from harness import npy_spec, numbered
from sequences import picture_spec, ragged_spec, random_pictures, random_sequences, with_batch
from streams import KINDS, epochs, gist, stream


def as_stored(state):
    text = json.dumps(state)
    assert len(text) < 1000
    return json.loads(text)


def steps_of(loader):
    """The batches of one epoch, and after each step how many there were and the state."""
    batches, states = [], []
    for batch in loader:
        batches.append(gist(batch))
        if batch.last_chunk:
            states.append((len(batches), as_stored(loader.state_dict())))
    return batches, states


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_at_every_step_gives_the_same_bytes(loader, tmp_path, kind):
    spec, seen = stream(kind, tmp_path), []
    for rank in range(2):
        first = loader(spec, rank=rank, world_size=2)
        first.set_epoch(3)
        start = first.state_dict()
        batches, states = steps_of(first)
        batches += epochs(first)
        seen.append(states)
        for at, state in [(0, start), *states[:-1]]:
            with loader(spec, rank=rank, world_size=2) as resumed:
                resumed.load_state_dict(state)
                assert (resumed.state_dict(), resumed.epoch) == (state, 3)
                rest, later = steps_of(resumed)
                assert rest + epochs(resumed) == batches[at:]
                # So a resume of the resumed run is one of these too.
                assert [state for _, state in later] == [state for end, state in states if end > at]
        first.load_state_dict(states[-1][1])
        assert epochs(first) == batches[states[-1][0] :]
    assert seen[0] == seen[1]


def pieces(batch):
    return zip(batch.sources.tolist(), batch.indices.tolist(), strict=True)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "cycling"])
def test_from_4_to_3_to_8_ranks_delivers_every_sample_once(loader, tmp_path, kind):
    spec, state, seen = stream(kind, tmp_path), None, collections.Counter()
    for world_size, last_step in [(4, 0), (3, 1), (8, None)]:
        ranks = [loader(spec, rank=rank, world_size=world_size) for rank in range(world_size)]
        ends = set()
        for rank in ranks:
            if state:
                rank.load_state_dict(state)
            promised = None if "on load" in kind else rank.steps(0)
            for batch in rank:
                seen.update(pieces(batch))
                if batch.step == last_step and batch.last_chunk:
                    break
            ends.add(batch.step)
            assert last_step is not None or promised in (None, batch.step + 1)
        state = as_stored(ranks[-1].state_dict())
        assert (len(ends), state["epoch"]) == (1, int(last_step is None))
        for rank in ranks:
            rank.close()
    assert seen == collections.Counter(itertools.chain(*map(pieces, loader(spec))))


def after(loader, steps):
    assert len(list(itertools.islice(loader, steps))) == steps
    return loader.state_dict()


@pytest.mark.parametrize("lengths", ["index", "on_load"])
def test_what_was_delivered_is_not_loaded_again(serve, tmp_path, lengths):
    daemon = serve("--workers", 1)
    batch = {"max_elements": 200, "window": 50, "lengths": lengths}
    spec = ragged_spec(tmp_path, batch, random_sequences(0, 5000, 20), shuffle=True, prefetch=2)
    with daemon.loader(spec) as first:
        _, states = steps_of(first)
    before = daemon.status()["samples_loaded"]
    with daemon.loader(spec) as resumed:
        resumed.load_state_dict(states[-4][1])
        assert len(list(resumed)) == 3
    assert daemon.status()["samples_loaded"] - before < 500


def test_the_end_of_a_billion_samples_is_reached_directly(loader, tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (10**9,))
    source = {"kind": "npy", "fields": {"x": tmp_path / "x.npy"}}
    batches = loader({"source": source, "shuffle": True, "batch": {"size": 8}})
    batches.load_state_dict({**batches.state_dict(), "step": 10**9 // 8 - 2, "offset": 10**9 - 16})
    assert [batch.step for batch in batches] == [124_999_998, 124_999_999]


def test_set_epoch_keeps_only_a_position_that_was_just_loaded(loader, tmp_path):
    batches = loader(stream("fixed", tmp_path))
    state = after(batches, 5)
    for epoch, first in [(0, 5), (1, 0)]:
        batches.load_state_dict(state)
        batches.set_epoch(epoch)
        assert (len(batches), next(iter(batches)).step) == (21, first)
    batches.load_state_dict(state)
    next(iter(batches))
    batches.set_epoch(0)
    assert (batches.state_dict()["step"], next(iter(batches)).step) == (0, 0)


def test_a_state_within_a_step_resumes_with_its_first_chunk(loader, tmp_path):
    batches = loader(stream("chunks", tmp_path))
    whole = epochs(batches)
    batches.set_epoch(0)
    batches.load_state_dict(after(batches, 6))
    assert epochs(batches) == whole[4:]


def test_a_job_that_ends_on_an_error_resumes_with_the_batch_that_failed(loader, tmp_path):
    spec = npy_spec(tmp_path, {"size": 2}, {"x": np.array([0, 1, 2, 300])})
    batches = loader({**spec, "ops": [{"op": "cast", "dtype": "uint8"}]})
    with pytest.raises(ringfeed.SampleError):
        list(batches)
    batches.close()
    assert (batches.state_dict()["epoch"], batches.state_dict()["step"]) == (0, 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 6}, "another spec: seed was 5 and is 6"),
        ({"shuffle": False}, "shuffle was true and is false"),
        ({"batch": {"size": 4, "accumulate": 4}}, "batch.size was 3 and is 4"),
        ({"ops": [{"op": "cast", "dtype": "int64"}]}, r"ops\[0\].dtype was not set and is int64"),
        (
            {"select": [{"view": "indices", "indices": [*range(60, -1, -1)]}]},
            r"select\[0\].indices",
        ),
        (numbered(60, 3), "other data: there were 61 samples and are 60"),
        (numbered(61, 3) + 1, "other data: there are still 61"),
        (numbered(61, 3).astype(np.int64), "other data"),
    ],
)
def test_a_state_from_another_spec_or_other_data_is_refused(loader, tmp_path, change, words):
    spec = stream("fixed", tmp_path)
    state = after(loader(spec), 2)
    if isinstance(change, dict):
        other = loader({**spec, **change})
    else:
        (tmp_path / "other").mkdir()
        other = loader({**spec, **npy_spec(tmp_path / "other", spec["batch"], {"x": change})})
    with pytest.raises(ringfeed.SpecError, match=words):
        other.load_state_dict(state)
    assert other.state_dict()["step"] == 0
    other.load_state_dict(state, strict=False)
    assert sum(batch.count for batch in other) == other.state_dict()["samples"] - 6


def test_a_renamed_image_is_other_data_and_a_moved_folder_is_not(loader, tmp_path):
    spec = picture_spec(tmp_path, {"size": 4}, random_pictures(0, 100, 3), shuffle=True)
    first = loader(spec)
    whole = epochs(first)
    first.set_epoch(0)
    state = after(first, 3)
    moved = shutil.copytree(spec["source"]["path"], tmp_path / "moved", copy_function=shutil.copy)
    harmless = {"seed": 0, "prefetch": 2, "on_error": "skip", "hang_seconds": 9, "select": []}
    spec = with_batch({**spec, **harmless}, last="keep", lengths="on_load")
    spec["source"] = {"path": moved, "kind": "image_folder"}
    resumed = loader(spec)
    resumed.load_state_dict(state)
    assert epochs(resumed) == whole[3:]
    (moved / "a" / "0001.png").rename(moved / "a" / "0001b.png")
    with pytest.raises(ringfeed.SpecError, match="other data"):
        loader(spec).load_state_dict(state)


def test_under_shard_by_rank_each_rank_has_its_own_state(loader, tmp_path):
    spec = {**stream("dynamic on load", tmp_path), "shard": "rank", "steps_per_epoch": 12}
    spec = with_batch(spec, accumulate=1)
    batches, states = steps_of(loader(spec, rank=1, world_size=2))
    resumed = loader(spec, rank=1, world_size=2)
    for at, state in states[:-1]:
        resumed.load_state_dict(state)
        assert epochs(resumed) == batches[at:]
    for rank, world_size in [(0, 2), (1, 3)]:
        with pytest.raises(ringfeed.SpecError, match=f"is rank {rank} at world size {world_size}"):
            loader(spec, rank=rank, world_size=world_size).load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "has version 2.*upgrade ringfeed"),
        ({"version": None}, "not a loader's state"),
        ({"loader": "DataLoader"}, "from a DataLoader"),
        ({"step": -1}, "damaged"),
        ({"offset": 2**63}, "out of range"),
        ({"spec": "[]"}, "damaged"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_newer_or_damaged_state_is_refused(loader, tmp_path, change, words, strict):
    batches = loader(stream("fixed", tmp_path))
    with pytest.raises(ringfeed.SpecError, match=words):
        batches.load_state_dict({**batches.state_dict(), **change}, strict=strict)
    with pytest.raises(ringfeed.SpecError, match="not str"):
        batches.load_state_dict("state.json")


def test_a_position_past_the_data_is_refused(loader, tmp_path):
    batches = loader(stream("fixed", tmp_path))
    with pytest.raises(ringfeed.SpecError, match="past the last sample"):
        batches.load_state_dict({**batches.state_dict(), "offset": 62})


def test_a_python_op_that_changed_its_mind_cannot_lose_samples_in_silence(loader, tmp_path):
    def with_limit(limit):
        op = {
            "op": "python",
            "fn": lambda sample: sample if len(sample["tokens"]) < limit else None,
        }
        return loader({**spec, "ops": [{**op, "workers": 1}]})

    spec = ragged_spec(tmp_path, {"max_elements": 60}, random_sequences(0, 200, 20))
    state = after(with_limit(99), 15)
    resumed = with_limit(5)
    resumed.load_state_dict(state)
    with pytest.raises(ringfeed.SampleError, match="no longer make the batches"):
        next(iter(resumed))
