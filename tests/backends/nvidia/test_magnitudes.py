"""NVIDIA's assembler holds a magnitude to be at least 0. That of NaN or of the lowest integer is not."""

import numpy as np
import pytest

import graphc as gc
from graphc.backends.opencl.nvidia.errata import without_misassembled


def compared(xp, x):
    """Each comparison would be decided beforehand, if there were no NaN."""
    sizes = [abs(x), xp.where(x > 1, 2, abs(x)), xp.maximum(x, -x), xp.sqrt(x * x)]
    tests = [test for size in sizes for test in (size >= 0, size > -3, -size <= 0, -size < 3)]
    return tests + [y for size in sizes for y in (xp.minimum(size, -3), xp.maximum(-size, 3))]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_the_magnitude_of_nan_is_neither_more_nor_less_than_a_bound(device, dtype):
    x = np.float32([np.nan, -2, 0.5, -np.inf, -np.nan])
    found = gc.compile(compared(gc, gc.input("x", ("n",)).astype(dtype)), device)(x)
    np.testing.assert_equal(np.float32(found), np.float32(compared(np, x)))


def test_the_assembler_sees_no_magnitude_that_is_compared(ptx_of):
    x = gc.input("x", ("n",))
    ptx = ptx_of(abs(x) >= 0)
    assert "setp.ge.f32" in ptx
    assert "abs.f32" not in ptx


def wrapped(xp, x):
    sizes = [abs(x), xp.maximum(x, -x), xp.where(x > 0, x, -x)]
    return [y for size in sizes for y in (xp.where(size < 0, x, 7), size % (x + 1), xp.minimum(size, 0))]


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_lowest_integer_is_its_own_magnitude(device, dtype):
    x = np.array([5, np.iinfo(dtype).min, -7, 0], dtype)
    found = gc.compile(wrapped(gc, gc.input("x", ("n",), dtype)), device)(x)
    np.testing.assert_equal(found, wrapped(np, x))


@pytest.mark.parametrize("bits", [32, 64])
def test_the_assembler_sees_no_integers_magnitude(ptx_of, bits):
    x = gc.input("x", ("n",), f"int{bits}")
    ptx = ptx_of(abs(x))
    assert f"abs.s{bits}" in ptx
    assert b"abs.s" not in without_misassembled(ptx.encode())
