"""The DDP job that every launcher here starts. Nothing in it names a daemon or a rank.

ringfeed run -- torchrun --standalone --nproc-per-node 2 train.py job.toml
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import ringfeed

EPOCHS = 3


def train(job: str, device: torch.device) -> None:
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(16, 10).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    # The rank comes from torch.distributed, and the daemon from RINGFEED_SOCKET.
    with ringfeed.Loader.from_file(job, "train", framework="torch", device=device) as loader:
        for epoch in range(EPOCHS):
            seen, total = [], torch.zeros((), device=device)
            for batch in loader:
                losses = nn.functional.cross_entropy(
                    model(batch["x"]), batch["y"].long(), reduction="none"
                )
                # A rank that has no sample for the last step gets a padding row.
                losses = losses * batch.mask
                optimizer.zero_grad()
                losses.mean().backward()
                optimizer.step()
                total += losses.detach().sum()
                seen += batch.indices.tolist()
            report(epoch, seen, total)


def report(epoch: int, seen: list[int], total: torch.Tensor) -> None:
    """Counts what all ranks have seen, to show that no sample was missed or repeated."""
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, seen)
    dist.all_reduce(total)
    seen = [index for part in parts for index in part]
    if dist.get_rank() == 0:
        counts = f"{len(seen)} samples, {len(set(seen))} different"
        print(f"epoch {epoch}: {counts}, loss {total.item() / len(seen):.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a linear classifier under torchrun.")
    parser.add_argument("job_file")
    job = parser.parse_args().job_file
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(job, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
