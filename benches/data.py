"""Makes the benchmarks' data, once, from fixed seeds. `python -m benches.data` makes it all."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

IMAGE_COUNT = 4_000
LARGE_COUNT = 256
ROWS_SHAPE = (8_000, 3, 224, 224)
TINY_SHAPE = (1_000_000, 64)
HANDOFF_SHAPE = (4_000, 64)
SEQUENCE_COUNT = 126_000
LONGEST = 2_048
COPIES = 10
VALUES, OFFSETS = "values.npy", "offsets.npy"

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ringfeed-dev/data"


def images() -> Path:
    """An image folder of JPEGs near 500 x 375."""

    def write(folder: Path) -> None:
        from benches import photos

        photos.write_folder(folder, IMAGE_COUNT)
        print(f"the mean JPEG has {mean_file_size(folder) / 1000:.1f} KB", file=sys.stderr)

    return once("images", write)


def large() -> Path:
    """An image folder of JPEGs of 4000 x 3000."""

    def write(folder: Path) -> None:
        from benches import photos

        photos.write_large(folder, LARGE_COUNT)

    return once("large", write)


def rows() -> Path:
    """1.2 GB of random uint8 images."""

    def write(path: Path) -> None:
        np.save(path, np.random.default_rng(1).integers(256, size=ROWS_SHAPE, dtype=np.uint8))

    return once("rows.npy", write)


def tiny() -> Path:
    """A million rows of 256 bytes."""

    def write(path: Path) -> None:
        np.save(path, np.random.default_rng(2).random(TINY_SHAPE, dtype=np.float32))

    return once("tiny.npy", write)


def handoff() -> Path:
    """Few enough tiny rows that an epoch of one-sample batches is short for every contender."""

    def write(path: Path) -> None:
        np.save(path, np.random.default_rng(3).random(HANDOFF_SHAPE, dtype=np.float32))

    return once("handoff.npy", write)


def tokens() -> Path:
    """A dictionary's entries as int32 token ids, end to end, and their offsets."""

    def write(folder: Path) -> None:
        from benches import dictionary

        sequences = dictionary.sequences(LONGEST)[:SEQUENCE_COUNT]
        _save_sequences(folder, np.concatenate(sequences), np.array([*map(len, sequences)]))

    return once("tokens", write)


def more_tokens() -> Path:
    """Copies of `tokens`, so that only the amount differs."""

    def write(folder: Path) -> None:
        values, offsets = load_sequences(tokens())
        _save_sequences(folder, np.tile(values, COPIES), np.tile(np.diff(offsets), COPIES))

    return once("more-tokens", write)


def load_sequences(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The values, mapped copy-on-write because mlx-data refuses read-only arrays, and offsets."""
    return np.asarray(np.load(folder / VALUES, mmap_mode="c")), np.load(folder / OFFSETS)


def _save_sequences(folder: Path, values: np.ndarray, lengths: np.ndarray) -> None:
    folder.mkdir()
    np.save(folder / VALUES, values)
    np.save(folder / OFFSETS, np.cumulative_sum(lengths, include_initial=True))


def write_sparse(path: Path, samples: int) -> None:
    """Writes a .npy of one-byte rows that takes no room on disk."""
    open_memmap(path, mode="w+", dtype=np.uint8, shape=(samples, 1))


def files_in(path: Path) -> list[Path]:
    """The files under a folder, or the file itself."""
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def mean_file_size(path: Path) -> float:
    return float(np.mean([file.stat().st_size for file in files_in(path)]))


def warm(path: Path) -> None:
    """Reads the data into the page cache."""
    for file in files_in(path):
        with file.open("rb", buffering=0) as reader:
            while reader.read(1 << 20):
                pass


def evict(path: Path) -> None:
    """Drops the data from the page cache. The folders' entries stay in theirs."""
    os.sync()
    for file in files_in(path):
        with file.open("rb", buffering=0) as reader:
            os.posix_fadvise(reader.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def once(name: str, write: Callable[[Path], None]) -> Path:
    """Writes under a temporary name and renames, so that an interrupted run leaves no half."""
    path = FOLDER / name
    if not path.exists():
        print(f"making {path}", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            write(Path(scratch) / name)
            (Path(scratch) / name).rename(path)
    return path


if __name__ == "__main__":
    print(images(), large(), rows(), tiny(), handoff(), tokens(), more_tokens(), sep="\n")
