"""The image_folder source, against torchvision's ImageFolder."""

import os
import random
from pathlib import Path

import pytest
from torchvision.datasets import ImageFolder

import ringfeed


def make(root, *names):
    """Makes files that each hold their own name. The source never looks inside them."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


def folder_spec(path, **keys):
    path = [str(root) for root in path] if isinstance(path, list) else str(path)
    return {"source": {"kind": "image_folder", "path": path, **keys}, "batch": {"size": 7}}


def samples(stream):
    found = []
    for batch in stream:
        assert list(batch) == ["image", "label"]
        assert batch["label"].dtype == "int64"
        found += zip(batch["image"], batch["label"].tolist(), strict=True)
    return found


def assert_same_as_torchvision(loader, root, **options):
    reference, stream = ImageFolder(root, **options), loader(folder_spec(root))
    assert samples(stream) == [(Path(path).read_bytes(), n) for path, n in reference.samples]
    escaped = [os.fsencode(name).decode(errors="backslashreplace") for name in reference.classes]
    assert stream.classes == escaped


def test_nested_folders_and_extensions(loader, tmp_path):
    extensions = ["jpg", "JPEG", "Png", "ppm", "bmp", "pgm", "tif", "tiff", "webp"]
    names = [f"b/x.{extension}" for extension in extensions]
    names += ["b/x.gif", "b/x.jpg.txt", "b/xjpg", "b/.jpg", "b/.hidden.png", "b/album.jpg/1.jpg"]
    names += ["B/z.jpg", "B/a/b/1.jpg", "B/a-b/1.jpg", "B/a/2.jpg", "B/a0/1.jpg"]
    assert_same_as_torchvision(loader, make(tmp_path, *names, "10/10.jpg", "10/9.jpg", "9/1.jpg"))


@pytest.mark.parametrize("seed", range(3))
def test_random_trees_with_awkward_names(loader, tmp_path, seed):
    rng = random.Random(seed)
    letters = [*"aB1 -*[\n", "é", "e\u0301", "한", "\ue000", "🐈", "\udc80", "\udce9", "\udcff"]

    def name():
        return "".join(rng.choices(letters, k=rng.randint(1, 2)))

    classes = [name() for _ in range(12)]
    paths = [[rng.choice(classes), *(name() for _ in range(rng.randint(1, 3)))] for _ in range(300)]
    make(tmp_path, *("/".join(parts) + ".jpg" for parts in paths))
    assert_same_as_torchvision(loader, tmp_path)


def test_links_to_classes_folders_and_files(loader, tmp_path):
    root = make(tmp_path, "data/a/1.jpg", "other/2.jpg", "other/deep/3.jpg") / "data"
    (root / "b").symlink_to(tmp_path / "other")
    (root / "a/once").symlink_to("../../other/deep")
    (root / "a/twice").symlink_to("../../other/deep")
    (root / "a/4.jpg").symlink_to("../../other/2.jpg")
    (tmp_path / "alias").symlink_to(root)
    assert_same_as_torchvision(loader, tmp_path / "alias")


def test_junk_loops_and_pipes_are_passed_over_and_reported(loader, tmp_path, caplog):
    junk = ["__MACOSX/a/._1.jpg", ".ipynb_checkpoints/1.jpg", "a/.ipynb_checkpoints/1.jpg"]
    junk += ["a/._1.jpg", "a/README.md", "b/Thumbs.db", "cover.jpg"]
    make(tmp_path, "a/1.jpg", "b/2.jpg", *junk)
    os.mkfifo(tmp_path / "a/pipe.jpg")
    (tmp_path / "a/loop").symlink_to("..")
    (tmp_path / "unmounted").symlink_to("nowhere")
    stream = loader(folder_spec(tmp_path))
    assert (samples(stream), stream.classes) == ([(b"a/1.jpg", 0), (b"b/2.jpg", 1)], ["a", "b"])
    for name in ["__MACOSX", ".ipynb_checkpoints", *junk[3:], "a/pipe.jpg", "a/loop", "unmounted"]:
        assert str(tmp_path / name) in caplog.text


def test_much_junk_makes_one_line(loader, tmp_path, caplog):
    loader(folder_spec(make(tmp_path, "a/1.jpg", *(f"a/{n}.xml" for n in range(100)))))
    (line,) = [record.getMessage() for record in caplog.records if "passed" in record.getMessage()]
    assert "100 files" in line
    assert line.endswith("and 95 more")


def test_an_empty_class_keeps_its_label(loader, tmp_path, caplog):
    (make(tmp_path, "a/1.jpg", "c/2.jpg") / "b").mkdir()
    assert_same_as_torchvision(loader, tmp_path, allow_empty=True)
    assert "1 class has a label but no image: b" in caplog.text


def test_a_folder_of_images_alone_is_one_class(loader, tmp_path):
    stream = loader(folder_spec(make(tmp_path / "Photos", "2.jpg", "1.jpg", "Videos/3.mp4")))
    assert (samples(stream), stream.classes) == ([(b"1.jpg", 0), (b"2.jpg", 0)], ["Photos"])


def test_the_classes_key_picks_and_numbers_the_folders(loader, tmp_path, caplog):
    make(tmp_path, "a/1.jpg", "b/2.jpg", "c/3.jpg", ".22/4.jpg")
    stream = loader(folder_spec(tmp_path, classes=["c", "absent", "a", ".22"]))
    assert samples(stream) == [(b".22/4.jpg", 3), (b"a/1.jpg", 2), (b"c/3.jpg", 0)]
    assert stream.classes == ["c", "absent", "a", ".22"]
    assert f"not in `classes`: {tmp_path / 'b'}" in caplog.text
    assert "no image: absent" in caplog.text


def test_the_extensions_key_replaces_the_list(loader, tmp_path):
    make(tmp_path, "a/1.GIF", "a/2.jpg", "a/3.jfif")
    stream = loader(folder_spec(tmp_path, extensions=[".gif", "jfif"]))
    assert samples(stream) == [(b"a/1.GIF", 0), (b"a/3.jfif", 0)]


def test_several_roots_share_their_classes(loader, tmp_path):
    make(tmp_path, "p10/a/1.jpg", "p10/c/2.jpg", "p9/b/3.jpg", "p9/c/4.jpg", "p.txt")
    nine = [(b"p9/b/3.jpg", 1), (b"p9/c/4.jpg", 2)]
    ten = [(b"p10/a/1.jpg", 0), (b"p10/c/2.jpg", 2)]
    assert samples(loader(folder_spec(tmp_path / "p*"))) == nine + ten
    assert samples(loader(folder_spec([tmp_path / "p10", tmp_path / "p9"]))) == ten + nine


def test_a_new_loader_sees_every_change(loader, tmp_path):
    make(tmp_path, "a/deep/1.jpg", "c/2.jpg")
    for change in [
        lambda: None,
        lambda: make(tmp_path, "a/deep/0.jpg"),
        lambda: make(tmp_path, "b/3.jpg"),
        lambda: (tmp_path / "a/deep/1.jpg").rename(tmp_path / "c/1.jpg"),
        lambda: (tmp_path / "c/2.jpg").write_bytes(b"other bytes, and more of them"),
        lambda: (tmp_path / "c/2.jpg").unlink(),
    ]:
        change()
        assert_same_as_torchvision(loader, tmp_path)


def test_a_read_only_folder_is_left_untouched(loader, tmp_path):
    folders = [make(tmp_path, "a/1.jpg"), tmp_path / "a"]
    for folder in folders:
        folder.chmod(0o555)
    before = [folder.stat().st_ctime_ns for folder in folders]
    assert_same_as_torchvision(loader, tmp_path)
    assert [folder.stat().st_ctime_ns for folder in folders] == before


def test_an_unreadable_folder_is_an_error(serve, tmp_path):
    # Root can read any folder, unless it gives that up.
    humble = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    loader = serve(wrapper=humble if os.geteuid() == 0 else []).loader
    locked = make(tmp_path, "a/1.jpg", "a/locked/2.jpg") / "a/locked"
    loader(folder_spec(tmp_path))
    locked.chmod(0)
    with pytest.raises(ringfeed.SpecError, match="a/locked: Permission denied"):
        loader(folder_spec(tmp_path))
    locked.chmod(0o755)


@pytest.mark.parametrize(
    ("files", "path", "keys", "words"),
    [
        ([], "", {}, "source.path: found no image"),
        (["a/1.gif"], "", {}, "1 file with none of the `extensions`"),
        (["a/1.jpg"], "", {"classes": ["A"]}, "1 folder not in `classes`"),
        (["a/1.jpg"], "b", {}, "does not exist"),
        (["a/1.jpg"], "b*", {}, "no file matches"),
        (["a/1.jpg"], "a/1.jpg", {}, "is a file; name the folder"),
        (["a/1.jpg"], "a/*.jpg", {}, "no folder of images matches"),
        (["a/1.jpg"], "", {"classes": ["a", "a"]}, 'source.classes[1]: "a" is in the list twice'),
        (["a/1.jpg"], "", {"class": ["a"]}, 'the nearest is "classes"'),
    ],
)
def test_what_holds_no_samples_is_refused(loader, tmp_path, files, path, keys, words):
    with pytest.raises(ringfeed.SpecError) as caught:
        loader(folder_spec(make(tmp_path, *files) / path, **keys))
    assert words in str(caught.value)


def test_a_broken_image_link_is_announced_and_then_fails(loader, tmp_path, caplog):
    (make(tmp_path, "a/1.jpg") / "a/2.jpg").symlink_to("nowhere")
    stream = loader(folder_spec(tmp_path))
    assert f"will fail to load: {tmp_path / 'a/2.jpg'}" in caplog.text
    with pytest.raises(ringfeed.SampleError, match=r"a/2\.jpg: it is a link to nothing"):
        samples(stream)


def test_the_size_limit_names_its_option(loader, tmp_path):
    path = make(tmp_path, "a/1.jpg") / "a/1.jpg"
    assert samples(loader(folder_spec(tmp_path, max_file_size=7))) == [(b"a/1.jpg", 0)]
    with pytest.raises(ringfeed.SampleError, match="has 7 bytes and the limit is 6"):
        samples(loader(folder_spec(tmp_path, max_file_size=6)))
    os.truncate(path, 1 << 36)
    with pytest.raises(ringfeed.SampleError, match=r"a/1\.jpg.* raise source\.max_file_size"):
        samples(loader(folder_spec(tmp_path)))
