"""Products of narrow numbers. Instructions that this processor lacks are spelt out, and cross-compiled."""

import dataclasses
import re

import numpy as np
import pytest
import torch

import graphc as gc
from graphc.backends.llvm import amx, jit, microkernels
from graphc.backends.llvm.device import CpuDevice
from graphc.backends.llvm.host import host_for, this_host
from graphc.backends.llvm.layouts.dots import DotProduct
from graphc.backends.llvm.printer import Printer
from graphc.codegen.builder import Builder

X86, AVX512 = "x86_64-unknown-linux-gnu", "+avx,+avx2,+fma,+avx512f,+avx512bw"
HOSTS = {
    "avx2": host_for(X86, "haswell", "+avx,+avx2,+fma"),
    "avxvnni": host_for(X86, "alderlake", "+avx,+avx2,+fma,+avxvnni"),
    "avx512": host_for(X86, "znver4", AVX512 + ",+avx512vnni,+avx512bf16"),
    "amx": host_for(X86, "sapphirerapids", AVX512 + ",+amx-tile,+amx-int8,+amx-bf16"),
    "neon": host_for("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+dotprod,+bf16"),
}
SPELT_OUT = [
    (
        DotProduct(gc.uint8, gc.int8, "spelt_out_bytes"),
        DotProduct(gc.bfloat16, gc.bfloat16, "spelt_out_halves"),
    ),
    (DotProduct(gc.int8, gc.int8, "spelt_out_signed"),),
]
MATRIX_UNIT = tuple(dataclasses.replace(dots, words_at_once=amx.SIDE) for dots in SPELT_OUT[0])
# Each instruction that this processor has, with those that it would fall back to.
NATIVE = [this_host().dots[first:] for first in range(len(this_host().dots))]


def spelt_out(k, dots, a, b, total):
    bits = 8 * dots.left.itemsize

    def part(word, dtype, at):
        if dtype == gc.bfloat16:
            return k.bitcast(word >> at << 16, gc.float32)
        top = k.bitcast(word << 32 - bits - at, gc.int32 if dtype.kind == "i" else gc.uint32)
        return k.bitcast(top >> 32 - bits, gc.int32)

    for at in range(0, 32, bits):
        total = total + part(a, dots.left, at) * part(b, dots.right, at)
    return total


def spelt_out_tile(instruction, a_row, c_row):
    """Reads and writes all that the matrix unit would, whatever the tile's height."""
    (dots,) = (dots for dots in MATRIX_UNIT if dots.instruction == instruction)
    k, side = Builder(f"{instruction}_tile_{a_row}_{c_row}"), 2 * amx.SIDE
    total_dtype = gc.float32 if dots.left == gc.bfloat16 else gc.int32
    a, b, c = (k.parameter(dtype, pointer=True) for dtype in (gc.uint32, gc.uint32, total_dtype))
    k_size, add, *_ = [k.parameter(gc.int64) for _ in range(5)]
    with k.loop(0, side) as row:
        total = k.variable(k.constant(0, total_dtype, side))
        with k.loop(0, k_size, amx.SIDE) as first, k.loop(first, first + amx.SIDE) as step:
            words = k.load(a, row * a_row + step), k.load(b, step * side, side)
            total.set(spelt_out(k, dots, *words, total.get()))
        microkernels.add_to(k, k.advance(c, row * c_row), {0: total}, add)
    return k.function


@pytest.fixture(
    params=[*NATIVE, *SPELT_OUT, pytest.param(MATRIX_UNIT, id="spelt_out_tiles")],
    ids=lambda choices: choices[0].instruction,
)
def choices(request, monkeypatch):
    host = this_host()
    if request.param == MATRIX_UNIT:
        host = dataclasses.replace(host, vector_bytes=64, tile_rows=12, tile_vectors=2)
        monkeypatch.setattr(amx, "multiply_tile", spelt_out_tile)
        monkeypatch.setattr(amx, "_run", lambda *_: None)
    device = CpuDevice(dataclasses.replace(host, dots=request.param))
    monkeypatch.setattr("graphc.program.program.open_device", lambda name: device)
    monkeypatch.setattr("graphc.backends.checked.enabled", True)
    if request.param in SPELT_OUT:
        monkeypatch.setattr(microkernels, "dot", spelt_out)
    return request.param


