"""FFCV, on a file of decoded pixels that is written beforehand."""

from pathlib import Path

import numpy as np
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip
from ffcv.writer import DatasetWriter
from torchvision.datasets import ImageFolder

from benches import data
from benches.contenders import Epochs, Setup
from benches.workloads import CROP, CROP_RATIO, CROP_SCALE


def _pixels() -> Path:
    def write(path: Path) -> None:
        fields = {"image": RGBImageField(write_mode="raw"), "label": IntField()}
        DatasetWriter(str(path), fields).from_indexed_dataset(ImageFolder(data.images()))

    return data.once("images.beton", write)


def images(setup: Setup, extra_workers: int = 0, prefetch: int = 3) -> Epochs:
    crop = RandomResizedCropRGBImageDecoder((CROP, CROP), CROP_SCALE, CROP_RATIO)
    loader = Loader(
        str(_pixels()),
        setup.workload.batch_size,
        num_workers=setup.workers_plus(extra_workers),
        order=OrderOption.RANDOM,
        drop_last=False,
        batches_ahead=prefetch,
        pipelines={"image": [crop, RandomHorizontalFlip()], "label": [IntDecoder()]},
    )
    return lambda: (np.asarray(batch) for batch, _labels in loader)
