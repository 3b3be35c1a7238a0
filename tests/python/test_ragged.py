"""The sources ragged, tokens, concat and mix, against NumPy."""

import os

import numpy as np
import pytest

import ringfeed

PATHS = pytest.mark.parametrize("lengths", ["index", "on_load"])


def saved(path, array):
    np.save(path, array)
    return str(path)


def sequences(count, rest=(), dtype="int32", seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(100, size=(n, *rest)).astype(dtype) for n in rng.integers(9, size=count)]


def ragged(folder, samples, name="a", order="C", offsets_dtype="int64"):
    values = np.concatenate(samples).astype(samples[0].dtype, order=order)
    offsets = np.cumsum([0, *map(len, samples)]).astype(offsets_dtype)
    return {
        "kind": "ragged",
        "values": saved(folder / f"{name}-values.npy", values),
        "offsets": saved(folder / f"{name}-offsets.npy", offsets),
    }


def spec(source, **batch):
    return {"source": source, "shuffle": True, "batch": {"size": 7, **batch}}


def padded(samples):
    shape = np.max([sample.shape for sample in samples], axis=0)
    rows = np.zeros((len(samples), *shape), samples[0].dtype.newbyteorder("="))
    for row, sample in zip(rows, samples, strict=True):
        row[tuple(map(slice, sample.shape))] = sample
    return rows


def assert_epoch_equals(stream, samples, field="tokens"):
    seen = []
    for batch in stream:
        chosen = [samples[index] for index in batch.indices]
        np.testing.assert_array_equal(batch[field], padded(chosen), strict=True)
        assert batch.lengths(field).tolist() == list(map(len, chosen))
        seen += batch.indices.tolist()
    assert sorted(seen) == list(range(len(samples)))


@PATHS
@pytest.mark.parametrize(
    ("rest", "dtype", "order"),
    [
        ((), "uint16", "C"),
        ((), ">i4", "C"),
        ((), "bool", "C"),
        ((3,), "float16", "C"),
        ((2, 3), ">f8", "F"),
        ((0,), "int8", "C"),
    ],
)
def test_values_of_any_rank_and_layout(loader, tmp_path, lengths, rest, dtype, order):
    samples = sequences(40, rest, dtype)
    source = {**ragged(tmp_path, samples, order=order), "field": "x"}
    assert_epoch_equals(loader(spec(source, lengths=lengths)), samples, "x")


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">i2", ">u4", "<i4", "<u8", ">i8"])
def test_offsets_of_any_integer_dtype(loader, tmp_path, dtype):
    samples = sequences(15)
    assert_epoch_equals(loader(spec(ragged(tmp_path, samples, offsets_dtype=dtype))), samples)


@PATHS
def test_shards_pair_up_in_natural_order(loader, tmp_path, lengths):
    shards = [sequences(5, seed=seed) for seed in range(11)]
    for number, shard in enumerate(shards):
        ragged(tmp_path, shard, str(number))
    source = {key: str(tmp_path / f"*-{key}.npy") for key in ["values", "offsets"]}
    stream = loader(spec({"kind": "ragged", **source}, lengths=lengths))
    assert_epoch_equals(stream, [sample for shard in shards for sample in shard])
    with pytest.raises(ringfeed.SpecError, match="do not pair up"):
        loader(spec({"kind": "ragged", **source, "offsets": str(tmp_path / "0-offsets.npy")}))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 5, 3, 10], r"offset 2 of .*o\.npy is 3, so the offsets go backwards from 5"),
        ([-1, 5, 10], r"offset 0 of .*o\.npy is -1, which is negative"),
        ([0, 5, 11], r"offset 2 of .*o\.npy is 11, past the end of the 10 values in .*v\.npy"),
        (np.array([0, 2**64 - 1], "u8"), f"offset 1 of .* is {2**64 - 1}, past the end"),
        (np.array([], "i8"), "has no entry"),
        ([0.0, 10.0], "float64 rows .* offsets are integers on one axis"),
        ([[0, 10]], "offsets are integers on one axis"),
    ],
)
def test_bad_offsets_are_refused(loader, tmp_path, offsets, message):
    values, offsets = saved(tmp_path / "v.npy", np.arange(10)), saved(tmp_path / "o.npy", offsets)
    with pytest.raises(ringfeed.SpecError, match=r"source\.offsets: .*" + message):
        loader(spec({"kind": "ragged", "values": values, "offsets": offsets}))


def test_offsets_without_the_leading_zero_get_a_warning(loader, tmp_path, caplog):
    values, offsets = saved(tmp_path / "v.npy", np.arange(9)), saved(tmp_path / "o.npy", [2, 5, 9])
    stream = loader(spec({"kind": "ragged", "values": values, "offsets": offsets}))
    assert_epoch_equals(stream, [np.arange(2, 5), np.arange(5, 9)])
    assert "are in no sample" in caplog.text