def layouts(program):
    launches = program._runner.compilation.plan.launches
    return [launch.kernel.layout for launch in launches if hasattr(launch.kernel, "layout")]


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_integer_products_with_zero_points_are_exact(choices, rng, left, right):
    def anything(dtype, *shape):
        return rng.integers(0, 256, shape, "uint8").view(dtype)

    weight, zeros, zero = anything(right, 3203, 75), anything(right, 75), anything(left)
    a = gc.input("a", ("m", 3203), left).astype("int32") - gc.input("zero", (), left).astype("int32")
    program = gc.compile(
        a @ (gc.tensor(weight).astype("int32") - gc.tensor(zeros).astype("int32")), threads=2
    )
    assert layouts(program) == [next((dots for dots in choices if dots.left != gc.bfloat16), None)]
    for m in (1, 7, 211):
        a = anything(left, m, 3203)
        expected = (a - zero.astype("float64")) @ (weight - zeros.astype("float64"))
        np.testing.assert_array_equal(program(a=a, zero=zero), expected)


def test_batched_products_with_a_zero_point_for_each_row_are_exact(choices, rng):
    weight, a, zeros = (
        rng.integers(-128, 128, shape, "int8") for shape in [(2, 70, 9), (2, 5, 70), (2, 5, 1)]
    )
    left = gc.input("a", (2, "m", 70), "int8").astype("int32") - gc.input("zeros", (2, "m", 1), "int8")
    program = gc.compile(left @ gc.tensor(weight).astype("int32"))
    assert layouts(program) == [next((dots for dots in choices if dots.left != gc.bfloat16), None)]
    np.testing.assert_array_equal(program(a=a, zeros=zeros), (a.astype("int32") - zeros) @ weight)


def test_a_transposed_weight_without_zero_points_takes_the_best_instruction(choices, rng):
    weight, a = rng.integers(-128, 128, (20, 70), "int8"), rng.integers(0, 256, (5, 70), "uint8")
    left = gc.input("a", ("m", 70), "uint8").astype("int32") - 200
    program = gc.compile(left @ gc.tensor(weight).astype("int32").T)
    assert layouts(program) == [next((dots for dots in choices if dots.left != gc.bfloat16), None)]
    assert program.stats.kernels == 1
    np.testing.assert_array_equal(program(a=a), (a.astype("int32") - 200) @ weight.T)


@pytest.mark.parametrize(
    ("dtype", "zero", "channels", "padding"), [("uint8", 0, 48, 1), ("uint8", 200, 3, 2), ("int8", -7, 8, 0)]
)
def test_convolutions_of_bytes_are_exact(choices, rng, dtype, zero, channels, padding):
    weight = rng.integers(-128, 128, (70, channels, 5, 5), "int8")
    codes = rng.integers(0, 256, (2, 9, 17, channels), "uint8").view(dtype)
    image = gc.input("x", (2, "h", "w", channels), dtype).moveaxis(-1, 1).astype("int32") - zero
    program = gc.compile(gc.conv2d(image, gc.tensor(weight).astype("int32"), stride=(1, 2), padding=padding))
    assert layouts(program) == [next((dots for dots in choices if dots.left != gc.bfloat16), None)]
    steps, filters = torch.tensor(np.moveaxis(codes, -1, 1)).double() - zero, torch.tensor(weight).double()
    np.testing.assert_array_equal(program(codes), torch.conv2d(steps, filters, None, (1, 2), padding))


