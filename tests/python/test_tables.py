"""What the sources `parquet` and `arrow` have in common, against pyarrow and `datasets`."""

import collections
import datetime
import decimal
import io
import json
import random
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from tables import CAPPED, WAYS, drain, mixed, plain, read, spec, write

every_way = pytest.mark.parametrize("way", WAYS)
both_sources = pytest.mark.parametrize("way", ["parquet", "stream"])

DTYPES = ["bool", "float16", "float32", "float64"]
DTYPES += [f"{kind}{bits}" for kind in ["int", "uint"] for bits in [8, 16, 32, 64]]
COUNT = 20


def numbers(dtype, count=COUNT):
    if dtype == "bool":
        return np.arange(count) % 3 == 0
    if dtype.startswith("float"):
        return np.resize(np.array([np.nan, -np.inf, -0.0, 0.1, 1e4, 6e-8, np.inf], dtype), count)
    return np.resize(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 1], dtype), count)


def assert_arrays(found, expected):
    assert len(found) == len(expected)
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@every_way
def test_numbers_keep_their_dtype_alone_in_lists_and_in_dictionaries(loader, tmp_path, way):
    columns, expected = {}, {}
    ends = np.cumsum([0] + [at % 4 for at in range(COUNT)])
    for dtype in DTYPES:
        columns[dtype] = expected[dtype] = numbers(dtype)
        values = numbers(dtype, ends[-1])
        columns[f"{dtype} list"] = pa.ListArray.from_arrays(ends, values)
        expected[f"{dtype} list"] = np.split(values, ends[1:-1])
    columns["keys"] = pa.array(numbers("int16")).dictionary_encode()
    expected["keys"] = numbers("int16")
    found = read(loader, write(way, tmp_path / "a", pa.table(columns)))
    assert list(found) == list(expected)
    for name in expected:
        assert_arrays(found[name], expected[name])


@every_way
def test_strings_and_bytes_of_every_layout(loader, tmp_path, way):
    texts = [("é\0😀" + "x" * at * at)[: at * at] for at in range(COUNT)] + ["y" * 70_000]
    blobs = [b"\xff" + text.encode() for text in texts]
    columns = {str(t): pa.array(texts, t) for t in [pa.utf8(), pa.large_utf8(), pa.string_view()]}
    columns |= {str(t): pa.array(blobs, t) for t in [pa.binary(), pa.large_binary()]}
    columns["view"] = pa.array(blobs, pa.binary_view())
    columns["fixed"] = pa.array([blob.ljust(3)[:3] for blob in blobs], pa.binary(3))
    columns["keys"] = pa.array(texts[::-1]).dictionary_encode()
    columns["short keys"] = columns["keys"].cast(pa.dictionary(pa.uint8(), pa.large_utf8()))
    table = pa.table(columns)
    assert read(loader, write(way, tmp_path / "a", table)) == table.to_pydict()


@both_sources
def test_times_are_their_integers(loader, tmp_path, way):
    types = [pa.timestamp("ms"), pa.timestamp("ns", "UTC"), pa.duration("s"), pa.time64("us")]
    columns = {str(t): pa.array(np.array([0, 1, 2**33]), t) for t in types}
    columns |= {str(t): pa.array(np.int32([0, 1, 9999]), t) for t in [pa.date32(), pa.time32("ms")]}
    found = read(loader, write(way, tmp_path / "a", pa.table(columns)))
    for name, column in columns.items():
        assert_arrays(found[name], column.view(f"int{column.type.bit_width}").to_numpy())


@every_way
def test_lists_of_lists_and_tensors_are_arrays(loader, tmp_path, way):
    cubes = np.arange(COUNT * 24, dtype=np.float32).reshape(COUNT, 2, 3, 4)
    varied = [np.full((at % 3 + 1, at % 2 + 1, 2), at, np.int16) for at in range(COUNT)]
    columns = {
        "fixed": pa.array(cubes.tolist(), pa.list_(pa.list_(pa.list_(pa.float32(), 4), 3), 2)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes),
        "varied": pa.array(
            [it.tolist() for it in varied], pa.large_list(pa.list_(pa.list_(pa.int16(), 2)))
        ),
        "empty": pa.array([[]] * COUNT, pa.list_(pa.list_(pa.int8(), 5))),
    }
    found = read(loader, write(way, tmp_path / "a", pa.table(columns)))
    assert_arrays(found["fixed"], cubes)
    assert_arrays(found["tensor"], cubes)
    assert_arrays(found["varied"], varied)
    assert_arrays(found["empty"], [np.zeros((0, 5), np.int8)] * COUNT)


