"""For functions that are formulas over the primitives: polynomials, and exact gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.elementwise import COMPLEX
from graphc.ir.gradients import widened
from graphc.tensors import core, maths
from graphc.tensors.operands import Operand, apply, broadcast, cast, composite, promoted, widen

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

_NODES = 56


def formula(
    *slopes: Callable[..., Any], takes_complex: bool = False
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Make an elementwise function of a body, which gets float32 or float64 tensors of one shape.

    Each slope gets the result and the operands, and gives the derivative by one operand. The body's own
    derivative would be less exact, and NaN wherever a branch that is not taken overflows. For complex
    numbers, the body is the function of its name in `complex_maths.py`.
    """

    def gradient(t: Any, g: Tensor, y: Tensor, *operands: Tensor) -> list[Tensor]:
        return [g * slope(y, *operands) for slope in slopes]

    def define(body: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @composite(gradient=widened(gradient), takes_complex=takes_complex)
        @functools.wraps(body)
        def op(*operands: Tensor) -> Tensor:
            if dtypes.is_complex((z := operands[0]).dtype):
                return apply(COMPLEX, *getattr(core.complex_maths, body.__name__)(z.real, z.imag))
            return cast(body(*map(widen, operands)), operands[0].dtype)

        @functools.wraps(body)
        def function(*operands: Operand) -> Tensor:
            return apply(op, *broadcast(op.name, *promoted(op.name, *operands, floating=True)))

        return function

    return define


def _significant(coefficients: Sequence[float], sizes: Sequence[float], dtype: DType) -> Sequence[float]:
    """Up to the last whose term has a size that shows in `dtype`."""
    least = max(sizes) * 2.0 ** -min(dtypes.digits(dtype) + 2, 51)
    return coefficients[: max(at for at, size in enumerate(sizes) if size > least) + 1]


def _horner(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = maths.add(total * x, coefficient)
    return total  # type: ignore[no-any-return]


def series(coefficients: Sequence[float], x: Tensor, reach: float) -> Tensor:
    """A power series, from its constant term, for `abs(x) <= reach`."""
    sizes = [abs(coefficient) * reach**power for power, coefficient in enumerate(coefficients)]
    unit = 2.0 ** math.ceil(math.log2(reach))  # on the unit interval, no coefficient underflows
    scaled = [term * unit**power for power, term in enumerate(_significant(coefficients, sizes, x.dtype))]
    return _horner(scaled, x if unit == 1 else x / unit)


def interpolant(function: Callable[[float], float]) -> Callable[[Tensor], Tensor]:
    """Chebyshev's interpolant of a smooth function on (-1, 1), as exact as its argument's dtype.

    It is evaluated in powers, so its coefficients must fall fast: by more than 1 + sqrt(2) for each degree.
    """

    @functools.cache
    def coefficients() -> list[float]:
        def cosine(multiple: int) -> float:
            return math.cos(math.pi * (multiple % (4 * _NODES)) / (2 * _NODES))

        values = {odd: function(cosine(odd)) for odd in range(1, 2 * _NODES, 2)}
        return [
            math.fsum(value * cosine(degree * odd) for odd, value in values.items())
            * (2 - (not degree))
            / _NODES
            for degree in range(_NODES)
        ]

    @functools.cache
    def in_powers(dtype: DType) -> list[float]:
        terms = _significant(coefficients(), list(map(abs, coefficients())), dtype)
        return list(map(float, np.polynomial.chebyshev.cheb2poly(terms)))

    return lambda t: _horner(in_powers(t.dtype), t)
