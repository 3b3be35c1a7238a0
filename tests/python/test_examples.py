"""The Python examples run as their headers say, with no daemon started for them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

from harness import command

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def run(example, *launcher):
    """The numbers that it printed for each epoch."""
    words = [sys.executable, *launcher, EXAMPLES / example]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"^epoch \d+: (.*)", done.stdout, re.MULTILINE)
    return [[float(number) for number in re.findall(r"[\d.]+", line)] for line in lines]


def samples_loaded():
    return json.loads(command("status", "--json").stdout)["samples_loaded"]


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(),
    reason="needs the package dataset-fashion-mnist",
)
def test_the_classifier_reaches_85_percent_on_fashion_mnist():
    epochs = run("fashion_mnist.py")
    assert epochs[-1][0] >= 85
    assert samples_loaded() == len(epochs) * 70_000


def test_the_language_model_sees_every_byte_once_and_learns_from_context():
    paragraphs = "\n\n".join(topics.values()).encode()[:150_000].split(b"\n\n")
    text = np.frombuffer(b"".join(b" ".join(part.split()) for part in paragraphs), np.uint8)
    shares = np.unique(text, return_counts=True)[1] / len(text)
    without_context = -(shares * np.log(shares)).sum()
    counts, losses = zip(*run("language_model.py", *TORCHRUN.split()), strict=True)
    assert set(counts) == {len(text)}
    # A model that could see its targets would get near 0.
    assert 1 < losses[-1] < without_context - 0.3


def test_the_jax_loop_learns():
    counts, accuracies = zip(*run("jax_loop.py"), strict=True)
    assert set(counts) == {10_000}
    assert accuracies[-1] > 95
