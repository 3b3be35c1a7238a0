"""Fixed shapes for compiled models: chunks of allowed row counts, and allowed lengths."""

from itertools import groupby

import numpy as np
import pytest

import ringfeed
from harness import npy_spec, numbered
from sequences import (
    BOTH_PATHS,
    all_indices,
    assert_same,
    content,
    indices,
    placed,
    ragged_spec,
    random_sequences,
    run_ranks,
    sequences,
    with_batch,
)


def by_step(chunks):
    return [list(step) for _, step in groupby(chunks, lambda chunk: chunk.step)]


@BOTH_PATHS
@pytest.mark.parametrize(
    ("size", "keys", "rows"),
    [
        (8, {"sizes": [4, 8]}, [8]),
        (10, {"sizes": [4, 8]}, [4, 4, 4]),
        (7, {"sizes": [1, 2, 4]}, [1] * 7),
        (7, {"sizes": [1, 2, 4], "strategy": "fewest"}, [4, 4]),
        (6, {"sizes": [1, 2, 4], "strategy": "fewest"}, [4, 2]),
        (5, {"sizes": [2, 4], "rules": ["5:2,2,2"]}, [2, 2, 2]),
        (1, {"sizes": [4, 8], "rules": ["1:8"]}, [8]),
        (7, {"sizes": [1, 2, 4], "rules": ["7:4,2,1"]}, [4, 2, 1]),
        (3, {"sizes": [1, 4], "rules": ["3:4", "3:1,4"]}, [1, 4]),
    ],
)
def test_a_batch_comes_as_chunks_with_padding_in_the_last(
    loader, tmp_path, lengths, size, keys, rows
):
    x, batch = numbered(3 * size, 2), {"size": size, "pad": {"x": -1}, "lengths": lengths, **keys}
    stream = loader(npy_spec(tmp_path, batch, {"x": x}, prefetch=2))
    assert (len(stream), stream.steps(0)) == (3 * len(rows), 3)
    steps = by_step(stream)
    assert [chunks[0].step for chunks in steps] == [0, 1, 2]
    for chunks, real in zip(steps, np.split(x, 3), strict=True):
        assert [len(chunk["x"]) for chunk in chunks] == rows
        assert [chunk.last_chunk for chunk in chunks] == [False] * (len(rows) - 1) + [True]
        assert [chunk.count for chunk in chunks] == [*rows[:-1], size - sum(rows[:-1])]
        assert {chunk.step_elements for chunk in chunks} == {size}
        whole = np.concatenate([chunk["x"] for chunk in chunks])
        assert_same(whole, placed(real, (sum(rows), 2), -1))
        assert_same(np.concatenate([chunk.mask for chunk in chunks]), whole[:, 0] >= 0)
    assert stream.stats()["delivered"] == 3 * size


@pytest.mark.parametrize(
    "keys",
    [
        *(
            {"rules": [text]}
            for text in ["5", "5:2,2", "3:", "2:2,2", "3:4,1", "4:x", "4:-4", "0:4"]
        ),
        {"sizes": [0, 4]},
        {"sizes": [-4]},
        {"strategy": "most"},
        {"pad_to": [0]},
    ],
    ids=str,
)
def test_junk_is_refused_by_its_key(loader, tmp_path, keys):
    spec = ragged_spec(tmp_path, {"size": 5, "sizes": [1, 2, 4], **keys}, sequences([1, 2]))
    with pytest.raises(ringfeed.SpecError, match=rf"batch\.{next(iter(keys))}"):
        loader(spec)


@BOTH_PATHS
def test_pad_to_takes_the_least_length_that_fits_and_counts_in_the_cost(loader, tmp_path, lengths):
    samples = sequences([1, 2, 4, 5, 5, 9])
    batch = {"max_elements": 16, "pad_to": [16, 4, 8], "lengths": lengths}
    batches = list(loader(ragged_spec(tmp_path, batch, samples)))
    assert indices(batches) == [[0, 1, 2], [3, 4], [5]]
    assert [batch["tokens"].shape for batch in batches] == [(3, 4), (2, 8), (1, 16)]
    assert batches[1].lengths("tokens").tolist() == [5, 5]


@BOTH_PATHS
@pytest.mark.parametrize("batch", [{"size": 2}, {"max_elements": 100}])
def test_a_sample_longer_than_pad_to_allows_is_an_error(loader, tmp_path, lengths, batch):
    batch = {**batch, "pad_to": [4, 8], "lengths": lengths}
    with pytest.raises(ringfeed.SampleError, match=r"sample 3 .*pad_to"):
        list(loader(ragged_spec(tmp_path, batch, sequences([1, 8, 2, 9]))))


