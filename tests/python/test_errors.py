"""Bad samples: failing on them, skipping them, and naming them."""

import errno

import numpy as np
import pytest

import ringfeed
from harness import command, npy_spec
from sequences import BOTH_PATHS, picture_spec, ragged_spec, random_pictures, sequences

CAST = [{"op": "cast", "dtype": "int16"}]
BAD = 1 << 20


@pytest.fixture
def rows(tmp_path):
    """Makes a spec of 20 numbers, of which the `bad` ones do not fit their cast."""

    def make(batch, bad, count=20, **keys):
        x = np.where(np.isin(np.arange(count), bad), BAD, np.arange(count))
        return npy_spec(tmp_path, batch, {"x": x}, ops=CAST, **{"on_error": "skip", **keys})

    return make


def outcomes(loader):
    loop, seen = iter(loader), []
    while True:
        try:
            seen.append(next(loop)["x"].tolist())
        except StopIteration:
            return seen
        except Exception as error:
            seen.append(error)


@BOTH_PATHS
def test_a_skipped_row_leaves_its_batch_and_every_rank_keeps_its_steps(
    loader, rows, tmp_path, lengths
):
    spec = rows({"size": 4, "lengths": lengths}, [1, 2, 4, 5, 6, 7, 19])
    ranks = [loader(spec, rank=rank, world_size=2) for rank in range(2)]
    for _ in range(2):
        seen = [[batch["x"][batch.mask].tolist() for batch in rank] for rank in ranks]
        assert seen == [[[0, 3], [8, 9, 10, 11], [16, 17]], [[], [12, 13, 14, 15], [18]]]
    stats = [rank.stats() for rank in ranks]
    assert [(each["delivered"], each["failed"]) for each in stats] == [(16, 4), (10, 10)]
    assert stats[0]["failed_keys"] == [f"row {row} of {tmp_path}/x.npy" for row in (1, 2)]


@BOTH_PATHS
@pytest.mark.parametrize("fixed", [{"last": "pad"}, {"sizes": [4]}])
def test_where_shapes_are_fixed_it_becomes_a_padding_row(loader, rows, lengths, fixed):
    batch = next(
        iter(loader(rows({"size": 4, "pad": {"x": -1}, "lengths": lengths, **fixed}, [1])))
    )
    assert (batch["x"].tolist(), batch.indices.tolist()) == ([0, 2, 3, -1], [0, 2, 3])
    assert batch.mask.tolist() == [True, True, True, False]


@BOTH_PATHS
@pytest.mark.parametrize(
    "batch",
    [
        {"max_elements": 30, "window": 7},
        {"size": 3, "pack": 12, "window": 7},
        {"size": 2, "pack": 4, "overlong": "split"},
        {"size": 3, "concat": {"tokens": 0}},
    ],
    ids=["dynamic", "packed", "split", "concat"],
)
def test_every_good_element_comes_once_and_a_resume_counts_each_skip_once(
    loader, tmp_path, batch, lengths
):
    samples = sequences([1 + at * 5 % 12 for at in range(40)])
    for bad in (0, 7, 8, 39):
        samples[bad][-1] = BAD
    keys = {"ops": CAST, "on_error": "skip", "shuffle": True}
    spec = ragged_spec(tmp_path, {**batch, "lengths": lengths}, samples, **keys)
    tokens, failed = [], 0
    for rank in range(2):
        state = {"epoch": 0}
        while state["epoch"] == 0:
            with loader(spec, rank=rank, world_size=2) as batches:
                if "version" in state:
                    batches.load_state_dict(state)
                step = next(iter(batches))
                tokens += step["tokens"][step.token_mask("tokens")].tolist()
                state, failed = batches.state_dict(), failed + batches.stats()["failed"]
    good = np.concatenate([sample for sample in samples if sample[-1] != BAD])
    assert (sorted(tokens), failed) == (good.tolist(), 4)


