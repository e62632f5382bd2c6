"""Maths functions as polynomials, which run on vectors.

Each is within 4 units in the last place everywhere, and uses nothing wider than its argument. A lane's result
depends on that lane alone. Clamps put the value on the right, which lets NaN through.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from graphc.codegen import coefficients
from graphc.codegen.loop_ir import Operand, Value
from graphc.codegen.precisions import PRECISIONS
from graphc.ir.dtypes import DType, float32, int32, signed, unsigned

if TYPE_CHECKING:
    from graphc.codegen.builder import Builder

_LN2 = math.log(2)
_LARGEST_ANGLE = 2.0**19  # beyond it, three parts of pi / 2 are too few


def _bits(k: Builder, x: Value) -> Value:
    return k.bitcast(x, unsigned(x.dtype))


def _sign_bit(dtype: DType) -> int:
    return 1 << 8 * int(dtype.itemsize) - 1


def _polynomial(k: Builder, x: Value, terms: Sequence[float]) -> Value:
    total = k.typed(terms[-1], x.dtype)
    for term in reversed(terms[:-1]):
        total = k.fma(total, x, term)
    return total


def _clamp(k: Builder, low: float, high: float, x: Value) -> Value:
    return k.minimum(high, k.maximum(low, x))


def _flip_sign(k: Builder, value: Value, bits: Value) -> Value:
    """`value`, negated where the top one of `bits` is set."""
    return k.bitcast(_bits(k, value) ^ (_bits(k, bits) & _sign_bit(value.dtype)), value.dtype)


def _itself_if_tiny(k: Builder, x: Value, otherwise: Value) -> Value:
    """For a function that leaves 0 with slope 1: keeps -0 and the subnormals' last bits."""
    return k.select(k.pure("abs", x) < 2.0 ** -(PRECISIONS[x.dtype].digits + 2), x, otherwise)


def _reduce(k: Builder, x: Value, period: Sequence[float], bias: int) -> tuple[Value, Value]:
    """`(r, n + bias)` with `x = r + n * sum(period)` and the least `|r|`. Only the low bits of n count."""
    rounder = PRECISIONS[x.dtype].rounder + bias
    shifted = k.fma(x, 1 / sum(period), rounder)
    whole = shifted - rounder
    for part in period:
        x = k.fma(whole, -part, x)
    return x, _bits(k, shifted)


def _power_of_two(k: Builder, biased: Value, dtype: DType) -> Value:
    return k.bitcast(biased << PRECISIONS[dtype].digits, dtype)


def _scaled(k: Builder, value: Value, twice_biased: Value) -> Value:
    """In two steps, since neither a subnormal result's scale nor the largest one is a normal number."""
    half = twice_biased >> 1
    return value * _power_of_two(k, half, value.dtype) * _power_of_two(k, twice_biased - half, value.dtype)


def _exp(k: Builder, x: Value) -> Value:
    p = PRECISIONS[x.dtype]
    rest, exponent = _reduce(k, _clamp(k, *p.exp_range, x), p.ln2, 2 * p.bias)
    return _scaled(k, _polynomial(k, rest, (1, *p.exp)), exponent)


def exp_parts(k: Builder, x: Value) -> tuple[Value, Value]:
    """`(m, n)` with `exp(x) = m * 2**n`, both floats, for a machine that scales in one instruction."""
    p, (low, high) = PRECISIONS[x.dtype], PRECISIONS[x.dtype].exp_range
    rest, exponent = _reduce(k, k.minimum(high, x), p.ln2, 2 * p.bias)
    # To reach 0 by underflow, as a masked score would, takes Intel's processors ten times as long.
    mantissa = k.select(x < low, 0, _polynomial(k, rest, (1, *p.exp)))
    return mantissa, k.bitcast(exponent, x.dtype) - (p.rounder + 2 * p.bias)


def softmax_weight(k: Builder, x: Value) -> Value:
    """`exp(x)` for `x <= 0` or NaN, where what would be subnormal may be 0: it is added to at least 1."""
    if x.dtype != float32:
        return _exp(k, x)
    # One part of ln 2 will do: it errs by far less than the rounding of x itself.
    rest, exponent = _reduce(k, k.maximum(-88.0, x), [_LN2], PRECISIONS[float32].bias)
    return _polynomial(k, rest, (1, *coefficients.EXP)) * _power_of_two(k, exponent, float32)


