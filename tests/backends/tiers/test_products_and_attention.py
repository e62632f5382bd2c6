"""Products and attention at sizes that fill tensor cores, on every tier that the OpenCL device has."""

import dataclasses
import functools
from unittest import mock

import numpy as np
import pytest
import torch

import graphc as gc
from graphc.backends import open_device
from graphc.backends.opencl.routines import RoutineBuilder
from graphc.runtime.compilation import compiled
from graphc.tensors.attention import attention_after
from graphc.tensors.blocks import FORMATS, decode_blocks
from graphc.tensors.quantized import dequantize
from tests.slow import WITH_SLOW_CASES
from tests.tensors.test_blocks import random_blocks

DTYPES = ["float16", "bfloat16", "float32"]
pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning:graphc"
)  # a refused tier must not pass as tested


def pytest_generate_tests(metafunc):
    names = [tier.name for tier in open_device("opencl").routines.tiers]
    metafunc.parametrize(
        "tier", names, ids=[f"opencl-{name}" for name in names], indirect=True, scope="module"
    )


@pytest.fixture(scope="module")
def tier(request):
    device = open_device("opencl")
    tiers = device.routines.tiers
    forced = RoutineBuilder(device.compiler, tiers[[tier.name for tier in tiers].index(request.param) :])
    compiled.cache_clear()
    with (
        mock.patch.object(device, "forced_tier", request.param),
        mock.patch.object(device, "routines", forced),
    ):
        yield request.param
    compiled.cache_clear()


def check(outputs, sizes, rng, tolerance=1):
    """Each output against the reference device, at each size from one compile."""
    program, reference = gc.compile(outputs, "opencl"), gc.compile(outputs, "reference", optimize=False)
    leaves = [leaf for leaf in program._runner.trace.leaves if leaf["storage"].name]
    for dims in sizes:
        values = {}
        for leaf in leaves:
            drawn = rng.standard_normal([dims.get(str(size), size) for size in leaf.shape])
            values[leaf["storage"].name] = drawn > -0.8 if leaf.dtype == gc.bool else drawn
        gc.manual_seed(0)
        found = program(values)
        gc.manual_seed(0)
        for name, expected in reference(values).items():
            allowed = gc.testing.tolerance(expected.dtype) * tolerance
            assert gc.testing.nmse(expected, found[name]) <= allowed, (name, dims)
    return program


def test_fast_math_multiplies_float32_in_one_pass_of_tf32(tier, rng):
    """Small whole numbers are exact in it."""
    a, b, c = gc.input("a", ("m", "k")), gc.input("b", ("n", "k")), gc.input("c", (2, "k", 72))
    program = gc.compile((a @ b.T, (a + 1) @ c), "opencl", math="fast")
    sources = [program.explain(source=launch) for launch in range(program.stats.kernels)]
    assert all((".tf32.tf32" in source) == (tier != "portable") for source in sources)
    for m, k, n in [(130, 96, 70), (5, 37, 9), (3, 1100, 20)]:
        a, b, c = (rng.integers(-9, 9, shape).astype("float32") for shape in [(m, k), (n, k), (2, k, 72)])
        for found, expected in zip(program(a=a, b=b, c=c), (a @ b.T, (a + 1) @ c)):
            np.testing.assert_array_equal(found, expected)
    a, b = (rng.standard_normal(x.shape, "float32") for x in (a, b))
    assert gc.testing.nmse(a.astype("float64") @ b.T, program(a=a, b=b, c=c)[0]) < 2e-7


def uses_tensor_cores(program):
    return any("mma" in program.explain(source=launch) for launch in range(program.stats.kernels))


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_with_any_layout_size_and_tail(tier, dtype, rng):
    given = functools.partial(gc.input, dtype=dtype)
    x, image = given("x", ("m", 136)), given("image", (2, 8, "n", 9))
    outputs = {
        "tail": gc.gelu(x @ given("w", (264, 136)).T / 12 + given("bias", (264,)), "tanh")
        + given("skip", ("m", 264)),
        "ragged": given("a", (2, "k", "m")).mT @ given("b", (1, "k", "n")),
        "convolution": gc.conv2d(image, given("filters", (24, 8, 3, 3)), padding=1),
    }
    sizes = [(1, 1, 1), (0, 3, 5), (5, 0, 3), (128, 64, 128), (77, 131, 259), (392, 200, 16)]
    program = check(outputs, [dict(zip("mkn", size)) for size in sizes], rng)
    assert uses_tensor_cores(program) == (tier != "portable")


