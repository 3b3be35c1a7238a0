"""torch's `DataLoader` on an image folder, with torchvision's decoder and v2 transforms."""

from collections.abc import Callable

import torch
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms import v2

from benches.contenders import Epochs, Setup
from benches.contenders.torch_arrays import loader_class, worker_options
from benches.workloads import CROP, CROP_RATIO, CROP_SCALE


def augmenter() -> Callable[[torch.Tensor], torch.Tensor]:
    """Makes a sample of a JPEG's bytes."""
    crop = v2.RandomResizedCrop(CROP, CROP_SCALE, CROP_RATIO, antialias=True)
    flip = v2.RandomHorizontalFlip()
    # The decoder's pixels are channels-last already, so the permutation saves a transpose.
    return lambda jpeg: flip(crop(decode_jpeg(jpeg, ImageReadMode.RGB))).permute(1, 2, 0)


def load(setup: Setup, extra_workers: int = 0, prefetch: int = 2) -> Epochs:
    augment = augmenter()
    dataset = ImageFolder(setup.workload.path(), loader=lambda file: augment(read_file(file)))
    options = worker_options(setup, extra_workers, prefetch)
    loader = loader_class(setup)(dataset, setup.workload.batch_size, shuffle=True, **options)
    return lambda: (images.numpy() for images, _labels in loader)
