"""What only a real NVIDIA GPU can show. `make test-gpu` runs it."""

import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import graphc as gc
from graphc.backends import open_device
from graphc.backends.opencl import routines
from graphc.backends.opencl.nvidia import tiling
from graphc.runtime.compilation import compiled

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
needs_cuda = pytest.mark.skipif(
    os.environ.get("GRAPHC_OPENCL_LAUNCHER") == "opencl", reason="it shares nothing"
)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:graphc")
_BUSY_CYCLES = 10**8


@pytest.fixture(scope="module")
def doubling():
    return gc.compile(gc.input("x", ("n",)) * 2, "opencl")


def address_of(tensor):
    return tensor.storage.contents.original[1].data.key


@needs_cuda
def test_pytorchs_tensors_pass_in_the_order_of_its_stream(doubling):
    with torch.cuda.stream(torch.cuda.Stream()):
        x, kept = torch.zeros(1 << 20, device="cuda"), []
        for step in range(4):
            torch.cuda._sleep(_BUSY_CYCLES)  # a run that did not wait would read the last value
            x.fill_(step)
            y = torch.from_dlpack(result := doubling.realize(x=x))
            assert y.is_cuda and y.data_ptr() == address_of(result)
            torch.cuda._sleep(_BUSY_CYCLES)  # memory that was reused too soon would hold the next result
            kept.append(y.mean())
            del y, result
            doubling.realize(x=np.full(1 << 20, -1, "float32"))
    torch.cuda.synchronize()
    assert [float(mean) for mean in kept] == [0, 2, 4, 6]


@needs_cuda
def test_pytorchs_bfloat16_views_and_asking_for_the_gpu(doubling):
    x = torch.arange(9.0, device="cuda")
    assert doubling(x=x[1:]).tolist() == list(range(2, 18, 2))
    with pytest.warns(RuntimeWarning, match="not contiguous"):
        assert doubling(x=x[::4]).tolist() == [0, 8, 16]
    assert gc.tensor(x).numpy().tolist() == x.tolist()
    halves = gc.compile(gc.input("x", (9,), "bfloat16") + 1, "opencl").realize(x=x.bfloat16())
    assert torch.equal(torch.from_dlpack(halves), x.bfloat16() + 1)
    from_the_host = doubling.realize(x=[1, 2])
    assert not torch.from_dlpack(from_the_host).is_cuda
    assert torch.from_dlpack(from_the_host.__dlpack__(dl_device=(2, 0))).data_ptr() == address_of(
        from_the_host
    )


@needs_cuda
def test_cupys_arrays(doubling):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.sort(cupy.arange(1 << 24, dtype="float32")[::-1])  # slow enough to be still running
        y = cupy.from_dlpack(result := doubling.realize(x=x))
        assert y.data.ptr == address_of(result) and bool((y == 2 * x).all())


@needs_cuda
def test_jaxs_arrays(doubling):
    import jax

    x = jax.numpy.sort(jax.numpy.arange(1 << 24, dtype="float32")[::-1])
    y = jax.numpy.from_dlpack(result := doubling.realize(x=x))
    assert y.unsafe_buffer_pointer() == address_of(result) and bool((y == 2 * x).all())


def test_a_process_that_has_run_many_programs_exits_cleanly():
    script = "from tests.property.trial import *\nfor seed in range(14): problem_with(seed, 'opencl', 99)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_forked_child_reads_a_result(doubling):
    result = doubling(x=np.ones(1 << 20, "float32"))
    if (child := os.fork()) == 0:
        os._exit(int(result.sum() != 2 << 20))
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture(scope="module")
def model():
    """With an index check, state, a GEMV, tiles and attention."""
    rng = np.random.default_rng(0)
    table, weight = (gc.tensor(rng.standard_normal((128, 128)) / 8, "float16") for _ in range(2))
    x, calls = table[gc.input("ids", ("n",), "int64")] @ weight, gc.tensor(0)
    return gc.compile(gc.attention(x, x, x) @ weight, "opencl", updates={calls: calls + 1}), calls