@every_way
def test_other_nested_values_are_those_of_to_pylist(loader, tmp_path, way):
    rows = range(COUNT)
    words = ['a"\\\n\x01', "é😀", "", None, "long " * 300]
    columns = {
        "chat": [[{"role": "user", "content": word} for word in words[: at % 6]] for at in rows],
        "words": [words[at % 5 :] for at in rows],
        "numbers": pa.StructArray.from_arrays([numbers(dtype) for dtype in DTYPES], DTYPES),
        "deep": [{"a": [[at, None], None, []], "b": None, "c": {"d": 1e300}} for at in rows],
        "map": pa.array([{"k": at, "l": None} for at in rows], pa.map_(pa.utf8(), pa.int8())),
        "keys": pa.array([words[:3]] * COUNT, pa.list_(pa.dictionary(pa.int8(), pa.utf8()))),
    }
    table = pa.table(columns)
    found = read(loader, write(way, tmp_path / "a", table))
    # As text, a NaN equals itself and 1 is not 1.0.
    assert json.dumps(found) == json.dumps(table.to_pydict(), default=float)


NULLS = pa.table(
    {
        "n": pa.array([1, None, 3], pa.int16()),
        "real": [0.5, None, 1.5],
        "text": ["a", None, "c"],
        "blob": [b"a", None, b"c"],
        "key": pa.array(["a", None, "a"]).dictionary_encode(),
        "list": [[1], None, [2, 3]],
        "items": [[1], [None, 5], []],
        "pair": pa.array([[1, 2], [None, None], [3, 4]], pa.list_(pa.int8(), 2)),
        "chat": [[{"a": 1}], None, []],
        "image": [{"bytes": b"x", "path": None}, None, {"bytes": b"", "path": "p"}],
    }
)


@both_sources
def test_a_null_is_an_error_that_names_file_row_and_column(loader, tmp_path, way):
    source = write(way, tmp_path / "a", NULLS)
    for name in NULLS.column_names:
        words = rf'row 1 of {source["path"]}: in the column "{name}", .* null; .*source\.fill'
        with pytest.raises(ringfeed.SampleError, match=words):
            read(loader, source, columns=[name])
    skipping = loader(spec({**source, "columns": ["n"]}, 3, on_error="skip"))
    assert [batch["n"].tolist() for batch in skipping] == [[1, 3]]


@every_way
def test_fill_stands_in_for_nulls(loader, tmp_path, way):
    source = write(way, tmp_path / "a", NULLS)
    fill = {"n": -1, "real": float("inf"), "text": "é", "blob": "b", "key": "", "list": [7, 8]}
    fill |= {"items": 9, "pair": 0, "chat": None, "image": "none"}
    found = plain(read(loader, source, fill=fill))
    changed = {"blob": b"b", "items": [9, 5], "pair": [0, 0], "image": b"none"}
    assert {name: values[1] for name, values in found.items()} == fill | changed
    assert found["list"] == [[1], [7, 8], [2, 3]]
    found = read(loader, source, columns=["list", "chat"], fill={"list": 0, "chat": [{"a": 2}]})
    assert plain(found) == {"list": [[1], [], [2, 3]], "chat": [[{"a": 1}], [{"a": 2}], []]}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"fill": {"n": 70_000}}, "fill.n: 70000 does not fit int16"),
        ({"fill": {"text": 0}}, "fill.text: expected a string"),
        ({"fill": {"pair": [1]}}, "fill.pair: expected 2 items, found 1"),
        ({"fill": {"n": 0}, "columns": ["text"]}, "fill.n: no such column is read, only text"),
        ({"fill": 0}, "fill: expected a table"),
        ({"columns": ["txt"]}, 'a.parquet: it has no column "txt", only n, real, text'),
        ({"kind": "arrow"}, 'it is Parquet; set kind = "parquet"'),
    ],
)
def test_keys_that_do_not_fit_the_files_are_refused(loader, tmp_path, keys, words):
    with pytest.raises(ringfeed.SpecError, match=re.escape(words)):
        read(loader, write("parquet", tmp_path / "a", NULLS), **keys)


