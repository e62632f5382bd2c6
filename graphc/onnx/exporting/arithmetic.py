"""The elementwise ops that ONNX lacks, or leaves undefined in places, with graphc's meaning."""

from __future__ import annotations

import math

from numpy.polynomial import legendre

from graphc.ir import dtypes
from graphc.onnx.exporting.builder import Operand, Value


def _is_never_negative_zero(x: Value) -> bool:
    return x.number is not None and (x.number != 0 or math.copysign(1, x.number) > 0)


def where(condition: Value, chosen: Value, other: Value) -> Value:
    """ONNX Runtime's `Where` keeps the sign of a zero only on its second side."""
    if not dtypes.is_float(chosen.dtype) or _is_never_negative_zero(chosen):
        return other.unless(condition, chosen)
    opposite = condition ^ True  # its optimizer would undo a `Not`
    if _is_never_negative_zero(other):
        return chosen.unless(opposite, other)
    return (chosen.widened().unless(opposite, 1) * other.widened().unless(condition, 1)).cast(chosen.dtype)


def is_negative(x: Value) -> Value:
    """True for -0.0 too."""
    return (x < 0) | (x.like(1) / x < 0)


def _zero_like(x: Value) -> Value:
    return x.like(1).unless(is_negative(x), -1) * 0


def _float_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    rest = a.combined("Mod", b, fmod=1)
    wrong_side = ~rest.equals(0) & ((rest < 0) ^ (b < 0))
    quotient = (a - rest) / b - wrong_side.cast(a.dtype)
    whole = quotient.op("Floor")
    whole = where(quotient.equals(0), _zero_like(a / b), whole + (quotient - whole > 0.5).cast(a.dtype))
    remainder = where(rest.equals(0), _zero_like(b), rest.unless(wrong_side, rest + b))
    return where(b.equals(0), a / b, whole), remainder


def floor_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """As Python's, but an integer over 0 gives 0, and the lowest over -1 wraps."""
    if dtypes.is_float(a.dtype):
        return _float_divmod(a, b)
    is_signed, is_safe = a.dtype in dtypes.SIGNED, b.number not in (None, 0, -1)
    would_trap = b.equals(0) | b.equals(-1) if is_signed else b.equals(0)
    divisor = b if is_safe else b.unless(would_trap, 1)
    quotient, remainder = a / divisor, a.combined("Mod", divisor)
    if is_signed:
        quotient -= (~(quotient * divisor + remainder).equals(a)).cast(a.dtype)
    return quotient if is_safe else quotient.unless(would_trap, a * b), remainder


def power(base: Value, exponent: Value) -> Value:
    if dtypes.is_float(base.dtype):
        return base.combined("Pow", exponent)
    # By squaring: ONNX Runtime's `Pow` takes integers through float64.
    is_signed, known = base.dtype in dtypes.SIGNED, exponent.number
    result, square = base * 0 + 1, base
    if known is not None and known >= 0:
        for bit in range(known.bit_length()):
            result, square = result * square if known >> bit & 1 else result, square * square
        return result
    for bit in range(8 * base.dtype.itemsize - is_signed):
        result, square = result * square.unless((exponent & 1 << bit).equals(0), 1), square * square
    return result.unless((exponent < 0) & ~abs(base).equals(1), 0) if is_signed else result


def shift(x: Value, count: Value, direction: str) -> Value:
    """ONNX shifts unsigned integers, by less than their width."""
    if x.dtype in dtypes.SIGNED:
        unsigned = dtypes.unsigned(x.dtype)
        signs: Operand = -(x < 0).cast(x.dtype) if direction == "RIGHT" else 0
        return shift((x ^ signs).cast(unsigned), count.cast(unsigned), direction).cast(x.dtype) ^ signs
    last = 8 * x.dtype.itemsize - 1
    if count.number is not None and count.number <= last:
        return x.combined("BitShift", count, direction=direction)
    return x.combined("BitShift", count & last, direction=direction).unless(count > last, 0)


def log1p(x: Value) -> Value:
    """The quotient makes up for the rounding of `1 + x`."""
    rounded = x + 1
    return where(rounded.equals(1) | x.equals(math.inf), x, rounded.op("Log") * (x / (rounded - 1)))


def expm1(x: Value) -> Value:
    """Near 0, the quotient makes up for the rounding of the exponential."""
    rounded = x.op("Exp")
    correction = (x / rounded.op("Log")).unless(abs(x) > 1, 1)
    return where(rounded.equals(1), x, (rounded - 1) * correction)


def erf(x: Value) -> Value:
    """No kernel takes float64, so that is the defining integral, by Gauss-Legendre quadrature."""
    if x.dtype != dtypes.float64:
        return x.op("Erf")
    flat_from, half = 6, 22  # beyond 6 it rounds to 1; the integrand is even, so half the points do
    points = legendre.leggauss(2 * half)[0][half:]
    weights = (
        2 / (1 - points**2) / legendre.Legendre.basis(2 * half).deriv()(points) ** 2
    )  # NumPy's are rougher
    terms = ((x * x).op("Unsqueeze", [-1]) * x.builder.constant(-(points**2))).op("Exp")
    integral = terms.combined("MatMul", x.builder.constant(weights * 2 / math.sqrt(math.pi))) * x
    return integral.unless(x >= flat_from, 1).unless(x <= -flat_from, -1)
