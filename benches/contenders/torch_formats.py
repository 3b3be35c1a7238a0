"""The usual readers of other formats under torch's workers: webdataset, datasets and soundfile."""

import os
from itertools import count
from typing import Any

import datasets
import numpy as np
import soundfile
import torch
import webdataset
from tokenizers import Tokenizer
from torch.utils.data import DataLoader
from torchvision.datasets import DatasetFolder

from benches import data, formats
from benches.contenders import Epochs, Setup
from benches.contenders.torch_arrays import worker_options
from benches.contenders.torch_images import augmenter
from benches.workloads import MAX_TOKENS


def shards(setup: Setup, extra_workers: int = 0, prefetch: int = 2, buffer: int = 800) -> Epochs:
    """The workers batch, as webdataset advises. `buffer` is as many samples as eight shards."""
    augment = augmenter()
    paths = [*map(str, data.files_in(setup.workload.path()))]
    dataset = (
        webdataset.WebDataset(paths, shardshuffle=len(paths))
        .shuffle(buffer)
        .to_tuple("jpg", "cls")
        .map_tuple(lambda jpeg: augment(torch.frombuffer(jpeg, dtype=torch.uint8)), int)
        .batched(setup.workload.batch_size)
    )
    loader = DataLoader(dataset, None, **worker_options(setup, extra_workers, prefetch))
    return lambda: (images.numpy() for images, _labels in loader)


def texts(setup: Setup, extra_workers: int = 0, prefetch: int = 2, threads: bool = False) -> Epochs:
    """Tokenizes each batch in one call that skips the offsets, with no `map` in between.

    With `threads` the library tokenizes on all cores, and there are no workers.
    """
    os.environ["TOKENIZERS_PARALLELISM"] = str(threads).lower()
    datasets.config.HF_HUB_OFFLINE = True  # Or it reports each load to the hub.

    tokenizer = Tokenizer.from_file(str(formats.tokenizer()))
    tokenizer.enable_truncation(MAX_TOKENS)

    def collate(rows: list[dict[str, Any]]) -> torch.Tensor:
        encodings = tokenizer.encode_batch_fast([row["text"] for row in rows])
        return _padded([encoding.ids for encoding in encodings], np.int32)

    paths = [*map(str, data.files_in(setup.workload.path()))]
    dataset = datasets.load_dataset("parquet", data_files=paths, split="train", streaming=True)
    dataset = dataset.shuffle(seed=0, buffer_size=8 * formats.ROW_GROUP)
    options = {} if threads else worker_options(setup, extra_workers, prefetch)
    loader = DataLoader(dataset, setup.workload.batch_size, collate_fn=collate, **options)
    numbers = count()

    def epoch() -> Any:
        dataset.set_epoch(next(numbers))
        return (tokens.numpy() for tokens in loader)

    return epoch


def recordings(setup: Setup, extra_workers: int = 0, prefetch: int = 2) -> Epochs:
    def read(path: str) -> np.ndarray:
        return soundfile.read(path, dtype="float32")[0]

    def collate(rows: list[tuple[np.ndarray, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        sounds, labels = zip(*rows, strict=True)
        return _padded(sounds, np.float32), torch.tensor(labels)

    dataset = DatasetFolder(setup.workload.path(), read, (".flac",))
    options = worker_options(setup, extra_workers, prefetch)
    loader = DataLoader(dataset, setup.workload.batch_size, True, collate_fn=collate, **options)
    return lambda: (sounds.numpy() for sounds, _labels in loader)


def _padded(rows: Any, dtype: type) -> torch.Tensor:
    batch = np.zeros((len(rows), max(map(len, rows))), dtype)
    for out, row in zip(batch, rows, strict=True):
        out[: len(row)] = row
    return torch.from_numpy(batch)
