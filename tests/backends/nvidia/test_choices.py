"""Every way of running a product or attention that the sizes may choose, on the emulator."""

import math

import numpy as np
import pytest

import graphc as gc
from graphc.backends.opencl import routines
from graphc.backends.opencl.nvidia import tiling
from graphc.tensors.quantized import dequantize

from .emulator.device import emulated

forget_lowerings = routines._lowered.cache_clear  # the emulator wraps it


def check(output, sizes, rng, instruction):
    """At each size, twice: the second run is a graph's. A kernel that runs must have `instruction`."""
    program, reference = gc.compile(output, "opencl"), gc.compile(output, "reference", optimize=False)
    leaves = [leaf for leaf in program._runner.trace.leaves if leaf["storage"].name]
    for dims in sizes:
        values = {
            leaf["storage"].name: rng.standard_normal([dims.get(str(size), size) for size in leaf.shape])
            for leaf in leaves
        }
        expected, found = reference(values), program(values)
        assert gc.testing.nmse(expected, found) <= gc.testing.tolerance(expected.dtype), dims
        np.testing.assert_array_equal(program(values), found)
        calls = program._runner._last_sized._variant.calls
        assert any(instruction in routines.source_of(call.stage).text for own in calls for call in own), dims
    return program


def weight(rng, shape, dtype="float16"):
    return gc.tensor(rng.standard_normal(shape) / 4, dtype)


@pytest.fixture
def only(monkeypatch):
    """Leaves the cost model one tiling, and gives products of few rows no other way."""

    def restrict(shape):
        monkeypatch.setattr(tiling, "HOPPER_TILINGS", [shape])
        monkeypatch.setattr("graphc.backends.opencl.nvidia.gemv.gemv_for", lambda kernel, setting: None)
        forget_lowerings()

    yield restrict
    forget_lowerings()


@pytest.mark.parametrize("shape", tiling.HOPPER_TILINGS, ids=str)
def test_each_tiling_with_ragged_edges_and_a_tail(shape, only, rng):
    only(shape)
    with emulated(units=2):
        x, residual = gc.input("x", ("m", 72), "float16"), gc.input("r", ("m", 200), "float16")
        result = gc.relu(x @ weight(rng, (200, 72)).T + weight(rng, 200)) + residual
        check(result, [{"m": 2 * shape.rows + 5}], rng, "wgmma")


@pytest.mark.parametrize("shape", [tiling.Tiling(64, 64, 1), tiling.Tiling(128, 128, 2, True, 2)], ids=str)
def test_a_long_sum_is_split_among_idle_units(shape, only, rng):
    only(shape)
    with emulated(units=8):
        x, w = gc.input("x", ("m", 4200), "bfloat16"), gc.input("w", (4200, 56), "bfloat16")
        program = check(x @ w + 1, [{"m": 21}], rng, "wgmma")
        assert program.memory(m=21).workspaces > 2 * 21 * 56 * 4


@pytest.mark.parametrize("shape", [tiling.Tiling(64, 64, 1), tiling.Tiling(128, 128, 2, True, 2)], ids=str)
def test_convolutions_gather_their_windows_with_no_workspace(shape, only, rng):
    only(shape)
    with emulated(units=2):
        image = gc.input("image", ("n", 3, 21, 21), "float16")
        features = gc.relu(gc.conv2d(image, weight(rng, (16, 3, 5, 5)), stride=2, padding=2))
        result = gc.conv2d(features, weight(rng, (24, 16, 3, 3)), padding=1)
        program = check(result, [{"n": 2}], rng, "cp.async.ca")
        assert program.memory(n=200).workspaces == program.memory(n=100).workspaces


@pytest.mark.parametrize(("inner", "columns"), [(384, 80), (2600, 64), (8, 72)])
def test_a_gemv_serves_few_rows(tier, inner, columns, rng):
    x = gc.input("x", ("m", inner), "float16")
    result = gc.gelu((x * 2) @ weight(rng, (inner, columns)) + weight(rng, columns))
    check(result, [{"m": 1}, {"m": 13}, {"m": 19}], rng, "no_allocate")


def test_a_gemv_serves_few_columns_and_weights_that_a_run_makes(tier, rng):
    x, vector = gc.input("x", (3, 70, 64), "bfloat16"), gc.input("v", (3, 64, 2), "bfloat16")
    check(gc.softmax(x) @ vector, [{}], rng, "no_allocate")


