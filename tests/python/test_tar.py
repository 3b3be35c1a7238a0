"""The `tar` source against webdataset, and on the tars that people have."""

import io
import logging
import os
import subprocess
import tarfile

import numpy as np
import pytest
from PIL import Image

import ringfeed
from shards import PACKERS, samples, tar_bytes


def spec(path, size=4, **keys):
    return {"source": {"kind": "tar", "path": str(path), **keys}, "batch": {"size": size}}


def shard(folder, members, name="a.tar", **options):
    (folder / name).write_bytes(tar_bytes(members, **options))
    return folder / name


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


@pytest.mark.parametrize("ending", PACKERS)
def test_samples_equal_webdatasets(loader, tmp_path, ending):
    import webdataset

    rng = np.random.default_rng(0)
    with webdataset.ShardWriter(str(tmp_path / "s-%03d.tar"), maxcount=7, verbose=0) as writer:
        for n in range(20):
            sample = {
                "bin": rng.bytes(n * 300),
                "cls": n - 3,
                "txt": f"café\n{n}",
                "json": {"n": n, "tags": ["a", None]},
                "npy": rng.random((n + 1, 2), np.float32),
                "left.png": Image.fromarray(rng.integers(256, size=(4, 5, 3), dtype=np.uint8)),
            }
            writer.write({"__key__": f"v1.0/{'long' * 40}{n}", **sample})
    pattern = str(tmp_path / "s-{000..002}.tar")
    raw = list(webdataset.WebDataset(pattern, shardshuffle=False))
    decoded = list(webdataset.WebDataset(pattern, shardshuffle=False).decode())
    for path in list(tmp_path.iterdir()):
        path.with_name(path.name + ending).write_bytes(PACKERS[ending](path.read_bytes()))

    def plain(sample):
        own = {name: value for name, value in sample.items() if not name.startswith("__")}
        return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in own.items()}

    assert len(raw) == 20
    assert samples(loader(spec(pattern + ending, decode=False))) == [*map(plain, raw)]
    assert samples(loader(spec(pattern + ending))) == [*map(plain, decoded)]