def test_nothing_leaks_over_100_000_calls(model):
    (program, _), device = model, open_device("opencl")
    inputs = [np.arange(count) % 128 for count in range(1, 400)]

    def use_after(calls):
        for call in range(calls):
            (program if call % 3 else program.realize)(ids=inputs[call * 7 % len(inputs)])
        with device.memory.turn():
            return device.launcher.usage()[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    (on_device, on_host), (later_on_device, later_on_host) = use_after(5000), use_after(100_000)
    assert later_on_device - on_device < 1 << 20 and later_on_host - on_host < 8 << 20


def test_two_threads_on_one_program_get_the_bits_of_one(model):
    program, calls = model
    inputs = [np.arange(count) % 128 for count in (1, 16, 17, 90, 300, 700)]
    expected, before = [program(ids=ids) for ids in inputs], calls.item()

    def agrees(call):
        return np.array_equal(program(ids=inputs[call % 6]), expected[call % 6])

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(agrees, range(6000)))
    assert calls.item() == before + 6000


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_compile_infers_and_trains_on_cuda_tensors(dtype, monkeypatch):
    torch._dynamo.reset()
    if os.environ.get("GRAPHC_OPENCL_LAUNCHER") != "opencl":  # no tensor may pass through the host
        monkeypatch.delattr("graphc.pytorch.calls.as_array")
        monkeypatch.delattr("graphc.pytorch.arrays.as_torch")
        monkeypatch.delattr("graphc.tensors.dlpack.read")
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, 0, batch_first=True).to("cuda", dtype)
    fast = torch.compile(layer, backend=gc.pytorch.backend, dynamic=True, options={"strict": True})
    for shape in [(3, 40, 64), (5, 17, 64)]:
        x, weights = torch.randn(2, *shape, device="cuda", dtype=dtype)
        found, expected = (
            [torch.no_grad()(call)(x), *torch.autograd.grad(call(x), [*layer.parameters()], weights)]
            for call in (fast, layer)
        )
        for own, theirs in zip(found, expected):
            assert own.is_cuda
            assert (own - theirs).float().norm() <= theirs.float().norm() * (
                1e-3 if dtype.itemsize == 4 else 0.1
            )
        layer.linear1.weight.data.mul_(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_torch_compile_drops_out_of_attention_with_one_mask_both_ways(dtype):
    torch._dynamo.reset()
    attend = torch.nn.functional.scaled_dot_product_attention
    fast = torch.compile(
        lambda *x: attend(*x, dropout_p=0.25), backend=gc.pytorch.backend, options={"strict": True}
    )
    g, q, k = torch.randn(3, 2, 3, 32, 32, device="cuda", dtype=dtype)
    v = torch.eye(32, device="cuda", dtype=dtype).repeat(2, 3, 1, 1).requires_grad_()  # shows the weights
    y = fast(q, k, v)
    assert abs((y != 0).float().mean() - 0.75) < 0.05
    torch.testing.assert_close(y, attend(q, k, v) * (y != 0) / 0.75, atol=0.01, rtol=0.01)
    torch.testing.assert_close(torch.autograd.grad(y, v, g)[0], y.mT @ g, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("shape", tiling.HOPPER_TILINGS, ids=str)
def test_each_tiling_with_operands_that_lie_either_way(shape, monkeypatch, rng):
    """With the plain launcher, which forms no clusters, each stands alone."""
    is_replayed = open_device("opencl").launcher.replays
    monkeypatch.setattr(
        tiling, "HOPPER_TILINGS", [shape if is_replayed else shape._replace(stacked=1, abreast=1)]
    )
    routines._lowered.cache_clear()
    compiled.cache_clear()
    x, y = (rng.integers(-3, 4, size).astype("float16") for size in ((2600, 328), (328, 1800)))
    left, right, left_across, right_along = map(gc.tensor, (x, y, x.T.copy(), y.T.copy()))
    program = gc.compile([left @ right_along.T, left_across.T @ right], "opencl", disable=["prepare_weights"])
    for found in (*program(), *program()):
        np.testing.assert_array_equal(found, x.astype("float32") @ y.astype("float32"))
    routines._lowered.cache_clear()
