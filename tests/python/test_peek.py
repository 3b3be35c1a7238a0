"""`ringfeed peek`: the loader's own batch, as text and as a contact sheet."""

import re
import zlib

import numpy as np
import pytest
from PIL import Image

import ringfeed
from harness import command
from jobs import documents, job, numbers, pictures, run, shard, tone

DECODE = {"op": "decode_image"}
NORMALIZE = {"op": "normalize", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
STEPS = """
import numpy as np

def jitter(sample):
    return {"x": sample["x"] + np.random.random()} if sample["x"] % 3 else None
"""


def peek(*args):
    done = run("peek", *args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def streams(folder):
    (folder / "peeked.py").write_text(STEPS)
    text = documents(folder, np.random.default_rng(0).integers(0, 60, 400))
    table = numbers(folder, 200)
    crops = [DECODE, {"op": "random_resized_crop", "size": 8}, {"op": "random_hflip"}]
    mix = {"kind": "mix", "sources": [table, numbers(folder, 7, "y")]}
    return {
        "crops": {"source": pictures(folder, 60), "ops": crops, "batch": {"size": 4}},
        "groups": {"source": mix, "batch": {"size": 7, "accumulate": 3, "sizes": [2, 4]}},
        "dynamic": {"source": text, "batch": {"max_elements": 200, "window": 30}},
        "packed": {"source": text, "batch": {"size": 2, "pack": 50, "overlong": "split"}},
        "sharded": {"source": table, "shard": "rank", "steps_per_epoch": 9, "batch": {"size": 30}},
        "python": {
            "source": table,
            "ops": [{"op": "python", "fn": "peeked:jitter"}],
            "batch": {"size": 4},
        },
    }


@pytest.mark.parametrize("name", ["crops", "groups", "dynamic", "packed", "sharded", "python"])
def test_the_batch_is_the_loader_s(daemon, tmp_path, monkeypatch, name):
    file = job(tmp_path, train={**streams(tmp_path)[name], "shuffle": True, "seed": 5})
    monkeypatch.syspath_prepend(tmp_path)
    with ringfeed.Loader.from_file(file, rank=1, world_size=2, socket=daemon.socket) as loader:
        loader.set_epoch(3)
        batches = list(loader)
    place = ["--epoch", 3, "--rank", 1, "--world-size", 2, "--step"]
    for step in [5, batches[-1].step]:
        chunks, text = [b for b in batches if b.step == step], peek(file, *place, step)
        assert re.findall(r"  (\w+): (\w+) (\[.*\]), crc32 (\w+)", text) == [
            (field, array.dtype.name, str(list(array.shape)), f"{zlib.crc32(array.tobytes()):08x}")
            for chunk in chunks
            for field, array in chunk.items()
        ]
        samples = [str(index) for chunk in chunks for index in chunk.indices]
        assert re.findall(r"^(?:row .*: )?sample (\d+)", text, re.MULTILINE) == samples
    done = run("peek", file, *place, step + 1)
    assert done.returncode == 1
    assert f"no step {step + 1}: on this rank, epoch 3 ends with step {step}" in done.stderr


def test_a_far_step_is_reached_without_the_steps_before(tmp_path):
    spec = {"source": numbers(tmp_path, 10), "steps_per_epoch": 10**12, "batch": {"size": 3}}
    text = peek(job(tmp_path, train=spec), "--step", 10**11 + 1)
    assert re.findall(r"  x: (\d+)\n", text) == ["3", "4", "5"]


def test_samples_have_their_files_and_classes_and_a_bad_one_is_an_error(tmp_path):
    pets = pictures(tmp_path, 6)
    mix = {"kind": "mix", "sources": [pets, pets]}
    (tmp_path / "pets/cat/000.png").write_bytes(b"")
    spec = {"source": pets, "ops": [DECODE], "batch": {"size": 2}}
    file = job(tmp_path, plain=spec, mix={**spec, "source": mix}, broken={"sorce": 1})
    assert re.findall(
        r"row (\d): sample (\d), .*/pets/(.*)\n.*\n  label: (.*)", peek(file, "plain", "--step", 1)
    ) == [
        ("0", "2", "cat/002.png", "0 (cat)"),
        ("1", "3", "dog/003.png", "1 (dog)"),
    ]
    assert re.search(r"sample 4 of source 1, .*dog/004\.png", peek(file, "mix", "--step", 4))
    done = run("peek", file, "plain")
    assert (done.returncode, "cat/000.png" in done.stderr) == (1, True)


def test_text_and_json_are_shown_and_stay_text(tmp_path):
    members = {
        "a.txt": "café\n\x1b[2J".encode(),
        "a.json": b'{"tags": [1, null]}',
        "a.bin": b"\x1b\xff",
    }
    members |= {"b.txt": b"<" + b"x" * 5000 + b">", "b.json": b"7", "b.bin": b""}
    shard(tmp_path / "0.tar", members)
    text = peek(
        job(tmp_path, train={"source": {"kind": "tar", "path": "0.tar"}, "batch": {"size": 2}})
    )
    assert re.search(r"row 0: sample 0, .*\ba\b.* of .*0\.tar", text)
    assert "  txt: café\\n\\u{1b}[2J\n" in text
    assert '  json: {"tags": [1, null]}\n' in text
    assert "  bin: 2 B, starting with \\x1b\\xff\n" in text
    assert re.search(r"txt: <x{999} \[\.\.\. 3002 more characters \.\.\.\] x{999}>\n", text)


@pytest.mark.parametrize("batch", [{"size": 3}, {"size": 2, "pack": 5, "format": "hf"}])
def test_tokens_are_decoded(tmp_path, batch):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "one": 1, "two": 2, "three": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    texts = ["one two three", "two", "three one"]
    shard(tmp_path / "0.tar", {f"{at}.txt": text.encode() for at, text in enumerate(texts)})
    ops = [{"op": "tokenize", "tokenizer": "tokenizer.json"}]
    spec = {"source": {"kind": "tar", "path": "0.tar"}, "ops": ops, "batch": batch}
    shown = re.findall(r"sample (\d),(?:.*\n)+?  decoded: (.*)", peek(job(tmp_path, train=spec)))
    assert sorted(shown) == [(str(at), text) for at, text in enumerate(texts)]


def tiles(path, count, height, width):
    """The tiles of a sheet with one grid, each of which has 14 rows above it and 4 between."""
    sheet = np.asarray(Image.open(path)).astype(int)
    across = (sheet.shape[1] - 4) // (width + 4)
    corners = [
        (n // across * (height + 18) + 14, n % across * (width + 4) + 4) for n in range(count)
    ]
    return np.stack([sheet[top : top + height, left : left + width] for top, left in corners])


@pytest.mark.parametrize(
    ("ops", "batch", "tolerance"),
    [
        ([DECODE], {}, 0),
        ([DECODE], {"axis": "last"}, 0),
        ([{**DECODE, "mode": "L"}, {"op": "channels_first"}], {}, 0),
        ([DECODE, {"op": "channels_first"}, NORMALIZE], {}, 0),
        ([DECODE, {**NORMALIZE, "dtype": "bfloat16"}], {}, 1),
        ([DECODE, {"op": "cast", "field": "image", "dtype": "float32"}], {}, 0),
    ],
)
def test_the_sheet_has_the_images_as_the_model_gets_them(tmp_path, ops, batch, tolerance):
    folder = pictures(tmp_path, 5, lambda number: (60 + 4 * number, 70 - 3 * number))
    file = job(tmp_path, train={"source": folder, "ops": ops, "batch": {"size": 5, **batch}})
    peek(file, "--png", tmp_path / "sheet.png")
    is_normalized = ops[-1]["op"] == "normalize"
    padding = np.round(np.multiply(NORMALIZE["mean"], 255)) if is_normalized else 0
    expected = np.zeros((5, 70, 76, 3)) + padding
    for tile, path in zip(expected, sorted(tmp_path.glob("pets/*/*")), strict=True):
        image = Image.open(path).convert(ops[0].get("mode", "RGB")).convert("RGB")
        tile[: image.height, : image.width] = image
    assert np.abs(tiles(tmp_path / "sheet.png", 5, 70, 76) - expected).max() <= tolerance


def test_other_floats_are_stretched_and_small_images_enlarged(tmp_path):
    values = np.linspace(-7, 3, 2 * 32 * 32, dtype=np.float32).reshape(2, 32, 32)
    np.save(tmp_path / "x.npy", values)
    spec = {"source": {"kind": "npy", "fields": {"x": "x.npy"}}, "batch": {"size": 2}}
    text = peek(job(tmp_path, train=spec), "--png", tmp_path / "sheet.png")
    assert "with -7 black and 3 white, enlarged 3 times" in text
    expected = np.kron((values + 7) * 25.5, np.ones((3, 3)))[..., None]
    assert np.abs(tiles(tmp_path / "sheet.png", 2, 96, 96) - expected).max() <= 0.51


def test_a_spectrogram_has_its_low_bands_below(tmp_path):
    (tmp_path / "tones/a").mkdir(parents=True)
    for number, hertz in enumerate([200, 6000]):
        tone(tmp_path / f"tones/a/{number}.wav", hertz)
    ops = [{"op": "decode_audio", "sample_rate": 16_000}, {"op": "log_mel"}]
    spec = {"source": {"kind": "audio_folder", "path": "tones"}, "ops": ops, "batch": {"size": 2}}
    peek(job(tmp_path, train=spec), "--png", tmp_path / "sheet.png")
    low, high = tiles(tmp_path / "sheet.png", 2, 80, 101).sum(axis=(2, 3)).argmax(axis=1)
    assert (low > 70, high < 10) == (True, True)


def test_a_sheet_needs_an_image(tmp_path):
    file = job(tmp_path, train={"source": pictures(tmp_path, 2), "batch": {"size": 2}})
    done = run("peek", file, "--png", tmp_path / "sheet.png")
    assert (done.returncode, "needs the op decode_image" in done.stderr) == (1, True)
    assert not (tmp_path / "sheet.png").exists()


def test_a_sheet_needs_a_real_row(tmp_path):
    spec = {"source": pictures(tmp_path, 3), "ops": [DECODE], "batch": {"size": 1}}
    place = ["--step", 1, "--rank", 1, "--world-size", 2]
    done = run("peek", job(tmp_path, train=spec), *place, "--png", tmp_path / "sheet.png")
    assert (done.returncode, "has no real row" in done.stderr) == (1, True)


def test_normalize_is_undone_though_noise_has_been_added(tmp_path):
    np.save(tmp_path / "x.npy", np.full((4, 40, 40, 3), 200, np.uint8))
    ops = '{op = "normalize", mean = 0.5, std = 0.5}, {op = "random_erasing", value = "random"}'
    source = '{kind = "npy", fields = {x = "x.npy"}}'
    (tmp_path / "job.toml").write_text(
        f"[streams.train]\nsource = {source}\nops = [{ops}]\nbatch.size = 4"
    )
    done = command("peek", tmp_path / "job.toml", "--png", tmp_path / "sheet.png")
    assert "with normalize undone" in done.stdout, done
    assert np.median(Image.open(tmp_path / "sheet.png")) == 200