@both_sources
def test_values_that_cannot_be_delivered_name_their_row(loader, tmp_path, way):
    columns = {
        "ragged": [[[1], [2]], [[1], [2, 3]]],
        "hollow": [[[1]], [[1], None]],
        "image": [{"bytes": b"x", "path": "a.jpg"}, {"bytes": None, "path": "/data/b.jpg"}],
        "text": ["a", "a" * 101],
        "tokens": [[1], [1] * 13],
        "words": [["a"], ["a"] * 30],
    }
    source = write(way, tmp_path / "a", pa.table(columns))
    causes = [
        "have 1 and 2 items",
        "inner list is null",
        "only the path /data/b.jpg .*save_to_disk",
    ]
    causes += ["the limit is 100; raise source.max_value_size"] * 3
    for name, cause in zip(columns, causes, strict=True):
        with pytest.raises(ringfeed.SampleError, match=f'row 1 of .*"{name}", .*{cause}'):
            read(loader, source, columns=[name], max_value_size=100)


@both_sources
def test_a_type_that_cannot_be_delivered_is_refused_unless_left_out(loader, tmp_path, way):
    turned = np.arange(6).reshape(1, 2, 3).transpose(0, 2, 1)
    odd = {
        "price": [decimal.Decimal("1.5")],
        "blobs": [[b"a"]],
        "turned": pa.FixedShapeTensorArray.from_numpy_ndarray(turned),
    }
    source = write(way, tmp_path / "a", pa.table({**odd, "n": [5], "t": ["x"]}))
    for name in odd:
        with pytest.raises(ringfeed.SpecError, match=f'a.{WAYS[way]}: the column "{name}".*`col'):
            read(loader, source, columns=[name])
    found = plain(read(loader, source, columns=["t", "n"]))
    assert list(found.items()) == [("t", ["x"]), ("n", [5])]
    twice = write(way, tmp_path / "b", pa.table([[1], [2]], names=["n", "n"]))
    with pytest.raises(ringfeed.SpecError, match='several columns named "n"'):
        read(loader, twice)


@every_way
def test_files_are_matched_by_name_whatever_their_order_and_layout(loader, tmp_path, way):
    parts = [
        pa.table({"other": pa.array([], pa.int8())}),
        pa.table({"n": [0], "text": [None]}),
        pa.table({"text": pa.array(["a", "b"], pa.large_utf8()), "n": [1, 2]}),
        pa.table({"n": [3], "text": pa.array(["c"]).dictionary_encode()}),
    ]
    for at, part in enumerate(parts):
        write(way, tmp_path / f"part-{at}", part)
    (tmp_path / "_SUCCESS").touch()
    found = read(loader, {"kind": WAYS[way], "path": str(tmp_path)}, fill={"text": "?"})
    assert plain(found) == {"n": [0, 1, 2, 3], "text": ["?", "a", "b", "c"]}
    assert read(loader, write(way, tmp_path / "none", parts[0])) == {}


WHEN = datetime.datetime(2020, 1, 1)


@pytest.mark.parametrize(
    ("one", "other", "words"),
    [
        ({"n": [1]}, {"n": [1.0]}, '"n" has int64 in .*a.parquet, but float64 in .*b.parquet'),
        ({"n": [1]}, {"n": [[1]]}, r"int64 in .*, but int64 of shape \[\?\] in"),
        ({"n": [1], "m": [1]}, {"n": [1]}, 'a.parquet has the column "m", but .*b.parquet does'),
        ({"n": [1]}, {"n": [1], "m": [1]}, 'b.parquet has the column "m", but .*a.parquet does'),
        ({"n": [WHEN]}, {"n": pa.array([WHEN], pa.timestamp("ms"))}, r"but Timestamp\(ms\) in"),
    ],
)
def test_files_that_differ_are_both_named(loader, tmp_path, one, other, words):
    write("parquet", tmp_path / "a", pa.table(one))
    write("parquet", tmp_path / "b", pa.table(other))
    with pytest.raises(ringfeed.SpecError, match=words):
        read(loader, {"kind": "parquet", "path": str(tmp_path)})


