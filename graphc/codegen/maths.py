"""float32 functions as polynomials, which run on vectors. float64 goes to the platform's library.

Each is within 4 units in the last place everywhere, and uses nothing wider than float32. A lane's result
depends on that lane alone. Clamps put the value on the right, which lets NaN through.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from graphc.codegen import coefficients
from graphc.codegen.loop_ir import Operand, Value
from graphc.ir.dtypes import float32, int32, uint32

if TYPE_CHECKING:
    from graphc.codegen.builder import Builder


def _float32_parts(number: float, count: int) -> list[float]:
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(np.float32(number - sum(parts))))
    return parts


_SIGN = 1 << 31
_BIAS = 127
_ROUNDER = 1.5 * 2**23  # adding this rounds a small float to a whole number, which it leaves in the low bits
_LN2 = math.log(2)
_LN2_PARTS = (355 / 512, _LN2 - 355 / 512)  # the first is so short that its small multiples are exact
# cos(pi / 2), in float64, is what float64's pi / 2 lacks.
_HALF_PI_PARTS = (
    *_float32_parts(math.pi / 2, 2),
    math.pi / 2 - sum(_float32_parts(math.pi / 2, 2)) + math.cos(math.pi / 2),
)
_LARGEST_ANGLE = 2.0**19  # beyond it, three parts of pi / 2 are too few
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


def _polynomial(k: Builder, x: Value, terms: Sequence[float]) -> Value:
    total = k.typed(terms[-1], x.dtype)
    for term in reversed(terms[:-1]):
        total = k.fma(total, x, term)
    return total


def _clamp(k: Builder, low: float, high: float, x: Value) -> Value:
    return k.minimum(high, k.maximum(low, x))


def _flip_sign(k: Builder, value: Value, bits: Value) -> Value:
    """`value`, negated where the top one of `bits` is set."""
    return k.bitcast(k.bitcast(value, uint32) ^ (k.bitcast(bits, uint32) & _SIGN), float32)


def _itself_if_tiny(k: Builder, x: Value, otherwise: Value) -> Value:
    """For a function that leaves 0 with slope 1: keeps -0 and the subnormals' last bits."""
    return k.select(k.pure("abs", x) < 2.0**-25, x, otherwise)


def _reduce(k: Builder, x: Value, period: Sequence[float], bias: int) -> tuple[Value, Value]:
    """`(r, n + bias)` with `x = r + n * sum(period)` and the least `|r|`. Only the low bits of n count."""
    shifted = k.fma(x, 1 / sum(period), _ROUNDER + bias)
    whole = shifted - (_ROUNDER + bias)
    for part in period:
        x = k.fma(whole, -part, x)
    return x, k.bitcast(shifted, uint32)


def _power_of_two(k: Builder, biased: Value) -> Value:
    return k.bitcast(biased << 23, float32)


def _scaled(k: Builder, value: Value, twice_biased: Value) -> Value:
    """In two steps, since neither a subnormal result's scale nor the largest one is a normal float32."""
    half = twice_biased >> 1
    return value * _power_of_two(k, half) * _power_of_two(k, twice_biased - half)


def _exp(k: Builder, x: Value) -> Value:
    rest, exponent = _reduce(k, _clamp(k, -105, 89, x), _LN2_PARTS, 2 * _BIAS)
    return _scaled(k, _polynomial(k, rest, (1, *coefficients.EXP)), exponent)


def softmax_weight(k: Builder, x: Value) -> Value:
    """`exp(x)` for `x <= 0` or NaN, where what would be subnormal may be 0: it is added to at least 1."""
    if x.dtype != float32:
        return k.library("exp", x)
    # One part of ln 2 will do: it errs by far less than the rounding of x itself.
    rest, exponent = _reduce(k, k.maximum(-88.0, x), [_LN2], _BIAS)
    return _polynomial(k, rest, (1, *coefficients.EXP)) * _power_of_two(k, exponent)


def _sigmoid(k: Builder, x: Value) -> Value:
    """`2**n / (2**n + exp(-r))`, with every term lifted so that only the quotient can be subnormal."""
    lift = 32
    rest, exponent = _reduce(k, _clamp(k, -105, 20, x), _LN2_PARTS, _BIAS + lift)
    terms = [term * (-1) ** degree * 2**lift for degree, term in enumerate((1, *coefficients.EXP))]
    scale = _power_of_two(k, exponent)
    return k.quotient(scale, scale + _polynomial(k, rest, terms))


def _small_expm1(k: Builder, x: Value) -> Value:
    return k.fma(x * x, _polynomial(k, x, coefficients.EXPM1), x)


def _expm1(k: Builder, x: Value) -> Value:
    rest, exponent = _reduce(k, _clamp(k, -18, 89, x), _LN2_PARTS, _BIAS - 1)
    half_scale = _power_of_two(k, exponent)  # the whole may be 2**128
    return _itself_if_tiny(k, x, 2 * k.fma(half_scale, _small_expm1(k, rest), half_scale - 0.5))


def _tanh(k: Builder, x: Value) -> Value:
    """`e / (e + 2)`, with `e = expm1(2 |x|)`."""
    size = k.minimum(10.0, k.pure("abs", x))
    rest, exponent = _reduce(k, size + size, [_LN2], _BIAS)
    scale = _power_of_two(k, exponent)
    grown = k.fma(scale, _small_expm1(k, rest), scale - 1)
    return _flip_sign(k, k.quotient(grown, grown + 2), x)


def _erf(k: Builder, x: Value) -> Value:
    """`y / (1 + y**2 / 4)` is flat at its top of 1, so a rough rational y gives erf's tail without an exp."""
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
    return ((k.bitcast(x, int32) & _SIGN - 1) - _ROOT_HALF_BITS) >> 23


