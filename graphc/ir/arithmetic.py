"""The elementwise ops that are more than an instruction or two in the loop IR, special cases included."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphc.ir import dtypes

if TYPE_CHECKING:
    from graphc.codegen.builder import Builder
    from graphc.codegen.loop_ir import Value


def _is_float(value: Value) -> bool:
    return value.dtype.kind == "f"


def _with_sign_of(k: Builder, magnitude: Value, source: Value) -> Value:
    bits = dtypes.unsigned(source.dtype)
    sign = k.bitcast(source, bits) & 1 << 8 * bits.itemsize - 1
    return k.bitcast(k.bitcast(magnitude, bits) | sign, source.dtype)


def _float_divmod(k: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """As Python's: from the exact remainder, so that the two results agree."""
    zero, rest = k.constant(0, a.dtype), k.maths("fmod", a, b)
    wrong_side = rest.differs(0) & ((rest < 0) ^ (b < 0))
    quotient = (a - rest) / b
    quotient = k.select(wrong_side, quotient - 1, quotient)
    whole = k.pure("floor", quotient)
    whole = k.select(
        quotient.equals(0), _with_sign_of(k, zero, a / b), k.select(quotient - whole > 0.5, whole + 1, whole)
    )
    remainder = k.select(rest.equals(0), _with_sign_of(k, zero, b), k.select(wrong_side, rest + b, rest))
    return k.select(b.equals(0), a / b, whole), remainder


def floor_divmod(k: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """Rounds down. An integer over 0 gives 0, and nothing traps."""
    if _is_float(a):
        return _float_divmod(k, a, b)
    is_signed = a.dtype.kind == "i"
    # The lowest integer over -1 overflows, which traps.
    divisor = k.select(b.equals(0) | b.equals(-1) if is_signed else b.equals(0), 1, b)
    if b.constant is not None and b.constant > 0:
        divisor = b
    quotient, rest = k.binary("divide", a, divisor), k.binary("rest", a, divisor)
    if is_signed:
        wrong_side = rest.differs(0) & ((rest ^ b) < 0)
        quotient = k.select(b.equals(-1), -a, k.select(wrong_side, quotient - 1, quotient))
        rest = k.select(wrong_side, rest + b, rest)
    return k.select(b.equals(0), 0, quotient), rest


def power(k: Builder, base: Value, exponent: Value) -> Value:
    if _is_float(base):
        return k.maths("pow", base, exponent)
    base, exponent = k.matched(base, exponent)
    result, square = k.variable(k.constant(1, base.dtype, base.lanes)), k.variable(base)
    remaining = k.variable(k.select(exponent < 0, exponent & 1, exponent))
    with k.repeat(k.any(remaining.get() > 0)) as going:
        result.set(result.get() * k.select((remaining.get() & 1).equals(1), square.get(), 1))
        square.set(square.get() * square.get())
        remaining.set(remaining.get() >> 1)
        going.set(k.any(remaining.get() > 0))
    return k.select((exponent < 0) & base.differs(1) & base.differs(-1), 0, result.get())


def shift(k: Builder, value: Value, count: Value, op: str) -> Value:
    width = 8 * value.dtype.itemsize
    in_range = k.bitcast(count, dtypes.unsigned(count.dtype)) < width
    shifted = k.binary(op, value, k.select(in_range, count, width - 1))
    return shifted if op == "right_shift" and value.dtype.kind == "i" else k.select(in_range, shifted, 0)


def compare(k: Builder, a: Value, b: Value, op: str) -> Value:
    return k.binary(op, k.bound(a), k.bound(b))


def extreme(k: Builder, a: Value, b: Value, largest: bool) -> Value:
    """NaN if either is, and `b` in a tie."""
    pick = k.maximum if largest else k.minimum
    if not _is_float(a):
        return pick(a, b)
    if b.constant is None or math.isnan(b.constant):
        return k.select(a.differs(a), a, pick(k.bound(a), b))
    # Against a bound, one comparison will do. Only at 0 does a tie show.
    return pick(b, a) if b.constant else k.select(a <= b if largest else a >= b, b, a)


def absolute(k: Builder, x: Value) -> Value:
    return k.maths("abs", x) if _is_float(x) else k.select(x < 0, -x, x)
