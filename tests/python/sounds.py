"""Sounds for tests, and ways to put them before a loader."""

import io
import tarfile

import numpy as np
import soundfile

import ringfeed
from shards import add_member


def sound(len, channels=1, seed=0):
    """Tones that swell and fade, with noise and a silent stretch, time first."""
    random = np.random.default_rng(seed)
    time = np.arange(len)[:, None]
    tones = sum(np.sin(time * random.uniform(0.02, 0.5, channels)) for _ in range(3))
    wave = tones * np.sin(time / 900 + 1) ** 2 / 5 + random.normal(0, 0.01, (len, channels))
    wave[len // 2 : len * 5 // 8] = 0
    return wave.astype(np.float32)


def encode(wave, format="FLAC", subtype=None, rate=16000, **options):
    file = io.BytesIO()
    soundfile.write(file, wave, rate, subtype, format=format, **options)
    return file.getvalue()


def read(file):
    return soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0]


def folder(root, files):
    """A source of `files`. All are named .WAV, whatever they hold."""
    (root / "class").mkdir()
    for n, file in enumerate(files):
        (root / "class" / f"{n:04}.WAV").write_bytes(file)
    return {"kind": "audio_folder", "path": str(root)}


def shard(path, samples):
    """A source of `samples`, which are dicts of bytes, text or arrays by extension."""
    with tarfile.open(path, "w") as tar:
        for n, sample in enumerate(samples):
            for extension, value in sample.items():
                data = io.BytesIO()
                if extension.endswith("npy"):
                    np.save(data, value)
                else:
                    data.write(value if isinstance(value, bytes) else str(value).encode())
                add_member(tar, f"{n:04}.{extension}", data.getvalue())
    return {"kind": "tar", "path": str(path)}


def outcomes(loader, field):
    """Each sample's `field`, or the text of its error. Batches must hold one sample."""
    found, batches = [], iter(loader)
    while True:
        try:
            value = next(batches)[field][0]
            found.append(value if isinstance(value, bytes) else np.array(value))
        except ringfeed.SampleError as error:
            found.append(str(error))
        except StopIteration:
            return found
