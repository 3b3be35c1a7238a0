"""What batches hold: every sample once, the same bytes however they were loaded."""

import json

import numpy as np
import pytest
from PIL import Image

from harness import npy_spec, numbered, python

BOTH_PATHS = pytest.mark.parametrize("lengths", ["index", "on_load"])

RANK = """
spec, socket = json.loads(sys.argv[1]), sys.argv[2]
loader = ringfeed.Loader(spec, socket=socket)
epochs = [[(b.indices.tolist(), b["x"][: b.count, 0].tolist()) for b in loader] for _ in range(2)]
print(json.dumps({"epochs": epochs, "len": len(loader), "stats": loader.stats()}))
"""


@BOTH_PATHS
@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_every_sample_comes_exactly_once(daemon, tmp_path, monkeypatch, world_size, last, lengths):
    count, size = 1013, 7
    batch = {"size": size, "last": last, "lengths": lengths}
    spec = npy_spec(tmp_path, batch, {"x": numbered(count, 5)}, shuffle=True)
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    trainers = []
    for rank in range(world_size):
        monkeypatch.setenv("RANK", str(rank))
        trainers.append(python(RANK, json.dumps(spec), daemon.socket))
    ranks = [json.loads(trainer.communicate()[0]) for trainer in trainers]

    dropped = count % (size * world_size) if last == "drop" else 0
    orders = []
    for epoch in range(2):
        assert {len(rank["epochs"][epoch]) for rank in ranks} == {ranks[0]["len"]}
        batches = [batch for rank in ranks for batch in rank["epochs"][epoch]]
        order = [index for indices, _ in batches for index in indices]
        assert [first for _, firsts in batches for first in firsts] == [5 * i for i in order]
        assert len(set(order)) == len(order) == count - dropped
        orders.append(order)
    assert orders[0] != orders[1]
    assert sum(rank["stats"]["dropped"] for rank in ranks) == 2 * dropped
    assert sum(rank["stats"]["delivered"] for rank in ranks) == 2 * (count - dropped)


def picture_folder(folder, count):
    """Noisy images of many sizes, in two classes."""
    random = np.random.default_rng(0)
    for number in range(count):
        path = folder / "ab"[number % 2] / f"{number:03}.{'png' if number % 3 else 'jpg'}"
        path.parent.mkdir(exist_ok=True, parents=True)
        shape = (*random.integers(20, 90, 2), 3)
        Image.fromarray(random.integers(0, 256, shape, np.uint8)).save(path)
    return {"kind": "image_folder", "path": folder}


def contents(loader, epochs=2):
    return [
        (b.epoch, b.step, b.indices.tolist(), {k: (v.shape, v.tobytes()) for k, v in b.items()})
        for _ in range(epochs)
        for b in loader
    ]


def test_the_bytes_depend_on_neither_workers_nor_path_nor_prefetch(serve, tmp_path):
    ops = [
        {"op": "decode_image"},
        {"op": "random_resized_crop", "size": 32},
        {"op": "random_hflip"},
    ]
    images = {"source": picture_folder(tmp_path / "images", 61), "ops": ops}
    rows = npy_spec(tmp_path, {}, {"x": numbered(3001, 9), "y": np.arange(3001.0)})
    (tmp_path / "config.toml").write_text("[daemon]\nmax_group = 3\n")
    daemons = [serve("--workers", 1), serve("--workers", 4, "--config", tmp_path / "config.toml")]
    for stream, size in [(images, 16), (rows, 700)]:
        results = []
        for daemon in daemons:
            for lengths, path, prefetch in [("index", "planned", None), ("on_load", "windowed", 1)]:
                batch = {"size": size, "last": "pad", "lengths": lengths}
                spec = {**stream, "batch": batch, "shuffle": True, "prefetch": prefetch}
                with daemon.loader(spec) as loader:
                    results.append(contents(loader))
                    assert daemon.status()["trainers"][-1]["path"] == path
        assert results[0]
        assert all(result == results[0] for result in results)


