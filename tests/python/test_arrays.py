"""The `npz` and `safetensors` sources against NumPy and safetensors."""

import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import ringfeed

DTYPES = ["bool", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
WRITERS = {
    "stored": ("npz", lambda path, arrays: np.savez(path, **arrays)),
    "deflated": ("npz", lambda path, arrays: np.savez_compressed(path, **arrays)),
    "safetensors": ("safetensors", lambda path, arrays: safetensors.numpy.save_file(arrays, path)),
}


def spec(kind, path, **keys):
    return {"source": {"kind": kind, "path": str(path), **keys}, "batch": {"size": 5}}


def assert_delivers(loader, expected):
    seen = []
    for batch in loader:
        assert set(batch) == set(expected)
        for name, array in expected.items():
            assert batch[name].dtype == array.dtype.newbyteorder("=")
            np.testing.assert_array_equal(batch[name], array[batch.indices])
        seen += batch.indices.tolist()
    assert sorted(seen) == list(range(len(array)))


@pytest.mark.parametrize(
    "writers", [*([name] for name in WRITERS), ["stored", "deflated"]], ids=str
)
def test_rows_equal_the_librarys(loader, tmp_path, writers):
    rng, read = np.random.default_rng(0), []
    for part, rows in enumerate([7, 0, 1, 12]):
        kind, write = WRITERS[writers[part % len(writers)]]
        arrays = {name: rng.integers(3, size=(rows, 2, 3)).astype(name) for name in DTYPES}
        arrays |= {"scalar": np.arange(rows), "empty": np.zeros((rows, 0))}
        path = tmp_path / f"{part}.{kind}"
        write(path, dict(reversed(arrays.items())) if part else arrays)
        read.append(np.load(path) if kind == "npz" else safetensors.numpy.load_file(path))
    expected = {name: np.concatenate([part[name] for part in read]) for name in arrays}
    assert_delivers(loader(spec(kind, tmp_path) | {"shuffle": True}), expected)


@pytest.mark.parametrize("writer", ["stored", "deflated"])
def test_fortran_order_and_big_endian(loader, tmp_path, writer):
    values = np.arange(11 * 6).reshape(11, 2, 3)
    for arrays in [
        {"x": values.astype(">i4")},
        {"x": np.asfortranarray(values, ">f8"), "y": values},
    ]:
        WRITERS[writer][1](tmp_path / "a.npz", arrays)
        assert_delivers(loader(spec("npz", tmp_path / "a.npz")), arrays)


def test_bfloat16(loader, tmp_path):
    arrays = {"x": np.linspace(-2, 2, 12).astype(ml_dtypes.bfloat16).reshape(6, 2)}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors", metadata={"by": "a test"})
    [first, second] = loader(spec("safetensors", tmp_path))
    assert np.concatenate([first["x"], second["x"]]).tobytes() == arrays["x"].tobytes()


@pytest.mark.parametrize("writer", WRITERS)
def test_columns_leave_out_what_is_no_field(loader, tmp_path, writer):
    kind, write = WRITERS[writer]
    arrays = {"x_train": np.arange(6), "y_train": np.ones(6), "x_test": np.arange(2)}
    write(path := tmp_path / f"a.{kind}", arrays)
    with pytest.raises(ringfeed.SpecError, match=rf"a\.{kind}: .*x_test.*`columns`"):
        loader(spec(kind, path))
    with pytest.raises(ringfeed.SpecError, match=r'no array "x", only .*x_train'):
        loader(spec(kind, path, columns=["x"]))
    assert list(next(iter(loader(spec(kind, path, columns=["y_train", "x_train"]))))) == [
        "y_train",
        "x_train",
    ]
    write(path, {"x": np.arange(6), "mean": np.array(0.5)})
    with pytest.raises(ringfeed.SpecError, match=r'"mean".*no rows.*`columns`'):
        loader(spec(kind, path))


def test_an_object_array_is_refused_by_name(loader, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(1), names=np.array([{}]))
    with pytest.raises(ringfeed.SpecError, match=r'a\.npz: .*"names".*object array'):
        loader(spec("npz", tmp_path))


@pytest.mark.parametrize("writer", WRITERS)
def test_files_that_differ_or_are_damaged_are_refused(loader, tmp_path, writer):
    kind, write = WRITERS[writer]
    write(tmp_path / f"a.{kind}", {"x": np.zeros((2, 3))})
    write(other := tmp_path / f"b.{kind}", {"x": np.zeros((2, 4))})
    with pytest.raises(ringfeed.SpecError, match=rf"b\.{kind} has x .*\[4\].*a\.{kind} has x"):
        loader(spec(kind, tmp_path))
    for content in [other.read_bytes()[:-30], b"", b"\xff" * 100]:
        other.write_bytes(content)
        with pytest.raises(ringfeed.SpecError, match=rf"cannot load .*b\.{kind}"):
            loader(spec(kind, tmp_path))


def test_damaged_deflated_data_is_never_delivered(loader, tmp_path):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, x=np.random.default_rng(0).integers(256, size=200_000, dtype="u1"))
    content = bytearray(path.read_bytes())
    content[-1000] ^= 1
    path.write_bytes(content)
    with pytest.raises(ringfeed.SampleError, match=r'row 0 of .*a\.npz: in "x"'):
        next(iter(loader(spec("npz", path))))


def test_an_array_that_expands_too_far_is_refused_until_allowed(loader, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((100, 1 << 20), "u1"))
    with pytest.raises(ringfeed.SpecError, match=r"200 times its size.*source\.max_expansion"):
        loader(spec("npz", tmp_path))
    assert not next(iter(loader(spec("npz", tmp_path, max_expansion=2000))))["x"].any()


@pytest.mark.parametrize("fortran", [False, True])
def test_a_bomb_is_refused_in_little_memory(serve, tmp_path, fortran):
    header = {"descr": "|u1", "fortran_order": fortran, "shape": (384, 1 << 20)}
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for _ in range(384):
            member.write(bytes(1 << 20))
    daemon = serve("--workers", 1, wrapper=["prlimit", f"--data={300 << 20}", "--cpu=5"])
    with pytest.raises(ringfeed.SpecError, match=r"a\.npz: .*raise source\.max_expansion"):
        daemon.loader(spec("npz", tmp_path, max_expansion=100))


@pytest.mark.parametrize("writer", ["stored", "safetensors"])
def test_an_array_for_each_sample_is_refused(loader, tmp_path, writer):
    kind, write = WRITERS[writer]
    write(tmp_path / f"a.{kind}", {f"s{at}": np.full(2, at) for at in range(4097)})
    with pytest.raises(ringfeed.SpecError, match=r"more than 4096 arrays.*`columns`"):
        loader(spec(kind, tmp_path))
    assert_delivers(loader(spec(kind, tmp_path, columns=["s4096"])), {"s4096": np.full(2, 4096)})
