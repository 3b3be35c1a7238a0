"""Packing whole samples into rows, and the arguments of a transformers model."""

from collections import defaultdict

import numpy as np
import pytest

import ringfeed
from harness import npy_spec, numbered
from sequences import (
    BOTH_PATHS,
    PATHS,
    all_indices,
    assert_same,
    content,
    dropped_by,
    indices,
    merged,
    ragged_spec,
    random_sequences,
    run_ranks,
    sequences,
    with_batch,
)


def segments(batch, field="tokens"):
    """Each segment's sample and values, after checking that all the bookkeeping agrees."""
    ids, found, positions, ends = batch["segment_ids"], [], [], [0]
    for row, values in zip(ids, batch[field], strict=True):
        padding, *sizes = np.bincount(row)
        assert row.tolist() == [*np.repeat(np.arange(len(sizes)) + 1, sizes), *[0] * padding]
        assert 0 not in sizes
        found += [values[row == number + 1] for number in range(len(sizes))]
        # A row's padding is a sequence of its own, so that no sample attends to it.
        for size in filter(None, [*sizes, padding]):
            positions.extend(range(size))
            ends.append(ends[-1] + size)
    assert ids.dtype == np.int32
    assert_same(batch["position_ids"], np.array(positions, np.int32).reshape(ids.shape))
    assert_same(batch["cu_seqlens"], np.array(ends, np.int32))
    assert_same(batch.token_mask(field), ids > 0)
    assert_same(batch.mask, ids.any(axis=1))
    assert batch.lengths(field).tolist() == np.count_nonzero(ids, axis=1)[: batch.count].tolist()
    return list(zip(batch.indices.tolist(), found, strict=True))


@BOTH_PATHS
def test_the_longest_goes_first_into_the_row_that_it_fits_best(loader, tmp_path, lengths):
    batch = {"pack": 8, "size": 2, "pad": {"tokens": -1}, "lengths": lengths}
    (batch,) = loader(ragged_spec(tmp_path, batch, sequences([1, 4, 6, 3])))
    assert {name: value.tolist() for name, value in batch.items()} == {
        "tokens": [[6, 7, 8, 9, 10, 11, -1, -1], [2, 3, 4, 5, 12, 13, 14, 1]],
        "position_ids": [[0, 1, 2, 3, 4, 5, 0, 1], [0, 1, 2, 3, 0, 1, 2, 0]],
        "segment_ids": [[1, 1, 1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 2, 2, 2, 3]],
        "cu_seqlens": [0, 6, 8, 12, 15, 16],
    }
    assert (batch.count, batch.indices.tolist(), batch.step_elements) == (2, [2, 1, 3, 0], 14)


@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
@pytest.mark.parametrize("world_size", [1, 3])
def test_every_sample_is_packed_whole_and_once(daemon, tmp_path, world_size, last):
    samples = random_sequences(world_size, 500, 32)
    batch = {"pack": 32, "size": 7, "window": 60, "last": last, "pad": {"tokens": -1}}
    spec = ragged_spec(tmp_path, batch, samples, shuffle=True, prefetch=2)
    epochs, stats = run_ranks(daemon, spec, world_size)
    loaded, _ = run_ranks(daemon, with_batch(spec, lengths="on_load"), world_size)
    assert [[*map(content, epoch)] for epoch in loaded] == [[*map(content, e)] for e in epochs]

    steps = list(zip(*epochs, strict=True))
    for step in steps:
        assert {batch.step_elements for batch in step} == {
            sum(len(samples[index]) for index in all_indices(step))
        }
        for batch in step:
            is_short = step is steps[-1] and last == "keep"
            assert batch["tokens"].shape == (max(batch.count, 1) if is_short else 7, 32)
            assert batch.count == 7 or step is steps[-1]
            assert_same(batch["tokens"] == -1, batch["segment_ids"] == 0)
            for index, values in segments(batch):
                assert_same(values, samples[index])
    counts = [batch.count for batch in steps[-1]]
    assert counts == sorted(counts, reverse=True)
    assert counts[0] - counts[-1] <= 1

    delivered, dropped = all_indices(*epochs), dropped_by(*stats)
    assert len(set(delivered)) == len(delivered) == sum(rank["delivered"] for rank in stats)
    assert len(delivered) + dropped.get("remainder", 0) == 500
    assert last == "drop" or not dropped


