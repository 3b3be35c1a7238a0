"""Small images, and the files that Pillow writes of them."""

import io

import numpy as np
from PIL import Image


def picture(height=47, width=70, mode="RGB"):
    """Smooth on the left and noisy on the right, so that there are both short and full blocks."""
    y, x = np.mgrid[:height, :width]
    smooth = np.stack([y * 2 + x, x * 3, 255 - y * 2, x + 50], axis=-1) % 256
    noise = np.random.default_rng(0).integers(256, size=smooth.shape)
    pixels = np.where((x > width // 2)[..., None], noise, smooth).astype(np.uint8)
    if mode == "CMYK":
        return Image.frombytes(mode, (width, height), pixels.tobytes())
    image = Image.fromarray(pixels)
    return image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode)


def encode(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pillow(file, mode="RGB"):
    return np.atleast_3d(Image.open(io.BytesIO(file)).convert(mode))


def segments(jpeg, code):
    """The start and end of each segment with this marker, before the first scan."""
    at = 2
    while jpeg[at + 1] != 0xDA:
        end = at + 2 + int.from_bytes(jpeg[at + 2 : at + 4], "big")
        if jpeg[at + 1] == code:
            yield at, end
        at = end


def patched(jpeg, code, offset, data):
    start = next(segments(jpeg, code))[0] + 4 + offset
    return jpeg[:start] + data + jpeg[start + len(data) :]