@pytest.mark.parametrize(
    ("dtype", "width"), [("float16", 64), ("float32", 40), *[("bfloat16", 128)] * WITH_SLOW_CASES]
)
def test_attention_with_masks_and_shared_heads(tier, dtype, width, rng):
    given = functools.partial(gc.input, dtype=dtype)
    q, k, v = (
        given("q", (2, "n", 4, width)).swapaxes(1, 2),
        given("k", (2, 2, "m", width)),
        given("v", (2, 2, "m", width)),
    )
    outputs = {
        "causal": gc.attention(q, k, v, causal=True).swapaxes(1, 2),
        "masked": gc.attention(q, k, v, gc.input("mask", (2, 1, "n", "m"), "bool")),
    }
    sizes = [(1, 1), (3, 0), (1, 300), (192, 128), (333, 333), (270, 35), (70, 515)]
    program = check(outputs, [dict(zip("nm", size)) for size in sizes], rng)
    assert uses_tensor_cores(program) == (tier != "portable")


@pytest.mark.parametrize(("dtype", "width"), [("float32", 24), *[("bfloat16", 64)] * WITH_SLOW_CASES])
def test_the_gradients_of_attention(tier, dtype, width, rng):
    q, g = (gc.input(name, (3, "n", width), dtype) for name in "qg")
    k, v = (gc.input(name, (3, "m", width), dtype) for name in "kv")
    y = gc.attention(q, k, v, gc.input("mask", ("m",), "bool"), causal=True)
    gradients = dict(zip("qkv", gc.grad((y * g).sum(), [q, k, v])))
    sizes = [(2, 9), (128, 128), (333, 333), (270, 35), (70, 515)]
    program = check(gradients, [dict(zip("nm", size)) for size in sizes], rng)
    assert program.peak_memory(n=4096, m=4096) < 4096 * 4096


def test_attention_with_dropout(tier, rng):
    q, k, v, g = (gc.input(name, (2, "n", 64), "float16") for name in "qkvg")
    y = gc.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True)
    outputs = dict(zip("yqkv", [y, *gc.grad((y * g).sum(), [q, k, v])]))
    assert check(outputs, [{"n": 150}], rng).peak_memory(n=4096) < 4096 * 4096


def test_a_float16_gradient_of_few_queries_is_stored_whole(tier, rng):
    q, k, v, g = (gc.input(name, (4, "n", 32), "float16") for name in "qkvg")
    check({"q": gc.grad((gc.attention(q, k, v, causal=True) * g).sum(), q)}, [{"n": 19}], rng)


@pytest.fixture
def eight_units(monkeypatch):
    """So few that small work fills them, and enough that keys are split among them."""
    device = open_device("opencl")
    monkeypatch.setattr(device, "hardware", dataclasses.replace(device.hardware, units=8))


def splits_keys(program):
    return any(program.explain(source=at).count("kernel __") > 1 for at in range(program.stats.kernels))


@pytest.mark.parametrize("form", ["masked", "plain", "gradient"])
def test_attention_with_its_keys_split_among_work_groups(tier, eight_units, form, rng):
    """Three heads of 400 queries leave a last round that is not full. The mask hides whole parts and rows."""
    width, dtype = (22, "float32") if form == "masked" else (64, "float16")
    queries = 2 if tier == "portable" or form == "masked" else 400
    q, k, v = (gc.tensor(rng.standard_normal((3, n, width)), dtype) for n in (queries, 2100, 2100))
    if form == "masked":
        mask = (np.arange(2100) > 1200) & (np.arange(queries)[:, None] != 1)
        y = gc.attention(q, k, v, mask, causal=True) + q
    else:
        y = gc.attention(q, k, v)
    (y,) = gc.grad(y.sum(), [v]) if form == "gradient" else (y,)
    assert splits_keys(check({"y": y}, [{}], rng))


def test_memory_counts_the_workspace_of_split_keys(tier, eight_units):
    query, keys = gc.input("query", (1, 1, 64), "float16"), gc.input("keys", (1, "n", 64), "float16")
    program = gc.compile(gc.attention(query, keys, keys), "opencl")
    assert program.memory(n=100_000).workspaces > program.memory(n=4).workspaces