@BOTH_PATHS
def test_a_rank_with_no_row_left_gets_one_of_padding(loader, tmp_path, lengths):
    spec = ragged_spec(tmp_path, {"pack": 4, "size": 2, "lengths": lengths}, sequences([1, 2]))
    (batch,) = loader(spec, rank=1, world_size=2)
    assert (batch.count, batch["tokens"].tolist(), segments(batch)) == (0, [[0] * 4], [])
    (batch,) = loader(with_batch(spec, format="hf"), rank=1, world_size=2)
    assert (batch["labels"].tolist(), batch["cu_seq_lens_q"].tolist()) == ([[-100] * 4], [0, 4])


def test_rows_are_nearly_full_and_stats_say_how_full(loader, tmp_path):
    samples = random_sequences(0, 5000, 300)
    batches = loader(ragged_spec(tmp_path, {"pack": 2048, "size": 8}, samples, shuffle=True))
    sizes = [batch["tokens"].size for batch in batches]
    assert len(sizes) == batches.steps(0)
    assert batches.stats()["padding_share"] == pytest.approx(
        1 - sum(map(len, samples)) / sum(sizes)
    )
    assert batches.stats()["padding_share"] < 0.01


@BOTH_PATHS
def test_pack_fields_lie_as_the_key_does_and_others_have_a_row_a_segment(loader, tmp_path, lengths):
    samples = random_sequences(1, 80, 12)
    ops = [
        {"op": "cast", "field": "tokens", "dtype": "float64", "output": "weights"},
        {"op": "copy", "field": "tokens", "output": "apart"},
    ]
    batch = {"key": "tokens", "pack": 16, "size": 3, "pack_fields": ["weights"], "lengths": lengths}
    spec = ragged_spec(tmp_path, {**batch, "pad": {"weights": 0.5, "apart": -2}}, samples, ops=ops)
    batches = list(loader(spec))
    for batch in batches:
        assert_same(batch["weights"], np.where(batch["tokens"] > 0, batch["tokens"], 0.5))
        members = [samples[index] for index, _ in segments(batch, "weights")]
        assert_same(batch["apart"], merged(members, -2))
    assert all_indices(batches) == list(range(80))


@BOTH_PATHS
def test_samples_of_one_length_are_packed_too(loader, tmp_path, lengths):
    arrays = {"x": numbered(9, 3) + 1, "mask": numbered(9, 3) % 2 == 0, "y": np.arange(9) * 10}
    batch = {"key": "x", "pack": 7, "size": 2, "pack_fields": ["mask"], "lengths": lengths}
    batches = list(loader(npy_spec(tmp_path, batch, arrays, shuffle=True)))
    assert [batch.count for batch in batches] == [2, 2, 1]
    for batch in batches:
        assert_same(batch["y"], arrays["y"][batch.indices])
        for name in ["x", "mask"]:
            for index, values in segments(batch, name):
                assert_same(values, arrays[name][index])


@BOTH_PATHS
def test_a_pack_field_of_another_length_is_refused(loader, tmp_path, lengths):
    ops = [{"op": "truncate", "max_length": 3, "output": "short"}]
    batch = {"key": "tokens", "pack": 8, "size": 2, "pack_fields": ["short"], "lengths": lengths}
    with pytest.raises(ringfeed.SampleError, match=r"(?s)(?=.*sample 1\b)(?=.*short)"):
        list(loader(ragged_spec(tmp_path, batch, sequences([2, 5, 3]), ops=ops)))


@BOTH_PATHS
def test_an_overlong_sample_is_an_error_by_default(loader, tmp_path, lengths):
    batch = {"pack": 8, "size": 2, "lengths": lengths}
    with pytest.raises(ringfeed.SampleError, match=r"sample 2 .*overlong"):
        list(loader(ragged_spec(tmp_path, batch, sequences([8, 3, 9]))))


