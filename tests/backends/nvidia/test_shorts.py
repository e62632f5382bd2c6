"""NVIDIA's assembler does not wrap the negative or the magnitude of an int16's lowest value."""

import re

import numpy as np
import pytest

import graphc as gc
from tools import dump_kernels, offline_ptx
from tools.sample_programs import SAMPLES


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


def test_no_short_is_negated_in_16_bits(monkeypatch):
    x = gc.input("x", ("n",), "int16")
    monkeypatch.setitem(SAMPLES, "shorts", lambda device: gc.compile(widened_and_compared(x), device))
    ptx = offline_ptx.to_ptx(dump_kernels.TARGETS["mma"]().text_of("shorts"))
    assert "neg.s32" in ptx
    assert not re.search(r"(neg|abs)\.s16", ptx)
