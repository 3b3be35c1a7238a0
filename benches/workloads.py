"""The workloads: what every contender must deliver, and over which window it is timed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from benches import data, formats

CROP = 224
CROP_SCALE = (0.08, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
SORT_WINDOW = 10_000
MAX_TOKENS = 512

# Both spans are rounded up to whole epochs.
WARM_UP_SECONDS = 1.0
WINDOW_SECONDS = 2.0


@dataclass(frozen=True)
class Workload:
    name: str
    summary: str
    path: Callable[[], Path]
    """Makes the data if it is missing."""
    samples: int
    sample_shape: tuple[int, ...]
    dtype: str
    batch_size: int
    first_epoch: bool = False
    """Time the first epoch from the making of the loader, instead of a window after a warm-up."""
    later_epochs: bool = False
    """The warm-up is exactly the first epoch."""
    cold: bool = False
    """Each trial starts with the data out of the page cache."""
    window_seconds: float = WINDOW_SECONDS
    ragged: bool = False
    """The samples are sequences, and `batch_size` is the most elements, padding included."""
    padded: bool = False
    """The samples are sequences, and a batch of `batch_size` is as long as its longest."""
    streamed: bool = False
    """A peer's workers each read their own files, so each may end with a short batch."""
    headline: str = ""
    """Its name in the README, if it stands there."""

    @property
    def unit(self) -> str:
        return "tokens" if self.ragged else "samples"

    def units(self) -> int:
        """What an epoch adds to the rate. Padding does not count."""
        return len(data.load_sequences(self.path())[0]) if self.ragged else self.samples


IMAGES = Workload(
    name="images",
    summary=f"decode, random resized crop to {CROP}, flip; the first epoch",
    path=data.images,
    samples=data.IMAGE_COUNT,
    sample_shape=(CROP, CROP, 3),
    dtype="uint8",
    batch_size=128,
    first_epoch=True,
    headline="JPEG decode, crop and flip: first epoch",
)
LATER = replace(
    IMAGES,
    name="later",
    summary="the work of images; the second epoch, with no pixel cache",
    first_epoch=False,
    later_epochs=True,
    window_seconds=0,
    headline="The same, second epoch",
)
CACHED = replace(
    LATER,
    name="cached",
    summary="the work of images from decoded pixels; later epochs",
    window_seconds=WINDOW_SECONDS,
    headline="The same from cached pixels",
)
COLD = replace(
    IMAGES,
    name="cold",
    summary="the work of images; the first epoch, with the files out of the page cache",
    cold=True,
    headline="",
)
LARGE = replace(
    IMAGES,
    name="large",
    summary="the work of images on 12 megapixels; the first epoch",
    path=data.large,
    samples=data.LARGE_COUNT,
    batch_size=16,
    headline="",
)
LARGE_LATER = replace(
    LARGE,
    name="large-later",
    summary="the work of images on 12 megapixels; later epochs",
    first_epoch=False,
    later_epochs=True,
)
ROWS = Workload(
    name="rows",
    summary="shuffled rows of 3 x 224 x 224 uint8",
    path=data.rows,
    samples=data.ROWS_SHAPE[0],
    sample_shape=data.ROWS_SHAPE[1:],
    dtype="uint8",
    batch_size=128,
    headline="Shuffled rows of 150 KB",
)
TINY = Workload(
    name="tiny",
    summary="shuffled rows of 64 float32",
    path=data.tiny,
    samples=data.TINY_SHAPE[0],
    sample_shape=data.TINY_SHAPE[1:],
    dtype="float32",
    batch_size=256,
    headline="Shuffled rows of 256 bytes",
)
HANDOFF = Workload(
    name="handoff",
    summary="shuffled rows of 64 float32, one at a time",
    path=data.handoff,
    samples=data.HANDOFF_SHAPE[0],
    sample_shape=data.HANDOFF_SHAPE[1:],
    dtype="float32",
    batch_size=1,
)
TOKENS = Workload(
    name="tokens",
    summary=f"shuffled, sorted by length in windows of {SORT_WINDOW:,}, padded",
    path=data.tokens,
    samples=data.SEQUENCE_COUNT,
    sample_shape=(),
    dtype="int32",
    batch_size=16_384,
    window_seconds=1.5,
    ragged=True,
    headline="Tokens, batched by a budget",
)
SHARDS = replace(
    IMAGES,
    name="shards",
    summary=f"the work of images, from tar shards of {formats.SHARD_SAMPLES}; the first epoch",
    path=formats.shards,
    streamed=True,
    headline="JPEGs from tar shards",
)
TEXTS = Workload(
    name="texts",
    summary=f"Parquet, shuffled, GPT-2's tokens up to {MAX_TOKENS}, padded; the first epoch",
    path=formats.texts,
    samples=formats.TEXT_COUNT,
    sample_shape=(),
    dtype="int32",
    batch_size=256,
    first_epoch=True,
    padded=True,
    streamed=True,
    headline="Parquet text, tokenized",
)
RECORDINGS = Workload(
    name="recordings",
    summary="FLAC of 2 to 15 s at 16 kHz, shuffled, decoded, padded; the first epoch",
    path=formats.recordings,
    samples=formats.RECORDING_COUNT,
    sample_shape=(),
    dtype="float32",
    batch_size=32,
    first_epoch=True,
    padded=True,
    headline="FLAC recordings",
)

TENFOLD = {
    workload: replace(workload, path=path, samples=data.COPIES * workload.samples)
    for workload, path in (
        (TOKENS, data.more_tokens),
        (SHARDS, formats.more_shards),
        (TEXTS, formats.more_texts),
        (RECORDINGS, formats.more_recordings),
    )
}

WORKLOADS = {
    workload.name: workload
    for workload in (
        *(IMAGES, LATER, CACHED, COLD, LARGE, LARGE_LATER, SHARDS),
        *(ROWS, TINY, HANDOFF, TOKENS, TEXTS, RECORDINGS),
    )
}
