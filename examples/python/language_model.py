"""A small transformer learns the bytes of a text, from paragraphs that are packed into full rows.

    torchrun --standalone --nproc-per-node 2 examples/python/language_model.py [TEXT_FILE]

With no file, it reads some of the help texts that come with Python.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import ringfeed

EPOCHS = 2
ROW = 64
WIDTH = 48
HEADS = 2
START = 256  # The token before a paragraph's first byte.


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(START + 1, WIDTH)
        self.positions = nn.Embedding(ROW, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(
        self, tokens: torch.Tensor, position_ids: torch.Tensor, segment_ids: torch.Tensor
    ) -> torch.Tensor:
        """Scores each byte from those before it in its own paragraph."""
        before = torch.where(position_ids == 0, START, tokens.int().roll(1, dims=1))
        is_later = torch.ones(ROW, ROW, dtype=torch.bool).triu(1)
        is_hidden = is_later | (segment_ids[:, :, None] != segment_ids[:, None, :])
        embedded = self.tokens(before) + self.positions(position_ids)
        return self.head(self.layer(embedded, is_hidden.repeat_interleave(HEADS, dim=0)))


def save_paragraphs(text: bytes, folder: Path) -> dict[str, str]:
    """Writes a ragged source. A real corpus would be tokenized once, beforehand."""
    paragraphs = [b" ".join(words) for part in text.split(b"\n\n") if (words := part.split())]
    values, offsets = str(folder / "values.npy"), str(folder / "offsets.npy")
    np.save(values, np.frombuffer(b"".join(paragraphs), np.uint8))
    np.save(offsets, np.cumsum([0, *map(len, paragraphs)]))
    return {"kind": "ragged", "values": values, "offsets": offsets}


def train(loader: ringfeed.Loader) -> None:
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)

    for epoch in range(EPOCHS):
        totals = torch.zeros(2, dtype=torch.float64)
        for batch in loader:
            is_real = batch.token_mask("tokens")
            scores = model(batch["tokens"], batch["position_ids"], batch["segment_ids"])
            targets = batch["tokens"][is_real].long()
            loss = nn.functional.cross_entropy(scores[is_real], targets, reduction="sum")

            # Ranks have unequal numbers of tokens, and `step_elements` is their sum. DDP divides
            # the gradients by the number of ranks, so that is undone here.
            optimizer.zero_grad()
            (loss * dist.get_world_size() / batch.step_elements).backward()
            optimizer.step()
            totals += torch.tensor([loss.item(), len(targets)])

        dist.all_reduce(totals)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {totals[1]:.0f} bytes, loss {totals[0] / totals[1]:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a language model under torchrun.")
    parser.add_argument("text_file", nargs="?", type=Path)
    path = parser.parse_args().text_file
    text = path.read_bytes() if path else "\n\n".join(topics.values()).encode()[:150_000]

    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        spec = {
            "source": save_paragraphs(text, Path(folder)),
            "shuffle": True,
            "batch": {"size": 16, "pack": ROW, "overlong": "split"},
        }
        # The loader takes its rank from torch.distributed.
        with ringfeed.Loader(spec, framework="torch") as loader:
            train(loader)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