@pytest.mark.parametrize(
    ("bits", "scales", "has_zeros"),
    [(4, "bfloat16", False), (4, "float16", False), (4, "float32", True), (8, "float16", False)],
)
def test_a_gemv_decodes_quantized_weights(tier, bits, scales, has_zeros, rng):
    codes = gc.tensor(rng.integers(0, 256, (72, 2304 * bits // 8), "uint8"))
    zeros = gc.tensor(rng.integers(0, 16, (72, 72), "uint8")) if has_zeros else None
    matrix = dequantize(codes, weight(rng, (72, 72), scales), zeros, bits=bits, dtype="bfloat16")
    check(gc.input("x", ("m", 2304), "bfloat16") @ matrix.T, [{"m": 1}, {"m": 11}], rng, "prmt")


def test_an_empty_sum_is_zero(tier):
    x, w = gc.input("x", (70, "k"), "float16"), gc.input("w", ("k", 80), "float16")
    assert set(gc.compile(x @ w + 1, "opencl")(x=np.ones((70, 0)), w=np.ones((0, 80))).ravel()) == {1}


@pytest.mark.parametrize(("width", "causal"), [(64, True), (40, False), (128, True)])
def test_attention_for_few_queries(tier, width, causal, rng):
    q = gc.input("q", (2, "n", width), "bfloat16")
    k, v = (gc.input(name, (1, "m", width), "bfloat16") for name in "kv")
    result = gc.attention(q, k, v, causal=causal) * 2
    check(
        result,
        [{"n": 1, "m": 1}, {"n": 1, "m": 600}, {"n": 19, "m": 19}, {"n": 3, "m": 2100}],
        rng,
        "movmatrix",
    )


def test_attention_for_few_queries_under_a_mask(tier, rng):
    q, k, v = (gc.input(name, (2, 3, "n", 32), "float16") for name in "qkv")
    mask = gc.input("mask", (2, 1, 1, "n")) > -1
    check(gc.attention(q, k, v, mask=mask), [{"n": 16}, {"n": 5}], rng, "movmatrix")


@pytest.mark.parametrize(
    "shape", [x for x in tiling.HOPPER_TILINGS if x.abreast > 1 or x.columns % 64], ids=str
)
def test_tilings_with_operands_that_lie_across_the_sum(shape, only, rng):
    only(shape)
    with emulated(units=2):
        x, y = gc.input("x", ("k", 136), "bfloat16"), gc.input("y", ("k", 328), "bfloat16")
        check(x.T @ y + gc.input("r", (136, 328), "bfloat16"), [{"k": 70}], rng, "wgmma")


def test_gelu_after_a_product_is_right_far_into_its_tails():
    values = np.float16([*np.linspace(-7, 7, 4090), 0, 6e4, -6e4, np.inf, -np.inf, np.nan])
    with emulated(units=2):
        x, w = gc.input("x", (64, 64), "float16"), gc.input("w", (64, 64), "float16")
        program = gc.compile(gc.gelu(x @ w + gc.tensor(values.reshape(64, 64))), "opencl")
        found = program(x=np.zeros((64, 64)), w=np.ones((64, 64))).ravel()
        assert "ex2" in program.explain(source=0)
    expected = [x * math.erfc(-x / math.sqrt(2)) / 2 for x in values.tolist()]
    np.testing.assert_allclose(found.astype(float), expected, rtol=2**-11, atol=1e-6)


@pytest.mark.parametrize("how", ["add", "set"])
def test_a_long_scatter_keeps_its_order_where_indices_repeat(how, rng):
    ids = (rng.random(203) ** 4 * 50).astype("int64")
    rows, expected = rng.standard_normal((203, 3)).astype("float32"), np.ones((400_000, 3), "float32")
    with emulated(units=1):
        places = gc.ones(expected.shape).at[gc.input("ids", ("n",), "int64")]
        found = gc.compile(getattr(places, how)(gc.input("rows", ("n", 3))), "opencl")(ids=ids, rows=rows)
    for at, row in zip(ids, rows):
        expected[at] = expected[at] + row if how == "add" else row
    np.testing.assert_array_equal(found, expected)
