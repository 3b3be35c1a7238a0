"""Makes the data of the workloads in other formats: tar shards, Parquet and FLAC."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benches import data

SHARD_SAMPLES = 100
PARQUET_FILES = 8
ROW_GROUP = 1_000
TEXT_COUNT = 126_000
RECORDING_COUNT = 2_000
SAMPLE_RATE = 16_000
TOKENIZER = "openai-community/gpt2"


def shards() -> Path:
    """The images, shuffled, as WebDataset shards."""

    def write(folder: Path) -> None:
        import webdataset

        folder.mkdir()
        files = data.files_in(data.images())
        labels = {name: n for n, name in enumerate(sorted({file.parent.name for file in files}))}
        pattern = str(folder / "%03d.tar")
        with webdataset.ShardWriter(pattern, maxcount=SHARD_SAMPLES, verbose=0) as writer:
            for n in np.random.default_rng(4).permutation(len(files)):
                image, label = files[n].read_bytes(), labels[files[n].parent.name]
                writer.write({"__key__": f"{n:06}", "jpg": image, "cls": label})

    return data.once("shards", write)


def texts() -> Path:
    """The dictionary's entries as Parquet files, in pyarrow's default compression."""

    def write(folder: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from benches import dictionary

        folder.mkdir()
        entries = [entry.decode(errors="replace") for entry in dictionary.entries()[:TEXT_COUNT]]
        table, rows = pa.table({"text": entries}), TEXT_COUNT // PARQUET_FILES
        for part in range(PARQUET_FILES):
            path = folder / f"{part}.parquet"
            pq.write_table(table.slice(part * rows, rows), path, row_group_size=ROW_GROUP)

    return data.once("texts", write)


def tokenizer() -> Path:
    def write(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        Path(hf_hub_download(TOKENIZER, "tokenizer.json", local_dir=path.parent)).rename(path)

    return data.once("gpt2.json", write)


def recordings() -> Path:
    """16-bit mono FLAC of 2 to 15 s: resonant noise in syllables, about half the size of PCM."""

    def write(folder: Path) -> None:
        import soundfile
        from scipy.signal import lfilter

        rng = np.random.default_rng(5)
        for n in range(RECORDING_COUNT):
            length = rng.integers(2 * SAMPLE_RATE, 15 * SAMPLE_RATE)
            poles = rng.uniform(0.85, 0.97, 4) * np.exp(1j * np.pi * rng.uniform(0.03, 0.6, 4))
            voice = lfilter([1], np.poly([*poles, *poles.conj()]).real, rng.normal(size=length))
            syllables = rng.random(length // 3_000 + 2) ** 2
            loudness = np.interp(np.arange(length) / 3_000, np.arange(len(syllables)), syllables)
            sound = 0.12 * voice / voice.std() * loudness + rng.normal(0, 0.001, length)
            path = folder / f"speaker-{n % 20}/{n}.flac"
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, sound.clip(-1, 1), SAMPLE_RATE, "PCM_16")

    return data.once("recordings", write)


def more_shards() -> Path:
    return _copies(shards)


def more_texts() -> Path:
    return _copies(texts)


def more_recordings() -> Path:
    return _copies(recordings)


def _copies(original: Callable[[], Path]) -> Path:
    """Every file under several names, so that only the amount differs."""

    def write(folder: Path) -> None:
        for file in data.files_in(original()):
            path = folder / file.relative_to(original())
            path.parent.mkdir(parents=True, exist_ok=True)
            for copy in range(data.COPIES):
                os.link(file, path.with_name(f"{copy}-{path.name}"))

    return data.once(f"more-{original().name}", write)
