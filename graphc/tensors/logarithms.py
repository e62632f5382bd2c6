"""Logarithms and powers in other bases, and sums of numbers that are given as logarithms."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphc.ir import dtypes
from graphc.tensors import maths
from graphc.tensors.approximation import formula
from graphc.tensors.floats import frexp

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

_LOG_2, _LOG_10 = math.log(2), math.log(10)


@formula(lambda y, x: y * _LOG_2, takes_complex=True)
def exp2(x: Tensor) -> Tensor:
    """2 to the power `x`."""
    return maths.pow(2, x)


@formula(lambda y, x: 1 / _LOG_2 / x, takes_complex=True)
def log2(x: Tensor) -> Tensor:
    """The logarithm to base 2. It is exact for powers of 2."""
    fraction, power = frexp(x)
    is_low = fraction < math.sqrt(0.5)  # near 1, the two terms must not cancel
    return maths.add(power - is_low, maths.log(maths.where(is_low, fraction * 2, fraction)) / _LOG_2)


@formula(lambda y, x: 1 / _LOG_10 / x, takes_complex=True)
def log10(x: Tensor) -> Tensor:
    """The logarithm to base 10. It is exact for powers of 10."""
    y = maths.log(x) / _LOG_10
    is_whole = abs(y - y.round()) <= abs(y) * (3 / 2 ** dtypes.digits(x.dtype))  # but for rounding errors
    return maths.where(is_whole, y.round(), y)


def _gap(x: Tensor, y: Tensor) -> Tensor:
    """Equal infinities have none."""
    return maths.where(x == y, 0, x - y)


@formula(lambda total, x, y: maths.sigmoid(_gap(x, y)), lambda total, x, y: maths.sigmoid(_gap(y, x)))
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    """`log(exp(x) + exp(y))`, without overflow."""
    return maths.add(maths.maximum(x, y), maths.log1p(maths.exp(-abs(_gap(x, y)))))


@formula(
    lambda total, x, y: maths.sigmoid(_gap(x, y) * _LOG_2),
    lambda total, x, y: maths.sigmoid(_gap(y, x) * _LOG_2),
)
def logaddexp2(x: Tensor, y: Tensor) -> Tensor:
    """`log2(2 ** x + 2 ** y)`, without overflow."""
    return maths.add(maths.maximum(x, y), maths.log1p(exp2(-abs(_gap(x, y)))) / _LOG_2)
