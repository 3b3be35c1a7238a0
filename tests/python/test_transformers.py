"""A causal model of transformers learns the same from packed batches as from unpacked ones."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from sequences import BOTH_PATHS, ragged_spec

VOCABULARY = 97
PACKED = {"pack": 48, "size": 3, "last": "pad"}
UNPACKED = {"max_elements": 128}


@pytest.fixture(scope="module", params=["sdpa", "eager"])
def model(request):
    """Random weights, large enough that what a token attends to shows in its logits."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.2,
        attn_implementation=request.param,
    )
    return LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def samples():
    random = np.random.default_rng(0)
    return [
        random.integers(VOCABULARY, size=n, dtype=np.uint16) for n in random.integers(1, 40, 40)
    ]


@pytest.fixture
def batches(loader, tmp_path, samples):
    def make(keys, lengths="index", **options):
        batch = {**keys, "format": "hf", "lengths": lengths}
        return loader(ragged_spec(tmp_path, batch, samples, shuffle=True), **options)

    return make


@torch.no_grad()
def run(model, samples, batches, **extra):
    """The logits of all tokens, in the source's order, and the summed loss."""
    logits, loss = {}, 0.0
    for batch in batches:
        real = torch.from_numpy(batch.token_mask("input_ids"))
        for name, value in batch.items():
            if isinstance(value, np.ndarray):
                batch[name] = torch.from_numpy(value)
        output = model(**batch, **extra, num_items_in_batch=1)
        parts = output.logits[real].split([len(samples[index]) for index in batch.indices])
        logits |= zip(batch.indices.tolist(), parts, strict=True)
        loss += output.loss.item()
    return torch.cat([logits[index] for index in range(len(samples))]), loss


@pytest.fixture(scope="module")
@torch.no_grad()
def alone(model, samples):
    """What the model gives for each sample by itself, with no loader."""
    ids = [torch.from_numpy(sample.astype(np.int64)) for sample in samples]
    logits = [model(input_ids=row[None]).logits[0] for row in ids]
    losses = [
        torch.nn.functional.cross_entropy(scores[:-1], row[1:], reduction="sum")
        for scores, row in zip(logits, ids, strict=True)
    ]
    return torch.cat(logits), sum(losses).item()


def assert_close(found, expected):
    torch.testing.assert_close(found[0], expected[0], atol=1e-3, rtol=0)
    assert found[1] == pytest.approx(expected[1], rel=1e-5)


@BOTH_PATHS
def test_packed_and_unpacked_batches_agree(model, samples, batches, alone, lengths):
    unpacked = run(model, samples, batches(UNPACKED, lengths))
    packed = run(model, samples, batches(PACKED, lengths))
    assert_close(packed, unpacked)
    assert_close(packed, alone)


@pytest.mark.parametrize("keys", [PACKED, {**UNPACKED, "sizes": [4], "pad_to": [16, 40]}])
def test_padding_rows_and_empty_ranks_add_nothing_to_the_loss(model, samples, batches, alone, keys):
    chunks = [chunk for rank in range(7) for chunk in batches(keys, rank=rank, world_size=7)]
    assert not all(chunk.mask.all() for chunk in chunks)
    assert_close(run(model, samples, chunks), alone)


def test_they_disagree_once_samples_may_attend_to_each_other(model, samples, batches, alone):
    everything = torch.ones(PACKED["size"], PACKED["pack"], dtype=torch.int64)
    logits, loss = run(model, samples, batches(PACKED), attention_mask=everything)
    assert (logits - alone[0]).abs().max() > 1
    assert loss != pytest.approx(alone[1], rel=1e-4)