def test_images_equal_those_of_a_folder(loader, tmp_path):
    (tmp_path / "images/x").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for n in range(6):
        pixels = rng.integers(256, size=(40 + n, 50, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/x/{n}.JPG")
    subprocess.run(["tar", "--sort=name", "-czf", "a.tgz", "images"], cwd=tmp_path, check=True)
    ops = [{"op": "decode_image"}, {"op": "random_resized_crop", "size": 16}]
    folder = {"kind": "image_folder", "path": str(tmp_path / "images")}
    [ours] = loader(spec(tmp_path, 6) | {"ops": ops})
    [theirs] = loader({"source": folder, "ops": ops, "batch": {"size": 6}})
    np.testing.assert_array_equal(ours["jpg"], theirs["image"])


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_grouped_by_key_wherever_they_lie(loader, tmp_path, form):
    deep = "./a.b/" + "long/" * 22
    names = [f"{deep}2.txt", "é 1.TXT", f"{deep}2.left.bin", "\udcff.txt", "\udcff.left.bin"]
    path = shard(
        tmp_path, [(name, b"%d" % n) for n, name in enumerate([*names, "é 1.left.bin"])], form=form
    )
    assert samples(loader(spec(path))) == [
        {"txt": "0", "left.bin": b"2"},
        {"txt": "1", "left.bin": b"5"},
        {"txt": "3", "left.bin": b"4"},
    ]


def test_what_is_no_sample_is_passed_over_and_reported(loader, tmp_path, caplog):
    junk = ["._0.txt", "d/.DS_Store", "__MACOSX/1.txt", "README.txt", "notes.md"]
    members = [(name, b"junk") for name in junk] + [(f"{n}.txt", b"%d" % n) for n in range(3)]
    shard(tmp_path, [*members, ("0.extra", b"")])
    (tmp_path / "README.md").write_text("About")
    with caplog.at_level(logging.WARNING):
        assert samples(loader(spec(tmp_path / "*"))) == [{"txt": str(n)} for n in range(3)]
    for name in [*junk, "README.md", "extra"]:
        assert name in caplog.text


def test_hard_links_joined_tars_and_repeated_keys_lose_no_sample(loader, tmp_path, caplog):
    (tmp_path / "0.txt").write_text("same")
    os.link(tmp_path / "0.txt", tmp_path / "1.txt")
    first = subprocess.check_output(["tar", "-cf", "-", "0.txt", "1.txt"], cwd=tmp_path)
    (tmp_path / "a.tar").write_bytes(first + tar_bytes([("0.txt", b"again")]))
    texts = [sample["txt"] for sample in samples(loader(spec(tmp_path / "a.tar")))]
    assert texts == ["same", "same", "again"]
    assert "comes again" in caplog.text


def test_columns_choose_among_extensions(loader, tmp_path):
    names = ["0.jpg", "0.cls", "1.png", "1.cls", "2.jpeg", "2.cls", "2.txt"]
    path = shard(tmp_path, [(name, name[:1].encode()) for name in names])
    found = samples(loader(spec(path, columns=["cls", "jpg;jpeg;PNG"])))
    assert found == [{"cls": n, "jpg": b"%d" % n} for n in range(3)]
    with pytest.raises(ringfeed.SpecError, match=r'columns: no member has the extension "wav"'):
        loader(spec(path, columns=["wav"]))


def test_arrays_come_in_any_order_and_rank(loader, tmp_path):
    arrays = [np.arange(6, dtype=">i2").reshape(2, 3), np.asfortranarray(np.eye(2, 3, 1, "<i2"))]
    members = [(f"{n}.npy", npy(array)) for n, array in enumerate(arrays)]
    members += [(f"{n}.w.npy", npy(np.float32(n + 0.5))) for n in range(2)]
    [batch] = loader(spec(shard(tmp_path, members)))
    np.testing.assert_array_equal(batch["npy"], arrays)
    assert batch["w.npy"].tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    ("extension", "good", "bad", "words"),
    [
        ("txt", b"a", None, "the shard has no member 1.txt"),
        ("txt", b"a", b"caf\xe9", r"member 1\.txt, it is not UTF-8"),
        ("cls", b"1\n", b"cat", r"member 1\.cls, it is not an integer"),
        ("json", b"{}", b"{", r"member 1\.json"),
        ("json", b"{}", b"[" * 900, r"member 1\.json"),
        ("npy", npy(np.zeros(2)), npy(np.zeros(2, int)), r"member 1\.npy, it has int64"),
        ("npy", npy(np.zeros(2)), npy(np.array([{}])), r"member 1\.npy, it holds an object"),
        ("bin", b"", bytes(1001), r"member 1\.bin.*limit is 1000; raise source.max_file_size"),
    ],
    ids=range(8),
)
def test_a_bad_member_fails_its_own_sample(loader, tmp_path, extension, good, bad, words):
    values = [good, bad, good]
    members = [(f"{n}.id", b"%d" % n) for n in range(3)]
    members += [(f"{n}.{extension}", data) for n, data in enumerate(values) if data is not None]
    stream = spec(shard(tmp_path, members), max_file_size=1000)
    with pytest.raises(ringfeed.SampleError, match=rf"sample 1 of .*a\.tar: .*{words}"):
        samples(loader(stream))
    assert [sample["id"] for sample in samples(loader(stream | {"on_error": "skip"}))] == [0, 2]


WHOLE = tar_bytes([(f"{n}.bin", np.random.default_rng(n).bytes(3000)) for n in range(3)])
GZIP = PACKERS[".gz"](WHOLE)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "it is empty"),
        (b"hello" * 200, "does not start as a tar file does"),
        (WHOLE[:5000], r"member 1\.bin, it is cut short"),
        (WHOLE[:3600], r"member 0\.bin"),
        (WHOLE[:3584] + b"x" * 512 + WHOLE[4096:], r"member 0\.bin"),
        (GZIP[:-3], "damaged or cut short"),
        (GZIP[:-6] + bytes(6), "damaged or cut short"),
        (PACKERS[".zst"](WHOLE)[:5000], "damaged or cut short"),
        (b"\xfd7zXZ\0" + WHOLE, "compressed with xz"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (tar_bytes([]), "found no sample"),
        (tar_bytes([(f"a.{n}.jpg", b"") for n in range(1025)]), "more than 1024 extensions"),
        (tar_bytes([("x" * 5_000_000 + ".a", b"")]), "past the limit"),
    ],
    ids=range(13),
)
def test_a_damaged_shard_is_refused_by_name(loader, tmp_path, content, words):
    (tmp_path / "bad.tar").write_bytes(content)
    with pytest.raises(ringfeed.SpecError, match=words) as refusal:
        loader(spec(tmp_path / "bad.tar"))
    assert "bad.tar" in str(refusal.value)


def test_a_shard_without_its_end_is_reported(loader, tmp_path, caplog):
    (tmp_path / "a.tar").write_bytes(WHOLE[:3584])
    assert len(samples(loader(spec(tmp_path)))) == 1
    assert "a.tar: it has no end mark" in caplog.text


def test_a_sparse_member_is_refused(loader, tmp_path):
    with open(tmp_path / "0.bin", "wb") as file:
        file.truncate(1 << 20)
    for form in ["gnu", "pax"]:
        subprocess.run(["tar", "-H", form, "-Scf", "a.tar", "0.bin"], cwd=tmp_path, check=True)
        with pytest.raises(ringfeed.SpecError, match="without --sparse"):
            loader(spec(tmp_path / "a.tar"))
