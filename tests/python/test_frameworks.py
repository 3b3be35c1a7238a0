"""Batches as torch's and JAX's arrays, and what frameworks do to them."""

import copy
import json
import os
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import ringfeed
from harness import npy_spec, numbered, python, rings
from sequences import ragged_spec, sequences

os.environ["JAX_PLATFORMS"] = "cpu"
import jax

BOTH = pytest.mark.parametrize("framework", ["torch", "jax"])
TYPES = {"numpy": np.ndarray, "torch": torch.Tensor, "jax": jax.Array}
DTYPES = ["bool", "float16", "bfloat16", "float32", "float64"] + [
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
]
# JAX's threads make it warn of every fork, even one that only starts another program.
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


def address(array):
    return array.data_ptr() if torch.is_tensor(array) else array.unsafe_buffer_pointer()


def in_ring(array):
    return any(address(array) in ring for ring in rings())


def raw(array):
    if torch.is_tensor(array):
        array = array.flatten().view(torch.uint8)
    return np.asarray(array).tobytes()


def about(batch):
    """Everything that a batch tells about its rows."""
    arrays = batch.mask, batch.indices, batch.sources
    arrays += batch.lengths("tokens"), batch.token_mask("tokens")
    numbers = batch.count, batch.epoch, batch.step, batch.last_chunk, batch.step_elements
    return [array.tolist() for array in arrays], numbers


@pytest.fixture
def padded(loader, tmp_path):
    """Makes the last batch of a stream, which has padding on both axes."""
    spec = ragged_spec(tmp_path, {"size": 3, "last": "pad"}, sequences([1, 2, 3, 4, 2]))
    return lambda **options: list(loader(spec, **options))[-1]


@BOTH
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_a_view_of_the_slot(loader, tmp_path, framework, dtype):
    x = (numbered(6, 5) % (2 if dtype == "bool" else 29)).reshape(6, 1, 5)
    spec = npy_spec(tmp_path, {"size": 3}, {"x": x}, ops=[{"op": "cast", "dtype": dtype}])
    expected = x.astype(getattr(ml_dtypes, dtype, dtype))
    with jax.enable_x64():
        for step, batch in enumerate(loader(spec, framework=framework)):
            assert isinstance(batch["x"], TYPES[framework])
            assert str(batch["x"].dtype).removeprefix("torch.") == dtype
            assert batch["x"].shape == (3, 1, 5)
            assert in_ring(batch["x"])
            assert raw(batch["x"]) == expected[3 * step : 3 * step + 3].tobytes()
    assert step == 1


@BOTH
def test_a_lease_ends_the_moment_that_the_last_array_dies(loader, tmp_path, framework):
    x = numbered(100, 4)
    batches = iter(
        loader(npy_spec(tmp_path, {"size": 2}, {"x": x}, prefetch=4), framework=framework)
    )
    held = [next(batches)["x"] for _ in range(3)]
    if framework == "torch":
        held = [tensor.view(-1) for tensor in held]
    assert all(in_ring(array) for array in held)
    assert not any(in_ring(next(batches)["x"]) for _ in range(20))
    assert b"".join(map(raw, held)) == x[:6].tobytes()
    held.pop()
    assert all(in_ring(next(batches)["x"]) for _ in range(20))


@BOTH
def test_keeping_labels_holds_no_slot(loader, tmp_path, framework):
    arrays = {"x": numbered(400, 100), "label": np.arange(400, dtype=np.int32)}
    batches = loader(npy_spec(tmp_path, {"size": 4}, arrays, prefetch=4), framework=framework)
    kept = [(batch["label"], batch.indices) for batch in batches]
    assert batches.stats()["copied_batches"] == 0
    assert [(a.tolist(), b.tolist()) for a, b in kept] == [
        (row, row) for row in numbered(100, 4).tolist()
    ]


@BOTH
def test_empty_arrays_keep_their_shape(loader, tmp_path, framework):
    spec = ragged_spec(tmp_path, {"size": 2}, sequences([0, 0, 3, 1]))
    empty, full = loader(spec, framework=framework)
    assert isinstance(empty["tokens"], TYPES[framework])
    assert empty["tokens"].shape == empty.token_mask("tokens").shape == (2, 0)
    assert full["tokens"].tolist() == [[1, 2, 3], [4, 0, 0]]


@BOTH
def test_masks_indices_and_lengths_are_the_frameworks_arrays(padded, framework):
    batch = padded(framework=framework)
    assert about(batch) == about(padded())
    assert batch.mask.tolist() == [True, True, False]
    arrays = batch.mask, batch.indices, batch.sources
    for array in *arrays, batch.lengths("tokens"), batch.token_mask("tokens"):
        assert isinstance(array, TYPES[framework])


