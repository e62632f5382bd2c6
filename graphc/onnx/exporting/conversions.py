"""`astype` and `bitcast`."""

from __future__ import annotations

import math

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import DType, float16, float32, float64, int64
from graphc.onnx.exporting.arithmetic import is_negative
from graphc.onnx.exporting.builder import Value


def _saturated(x: Value, dtype: DType) -> Value:
    low, high = dtypes.limits(dtype)
    below = float(np.nextafter(x.dtype.type(high + 1), x.dtype.type(0)))
    inside = x.unless(x.isnan(), 0).at_least(low).at_most(below).cast(dtype)
    return inside if int(below) == high else inside.unless(x > below, high)


def _rounded_once(x: Value) -> Value:
    """float64 to float16. By way of float32 a value may become a tie, and then go to the wrong neighbour."""
    single = x.cast(float32)
    first = single.cast(float16).cast(float32)
    second = (single + single - first).cast(float16).cast(float32)
    is_nearer = abs(x - second.cast(float64)) < abs(x - first.cast(float64))
    return first.unless(is_nearer, second).cast(float16)


def converted(x: Value, dtype: DType) -> Value:
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype):
        return _saturated(x.widened(), dtype)
    if (x.dtype, dtype) == (float64, float16):
        return _rounded_once(x)
    return (x.cast(float32) if dtypes.bfloat16 in (x.dtype, dtype) else x).cast(dtype)


class _Format:
    """A float's fields. ONNX has no `BitCast` before opset 26, so they are worked out in 64 bits."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.sign = dtype, 1 << 8 * dtype.itemsize - 1
        self.one = 1 << dtypes.digits(dtype) - 1  # the significand's implied bit
        self.infinity = self.sign - self.one
        self.highest = self.infinity // self.one // 2  # exponent
        self.lowest = 1 - self.highest

    def bits_of(self, value: Value) -> Value:
        x = value.widened().cast(float64)
        is_special = ~(abs(x) < math.inf)
        magnitude = abs(x).unless(is_special, 1)
        guess = (magnitude.op("Log") / math.log(2)).op("Floor").at_least(self.lowest).at_most(self.highest)
        scaled = magnitude / x.like(2).combined("Pow", guess)
        exponent = (guess + (scaled >= 2).cast(float64) - (scaled < 1).cast(float64)).at_least(self.lowest)
        significand = magnitude / x.like(2).combined("Pow", exponent) * self.one
        bits = (exponent - self.lowest).cast(int64) * self.one + significand.cast(int64)
        bits = bits.unless(is_special, self.infinity).unless(x.isnan(), self.infinity + self.one // 2)
        return bits + is_negative(x).cast(int64) * -self.sign

    def value_of(self, integer: Value) -> Value:
        signed = integer.cast(dtypes.signed(self.dtype)).cast(int64)
        bits = signed & self.sign - 1
        field = (bits / self.one).at_least(1) - 1
        significand = (bits - field * self.one).cast(float64) / self.one
        x = significand * significand.like(2).combined("Pow", (field + self.lowest).cast(float64))
        x = x.unless(bits.equals(self.infinity), math.inf).unless(bits > self.infinity, math.nan)
        return (x * x.like(1).unless(signed < 0, -1)).cast(dtypes.working(self.dtype)).cast(self.dtype)


def reinterpreted(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    bits = _Format(x.dtype).bits_of(x) if dtypes.is_float(x.dtype) else x
    return _Format(dtype).value_of(bits) if dtypes.is_float(dtype) else bits.cast(dtype)