def test_attention_whose_largest_score_keeps_moving(tier, rng):
    """Each query's scores climb or fall along the keys at a rate of its own, from above or below 0."""
    q, k, v = (rng.standard_normal((2, n, 64)) for n in (40, 900, 900))
    q[..., 0], k[..., 0] = np.linspace(-8, 8, 40), np.linspace(-30, 30, 900)
    q[1, :, 1], k[1, :, 1] = -40, 40
    check({"y": gc.attention(*(gc.tensor(x, "float16") for x in (q, k, v)))}, [{}], rng)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_few_rows_by_quantized_weights_which_stay_small(tier, bits, rng):
    codes = gc.tensor(rng.integers(0, 256, (72, 160 * bits // 8), dtype="uint8"))
    weights = dequantize(codes, gc.tensor(rng.random((72, 5), "float32")), bits=bits)
    program = check({"y": gc.input("x", (2, 160)) @ weights.T}, [{}], rng)
    assert program.stats.kernels == 1


@pytest.mark.parametrize("name", FORMATS)
def test_rows_by_weights_in_blocks_which_stay_small(tier, name, rng):
    blocks = gc.tensor(random_blocks(rng, name, 72, 512)[0])
    y = gc.input("x", (3, 512), "float16") @ decode_blocks(blocks, name, "float16").T
    program = check({"y": y}, [{}], rng)
    assert program.stats.kernels == 1 and uses_tensor_cores(program) == (tier != "portable")
    assert program.memory().weights < 2.1 * blocks.size


def test_many_rows_by_blocks_and_rows_that_pick_theirs(tier, rng):
    blocks, x = gc.tensor(random_blocks(rng, "Q4_K", 3, 72, 256)[0]), gc.input("x", (140, 256), "bfloat16")
    picks = gc.input("picks", (2,), "int64").set([2, 0])
    picked = x[:2, None] @ decode_blocks(blocks[picks], "Q4_K", "bfloat16").mT
    values = {"x": rng.standard_normal(x.shape)}
    for y in (picked, x @ decode_blocks(blocks[1], "Q4_K", "bfloat16").T):
        program = gc.compile(y, "opencl")
        assert gc.testing.nmse(gc.compile(y, "reference")(values), program(values)) < 1e-4
        assert program.peak_memory() < 2 * y.size + 99


def test_attention_survives_huge_scores(tier, rng):
    q, k, v = (gc.tensor(rng.standard_normal((2, 150, 64)) * scale, "bfloat16") for scale in (1e7, 1e7, 1))
    y = gc.attention(q, k, v)
    assert gc.testing.nmse(y.numpy(device="reference"), y.numpy(device="opencl")) < 1e-4


@pytest.fixture(scope="module")
def product(tier):
    return gc.compile(gc.input("a", ("m", "k")) @ gc.input("b", ("k", "n")), "opencl")


@pytest.mark.parametrize("scale", [1, 1e-20, 1e15])
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("depth", [64, 4096])
def test_a_float32_product_is_as_accurate_as_pytorchs(tier, product, scale, positive, depth, rng):
    draw = rng.random if positive else rng.standard_normal
    a, b = draw((96, depth), "float32") * np.float32(scale), draw((depth, 80), "float32")
    exact = a.astype("float64") @ b
    place = "cuda" if torch.cuda.is_available() else "cpu"
    theirs = (torch.tensor(a, device=place) @ torch.tensor(b, device=place)).cpu().numpy()
    allowed = gc.testing.tolerance("float32") if tier == "portable" else 4**2 * gc.testing.nmse(exact, theirs)
    assert gc.testing.nmse(exact, product(a=a, b=b)) <= allowed


def test_a_float32_product_keeps_infinities_and_nan(product):
    values = np.array(
        [np.inf, -np.inf, np.nan, 0, 1, -1 - 2**-12, 1 - 2**-20, 3.4028235e38, 1e-30], "float32"
    )
    a, b = np.pad(values[:, None], ((0, 0), (0, 70))), np.pad(values[None], ((0, 70), (0, 0)))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(product(a=a, b=b), values[:, None] * values, rtol=1e-6)


@pytest.mark.parametrize("window", [0, 70])
def test_attention_after_a_past_that_differs_from_text_to_text(tier, window, rng):
    q, k, v = (
        gc.input(name, (3, heads, size, 64), "float16") for name, heads, size in zip("qkv", (4, 2, 2), "nmm")
    )
    past = gc.input("past", (3, 1, 1, 1), "int64")
    y = attention_after(q, k, v, past, 0.125, window)
    program, reference = gc.compile(y, "opencl"), gc.compile(y, "reference", optimize=False)
    for n, m, pasts in [(1, 1200, [-1, 1100, 600]), (150, 400, [0, 250, 77]), (2, 9, [2**40, -(2**40), 8])]:
        values = [rng.standard_normal((3, heads, size, 64)) for heads, size in zip((4, 2, 2), (n, m, m))]
        values.append(np.reshape(pasts, past.shape))
        assert gc.testing.nmse(reference(*values), program(*values)) < 1e-6, (n, m)
