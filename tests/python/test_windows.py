"""Windows that are loaded before they are batched, where memory is short, and odd layouts."""

import numpy as np
import pytest

import ringfeed
from harness import npy_spec, numbered


def ragged(folder, lengths, name="a"):
    offsets = np.cumsum([0, *lengths])
    np.save(folder / f"{name}-offsets.npy", offsets)
    np.save(folder / f"{name}.npy", np.arange(offsets[-1], dtype=np.int32))
    files = {"values": folder / f"{name}.npy", "offsets": folder / f"{name}-offsets.npy"}
    return {"kind": "ragged", **files}


def test_a_window_that_does_not_fit_ends_the_epoch(serve, tmp_path):
    source = ragged(tmp_path, [10] * 50 + [20_000] * 50 + [10] * 50)
    batch = {"max_elements": 20_000, "window": 50, "lengths": "on_load"}
    batches = serve("--memory", "2MiB").loader({"source": source, "batch": batch})
    for _ in range(2):
        epoch = iter(batches)
        with pytest.raises(ringfeed.DaemonError, match="window needs at least"):
            list(epoch)
        assert list(epoch) == []


def test_with_a_fixed_size_a_window_is_one_step(serve, tmp_path):
    batch = {"size": 2, "key": "tokens", "lengths": "on_load"}
    spec = {"source": ragged(tmp_path, [6000] * 300), "batch": batch}
    assert sum(batch.count for batch in serve("--memory", "1MiB").loader(spec)) == 300


def test_a_rank_with_no_sample_keeps_to_pad_to(loader, tmp_path):
    spec = npy_spec(tmp_path, {"size": 1, "pad_to": [2, 4]}, {"x": numbered(1, 3)})
    shapes = [
        batch["x"].shape for rank in (0, 1) for batch in loader(spec, rank=rank, world_size=2)
    ]
    assert shapes == [(1, 4), (1, 2)]


def test_pad_to_leaves_a_concatenated_field_alone(loader, tmp_path):
    batch = {"size": 2, "key": "tokens", "pad_to": [8], "concat": {"flat": 0}}
    ops = [{"op": "copy", "output": "flat"}]
    (batch,) = loader({"source": ragged(tmp_path, [3, 1]), "ops": ops, "batch": batch})
    assert (batch["tokens"].shape, batch["flat"].tolist()) == ((2, 8), [0, 1, 2, 3])


@pytest.mark.parametrize("pack", [{}, {"pack": 16}])
def test_labels_of_another_length_name_their_sample_and_its_source(loader, tmp_path, pack):
    sources = [ragged(tmp_path, [1, 2], "a"), ragged(tmp_path, [2, 5], "b")]
    spec = {
        "source": {"kind": "mix", "sources": sources},
        "ops": [{"op": "truncate", "max_length": 2, "output": "labels"}],
        "batch": {"size": 4, "key": "tokens", "format": "hf", **pack},
    }
    with pytest.raises(ringfeed.SampleError, match="of sample 1 of source 1 has length 2 and"):
        list(loader(spec))
