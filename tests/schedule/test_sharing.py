"""Steps that differ only in offsets and scalars share a kernel, and give the bits that constants give."""

import numpy as np
import pytest

import graphc as gc
from graphc.ir import dtypes
from graphc.schedule.kernels import loads_in
from graphc.symbolic import invariant_part


@pytest.fixture(params=["cpu", "opencl"])
def compiled_device(request):
    return request.param


def launches(program):
    return program._runner.compilation.plan.launches


def kernel_count(program):
    return len({launch.kernel for launch in launches(program)})


def assert_same_bits(found, expected):
    assert [value.tobytes() for value in found] == [value.tobytes() for value in expected]


@pytest.mark.parametrize("batch", [3, "batch"])
def test_unrolled_recurrent_steps_are_one_kernel(compiled_device, batch, rng):
    xs, w = rng.normal(size=(300, 3, 8)).astype("float32"), rng.normal(size=(8, 8)).astype("float32") / 8
    x, h, weight = gc.input("x", (300, batch, 8)), gc.input("h", (batch, 8)), gc.Parameter(w)
    expected = np.ones((3, 8))
    for step in range(300):
        h, expected = gc.tanh(h @ weight + x[step]), np.tanh(expected @ w + xs[step])
    program = gc.compile(h, compiled_device)
    assert (program.stats.kernels, kernel_count(program)) == (300, 1)
    np.testing.assert_allclose(program(x=xs, h=np.ones((3, 8))), expected, atol=1e-5)


def test_two_hundred_multiples_are_two_kernels(compiled_device, rng):
    x, values = gc.input("x", ("n",)), rng.normal(size=37).astype("float32")
    program = gc.compile([x * factor for factor in range(200)], compiled_device)
    assert kernel_count(program) == 2  # x * 1 is a copy
    assert_same_bits(program(x=values), [values * np.float32(factor) for factor in range(200)])


@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.ALL if dtype != dtypes.bool_], ids=str)
def test_every_bit_of_a_scalar_arrives(compiled_device, dtype, rng):
    drawn = rng.integers(0, 256, 6 * dtype.itemsize, np.uint8).view(dtype)
    special = [-0.0, np.nan] if dtypes.is_float(dtype) else []
    finite = drawn[np.isfinite(drawn.astype("float64"))]
    scalars = np.array([*dict.fromkeys([*finite.tolist(), 0, *dtypes.limits(dtype)]), *special], dtype)
    keep, x = gc.input("keep", (2,), "bool"), gc.input("x", (2,), dtype)
    program = gc.compile([gc.where(keep, x, scalar.item()) for scalar in scalars], compiled_device)
    assert kernel_count(program) == 1
    found = program(keep=[True, False], x=np.ones(2, dtype))
    assert_same_bits(found, [np.array([1, scalar], dtype) for scalar in scalars])


STEPS = {
    "scalars that are sometimes equal": lambda x, i: gc.maximum(x * (i + 2.0), 4.0 - i) + 3,
    "integer division": lambda x, i: (x[i] * 100).astype("int32") // (i - 3 or 7) % (i + 2),
    "a reversed slice": lambda x, i: x[i + 3 : i : -1] + x[9 - i, :, ::-1],
    "counted from the end": lambda x, i: x[:, -1 - i].sum(0),
    "padding": lambda x, i: gc.pad(x[0], [(0, 0), (i + 1, 7 - i)]),
    "a write": lambda x, i: x.at[i].set(x[11 - i] * 2),
    "a gather": lambda x, i: x[i][gc.tensor([0, 2, 1])] + gc.arange(i + 1, i + 17),
    "a scan": lambda x, i: gc.cumsum(x[i] * (i + 0.5), -1),
    "a softmax": lambda x, i: gc.softmax(x[i] / (i + 0.7)),
    "both sides of a product": lambda x, i: x[i] @ x[11 - i].T,
    "attention": lambda x, i: gc.attention(x[i], x[i + 1], x[i + 2], scale=0.1 + i / 7),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_shared_kernels_give_what_constants_give(compiled_device, step, rng):
    x, values = gc.input("x", (12, "n", 16)), rng.normal(size=(12, 7, 16))
    outputs = [step(x, i) for i in range(5)]
    shared, alone = gc.compile(outputs, compiled_device), gc.compile(outputs[3], compiled_device)
    assert kernel_count(shared) <= kernel_count(alone) + 1
    found = shared(x=values)
    assert_same_bits([found[3]], [alone(x=values)])
    for value, expected in zip(found, gc.compile(outputs, "reference")(x=values), strict=True):
        assert gc.testing.nmse(expected, value) < 1e-10


def test_only_what_differs_is_lifted_and_its_alignment_stays_known():
    x = gc.input("x", (40, 64))
    (launch, *_) = launches(gc.compile([x[4 * i + 1] * 3 + x[39] for i in range(8)]))
    (argument,) = launch.kernel.dims
    offsets = {invariant_part(load["offset"]) for load in loads_in([launch.kernel.stores[0].value])}
    assert offsets == {256 * argument + 64, 39 * 64}


def test_a_few_kernels_keep_their_constants():
    x = gc.input("x", (3, 64))
    assert not any(launch.sizes for launch in launches(gc.compile([x[i] + 1 for i in range(3)])))


def test_a_dim_may_have_an_arguments_name(compiled_device):
    x, values = gc.input("x", (5, "lifted0")), np.arange(15.0).reshape(5, 3)
    found = gc.compile([-x[i] for i in range(5)], compiled_device)(x=values)
    np.testing.assert_array_equal(found, -values)
