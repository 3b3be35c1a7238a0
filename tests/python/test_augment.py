"""color_jitter, rand_augment, trivial_augment and random_erasing against torchvision."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare, ks_2samp, kstest
from torchvision.transforms import InterpolationMode, v2

import ringfeed
from harness import npy_spec
from pictures import picture

JITTERS = {
    "brightness": v2.functional.adjust_brightness,
    "contrast": v2.functional.adjust_contrast,
    "saturation": v2.functional.adjust_saturation,
    "hue": v2.functional.adjust_hue,
}
WARPS = {"ShearX", "ShearY", "Rotate"}
EXACT = {
    "Identity",
    "TranslateX",
    "TranslateY",
    "Posterize",
    "Solarize",
    "AutoContrast",
    "Equalize",
}


def photo(height=40, width=53, mode="RGB"):
    """Channels first. Its levels do not fill the range, and are not equally frequent."""
    pixels = np.atleast_3d(picture(height, width, mode)).transpose(2, 0, 1)
    return np.ascontiguousarray(20 + (pixels / 255) ** 2 * 200).astype(np.uint8)


@pytest.fixture
def apply(loader, tmp_path_factory):
    """What `count` samples that are all `image` become."""

    def apply(image, count, *ops, **keys):
        arrays = {"x": np.repeat(image[None], count, 0)}
        spec = npy_spec(tmp_path_factory.mktemp("rows"), {"size": 64}, arrays, ops=ops, **keys)
        return np.concatenate([np.array(batch["x"]) for batch in loader(spec)])

    return apply


def distance(one, other):
    return np.abs(np.asarray(one).astype(int) - np.asarray(other)).max()


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("quality", JITTERS)
def test_each_jitter_is_within_one_of_torchvision(apply, quality, mode):
    image = np.atleast_3d(picture(90, 131, mode)).transpose(2, 0, 1).copy()
    for value in (
        [-0.5, -0.13, 0.02, 1 / 3, 0.5] if quality == "hue" else [0.0, 0.3, 0.97, 1.4, 2.0]
    ):
        [got] = apply(image, 1, {"op": "color_jitter", quality: [value, value]})
        due = JITTERS[quality](torch.from_numpy(image), value)
        assert distance(got, due) <= 1, value


def test_jitters_come_in_every_order_equally_often(apply):
    image, values = photo(), {"brightness": 1.9, "contrast": 1.7, "saturation": 1.8, "hue": 0.1}
    op = {"op": "color_jitter"} | {name: [value] * 2 for name, value in values.items()}
    orders = []
    for order in itertools.permutations(values):
        due = torch.from_numpy(image)
        for name in order:
            due = JITTERS[name](due, values[name])
        orders.append(due.numpy().astype(int))
    errors = [[np.abs(due - got).mean() for due in orders] for got in apply(image, 1200, op)]
    counts = Counter(np.argmin(errors, axis=1))
    assert (np.min(errors, axis=1).max() < 0.1, len(counts)) == (True, 24)
    assert chisquare([*counts.values()]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("given", "bounds"), [(0.4, (60, 140)), (1.5, (0, 250)), ([1, 2], (100, 200))]
)
def test_a_factor_is_uniform_in_torchvisions_range(apply, given, bounds):
    levels = apply(
        np.full((5, 5), 100, np.uint8), 2000, {"op": "color_jitter", "brightness": given}
    )
    assert kstest(levels[:, 0, 0] + 0.5, "uniform", (bounds[0], np.ptp(bounds))).pvalue > 1e-3


def outcomes(transform, image, bins, magnitudes):
    """Every result that torchvision can give: its kind, its chance, and the images that each pixel
    may be from. The nearest pixel is in doubt where two are equally near."""
    found, space = [], transform._AUGMENTATION_SPACE
    for kind, (strengths, is_signed) in space.items():
        strengths = strengths(bins, *image.shape[1:])
        values = [0.0] if strengths is None else [float(strengths[n]) for n in magnitudes]
        values += [-value for value in values if is_signed]
        nudges = [1, 1 - 1e-4, 1 + 1e-4] if kind in WARPS else [1]
        for value in values:
            images = [
                transform._apply_image_or_video_transform(
                    torch.from_numpy(image),
                    kind,
                    value * by,
                    transform.interpolation,
                    transform._fill,
                )
                for by in nudges
            ]
            found.append((kind, 1 / len(space) / len(values), np.stack(images).astype(np.int16)))
    return found


def assert_drawn_from(results, possible):
    """Each result is one of those possible, and each of those comes about as often as it should."""

    def fits(result, kind, _, images):
        slack = 0 if kind in EXACT else 1
        return np.abs(images - result).min(axis=0).max() <= slack

    distinct, counts = np.unique(results, axis=0, return_counts=True)
    fitting = np.array([[fits(result, *each) for each in possible] for result in distinct])
    assert fitting.any(axis=1).all()
    chances = np.array([chance for _, chance, _ in possible])
    for kind in {kind for kind, _, _ in possible}:
        is_like = fitting[:, [each[0] == kind for each in possible]].any(axis=1)
        due = len(results) * chances[fitting[is_like].any(axis=0)].sum()
        assert abs(counts[is_like].sum() - due) < 4 * due**0.5, kind
    return fitting.any(axis=0).mean()


@pytest.mark.parametrize(
    ("mode", "keys"),
    [
        ("RGB", {}),
        ("RGB", {"magnitude": 20, "fill": [10, 200, 90]}),
        ("RGB", {"magnitude": 30, "interpolation": "bilinear"}),
        (
            "RGB",
            {"magnitude": 4, "num_magnitude_bins": 11, "interpolation": "bilinear", "fill": 128},
        ),
        ("L", {"magnitude": 15, "fill": 77}),
    ],
    ids=str,
)
def test_rand_augment_gives_what_torchvision_can(apply, mode, keys):
    image = photo(mode=mode, width=300 if mode == "L" else 53)
    interpolation = InterpolationMode(keys.get("interpolation", "nearest"))
    transform = v2.RandAugment(**keys | {"interpolation": interpolation})
    possible = outcomes(transform, image, transform.num_magnitude_bins, [transform.magnitude])
    results = apply(image, 700, {"op": "rand_augment", "num_ops": 1, **keys})
    assert assert_drawn_from(results, possible) == 1


def test_trivial_augment_gives_what_torchvision_can_at_every_magnitude(apply):
    image = photo(34, 38)
    possible = outcomes(v2.TrivialAugmentWide(), image, 31, range(31))
    assert assert_drawn_from(apply(image, 6000, {"op": "trivial_augment"}), possible) > 0.99


def test_rand_augment_makes_as_many_edits_as_asked(apply):
    image = photo()
    kinds = [
        len(np.unique(apply(image, 300, {"op": "rand_augment", "num_ops": count}), axis=0))
        for count in range(3)
    ]
    assert (kinds[0], 20 < kinds[1] < 24, kinds[2] > 150) == (1, True, True)


OPS = [
    {"op": "color_jitter", "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1},
    {"op": "rand_augment", "fill": [1, 2, 3]},
    {"op": "trivial_augment", "interpolation": "bilinear"},
    {"op": "random_erasing", "value": [1, 2, 3]},
]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op["op"])
def test_neither_the_layout_nor_a_cache_changes_a_byte_and_the_seed_does(apply, op):
    image = photo()
    due = apply(image, 100, op)
    np.testing.assert_array_equal(
        apply(image.transpose(1, 2, 0), 100, op), due.transpose(0, 2, 3, 1)
    )
    np.testing.assert_array_equal(apply(image, 100, op, cache="4MiB"), due)
    assert not np.array_equal(apply(image, 100, op, seed=1), due)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 2), (3, 3)], ids=str)
def test_the_smallest_images_keep_their_shape(apply, shape):
    image = np.full(shape, 9, np.uint8)
    ops = [OPS[0], {"op": "rand_augment", "num_ops": 20}, OPS[2], {"op": "random_erasing"}]
    assert apply(image, 50, *ops).shape == (50, *shape)


def rectangles(images):
    """The top, left, height and width of what is 0 in each, if anything is."""
    found = []
    for image in images:
        rows, columns = np.nonzero(np.asarray(image[0]) == 0)
        if len(rows):
            found.append([rows[0], columns[0], np.ptp(rows) + 1, np.ptp(columns) + 1])
            assert len(rows) == found[-1][2] * found[-1][3]
    return np.array(found)


@pytest.mark.parametrize("keys", [{}, {"p": 0.9, "scale": [0.3, 0.9], "ratio": [0.2, 1]}], ids=str)
def test_erased_rectangles_are_distributed_as_torchvisions(apply, keys):
    image, erase = np.ones((1, 30, 45), np.float32), v2.RandomErasing(**keys)
    torch.manual_seed(0)
    due = rectangles(erase(torch.from_numpy(image)) for _ in range(3000))
    got = rectangles(apply(image, 3000, {"op": "random_erasing", **keys}))
    assert abs(len(got) - len(due)) < 150
    assert ks_2samp(got, due).pvalue.min() > 1e-3


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float64"])
def test_erasing_equals_torchvision_in_the_same_rectangle(apply, dtype):
    image = photo().astype(dtype)
    results = apply(image, 20, {"op": "random_erasing", "p": 1, "value": [0, 5, 7]})
    for got, place in zip(results, rectangles(results), strict=True):
        value = torch.tensor([0, 5, 7])[:, None, None]
        np.testing.assert_array_equal(
            got, v2.functional.erase(torch.from_numpy(image), *place, value)
        )


def test_noise_is_normal_in_floats_and_uniform_in_bytes(apply):
    op = {"op": "random_erasing", "p": 1, "value": "random"}
    results = apply(np.full((3, 40, 40), 99, np.float32), 100, op)
    noise = results[results != 99]
    assert kstest(noise, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.02
    counts = np.bincount(apply(np.zeros((40, 40, 3), np.uint8), 100, op).ravel())
    assert (len(counts), chisquare(counts[1:]).pvalue > 1e-3) == (256, True)


@pytest.mark.parametrize(
    ("image", "op", "message"),
    [
        ("u1", {"op": "color_jitter", "hue": 0.6}, "hue: expected a number from 0 to 0.5"),
        ("u1", {"op": "color_jitter", "contrast": -1}, "contrast: expected a number from 0"),
        ("u1", {"op": "color_jitter", "saturation": [2, 1]}, "the smaller first"),
        ("f4", {"op": "color_jitter"}, "before normalize"),
        ("rgba", {"op": "trivial_augment"}, "needs 1 or 3 channels"),
        ("u1", {"op": "trivial_augment", "magnitude": 3}, "magnitude: unknown key"),
        ("u1", {"op": "rand_augment", "magnitude": 31}, "magnitude"),
        ("u1", {"op": "rand_augment", "num_magnitude_bins": 5}, "a magnitude of at most 4"),
        ("u1", {"op": "rand_augment", "interpolation": "bicubic"}, "bilinear"),
        ("u1", {"op": "rand_augment", "fill": [1, 2]}, "one for each of 3 channels"),
        ("u1", {"op": "random_erasing", "value": 0.5}, "0.5 does not fit"),
        ("u1", {"op": "random_erasing", "value": "noise"}, "random"),
        ("i4", {"op": "random_erasing", "value": "random"}, "noise needs uint8 or floats"),
        ("u1", {"op": "random_erasing", "scale": [0.5, 2]}, "from 0 to 1"),
    ],
)
def test_refusals(apply, image, op, message):
    image = np.ones((8, 8, 4), "u1") if image == "rgba" else np.ones((8, 8, 3), image)
    with pytest.raises(ringfeed.SpecError, match=message):
        apply(image, 1, op)
