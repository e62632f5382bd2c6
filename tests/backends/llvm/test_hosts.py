"""The tiles of every kind of processor give right results, and compile to vector multiply-adds."""

import dataclasses
import re
from types import SimpleNamespace
from unittest import mock

import gguf
import numpy as np
import pytest
import torch

import graphc as gc
from graphc.backends.llvm import block_microkernels, direct_product, jit, microkernels
from graphc.backends.llvm.device import CpuDevice
from graphc.backends.llvm.host import host_for, this_host
from graphc.backends.llvm.layouts import direct
from graphc.backends.llvm.layouts.blocks import BlockLayout
from graphc.backends.llvm.printer import Printer
from graphc.tensors.attention import attention_after
from graphc.tensors.blocks import FORMATS, decode_blocks
from graphc.tensors.quantized import dequantize, round_to_bytes
from tests.tensors.test_blocks import random_blocks, rounded

HOSTS = {
    "sse2": host_for("x86_64-unknown-linux-gnu", "x86-64", ""),
    "avx2": host_for("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c"),
    "avx512": host_for("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+f16c,+avx512f"),
    "neon": host_for("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}


@pytest.fixture(params=HOSTS)
def tiles(request, monkeypatch):
    host = HOSTS[request.param]
    native_half = host.native_half and this_host().native_half
    has_scalef = host.has_scalef and this_host().has_scalef
    device = CpuDevice(dataclasses.replace(host, native_half=native_half, dots=(), has_scalef=has_scalef))
    monkeypatch.setattr("graphc.program.program.open_device", lambda name: device)


def close(expected, found, tolerance=1e-11):
    return gc.testing.nmse(np.asarray(expected), found) < tolerance


def test_products_are_right_across_every_block_edge(tiles, rng):
    weight = rng.standard_normal((300, 1100), "float32")
    x, a, b = gc.input("x", ("m", 300)), gc.input("a", ("k", "m")), gc.input("b", ("n", "k"))
    program = gc.compile((x @ gc.tensor(weight), a.T @ b.T), threads=3)
    for m, k, n in [(1, 1, 1), (5, 3, 17), (13, 257, 129), (23, 0, 5), (250, 70, 33), (531, 515, 140)]:
        values = {
            name: rng.standard_normal(shape, "float32")
            for name, shape in zip("xab", [(m, 300), (k, m), (n, k)])
        }
        packed, plain = program(values)
        wide = {name: value.astype("float64") for name, value in values.items()}
        assert close(wide["x"] @ weight, packed)
        assert close(wide["a"].T @ wide["b"].T, plain)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q6_K", "IQ4_NL"])
def test_products_with_blocks_are_right_with_each_hosts_instructions(tiles, name, rng, request):
    if name == "IQ4_NL" and "neon" in request.node.name:
        name = "Q5_0"  # Arm's table look-up does not run here
    blocks, x = random_blocks(rng, name, 70, 256)[0], rng.standard_normal((15, 256), "float32")
    blocks[0, 2:18], x[0] = 127 if name == "Q8_0" else 255, 1  # the largest sums
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    found = gc.compile(round_to_bytes(gc.input("x", ("m", 256))) @ decode_blocks(blocks, name).T)(x)
    assert close(rounded(x) @ weights.T.astype("float64"), found)


@pytest.mark.parametrize(
    ("features", "instructions"), [("+neon", ["tbl"]), ("+neon,+dotprod", ["tbl", "sdot"])]
)
def test_arms_kernel_for_blocks_compiles(features, instructions):
    host = host_for("aarch64-unknown-linux-gnu", "generic", features)
    layout = BlockLayout(8, 32, 4, 128, FORMATS["IQ4_NL"].table, gc.float16, False, 0, rounds=True)
    text = Printer(block_microkernels.multiply_tile(host, layout)).text
    assembly = jit.target_machine(host).emit_assembly(jit.parse(text, host))
    assert [name for name in ("tbl", "sdot") if name in assembly] == instructions


@pytest.mark.parametrize("window", [0, 200])
def test_a_query_after_a_past_has_the_bits_that_it_has_among_many(tiles, window, rng):
    q, k = gc.input("q", (2, 4, "n", 24)), gc.input("k", (2, 2, "m", 24))
    y = attention_after(q, k, k, gc.input("past", (2, 1, 1, 1), "int64"), 0.3, window)
    queries, keys = (
        rng.standard_normal((2, 4, 50, 24), "float32"),
        rng.standard_normal((2, 2, 700, 24), "float32"),
    )
    past, program = np.reshape([3, 600], (2, 1, 1, 1)), gc.compile(y)
    whole, behind = program(queries, keys, past), past + np.arange(50)[:, None] - np.arange(700)
    mask = torch.tensor((behind >= 0) & (behind < (window or 700)))
    twins = (torch.tensor(x).double() for x in (queries, keys, keys))
    assert close(
        torch.nn.functional.scaled_dot_product_attention(*twins, mask, scale=0.3, enable_gqa=True), whole
    )
    keys[0, :, 192:] = np.nan  # which no query of that text sees
    for first, count in ((0, 1), (49, 1), (20, 4)):
        own = np.s_[:, :, first : first + count]
        assert np.array_equal(program(queries[own], keys, past + first), whole[own])


def test_attention_is_right_across_every_block_edge(tiles, rng):
    q, k, v = gc.input("q", (2, "n", 24)), gc.input("k", (2, "m", 24)), gc.input("v", (2, "m", 40))
    program = gc.compile(gc.attention(q, k, v, gc.input("mask", ("n", "m"), "bool"), causal=True))
    for n, m in [(1, 1), (1, 200), (17, 33), (300, 401)]:
        values = [rng.standard_normal(shape, "float32") for shape in [(2, n, 24), (2, m, 24), (2, m, 40)]]
        mask = (rng.random((n, m)) < 0.8) | (np.arange(m) == 0)
        visible = torch.tensor(mask & np.tri(n, m, m - n, bool))
        expected = torch.nn.functional.scaled_dot_product_attention(
            *(torch.tensor(x).double() for x in values), visible
        )
        assert close(expected, program(dict(zip("qkv", values)), mask=mask))


@pytest.mark.parametrize("width", [8, 600])
def test_more_queries_than_one_task_holds_stay_within_their_scratch(guarded, rng, width):
    q, k = (rng.standard_normal((rows, width), "float32") for rows in (2 * 2048, 5))
    keys = gc.input("k", k.shape)
    program = gc.compile(gc.attention(gc.input("q", ("n", width)), keys, keys), threads=1)
    wide_q, wide_k = torch.tensor(q).double(), torch.tensor(k).double()
    assert close(torch.nn.functional.scaled_dot_product_attention(wide_q, wide_k, wide_k), program(q=q, k=k))


def test_the_gradients_of_attention_are_right_across_every_block_edge(tiles, rng):
    q, k, v = gc.input("q", (2, "n", 24)), gc.input("k", (2, "m", 24)), gc.input("v", (2, "m", 40))
    y = gc.attention(q, k, v, gc.input("bias", ("n", "m")), causal=True)
    program = gc.compile(gc.grad((y * y).sum(), [q, k, v]))
    assert program.peak_memory(n=4096, m=4096) < 4096 * 4096
    for n, m in [(2, 200), (17, 33), (300, 401), (530, 530)]:
        values = [rng.standard_normal(shape, "float32") for shape in [(2, n, 24), (2, m, 24), (2, m, 40)]]
        bias, twins = (
            rng.standard_normal((n, m), "float32"),
            [torch.tensor(x).double().requires_grad_() for x in values],
        )
        mask = torch.tensor(np.where(np.tri(n, m, m - n, bool), bias, -np.inf)).double()
        torch.nn.functional.scaled_dot_product_attention(*twins, mask).square().sum().backward()
        for twin, found in zip(twins, program(dict(zip("qkv", values)), bias=bias)):
            assert close(twin.grad, found)


def test_a_convolution_into_a_norm_is_right(tiles, rng):
    image, weight = (
        rng.standard_normal((2, 35, 19, 32), "float32"),
        rng.standard_normal((40, 35, 3, 3), "float32"),
    )
    program = gc.compile(gc.layer_norm(gc.conv2d(gc.input("x", ("n", 35, 19, 32)), weight, padding=1)))
    expected = torch.conv2d(torch.tensor(image).double(), torch.tensor(weight).double(), padding=1)
    assert close(torch.layer_norm(expected, (32,)), program(x=image))


def test_float16_converts_exactly_both_ways(tiles, rng):
    halves = np.arange(2**16, dtype="uint16").view("float16")
    with np.errstate(all="ignore"):
        midpoints = (halves[:-1].astype("float32") + halves[1:]) / 2
        floats = np.concatenate([midpoints, rng.integers(0, 2**32, 2**16, "uint32").view("float32")])
        expected = halves.astype("float32"), floats.astype("float16")
    outputs = gc.input("h", ("n",), "float16").astype("float32"), gc.input("f", ("m",)).astype("float16")
    for wanted, found in zip(expected, gc.compile(outputs)(h=halves, f=floats)):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("name", "multiply_add"),
    [("avx2", r"vfmadd\w+ps.*ymm"), ("avx512", r"vfmadd\w+ps.*zmm"), ("neon", r"fmla.*\.4s")],
)
@pytest.mark.parametrize("left", [microkernels.Strides(None, 1, 32), microkernels.Indirection(296, 32)])
def test_the_inner_loop_is_vector_multiply_adds_without_spills(name, multiply_add, left):
    host = HOSTS[name]
    microkernel = microkernels.multiply_tile(
        host, gc.float32, left if host.has_row_pointers else microkernels.Strides(304, 1, 32)
    )
    assembly = jit.target_machine(host).emit_assembly(jit.parse(Printer(microkernel).text, host))
    hottest = max(re.split(r"\n\.LBB", assembly), key=lambda block: len(re.findall(multiply_add, block)))
    lines = hottest.splitlines()
    products = [at for at, line in enumerate(lines) if re.search(multiply_add, line)]
    assert len(products) == (4 if host.is_x86 else 1) * host.tile_rows * host.tile_vectors
    assert not [
        line
        for line in lines[products[0] : products[-1]]
        if re.search(r"[yz]mm.*%rsp|%rsp.*[yz]mm|q\d.*\[sp", line)
    ]


@pytest.mark.parametrize(
    ("bits", "group", "groups", "has_zeros"), [(8, 304, 1, False), (4, 32, 9, False), (4, 512, 2, True)]
)
def test_quantized_products_are_right_and_a_row_does_not_depend_on_the_others(
    tiles, rng, bits, group, groups, has_zeros
):
    size, codes = group * groups - 8, rng.integers(0, 2**bits, (531, groups, group), "uint8")
    scales = rng.standard_normal((531, groups), "float32")
    zeros = rng.integers(0, 2**bits, scales.shape, "uint8") if has_zeros else None
    weight = (codes - (zeros[..., None] if has_zeros else 2 ** (bits - 1)) * 1.0) * scales[..., None]
    stored = (codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4).reshape(531, -1)
    y = gc.input("x", ("m", size)) @ dequantize(stored, scales, zeros, bits=bits, size=size).T
    program, x = gc.compile(y, threads=2), rng.standard_normal((301, size), "float32")
    assert program.peak_memory(m=1) == 531 * 4
    whole = program(x=x)
    assert close(x @ weight.reshape(531, -1)[:, :size].T, whole)
    for rows in (1, 2, 7):
        np.testing.assert_array_equal(program(x=x[:rows]), whole[:rows])


def test_query_heads_that_share_keys_are_right_and_one_query_has_the_bits_of_many(tiles, rng):
    q, k = gc.input("q", (6, "n", 24)), gc.input("k", (2, "m", 24))
    program = gc.compile(gc.attention(q, k, k, gc.input("bias", (6, 1, "m")), causal=True))
    q, k, bias = (rng.standard_normal(shape, "float32") for shape in [(6, 99, 24), (2, 230, 24), (6, 1, 230)])
    wide_q, wide_k = torch.tensor(q).double(), torch.tensor(k).double().repeat_interleave(3, 0)
    mask = torch.tensor(np.where(np.tri(99, 230, 131, bool), bias, -np.inf)).double()
    whole = program(q=q, k=k, bias=bias)
    assert close(torch.nn.functional.scaled_dot_product_attention(wide_q, wide_k, wide_k, mask), whole)
    np.testing.assert_array_equal(program(q=q[:, -1:], k=k, bias=bias), whole[:, -1:])


@pytest.fixture
def guarded(monkeypatch):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)


