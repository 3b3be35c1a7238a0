"""load_file, with manifests of JSON lines."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import ringfeed
from sounds import encode, outcomes, sound
from users import ALICE, Trainer, needs_root

LOAD = {"op": "load_file", "field": "path"}


def manifest(path, names):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"path": str(name), "text": "a"}) + "\n" for name in names))
    return str(path)


def spec(path, *ops, **keys):
    source = {"kind": "jsonl", "path": path}
    return {"source": source, "ops": list(ops or [LOAD]), "batch": {"size": 1}, **keys}


def test_a_path_starts_at_its_own_manifest(loader, tmp_path):
    names = ["é 1.bin", "../top.bin", tmp_path / "top.bin", "empty"]
    paths = [manifest(tmp_path / part / "list.jsonl", names) for part in "ab"]
    (tmp_path / "top.bin").write_bytes(b"top")
    for part in "ab":
        (tmp_path / part / names[0]).write_text(part)
        (tmp_path / part / "empty").touch()
    expected = [b"a", b"top", b"top", b"", b"b", b"top", b"top", b""]
    assert outcomes(loader(spec(paths)), "path") == expected
    joined = {"kind": "concat", "sources": [spec(path)["source"] for path in paths]}
    [batch] = loader(spec(None, {**LOAD, "output": "file"}, source=joined, batch={"size": 8}))
    assert batch["file"] == expected
    assert batch["path"] == [str(name) for name in names] * 2


def test_a_missing_file_is_never_skipped_and_names_its_row(loader, tmp_path):
    path = manifest(tmp_path / "list.jsonl", ["list.jsonl", "gone.wav"])
    with pytest.raises(ringfeed.SampleError, match=f"{tmp_path}/gone.wav: No such.* 2 of {path}"):
        list(loader(spec(path, on_error="skip")))


def test_faults_in_the_data_name_the_row_and_the_file_and_may_be_skipped(loader, tmp_path):
    files = {"good": encode(sound(99)), "cut": encode(sound(99))[:-1], "big": bytes(1001)}
    for name, file in files.items():
        (tmp_path / name).write_bytes(file)
    path = manifest(tmp_path / "list.jsonl", [*files, "", "a\0b"])
    ops = [{**LOAD, "max_file_size": 1000}, {"op": "decode_audio"}]
    _, cut, big, empty, nul = outcomes(loader(spec(path, *ops)), "path")
    assert f" 2 of {path}: in {tmp_path}/cut, the FLAC file is truncated" in cut
    assert f"{tmp_path}/big: it has 1001 bytes and the limit is 1000; raise max_file_size" in big
    assert f' 4 of {path}: field "path" is empty' in empty
    assert "has a NUL" in nul
    [batch] = loader(spec(path, *ops, on_error="skip", batch={"size": 5}))
    assert list(batch.indices) == [0]


def test_what_is_no_file_is_refused(loader, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    path = manifest(tmp_path / "list.jsonl", ["pipe", "."])
    pipe, folder = outcomes(loader(spec(path)), "path")
    assert "not a regular file" in pipe
    assert "it is a folder" in folder
    with pytest.raises(ringfeed.SpecError, match='"path" or "text"'):
        loader(spec(path, {"op": "load_file"}))


def same(sample):
    return sample


PYTHON = {"op": "python", "fn": same, "deterministic": True, "version": 1, "workers": 1}


@pytest.mark.parametrize("place", [None, 0, 1, 2])
def test_lengths_are_measured_again_once_a_file_has_changed(serve, tmp_path, monkeypatch, place):
    daemon = serve("--workers", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(daemon.cache))
    ops = [LOAD, {"op": "decode_audio"}]
    if place is not None:
        ops.insert(place, PYTHON)
    path = manifest(tmp_path / "list.jsonl", "abcd")
    for name in "abcd":
        (tmp_path / name).write_bytes(encode(sound(100), "WAV"))

    def attach():
        """The lengths in each batch, and the versions of the indexes that are kept."""
        with daemon.loader(spec(path, *ops, batch={"key": "path", "max_elements": 400})) as loader:
            lengths = sorted(list(batch.lengths("path")) for batch in loader)
            assert len(loader) == len(lengths)
        return lengths, [file.stat().st_ino for file in daemon.cache.glob("ringfeed/lengths/*")]

    lengths, kept = attach()
    assert lengths == [[100] * 4]
    # Only the function knows which files a later load_file reads.
    assert len(kept) == (place != 0)
    assert attach() == (lengths, kept)
    before = (tmp_path / "c").stat()
    (tmp_path / "c").write_bytes(encode(sound(200), "WAV", "PCM_U8"))
    os.utime(tmp_path / "c", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (tmp_path / "c").stat().st_size == before.st_size
    assert sorted(n for batch in attach()[0] for n in batch) == [100, 100, 100, 200]


@needs_root
def test_another_user_stays_within_the_roots(serve):
    with tempfile.TemporaryDirectory(prefix="ringfeed-test-", dir="/tmp") as name:
        top = Path(name).resolve()
        top.chmod(0o755)
        (top / "secret").write_text("secret")
        names = ["open", "../secret", top / "secret", "link", "../absent"]
        paths = [manifest(top / f"root/{n}.jsonl", [name]) for n, name in enumerate(names)]
        (top / "root/open").write_text("open")
        (top / "root/link").symlink_to("../secret")
        config = top / "daemon.toml"
        config.write_text(f'[daemon]\nworkers = 1\nusers = [{ALICE}]\nroots = ["root"]')
        daemon = serve("--config", config, socket=top / "run/socket")
        with Trainer(ALICE) as alice:
            code = "result = [b['path'][0].decode() for b in ringfeed.Loader({!r}, socket='{}')]"
            allowed, *refused = (alice(code.format(spec(path), daemon.socket)) for path in paths)
    assert allowed == ["open"]
    assert all("leads outside the daemon's `roots`" in error for error in refused), refused


def test_the_speech_example_fills_its_batches_by_seconds():
    example = Path(__file__).parents[2] / "examples/python/speech.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    first, second = (re.findall(r"[\d.]+", line)[1:] for line in done.stdout.splitlines())
    clips, batches, seconds, frames, padding = map(float, first)
    assert clips == 120
    assert 35 < seconds <= 40
    assert 25 < frames / 100 / batches <= 40
    assert padding < 15
    assert (second[0], second[3]) == (first[0], first[3])
