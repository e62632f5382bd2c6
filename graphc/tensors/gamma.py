"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.tensors import maths, shapes
from graphc.tensors.approximation import formula, series
from graphc.tensors.creation import iota
from graphc.tensors.operands import Operand, as_int, cast
from graphc.tensors.trigonometry import tan

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

EULER = 0.5772156649015329
FAR = 10  # from here on, the asymptotic series reach float64's precision
_BERNOULLI = dict(
    zip(range(2, 18, 2), [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510])
)


def _zeta_tail(s: Any, start: Any) -> Any:
    """The sum of `k ** -s` from `start`, over its first term, by Euler and Maclaurin's formula."""
    total, factor = start / (s - 1) + 0.5, s / start
    for k, number in _BERNOULLI.items():
        total = total + factor * (number / math.factorial(k))
        factor = factor * ((s + (k - 1)) / start) * ((s + k) / start)
    return total


@functools.cache
def _around_two() -> list[float]:
    """Taylor's series of `lgamma(2 + z) / z`."""
    zetas = {s: math.fsum([*(k**-s for k in range(2, 40)), _zeta_tail(s, 40) * 40**-s]) for s in range(2, 32)}
    return [1 - EULER, *((-1) ** s * value / s for s, value in zetas.items())]


def stirling_remainder(x: Tensor) -> Tensor:
    """What Stirling's formula lacks of `lgamma(x)`, for `x >= FAR`."""
    terms = [number / (k * (k - 1)) for k, number in _BERNOULLI.items()]
    return maths.divide(series(terms, 1 / (x * x), FAR**-2), x)


def _lgamma_of_positive(x: Tensor) -> Tensor:
    whole = maths.round(x)
    z = x - whole
    steps = functools.reduce(maths.multiply, (maths.where(whole > k, z + k, 1) for k in range(2, FAR)))
    near = z * series(_around_two(), z, 0.5) + maths.log(maths.where(whole == 0, x, steps)) * maths.sign(
        whole - 0.5
    )
    far = (x - 0.5) * (maths.log(x) - 1) + (math.log(2 * math.pi) - 1) / 2 + stirling_remainder(x)
    return maths.where(x < FAR, near - maths.where(whole < 2, maths.log1p(z), 0), far)


@formula(lambda y, x: digamma(x))
def lgamma(x: Tensor) -> Tensor:
    """The logarithm of the gamma function's size."""
    value, sine = _lgamma_of_positive(abs(x)), abs(maths.sin(math.pi * (x - maths.round(x))))
    reflected = -maths.log(sine / math.pi) - maths.log(-x) - value
    return maths.where((x < 0) & (x > -math.inf), maths.where(sine == 0, math.inf, reflected), value)


@formula(lambda y, x: polygamma(1, x))
def digamma(x: Tensor) -> Tensor:
    """The derivative of `lgamma`."""
    positive = maths.where(x < 0, 1 - x, x)
    far, terms = positive + FAR, [number / k for k, number in _BERNOULLI.items()]
    value = maths.log(far) - 0.5 / far - series(terms, 1 / (far * far), FAR**-2) / (far * far)
    for k in reversed(range(FAR)):
        value -= 1 / (positive + k if k else positive)
    turn = x - maths.round(x)
    return maths.where(x < 0, maths.where(turn == 0, math.nan, value - math.pi / tan(math.pi * turn)), value)


@formula(lambda y, x: polygamma(2, x))
def _trigamma(x: Tensor) -> Tensor:
    positive = maths.where(x < 0, 1 - x, x)
    inverse = 1 / (positive + FAR)
    square = inverse * inverse
    value = inverse + square * (0.5 + inverse * series(list(_BERNOULLI.values()), square, FAR**-2))
    for k in reversed(range(FAR)):
        value += (1 / (positive + k)) ** 2
    return maths.where(x < 0, (math.pi / maths.sin(math.pi * (x - maths.round(x)))) ** 2 - value, value)


def _zeta_of_positive(s: Tensor, q: Tensor) -> Tensor:
    first = maths.pow(q[..., None] + cast(iota(FAR), q.dtype), -s[..., None]).sum(-1)
    term = maths.pow(q + FAR, -s)
    return maths.add(first, maths.where(term == 0, 0, term * _zeta_tail(s, q + FAR)))


def _by_exponent(y: Tensor, s: Tensor, q: Tensor) -> Tensor:
    """It has no closed form. NaN shows that, and costs nothing unless it is asked for."""
    return maths.multiply(y, math.nan)


@formula(_by_exponent, lambda y, s, q: -s * zeta(s + 1, q))
def zeta(s: Tensor, q: Tensor) -> Tensor:
    """The sum of `(q + k) ** -s` over k = 0, 1, 2, ... It works in float64. Its gradient in `s` is NaN."""
    dtype, (s, q) = s.dtype, (cast(x, dtypes.float64) for x in (s, q))
    part = maths.where(q > 0, q, q - maths.floor(q))
    # The terms that are negative are the difference of two more sums.
    sums = _zeta_of_positive(s[..., None], shapes.stack([part, maths.ceil(q) - q, 1 - q], -1))
    negative = maths.where(s % 2 == 0, 1, -1) * (sums[..., 1] - sums[..., 2])
    below = maths.where(part == 0, math.inf, maths.where(s % 1 == 0, sums[..., 0] + negative, math.nan))
    value = maths.where(q > 0, sums[..., 0], below)
    return cast(maths.where(s > 1, value, maths.where(s == 1, math.inf, math.nan)), dtype)


@functools.cache
def _derivative_of_digamma(order: int) -> Callable[[Operand], Tensor]:
    def body(x: Tensor) -> Tensor:
        factor = (-1) ** (order + 1) * math.prod(map(float, range(1, order + 1)))
        return cast(factor * zeta(order + 1, cast(x, dtypes.float64)), x.dtype)

    body.__name__ = f"polygamma_{order}"
    return formula(lambda y, x: polygamma(order + 1, x))(body)


def polygamma(order: int, x: Operand) -> Tensor:
    """That derivative of `digamma`."""
    if as_int(order, "polygamma", "the order") < 0:
        raise UsageError(f"polygamma: the order cannot be negative, but it is {order}")
    return (_derivative_of_digamma(order) if order > 1 else _trigamma if order else digamma)(x)
