"""An image classifier on an ordinary torch Dataset. Only the loader's name is ringfeed's.

    apt-get install dataset-fashion-mnist
    python examples/python/fashion_mnist.py [FOLDER]

FOLDER has the four gzipped IDX files of Fashion-MNIST, which Zalando Research made and labelled.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ringfeed

EPOCHS = 2


def read_idx(path: Path) -> np.ndarray:
    """An IDX file of bytes: the fourth byte is the rank, and the extents follow, big-endian."""
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


class FashionMnist(torch.utils.data.Dataset):
    def __init__(self, folder: Path, part: str) -> None:
        self.images = read_idx(folder / f"{part}-images-idx3-ubyte.gz")
        self.labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.images[index] / np.float32(255), int(self.labels[index])


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier on Fashion-MNIST.")
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    folder = parser.parse_args().folder
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder; install dataset-fashion-mnist, or name another")

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is small, so the other cores are better spent on loading.
    train = ringfeed.DataLoader(FashionMnist(folder, "train"), 256, shuffle=True, num_workers=2)
    test = ringfeed.DataLoader(FashionMnist(folder, "t10k"), 1000, num_workers=2)

    model = nn.Sequential(
        nn.Flatten(), nn.Linear(28 * 28, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 10)
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, EPOCHS * len(train))

    for epoch in range(EPOCHS):
        model.train()
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()

        model.eval()
        with torch.no_grad():
            right = sum((model(images).argmax(1) == labels).sum() for images, labels in test)
        print(f"epoch {epoch}: test accuracy {right / len(test.dataset):.2%}")


if __name__ == "__main__":
    main()
