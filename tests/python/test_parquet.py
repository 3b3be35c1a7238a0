"""What is particular to the source `parquet`. The rest is in test_tables.py."""

import re
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from harness import Daemon
from tables import CAPPED, drain, mixed, plain, read, spec, write


@pytest.fixture(scope="module")
def capped():
    """A daemon with little memory, whose worker must outlive the tests."""
    with Daemon("--workers", 1, wrapper=CAPPED) as daemon:
        workers = daemon.worker_pids(1)
        yield daemon
        assert daemon.worker_pids(1) == workers


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
def test_every_codec_and_page_version(loader, tmp_path, codec, version):
    options = {"data_page_size": 64, "write_batch_size": 4, "dictionary_pagesize_limit": 100}
    options |= {"compression": codec, "data_page_version": version, "write_page_checksum": True}
    source = write("parquet", tmp_path / "a", mixed(50), 30, **options)
    assert plain(read(loader, source)) == pq.read_table(source["path"]).to_pydict()


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("strings", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_every_encoding(loader, tmp_path, strings, version):
    table = mixed(300).append_column("real", [np.arange(300) / 7])
    table = table.append_column("none", pa.nulls(300, pa.utf8()))
    encodings = {"id": "DELTA_BINARY_PACKED", "real": "BYTE_STREAM_SPLIT"}
    encodings |= dict.fromkeys(["text", "none", "chat.list.element.role"], strings)
    options = {"column_encoding": encodings, "use_dictionary": False, "data_page_version": version}
    source = write("parquet", tmp_path / "a", table, 299, **options)
    expected = table.to_pydict() | {"none": [""] * 300}
    assert plain(read(loader, source, fill={"none": ""})) == expected


def test_what_older_writers_write(loader, tmp_path):
    table = mixed(9).append_column("when", pa.array(np.arange(9), pa.timestamp("ns")))
    options = {"flavor": "spark", "use_compliant_nested_type": False, "store_schema": False}
    source = write("parquet", tmp_path / "a", table, version="1.0", **options)
    assert pq.ParquetFile(source["path"]).schema.column(6).physical_type == "INT96"
    assert plain(read(loader, source)) == mixed(9).to_pydict() | {"when": list(range(9))}


def test_a_row_group_of_many_slices_and_pages(loader, tmp_path):
    table = mixed(20_000)
    source = write("parquet", tmp_path / "a", table, 20_000, dictionary_pagesize_limit=100_000)
    expected = table.to_pydict()
    for batch in loader(spec(source, 5000, shuffle=True)):
        rows = batch.indices.tolist()
        for name in ["text", "kind", "chat"]:
            assert batch[name] == [expected[name][at] for at in rows]
        assert batch["id"].tolist() == rows
        assert batch.lengths("tokens").tolist() == [at % 5 for at in rows]


def test_empty_row_groups_are_passed_over(loader, tmp_path):
    table = mixed(4)
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for part in [table[:0], table[:1], table[:0], table[1:], table[:0]]:
            writer.write_table(part)
    assert pq.ParquetFile(tmp_path / "a.parquet").num_row_groups == 5
    assert plain(read(loader, {"kind": "parquet", "path": str(tmp_path)})) == table.to_pydict()


def test_the_index_of_pandas_is_read_only_if_it_is_named(loader, tmp_path, caplog):
    import pandas as pd

    frame = pd.DataFrame({"n": [5, 6, 7], "kind": pd.Categorical(["x", "y", "x"])})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.iloc[[2, 0, 1]].to_parquet(tmp_path / "b.parquet")
    found = plain(read(loader, {"kind": "parquet", "path": str(tmp_path)}))
    assert found == {"n": [5, 6, 7, 7, 5, 6], "kind": list("xyxxxy")}
    assert "passed over pandas' index" in caplog.text
    source = {"kind": "parquet", "path": str(tmp_path / "b.parquet")}
    found = plain(read(loader, source, columns=["__index_level_0__"]))
    assert found == {"__index_level_0__": [2, 0, 1]}


def test_a_wrong_checksum_fails_its_row_group_if_the_column_is_read(loader, tmp_path):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    source = write("parquet", tmp_path / "a", mixed(9), 3, **options)
    path = Path(source["path"])
    path.write_bytes(path.read_bytes().replace(b"row 4", b"row 5"))
    words = r'row 3 of .*a\.parquet: in row group 1, in the column "text", .*checksum is wrong'
    with pytest.raises(ringfeed.SampleError, match=words):
        read(loader, source)
    assert plain(read(loader, source, columns=["id"])) == {"id": list(range(9))}
    skipping = loader(spec(source, 9, on_error="skip"))
    assert [batch["id"].tolist() for batch in skipping] == [[0, 1, 2, 6, 7, 8]]


def test_files_of_other_kinds_are_told_apart(loader, tmp_path):
    arrow = write("file", tmp_path / "a", mixed(2))["path"]
    (tmp_path / "b").write_text("id,text\n1,one\n")
    (tmp_path / "c").write_bytes(b"PAR1" + bytes(99))
    for path, words in [(arrow, 'kind = "arrow"'), ("b", "no Parquet file"), ("c", "cut short")]:
        with pytest.raises(ringfeed.SpecError, match=words):
            read(loader, {"kind": "parquet", "path": str(tmp_path / path)})


def varint(number):
    """As Thrift writes a number that is not negative."""
    groups = [2 * number >> shift & 0x7F for shift in range(0, (2 * number).bit_length(), 7)]
    return bytes(group | 0x80 for group in groups[:-1]) + bytes(groups[-1:])


def rewrite(source, data=lambda data: data, footer=lambda footer: footer):
    path = Path(source["path"])
    whole = path.read_bytes()
    start = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    new = footer(whole[start:-8])
    path.write_bytes(data(whole[:start]) + new + len(new).to_bytes(4, "little") + b"PAR1")
    assert path.read_bytes() != whole
    return source


def test_a_footer_is_not_believed(capped, tmp_path):
    def claiming(rows):
        source = write("parquet", tmp_path / str(rows), pa.table({"n": [1] * 12345}), 12345)
        return rewrite(source, footer=lambda it: it.replace(varint(12345), varint(rows)))

    assert "more than 200 times its size" in drain(capped, claiming(2**40))
    assert "has not the 20000 rows" in drain(capped, claiming(20_000))
    assert "has not the 100 rows" in drain(capped, claiming(100))
    (tmp_path / "long").write_bytes(b"PAR1" + bytes(99) + b"\xff\xff\xff\x7fPAR1")
    error = drain(capped, {"kind": "parquet", "path": str(tmp_path / "long")})
    assert "claims a footer of 2147483647 bytes" in error
    source = write("parquet", tmp_path / "list", mixed(1))
    rewrite(source, footer=lambda it: it[:3] + b"\xfc\xff\xff\xff\xff\x07" + it[4:])
    assert "its footer is damaged" in drain(capped, source)


def forged(path, codec, encoding, values, size, body):
    """A file of one row whose only page is replaced."""
    schema = pa.schema([pa.field("blob", pa.binary(), nullable=False)])
    table = pa.table([[np.random.default_rng(0).bytes(1 << 20)]], schema=schema)
    source = write("parquet", path, table, compression=codec, use_dictionary=False)
    inner = b"\x15" + varint(values) + b"\x15" + bytes([2 * encoding]) + b"\x15\x06\x15\x06\x00"
    page = b"\x15\x00\x15" + varint(size) + b"\x15" + varint(len(body)) + b"\x2c" + inner + b"\x00"
    assert len(page + body) < 1 << 20
    return rewrite(source, data=lambda it: (b"PAR1" + page + body).ljust(len(it), b"\0"))


def test_a_page_is_not_believed(capped, tmp_path):
    def error(name, *args):
        return drain(capped, forged(tmp_path / name, *args))

    assert "source.max_expansion" in error("size", "snappy", 0, 1, 2**31 - 1, b"\0")
    assert "source.max_expansion" in error("values", "none", 0, 2**31 - 1, 4, bytes(4))
    lengths = b"\x80\x01\x04" + varint(2**40) + b"\0"
    assert "lengths are wrong" in error("lengths", "none", 6, 1, len(lengths), lengths)
    member = zlib.compress(bytes(8 << 20), wbits=31)
    assert "not the size that it claims" in error("bomb", "gzip", 0, 1, 99, member * 110)


def test_what_expands_hugely_is_refused_or_stays_small(capped, tmp_path):
    zeros = pa.table({"n": np.zeros(10_000_000, np.int64)})
    source = write("parquet", tmp_path / "runs", zeros, len(zeros))
    assert re.search(
        r"runs\.parquet: in row group 0, .*source.max_expansion", drain(capped, source)
    )
    with capped.loader(spec({**source, "max_expansion": 10**6})) as batches:
        assert len(batches) == len(zeros)

    # Each of these strings is the one before it.
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    table = pa.table({"text": pa.repeat("x" * 30_000, 3000)})
    source = write("parquet", tmp_path / "prefixes", table, len(table), **options)
    assert "source.max_expansion" in drain(capped, source)

    # A dictionary is not expanded, so these 5 GB load.
    keys = pa.DictionaryArray.from_arrays(np.zeros(50_000, np.int8), ["x" * 100_000])
    source = write("parquet", tmp_path / "keys", pa.table({"text": keys}), len(keys))
    with capped.loader(spec(source, 2, shuffle=True)) as batches:
        assert next(iter(batches))["text"] == ["x" * 100_000] * 2
