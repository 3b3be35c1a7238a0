"""Cuts an ImageNet-like folder of JPEGs out of real photographs."""

import os
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from itertools import pairwise, product
from pathlib import Path

from PIL import Image

from benches import debian

CLASSES = 20
SKIMAGE_PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
)
# Decoding time follows the file's size. The wallpapers are smooth and compress well, and
# scikit-image's photographs do not, so this share sets the mean size: 105 KB, as in ImageNet.
SKIMAGE_SHARE = 0.75
FULL_CHROMA_SHARE = 0.3

LARGE = (4000, 3000)
LARGE_PICTURES = 32
TILE = 1000


def write_folder(folder: Path, count: int) -> None:
    """Writes `count` JPEGs into class subfolders. Each depends on its number alone."""
    wallpapers = _wallpapers(_open)
    detailed = [_open(Path(str(files("skimage") / "data" / name))) for name in SKIMAGE_PHOTOS]

    def write(number: int) -> None:
        rng = random.Random(number)
        photo = rng.choice(detailed if rng.random() < SKIMAGE_SHARE else wallpapers)
        path = folder / f"class{number % CLASSES:02}" / f"{number:05}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        subsampling = "4:4:4" if rng.random() < FULL_CHROMA_SHARE else "4:2:0"
        coding = {"subsampling": subsampling, "optimize": number // CLASSES % 2 == 1}
        _mosaic(photo, rng).save(path, quality=rng.randint(95, 97), **coding)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))


def write_large(folder: Path, count: int) -> None:
    """Each picture is twelve cuts of wallpapers at their own resolution, under several names."""
    wallpapers = _wallpapers(lambda path: Image.open(path).convert("RGB"))
    wallpapers = [photo for photo in wallpapers if min(photo.size) >= TILE]
    (folder := folder / "class").mkdir(parents=True)
    for number in range(LARGE_PICTURES):
        rng, image = random.Random(number), Image.new("RGB", LARGE)
        for place in product(*(range(0, side, TILE) for side in LARGE)):
            photo = rng.choice(wallpapers)
            left, top = (rng.randint(0, side - TILE) for side in photo.size)
            image.paste(photo.crop((left, top, left + TILE, top + TILE)), place)
        image.save(folder / f"{number}.jpg", quality=95, optimize=number % 2 == 1)
    for number in range(LARGE_PICTURES, count):
        os.link(folder / f"{number % LARGE_PICTURES}.jpg", folder / f"{number}.jpg")


def _mosaic(photo: Image.Image, rng: random.Random) -> Image.Image:
    """Four cuts of the photograph in about 500 x 375: one cut alone has too little detail."""
    width, height = rng.randint(470, 530), rng.randint(350, 400)
    image = Image.new("RGB", (width, height))
    for left, right in pairwise((0, width // 2, width)):
        for top, bottom in pairwise((0, height // 2, height)):
            image.paste(_cut(photo, right - left, bottom - top, rng), (left, top))
    return image


def _cut(photo: Image.Image, width: int, height: int, rng: random.Random) -> Image.Image:
    scale = min(photo.width / width, photo.height / height) * rng.uniform(0.75, 0.99)
    left = rng.uniform(0, photo.width - width * scale)
    top = rng.uniform(0, photo.height - height * scale)
    box = (left, top, left + width * scale, top + height * scale)
    return photo.resize((width, height), Image.Resampling.LANCZOS, box)


def _open(path: Path) -> Image.Image:
    with Image.open(path) as image:
        photo = image.convert("RGB")
    # Shrinking it once leaves less to filter in each of thousands of cuts.
    photo.thumbnail((480, 480), Image.Resampling.LANCZOS)
    return photo


def _wallpapers(read: Callable[[Path], Image.Image]) -> list[Image.Image]:
    with debian.files("mate-backgrounds", "usr/share/backgrounds/mate/nature/*.jpg") as paths:
        return [read(path) for path in paths]