def test_what_datasets_writes(loader, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    import datasets
    from datasets.packaged_modules.parquet.parquet import Parquet
    from PIL import Image

    def picture(at):
        Image.new("RGB", (3, 2), (at, 0, 9)).save(out := io.BytesIO(), "PNG")
        return out.getvalue()

    (tmp_path / "0.png").write_bytes(picture(0))
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog", "émeu"]),
        "grid": datasets.Array2D((2, 3), "float32"),
        "frames": datasets.Array3D((None, 1, 2), "int16"),
        "pair": datasets.List(datasets.Value("int8"), length=2),
        "messages": datasets.List({"role": datasets.Value("string")}),
    }
    rows = range(9)
    columns = {
        "image": [str(tmp_path / "0.png")] + [{"bytes": picture(at)} for at in rows[1:]],
        "label": [at % 3 for at in rows],
        "grid": [np.full((2, 3), at / 2) for at in rows],
        "frames": [np.full((at + 1, 1, 2), at) for at in rows],
        "pair": [[at, -at] for at in rows],
        "messages": [[{"role": "user"}] * at for at in rows],
    }
    data = datasets.Dataset.from_dict(columns, features=datasets.Features(features))
    data.save_to_disk(tmp_path / "saved", num_shards=2)
    saved = datasets.load_from_disk(tmp_path / "saved")
    saved.shuffle(seed=0)
    assert list((tmp_path / "saved").glob("cache-*.arrow"))
    saved.to_parquet(tmp_path / "hub/train-00000-of-00001.parquet", batch_size=4)
    expected = saved.remove_columns("image")[:] | {"image": [picture(at) for at in rows]}
    for kind, folder in [("arrow", "saved"), ("parquet", "hub")]:
        source = {"kind": kind, "path": str(tmp_path / folder)}
        found = read(loader, source)
        assert plain(found) == expected
        assert (found["grid"][0].dtype, found["frames"][0].dtype) == (np.float32, np.int16)
        decoding = loader(spec(source, 9, ops=[{"op": "decode_image", "field": "image"}]))
        assert decoding.classes == ["cat", "dog", "émeu"]
        assert next(iter(decoding))["image"][:, 0, 0, 0].tolist() == list(rows)

    saved.select([1]).to_parquet(tmp_path / "hub/test-00000-of-00001.parquet")
    with pytest.raises(ringfeed.SpecError, match=r"splits: test, train; .*hub/train\*\.parquet"):
        read(loader, {"kind": "parquet", "path": str(tmp_path / "hub")})

    files = {
        split: str(next(tmp_path.glob(f"hub/{it}*"))) for split, it in [("en", "tr"), ("fr", "te")]
    }
    builder = Parquet(data_files=files, cache_dir=str(tmp_path / "cache"))
    builder.download_and_prepare()
    with pytest.raises(ringfeed.SpecError, match="several splits: en, fr") as refusal:
        read(loader, {"kind": "arrow", "path": builder.cache_dir})
    glob = re.search(r"such as (\S+),", str(refusal.value))[1]
    assert plain(read(loader, {"kind": "arrow", "path": glob})) == expected


def decodings(daemon):
    return collections.Counter(re.findall(r"decoding block (\d+ of \S+)", daemon.log.read_text()))


