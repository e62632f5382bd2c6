"""Casts between dtypes. The 16-bit floats are done in bits, since not every machine converts them."""

from __future__ import annotations

import numpy as np

from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Value
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, bfloat16, float16, float32, float64, uint16, uint32


def in_registers(dtype: DType) -> DType:
    return uint16 if dtype in dtypes.HALVES else dtype


def in_memory(dtype: DType) -> DType:
    return dtypes.uint8 if dtype == dtypes.bool_ else in_registers(dtype)


def decode(k: Builder, value: Value, dtype: DType) -> Value:
    """A value of `dtype`, in working precision."""
    if dtype not in dtypes.HALVES:
        return value
    if value.constant is not None:
        return k.constant(np.array(value.constant, uint16).view(dtype).item(), float32, value.lanes)
    if dtype == float16 and k.native_half:
        return k.pure("from_half", value, dtype=float32)
    bits = k.convert(value, uint32)
    if dtype == bfloat16:
        return k.bitcast(bits << 16, float32)
    # Moved into a float32's fields, the number is too small by the difference between the two biases.
    fields = (bits & 0x7FFF) << 13
    magnitude = k.select(
        fields >= 0x0F800000, fields | 0x7F800000, k.bitcast(k.bitcast(fields, float32) * 2.0**112, uint32)
    )
    return k.bitcast(magnitude | (bits & 0x8000) << 16, float32)


def encode(k: Builder, value: Value, dtype: DType) -> Value:
    """A value in working precision, rounded to the nearest of `dtype`, and to the even one of two."""
    if dtype not in dtypes.HALVES:
        return value
    if value.constant is None and (shortcut := k.shortcuts.get(f"to_{dtype.name}")):
        return shortcut(value)
    if dtype == float16 and k.native_half:
        return k.pure("to_half", value, dtype=uint16)
    bits, is_nan = k.bitcast(value, uint32), value.differs(value)
    if dtype == bfloat16:
        return k.convert(k.select(is_nan, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16, uint16)
    size = k.pure("abs", value)
    normal = (k.bitcast(size, uint32) - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    # Adding 0.5 rounds to a multiple of 2**-24, which is the subnormals' spacing.
    subnormal = k.bitcast(size + 0.5, uint32) - 0x3F000000
    magnitude = k.select(is_nan, 0x7E00, k.select(size < 2.0**-14, subnormal, k.minimum(normal, 0x7C00)))
    return k.convert(magnitude | (bits >> 16 & 0x8000), uint16)


def _narrow_to_odd(k: Builder, value: Value) -> Value:
    """float64 to float32 such that rounding again, to fewer bits, is as good as rounding once."""
    nearest = k.convert(value, float32)
    back, bits = k.convert(nearest, float64), k.bitcast(nearest, uint32)
    toward_zero = k.select(k.pure("abs", back) > k.pure("abs", value), bits - 1, bits)
    return k.bitcast(k.select(back.equals(value), bits, toward_zero | 1), float32)


def _saturate(k: Builder, value: Value, dtype: DType) -> Value:
    low, high = dtypes.limits(dtype)
    if dtype.itemsize <= 2:  # a float holds both limits
        lowest = float(low) or k.bound(k.constant(0, value.dtype))
        clamped = k.minimum(k.maximum(value, lowest), float(high))
        return k.convert(k.select(value.equals(value), clamped, 0) if low else clamped, dtype)  # NaN gives 0
    too_large = value >= float(high + 1)
    inside = k.select(too_large | value.differs(value), 0, k.maximum(value, float(low)))
    return k.select(too_large, high, k.convert(inside, dtype))


def cast(k: Builder, value: Value, source: DType, target: DType) -> Value:
    value = decode(k, value, source)
    if dtypes.is_float(source) and dtypes.is_integer(target):
        return _saturate(k, value, target)
    if (source, target) == (float64, float16):
        value = _narrow_to_odd(k, value)
    return encode(k, k.convert(value, dtypes.working(target)), target)