@PATHS
@pytest.mark.parametrize("key", ["values", "offsets"])
def test_a_file_cut_short_during_a_run_is_an_error(loader, tmp_path, key, lengths):
    source = ragged(tmp_path, sequences(50_000))
    batches = iter(loader({**spec(source, lengths=lengths), "prefetch": 2}))
    next(batches)
    os.truncate(source[key], 200)
    with pytest.raises(ringfeed.SampleError, match=f"a-{key}.npy: the file was cut short"):
        for _ in batches:
            pass


@pytest.mark.parametrize(("length", "stride"), [(8, None), (9, 8), (5, 1), (3, 7), (100, 1)])
def test_windows_of_raw_and_npy_files(loader, tmp_path, length, stride):
    arrays = [np.arange(100, dtype="<u2") * 601, np.arange(37, dtype=">u2"), np.empty(0, "<u2")]
    paths = [str(tmp_path / "a.bin"), saved(tmp_path / "b.npy", arrays[1]), str(tmp_path / "c.bin")]
    arrays[0].tofile(paths[0])
    arrays[2].tofile(paths[2])
    source = {"kind": "tokens", "path": paths, "dtype": "uint16", "length": length}
    windows = [
        array[start : start + length].astype("uint16")
        for array in arrays
        for start in range(0, len(array) - length + 1, stride or length)
    ]
    assert_epoch_equals(loader(spec({**source, "stride": stride})), windows)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "t.bin"}, "source.dtype: this key is required"),
        ({"path": "t.bin", "dtype": "uint32"}, "10 bytes are not a whole number of uint32 tokens"),
        ({"path": "t.bin", "dtype": "float16"}, "source.dtype: expected an integer dtype"),
        ({"path": "t.npy", "dtype": "uint16"}, r"source.dtype: .*t\.npy holds int64"),
        ({"path": "t.npy", "length": 6}, "source.length: no window of 6 tokens fits"),
        ({"path": "t.npy", "stride": 0}, "source.stride: expected an integer from 1"),
        ({"path": "rows.npy"}, "tokens are integers on one axis"),
    ],
)
def test_bad_token_files_are_refused(loader, tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    np.arange(5, dtype="u2").tofile("t.bin")
    np.save("t.npy", np.arange(5))
    np.save("rows.npy", np.zeros((5, 5), "i4"))
    with pytest.raises(ringfeed.SpecError, match=message):
        loader(spec({"kind": "tokens", "length": 2, **keys}))


@PATHS
def test_concat_pads_every_axis_on_which_its_sources_differ(loader, tmp_path, lengths):
    first, rows = sequences(12, (2,)), np.arange(60, dtype="int32").reshape(5, 4, 3)
    fixed = {"kind": "npy", "fields": {"tokens": saved(tmp_path / "rows.npy", rows)}}
    source = {"kind": "concat", "sources": [ragged(tmp_path, first), fixed]}
    assert_epoch_equals(loader(spec(source, lengths=lengths)), [*first, *rows])


@PATHS
def test_a_mix_draws_by_weight_and_says_from_where(loader, tmp_path, lengths):
    lists = [sequences(20, seed=1), sequences(380, seed=2)]
    sources = [ragged(tmp_path, samples, f"s{n}") for n, samples in enumerate(lists)]
    drawn = []
    for batch in loader(
        spec({"kind": "mix", "sources": sources, "weights": [3, 1]}, lengths=lengths)
    ):
        picks = list(zip(batch.sources.tolist(), batch.indices.tolist(), strict=True))
        expected = padded([lists[source][index] for source, index in picks])
        np.testing.assert_array_equal(batch["tokens"], expected, strict=True)
        drawn += picks
    assert np.bincount([source for source, _ in drawn]).tolist() == [300, 100]
    assert np.bincount([index for source, index in drawn if source == 0]).tolist() == [15] * 20


@pytest.mark.parametrize("kind", ["concat", "mix"])
def test_sources_that_differ_are_refused(loader, tmp_path, kind):
    first = ragged(tmp_path, sequences(3))
    for other, message in [
        ({**first, "field": "ids"}, r'has the fields "ids", but source.sources\[0\] has "tokens"'),
        (ragged(tmp_path, sequences(3, dtype="u2"), "b"), '"tokens" is uint16 .* but int32'),
        (ragged(tmp_path, sequences(3, (2,)), "c"), "rank 2 here, but int32 of rank 1"),
        ({"kind": "mix", "sources": [first]}, "a mix cannot be inside another source"),
    ]:
        with pytest.raises(ringfeed.SpecError, match=r"source.sources\[1\].*" + message):
            loader(spec({"kind": kind, "sources": [first, other]}))
