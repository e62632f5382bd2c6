"""Elementwise functions whose number of steps depends on the data. Each loops until all elements are done."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from graphc.control import while_loop
from graphc.ir import dtypes
from graphc.pytorch.ops.elementwise import pointwise
from graphc.tensors import Tensor, creation, gamma, maths, trigonometry
from graphc.tensors.approximation import series
from graphc.tensors.error_functions import erfc
from graphc.tensors.operands import broadcast, cast

Step = Callable[
    [Tensor, Tensor, Tensor, Tensor], Any
]  # from x, k, and the polynomials of degrees k and k - 1

_MOST_STEPS = 16
_HUGE = 1e6  # the incomplete gamma function's loop takes about 8 * sqrt(a) steps


def _polynomial(first: Callable[[Tensor], Any], step: Step, x: Tensor, degree: Tensor) -> Tensor:
    """`first` is the one of degree 1. A negative degree gives 0."""
    x, degree = broadcast("a polynomial", x, cast(degree, dtypes.int64))

    def goes_on(k: Tensor, now: Tensor) -> Tensor:
        return maths.bitwise_and(k < degree, now == now)

    def advance(state: Any) -> Any:
        k, now, before = state
        return k + 1, maths.where(goes_on(k, now), step(x, cast(k, x.dtype), now, before), now), now

    start = creation.ones((), dtypes.int64), first(x), creation.ones(x.shape, x.dtype)
    _, value, _ = while_loop(lambda state: goes_on(*state[:2]).any(), advance, start)
    return maths.where(degree > 0, value, degree == 0)


def _chebyshev(first: Callable[[Tensor], Any], is_shifted: bool, x: Tensor, degree: Tensor) -> Tensor:
    """Inside [-1, 1], a high degree has a closed form. In float64, since errors grow with the degree."""
    x, degree = cast(x, dtypes.float64), maths.floor(abs(cast(degree, dtypes.float64))) * maths.sign(degree)
    x = 2 * x - 1 if is_shifted else x
    is_closed, angle = (abs(x) <= 1) & (degree > _MOST_STEPS), trigonometry.arccos(abs(x))
    sign, sines = maths.where(x < 0, -1, 1), maths.sin(degree * angle) / maths.sin(angle)
    closed = maths.cos(degree * angle) + sign * (first(x) - x) * maths.where(angle == 0, degree, sines)
    stepped = _polynomial(
        first, lambda x, k, now, before: 2 * x * now - before, x, maths.where(is_closed, 0, degree)
    )
    return maths.where(is_closed, maths.where(degree % 2 == 0, closed, sign * closed), stepped)


def _hermite(factor: int, x: Tensor, degree: Tensor) -> Tensor:
    """PyTorch gives NaN beyond the degree at which most values overflow."""
    value = _polynomial(
        lambda x: factor * x, lambda x, k, now, before: factor * (x * now - k * before), x, degree
    )
    return maths.where(maths.floor(degree) > (512 if x.dtype == dtypes.float64 else 128), math.nan, value)


def _greatest_common_divisor(x: Tensor, y: Tensor) -> Tensor:
    def advance(pair: Any) -> Any:
        return maths.where(pair[1] == 0, *pair), pair[0] % pair[1]

    return maths.abs(while_loop(lambda pair: (pair[1] != 0).any(), advance, tuple(broadcast("gcd", x, y)))[0])


def _deviance(a: Tensor, x: Tensor) -> Tensor:
    """`x / a - 1 - log(x / a)`, whose terms cancel near 1."""
    excess = (x - a) / a
    near = excess * excess * series([(-1) ** k / (k + 2) for k in range(30)], excess, 0.25)
    return maths.where(abs(excess) < 0.25, near, excess - maths.log(x / a))


def _log_of_density(a: Tensor, x: Tensor) -> Tensor:
    """Of `x ** a * exp(-x) / gamma(a)`."""
    large = maths.log(a / math.tau) / 2 - a * _deviance(a, x) - gamma.stirling_remainder(a)
    return maths.where(a < gamma.FAR, a * maths.log(x) - x - gamma.lgamma(a), large)


def _nearly_normal(side: int, a: Tensor, x: Tensor) -> Tensor:
    """Temme's expansion for a huge `a`, of the upper part if `side` is 1, and of the lower if it is -1."""
    eta = maths.sign(x - a) * maths.sqrt(2 * _deviance(a, x))
    small = eta.clip(-1, 1)  # beyond, the factor before it is 0
    first = series([-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835], small, 1)
    correction = (first + series([-1 / 540, -1 / 288], small, 1) / a) * maths.exp(-a * eta * eta / 2)
    return maths.add(erfc(side * eta * maths.sqrt(a / 2)) / 2, side * correction * maths.rsqrt(math.tau * a))


def _incomplete_gamma(is_upper: bool, a: Tensor, x: Tensor) -> Tensor:
    """The lower part by its series, or beyond the peak the upper by Lentz's continued fraction."""
    a, x = broadcast("igamma", cast(a, dtypes.float64), cast(x, dtypes.float64))
    by_series, density = x < a + 1, maths.exp(_log_of_density(a, x))

    def advance(state: Any) -> Any:
        k, goes_on, total, term, c, d = state
        term *= x / (a + k)
        numerator, denominator = k * (a - k), x - a + (2 * k + 1)
        c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
        new = maths.where(by_series, total + term, total * c * d)
        return (
            k + 1,
            goes_on & (abs(new - total) > 1e-15 * abs(new)),
            maths.where(goes_on, new, total),
            term,
            c,
            d,
        )

    first = 1 / maths.where(by_series, a, x - a + 1)
    start = (
        creation.ones((), x.dtype),
        (density > 0) & (a > 0) & (a < _HUGE),
        first,
        first,
        creation.full(x.shape, math.inf, x.dtype),
        first,
    )
    part = while_loop(lambda state: state[1].any(), advance, start)[2] * density
    part = maths.where((a == 0) | (x == 0) | maths.isinf(a) | maths.isinf(x), 0, part)
    value = maths.where((by_series & (a != 0)) == is_upper, 1 - part, part)
    is_huge = (a >= _HUGE) & maths.isfinite(a) & maths.isfinite(x)
    value = maths.where(is_huge, _nearly_normal(1 if is_upper else -1, a, x), value)
    is_undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & ((a == 0) | maths.isinf(a)))
    return maths.where(is_undefined, math.nan, value)


_CHEBYSHEV_STARTS: dict[str, Callable[[Tensor], Any]] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
pointwise(
    {
        **{
            f"special_{prefix}chebyshev_polynomial_{kind}": partial(_chebyshev, first, bool(prefix))
            for kind, first in _CHEBYSHEV_STARTS.items()
            for prefix in ("", "shifted_")
        },
        "special_hermite_polynomial_h": partial(_hermite, 2),
        "special_hermite_polynomial_he": partial(_hermite, 1),
        "special_laguerre_polynomial_l": partial(
            _polynomial,
            lambda x: 1 - x,
            lambda x, k, now, before: ((2 * k + 1 - x) * now - k * before) / (k + 1),
        ),
        "special_legendre_polynomial_p": partial(
            _polynomial, lambda x: x, lambda x, k, now, before: ((2 * k + 1) * x * now - k * before) / (k + 1)
        ),
        "gcd prims.gcd": _greatest_common_divisor,
        "igamma prims.igamma": partial(_incomplete_gamma, False),
        "igammac prims.igammac": partial(_incomplete_gamma, True),
    }
)
