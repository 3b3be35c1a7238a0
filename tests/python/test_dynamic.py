"""Batches cut by a budget of elements: how they are planned, merged, dealt and counted."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ringfeed
from harness import Daemon, npy_spec, wait_until
from sequences import (
    BOTH_PATHS,
    PATHS,
    all_indices,
    assert_same,
    content,
    dropped_by,
    indices,
    merged,
    picture_spec,
    placed,
    ragged_spec,
    random_pictures,
    random_sequences,
    run_ranks,
    sequences,
    with_batch,
)


def grey(rows):
    return np.array(rows, np.uint8)[..., None]


@BOTH_PATHS
def test_short_samples_are_padded_at_their_end(loader, tmp_path, lengths):
    batch = {"size": 2, "pad": {"tokens": -1}, "lengths": lengths}
    (batch,) = loader(ragged_spec(tmp_path, batch, sequences([3, 1])))
    assert batch["tokens"].tolist() == [[1, 2, 3], [4, -1, -1]]
    assert batch.lengths("tokens").tolist() == [3, 1]
    assert batch.token_mask("tokens").tolist() == [[True] * 3, [True, False, False]]


@BOTH_PATHS
@pytest.mark.parametrize(
    ("concat", "expected"),
    [
        ({}, [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]),
        ({"image": 0}, [[1, 2], [3, 0], [4, 0]]),
        ({"image": 1}, [[1, 2, 3], [0, 0, 4]]),
    ],
)
def test_samples_are_stacked_or_concatenated(loader, tmp_path, lengths, concat, expected):
    batch = {"size": 2, "concat": concat, "lengths": lengths}
    (batch,) = loader(picture_spec(tmp_path, batch, [grey([[1, 2]]), grey([[3], [4]])]))
    assert_same(batch["image"], grey(expected))
    assert_same(batch.token_mask("image"), grey(expected) > 0)
    assert (batch.count, batch.lengths("image").tolist()) == (2, [1, 2])


@BOTH_PATHS
def test_empty_samples_merge(loader, tmp_path, lengths):
    batch = {"max_elements": 4, "window": 2, "lengths": lengths}
    empty, mixed = loader(ragged_spec(tmp_path, batch, sequences([0, 0, 2, 0])))
    assert (empty.count, empty["tokens"].shape) == (2, (2, 0))
    assert mixed["tokens"].tolist() == [[0, 0], [1, 2]]


@BOTH_PATHS
@pytest.mark.parametrize("rank", [2, 3])
def test_each_field_has_its_own_pad_value_and_concat_axis(loader, tmp_path, lengths, rank):
    if rank == 2:
        key, make, samples = "tokens", ragged_spec, sequences([7 * n % 11 for n in range(60)], 3)
    else:
        key, make, samples = "image", picture_spec, random_pictures(0, 60, 9)
    concat = {f"along{axis}": axis for axis in range(rank)}
    pad = {name: 250 + at for at, name in enumerate([key, *concat])}
    ops = [{"op": "copy", "field": key, "output": name} for name in concat]
    batch = {"key": key, "max_elements": 400, "window": 25, "pad": pad, "concat": concat}
    spec = make(tmp_path, batch, samples, ops=ops, shuffle=True, prefetch=2)
    batches, seen = loader(with_batch(spec, lengths=lengths)), []
    for batch in batches:
        members = [samples[index] for index in batch.indices]
        ones = [np.ones(member.shape, bool) for member in members]
        assert batch[key].size <= 400
        for name, value in pad.items():
            assert_same(batch[name], merged(members, value, concat.get(name)))
            assert_same(batch.token_mask(name), merged(ones, False, concat.get(name)))
            assert batch.lengths(name).tolist() == [len(member) for member in members]
        seen.extend(batch.indices)
    assert sorted(seen) == list(range(60))


@BOTH_PATHS
def test_the_batch_axis_can_be_last(loader, tmp_path, lengths):
    arrays = {"x": np.array([[1, 2], [4, 5], [7, 8]]), "y": np.array([3, 6, 9])}
    spec = npy_spec(tmp_path, {"size": 2, "axis": "last", "lengths": lengths}, arrays)
    full, short = loader(spec)
    assert (full["x"].tolist(), full["y"].tolist()) == ([[1, 4], [2, 5]], [3, 6])
    assert (short["x"].tolist(), short["y"].tolist()) == ([[7], [8]], [9])
    assert full["x"].flags.c_contiguous
    _, padded = loader(with_batch(spec, last="pad", pad={"x": -1}))
    assert (padded["x"].tolist(), padded.mask.tolist()) == ([[7, -1], [8, -1]], [True, False])
    assert padded.lengths("x").tolist() == [2]
    assert padded.token_mask("x").tolist() == [[True, False]] * 2


@BOTH_PATHS
@pytest.mark.parametrize("key", ["tokens", "image"])
def test_a_last_batch_axis_is_contiguous_for_samples_that_vary(loader, tmp_path, lengths, key):
    make, samples = ragged_spec, random_sequences(1, 300, 40)
    if key == "image":
        make, samples = picture_spec, random_pictures(1, 40, 7)
    batch = {"key": key, "max_elements": 500, "axis": "last", "pad": {key: 255}, "lengths": lengths}
    batches = list(loader(make(tmp_path, batch, samples, shuffle=True)))
    for batch in batches:
        members = [samples[index] for index in batch.indices]
        assert_same(batch[key], np.moveaxis(merged(members, 255), 0, -1))
        assert_same(batch.token_mask(key), np.moveaxis(merged(members) > 0, 0, -1))
        assert batch[key].flags.c_contiguous
        assert batch.lengths(key).tolist() == [len(member) for member in members]
        assert batch.mask.tolist() == [True] * len(members)
    assert all_indices(batches) == list(range(len(samples)))


@BOTH_PATHS
@pytest.mark.parametrize(
    ("sizes", "keys", "expected", "dropped"),
    [
        ([5, 1, 3, 2, 4], {}, [[1, 3, 2], [4, 0]], {}),
        ([5, 1, 3, 2, 4], {"concat": {"tokens": 0}}, [[1, 3, 2, 4], [0]], {}),
        ([5, 1, 3, 2, 4], {"min_elements": 4}, [[1, 3], [2, 4], [0]], {}),
        ([5, 1, 3, 2, 4], {"max_samples": 2}, [[1, 3], [2, 4], [0]], {}),
        ([2, 2, 2, 2], {"max_elements": 6}, [[0, 1, 2], [3]], {}),
        ([3, 3, 4, 5, 5], {"min_elements": 8, "last": "drop"}, [[3, 4]], {"below_minimum": 3}),
        ([3, 3, 4, 5, 5], {"min_elements": 8}, [[3, 4], [0, 1], [2]], {}),
        ([5, 1, 3, 2, 4, 2, 6], {"window": 3}, [[1, 2], [0], [3, 5], [4], [6]], {}),
        ([3, 3, 4, 4, 5, 5], {"min_elements": 6, "window": 3}, [[0, 1], [3, 2], [4, 5]], {}),
        ([2, 3, 20], {}, [[0, 1], [2]], {}),
        ([2, 3, 20, 30, 40], {"outliers": "drop"}, [[0, 1]], {"outlier": 3}),
        ([20, 30, 2, 3], {"outliers": "drop", "window": 2}, [[2, 3]], {"outlier": 2}),
        ([20, 30], {"outliers": "drop"}, [], {"outlier": 2}),
    ],
)
def test_worked_examples_of_planning(loader, tmp_path, lengths, sizes, keys, expected, dropped):
    samples = sequences(sizes)
    batch = {"key": "tokens", "max_elements": 10, "lengths": lengths, **keys}
    stream = loader(ragged_spec(tmp_path, batch, samples))
    batches = list(stream)
    assert indices(batches) == expected
    for batch, members in zip(batches, expected, strict=True):
        concat = keys.get("concat", {}).get("tokens")
        assert_same(batch["tokens"], merged([samples[index] for index in members], 0, concat))
    assert dropped_by(stream.stats()) == dropped
    assert indices(stream) == expected, "nothing is carried into the next epoch"


@BOTH_PATHS
def test_the_cost_counts_padding_on_every_axis(loader, tmp_path, lengths):
    samples = [grey(np.ones(shape)) for shape in [(1, 6), (6, 1), (2, 3)]]
    batch = {"key": "image", "max_elements": 20, "lengths": lengths}
    assert indices(loader(picture_spec(tmp_path, batch, samples))) == [[0], [1], [2]]


@BOTH_PATHS
@pytest.mark.parametrize("rank", [0, 1])
def test_an_outlier_can_be_an_error_on_every_rank(loader, tmp_path, lengths, rank):
    batch = {"max_elements": 10, "outliers": "error", "lengths": lengths}
    batches = loader(
        ragged_spec(tmp_path, batch, sequences([2, 3, 20, 4])), rank=rank, world_size=2
    )
    with pytest.raises(ringfeed.SampleError, match=r"sample 2 .*(outliers|max_elements)"):
        list(batches)


@BOTH_PATHS
def test_the_last_step_is_split_among_the_ranks(daemon, tmp_path, lengths):
    spec = ragged_spec(tmp_path, {"max_elements": 10, "lengths": lengths}, sequences([2] * 5))

    def dealt(world_size, spec=spec):
        return [indices(epoch) for epoch in run_ranks(daemon, spec, world_size)[0]]

    assert dealt(2) == [[[0, 1, 2]], [[3, 4]]]
    assert dealt(3) == [[[0, 1]], [[2]], [[3, 4]]]
    assert dealt(6) == [[[0]], [[1]], [[2]], [[3]], [[4]], [[]]]
    assert dealt(6, {**spec, "even": False})[5] == []
    (empty,) = run_ranks(daemon, spec, 6)[0][5]
    assert (empty["tokens"].tolist(), empty.mask.tolist()) == ([[0]], [False])
    assert (empty.token_mask("tokens").tolist(), empty.step_elements) == ([[False]], 10)
    epochs, stats = run_ranks(daemon, with_batch(spec, last="drop"), 2)
    assert (epochs, dropped_by(*stats)) == ([[], []], {"remainder": 5})


@pytest.fixture(scope="module")
def daemons():
    with Daemon("--workers", 1) as one, Daemon("--workers", 4) as four:
        yield one, four


def random_stream(folder, seed):
    """Samples, a spec for them and a world size."""
    random = np.random.default_rng(seed)

    def pick(*values):
        return values[random.integers(len(values))]

    longest = pick(3, 30, 200)
    samples = random_sequences(seed, pick(5, 60, 400), longest, shortest=0)
    most = int(random.integers(longest // 2 + 1, 6 * longest))
    batch = {
        "max_elements": most,
        "min_elements": pick(None, None, most // 2 + 1, most),
        "max_samples": pick(None, None, 3),
        "window": pick(1, 7, 50, 10_000),
        "outliers": pick("keep", "drop"),
        "concat": pick(None, None, {"tokens": 0}),
    }
    if seed % 8 >= 6:
        batch = {"size": pick(1, 4, 9)}
    batch |= {"key": "tokens", "last": pick("keep", "keep", "drop"), "pad": {"tokens": -1}}
    batch = {key: value for key, value in batch.items() if value is not None}
    ops = [{"op": "filter", "min_length": 2, "max_length": longest - 1}] * (seed % 2)
    spec = ragged_spec(folder, batch, samples, ops=ops, shuffle=pick(True, False), seed=seed)
    return samples, spec, pick(1, 2, 3, 5)


@pytest.mark.parametrize("seed", range(40))
def test_random_streams_keep_every_promise(daemons, tmp_path, seed):
    samples, spec, world_size = random_stream(tmp_path, seed)
    runs = [
        run_ranks(daemon, with_batch(spec, lengths=lengths), world_size)
        for daemon in daemons
        for lengths in PATHS
    ]
    (epochs, stats), keys = runs[0], spec["batch"]
    for other_epochs, other_stats in runs[1:]:
        for epoch, other in zip(epochs, other_epochs, strict=True):
            assert [*map(content, other)] == [*map(content, epoch)]
        assert [*map(dropped_by, other_stats)] == [*map(dropped_by, stats)]

    assert {tuple(batch.step for batch in epoch) for epoch in epochs} == {(*range(len(epochs[0])),)}
    most = keys.get("max_elements", np.inf)
    for step in zip(*epochs, strict=True):
        real = sum(len(samples[index]) for index in all_indices(step))
        assert {batch.step_elements for batch in step} == {real}
        for batch in (batch for batch in step if batch.count):
            members = [samples[index] for index in batch.indices]
            assert_same(batch["tokens"], merged(members, -1, keys.get("concat", {}).get("tokens")))
            assert batch["tokens"].size <= most or (batch.count, keys["outliers"]) == (1, "keep")
            assert batch.count <= keys.get("max_samples", keys.get("size", np.inf))

    kept = list(range(len(samples)))
    for op in spec["ops"]:
        kept = [
            index for index in kept if op["min_length"] <= len(samples[index]) <= op["max_length"]
        ]
    wanted = [i for i in kept if len(samples[i]) <= most or keys["outliers"] == "keep"]
    delivered, dropped = all_indices(*epochs), dropped_by(*stats)
    assert delivered == sorted(set(delivered) & set(wanted))
    assert sum(rank["delivered"] for rank in stats) == len(delivered)
    assert dropped.pop("filtered", 0) == len(samples) - len(kept)
    assert dropped.pop("outlier", 0) == len(kept) - len(wanted)
    assert sum(dropped.values()) == len(wanted) - len(delivered)
    assert keys["last"] == "drop" or not dropped


@BOTH_PATHS
def test_an_epoch_is_one_list_of_batches_at_any_world_size(daemon, tmp_path, lengths):
    batch = {"max_elements": 100, "window": 64, "last": "drop", "lengths": lengths}
    spec = ragged_spec(tmp_path, batch, random_sequences(2, 500, 30), shuffle=True)
    (alone,), _ = run_ranks(daemon, spec, 1)
    ranks, _ = run_ranks(daemon, spec, 3)
    dealt = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert indices(dealt) == indices(alone)[: len(alone) // 3 * 3]
    widths = [batch["tokens"].shape[1] for batch in alone[:8]]
    assert widths != sorted(widths), "a window's batches are shuffled"


@BOTH_PATHS
def test_an_epoch_is_the_same_however_it_is_reached(loader, tmp_path, lengths):
    batch = {"max_elements": 100, "min_elements": 80, "window": 40, "lengths": lengths}
    spec = ragged_spec(tmp_path, batch, random_sequences(3, 600, 30), shuffle=True)
    straight, hurried = loader(spec), loader(spec)
    epochs = [[*map(content, straight)] for _ in range(3)]
    assert epochs[0][0][-1] != epochs[1][0][-1]
    assert content(next(iter(hurried))) == epochs[0][0]
    assert [*map(content, hurried)] == epochs[1]
    for epoch in [0, 2, 2]:
        hurried.set_epoch(epoch)
        assert [*map(content, hurried)] == epochs[epoch]


@pytest.mark.parametrize("batch", [{"max_elements": 90, "window": 20}, {"size": 7}])
def test_len_and_steps_tell_each_epoch_beforehand(loader, tmp_path, batch):
    ops = [{"op": "filter", "min_length": 5}]
    spec = ragged_spec(tmp_path, batch, random_sequences(4, 600, 60), ops=ops, shuffle=True)
    batches = loader(spec, rank=1, world_size=2)
    told = [batches.steps(epoch) for epoch in range(6)]
    assert [(len(batches), len(indices(batches))) for _ in told] == [(n, n) for n in told]
    assert len(set(told)) > 1 or "size" in batch


def test_len_is_a_type_error_where_only_loading_can_tell(loader, tmp_path):
    samples = random_sequences(5, 50, 9)
    fixed = ragged_spec(tmp_path, {"size": 7, "lengths": "on_load"}, samples)
    dynamic = {**fixed, "batch": {"max_elements": 30, "lengths": "on_load"}}
    assert len(loader(fixed)) == 8
    for spec in [dynamic, {**fixed, "ops": [{"op": "filter", "min_length": 2}]}]:
        batches = loader(spec)
        for ask in [len, lambda batches: batches.steps(0)]:
            with pytest.raises(TypeError, match="only loading can tell"):
                ask(batches)
        assert list(batches)
        told = loader({**spec, "steps_per_epoch": 30})
        assert (len(told), told.steps(4), len(list(told))) == (30, 30, 30)


@BOTH_PATHS
def test_steps_per_epoch_counts_what_stays_unread(daemon, tmp_path, lengths):
    batch = {"max_elements": 60, "window": 30, "lengths": lengths}
    spec = ragged_spec(tmp_path, batch, random_sequences(6, 200, 20), steps_per_epoch=5)
    epochs, stats = run_ranks(daemon, spec, 2)
    assert [len(epoch) for epoch in epochs] == [5, 5]
    assert dropped_by(*stats) == {"unread": 200 - len(set(all_indices(*epochs)))}


@BOTH_PATHS
def test_ranks_can_each_have_their_own_part_of_the_source(daemon, tmp_path, lengths):
    samples = random_sequences(7, 90, 20)
    batch = {"max_elements": 60, "window": 10, "lengths": lengths}
    spec = ragged_spec(tmp_path, batch, samples, shuffle=True, shard="rank", steps_per_epoch=40)
    epochs, _ = run_ranks(daemon, spec, 3)
    assert [len(epoch) for epoch in epochs] == [40] * 3
    assert sorted(index for epoch in epochs for index in {*all_indices(epoch)}) == [*range(90)]
    for batch in epochs[1]:
        members = [samples[index] for index in batch.indices]
        assert_same(batch["tokens"], placed(members, batch["tokens"].shape))


@BOTH_PATHS
@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize(
    "batch", [{"max_elements": 70, "window": 16}, {"size": 5, "key": "tokens"}, {"size": 5}]
)
def test_step_elements_spans_ranks_and_accumulation(daemon, tmp_path, lengths, accumulate, batch):
    keys = {**batch, "accumulate": accumulate, "lengths": lengths}
    spec = ragged_spec(tmp_path, keys, random_sequences(8, 203, 25), shuffle=True)
    steps = list(zip(*run_ranks(daemon, spec, 3)[0], strict=True))
    assert len(steps) > 8
    for first in range(0, len(steps), accumulate):
        group = [chunk for step in steps[first : first + accumulate] for chunk in step]
        tokens = sum(np.count_nonzero(chunk["tokens"]) for chunk in group)
        expected = len(all_indices(group)) if batch == {"size": 5} else tokens
        assert {chunk.step_elements for chunk in group} == {expected}


@pytest.mark.parametrize(
    ("batch", "least", "most"),
    [
        ({"size": 16}, 0.42, 0.45),
        ({"max_elements": 16_384}, 0, 0.004),
        ({"max_elements": 16_384, "window": 500}, 0.004, 0.06),
    ],
)
def test_stats_give_the_padding_share_that_mlx_data_publishes(loader, tmp_path, batch, least, most):
    samples = random_sequences(9, 10_000, 1023, shortest=64)
    spec = ragged_spec(tmp_path, {"key": "tokens", **batch}, samples)
    for lengths in PATHS:
        batches = loader(with_batch(spec, lengths=lengths))
        assert batches.stats()["padding_share"] == 0
        share = 1 - sum(map(len, samples)) / sum(batch["tokens"].size for batch in batches)
        assert least < share < most
        assert batches.stats()["padding_share"] == pytest.approx(share)


@BOTH_PATHS
def test_a_worker_killed_in_mid_window_changes_no_byte(serve, loader, tmp_path, lengths):
    batch = {"max_elements": 2000, "min_elements": 1900, "window": 1500, "lengths": lengths}
    spec = ragged_spec(tmp_path, batch, random_sequences(10, 30_000, 60), shuffle=True, prefetch=4)
    daemon = serve("--workers", 1)
    (worker,) = daemon.worker_pids(1)
    with daemon.loader(spec) as batches, ThreadPoolExecutor(1) as pool:
        epoch = map(content, batches)
        found = [next(epoch)]

        def has_stalled():
            before = len(found)
            daemon.status()
            return len(found) == before

        # Frozen while the trainer reads on, it is sure to die with tasks in hand.
        os.kill(worker, signal.SIGSTOP)
        try:
            rest = pool.submit(lambda: [found.append(batch) for batch in epoch])
            wait_until(has_stalled)
            assert not rest.done()
        finally:
            os.kill(worker, signal.SIGKILL)
        rest.result()
    assert found == [*map(content, loader(spec))]
    assert "was killed by SIGKILL" in daemon.log.read_text()


@BOTH_PATHS
def test_a_small_memory_budget_changes_no_byte(serve, loader, tmp_path, lengths):
    """An epoch is 8 MB, a window 0.4 MB, and the last sample alone 0.6 MB."""
    samples = sequences([*np.random.default_rng(11).integers(1, 1000, 4000), 150_000])
    batch = {"max_elements": 50_000, "min_elements": 45_000, "window": 200, "lengths": lengths}
    spec = ragged_spec(tmp_path, batch, samples, shuffle=True, prefetch=64)
    daemon, roomy = serve("--workers", 2, "--memory", "4MiB"), loader(spec)
    tight = daemon.loader(spec)
    for _ in range(2):
        assert [*map(content, list(tight))] == [*map(content, roomy)]
        assert 0 < daemon.status()["memory"]["used_bytes"] <= 4 << 20


def test_only_a_loaded_window_has_to_fit_in_memory(serve, tmp_path):
    spec = ragged_spec(tmp_path, {"max_elements": 50_000}, random_sequences(12, 4000, 1000))
    daemon = serve("--workers", 2, "--memory", "4MiB")
    with daemon.loader(spec) as planned:
        assert all_indices(planned) == list(range(4000))
    with pytest.raises(ringfeed.DaemonError, match=r"needs at least.*--memory"):
        list(daemon.loader(with_batch(spec, lengths="on_load")))
