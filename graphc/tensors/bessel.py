"""Bessel's functions of orders 0 and 1, and Airy's.

Near 0 each is a power series. Further out it is an elementary function times a smooth factor in 1/x.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from graphc.tensors import maths
from graphc.tensors.approximation import formula, interpolant, series
from graphc.tensors.gamma import EULER

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

_TERMS = range(32)
_FAR, _FAR_FOR_I, _FAR_FOR_AIRY = 2.0, 8.0, 1.5


def _hankel_factor(order: float, z: complex) -> complex:
    """`K(z) * exp(z) * sqrt(2 * z / pi)`, by the trapezoid rule on Hankel's integral."""
    points = [math.exp(step / 8) for step in range(-640, 32)]
    weights = [math.exp(-u) * u ** (order + 0.5) for u in points]
    terms = [complex(weight * (1 + u / (2 * z)) ** (order - 0.5)) for u, weight in zip(points, weights)]
    return complex(math.fsum(x.real for x in terms), math.fsum(x.imag for x in terms)) / math.fsum(weights)


def _beyond(start: float, function: Callable[[float], float]) -> Callable[[Tensor], Tensor]:
    fitted = interpolant(lambda t: function(2 * start / (t + 1)))
    return lambda x: fitted(2 * start / x - 1)


@functools.cache
def _decaying(order: float, start: float) -> Callable[[Tensor], Tensor]:
    return _beyond(start, lambda x: _hankel_factor(order, x).real)


@functools.cache
def _oscillating(order: float, start: float) -> Callable[[Tensor, float], Tensor]:
    """The real part of `exp(i * (x - phase))` times the factor. The difference would lose digits."""
    real = _beyond(start, lambda x: _hankel_factor(order, -1j * x).real)
    imaginary = _beyond(start, lambda x: _hankel_factor(order, -1j * x).imag * x)

    def wave(x: Tensor, phase: float) -> Tensor:
        p, q, cos, sin = real(x), imaginary(x) / x, math.cos(phase), math.sin(phase)
        return maths.add(maths.cos(x) * (p * cos + q * sin), maths.sin(x) * (p * sin - q * cos))

    return wave


@functools.cache
def _growing(order: int) -> Callable[[Tensor], Tensor]:
    def scaled(x: float) -> float:
        """`I(x) * exp(-x) * sqrt(x)`, by the midpoint rule on Bessel's integral."""
        count = 40 + int(6 * math.sqrt(x))
        angles = [math.pi * (k + 0.5) / count for k in range(count)]
        terms = (math.exp(-2 * x * math.sin(t / 2) ** 2) * math.cos(order * t) for t in angles)
        return math.fsum(terms) / count * math.sqrt(x)

    return _beyond(_FAR_FOR_I, scaled)


def _regular(
    order: int, sign: int, x: Tensor, reach: float, weight: Callable[[int], float] = lambda k: 1
) -> Tensor:
    """The power series of I, or with a negative `sign` of J."""
    terms = [weight(k) * sign**k / (math.factorial(k) * math.factorial(k + order)) for k in _TERMS]
    total = series(terms, x * x / 4, reach * reach / 4)
    return maths.multiply(total, x / 2) if order else total


def _singular(order: int, sign: int, x: Tensor) -> Tensor:
    """Near 0, K for a positive `sign` and `-pi / 2 * Y` for a negative one."""

    def mean_digamma(k: int) -> float:
        return math.fsum(0.5 / j for top in (k, k + order) for j in range(1, top + 1)) - EULER

    logarithm = maths.log(x) - math.log(2)
    value = _regular(order, sign, x, _FAR, mean_digamma) - logarithm * _regular(order, sign, x, _FAR)
    return maths.where(x == 0, math.inf, 1 / x - sign * value if order else value)


def _wave(order: int, x: Tensor, quarter_turns: int) -> Tensor:
    phase = (order + quarter_turns + 0.5) * math.pi / 2
    return maths.multiply(_oscillating(order, _FAR)(x, phase), math.sqrt(2 / math.pi) * maths.rsqrt(x))


def _with_parity(order: int, x: Tensor, value: Tensor) -> Tensor:
    return maths.where(x < 0, -value, value) if order else value


def _j(order: int, x: Tensor) -> Tensor:
    return maths.where(
        abs(x) < _FAR, _regular(order, -1, x, _FAR), _with_parity(order, x, _wave(order, abs(x), 0))
    )


