"""What only a real GPU can show. These tests skip where there is none."""

import numpy as np
import pytest
import torch

from harness import npy_spec, numbered
from ringfeed import _device_copy, _device_cuda
from ringfeed._device import deliver

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA GPU")


@pytest.fixture
def x():
    return numbered(256, 1 << 15)


@pytest.fixture
def spec(tmp_path, x):
    return npy_spec(tmp_path, {"size": 8}, {"x": x}, prefetch=4)


def consume(batches):
    """Reads each batch late, so that a slot or a tensor that is reused early shows."""
    copies = []
    for batch in batches:
        assert batch["x"].is_cuda
        torch.cuda._sleep(10_000_000)
        copies.append(batch["x"].clone())
    return torch.cat(copies).cpu().numpy()


@pytest.mark.parametrize("own_stream", [False, True])
def test_batches_arrive_whole_behind_a_busy_stream(loader, spec, x, caplog, own_stream):
    batches = loader(spec, framework="torch", device="cuda")
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for _ in range(2):
            np.testing.assert_array_equal(consume(batches), x)
    assert "cannot pin" not in caplog.text
    assert next(iter(batches)).mask.is_cuda


def test_to_and_deliver_arrive_whole(loader, spec, x):
    batches = loader(spec, framework="torch")
    np.testing.assert_array_equal(consume(b.to("cuda", non_blocking=True) for b in batches), x)
    np.testing.assert_array_equal(consume(deliver(map(dict, batches), "cuda", False)), x)
    assert all(item["x"].is_pinned() for item in deliver(map(dict, batches), None, True))


def test_a_ring_is_pinned_only_while_it_is_copied_from(loader, spec):
    view = next(iter(loader(spec, framework="torch")))["x"]
    copier = _device_copy.Copier(_device_cuda.Cuda(torch.device("cuda")))
    assert not view.is_pinned()
    copier.start(view).finish()
    assert view.is_pinned()
    copier.unpin()
    assert not view.is_pinned()


def test_a_refused_registration_does_not_fail_the_next_kernel():
    cuda = _device_cuda.Cuda(torch.device("cuda"))
    assert cuda.register(0, 4096)
    assert (torch.ones(2, device="cuda") * 2).tolist() == [2, 2]