def test_rows_that_fill_half_vectors_are_packed_within_their_buffer(tiles, guarded, rng):
    x, weight = rng.standard_normal((5, 8, 70), "float32"), rng.standard_normal((5, 3), "float32")
    program = gc.compile(gc.input("x", (5, 8, "n")).reshape(5, -1).T @ weight, threads=2)
    assert close(x.reshape(5, -1).T.astype("float64") @ weight, program(x=x))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
@pytest.mark.parametrize("width", [2, 23, "w"])
def test_joined_rows_touch_nothing_beyond_their_ends(tiles, guarded, rng, dtype, width):
    def joined(lib, x):
        padded = lib.pad(x, [(0, 0), (1, 2), (3, 1)], constant_values=5)
        return [padded, lib.roll(x, 1, -1) + x, lib.concat([-x, x[..., ::-1], x[..., 1:]], axis=-1)]

    program = gc.compile(joined(gc, gc.input("x", ("n", 7, width), dtype)))
    for length in (2, 17, 47) if width == "w" else (width,):
        x = rng.integers(-50, 50, (40, 7, length)).astype(dtype)
        for found, expected in zip(program(x), joined(np, x), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_transposes_and_column_sums_are_right_across_every_block_edge(tiles, guarded, rng):
    x, y = gc.input("x", (2, "m", "n")), gc.input("y", (2, "n", "m"), "float16")
    program = gc.compile((x.mT + y, y.mT, x.sum(1), (x[0] > 2).any(0)), threads=2)
    for m, n in [(0, 3), (1, 1), (9, 2100), (130, 67)]:
        x, y = rng.standard_normal((2, m, n), "float32"), rng.standard_normal((2, n, m)).astype("float16")
        x = np.round(x * 256) / 256  # so that sums are exact
        added, transposed, sums, found = program(x=x, y=y)
        np.testing.assert_array_equal(added, x.mT + y)
        np.testing.assert_array_equal(transposed, y.mT)
        np.testing.assert_array_equal(sums, x.sum(1, "float64").astype("float32"))
        np.testing.assert_array_equal(found, (x[0] > 2).any(0))


@pytest.mark.parametrize(("channels", "taps", "stride"), [(40, 3, 1), (64, 7, 2)])
def test_depthwise_convolutions_are_right_at_their_borders(tiles, guarded, rng, channels, taps, stride):
    image = rng.standard_normal((2, 9, 10, channels), "float32")
    weight, options = (
        rng.standard_normal((channels, 1, taps, taps), "float32"),
        (stride, taps // 2, 1, channels),
    )
    y = gc.conv2d(gc.input("x", ("n", "h", "w", channels)).moveaxis(3, 1), weight, None, *options)
    wide = torch.tensor(image).double().movedim(3, 1), torch.tensor(weight).double()
    assert close(torch.conv2d(*wide, None, *options).movedim(1, 3), gc.compile(y.moveaxis(1, 3))(x=image))


@pytest.mark.parametrize(
    ("channels", "taps", "stride", "dilation", "groups"),
    [(9, 3, 1, 1, 1), (96, 3, 2, 1, 1), (80, 2, 1, 2, 2), (512, 1, 2, 1, 1), (33, 3, 1, 1, 1)],
)
def test_windows_are_right_at_their_borders_whether_packed_or_not(
    guarded, rng, channels, taps, stride, dilation, groups
):
    weight = rng.integers(-3, 4, (42, channels // groups, taps, taps)).astype("float32")
    options = stride, taps // 2, dilation, groups
    image = gc.input("x", ("n", "h", "w", channels))
    image = image.cumsum(-1).moveaxis(3, 1)  # stored with its channels last, and not padded beforehand
    program = gc.compile(gc.conv2d(image, weight, None, *options), threads=3)
    for shape in [(1, 1, 1), (2, 3, 5), (3, 13, 16)]:
        x = rng.integers(-1, 2, (*shape, channels)).astype("float32")
        expected = torch.conv2d(
            torch.tensor(x.cumsum(-1)).movedim(3, 1), torch.tensor(weight), None, *options
        )
        np.testing.assert_array_equal(program(x=x), expected)


@pytest.mark.parametrize(("k_size", "dtype"), [(24, "float32"), (7, "float64"), (6, "int32")])
def test_shallow_products_are_right_and_a_row_does_not_depend_on_the_others(
    tiles, guarded, rng, k_size, dtype
):
    x, weight, z = (
        (rng.standard_normal(shape) * 9).astype(dtype) for shape in [(301, k_size), (k_size, 72), (301, 72)]
    )
    left, added = gc.input("x", ("m", k_size), dtype), gc.input("z", ("m", 72), dtype)
    program = gc.compile(
        (gc.relu(left @ weight + added), left @ gc.input("w", (k_size, "n"), dtype)), threads=2
    )
    whole, plain = program(x=x, z=z, w=weight)
    assert close(np.maximum(x.astype("float64") @ weight + z, 0), whole)
    assert close(x.astype("float64") @ weight, plain)
    for rows in (1, 6, 7, 10, 12, 13, 27):
        for found, wanted in zip(program(x=x[:rows], z=z[:rows], w=weight), (whole, plain)):
            np.testing.assert_array_equal(found, wanted[:rows])


@pytest.mark.parametrize("width", ["w", 6, 7])
def test_neighbours_in_a_pool_are_right_and_update_their_totals_once(guarded, rng, width):
    shape = 2, 4, 7 if width == "w" else width, 72
    x, totals = rng.standard_normal(shape, "float32"), gc.tensor(np.ones(shape, "float32"))
    x[0, 1, 2, 3] = np.nan
    pooled = gc.max_pool2d(gc.input("x", (2, 4, width, 72)).moveaxis(3, 1), 3, 1, 1).moveaxis(1, 3)
    expected = torch.max_pool2d(torch.tensor(x).movedim(3, 1), 3, 1, 1).movedim(1, 3).numpy()
    np.testing.assert_array_equal(gc.compile(pooled)(x=x), expected)
    if width != "w":
        gc.compile((), updates={totals: totals + pooled})(x=x)
        np.testing.assert_array_equal(totals.numpy(), 1 + expected)


@pytest.mark.parametrize(("channels", "dtype"), [(2, "bool"), (3, "uint8"), (3, "float16"), (4, "float64")])
def test_planes_are_woven_into_pixels(guarded, rng, channels, dtype):
    planes, margins = gc.input("x", (channels, "h", "w"), dtype), [(1, 0), (2, 1), (0, 0)]
    program = gc.compile((planes.moveaxis(0, 2), gc.pad(planes.moveaxis(0, 2), margins)), threads=2)
    for shape in [(0, 5), (1, 1), (3, 16), (150, 333)]:
        x = rng.integers(0, 3, (channels, *shape)).astype(dtype)
        plain, padded = program(x=x)
        np.testing.assert_array_equal(plain, np.moveaxis(x, 0, 2))
        np.testing.assert_array_equal(padded, np.pad(np.moveaxis(x, 0, 2), margins))


@pytest.mark.parametrize("bound", [0.0, -0.0, 6.0, -np.inf, np.nan])
@pytest.mark.parametrize("pick", [gc.maximum, gc.minimum])
def test_a_constant_bound_gives_the_bits_of_one_that_is_read(pick, bound):
    x, other = gc.input("x", (8,)), gc.input("other", ())
    values = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 6, 7, -1], "float32")
    fixed, read = gc.compile((pick(x, bound), pick(x, other)))(x=values, other=np.float32(bound))
    assert fixed.tobytes() == read.tobytes()


def test_padding_that_meets_an_infinite_weight_gives_nan():
    weight = np.ones((2, 16, 3, 3), "float32")
    weight[0, 0, 0, 0] = np.inf
    image = gc.input("x", (1, 4, 4, 16)).cumsum(-1).moveaxis(3, 1)
    found = gc.compile(gc.conv2d(image, weight, padding=1))(x=np.ones((1, 4, 4, 16), "float32"))
    assert np.isnan(found[0, 0, 0]).all() and np.isposinf(found[0, 0, 1:, 1:]).all()
    assert np.isfinite(found[0, 1]).all()


def test_threads_that_trade_pieces_of_a_block_each_pack_its_rows(tiles, rng):
    x, weight = (rng.integers(-3, 4, shape).astype("float32") for shape in [(200, 700), (200, 900)])
    program = gc.compile(gc.input("x", (200, "m")).T @ weight, threads=5)
    for rows in (700, 650, 700, 99) * 5:
        x = np.roll(x, 1)  # so that rows left over from the last run are wrong
        np.testing.assert_array_equal(program(x=x[:, :rows]), x[:, :rows].T @ weight)


def test_windows_have_the_same_bits_whoever_takes_their_pieces_and_whatever_the_batch(rng):
    weight, x = (rng.standard_normal(shape, "float32") for shape in [(600, 32, 3, 3), (5, 13, 9, 32)])
    y = gc.conv2d(gc.input("x", ("n", 13, 9, 32)).cumsum(-1).moveaxis(3, 1), weight, padding=1)
    whole, shared = gc.compile(y, threads=1)(x=x), gc.compile(y, threads=5)
    for first in (0, 1, 4, 2) * 3:
        np.testing.assert_array_equal(shared(x=x[first:]), whole[first:])


def test_a_softmax_is_right_whether_or_not_its_exponentials_are_kept(guarded, rng):
    program = gc.compile(gc.softmax(gc.input("x", ("m", "n"))))
    for n in (5, 2**15, 2**15 + 3):
        x = rng.standard_normal((3, n), "float32")
        assert close(torch.tensor(x).double().softmax(-1), program(x=x))


def test_rows_that_are_summed_side_by_side_update_their_totals_once(guarded, rng):
    x, totals = rng.integers(-9, 9, (13, 4100)).astype("float32"), gc.tensor(np.ones(13, "float32"))
    gc.compile((), updates={totals: totals + gc.input("x", (13, "n")).sum(1)}, threads=2)(x=x)
    np.testing.assert_array_equal(totals.numpy(), 1 + x.sum(1))


def test_a_gemv_keeps_the_sums_of_neighbouring_runs_of_columns_apart(tiles, guarded, rng):
    columns = gc.input("b", (3, 20, "n")).transpose(1, 0, 2).reshape(20, -1) + 1
    program = gc.compile(gc.input("a", ("m", 20)) @ columns)
    for n in (1, 21, 700):
        a, b = rng.standard_normal((2, 20), "float32"), rng.standard_normal((3, 20, n), "float32")
        both = program(a=a, b=b)
        assert close(a.astype("float64") @ (np.hstack(b) + 1), both)
        np.testing.assert_array_equal(program(a=a[:1], b=b), both[:1])


@pytest.mark.parametrize(("m", "k", "n"), [(1, 3, 300_001), (1, 74_000, 33), (290, 300, 1100)])
def test_products_too_large_for_one_task_stay_within_their_scratch(guarded, rng, m, k, n):
    a, b = (rng.integers(-3, 4, shape, "int8").astype("float32") for shape in [(m, k), (k, n)])
    left = gc.input("a", ("m", "k"))
    program = gc.compile((left @ gc.input("b", ("k", "n")), left @ gc.input("c", ("n", "k")).T), threads=1)
    for found in program(a=a, b=b, c=b.T):
        np.testing.assert_array_equal(found, a @ b)


@pytest.mark.parametrize(
    ("words", "instructions"),
    [
        ({16: 0x8FB, 26: 0}, []),
        ({16: 0x8FB | 1 << 20, 26: 0}, ["sdot"]),
        ({16: 0xECFFFFFB, 26: 0x7F877FFF}, ["sdot", "bfdot"]),  # as QEMU's "max" processor gives them
    ],
)
def test_arms_dot_products_come_from_the_kernels_capability_words(monkeypatch, words, instructions):
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(getauxval=lambda entry: words[entry]))
    monkeypatch.setattr(
        "llvmlite.binding.get_host_cpu_features", lambda: SimpleNamespace(flatten=lambda: "+neon,-sve")
    )
    assert [dots.instruction.split(".")[2] for dots in this_host.__wrapped__().dots] == instructions


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((2, 6, 9, 45), (4, 3, 3, 3), {"padding": 1, "groups": 2}),
        ((1, 40, 7, 64), (29, 40, 3, 3), {"padding": 2, "dilation": 2}),  # its last rows overlap
        ((3, 5, 4, 61), (13, 5, 1, 4), {"stride": 2}),
        ((2, 8, 3, 300), (2, 8, 1, 1), {}),
        ((3, 4, 9, 12), (22, 2, 3, 3), {"stride": 2, "padding": 1, "groups": 2}),
        ((2, 8, 11, 13), (40, 4, 1, 1), {"stride": (3, 2), "groups": 2, "padding": 1}),
        ((1, 3, 8, 130), (3, 1, 7, 7), {"padding": 3, "groups": 3}),
        ((2, 3, 17, 70), (3, 1, 7, 7), {"padding": 3, "groups": 3, "stride": 2}),
        ((1, 2, 12, 67), (2, 1, 3, 3), {"groups": 2, "stride": 2}),
    ],
)
def test_convolutions_along_an_images_rows_and_their_gradients(
    tiles, shape, weight, options, rng, monkeypatch
):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)
    arrays = [rng.standard_normal(own, "float32") for own in (shape, weight)]
    x, w = gc.input("x", ("n", *shape[1:])), gc.input("w", weight)
    y = gc.conv2d(x, w, **options)
    found = gc.compile([y, *gc.grad((y * y).sum(), [x, w])], threads=3)(*arrays)
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    exact = torch.conv2d(*leaves, **options)
    assert all(map(close, [exact.detach(), *torch.autograd.grad((exact * exact).sum(), leaves)], found))


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((2, 3, 30, 29), (70, 3, 5, 5), {"dilation": 3}),
        ((1, 4, 9, 12, 11), (88, 2, 3, 3, 3), {"padding": 1, "dilation": 2, "groups": 2}),
    ],
)
def test_convolutions_whose_short_rows_are_joined_by_a_copy_for_each_tap(
    tiles, shape, weight, options, rng, monkeypatch
):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)
    joining = mock.Mock(wraps=direct._without_margins)
    monkeypatch.setattr(direct, "_without_margins", joining)
    x, w = (rng.standard_normal(own, "float32") for own in (shape, weight))
    name = f"conv{x.ndim - 2}d"
    y = getattr(gc, name)(gc.input("x", shape), gc.tensor(w), **options)
    exact = getattr(torch, name)(torch.tensor(x).double(), torch.tensor(w).double(), **options)
    assert close(exact, gc.compile(y, threads=3)(x))
    assert joining.called


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((2, 40, 9, 37), (40, 23, 2, 2), {}),  # its rows are joined, and its last tile overlaps
        ((1, 6, 5, 70), (6, 7, 4, 4), {"padding": 2, "groups": 2}),
        ((3, 17, 301), (17, 19, 2), {}),
    ],
)
def test_two_phases_of_a_transposed_convolution_are_stored_together(
    tiles, shape, weight, options, rng, monkeypatch
):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)
    found, find = [], direct_product._woven_epilogue
    monkeypatch.setattr(direct_product, "_woven_epilogue", lambda x: found.append(find(x)) or found[-1])
    x, w = (rng.standard_normal(own, "float32") for own in (shape, weight))
    name, options = f"conv_transpose{x.ndim - 2}d", {"stride": 2, **options}
    exact = getattr(torch, name)(torch.tensor(x).double(), torch.tensor(w).double(), **options)
    skip = rng.standard_normal(exact.shape, "float32")
    y = getattr(gc, name)(gc.input("x", ("n", *shape[1:])), gc.tensor(w), **options)
    assert close(
        exact.relu() + torch.tensor(skip), gc.compile(y.relu() + gc.input("s", y.shape))(x=x, s=skip)
    )
    assert any(found)


