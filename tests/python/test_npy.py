"""The npy source, against numpy.load."""

import os
import pickle

import numpy as np
import pytest

import ringfeed

DTYPES = ["bool", "uint8", "int8"] + [
    order + kind + size for order in "<>" for kind in "uif" for size in "248"
]


def npy_spec(size=5, shuffle=False, **fields):
    def plain(value):
        return [str(path) for path in value] if isinstance(value, list) else str(value)

    source = {"kind": "npy", "fields": {name: plain(value) for name, value in fields.items()}}
    return {"source": source, "shuffle": shuffle, "batch": {"size": size}}


def noise(shape, dtype):
    """Random bit patterns, so that floats include NaNs and subnormals."""
    dtype = np.dtype(dtype)
    top = 2 if dtype.kind == "b" else 256
    count = int(np.prod(shape)) * dtype.itemsize
    return np.random.default_rng(0).integers(top, size=count, dtype="u1").view(dtype).reshape(shape)


def saved(path, array):
    np.save(path, array)
    return path


def assert_epoch_equals(stream, **expected):
    seen = []
    for batch in stream:
        assert list(batch) == list(expected)
        seen += batch.indices.tolist()
        for name, array in expected.items():
            rows = array[batch.indices].astype(array.dtype.newbyteorder("="))
            assert (batch[name].dtype, batch[name].shape) == (rows.dtype, rows.shape), name
            assert batch[name].tobytes() == rows.tobytes(), name
    assert sorted(seen) == list(range(len(array)))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(13,), (13, 1), (13, 70), (13, 2, 3, 4), (1, 3, 2), (13, 0, 2)])
def test_every_dtype_and_layout_equals_numpy(loader, tmp_path, shape, order):
    paths = {
        dtype: saved(tmp_path / f"{number}.npy", np.asarray(noise(shape, dtype), order=order))
        for number, dtype in enumerate(DTYPES)
    }
    expected = {name: np.load(path) for name, path in paths.items()}
    assert_epoch_equals(loader(npy_spec(shuffle=True, **paths)), **expected)


@pytest.mark.parametrize("width", [150_528, 16_385])
def test_long_rows_equal_numpy(loader, tmp_path, width):
    x = noise((200, width), "u1")
    spec = npy_spec(size=64, shuffle=True, x=saved(tmp_path / "x.npy", x))
    assert_epoch_equals(loader(spec), x=x)


def test_any_nonzero_byte_is_true(loader, tmp_path):
    path = saved(tmp_path / "x.npy", np.array([0, 1, 2, 255], "u1").view(bool))
    (batch,) = loader(npy_spec(x=path))
    assert batch["x"].view("u1").tolist() == np.load(path).astype("u1").tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_format_version(loader, tmp_path, version):
    x = noise((7, 3), "f4")
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, x, version)
    assert_epoch_equals(loader(npy_spec(x=tmp_path / "x.npy")), x=x)


def test_a_long_header_that_leaves_the_data_unaligned(loader, tmp_path):
    text = b"{'descr': '<f8', 'fortran_order': False, 'shape': (7, 3), }".ljust(100_000) + b"\n"
    path = tmp_path / "x.npy"
    lead = b"\x93NUMPY\x02\x00" + len(text).to_bytes(4, "little")
    path.write_bytes(lead + text + noise((7, 3), "<f8").tobytes())
    assert_epoch_equals(loader(npy_spec(x=path)), x=np.load(path, max_header_size=200_000))


def test_no_rows_make_an_empty_epoch(loader, tmp_path):
    assert list(loader(npy_spec(x=saved(tmp_path / "x.npy", np.zeros((0, 3)))))) == []


def test_files_join_in_natural_or_listed_order(loader, tmp_path):
    x = noise((30, 2, 3), "i4")
    parts = np.split(x, [0, 4, 4, 5, 9, 11, 12, 17, 20, 26, 29])
    parts[4], parts[7] = np.asfortranarray(parts[4]), parts[7].astype(">i4")
    paths = [saved(tmp_path / f"x-{number}.npy", part) for number, part in enumerate(parts)]
    (tmp_path / "._x-1.npy").write_bytes(b"resource fork")
    spec = npy_spec(shuffle=True, x=tmp_path / "*.npy", backwards=paths[::-1])
    assert_epoch_equals(loader(spec), x=x, backwards=np.concatenate(parts[::-1]))


def test_a_relative_path_that_looks_like_a_glob(loader, tmp_path, monkeypatch):
    x = np.load(saved(tmp_path / "x[1].npy", np.arange(3)))
    saved(tmp_path / "x1.npy", np.arange(9))
    monkeypatch.chdir(tmp_path)
    assert_epoch_equals(loader(npy_spec(x="x[1].npy")), x=x)


def test_a_billion_rows_give_a_first_batch(loader, tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (10**9, 16))
    stream = loader(npy_spec(size=100, shuffle=True, x=x.filename))
    assert len(stream) == 10**7
    batch = next(iter(stream))
    assert batch.indices.max() > 10**8
    assert np.array_equal(batch["x"], np.zeros((100, 16)))


