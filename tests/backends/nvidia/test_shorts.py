"""NVIDIA's assembler is wrong about an int16's negative, its magnitude, and which of two is the larger."""

import re

import numpy as np
import pytest

import graphc as gc
from graphc.backends.opencl.nvidia.errata import without_misassembled


def negatives(x):
    wide = (-x.astype("int32")).astype("int16")
    signs = x >> 15
    return [-x, abs(x), x * -1, x // -1, ~x + 1, wide, (x ^ signs) - signs]


def widened_and_compared(x):
    return [result for y in negatives(x) for result in (y.astype("int32"), y == x, y.argmin())]


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_lowest_short_is_its_own_negative(device):
    x = np.int16([5, -32768, -7, 32767])
    found = gc.compile(widened_and_compared(gc.input("x", ("n",), "int16")), device)(x)
    np.testing.assert_equal(found, widened_and_compared(x))


def test_the_middle_unsigned_short_is_its_own_negative(device):
    x = gc.input("x", ("n",), "uint16")
    assert gc.compile(-x == x, device)(np.uint16([0, 5, 32768])).tolist() == [True, False, True]


def test_no_short_is_negated_in_16_bits(ptx_of):
    x = gc.input("x", ("n",), "int16")
    ptx = ptx_of(widened_and_compared(x)).encode()
    assert set(re.findall(rb"(neg|abs)\.s16", ptx)) == {b"neg", b"abs"}
    assert not re.search(rb"(neg|abs)\.s16", without_misassembled(ptx))


def at_bounds(xp, x):
    return [xp.maximum(x, 3) == 3, xp.minimum(x, 100) == 100]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_a_short_at_its_bound_is_told_from_its_neighbour(device, dtype):
    x = np.random.default_rng(0).choice([0, 2, 3, 4, 99, 100, 127], 200).astype(dtype)
    found = gc.compile(at_bounds(gc, gc.input("x", ("n",), dtype)), device)(x)
    np.testing.assert_equal(found, at_bounds(np, x))


def test_the_assembler_sees_no_extreme_of_shorts(ptx_of):
    x = gc.input("x", ("n",), "uint16")
    ptx = ptx_of(at_bounds(gc, x)).encode()
    assert set(re.findall(rb"(min|max)\.u16", ptx)) == {b"min", b"max"}
    assert not re.search(rb"(min|max)\.u16", without_misassembled(ptx))
