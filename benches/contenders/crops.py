"""What the peers need that have no random resized crop of their own."""

import math
import random
from pathlib import Path

from benches.workloads import CROP_RATIO, CROP_SCALE


def labelled(folder: Path) -> list[tuple[str, int]]:
    classes = enumerate(sorted(folder.iterdir()))
    return [(str(file), label) for label, own in classes for file in own.iterdir()]


def draw(height: int, width: int) -> tuple[int, int, int, int]:
    """The top, left, height and width of a crop, distributed as torchvision's are."""
    while True:
        area = height * width * random.uniform(*CROP_SCALE)
        ratio = math.exp(random.uniform(*map(math.log, CROP_RATIO)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            return top, left, rows, columns
