"""Index views, the order of a mix, further passes and a part for each rank."""

import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import ringfeed
from harness import npy_spec


def labelled(folder, labels, *views, size=4, **keys):
    arrays = {"x": np.arange(len(labels)), "label": np.asarray(labels)}
    return npy_spec(folder, {"size": size}, arrays, select=list(views), **keys)


def indices(stream):
    """An epoch's indices, which must be those of the rows that came with them."""
    found = []
    for batch in stream:
        assert batch["x"][: batch.count].tolist() == batch.indices.tolist()
        found += batch.indices.tolist()
    return found


def mixed(folder, lens, weights, size=4, **keys):
    sources = []
    for number, count in enumerate(lens):
        path = folder / f"{number}.npy"
        np.save(path, 1000 * number + np.arange(count))
        sources.append({"kind": "npy", "fields": {"x": str(path)}})
    source = {"kind": "mix", "sources": sources, "weights": weights}
    return {"source": source, "batch": {"size": size}, **keys}


def draws(stream):
    """An epoch's (source, index) pairs, which must be those of the rows that came with them."""
    found = []
    for batch in stream:
        assert batch["x"].tolist() == (1000 * batch.sources.astype(int) + batch.indices).tolist()
        found += zip(batch.sources.tolist(), batch.indices.tolist(), strict=True)
    return found


def of_source(number, pairs):
    return [index for source, index in pairs if source == number]


@pytest.mark.parametrize(("count", "fraction"), [(10, 0.7), (15, 0.7), (5, 0.5), (7, 0.5), (4, 1)])
def test_a_split_rounds_as_python_does(loader, tmp_path, count, fraction):
    cut = round(count * fraction)
    for part, expected in enumerate([range(cut), range(cut, count)]):
        view = {"view": "split", "fraction": fraction, "part": part}
        assert indices(loader(labelled(tmp_path, [0] * count, view))) == list(expected)


@pytest.mark.parametrize("stratify", [None, "label"])
def test_streams_with_different_seeds_agree_on_a_shuffled_split(loader, tmp_path, stratify):
    labels = np.repeat([0, 1, 2], [50, 30, 20])

    def part(number, **keys):
        view = {"view": "split", "fraction": 0.8, "shuffle": True, "stratify": stratify, **keys}
        stream = loader(
            labelled(tmp_path, labels, {**view, "part": number}, shuffle=True, seed=number)
        )
        first, second = indices(stream), indices(stream)
        assert first != second
        assert sorted(first) == sorted(second)
        return sorted(first)

    train, validation = part(0), part(1)
    assert sorted(train + validation) == list(range(100))
    assert len(validation) == 20
    assert validation != part(1, seed=1)
    if stratify:
        assert np.bincount(labels[validation]).tolist() == [10, 6, 4]


@pytest.mark.parametrize(("index", "block"), [(0, [0, 1, 2, 3]), (1, [4, 5, 6]), (2, [7, 8, 9])])
def test_folds(loader, tmp_path, index, block):
    for part, expected in enumerate([sorted(set(range(10)) - set(block)), block]):
        view = {"view": "fold", "k": 3, "index": index, "part": part}
        assert indices(loader(labelled(tmp_path, [0] * 10, view))) == expected


@pytest.mark.parametrize("dtype", ["uint8", ">i4", "float16"])
@pytest.mark.parametrize(("view", "each"), [("oversample", 2), ("undersample", 1)])
def test_classes_are_balanced(loader, tmp_path, dtype, view, each):
    labels = np.array([0, 2, 2, 0, 1], dtype)
    stream = loader(labelled(tmp_path, labels, {"view": view, "field": "label"}))
    assert len(stream) == -(-3 * each // 4)
    assert Counter(labels[indices(stream)].tolist()) == {0: each, 1: each, 2: each}


def test_views_apply_in_order(loader, tmp_path):
    labels = np.arange(10_000) % 7
    views = [
        {"view": "range", "start": 100, "stop": 9000},
        {"view": "filter", "field": "label", "values": [1, 5]},
        {"view": "filter", "field": "x", "min": 4000},
        {"view": "indices", "indices": [900, 0, 900, 3]},
    ]
    left = [x for x in range(4000, 9000) if x % 7 in (1, 5)]
    expected = [left[place] for place in [900, 0, 900, 3]]
    assert indices(loader(labelled(tmp_path, labels, *views))) == expected


def test_a_billion_samples_are_split_without_a_list(loader, tmp_path):
    with (tmp_path / "tokens.bin").open("wb") as sparse:
        sparse.truncate(10**9)
    source = {"kind": "tokens", "path": str(tmp_path / "tokens.bin"), "dtype": "uint8", "length": 1}
    views = [
        {"view": "split", "fraction": 0.5, "part": 1, "shuffle": True},
        {"view": "fold", "k": 5, "index": 2, "part": 0},
    ]
    stream = loader({"source": source, "select": views, "shuffle": True, "batch": {"size": 8}})
    assert len(stream) == 400_000_000 // 8
    assert len(set(next(iter(stream)).indices.tolist())) == 8


@pytest.mark.parametrize("joined", [False, True])
def test_labels_are_read_without_the_images(loader, tmp_path, joined):
    for name, size in [("cat/0.jpg", 1), ("dog/0.jpg", 100), ("eel/0.jpg", 2)]:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(b"x" * size)
    # Reading the dog would fail.
    source = {"kind": "image_folder", "path": str(tmp_path), "max_file_size": 10}
    source = {"kind": "concat", "sources": [source]} if joined else source
    view = {"view": "filter", "field": "label", "values": ["eel", "cat"]}
    (batch,) = loader({"source": source, "select": [view], "batch": {"size": 4}})
    assert (batch["image"], batch.indices.tolist()) == ([b"x", b"xx"], [0, 2])


@pytest.mark.parametrize("lengths", ["index", "on_load"])
@pytest.mark.parametrize(
    "keys", [{"select": [{"view": "indices", "indices": [0] * 8}]}, {"steps_per_epoch": 2}]
)
def test_each_use_of_a_sample_gets_its_own_random_choices(loader, tmp_path, keys, lengths):
    (tmp_path / "class").mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "class/0.png")
    spec = {
        "source": {"kind": "image_folder", "path": str(tmp_path)},
        "ops": [{"op": "decode_image"}, {"op": "random_crop", "size": 4}],
        "batch": {"size": 4, "lengths": lengths},
        **keys,
    }
    assert len({crop.tobytes() for batch in loader(spec) for crop in batch["image"]}) == 8


