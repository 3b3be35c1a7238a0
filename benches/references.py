"""What an epoch of a padded workload must hold, as the reference libraries read it."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from benches import data, formats
from benches.workloads import MAX_TOKENS, TEXTS, Workload


def sums(batches: Iterable[np.ndarray]) -> np.ndarray:
    """Each row's bits added up, in sorted order. Padding adds nothing."""
    return np.sort(np.concatenate([batch.view(np.int32).sum(1, np.int64) for batch in batches]))


def expected(workload: Workload) -> np.ndarray:
    read: Callable[[Path], Iterable[np.ndarray]] = _tokens if workload == TEXTS else _sounds

    def write(path: Path) -> None:
        files = data.files_in(workload.path())
        np.save(path, sums(row[None] for file in files for row in read(file)))

    return np.load(data.once(f"{workload.name}-sums.npy", write))


def _tokens(file: Path) -> Iterable[np.ndarray]:
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(formats.tokenizer()))
    for encoding in tokenizer.encode_batch_fast(pq.read_table(file)["text"].to_pylist()):
        yield np.array(encoding.ids[:MAX_TOKENS], np.int32)


def _sounds(file: Path) -> Iterable[np.ndarray]:
    import soundfile

    yield soundfile.read(file, dtype="float32")[0]
