"""States that a release wrote, which every later one must resume on the same order.

A file in tests/fixtures is never rewritten. `python tests/python/test_fixtures.py FILE` writes one
for a new version of the format.
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

import pytest

import ringfeed
from harness import Daemon
from streams import KINDS, epochs, stream
from test_dropin_resume import CASES
from torch_data import seed_everything

FILES = sorted(Path(__file__).parents[1].glob("fixtures/states-*.json"))
STORED = {
    f"{file.stem} {name}": case
    for file in FILES
    for name, case in json.loads(file.read_text()).items()
}

# The others have the orders of torch's and NumPy's own shuffles, which are not ringfeed's to keep.
DROP_INS = ["in order", "seeded", "seeded ranks", "iterable", "shuffled iterable", "iterable ranks"]


def indices(loader):
    return [(batch[0] if isinstance(batch, list) else batch).tolist() for batch in loader]


def of_loader(kind):
    return {name: case for name, case in STORED.items() if case["state"]["loader"] == kind}


def each(kind):
    return pytest.mark.parametrize("case", of_loader(kind).values(), ids=of_loader(kind))


def test_every_kind_has_a_stored_state():
    assert {case["kind"] for case in STORED.values()} == {*KINDS, *DROP_INS}


@each("Loader")
def test_a_spec_keeps_its_order_and_its_stored_state(loader, tmp_path, case):
    batches = loader(stream(case["kind"], tmp_path), rank=1, world_size=2)
    assert epochs(batches, 2) == case["batches"]
    batches.load_state_dict(case["state"])
    assert epochs(batches, 2) == case["batches"][case["taken"] :]


@each("DataLoader")
def test_a_drop_in_keeps_its_stored_state(case):
    loader = ringfeed.DataLoader(**CASES[case["kind"]]())
    loader.load_state_dict(case["state"])
    assert indices(loader) == case["batches"]


def record():
    with Daemon() as daemon:
        for kind in KINDS:
            with tempfile.TemporaryDirectory() as folder:
                loader = daemon.loader(stream(kind, Path(folder)), rank=1, world_size=2)
                batches = epochs(loader, 2)
                taken = 1 + next(at for at, batch in enumerate(batches) if batch[1:3] == [2, True])
                loader.set_epoch(0)
                list(itertools.islice(loader, taken))
                yield {
                    "kind": kind,
                    "state": loader.state_dict(),
                    "taken": taken,
                    "batches": batches,
                }
    for kind in DROP_INS:
        seed_everything(0)
        loader = ringfeed.DataLoader(**CASES[kind]())
        next(loop := iter(loader))
        yield {"kind": kind, "state": loader.state_dict(), "batches": indices(loop)}


if __name__ == "__main__":
    lines = [f"{json.dumps(case['kind'])}: {json.dumps(case)}" for case in record()]
    with open(sys.argv[1], "x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