@pytest.mark.parametrize(
    ("dtype", "fits", "too_much"),
    [("int64", 2**31 - 1, 2**31), ("int64", -(2**31), -(2**31) - 1), ("uint64", 2**32 - 1, 2**32)],
)
def test_jax_narrows_only_integers_that_fit(loader, tmp_path, dtype, fits, too_much):
    x = np.array([0, fits, too_much, 1, 2, 3], dtype)
    batches = loader(npy_spec(tmp_path, {"size": 2}, {"x": x}), framework="jax")
    epoch = iter(batches)
    assert next(epoch)["x"].tolist() == [0, fits]
    with pytest.raises(ringfeed.SampleError, match=f'"x" holds {too_much}.*jax_enable_x64'):
        next(epoch)
    assert next(epoch)["x"].dtype == dtype.replace("64", "32")
    with jax.enable_x64():
        assert np.concatenate([batch["x"] for batch in batches]).tolist() == x.tolist()


def test_jax_says_once_that_it_rounds_float64(loader, tmp_path, caplog):
    spec = npy_spec(tmp_path, {"size": 1}, {"thirds": np.arange(3) / 3})
    assert [batch["thirds"].dtype for batch in loader(spec, framework="jax")] == ["float32"] * 3
    assert caplog.text.count('JAX rounds "thirds" from float64 to float32') == 1


def test_a_jitted_function_takes_batches_and_is_traced_once(loader, tmp_path):
    x, traces = numbered(200, 16), []

    @jax.jit
    def total(batch):
        traces.append(None)
        return batch["x"].sum(axis=1)

    spec = npy_spec(tmp_path, {"size": 4}, {"x": x}, prefetch=4)
    totals = [total(batch) for batch in loader(spec, framework="jax")]
    assert np.concatenate(totals).tolist() == x.sum(axis=1).tolist()
    assert len(traces) == 1


