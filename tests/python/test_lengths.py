"""Lengths from offsets, sizes files and the length index, and the ops truncate and filter."""

import numpy as np
import pytest
from PIL import Image

import ringfeed
from test_ragged import PATHS, assert_epoch_equals, padded, ragged, saved, sequences

DECODE = {"op": "decode_image"}


def photos(folder, count=30):
    """Saves images of many sizes, and returns their source and their pixels."""
    rng = np.random.default_rng(0)
    images = [
        rng.integers(256, size=(*rng.integers(2, 12, 2), 3), dtype="u1") for _ in range(count)
    ]
    (folder / "photos/class").mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"photos/class/{number:02}.png")
    return {"kind": "image_folder", "path": str(folder / "photos")}, images


def budgeted(source, ops=(), **batch):
    return {"source": source, "ops": list(ops), "batch": {"max_elements": 900, **batch}}


def groups(stream):
    return [batch.indices.tolist() for batch in stream]


def cached(daemon):
    return {path: path.stat().st_ino for path in daemon.cache.glob("ringfeed/lengths/*")}


@PATHS
@pytest.mark.parametrize("batch", [{"size": 16}, {"max_elements": 64, "window": 100}])
def test_filter_and_truncate_equal_numpy(loader, tmp_path, batch, lengths):
    samples = sequences(500, dtype="uint16")
    ops = [
        {"op": "filter", "min_length": 2, "max_length": 7},
        {"op": "truncate", "max_length": 5},
        {"op": "cast", "dtype": "int64"},
    ]
    source = ragged(tmp_path, samples)
    stream = loader(
        {"source": source, "ops": ops, "shuffle": True, "batch": {**batch, "lengths": lengths}}
    )
    seen = []
    for item in stream:
        expected = padded([samples[index][:5].astype("int64") for index in item.indices])
        np.testing.assert_array_equal(item["tokens"], expected, strict=True)
        seen += item.indices.tolist()
    assert sorted(seen) == [index for index, sample in enumerate(samples) if 2 <= len(sample) <= 7]
    assert stream.stats()["dropped_by"]["filtered"] == 500 - len(seen)


def test_offsets_tell_the_number_of_batches_without_an_index(loader, daemon, tmp_path):
    before = cached(daemon)
    ops = [{"op": "filter", "min_length": 3}, {"op": "truncate", "max_length": 6}]
    stream = loader(budgeted(ragged(tmp_path, sequences(2000)), ops))
    assert len(stream) == len(groups(stream)) > 1
    assert cached(daemon) == before


def test_sizes_the_index_and_loading_give_the_same_batches(loader, daemon, tmp_path):
    source, images = photos(tmp_path)
    sized = {**source, "sizes": saved(tmp_path / "s.npy", [image.shape for image in images])}
    before = cached(daemon)
    expected = groups(loader(budgeted(source, [DECODE], lengths="on_load")))
    stream = loader(budgeted(sized, [DECODE]))
    assert (len(stream), groups(stream)) == (len(expected), expected)
    assert cached(daemon) == before
    stream = loader(budgeted(source, [DECODE]))
    assert (len(stream), groups(stream)) == (len(expected), expected)
    assert len(cached(daemon)) == len(before) + 1
    assert_epoch_equals(stream, images, "image")


def test_the_index_is_reused_until_the_data_or_the_file_changes(serve, tmp_path):
    daemon = serve("--workers", 2)
    source, images = photos(tmp_path)

    def attach():
        with daemon.loader(budgeted(source, [DECODE])) as stream:
            assert len(stream) > 1
            assert_epoch_equals(stream, images, "image")
        return cached(daemon)

    first = attach()
    assert attach() == first
    [file] = first
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + b"\x07")
    attach()
    assert file.read_bytes() == whole
    images[4] = np.full((13, 14, 3), 5, "u1")
    Image.fromarray(images[4]).save(tmp_path / "photos/class/04.png")
    attach()
    assert file.read_bytes() != whole


def test_a_bad_sample_fails_its_batch_and_not_the_attach(loader, daemon, tmp_path):
    source, _ = photos(tmp_path)
    (tmp_path / "photos/class/25.png").write_bytes(b"")
    before = cached(daemon)
    stream = loader(budgeted(source, [DECODE], window=10))
    with pytest.raises(ringfeed.SampleError, match=r"25\.png"):
        groups(stream)
    assert cached(daemon) == before


def test_a_filter_on_decoded_images_is_measured(loader, tmp_path):
    source, images = photos(tmp_path)
    ops = [DECODE, {"op": "filter", "min_length": 6}, {"op": "random_resized_crop", "size": 4}]
    kept = [index for index, image in enumerate(images) if len(image) >= 6]
    stream = loader({"source": source, "ops": ops, "batch": {"size": 4}})
    expected = [kept[start : start + 4] for start in range(0, len(kept), 4)]
    assert (len(stream), groups(stream)) == (len(expected), expected)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([2, 3], "there are 2 sizes in .*, but the source has 3 samples"),
        ([2, 4, 1], r'row 1 of .*s\.npy says 4 for axis 0, but "tokens" of sample 1 of .* has 3'),
        ([2, 3, -1], "row 2 of .* says -1"),
        ([[2, 1], [3, 1], [1, 1]], 'shapes of rank 2, but "tokens" has rank 1'),
        ([2.0, 3.0, 1.0], "sizes are integers"),
    ],
)
def test_sizes_that_disagree_with_the_source_are_refused(loader, tmp_path, sizes, message):
    source = ragged(tmp_path, [np.ones(length, "i4") for length in [2, 3, 1]])
    source["sizes"] = saved(tmp_path / "s.npy", sizes)
    with pytest.raises(ringfeed.SpecError, match=r"source\.sizes: .*" + message):
        loader(budgeted(source))
    with pytest.raises(ringfeed.SpecError, match=r"source\.sources\[0\]\.sizes: .*" + message):
        loader(budgeted({"kind": "mix", "sources": [source]}))


@pytest.mark.parametrize("error", [-1, 1])
def test_a_size_that_only_loading_can_refute_names_the_sample(loader, tmp_path, error):
    source, images = photos(tmp_path)
    sizes = np.array([image.shape for image in images])
    sizes[17, 0] += error
    stream = loader(budgeted({**source, "sizes": saved(tmp_path / "s.npy", sizes)}, [DECODE]))
    with pytest.raises(ringfeed.SampleError, match=r"17\.png|sample 17"):
        groups(stream)


def test_a_sample_that_a_mix_repeats_gets_other_crops(loader, tmp_path):
    def source(name, count):
        pixels = np.arange(count * 1600, dtype="int32").reshape(count, 40, 40)
        return {"kind": "npy", "fields": {"image": saved(tmp_path / name, pixels)}}

    mix = {"kind": "mix", "sources": [source("a.npy", 1), source("b.npy", 39)]}
    stream = loader(
        {"source": mix, "ops": [{"op": "random_crop", "size": 2}], "batch": {"size": 8}}
    )
    corners = np.concatenate([batch["image"][batch.sources == 0, 0, 0] for batch in stream])
    assert len(corners) == 20
    assert len(set(corners.tolist())) > 15