def _y(order: int, x: Tensor) -> Tensor:
    return maths.where(x < _FAR, -2 / math.pi * _singular(order, -1, x), _wave(order, x, 1))


def _i(order: int, x: Tensor, is_scaled: bool) -> Tensor:
    near = _regular(order, 1, x, _FAR_FOR_I)
    far = _with_parity(order, x, _growing(order)(abs(x)) * maths.rsqrt(abs(x)))
    if is_scaled:
        return maths.where(abs(x) < _FAR_FOR_I, near * maths.exp(-abs(x)), far)
    root = maths.exp(abs(x) / 2)  # exp(x) itself overflows first
    return maths.where(abs(x) < _FAR_FOR_I, near, far * root * root)


def _k(order: int, x: Tensor, is_scaled: bool) -> Tensor:
    near, far = _singular(order, 1, x), _decaying(order, _FAR)(x) * math.sqrt(math.pi / 2) * maths.rsqrt(x)
    return maths.where(x < _FAR, *((near * maths.exp(x), far) if is_scaled else (near, far * maths.exp(-x))))


def _over_x(y: Tensor, x: Tensor) -> Tensor:
    """Of a function of order 1."""
    return maths.where(x == 0, 0.5, y / x)


def _named(
    name: str, body: Callable[[Tensor], Tensor], slope: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    body.__name__ = body.__qualname__ = name
    return formula(slope)(body)


# SciPy's names. A last "e" means scaled: I by exp(-abs(x)), and K by exp(x).
j0: Callable[..., Tensor] = _named("j0", lambda x: _j(0, x), lambda y, x: -j1(x))
j1: Callable[..., Tensor] = _named("j1", lambda x: _j(1, x), lambda y, x: j0(x) - _over_x(y, x))
y0: Callable[..., Tensor] = _named("y0", lambda x: _y(0, x), lambda y, x: -y1(x))
y1: Callable[..., Tensor] = _named("y1", lambda x: _y(1, x), lambda y, x: y0(x) - y / x)
i0: Callable[..., Tensor] = _named("i0", lambda x: _i(0, x, False), lambda y, x: i1(x))
i1: Callable[..., Tensor] = _named("i1", lambda x: _i(1, x, False), lambda y, x: i0(x) - _over_x(y, x))
k0: Callable[..., Tensor] = _named("k0", lambda x: _k(0, x, False), lambda y, x: -k1(x))
k1: Callable[..., Tensor] = _named("k1", lambda x: _k(1, x, False), lambda y, x: -k0(x) - y / x)
i0e: Callable[..., Tensor] = _named("i0e", lambda x: _i(0, x, True), lambda y, x: i1e(x) - maths.sign(x) * y)
i1e: Callable[..., Tensor] = _named(
    "i1e", lambda x: _i(1, x, True), lambda y, x: i0e(x) - _over_x(y, x) - maths.sign(x) * y
)
k0e: Callable[..., Tensor] = _named("k0e", lambda x: _k(0, x, True), lambda y, x: y - k1e(x))
k1e: Callable[..., Tensor] = _named("k1e", lambda x: _k(1, x, True), lambda y, x: y - k0e(x) - y / x)


def _airy(x: Tensor, is_slope: bool) -> Tensor:
    terms = [3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3), 0.0]
    for k in range(3, 40):  # from y'' = x * y
        terms.append(terms[k - 3] / (k * (k - 1)))
    near = series([k * term for k, term in enumerate(terms)][1:] if is_slope else terms, x, _FAR_FOR_AIRY)
    order, start, root = (1 + is_slope) / 3, 2 / 3 * _FAR_FOR_AIRY**1.5, maths.sqrt(abs(x))
    z, scale = 2 / 3 * abs(x) * root, (maths.sqrt if is_slope else maths.rsqrt)(root) / math.sqrt(math.pi)
    decay = _decaying(order, start)(z) * maths.exp(-z) * (-0.5 if is_slope else 0.5)
    wave = _oscillating(order, start)(z, (0.25 + is_slope / 2) * math.pi)
    return maths.where(abs(x) < _FAR_FOR_AIRY, near, scale * maths.where(x > 0, decay, wave))


airy_ai: Callable[..., Tensor] = _named("airy_ai", lambda x: _airy(x, False), lambda y, x: _airy_slope(x))
_airy_slope: Callable[..., Tensor] = _named(
    "airy_slope", lambda x: _airy(x, True), lambda y, x: x * airy_ai(x)
)
