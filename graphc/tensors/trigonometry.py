"""The trigonometric and hyperbolic functions that are no primitives, and their inverses."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphc.ir.dtypes import is_complex
from graphc.tensors import maths
from graphc.tensors.approximation import formula, interpolant
from graphc.tensors.floats import copysign, signbit
from graphc.tensors.operands import Operand, as_float

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


_LOW_SLOPE = 0.5  # below it, the polynomial takes a slope as it is


@interpolant
def _arctan_remainder(t: float) -> float:
    """`(arctan(r) - r) / r**3`, where `t` is `8 * r * r - 1`."""
    return -math.fsum((-(t + 1) / 8) ** k / (2 * k + 3) for k in range(30))


def _acute_angle(slope: Tensor) -> Tensor:
    """As a small angle from 0, from 45 or from 90 degrees, which takes a short polynomial."""
    is_low, is_steep = slope < _LOW_SLOPE, slope > 1 / _LOW_SLOPE
    above = maths.where(is_steep, -1, maths.where(is_low, slope, slope - 1))
    rest = above / maths.where(is_low, 1, maths.where(is_steep, slope, slope + 1))
    angle = rest + rest * (rest * rest) * _arctan_remainder(8 * (rest * rest) - 1)
    return maths.where(is_low, angle, maths.where(is_steep, angle + math.pi / 2, angle + math.pi / 4))


def _sides(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The larger size, and the smaller one's ratio to it."""
    long, short = maths.maximum(abs(x), abs(y)), maths.minimum(abs(x), abs(y))
    return long, maths.where(long == 0, 0, maths.where(long == short, 1, short / long))


def _over(x: Tensor, length: Tensor) -> Tensor:
    return maths.where(length == 0, 0, x / length)


@formula(lambda r, x, y: _over(x, r), lambda r, x, y: _over(y, r))
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """`sqrt(x * x + y * y)`, without overflow."""
    long, ratio = _sides(x, y)
    plain = maths.sqrt(x * x + y * y)  # exact for whole triangles
    length = maths.where((long > 1e-15) & (long < 1e15), plain, long * maths.sqrt(1 + ratio * ratio))
    return maths.where(maths.isinf(x) | maths.isinf(y), math.inf, length)


@formula(
    lambda angle, y, x: _over(_over(x, hypot(x, y)), hypot(x, y)),
    lambda angle, y, x: _over(_over(-y, hypot(x, y)), hypot(x, y)),
)
def arctan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    angle = _acute_angle(_sides(x, y)[1])
    angle = maths.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(maths.where(signbit(x), math.pi - angle, angle), y)


@formula(lambda y, x: 1 + y * y, takes_complex=True)
def tan(x: Tensor) -> Tensor:
    """The tangent."""
    return maths.divide(maths.sin(x), maths.cos(x))


def _other_side(x: Tensor) -> Tensor:
    return maths.sqrt((1 - x) * (1 + x))


@formula(lambda y, x: 1 / _other_side(x), takes_complex=True)
def arcsin(x: Tensor) -> Tensor:
    """The inverse of `sin`."""
    return arctan2(x, _other_side(x))


@formula(lambda y, x: -1 / _other_side(x), takes_complex=True)
def arccos(x: Tensor) -> Tensor:
    """The inverse of `cos`."""
    return arctan2(_other_side(x), x)


@formula(lambda y, x: 1 / (1 + x * x), takes_complex=True)
def arctan(x: Tensor) -> Tensor:
    """The inverse of `tan`."""
    return copysign(_acute_angle(abs(x)), x)


@formula(lambda y, x: sinh(x), takes_complex=True)
def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    root = maths.exp(abs(x) / 2)  # exp(x) itself overflows before cosh does
    return maths.add(root / 2 * root, 0.5 / root / root)


@formula(lambda y, x: cosh(x), takes_complex=True)
def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return maths.multiply(maths.tanh(x), cosh(x))


def _large_or(x: Tensor, otherwise: Tensor) -> Tensor:
    """arcsinh and arccosh are both log(2x) long before x * x overflows."""
    return maths.where(x > 1e9, maths.log(x) + math.log(2), otherwise)


@formula(lambda y, x: maths.rsqrt(1 + x * x) if is_complex(x.dtype) else 1 / hypot(x, 1), takes_complex=True)
def arcsinh(x: Tensor) -> Tensor:
    """The inverse of `sinh`."""
    return copysign(_large_or(abs(x), maths.log1p(abs(x) + x * x / (1 + maths.sqrt(1 + x * x)))), x)


@formula(lambda y, x: maths.rsqrt(x - 1) * maths.rsqrt(x + 1), takes_complex=True)
def arccosh(x: Tensor) -> Tensor:
    """The inverse of `cosh`."""
    return _large_or(x, maths.log1p(x - 1 + maths.sqrt(x - 1) * maths.sqrt(x + 1)))


@formula(lambda y, x: 1 / ((1 - x) * (1 + x)), takes_complex=True)
def arctanh(x: Tensor) -> Tensor:
    """The inverse of `tanh`."""
    return copysign(maths.log1p(2 * abs(x) / (1 - abs(x))) / 2, x)


def deg2rad(x: Operand) -> Tensor:
    """Degrees as radians."""
    return maths.multiply(as_float(x, "deg2rad"), math.pi / 180)


def rad2deg(x: Operand) -> Tensor:
    """Radians as degrees."""
    return maths.multiply(as_float(x, "rad2deg"), 180 / math.pi)
