"""Fit the coefficients of graphc/codegen/maths.py. It needs mpmath, which comes with PyTorch.

python tools/fit_maths.py > graphc/codegen/coefficients.py
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import mpmath
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
HALF_LN2 = math.log(2) / 2 + 1e-4  # the reductions overshoot a little
QUARTER_PI = math.pi / 4 + 0.05
ERF_IS_ONE = 3.9375


def nodes(low: float, high: float) -> Floats:
    """Denser at the ends, where a fit strays most. An even count leaves out a symmetric range's 0."""
    return (low + high) / 2 - (high - low) / 2 * np.cos(np.pi * (np.arange(1000) + 0.5) / 1000)


def powers(x: Floats, exponents: Iterable[int]) -> Floats:
    return np.stack([x**exponent for exponent in exponents], axis=1)


def minimax(terms: Floats, target: Floats, weight: Callable[[Floats], Floats]) -> tuple[Floats, float]:
    """Float32 coefficients with the least largest `weight(coefficients) * (terms @ coefficients - target)`.

    Lawson's iteration: least squares, with more say each round for the points that are furthest off. The
    coefficients are rounded one at a time, so that the later ones make up for it.
    """
    found = np.zeros(terms.shape[1])
    for rounded in range(len(found)):
        say, rest = np.ones(len(target)), target - terms[:, :rounded] @ found[:rounded]
        for _ in range(400):
            scale = weight(found) * np.sqrt(say)
            found[rounded:] = np.linalg.lstsq(terms[:, rounded:] * scale[:, None], rest * scale)[0]
            say *= np.abs(weight(found) * (terms @ found - target))
            say = say / say.sum() + 1e-12
        found[rounded] = np.float32(found[rounded])
    return found, float(np.abs(weight(found) * (terms @ found - target)).max())


def show(name: str, coefficients: Iterable[float]) -> None:
    print(f"{name} = (", *(f"    {np.float32(value)!s}," for value in coefficients), ")", sep="\n")


def polynomial(name: str, formula: str, terms: Floats, exact: Floats, leading: Floats | float) -> None:
    """`exact`, as `leading` and a sum of `terms`."""
    coefficients, error = minimax(terms, exact - leading, lambda _: 1 / np.abs(exact))
    print(f"\n# {formula}; relative error {error:.1e}")
    show(name, coefficients)


def erf() -> None:
    x = nodes(0, ERF_IS_ONE)
    inside = np.vectorize(math.erf)(x)
    slope = np.sqrt(np.vectorize(math.erfc)(x) * (1 + inside))  # of log(erf) against log(y)
    y = 2 * inside / (1 + slope)
    p_terms, q_terms = powers(x, (3, 5, 7)), powers(x, (2, 4, 6, 8))
    first = float(np.float32(math.sqrt(math.pi) / 2))  # Q(0) alone decides the error for small x

    def weight(found: Floats) -> Floats:
        # Where the slope vanishes, the square of y's error is what counts.
        return (slope + 1e-4) / y / (first + q_terms @ found[:4])

    coefficients, error = minimax(np.hstack([q_terms * y[:, None], -p_terms]), x - first * y, weight)
    print("\n# erf(x) = y / (1 + y**2 / 4), with y = (x + x**3 P(x**2)) / Q(x**2), for |x| < ERF_IS_ONE;")
    print(f"# relative error {error:.1e}\nERF_IS_ONE = {ERF_IS_ONE}")
    show("ERF_P", coefficients[4:])
    show("ERF_Q", [first, *coefficients[:4]])


def rough_erfc() -> None:
    x = nodes(0, ERF_IS_ONE)
    exact = np.vectorize(math.erfc)(x)
    coefficients, error = minimax(
        powers(x, range(1, 7)), np.log2(exact), lambda _: (exact + 1e-4) * math.log(2)
    )
    print(f"\n# erfc(x) = 2**(x P(x)) from 0 to ERF_IS_ONE; absolute error {error:.1e}")
    show("LOG2_ERFC", coefficients)


def erfc() -> None:
    """For float64, so it is fitted in more digits than that has."""

    def exact(t: mpmath.mpf) -> mpmath.mpf:
        x = 9.6 / (t + 2.2) - 2
        return mpmath.erfc(x) * mpmath.exp(x * x)

    with mpmath.workdps(40):
        coefficients, error = mpmath.chebyfit(exact, [-1, 1], 17, error=True)
    print(f"\n# erfc(x) = exp(-x**2) P(9.6 / (x + 2) - 2.2) from 1 to 6; absolute error {float(error):.1e}")
    print("ERFC = (", *(f"    {float(value)}," for value in reversed(coefficients)), ")", sep="\n")


def main() -> None:
    print('"""Minimax polynomials P, from the constant term up. Written by tools/fit_maths.py."""')
    x = nodes(-HALF_LN2, HALF_LN2)
    polynomial("EXP", "exp(x) = 1 + x P(x) for |x| < ln(2) / 2", powers(x, range(1, 6)), np.exp(x), 1)
    polynomial(
        "EXPM1", "expm1(x) = x + x**2 P(x) for |x| < ln(2) / 2", powers(x, range(2, 7)), np.expm1(x), x
    )
    x = nodes(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    formula = "log1p(x) = x + x**2 P(x) for 1 + x from sqrt(1/2) to sqrt(2)"
    polynomial("LOG1P", formula, powers(x, range(2, 10)), np.log1p(x), x)
    x = nodes(0, 3 - math.sqrt(8))
    formula = "atanh(x) = x + x**3 / 3 + x**5 P(x**2) for |x| < 3 - sqrt(8)"
    polynomial("ATANH", formula, powers(x, (5, 7, 9)), np.arctanh(x), x + x**3 / 3)
    x = nodes(0, QUARTER_PI)
    polynomial("SIN", "sin(x) = x + x**3 P(x**2) for |x| < pi / 4", powers(x, (3, 5, 7)), np.sin(x), x)
    polynomial("COS", "cos(x) = 1 + x**2 P(x**2) for |x| < pi / 4", powers(x, (2, 4, 6)), np.cos(x), 1)
    erf()
    erfc()
    rough_erfc()


if __name__ == "__main__":
    main()
