"""Job files and their data, and the Python package's own command to run them with."""

import io
import json
import subprocess
import sys
import tarfile
import wave

import numpy as np
from PIL import Image

from shards import add_member

COMMAND = [sys.executable, "-m", "ringfeed"]


def run(*args, **options):
    words = [*COMMAND, *map(str, args)]
    return subprocess.run(words, capture_output=True, text=True, timeout=100, **options)


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def job(folder, /, daemon=None, **streams):
    """Writes a job file, with one line for each key of a stream."""
    tables = {"daemon": daemon} if daemon else {}
    tables |= {f"streams.{name}": spec for name, spec in streams.items()}
    lines = []
    for name, table in tables.items():
        lines += [f"[{name}]", *(f"{key} = {toml(value)}" for key, value in table.items())]
    (folder / "job.toml").write_text("\n".join(lines) + "\n")
    return folder / "job.toml"


def picture(number, size=(24, 16), kind="PNG"):
    """A file of random pixels."""
    pixels = np.random.default_rng(number).integers(0, 256, (size[1], size[0], 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def pictures(folder, count, size=lambda number: (24, 16)):
    """The source for a new folder of cats, and then as many dogs."""
    for number in range(count):
        path = folder / "pets" / ("cat" if 2 * number < count else "dog") / f"{number:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number, size(number)))
    return {"kind": "image_folder", "path": "pets"}


def tone(path, hertz):
    """Writes a second of a sine at 16 kHz."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        wave_form = 9999 * np.sin(2 * np.pi * hertz * np.arange(16_000) / 16_000)
        file.writeframes(wave_form.astype("<i2").tobytes())


def shard(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, data in members.items():
            add_member(tar, name, data)


def documents(folder, lengths):
    """The source for new documents, each made of its own number."""
    np.save(folder / "values.npy", np.repeat(np.arange(len(lengths), dtype=np.int32), lengths))
    np.save(folder / "offsets.npy", np.cumsum([0, *lengths]))
    return {"kind": "ragged", "values": "values.npy", "offsets": "offsets.npy"}


def numbers(folder, count, name="x"):
    """The source for a new column that counts up."""
    np.save(folder / f"{name}.npy", np.arange(count))
    return {"kind": "npy", "fields": {"x": f"{name}.npy"}}