@pytest.mark.parametrize(
    ("view", "message"),
    [
        ({"view": "splat"}, 'select[0].view: unknown value "splat"; the nearest is "split"'),
        ({"view": "split", "fraction": 90, "part": 0}, "select[0].fraction: expected a number"),
        ({"view": "oversample", "field": "lable"}, 'the nearest is "label"'),
        ({"view": "indices", "indices": [1, 3]}, "select[0].indices[1]: 3 is too large"),
    ],
)
def test_a_bad_view_is_refused(loader, tmp_path, view, message):
    with pytest.raises(ringfeed.SpecError, match=re.escape(message)):
        loader(labelled(tmp_path, [0, 1, 2], view))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_has_its_shares_in_every_batch_and_cycles_each_source(loader, tmp_path, shuffle):
    stream = loader(mixed(tmp_path, [20, 60], [3, 1], shuffle=shuffle))
    assert len(stream) == 20
    epochs = [draws(stream) for _ in range(3)]
    for epoch in epochs:
        assert np.reshape([source for source, _ in epoch], (20, 4)).sum(1).tolist() == [1] * 20
        passes = np.reshape(of_source(0, epoch), (3, 20))
        assert np.sort(passes).tolist() == [list(range(20))] * 3
        assert len(np.unique(passes, axis=0)) == (3 if shuffle else 1)
    assert sorted(index for epoch in epochs for index in of_source(1, epoch)) == list(range(60))


def test_views_apply_to_each_source_of_a_mix(loader, tmp_path):
    held_out = [{"view": "split", "fraction": 0.8, "part": 1}]
    found = draws(loader(mixed(tmp_path, [10, 20, 5], [1, 1, 0], select=held_out)))
    assert len(found) == 2 + 4 + 1
    assert set(of_source(0, found)) == {8, 9}
    assert set(of_source(1, found)) <= {16, 17, 18, 19}
    assert not of_source(2, found)
    with pytest.raises(ringfeed.SpecError, match=r"no sample of source\.sources\[1\] is left"):
        loader(mixed(tmp_path, [10, 2], [1, 1], select=held_out))


def test_a_source_that_runs_out_starts_again_reshuffled(loader, tmp_path):
    stream = loader(labelled(tmp_path, [0] * 10, shuffle=True, steps_per_epoch=5))
    assert len(stream) == 5
    first, second = np.reshape(indices(stream), (2, 10)).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_steps_per_epoch_sets_the_length_of_a_mix(loader, tmp_path):
    found = draws(loader(mixed(tmp_path, [3, 5], [1, 3], steps_per_epoch=30, shuffle=True)))
    assert Counter(of_source(0, found)) == dict.fromkeys(range(3), 10)
    assert Counter(of_source(1, found)) == dict.fromkeys(range(5), 18)


def test_each_rank_has_its_own_part_of_each_source(loader, tmp_path):
    spec = mixed(tmp_path, [7, 11], [1, 1], shard="rank", steps_per_epoch=6, shuffle=True)
    for rank in range(3):
        found = draws(loader(spec, rank=rank, world_size=3))
        for source, count in enumerate([7, 11]):
            assert len(of_source(source, found)) == 12
            assert set(of_source(source, found)) == set(range(rank, count, 3))


def test_a_rank_with_an_empty_part_is_refused(loader, tmp_path):
    spec = labelled(tmp_path, [0, 0], shard="rank", steps_per_epoch=1)
    with pytest.raises(ringfeed.Error, match=r"shard|steps_per_epoch"):
        list(loader(spec, rank=2, world_size=3))


def test_a_selected_mix_is_batched_by_its_own_lengths_on_both_paths(loader, tmp_path):
    lengths, sources = np.random.default_rng(0).integers(1, 30, (2, 50)), []
    for number, own in enumerate(lengths):
        paths = {name: str(tmp_path / f"{name}{number}.npy") for name in ["values", "offsets"]}
        np.save(paths["values"], np.repeat(1000 * number + np.arange(50), own))
        np.save(paths["offsets"], np.cumsum([0, *own]))
        sources.append({"kind": "ragged", **paths})

    def epoch(path):
        spec = {
            "source": {"kind": "mix", "sources": sources, "weights": [3, 1]},
            "select": [{"view": "split", "fraction": 0.8, "part": 0, "shuffle": True}],
            "shuffle": True,
            "batch": {"max_elements": 100, "window": 32, "lengths": path},
        }
        for batch in loader(spec):
            source, index = batch.sources.astype(int), batch.indices
            assert batch["tokens"].size <= 100
            assert batch["tokens"][:, 0].tolist() == (1000 * source + index).tolist()
            assert batch.lengths("tokens").tolist() == lengths[source, index].tolist()
            yield list(zip(source.tolist(), index.tolist(), strict=True))

    planned = list(epoch("index"))
    assert planned == list(epoch("on_load"))
    first = of_source(0, [pair for batch in planned for pair in batch])
    assert (len(first), len(set(first))) == (60, 40)
