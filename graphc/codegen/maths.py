"""float32 functions as polynomials, which run on vectors. float64 goes to the platform's library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Value
from graphc.ir.dtypes import float32, int32

# Adding this rounds a small float to a whole number, and leaves that number in its low bits.
_ROUNDER = 1.5 * 2**23
# ln 2 in two parts; the first is short enough that its small multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.00836871, 0.00138146)


def _polynomial(k: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = k.typed(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, coefficient)
    return total


def _exp_parts(k: Builder, x: Value) -> tuple[Value, Value]:
    """`(m, n)` with `exp(x) = m * 2**n`; n is in the low bits of an int32."""
    shifted = k.fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = k.fma(whole, -_LN2_LOW, k.fma(whole, -_LN2_HIGH, x))
    return _polynomial(k, rest, _EXP), k.bitcast(shifted, int32)


def _power_of_two(k: Builder, exponent: Value) -> Value:
    return k.bitcast((exponent + 127) << 23, float32)


def _exp(k: Builder, x: Value) -> Value:
    mantissa, exponent = _exp_parts(k, k.minimum(89.0, k.maximum(-104.0, x)))
    # Two steps, since neither the subnormal results' scale nor the largest one is a float32.
    first = exponent >> 1
    return mantissa * _power_of_two(k, first) * _power_of_two(k, exponent - first)


def softmax_weight(k: Builder, x: Value) -> Value:
    """`exp(x)` for `x <= 0` or NaN, where what would be subnormal may be 0: it is added to at least 1."""
    if x.dtype != float32:
        return k.library("exp", x)
    mantissa, exponent = _exp_parts(k, k.maximum(-88.0, x))
    return mantissa * _power_of_two(k, exponent)


_FLOAT32: dict[str, Callable[[Builder, Value], Value]] = {"exp": _exp}


def function(k: Builder, name: str, x: Value) -> Value:
    """exp, expm1, log, log1p, sin, cos, tanh, erf or sigmoid."""
    if x.dtype == float32 and name in _FLOAT32:
        return _FLOAT32[name](k, x)
    return 1 / (1 + function(k, "exp", -x)) if name == "sigmoid" else k.library(name, x)


def power(k: Builder, base: Value, exponent: Value) -> Value:
    return k.library("pow", base, exponent)
