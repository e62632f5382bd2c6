"""What each elementwise op means in the loop IR, special cases included. Every back end shares it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from graphc.codegen import maths
from graphc.codegen.builder import Builder
from graphc.codegen.conversions import cast, decode, encode, in_registers
from graphc.codegen.loop_ir import Value
from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.node import Node, Op


def _is_float(value: Value) -> bool:
    return value.dtype.kind == "f"


def _with_sign_of(k: Builder, magnitude: Value, source: Value) -> Value:
    bits = dtypes.unsigned(source.dtype)
    sign = k.bitcast(source, bits) & 1 << 8 * bits.itemsize - 1
    return k.bitcast(k.bitcast(magnitude, bits) | sign, source.dtype)


def _float_divmod(k: Builder, a: Value, b: Value) -> tuple[Value, Value]:
    """As Python's: from the exact remainder, so that the two results agree."""
    zero, rest = k.constant(0, a.dtype), k.library("fmod", a, b)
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


def _power(k: Builder, base: Value, exponent: Value) -> Value:
    if _is_float(base):
        return maths.power(k, base, exponent)
    base, exponent = k.matched(base, exponent)
    result, square = k.variable(k.constant(1, base.dtype, base.lanes)), k.variable(base)
    remaining = k.variable(k.select(exponent < 0, exponent & 1, exponent))
    with k.repeat(k.any(remaining.get() > 0)) as going:
        result.set(result.get() * k.select((remaining.get() & 1).equals(1), square.get(), 1))
        square.set(square.get() * square.get())
        remaining.set(remaining.get() >> 1)
        going.set(k.any(remaining.get() > 0))
    return k.select((exponent < 0) & base.differs(1) & base.differs(-1), 0, result.get())


def _shift(k: Builder, op: str, value: Value, count: Value) -> Value:
    width = 8 * value.dtype.itemsize
    in_range = k.bitcast(count, dtypes.unsigned(count.dtype)) < width
    shifted = k.binary(op, value, k.select(in_range, count, width - 1))
    return shifted if op == "right_shift" and value.dtype.kind == "i" else k.select(in_range, shifted, 0)


def _extreme(k: Builder, a: Value, b: Value, largest: bool) -> Value:
    """NaN if either is, and `b` in a tie."""
    pick = k.maximum if largest else k.minimum
    if not _is_float(a):
        return pick(a, b)
    if b.constant is None or math.isnan(b.constant):
        return k.select(a.differs(a), a, pick(a, b))
    # Against a bound, one comparison will do. Only at 0 does a tie show.
    return pick(b, a) if b.constant else k.select(a <= b if largest else a >= b, b, a)


def _binary(instruction: str) -> Callable[..., Value]:
    return lambda k, a, b: k.binary(instruction, a, b)


def _unary(instruction: str) -> Callable[..., Value]:
    return lambda k, x: k.pure(instruction, x)


def _function(name: str) -> Callable[..., Value]:
    return lambda k, x: (
        k.shortcuts[name](x)
        if name in k.shortcuts and x.dtype == dtypes.float32
        else maths.function(k, name, x)
    )


_FUNCTIONS = (
    ew.EXP,
    ew.SOFTMAX_WEIGHT,
    ew.EXPM1,
    ew.LOG,
    ew.LOG1P,
    ew.SIN,
    ew.COS,
    ew.TANH,
    ew.ERF,
    ew.SIGMOID,
)

# On values in working precision.
MEANINGS: dict[Op, Callable[..., Value]] = {
    **{op: _binary(op.name) for op in (ew.ADD, ew.SUBTRACT, ew.MULTIPLY, ew.DIVIDE)},
    **{op: _binary(op.name) for op in (ew.EQUAL, ew.NOT_EQUAL, ew.LESS, ew.LESS_EQUAL)},
    **{op: _unary(op.name) for op in (ew.SQRT, ew.FLOOR, ew.CEIL, ew.ROUND)},
    **{op: _function(op.name) for op in _FUNCTIONS},
    ew.AND: _binary("and"),
    ew.OR: _binary("or"),
    ew.XOR: _binary("xor"),
    ew.NEGATIVE: lambda k, x: -x,
    ew.INVERT: lambda k, x: ~x,
    ew.ABS: lambda k, x: k.pure("abs", x) if _is_float(x) else k.select(x < 0, -x, x),
    ew.MAXIMUM: lambda k, a, b: _extreme(k, a, b, largest=True),
    ew.MINIMUM: lambda k, a, b: _extreme(k, a, b, largest=False),
    ew.FLOOR_DIVIDE: lambda k, a, b: floor_divmod(k, a, b)[0],
    ew.REMAINDER: lambda k, a, b: floor_divmod(k, a, b)[1],
    ew.POW: _power,
    ew.LEFT_SHIFT: lambda k, a, b: _shift(k, "left_shift", a, b),
    ew.RIGHT_SHIFT: lambda k, a, b: _shift(k, "right_shift", a, b),
}


def emit(k: Builder, node: Node, operands: Sequence[Value]) -> Value:
    """An elementwise node, rounded to its dtype."""
    if node.op is ew.WHERE:
        return k.select(*operands)
    if node.op is ew.BITCAST:
        return k.bitcast(operands[0], in_registers(node.dtype))
    if node.op is ew.CAST:
        return cast(k, operands[0], node.inputs[0].dtype, node.dtype)
    working = [decode(k, value, source.dtype) for value, source in zip(operands, node.inputs)]
    return encode(k, MEANINGS[node.op](k, *working), node.dtype)
