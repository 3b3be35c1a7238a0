"""Dynamic batches against mlx-data's `dynamic_batch`.

The samples have no outliers and none is empty, since those are where the two differ on purpose.
mlx-data 0.1.0 has no minimum.
"""

import mlx.data as dx
import numpy as np
import pytest

from sequences import (
    PATHS,
    assert_same,
    indices,
    picture_spec,
    ragged_spec,
    random_pictures,
    sequences,
    with_batch,
)


def mlx_batches(samples, window, most, pad, concat):
    rows = [{"x": sample, "index": index} for index, sample in enumerate(samples)]
    stream = dx.buffer_from_vector(rows).to_stream()
    dim = {} if concat is None else {"x": concat}
    stream = stream.dynamic_batch(window, "x", most, pad={"x": pad}, dim=dim)
    batches = list(stream)
    # A stream that is freed while it reads ahead can hang for good. This waits for it.
    stream.reset()
    return batches


def compare(loader, spec, key, samples, random, concat):
    largest = max(sample.size for sample in samples)
    window = int(random.choice([1, 3, 17, 100, 1000]))
    most, pad = int(random.integers(largest, 8 * largest)), int(random.integers(0, 100))
    expected = mlx_batches(samples, window, most, pad, concat)
    assert sum(len(batch["index"]) for batch in expected) == len(samples)

    keys = {"key": key, "window": window, "max_elements": most, "pad": {key: pad}}
    if concat is not None:
        keys["concat"] = {key: concat}
    for lengths in PATHS:
        found = list(loader(with_batch(spec, **keys, lengths=lengths)))
        assert indices(found) == [batch["index"].tolist() for batch in expected]
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours[key], theirs["x"])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("inner", "concat"), [((), None), ((), 0), ((3,), None), ((3,), 0), ((3,), 1)]
)
def test_sequences(loader, tmp_path, seed, inner, concat):
    random = np.random.default_rng([seed, len(inner), concat is None])
    samples = sequences(random.integers(1, random.choice([4, 50, 400]), 250), *inner)
    compare(loader, ragged_spec(tmp_path, {}, samples), "tokens", samples, random, concat)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("concat", [None, 0, 1, 2])
def test_samples_that_vary_on_two_axes(loader, tmp_path, seed, concat):
    random, samples = np.random.default_rng([seed, concat is None]), random_pictures(seed, 60, 12)
    compare(loader, picture_spec(tmp_path, {}, samples), "image", samples, random, concat)