def _sigmoid(k: Builder, x: Value) -> Value:
    """`2**n / (2**n + exp(-r))`, with every term lifted so that only the quotient can be subnormal."""
    p, lift = PRECISIONS[x.dtype], 8 * x.dtype.itemsize
    rest, exponent = _reduce(k, _clamp(k, p.exp_range[0], p.saturation, x), p.ln2, p.bias + lift)
    terms = [term * (-1) ** degree * 2.0**lift for degree, term in enumerate((1, *p.exp))]
    scale = _power_of_two(k, exponent, x.dtype)
    return k.quotient(scale, scale + _polynomial(k, rest, terms))


def _small_expm1(k: Builder, x: Value) -> Value:
    return k.fma(x * x, _polynomial(k, x, PRECISIONS[x.dtype].expm1), x)


def _expm1(k: Builder, x: Value) -> Value:
    p = PRECISIONS[x.dtype]
    rest, exponent = _reduce(k, _clamp(k, -p.saturation, p.exp_range[1], x), p.ln2, p.bias - 1)
    half_scale = _power_of_two(k, exponent, x.dtype)  # the whole may overflow
    return _itself_if_tiny(k, x, 2 * k.fma(half_scale, _small_expm1(k, rest), half_scale - 0.5))


def _tanh(k: Builder, x: Value) -> Value:
    """`e / (e + 2)`, with `e = expm1(2 |x|)`."""
    p = PRECISIONS[x.dtype]
    size = k.minimum(p.saturation / 2, k.pure("abs", x))
    rest, exponent = _reduce(k, size + size, [_LN2], p.bias)
    scale = _power_of_two(k, exponent, x.dtype)
    grown = k.fma(scale, _small_expm1(k, rest), scale - 1)
    return _flip_sign(k, k.quotient(grown, grown + 2), x)


def _wide_erf(k: Builder, x: Value) -> Value:
    """Taylor's series up to 1. Beyond that erfc is small, and so are its errors."""
    size = k.minimum(6.0, k.pure("abs", x))
    square, slope = size * size, 2 / math.sqrt(math.pi)
    terms = [slope - 1, *(slope * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(1, 18))]
    near = k.fma(size, _polynomial(k, square, terms), size)
    tail = _exp(k, -square) * _polynomial(k, 9.6 / (size + 2) - 2.2, coefficients.ERFC)
    return _flip_sign(k, k.select(size < 1, near, 1 - tail), x)


def _erf(k: Builder, x: Value) -> Value:
    """`y / (1 + y**2 / 4)` is flat at its top of 1, so a rough rational y gives erf's tail without an exp."""
    if x.dtype != float32:
        return _wide_erf(k, x)
    size = k.minimum(coefficients.ERF_IS_ONE, k.pure("abs", x))
    square = size * size
    above = k.fma(size * square, _polynomial(k, square, coefficients.ERF_P), size)
    first, *later = coefficients.ERF_Q
    # For y = above / below, gap is below - above / 2. Written with it, the quotient never passes 1, and
    # reaches it exactly. Taking below from gap, not the reverse, halves the effect of gap's rounding.
    gap = k.fma(k.fma(square, _polynomial(k, square, [2 * term for term in later]), -above), 0.5, first)
    both = above * k.fma(above, 0.5, gap)
    return _flip_sign(k, k.quotient(both, k.fma(gap, gap, both)), x)


def _binade(k: Builder, x: Value) -> Value:
    """The n that brings `x / 2**n` between sqrt(1/2) and sqrt(2), for a positive, normal x."""
    whole = signed(x.dtype)
    root_half = int(x.dtype.type(math.sqrt(0.5)).view(whole))
    return ((k.bitcast(x, whole) & _sign_bit(whole) - 1) - root_half) >> PRECISIONS[x.dtype].digits