@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_a_bad_file_is_named_in_the_stats_the_status_and_the_logs(
    serve, tmp_path, caplog, on_error
):
    daemon = serve("--workers", 1)
    ops = [{"op": "resize", "size": [2, 2]}]
    spec = picture_spec(tmp_path, {"size": 4}, random_pictures(0, 8, 4), ops=ops, on_error=on_error)
    bad = spec["source"]["path"] / "a" / "0005\x1b[2J.png"
    bad.write_bytes(b"\x89PNG\r\n\x1a\n")
    batches = daemon.loader(spec)
    if on_error == "fail":
        with pytest.raises(ringfeed.SampleError, match="0005"):
            list(batches)
    else:
        assert [batch.count for batch in batches] == [4, 3, 1]
        assert "skipped" in caplog.text
    [key] = batches.stats()["failed_keys"]
    assert key.startswith(str(bad.with_name("0005")))
    assert daemon.status()["trainers"][0]["failed_keys"] == [key]
    for text in (command("status", "--socket", daemon.socket).stdout, daemon.log.read_text()):
        assert ("0005" in text, "\x1b" in text + caplog.text) == (True, False)


@BOTH_PATHS
def test_max_errors_bounds_the_skips_of_each_epoch(loader, rows, lengths):
    batches = loader(rows({"size": 4, "lengths": lengths}, [1, 5, 13], max_errors=2))
    for _ in range(2):
        *good, error, kept, _ = outcomes(batches)
        assert (good, kept) == ([[0, 2, 3], [4, 6, 7], [8, 9, 10, 11]], [12, 14, 15])
        assert isinstance(error, ringfeed.SampleError)
        assert "3 samples have failed in this epoch, and max_errors is 2" in str(error)
        assert "row 13 of" in str(error)


def test_max_errors_stops_windows_that_give_no_batch(loader, tmp_path):
    samples, keys = np.full((20_000, 1), BAD), {"on_error": "skip", "max_errors": 10}
    batch = {"max_elements": 9, "window": 100, "lengths": "on_load"}
    batches = loader(ragged_spec(tmp_path, batch, samples, ops=CAST, **keys))
    with pytest.raises(ringfeed.SampleError, match="max_errors"):
        list(batches)
    assert batches.stats()["failed"] < 2000


def test_a_missing_file_is_raised_and_not_skipped(loader, tmp_path):
    spec = picture_spec(
        tmp_path, {"size": 1}, random_pictures(0, 30, 4), on_error="skip", prefetch=1
    )
    batches = loader(spec)
    (spec["source"]["path"] / "a" / "0029.png").unlink()
    with pytest.raises(ringfeed.SampleError, match=r"0029\.png"):
        list(batches)


@pytest.mark.parametrize(("failures", "expected"), [(2, 20), (99, 19)])
def test_an_io_error_is_retried_and_then_raised(loader, rows, failures, expected):
    left = [failures]

    def read(sample):
        if sample["x"] == 12:
            raise ValueError("bad data")
        if sample["x"] == 17 and left[0] > 0:
            left[0] -= 1
            raise OSError(errno.EIO, "the disk")
        return sample

    spec = rows({"size": 1}, [], 21)
    seen = outcomes(loader({**spec, "ops": [{"op": "python", "fn": read, "workers": 1}]}))
    errors = [each for each in seen if isinstance(each, Exception)]
    assert len(seen) - len(errors) == expected
    assert [(type(error), error.errno) for error in errors] == [(OSError, errno.EIO)] * (
        20 - expected
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"on_error": "ignore"}, "on_error: unknown value"),
        ({"on_error": "fail", "max_errors": 3}, "max_errors: this needs on_error"),
        ({"max_errors": -1}, "max_errors: expected an integer"),
        ({"hang_seconds": 0}, "hang_seconds: expected more than 0 seconds"),
    ],
)
def test_wrong_keys_are_named(loader, rows, keys, words):
    with pytest.raises(ringfeed.SpecError, match=words):
        loader(rows({"size": 1}, [], **keys))
