"""Paths of tokenizer.json files: published ones, and a small one that needs no network."""

import functools
from pathlib import Path

import pytest

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"

# Not under XDG_CACHE_HOME, which is a new folder in every run.
DOWNLOADS = Path.home() / ".cache/ringfeed-dev/tokenizers"


@functools.cache
def _download(model):
    from huggingface_hub import hf_hub_download

    get = functools.partial(hf_hub_download, model, "tokenizer.json", cache_dir=DOWNLOADS)
    try:
        return get(local_files_only=True)
    except OSError:
        try:
            return get()
        except OSError as error:
            return error


def published(model):
    """The path of `model`'s tokenizer.json, as a string. Skips the test if it cannot be had."""
    found = _download(model)
    if isinstance(found, OSError):
        pytest.skip(f"the tokenizer of {model} cannot be downloaded: {found}")
    return found


def trained(folder, texts=("the cat sat on the mat", "a dog is not a cat")):
    """Writes a byte-level BPE that is trained on `texts` to `folder`, and returns its path as a
    string. It encodes any text, adds no special tokens, and has `<|endoftext|>` as id 0."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=500,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    path = str(Path(folder, "tokenizer.json"))
    tokenizer.save(path)
    return path
