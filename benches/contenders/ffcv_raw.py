"""FFCV, on a file of decoded pixels that is written beforehand."""

from pathlib import Path

import numpy as np
from ffcv.fields import IntField, RGBImageField
from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
from ffcv.loader import Loader, OrderOption
from ffcv.transforms import RandomHorizontalFlip
from ffcv.writer import DatasetWriter
from torchvision.datasets import ImageFolder

from benches import data, isolate
from benches.contenders import Epochs, Setup
from benches.workloads import CROP, CROP_RATIO, CROP_SCALE


def _write(folder: Path, path: Path) -> None:
    fields = {"image": RGBImageField(write_mode="raw"), "label": IntField()}
    DatasetWriter(str(path), fields).from_indexed_dataset(ImageFolder(folder))


def _pixels() -> Path:
    # The writer leaves processes behind, which would count as the loader's.
    return data.once("images.beton", lambda path: isolate.call(_write, data.images(), path))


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