def test_a_zero_point_that_is_no_byte_still_pads_with_zeros(choices, rng):
    weight, codes = (
        rng.integers(-128, 128, (24, 6, 3, 3), "int8"),
        rng.integers(0, 256, (2, 6, 7, 7), "uint8"),
    )
    y = gc.conv2d(
        gc.input("x", codes.shape, "uint8").astype("int32") - 300,
        gc.tensor(weight).astype("int32"),
        padding=1,
    )
    expected = torch.conv2d(torch.tensor(codes - 300.0), torch.tensor(weight).double(), padding=1)
    np.testing.assert_array_equal(gc.compile(y)(codes), expected)


def test_values_that_may_not_fit_are_multiplied_whole(choices, rng):
    weight, a = rng.integers(-128, 128, (40, 20), "int8"), rng.integers(0, 2**16, (5, 40), "uint16")
    program = gc.compile(
        gc.input("a", ("m", 40), "uint16").astype("int32") @ gc.tensor(weight).astype("int32")
    )
    assert layouts(program) == [None]
    np.testing.assert_array_equal(program(a=a), a.astype("int32") @ weight)


def test_bfloat16_products_are_right_and_a_row_does_not_depend_on_the_others(choices, rng):
    weight, x = (rng.standard_normal(shape).astype(gc.bfloat16) for shape in [(1601, 531), (131, 1601)])
    x[1, 1600] = np.inf
    program = gc.compile(gc.input("x", ("m", 1601), "bfloat16") @ gc.tensor(weight), threads=2)
    assert layouts(program) == [next((dots for dots in choices if dots.left == gc.bfloat16), None)]
    whole, expected = program(x=x), (x.astype("float64") @ weight.astype("float64")).astype(gc.bfloat16)
    assert gc.testing.nmse(expected, whole) < 1e-7
    np.testing.assert_array_equal(program(x=x[:1]), whole[:1])


def test_sums_that_outlast_a_slab_are_kept_apart_where_the_last_tile_is_low(choices, rng):
    weight, a = rng.integers(-128, 128, (12_000, 70), "int8"), rng.integers(0, 4, (29, 12_000), "uint8")
    left = gc.input("a", a.shape, "uint8").astype("int32")
    program = gc.compile(left @ gc.tensor(weight).astype("int32"), threads=1)
    np.testing.assert_array_equal(program(a=a), a.astype("float64") @ weight)


def test_a_narrow_convolution_is_right(choices, rng):
    image, weight = (
        rng.integers(0, 256, (2, 11, 8, 16), "uint8"),
        rng.integers(-128, 128, (9, 11, 3, 3), "int8"),
    )
    y = gc.conv2d(gc.tensor(image).astype("int32") - 3, gc.tensor(weight).astype("int32"), padding=1)
    x = gc.input("x", image.shape, "uint8")
    found = gc.compile(gc.conv2d(x.astype("int32") - 3, gc.tensor(weight).astype("int32"), padding=1))(
        x=image
    )
    np.testing.assert_array_equal(found, y.numpy(device="reference"))


@pytest.mark.parametrize(
    ("name", "dots"), [(name, dots) for name, host in HOSTS.items() for dots in host.dots]
)
def test_the_inner_loop_is_dot_products_without_spills(name, dots):
    host, uses_tiles = HOSTS[name], dots.words_at_once > 1
    strides = microkernels.Strides(None if host.has_row_pointers else 304, 1, host.panel_bytes // 4)
    microkernel = (
        amx.multiply_tile(dots.instruction, 304, 32)
        if uses_tiles
        else microkernels.multiply_tile(host, dots, strides)
    )
    assembly = jit.target_machine(host).emit_assembly(jit.parse(Printer(microkernel).text, host))
    product = re.compile(r"\t(tdpb|vpdp|vdpbf|vpmaddwd|sdot|bfdot)")
    hottest = max(re.split(r"\n\.LBB", assembly), key=lambda block: len(product.findall(block)))
    assert len(product.findall(hottest)) >= (4 if uses_tiles else host.tile_rows * host.tile_vectors)
    assert not re.search(r"[yz]mm.*%rsp|%rsp.*[yz]mm|q\d.*\[sp", hottest)