@BOTH_PATHS
def test_padding_rows_are_rewritten_in_a_reused_slot(loader, tmp_path, lengths):
    batch = {"size": 3, "last": "pad", "pad": {"x": -1, "y": float("nan")}, "lengths": lengths}
    arrays = {"x": numbered(10, 2), "y": np.arange(10, dtype=np.float16), "z": np.ones(10, bool)}
    batches = loader(npy_spec(tmp_path, batch, arrays, prefetch=2))
    for _ in range(3):
        *full, last = [{"mask": b.mask.tolist(), **{k: b[k].copy() for k in b}} for b in batches]
        assert [batch["mask"] for batch in full] == [[True] * 3] * 3
        assert last["mask"] == last["z"].tolist() == [True, False, False]
        assert last["x"].tolist() == [[18, 19], [-1, -1], [-1, -1]]
        np.testing.assert_array_equal(last["y"], [9, np.nan, np.nan])


@BOTH_PATHS
def test_a_rank_with_no_sample_left_gets_one_padding_row_or_ends_early(loader, tmp_path, lengths):
    spec = npy_spec(tmp_path, {"size": 4, "lengths": lengths}, {"x": numbered(9, 1) + 1})
    _, last = loader(spec, rank=1, world_size=2)
    assert (last.count, last.mask.tolist(), last["x"].tolist()) == (0, [False], [[0]])
    assert [b.count for b in loader({**spec, "even": False}, rank=1, world_size=2)] == [4]


def test_samples_of_different_shapes_are_padded_on_every_axis(loader, tmp_path):
    source = picture_folder(tmp_path, 40)
    paths = sorted(tmp_path.glob("*/*"))
    batch = {"size": 6, "last": "pad", "pad": {"image": 7}}
    batches = loader({"source": source, "ops": [{"op": "decode_image"}], "batch": batch})
    for batch in [*batches, *batches]:
        images = [np.asarray(Image.open(paths[index])) for index in batch.indices]
        expected = np.full((6, *np.max([image.shape for image in images], axis=0)), 7, np.uint8)
        assert batch["image"].shape == expected.shape
        for row, (image, index) in enumerate(zip(images, batch.indices, strict=True)):
            corner = np.s_[row, : image.shape[0], : image.shape[1]]
            # JPEG decoders differ a little, and have tests of their own.
            expected[corner] = image if paths[index].suffix == ".png" else batch["image"][corner]
        np.testing.assert_array_equal(batch["image"], expected)
        assert batch.lengths("image").tolist() == [len(image) for image in images]


def test_a_field_of_bytes_is_a_list_however_much_sizes_differ(loader, tmp_path):
    (tmp_path / "a").mkdir()
    sizes = [10] * 50 + [3_000_000, 0, 1] + [20_000] * 20
    files = [np.random.default_rng(size).bytes(size) for size in sizes]
    for number, data in enumerate(files):
        (tmp_path / "a" / f"{number:03}.jpg").write_bytes(data)
    source = {"kind": "image_folder", "path": tmp_path}
    batches = loader({"source": source, "batch": {"size": 8, "last": "pad"}})
    for _ in range(2):
        assert [row for batch in batches for row in batch["image"]] == files + [b""] * 7


def test_a_billion_samples_are_shuffled_without_a_table(loader, tmp_path):
    path = tmp_path / "sparse.npy"
    np.lib.format.open_memmap(path, "w+", np.uint8, (10**9,))
    source = {"kind": "npy", "fields": {"x": path}}
    batches = loader({"source": source, "shuffle": True, "batch": {"size": 100}, "prefetch": 2})
    first = next(iter(batches))
    assert len(batches) == 10**7
    assert len(set(first.indices)) == 100
    assert first.indices.min() < 10**8 < 9 * 10**8 < first.indices.max()