def test_a_second_array_in_one_file_is_reported(loader, tmp_path, caplog):
    with open(tmp_path / "x.npy", "wb") as file:
        np.save(file, np.arange(3))
        np.save(file, np.arange(4))
    assert_epoch_equals(loader(npy_spec(x=file.name)), x=np.load(file.name))
    assert f"only the first array is read, but more bytes follow in {file.name}" in caplog.text


def refusal(loader, spec):
    with pytest.raises(ringfeed.SpecError) as caught:
        loader(spec)
    return str(caught.value)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([[1], [2, 3]], object), "object array"),
        (np.zeros(2, [("a", "i4"), ("it's", [("é", "f4", (2,))])]), "structured array"),
        (np.array(["a", "b"]), "strings"),
        (np.array([b"a", b"b"]), "strings"),
        (np.zeros(2, "c8"), "complex numbers"),
        (np.zeros(2, "M8[s]"), "datetime"),
        (np.zeros(2, "m8[s]"), "timedelta"),
        (np.zeros(2, "V2"), "void"),
        (np.zeros(2, np.longdouble), "unsupported type"),
        (np.array(3.0), "no axes"),
    ],
)
def test_arrays_that_are_not_rows_of_numbers_are_refused(loader, tmp_path, array, words):
    path = saved(tmp_path / "x.npy", array)
    message = refusal(loader, npy_spec(x=path))
    assert f"source.fields.x: cannot load {path}: " in message
    assert words in message.split(str(path))[1]


def write_npz(path):
    with open(path, "wb") as file:
        np.savez(file, x=np.zeros(3))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (write_npz, ".npz"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_bytes(pickle.dumps(np.zeros(3))), "pickle"),
        (lambda path: path.write_text("1,2,3\n4,5,6\n"), "does not start as an .npy"),
        (lambda path: path.touch(), "empty"),
        (lambda path: os.truncate(saved(path, np.zeros(9)), 199), "needs 200 bytes"),
        (lambda path: os.truncate(saved(path, np.zeros(9)), 40), "inside its header"),
        (lambda path: path.mkdir(), "folder"),
        (os.mkfifo, "pipe"),
        (lambda path: path.symlink_to("nowhere"), "No such file"),
        (lambda path: None, "does not exist"),
    ],
)
def test_other_files_are_refused_by_name(loader, tmp_path, make, words):
    path = tmp_path / "x.npy"
    make(path)
    assert words in refusal(loader, npy_spec(x=path)).split(str(path))[1]


def test_files_that_do_not_go_together_are_named(loader, tmp_path):
    a = saved(tmp_path / "a.npy", np.zeros((3, 2)))
    b = saved(tmp_path / "b.npy", np.zeros((4, 5)))
    c = saved(tmp_path / "c.npy", np.zeros((3, 2), "f4"))
    assert f"4 rows in {b}, but 3 in {a}" in refusal(loader, npy_spec(x=a, y=b))
    assert f"{b} has float64 rows of shape [5], but {a}" in refusal(loader, npy_spec(x=[a, b]))
    assert f"{c} has float32 rows of shape [2], but {a}" in refusal(loader, npy_spec(x=[a, c]))
    assert "no file matches" in refusal(loader, npy_spec(x=tmp_path / "d*.npy"))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"kind": "numpy"}, 'source.kind: unknown value "numpy"; the nearest is "npy"'),
        ({"kind": "npy", "field": {}}, 'source.field: unknown key; the nearest is "fields"'),
        ({"kind": "npy", "fields": {}}, "source.fields: there is no field"),
        ({"kind": "npy", "fields": "x.npy"}, 'such as { x = "x.npy" }'),
        ({"kind": "npy", "fields": {"x": "~/x.npy"}}, "not expanded"),
    ],
)
def test_spec_errors_say_what_to_write(loader, source, words):
    assert words in refusal(loader, {"source": source, "batch": {"size": 1}})


def overwrite(path):
    with open(path, "r+b") as file:
        np.save(file, np.full((4000, 1000), 2, "u1"))


@pytest.mark.parametrize(
    "change",
    [
        overwrite,
        lambda path: os.truncate(path, 128),
        lambda path: saved(path.with_name("new.npy"), np.zeros((4000, 1000), "u1")).replace(path),
    ],
    ids=["changed", "cut short", "replaced"],
)
def test_a_change_during_a_run_is_an_error(loader, tmp_path, change):
    path = saved(tmp_path / "x.npy", np.ones((4000, 1000), "u1"))
    os.utime(path, (1, 1))  # Or the change could come within the same tick of the clock.
    batches = iter(loader({**npy_spec(size=10, shuffle=True, x=path), "prefetch": 4}))
    next(batches)
    change(path)
    with pytest.raises(ringfeed.SampleError, match=r"x\.npy: the file was .* after the loader"):
        all((batch["x"] == 1).all() for batch in batches)  # A wrong batch ends this with no error.