def test_amds_processors_get_no_instruction_that_lacks_an_avx_form():
    host = host_for("x86_64-unknown-linux-gnu", "znver3", "+avx,+avx2,+sse4a")
    lanes = "i32 0, i32 8, i32 2, i32 3" + ", i32 poison" * 4
    text = f"""define <8 x i16> @insert(<8 x i16> %a, <8 x i16> %b) {{
      %both = shufflevector <8 x i16> %a, <8 x i16> %b, <8 x i32> <{lanes}>
      ret <8 x i16> %both
    }}"""

    def assembly(host):
        return jit.target_machine(host).emit_assembly(jit.parse(text, host))

    assert host.is_amd and "insertq" not in assembly(host)
    assert "insertq" in assembly(dataclasses.replace(host, features="+avx,+avx2,+sse4a"))


@pytest.mark.parametrize("stride", [1, 2])
def test_padded_planes_are_pooled_right(tiles, guarded, rng, stride):
    x = rng.standard_normal((2, 3, 28, 27), "float32")
    x[0, 1, 5, 0] = np.nan
    found = gc.compile(gc.max_pool2d(gc.input("x", x.shape), 3, stride, 1))(x)
    np.testing.assert_array_equal(found, torch.max_pool2d(torch.tensor(x), 3, stride, 1))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32"])
def test_running_sums_are_right_across_every_block_edge(tiles, guarded, rng, dtype):
    x = gc.input("x", ("m", "n"), dtype)
    program = gc.compile((x.cumsum(1), x[:, ::-1].cumsum(1) * x), threads=2)
    for shape in [(1, 0), (1, 700), (4, 256), (7, 33), (301, 259)]:
        x = rng.integers(-1, 2, shape).astype(dtype)
        forwards, backwards = program(x)
        np.testing.assert_array_equal(forwards, x.cumsum(1))
        np.testing.assert_array_equal(backwards, x[:, ::-1].cumsum(1) * x)