def test_jax_arrays_are_not_tied_to_the_cpu_where_there_is_an_accelerator(padded, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    batch = padded(framework="jax")
    assert (batch["tokens"].committed, batch.mask.committed) == (False, False)
    assert about(batch) == about(padded())


def test_jax_delivers_to_the_device_that_is_named(daemon, tmp_path):
    code = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
spec, socket = json.loads(sys.argv[1]), sys.argv[2]
for device in jax.devices()[1], "cpu:1":
    (batch,) = ringfeed.Loader(spec, socket=socket, framework="jax", device=device)
    back = batch.to(jax.devices()[0])
    print([a.device.id for a in (batch["x"], batch.mask, back["x"], back.mask)], back["x"].tolist())
print("torch" in sys.modules)
"""
    spec = json.dumps(npy_spec(tmp_path, {"size": 2}, {"x": np.arange(2)}))
    output, _ = python(code, spec, daemon.socket).communicate()
    assert output.splitlines() == ["[1, 1, 0, 0] [0, 1]"] * 2 + ["False"]


def test_importing_ringfeed_imports_no_framework():
    code = "print([name for name in ('numpy', 'torch', 'jax') if name in sys.modules])"
    assert python(code).communicate()[0] == "[]\n"


@pytest.mark.parametrize("framework", TYPES)
@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))]
)
def test_a_batch_can_be_copied_and_pickled(padded, framework, twin):
    batch = padded(framework=framework, device="cpu")
    other = twin(batch)
    assert about(other) == about(batch)
    assert isinstance(other.mask, TYPES[framework])
    assert other.pop("tokens").tolist() == batch["tokens"].tolist()


def test_a_batch_survives_lightning_accelerate_and_pinning(padded, monkeypatch):
    from accelerate.utils import recursively_apply, send_to_device
    from lightning.fabric.plugins.precision import HalfPrecision
    from lightning.fabric.utilities import move_data_to_device
    from lightning_utilities import apply_to_collection
    from torch.utils.data._utils.pin_memory import pin_memory

    # Pinning itself needs a GPU.
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.neg)
    batch = padded(framework="torch")
    tokens = batch["tokens"]
    for result, expected in [
        (apply_to_collection(batch, torch.Tensor, torch.neg), -tokens),
        (HalfPrecision("bf16-true").convert_input(batch), tokens),
        (recursively_apply(torch.neg, [batch])[0], -tokens),
        (pin_memory(batch), -tokens),
        (move_data_to_device(batch, "cpu"), tokens),
        (move_data_to_device(padded(), "cpu"), tokens),
        (send_to_device(batch, "cpu", non_blocking=True), tokens),
    ]:
        assert isinstance(result, ringfeed.Batch)
        assert about(result) == about(batch)
        assert result["tokens"].equal(expected)
    assert batch["tokens"] is tokens
    assert send_to_device({"a": batch}, "meta")["a"].mask.is_meta


def test_a_rebuilt_batch_never_gets_the_count_of_other_rows(padded):
    from accelerate.utils import concatenate, slice_tensors

    batch, other = padded(framework="torch"), padded(framework="torch")
    assert type(slice_tensors(batch, slice(1))) is dict
    assert type(concatenate([batch, other])) is dict
    other.items()
    assert type(ringfeed.Batch(dict(batch))) is dict


def test_compiled_code_can_unpack_a_batch(padded):
    batch = padded(framework="torch")
    add = torch.compile(lambda batch: (lambda tokens: tokens + 1)(**batch), backend="eager")
    assert add(batch).equal(batch["tokens"] + 1)


def test_to_makes_views_of_numpy_fields_and_leaves_the_rest(loader, tmp_path):
    spec = npy_spec(tmp_path, {"size": 2}, {"x": numbered(2, 3)})
    (batch,) = loader({**spec, "ops": [{"op": "cast", "dtype": "bfloat16"}]})
    batch.update(flipped=np.arange(3)[::-1], names=[b"a", b"b"], number=3)
    for device, framework in ("cpu", "torch"), (jax.devices()[0], "jax"):
        moved = batch.to(device)
        assert isinstance(moved["x"], TYPES[framework])
        assert address(moved["x"]) == batch["x"].ctypes.data
        assert moved["x"].tolist() == [[0, 1, 2], [3, 4, 5]]
        assert (moved["flipped"].tolist(), moved["names"], moved["number"]) == (
            [2, 1, 0],
            [b"a", b"b"],
            3,
        )
    assert isinstance(batch["x"], np.ndarray)


@pytest.mark.parametrize("device", ["meta", torch.device("meta")])
def test_a_batch_on_another_device_keeps_its_rows(padded, device):
    for batch in padded(framework="torch", device=device), padded().to(device, non_blocking=True):
        arrays = batch["tokens"], batch.mask, batch.indices, batch.token_mask("tokens")
        assert all(array.is_meta for array in arrays)
        assert [array.shape for array in arrays] == [(3, 4), (3,), (2,), (3, 4)]
        assert (batch.count, batch.step, batch.step_elements) == (2, 1, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"framework": "tensorflow"}, 'must be "numpy", "torch" or "jax"'),
        ({"device": "cuda"}, 'set framework to "torch" or "jax"'),
        ({"framework": "torch", "device": "gpu"}, "torch has no device 'gpu'"),
        ({"framework": "torch", "device": torch.float16}, "torch has no device"),
        ({"framework": "torch", "device": "cuda:99"}, r'no device "cuda:99": torch sees \d+ GPUs'),
        ({"framework": "jax", "device": "cpu:9"}, "JAX has no device 'cpu:9'; it has"),
        ({"framework": "jax", "device": torch.device("cpu")}, "give a jax.Device"),
        ({"group": object()}, "call init_process_group first"),
        ({"group": object(), "rank": 0, "world_size": 1}, "not both"),
    ],
)
def test_a_wrong_option_is_refused(padded, options, message):
    with pytest.raises(ringfeed.SpecError, match=message):
        padded(**options)


def test_a_missing_framework_is_named(padded, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.delitem(sys.modules, "ringfeed._framework_jax", raising=False)
    monkeypatch.delattr(ringfeed, "_framework_jax", raising=False)
    with pytest.raises(ringfeed.SpecError, match="pip install jax"):
        padded(framework="jax")


GROUPS = """
import torch.distributed as dist
spec, socket, store = json.loads(sys.argv[1]), sys.argv[2], sys.argv[3]
children, rank = [], 0
for other in 1, 2:
    if not (child := os.fork()):
        children, rank = [], other
        break
    children.append(child)
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
group = dist.new_group([1, 2])

def load(**options):
    try:
        loader = ringfeed.Loader(spec, socket=socket, **options)
        return [index for batch in loader for index in batch["x"].tolist()]
    except ringfeed.SpecError as error:
        return str(error).partition(";")[0]

seen = [rank, load(), load(group=dist.group.WORLD), load(group=group), load(group=[1, 2])]
dist.barrier()
if rank:
    dist.destroy_process_group(group)
    seen.append(load(group=group))
os.write(1, f"{json.dumps(seen)}\\n".encode())
dist.destroy_process_group()
for child in children:
    os.waitpid(child, 0)
"""


def test_a_group_gives_the_rank_and_the_world_size(daemon, loader, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    spec = npy_spec(tmp_path, {"size": 2}, {"x": np.arange(12)})
    output, _ = python(GROUPS, json.dumps(spec), daemon.socket, tmp_path / "store").communicate()

    def share(rank, world_size):
        batches = loader(spec, rank=rank, world_size=world_size)
        return [index for batch in batches for index in batch["x"].tolist()]

    no_group, destroyed = "group must be a torch process group, not list", "group cannot be used"
    assert sorted(map(json.loads, output.splitlines())) == [
        [0, share(0, 3), share(0, 3), "rank 0 is not in group", no_group],
        [1, share(1, 3), share(1, 3), share(0, 2), no_group, destroyed],
        [2, share(2, 3), share(2, 3), share(1, 2), no_group, destroyed],
    ]
