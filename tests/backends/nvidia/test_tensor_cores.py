"""Tensor-core kernels, run on the emulator, against NumPy. `make emulate` runs many more."""

import numpy as np
import pytest

import graphc as gc

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:graphc")  # as when a tier is refused


def check(function, expected, shapes, dtype, rng, dims=None):
    """`shapes` may name `dims`. `expected` works in float64, on the same rounded values."""
    inputs = [gc.input(f"x{at}", shape, dtype) for at, shape in enumerate(shapes)]
    values = {
        f"x{at}": rng.standard_normal([(dims or {}).get(size, size) for size in shape]).astype(x.dtype)
        for at, (x, shape) in enumerate(zip(inputs, shapes))
    }
    program = gc.compile(function(*inputs), "opencl")
    right = expected(*(value.astype("float64") for value in values.values()))
    assert gc.testing.nmse(right, program(values)) <= gc.testing.tolerance(dtype)
    assert any("mma" in program.explain(source=at) for at in range(program.stats.kernels))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_product_of_whole_tiles(tier, dtype, rng):
    side = 128 if dtype == "float32" else 256
    check(gc.matmul, np.matmul, [(side, side)] * 2, dtype, rng)


def test_a_product_with_a_tail_and_more_tiles_than_units(tier, rng):
    check(
        lambda x, w, bias: gc.relu(x @ w.T + bias),
        lambda x, w, bias: np.maximum(x @ w.T + bias, 0),
        [("m", 136), (264, 136), (264,)],
        "float16",
        rng,
        {"m": 300},
    )


def test_fast_math_rounds_float32_to_tf32(tier, rng):
    a, b = rng.standard_normal((70, 100), "float32"), rng.standard_normal((100, 40), "float32")
    y = gc.input("a", ("m", 100)) @ gc.tensor(b)
    left, right = (
        np.ldexp(np.frexp(x)[0].astype("float16").astype("float64"), np.frexp(x)[1]) for x in (a, b)
    )
    assert gc.testing.nmse(left @ right, gc.compile(y, "opencl", math="fast")(a)) < 1e-12
    assert gc.testing.nmse(a @ b, gc.compile(y, "opencl", math="fast", disable=["tf32"])(a)) < 1e-12


def test_a_ragged_batch_of_transposed_products(tier, rng):
    def product(a, b):
        return a.mT @ b

    check(product, product, [(2, "k", "m"), (1, "k", "n")], "bfloat16", rng, {"m": 77, "k": 131, "n": 35})


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution(tier, stride, rng):
    def expected(image, filters):
        padded = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]
        return np.einsum("nchwij,fcij->nfhw", windows, filters)

    shapes = [(2, 8, 16, 16), (24, 8, 3, 3)]
    check(lambda x, w: gc.conv2d(x, w, stride=stride, padding=1), expected, shapes, "float16", rng)


@pytest.mark.parametrize(
    ("dtype", "width", "queries", "keys", "causal"),
    [
        ("float16", 64, 200, 200, True),
        ("bfloat16", 128, 70, 150, False),
        ("float32", 40, 65, 100, True),
        ("float16", 64, 16, 1100, False),
    ],
)
def test_attention(tier, dtype, width, queries, keys, causal, rng):
    def expected(q, k, v):
        scores = q @ k.mT / np.sqrt(width)
        weights = np.exp(scores) * (np.tri(queries, keys, keys - queries) if causal else 1)
        return weights / weights.sum(-1, keepdims=True) @ v

    shapes = [(2, "n", width), (2, "m", width), (2, "m", width)]
    dims = {"n": queries, "m": keys}
    check(lambda q, k, v: gc.attention(q, k, v, causal=causal), expected, shapes, dtype, rng, dims)
