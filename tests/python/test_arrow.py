"""What is particular to the source `arrow`. The rest is in test_tables.py."""

import decimal
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

import ringfeed
from tables import CAPPED, drain, mixed, plain, read, spec, write


def edit(source, old, new):
    path = Path(source["path"])
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    return source


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
def test_feather(loader, tmp_path, compression):
    feather.write_feather(mixed(30), tmp_path / "a.feather", compression=compression, chunksize=11)
    assert plain(read(loader, {"kind": "arrow", "path": str(tmp_path)})) == mixed(30).to_pydict()


@pytest.mark.parametrize("way", ["file", "stream"])
def test_the_framing_of_older_versions(loader, tmp_path, way):
    options = {"use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4}
    source = write(way, tmp_path / "a", mixed(9), **options)
    assert plain(read(loader, source)) == mixed(9).to_pydict()


@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_that_grow_or_are_replaced(loader, tmp_path, compression, deltas):
    def column(count, step):
        words = pa.array([f"word {at}" for at in range(count)][::step], pa.utf8())
        return pa.DictionaryArray.from_arrays(np.arange(count, dtype=np.int8), words)

    sizes = [1, 0, 2, 3, 5, 6, 7, 9, 10]
    batches = [pa.record_batch({"a": column(it, 1), "b": column(it, -1)}) for it in sizes]
    options = pa.ipc.IpcWriteOptions(compression=compression, emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(str(tmp_path / "a.arrow"), batches[0].schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
        assert (writer.stats.num_dictionary_deltas > 4) == deltas
    expected = pa.Table.from_batches(batches).to_pydict()
    assert read(loader, {"kind": "arrow", "path": str(tmp_path)}) == expected


def test_columns_of_any_type_are_passed_over(loader, tmp_path):
    kinds, parts = pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]
    odd = {
        "sparse": pa.UnionArray.from_sparse(kinds, parts),
        "dense": pa.UnionArray.from_dense(kinds, pa.array([0, 0], pa.int32()), parts),
        "runs": pa.RunEndEncodedArray.from_arrays([2], ["a"]),
        "views": pa.array([["a" * 20], []], pa.list_view(pa.string_view())),
        "price": [decimal.Decimal(1), None],
        "span": pa.array([(1, 2, 3), None], pa.month_day_nano_interval()),
    }
    last = pa.array(["x" * 20, "y"], pa.string_view())
    columns = {**odd, "nulls": pa.nulls(2), **mixed(2).to_pydict(), "last": last}
    source = write("stream", tmp_path / "a", pa.table(columns))
    assert read(loader, source, columns=["last"]) == {"last": last.to_pylist()}
    for name in odd:
        with pytest.raises(ringfeed.SpecError, match=f'"{name}" holds .* cannot be delivered'):
            read(loader, source, columns=[name])


def test_a_row_is_read_in_place_whatever_the_others_hold(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("RINGFEED_LOG", "debug")
    daemon = serve("--workers", 1)
    source = write("stream", tmp_path / "a", pa.table({"text": ["a", "bb", "ccc", "dddd", "e"]}))
    edit(source, b"ccc", b"c\xffc")
    edit(source, struct.pack("<2i", 10, 11), struct.pack("<2i", 10, 2**31 - 1))
    assert 'row 2 of {path}: in the column "text", the text is not UTF-8'.format(**source) in drain(
        daemon, source
    )
    with daemon.loader(spec(source, 5, on_error="skip")) as batches:
        assert [batch["text"] for batch in batches] == [["a", "bb", "dddd"]]
    assert "decoding block" not in daemon.log.read_text()


def test_a_stream_that_lacks_its_end_is_read_with_a_warning(loader, tmp_path, caplog):
    source = write("stream", tmp_path / "a", mixed(9))
    path = Path(source["path"])
    path.write_bytes(path.read_bytes()[:-8])
    assert plain(read(loader, source)) == mixed(9).to_pydict()
    assert "a.arrow: the stream has no end mark" in caplog.text


def test_a_folder_gives_only_its_data_files(loader, tmp_path):
    for at, name in enumerate(
        ["data-00000-of-00002", "data-00001-of-00002", "cache-1f", "indices"]
    ):
        write("stream", tmp_path / name, pa.table({"n": [at]}))
    assert plain(read(loader, {"kind": "arrow", "path": str(tmp_path)})) == {"n": [0, 1]}
    source = {"kind": "arrow", "path": str(tmp_path / "cache-1f.arrow")}
    assert plain(read(loader, source)) == {"n": [2]}


def test_sizes_are_not_believed(serve, tmp_path):
    daemon = serve("--workers", 1, wrapper=CAPPED)
    workers = daemon.worker_pids(1)

    def claiming(way, column, old, new):
        source = write(way, tmp_path / f"{way}{new}", pa.table({"n": column}), len(column))
        return drain(daemon, edit(source, struct.pack("<q", old), struct.pack("<q", new)))

    numbers = np.zeros(12345, np.int64)
    assert "1099511627776 rows that it claims" in claiming("stream", pa.nulls(12345), 12345, 2**40)
    assert "row 12345 of" in claiming("stream", numbers, 12345, 20_000)
    for way in ["lz4", "zstd"]:
        assert "source.max_expansion" in claiming(way, numbers, numbers.nbytes, 2**40)
        assert "not the size that it claims" in claiming(way, numbers, numbers.nbytes, 800)
    nothing = pa.LargeListArray.from_arrays([0, 12345], pa.nulls(12345))
    assert "source.max_value_size" in claiming("file", nothing, 12345, 2**40)
    assert daemon.worker_pids(1) == workers