def _as_float(k: Builder, binade: Value, dtype: DType) -> Value:
    """Through 32 bits, since few CPUs convert vectors of 64-bit integers."""
    return k.convert(k.convert(binade, int32), dtype)


def _log_parts(k: Builder, x: Value) -> tuple[Value, Value]:
    """`(m, n)` with `x = m * 2**n` and m near 1, for a positive, finite x."""
    p = PRECISIONS[x.dtype]
    subnormal = x < 2.0 ** (1 - p.bias)
    normal = k.select(subnormal, x * 2.0**p.digits, x)
    binade = _binade(k, normal)
    mantissa = k.bitcast(_bits(k, normal) - (_bits(k, binade) << p.digits), x.dtype)
    exponent = _as_float(k, binade, x.dtype)
    return mantissa, k.select(subnormal, exponent - p.digits, exponent)


def _log_from_parts(k: Builder, excess: Value, exponent: Value) -> Value:
    """`log((1 + excess) * 2**exponent)`."""
    if excess.dtype == float32:
        return k.fma(
            exponent, _LN2, k.fma(excess * excess, _polynomial(k, excess, coefficients.LOG1P), excess)
        )
    # 2 atanh(ratio), where 2 ratio = excess - excess * ratio keeps the first term exact.
    p, ratio = PRECISIONS[excess.dtype], excess / (excess + 2)
    series = _polynomial(k, square := ratio * ratio, [2 * term for term in (1 / 3, *p.atanh[:-2])])
    small = k.fma(ratio, k.fma(square, series, -excess), exponent * p.ln2[1])
    return k.fma(exponent, p.ln2[0], excess + small)


def _with_log_edges(k: Builder, x: Value, ordinary: Value) -> Value:
    not_positive = k.select(x.equals(0), k.constant(-math.inf, x.dtype), math.nan)
    return k.select(x > 0, k.select(x < math.inf, ordinary, x), not_positive)


def _log(k: Builder, x: Value) -> Value:
    mantissa, exponent = _log_parts(k, x)
    return _with_log_edges(k, x, _log_from_parts(k, mantissa - 1, exponent))


def _log1p(k: Builder, x: Value) -> Value:
    """`1 + x` is rounded, so it gives only the exponent."""
    binade = _binade(k, x + 1)
    # 4 / 2**n, which is never subnormal.
    scale = _power_of_two(k, _bits(k, PRECISIONS[x.dtype].bias + 2 - binade), x.dtype)
    excess = k.fma(x * 0.25, scale, k.fma(scale, 0.25, -1))
    ordinary = _log_from_parts(k, excess, _as_float(k, binade, x.dtype))
    return _itself_if_tiny(k, x, _with_log_edges(k, x + 1, ordinary))


def _sine(k: Builder, angle: Value, quarter_turns: int) -> Value:
    """`sin(angle + quarter_turns * pi / 2)`."""
    p = PRECISIONS[angle.dtype]
    rest, quadrant = _reduce(k, angle, p.half_pi, 0)  # so that an angle's sine and cosine share their work
    square, quadrant = rest * rest, quadrant + quarter_turns
    sine = k.fma(rest * square, _polynomial(k, square, p.sin), rest)
    cosine = _polynomial(k, square, (1, *p.cos))
    half_turns = quadrant << 8 * angle.dtype.itemsize - 2
    return _flip_sign(k, k.select((quadrant & 1).equals(0), sine, cosine), half_turns)


def _library_if_huge(k: Builder, name: str, angle: Value, otherwise: Value) -> Value:
    huge, result = k.pure("abs", angle) > _LARGEST_ANGLE, k.variable(otherwise)
    with k.when(k.any(huge)):
        result.set(k.select(huge, k.library(name, angle), otherwise))
    return result.get()


def _sin(k: Builder, x: Value) -> Value:
    return _library_if_huge(k, "sin", x, _flip_sign(k, _sine(k, k.pure("abs", x), 0), x))


def _cos(k: Builder, x: Value) -> Value:
    return _library_if_huge(k, "cos", x, _sine(k, k.pure("abs", x), 1))


