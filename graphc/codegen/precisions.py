"""What the maths functions need to know of float32 and of float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from graphc.codegen import coefficients
from graphc.ir.dtypes import DType, float32, float64

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755")


def _parts(number: Fraction, dtype: DType, count: int) -> list[float]:
    """Floats that add up to more of `number` than one holds."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(dtype.type(float(number - sum(map(Fraction, parts))))))
    return parts


def _with_short_first(number: Fraction, bits: int) -> tuple[float, float]:
    """Two parts, of which the first has exact small multiples."""
    first = Fraction(round(number * 2**bits), 2**bits)
    return float(first), float(number - first)


@dataclass(frozen=True)
class Precision:
    digits: int  # after the point
    bias: int
    exp_range: tuple[int, int]  # beyond it, exp is 0 or infinite
    saturation: int  # beyond it, exp(-x) is lost beside 1
    ln2: Sequence[float]
    half_pi: Sequence[float]
    third: Sequence[float]
    # Polynomials, in the forms that coefficients.py states.
    exp: Sequence[float]
    expm1: Sequence[float]
    atanh: Sequence[float]
    sin: Sequence[float]
    cos: Sequence[float]

    @property
    def rounder(self) -> float:
        """Adding this rounds a small float to a whole number, which it leaves in the low bits."""
        return 1.5 * 2.0**self.digits


PRECISIONS = {
    float32: Precision(
        digits=23,
        bias=127,
        exp_range=(-105, 89),
        saturation=20,
        ln2=_with_short_first(_LN2, 9),
        half_pi=_parts(_HALF_PI, float32, 3),
        third=_parts(Fraction(1, 3), float32, 2),
        exp=coefficients.EXP,
        expm1=coefficients.EXPM1,
        atanh=coefficients.ATANH,
        sin=coefficients.SIN,
        cos=coefficients.COS,
    ),
    # Taylor's series are only a term or two longer than the best polynomials.
    float64: Precision(
        digits=52,
        bias=1023,
        exp_range=(-746, 710),
        saturation=40,
        ln2=_with_short_first(_LN2, 40),
        half_pi=_parts(_HALF_PI, float64, 3),
        third=_parts(Fraction(1, 3), float64, 2),
        exp=[1 / math.factorial(n) for n in range(1, 14)],
        expm1=[1 / math.factorial(n) for n in range(2, 14)],
        atanh=[1 / n for n in range(5, 27, 2)],
        sin=[(-1) ** (n // 2) / math.factorial(n) for n in range(3, 19, 2)],
        cos=[(-1) ** (n // 2) / math.factorial(n) for n in range(2, 18, 2)],
    ),
}