@BOTH_PATHS
def test_a_rank_with_fewer_chunks_gets_empty_ones_of_the_least_shape(daemon, tmp_path, lengths):
    batch = {"max_elements": 24, "sizes": [2, 8], "pad_to": [4, 16], "lengths": lengths}
    spec = ragged_spec(tmp_path, batch, sequences([3] * 5 + [10]))
    epochs, _ = run_ranks(daemon, spec, 2)
    assert [[(c.count, c["tokens"].shape, c.last_chunk) for c in epoch] for epoch in epochs] == [
        [(2, (2, 4), False), (2, (2, 4), False), (1, (2, 4), True)],
        [(1, (2, 16), False), (0, (2, 4), False), (0, (2, 4), True)],
    ]


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(
    "batch",
    [
        {"max_elements": 300, "window": 70},
        {"max_elements": 300, "min_elements": 200, "window": 70, "strategy": "fewest"},
        {"size": 11, "rules": ["11:8,4"], "last": "pad"},
    ],
)
def test_an_epoch_has_no_shape_outside_the_allowed_set(daemon, tmp_path, batch, world_size):
    sizes, pad_to, samples = [2, 4, 8], [8, 24, 64], random_sequences(world_size, 331, 64)
    keys = {**batch, "sizes": sizes, "pad_to": pad_to, "pad": {"tokens": -1}}
    spec = ragged_spec(tmp_path, keys, samples, shuffle=True, prefetch=3)
    epochs, _ = run_ranks(daemon, spec, world_size)
    loaded, _ = run_ranks(daemon, with_batch(spec, lengths="on_load"), world_size)
    assert [[*map(content, epoch)] for epoch in loaded] == [[*map(content, e)] for e in epochs]
    assert all_indices(*epochs) == list(range(331))

    for chunk in (chunk for epoch in epochs for chunk in epoch):
        rows, length = chunk["tokens"].shape
        assert rows in sizes
        assert length in pad_to
        expected = placed([samples[index] for index in chunk.indices], (rows, length), -1)
        assert_same(chunk["tokens"], expected)
        assert_same(chunk.token_mask("tokens"), expected > 0)
        assert_same(chunk.mask, np.arange(rows) < chunk.count)
    for ranks in zip(*map(by_step, epochs), strict=True):
        real = sum(len(samples[index]) for index in all_indices(*ranks))
        for chunks in ranks:
            assert [chunk.last_chunk for chunk in chunks] == [False] * (len(ranks[0]) - 1) + [True]
            assert {chunk.step_elements for chunk in chunks} == {real}
            cost = sum(chunk.count * chunk["tokens"].shape[1] for chunk in chunks)
            assert cost <= batch.get("max_elements", np.inf)
    with daemon.loader(spec, rank=world_size - 1, world_size=world_size) as loader:
        assert (len(loader), loader.steps(0)) == (len(epochs[0]), len(by_step(epochs[0])))


@BOTH_PATHS
def test_every_hf_argument_has_the_allowed_shape(loader, tmp_path, lengths):
    batch = {
        "max_elements": 64,
        "sizes": [4],
        "pad_to": [8, 16],
        "format": "hf",
        "lengths": lengths,
    }
    chunks = list(loader(ragged_spec(tmp_path, batch, random_sequences(0, 50, 16))))
    shapes = {tuple(value.shape for value in chunk.values()) for chunk in chunks}
    assert shapes == {((4, 8),) * 3, ((4, 16),) * 3}


@BOTH_PATHS
def test_packed_rows_come_in_chunks_too(loader, tmp_path, lengths):
    samples = random_sequences(1, 100, 16)
    batch = {"pack": 16, "size": 5, "sizes": [2], "lengths": lengths}
    chunks = list(loader(ragged_spec(tmp_path, batch, samples)))
    assert [chunk.count for chunk in chunks[:6]] == [2, 2, 1] * 2
    assert all_indices(chunks) == list(range(100))
    for chunk in chunks:
        assert chunk["tokens"].shape == chunk["position_ids"].shape == (2, 16)
        assert chunk["cu_seqlens"][-1] == 32
        real = chunk["tokens"][chunk["segment_ids"] > 0]
        assert_same(real, np.concatenate([samples[index] for index in chunk.indices]))