@pytest.mark.parametrize("way", ["parquet", "lz4"])
def test_two_workers_decode_each_block_about_once_an_epoch(serve, tmp_path, monkeypatch, way):
    monkeypatch.setenv("RINGFEED_LOG", "debug")
    daemon = serve("--workers", 2)
    for at in range(3):
        ids = np.arange(at * 4000, (at + 1) * 4000)
        write(way, tmp_path / f"part-{at}", pa.table({"id": ids, "text": ids.astype(str)}), 500)
    source = {"kind": WAYS[way], "path": str(tmp_path)}
    with daemon.loader(spec(source, 50, shuffle=True, shuffle_blocks=4)) as batches:
        order = []
        for batch in batches:
            assert batch["text"] == [str(it) for it in batch["id"]]
            order += batch["id"].tolist()
    assert sorted(order) == list(range(12_000))
    assert len({it // 500 for it in order[:2000]}) == 4
    counts = decodings(daemon)
    assert len(counts) == 24
    # Loading ahead reaches into the next epoch.
    assert counts.total() <= 24 + 12


@pytest.mark.parametrize(("way", "blocks"), [("parquet", 8), ("zstd", 8), ("file", 0)])
def test_ranks_share_an_epoch_and_resume_it(loader, tmp_path, way, blocks):
    source = {**write(way, tmp_path / "a", mixed(240), 10), "columns": ["id", "text"]}

    def ids(batches):
        return [it for batch in batches for it in batch["id"].tolist()]

    def new(size, **options):
        return loader(spec(source, size, shuffle=True), **options)

    whole = ids(new(8))
    assert whole == ids(loader(spec(source, 8, shuffle=True, shuffle_blocks=blocks)))
    assert sorted(whole) == list(range(240)) != whole
    ranks = [ids(new(8, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(ranks[0] + ranks[1]) == list(range(240))
    first, second = new(8), new(8)
    batches = iter(first)
    start = ids(next(batches) for _ in range(11))
    second.load_state_dict(first.state_dict())
    assert start + ids(second) == whole


@every_way
def test_damaged_files_give_errors_and_kill_no_worker(serve, tmp_path, way):
    daemon = serve("--workers", 1, wrapper=CAPPED)
    workers, chance = daemon.worker_pids(1), random.Random(way)
    options = {}
    if way == "parquet":
        options = {"compression": "none", "use_dictionary": ["kind"], "store_schema": False}
        options["column_encoding"] = {"text": "DELTA_BYTE_ARRAY", "id": "DELTA_BINARY_PACKED"}
    source = write(way, tmp_path / "a", mixed(30), 15, **options)
    whole = Path(source["path"]).read_bytes()
    assert drain(daemon, source) is None
    cut = [whole[:size] for size in (0, 3, 9, len(whole) // 2, len(whole) - 9)]
    hurt = [bytearray(whole) for _ in range(40)]
    for data in hurt:
        for _ in range(3):
            at, size = chance.randrange(len(data) - 4), chance.choice([1, 1, 4])
            data[at : at + size] = chance.choice([chance.randbytes(4), b"\xff\xff\xff\x7f"])[:size]
    paths = [tmp_path / f"{at}.damaged" for at in range(len(cut + hurt))]
    for path, data in zip(paths, cut + hurt, strict=True):
        path.write_bytes(data)
    errors = {path: drain(daemon, {**source, "path": str(path)}) for path in paths}
    assert all(errors[path] for path in paths[: len(cut)])
    assert sum(map(bool, errors.values())) > 20
    assert [error for path, error in errors.items() if error and str(path) not in error] == []
    assert daemon.worker_pids(1) == workers


@both_sources
def test_deep_nesting_and_huge_rows_are_refused(serve, tmp_path, way):
    daemon = serve("--workers", 1, wrapper=CAPPED)
    workers = daemon.worker_pids(1)
    deep = pa.int8()
    for _ in range(2000):
        deep = pa.struct([("a", deep)])
    path, schema = tmp_path / "deep", pa.schema([("deep", deep)])
    if way == "parquet":
        pq.ParquetWriter(path, schema, store_schema=False).close()
    else:
        path.write_bytes(schema.serialize())
    assert re.search("nested .*limit", drain(daemon, {"kind": WAYS[way], "path": str(path)}))

    # One row that names a string of a megabyte five thousand times.
    keys = pa.DictionaryArray.from_arrays(np.zeros(5000, np.int8), ["x" * 2**20])
    table = pa.table({"words": pa.ListArray.from_arrays([0, len(keys)], keys)})
    options = {"write_statistics": False, "dictionary_pagesize_limit": 2**21}
    source = write(way, tmp_path / "row", table, **(options if way == "parquet" else {}))
    assert "source.max_value_size" in drain(daemon, {**source, "max_value_size": "4MiB"})
    assert daemon.worker_pids(1) == workers