def _log_parts(k: Builder, x: Value) -> tuple[Value, Value]:
    """`(m, n)` with `x = m * 2**n` and m near 1, for a positive, finite x."""
    subnormal = x < 2.0**-126
    normal = k.select(subnormal, x * 2.0**23, x)
    binade = _binade(k, normal)
    mantissa = k.bitcast(k.bitcast(normal, uint32) - (k.bitcast(binade, uint32) << 23), float32)
    exponent = k.convert(binade, float32)
    return mantissa, k.select(subnormal, exponent - 23, exponent)


def _log_from_parts(k: Builder, excess: Value, exponent: Value) -> Value:
    """`log((1 + excess) * 2**exponent)`."""
    return k.fma(exponent, _LN2, k.fma(excess * excess, _polynomial(k, excess, coefficients.LOG1P), excess))


def _with_log_edges(k: Builder, x: Value, ordinary: Value) -> Value:
    not_positive = k.select(x.equals(0), k.constant(-math.inf, float32), math.nan)
    return k.select(x > 0, k.select(x < math.inf, ordinary, x), not_positive)


def _log(k: Builder, x: Value) -> Value:
    mantissa, exponent = _log_parts(k, x)
    return _with_log_edges(k, x, _log_from_parts(k, mantissa - 1, exponent))


def _log1p(k: Builder, x: Value) -> Value:
    """`1 + x` is rounded, so it gives only the exponent."""
    binade = _binade(k, x + 1)
    scale = _power_of_two(k, k.bitcast(_BIAS + 2 - binade, uint32))  # 4 / 2**n, which is never subnormal
    excess = k.fma(x * 0.25, scale, k.fma(scale, 0.25, -1))
    ordinary = _log_from_parts(k, excess, k.convert(binade, float32))
    return _itself_if_tiny(k, x, _with_log_edges(k, x + 1, ordinary))


def _sine(k: Builder, angle: Value, quarter_turns: int) -> Value:
    """`sin(angle + quarter_turns * pi / 2)`."""
    rest, quadrant = _reduce(k, angle, _HALF_PI_PARTS, quarter_turns)
    square = rest * rest
    sine = k.fma(rest * square, _polynomial(k, square, coefficients.SIN), rest)
    cosine = _polynomial(k, square, (1, *coefficients.COS))
    return _flip_sign(k, k.select((quadrant & 1).equals(0), sine, cosine), quadrant << 30)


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
    """The logarithm as the sum of two floats, good to 32 bits: `log(m) = 2 atanh((m - 1) / (m + 1))`."""
    mantissa, exponent = _log_parts(k, x)
    excess, reciprocal = mantissa - 1, 1 / (mantissa + 1)
    ratio = excess * reciprocal
    ratio_error = k.fma(-ratio, excess, k.fma(ratio, -2, excess)) * reciprocal
    square, square_error = _product_and_error(k, ratio, ratio)
    cube, cube_error = _product_and_error(k, square, ratio)
    third, third_error = _float32_parts(1 / 3, 2)
    atanh = k.fma(cube, third, ratio)
    small = k.fma(cube, third, ratio - atanh) + k.fma(ratio_error, square, ratio_error)
    small = k.fma(k.fma(square_error, ratio, cube_error), third, small)
    small = k.fma(cube, _polynomial(k, square, (third_error, *coefficients.ATANH)), small)
    high, low = _sum_and_error(exponent * _LN2_PARTS[0], 2 * atanh)
    return _sum_and_error(high, k.fma(exponent, _LN2_PARTS[1], k.fma(small, 2, low)))


def _precise_exp(k: Builder, high: Value, low: Value) -> Value:
    """`exp(high + low)`, close enough that a result such as 10**2 comes out exact."""
    inside = _clamp(k, -105, 89, high)
    shifted = k.fma(inside, 1 / _LN2, _ROUNDER + 2 * _BIAS)
    whole = shifted - (_ROUNDER + 2 * _BIAS)
    rest, error = _sum_and_error(
        k.fma(whole, -_LN2_PARTS[0], inside),
        k.fma(whole, -_LN2_PARTS[1], k.select(inside.equals(high), low, 0)),
    )
    leading, small = _sum_and_error(1, rest)
    small = k.fma(rest * rest, _polynomial(k, rest, coefficients.EXPM1), k.fma(error, leading, small))
    return _scaled(k, leading + small, k.bitcast(shifted, uint32))


def power(k: Builder, base: Value, exponent: Value) -> Value:
    """With the special cases of C's pow."""
    if base.dtype != float32:
        return k.library("pow", base, exponent)
    base, exponent = k.matched(base, exponent)
    size = k.pure("abs", base)
    log_high, log_low = _precise_log(k, size)
    high, low = _product_and_error(k, _with_log_edges(k, size, log_high), exponent)
    magnitude = _precise_exp(k, high, k.fma(log_low, exponent, low))
    magnitude = k.select(size.equals(1) | exponent.equals(0), 1, magnitude)
    is_whole, half = k.pure("round", exponent).equals(exponent), exponent * 0.5
    signed = k.select(
        is_whole & k.pure("round", half).differs(half), _flip_sign(k, magnitude, base), magnitude
    )
    return k.select(~is_whole & (base < 0) & (size < math.inf), math.nan, signed)


_FLOAT32: dict[str, Callable[[Builder, Value], Value]] = {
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
}


def function(k: Builder, name: str, x: Value) -> Value:
    """exp, expm1, log, log1p, sin, cos, tanh, erf, sigmoid or softmax_weight."""
    if x.dtype == float32 or name == "softmax_weight":
        return _FLOAT32[name](k, x)
    return 1 / (1 + function(k, "exp", -x)) if name == "sigmoid" else k.library(name, x)
