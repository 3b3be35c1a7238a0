"""The ops against torchvision, torch and NumPy."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest, ks_2samp
from torchvision import transforms
from torchvision.transforms import InterpolationMode, v2

import ringfeed

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def torchvision(transform, images):
    """Applies a transform to images whose channels are last."""
    return transform(torch.from_numpy(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).numpy()


@pytest.fixture
def apply(loader, tmp_path_factory):
    """The rows of an array after some ops."""

    def apply(array, *ops):
        path = tmp_path_factory.mktemp("rows") / "x.npy"
        np.save(path, array)
        source = {"kind": "npy", "fields": {"x": str(path)}}
        spec = {"source": source, "ops": list(ops), "batch": {"size": 256}}
        return np.concatenate([np.array(batch["x"]) for batch in loader(spec)])

    return apply


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("interpolation", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("size", [20, [7, 150], [61, 9], [130, 200]], ids=str)
def test_resize_equals_torchvision(apply, size, interpolation, antialias):
    images = noise(2, 61, 83, 3)
    op = {"op": "resize", "size": size, "interpolation": interpolation, "antialias": antialias}
    resize = v2.Resize(size, InterpolationMode(interpolation), antialias=antialias)
    np.testing.assert_array_equal(apply(images, op), torchvision(resize, images))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "box", "hamming", "lanczos"])
@pytest.mark.parametrize("size", [[23, 31], [100, 111]], ids=str)
def test_resize_is_within_two_of_pillow(apply, size, interpolation):
    images = noise(1, 61, 83)
    got = apply(images, {"op": "resize", "size": size, "interpolation": interpolation})
    expected = Image.fromarray(images[0]).resize(
        size[::-1], Image.Resampling[interpolation.upper()]
    )
    assert np.abs(got[0].astype(int) - np.array(expected)).max() <= 2


@pytest.mark.parametrize("shape", [(30, 47), (47, 30), (13, 100)], ids=str)
@pytest.mark.parametrize(("size", "max_size"), [([20], None), (20, 35), (None, 35)], ids=str)
def test_resize_chooses_torchvisions_size(apply, shape, size, max_size):
    images = noise(1, *shape, 3)
    got = apply(images, {"op": "resize", "size": size, "max_size": max_size})
    np.testing.assert_array_equal(got, torchvision(v2.Resize(size, max_size=max_size), images))


@pytest.mark.parametrize("size", [10, 11, 12, 13, [20, 31], [25, 6], [24, 34]], ids=str)
def test_center_crop_equals_torchvision(apply, size):
    images = noise(2, 20, 31, 3)
    got = apply(images, {"op": "center_crop", "size": size})
    np.testing.assert_array_equal(got, torchvision(v2.CenterCrop(size), images))


@pytest.mark.parametrize(
    "keys",
    [
        {"size": [15, 19], "padding": 3, "fill": [1, 2, 3]},
        {"size": [13, 15], "padding": [1, 2], "padding_mode": "edge"},
        {"size": [15, 17], "padding": [1, 2, 3, 4], "padding_mode": "reflect"},
        {"size": [15, 17], "padding": [1, 2, 3, 4], "padding_mode": "symmetric"},
    ],
    ids=str,
)
def test_random_crop_pads_as_torchvision(apply, keys):
    images = noise(1, 9, 13, 3)  # Padded, it has just the crop's size.
    got = apply(images, {"op": "random_crop", **keys})
    np.testing.assert_array_equal(got, torchvision(v2.RandomCrop(**keys), images))


def test_random_crop_reaches_torchvisions_crops_evenly(apply):
    images = np.repeat(noise(1, 3, 8, 1) | 1, 3000, axis=0)
    keys = {"size": [6, 7], "padding": [0, 1, 1, 0], "pad_if_needed": True}
    torch.manual_seed(0)
    expected = np.concatenate([torchvision(v2.RandomCrop(**keys), images[:1]) for _ in range(300)])
    got, counts = np.unique(
        apply(images, {"op": "random_crop", **keys}), axis=0, return_counts=True
    )
    np.testing.assert_array_equal(got, np.unique(expected, axis=0))
    assert counts.max() < 1.3 * counts.min()


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        ((45, 60), {}),
        ((60, 16), {}),
        ((45, 60), {"scale": [0.3, 0.6], "ratio": [0.5, 3]}),
        ((6, 60), {"scale": [0.9, 1]}),  # No draw fits, so the middle is taken.
    ],
    ids=str,
)
def test_random_resized_crop_has_torchvisions_distribution(apply, shape, keys):
    # Each pixel holds its position, and enlarging keeps the crop's corners.
    image = np.moveaxis(np.indices(shape, dtype=np.uint8), 0, -1)
    op = {"op": "random_resized_crop", "size": 60, "interpolation": "nearest-exact", **keys}
    crops = apply(np.repeat(image[None], 3000, axis=0), op).astype(int)
    got = np.hstack([crops[:, 0, 0], crops[:, -1, -1] - crops[:, 0, 0] + 1])
    torch.manual_seed(0)
    model, blank = transforms.RandomResizedCrop(60, **keys), torch.empty(1, *shape)
    expected = np.array([model.get_params(blank, model.scale, model.ratio) for _ in range(3000)])

    def measures(boxes):
        top, left, height, width = boxes.T
        return top, left, height, width, height * width, width / height

    for ours, theirs in zip(measures(got), measures(expected), strict=True):
        assert ks_2samp(ours, theirs, method="asymp").pvalue > 0.001


def test_random_hflip_flips_its_share(apply):
    images = noise(2000, 5, 6)
    got = apply(images, {"op": "random_hflip", "p": 0.3})
    is_flipped = (got == images[..., ::-1]).all(axis=(1, 2))
    np.testing.assert_array_equal(got[~is_flipped], images[~is_flipped])
    assert binomtest(int(is_flipped.sum()), len(images), 0.3).pvalue > 0.001


def test_arrays_with_channels_first_are_images_too(apply):
    images = noise(2, 3, 40, 50)
    ops = [{"op": "resize", "size": 24}, {"op": "center_crop", "size": 27}]
    expected = v2.CenterCrop(27)(v2.Resize(24)(torch.from_numpy(images))).flip(-1)
    np.testing.assert_array_equal(apply(images, *ops, {"op": "random_hflip", "p": 1}), expected)


def test_the_evaluation_pipeline_equals_torchvision(loader, tmp_path):
    (tmp_path / "class").mkdir()
    paths = [tmp_path / "class" / f"{n}.jpg" for n in range(3)]
    for path, shape in zip(paths, [(375, 500), (500, 333), (90, 120)], strict=True):
        Image.fromarray(noise(*shape, 3)).save(path, quality=95)
    ops = [
        {"op": "decode_image"},
        {"op": "resize", "size": 256},
        {"op": "center_crop", "size": 224},
        {"op": "channels_first"},
        {"op": "normalize", "mean": MEAN, "std": STD},
    ]
    source = {"kind": "image_folder", "path": str(tmp_path)}
    (batch,) = loader({"source": source, "ops": ops, "batch": {"size": 3}})
    crop = v2.Compose([v2.PILToTensor(), v2.Resize(256), v2.CenterCrop(224)])
    expected = v2.Normalize(MEAN, STD)(torch.stack([crop(Image.open(p)) for p in paths]) / 255)
    np.testing.assert_array_equal(batch["image"], expected.numpy(), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_normalize_then_move_equals_torch(apply, dtype):
    images = noise(2, 20, 30, 3)
    ops = [
        {"op": "normalize", "mean": MEAN, "std": STD, "dtype": dtype},
        {"op": "random_hflip", "p": 1},
        {"op": "channels_first"},
    ]
    expected = v2.Normalize(MEAN, STD)(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).flip(-1)
    np.testing.assert_array_equal(apply(images, *ops), expected.numpy().astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cast_rounds_as_torch(apply, dtype):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(500, 64)) * 10.0 ** rng.integers(-9, 4, (500, 1))).astype(np.float32)
    got = apply(rows, {"op": "cast", "dtype": dtype}, {"op": "cast", "dtype": "float32"})
    np.testing.assert_array_equal(got, torch.from_numpy(rows).to(getattr(torch, dtype)).float())


def test_cast_names_the_sample_that_does_not_fit(apply):
    with pytest.raises(ringfeed.SampleError, match=r"128.* holds 128, which does not fit int8"):
        apply(np.arange(200), {"op": "cast", "dtype": "int8"})


def test_a_misspelt_key_is_a_spec_error(apply):
    with pytest.raises(ringfeed.SpecError, match=r'ops\[0\]\.sise.*nearest is "size"'):
        apply(noise(1, 8, 8), {"op": "resize", "sise": 4})
