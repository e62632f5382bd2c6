"""The relatives of `erf`, and the normal distribution's functions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphc.ir import dtypes
from graphc.tensors import maths
from graphc.tensors.approximation import formula, interpolant
from graphc.tensors.floats import copysign

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

_SLOPE = 2 / math.sqrt(math.pi)  # of erf at 0
_MIDDLE = 3.0


@interpolant
def _flattened_erfcx(t: float) -> float:
    """`(x + 0.5) * erfcx(x)`, with all of x > 0 mapped to `t`."""
    x = _MIDDLE * (1 + t) / (1 - t)
    if x < 1:
        return (x + 0.5) * math.exp(x * x) * math.erfc(x)
    fraction = x
    for k in range(400, 0, -1):  # Laplace's continued fraction
        fraction = x + k / 2 / fraction
    return (x + 0.5) / fraction / math.sqrt(math.pi)


def _erfcx_of_size(x: Tensor) -> Tensor:
    return maths.divide(_flattened_erfcx(1 - 2 * _MIDDLE / (abs(x) + _MIDDLE)), abs(x) + 0.5)


def _exp_of_square(x: Tensor, sign: int) -> Tensor:
    """`exp` would magnify the square's rounding, so its larger part is exact."""
    x = maths.minimum(abs(x), 40)
    coarse = maths.floor(x * 64) / 64
    return maths.multiply(maths.exp(sign * coarse * coarse), maths.exp(sign * (x - coarse) * (x + coarse)))


@formula(lambda y, x: 2 * x * y - _SLOPE)
def erfcx(x: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)`, without underflow."""
    return maths.where(x < 0, 2 * _exp_of_square(x, 1) - _erfcx_of_size(x), _erfcx_of_size(x))


@formula(lambda y, x: -_SLOPE * _exp_of_square(x, -1))
def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)`, accurate where that is small."""
    return maths.where(x < 0.5, 1 - maths.erf(x), _exp_of_square(x, -1) * _erfcx_of_size(x))


def _inverse(x: Tensor, rest: Tensor) -> Tensor:
    """`erfinv(x)` for x >= 0. `rest` is `1 - x`, and the smaller of the two is exact."""
    is_central = x < 0.5
    depth = -maths.where(is_central, maths.log1p(-x * x), maths.log(rest * (1 + x)))
    shape = 0.147  # Winitzki's estimate, which is within 0.4%
    offset = 2 / (math.pi * shape) - depth / 2
    y = maths.sqrt(maths.maximum(maths.sqrt(offset * offset + depth / shape) - offset, 0))
    for _ in range(3 if x.dtype == dtypes.float64 else 2):  # Newton's steps, on the logarithm of erfc
        scaled = _erfcx_of_size(y)
        in_tail = maths.log(scaled) - y * y - maths.log(rest)
        y += maths.where(is_central, maths.log1p((x - maths.erf(y)) / rest), in_tail) * scaled / _SLOPE
    return maths.where(rest == 0, math.inf, y)


@formula(lambda y, x: maths.exp(y * y) / _SLOPE)
def erfinv(x: Tensor) -> Tensor:
    """The inverse of `erf`."""
    return copysign(_inverse(abs(x), 1 - abs(x)), x)


@formula(lambda y, p: math.sqrt(2 * math.pi) * maths.exp(y * y / 2))
def ndtri(p: Tensor) -> Tensor:
    """The standard normal distribution's quantile."""
    return copysign(math.sqrt(2) * _inverse(abs(2 * p - 1), 2 * maths.minimum(p, 1 - p)), p - 0.5)


@formula(lambda y, x: math.sqrt(2 / math.pi) / erfcx(-x * math.sqrt(0.5)))
def log_ndtr(x: Tensor) -> Tensor:
    """The logarithm of the standard normal distribution's cumulative probability."""
    t = x * math.sqrt(0.5)
    half = _erfcx_of_size(t) / 2
    return maths.where(x < 0, maths.log(half) - t * t, maths.log1p(-half * _exp_of_square(t, -1)))