@pytest.mark.parametrize("overlong", ["split", "truncate"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_an_overlong_sample_is_split_or_truncated(daemon, tmp_path, overlong, world_size):
    samples = [*random_sequences(2, 90, 30), *sequences([8, 16, 17, 200])]
    ops = [{"op": "cast", "dtype": "int64", "output": "wide"}]
    batch = {"key": "tokens", "pack": 8, "size": 3, "window": 20, "pack_fields": ["wide"]}
    spec = ragged_spec(tmp_path, {**batch, "overlong": overlong}, samples, ops=ops, shuffle=True)
    for lengths in PATHS:
        epochs, stats = run_ranks(daemon, with_batch(spec, lengths=lengths), world_size)
        pieces = defaultdict(list)
        for step in zip(*epochs, strict=True):
            assert step[0].step_elements == sum(np.count_nonzero(b["tokens"]) for b in step)
            for batch in step:
                assert_same(batch["wide"], batch["tokens"].astype(np.int64))
                for index, values in segments(batch):
                    pieces[index].append(values.tolist())
        for index, sample in enumerate(samples):
            starts = range(0, len(sample), 8) if overlong == "split" else [0]
            assert sorted(pieces[index]) == [sample[at : at + 8].tolist() for at in starts]
        assert sum(rank["delivered"] for rank in stats) == len(samples)


@BOTH_PATHS
def test_an_empty_sample_is_accounted_for(loader, tmp_path, lengths):
    batch = {"pack": 4, "size": 2, "lengths": lengths}
    stream = loader(ragged_spec(tmp_path, batch, sequences([0, 3, 0, 4])))
    (batch,) = stream
    assert batch["tokens"].tolist() == [[4, 5, 6, 7], [1, 2, 3, 0]]
    assert stream.stats()["delivered"] + stream.stats()["dropped"] == 4


@BOTH_PATHS
def test_hf_unpacked(loader, tmp_path, lengths):
    # The pad value is a real token too, so only the lengths can tell what is padding.
    batch = {"size": 3, "last": "pad", "format": "hf", "pad": {"tokens": 2}, "lengths": lengths}
    (batch,) = loader(ragged_spec(tmp_path, batch, sequences([3, 1])))
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[1, 2, 3], [4, 2, 2], [2, 2, 2]],
        "labels": [[1, 2, 3], [4, -100, -100], [-100] * 3],
        "attention_mask": [[1, 1, 1], [1, 0, 0], [0, 0, 0]],
    }
    assert batch["input_ids"].dtype == batch["labels"].dtype == np.int64
    assert (batch.lengths("input_ids").tolist(), batch.step_elements) == ([3, 1], 4)


@BOTH_PATHS
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_hf_packed(loader, tmp_path, lengths, dtype):
    samples = [sample.astype(dtype) for sample in sequences([1, 4, 6, 3])]
    batch = {"pack": 8, "size": 2, "format": "hf", "lengths": lengths}
    (batch,) = loader(ragged_spec(tmp_path, batch, samples))
    arrays = {
        "input_ids": np.int64([[6, 7, 8, 9, 10, 11, 0, 0], [2, 3, 4, 5, 12, 13, 14, 1]]),
        "labels": np.int64(
            [[-100, 7, 8, 9, 10, 11, -100, -100], [-100, 3, 4, 5, -100, 13, 14, -100]]
        ),
        "position_ids": np.int64([[0, 1, 2, 3, 4, 5, 0, 1], [0, 1, 2, 3, 0, 1, 2, 0]]),
        "cu_seq_lens_q": np.int32([0, 6, 8, 12, 15, 16]),
        "cu_seq_lens_k": np.int32([0, 6, 8, 12, 15, 16]),
    }
    for name, expected in arrays.items():
        assert_same(batch[name], expected)
    rest = {name: (type(value), value) for name, value in batch.items() if name not in arrays}
    assert rest == {"max_length_q": (int, 6), "max_length_k": (int, 6), "use_cache": (bool, False)}


@BOTH_PATHS
def test_hf_keeps_a_sources_own_labels_and_no_other_field(loader, tmp_path, lengths):
    labels = np.int16([[-100, -100, 7], [8, -100, 9], [5, 6, -100]])
    arrays = {"ids": numbered(3, 3) + 1, "labels": labels, "topic": np.arange(3)}
    batch = {"key": "ids", "size": 4, "last": "pad", "format": "hf", "lengths": lengths}
    spec = npy_spec(tmp_path, batch, arrays)
    (plain,) = loader(spec)
    assert set(plain) == {"input_ids", "labels", "attention_mask"}
    assert_same(plain["labels"], np.int64([*labels, [-100] * 3]))
    (packed,) = loader(with_batch(spec, pack=7, size=2))
    assert indices([packed]) == [[0, 1, 2]]
    assert packed["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 0], [7, 8, 9, 0, 0, 0, 0]]
    expected = [[-100, -100, 7, -100, -100, 9, -100], [-100, 6, *[-100] * 5]]
    assert_same(packed["labels"], np.int64(expected))


@BOTH_PATHS
def test_hf_pads_a_sources_own_unsigned_labels_with_minus_100(loader, tmp_path, lengths):
    ops = [{"op": "cast", "dtype": "uint8", "output": "labels"}]
    batch = {"key": "tokens", "max_elements": 6, "format": "hf", "lengths": lengths}
    (batch,) = loader(ragged_spec(tmp_path, batch, sequences([1, 3]), ops=ops))
    assert_same(batch["labels"], np.int64([[1, -100, -100], [2, 3, 4]]))