def _sum_and_error(larger: Operand, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, larger - total + smaller


def _product_and_error(k: Builder, a: Value, b: Operand) -> tuple[Value, Value]:
    product = a * b
    return product, k.fma(a, b, -product)


def _precise_log(k: Builder, x: Value) -> tuple[Value, Value]:
    """The logarithm as the sum of two floats, with 9 more bits: `log(m) = 2 atanh((m - 1) / (m + 1))`."""
    p, (mantissa, exponent) = PRECISIONS[x.dtype], _log_parts(k, x)
    excess, reciprocal = mantissa - 1, 1 / (mantissa + 1)
    ratio = excess * reciprocal
    ratio_error = k.fma(-ratio, excess, k.fma(ratio, -2, excess)) * reciprocal
    square, square_error = _product_and_error(k, ratio, ratio)
    cube, cube_error = _product_and_error(k, square, ratio)
    third, third_error = p.third
    atanh = k.fma(cube, third, ratio)
    small = k.fma(cube, third, ratio - atanh) + k.fma(ratio_error, square, ratio_error)
    small = k.fma(k.fma(square_error, ratio, cube_error), third, small)
    small = k.fma(cube, _polynomial(k, square, (third_error, *p.atanh)), small)
    high, low = _sum_and_error(exponent * p.ln2[0], 2 * atanh)
    return _sum_and_error(high, k.fma(exponent, p.ln2[1], k.fma(small, 2, low)))


def _precise_exp(k: Builder, high: Value, low: Value) -> Value:
    """`exp(high + low)`, close enough that a result such as 10**2 comes out exact."""
    p = PRECISIONS[high.dtype]
    inside = _clamp(k, *p.exp_range, high)
    shifted = k.fma(inside, 1 / _LN2, p.rounder + 2 * p.bias)
    whole = shifted - (p.rounder + 2 * p.bias)
    rest, error = _sum_and_error(
        k.fma(whole, -p.ln2[0], inside),
        k.fma(whole, -p.ln2[1], k.select(inside.equals(high), low, 0)),
    )
    leading, small = _sum_and_error(1, rest)
    small = k.fma(rest * rest, _polynomial(k, rest, p.expm1), k.fma(error, leading, small))
    return _scaled(k, leading + small, _bits(k, shifted))


def _power(k: Builder, base: Value, exponent: Value) -> Value:
    """With the special cases of C's pow."""
    size = k.pure("abs", base)
    log_high, log_low = _precise_log(k, size)
    high, low = _product_and_error(k, _with_log_edges(k, size, log_high), exponent)
    magnitude = _precise_exp(k, high, k.fma(log_low, exponent, low))
    magnitude = k.select(size.equals(1) | exponent.equals(0), 1, magnitude)
    is_whole, half = k.pure("round", exponent).equals(exponent), exponent * 0.5
    with_sign = k.select(
        is_whole & k.pure("round", half).differs(half), _flip_sign(k, magnitude, base), magnitude
    )
    return k.select(~is_whole & (base < 0) & (size < math.inf), math.nan, with_sign)


def _fmod(k: Builder, a: Value, b: Value) -> Value:
    """Exact. A quotient that is small enough to be whole is right, or was rounded up to one too many."""
    size, divisor = k.pure("abs", a), k.pure("abs", b)
    quotient = k.pure("floor", size / divisor)
    rest = k.fma(-quotient, divisor, size)
    result = k.variable(_flip_sign(k, k.select(rest < 0, rest + divisor, rest), a))
    is_hard = ~(
        (quotient < 2.0 ** (PRECISIONS[a.dtype].digits - 3)) & (divisor < math.inf) & (rest < divisor)
    )
    with k.when(k.any(is_hard & divisor.differs(0))):  # lanes beyond a row's end divide by 0
        result.set(k.library("fmod", a, b))
    return result.get()


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": lambda k, x: k.pure("abs", x),
    "exp": _exp,
    "softmax_weight": softmax_weight,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sin": _sin,
    "cos": _cos,
    "tanh": _tanh,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "pow": _power,
    "fmod": _fmod,
}


def function(k: Builder, name: str, *operands: Value) -> Value:
    return _FUNCTIONS[name](k, *operands)
