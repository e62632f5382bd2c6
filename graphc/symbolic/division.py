"""Floor division and modulo of polynomials. Every simplification assumes that no divisor is 0."""

from __future__ import annotations

import math
from typing import overload

from graphc.errors import ShapeError
from graphc.symbolic import bounds
from graphc.symbolic.polynomial import Atom, Dim, Size, collect, factor_out, memoized, terms_of


def _whole_multiples(dividend: Size, divisor: Size) -> Size:
    """The quotient of those terms that the divisor's leading term divides exactly."""
    leading, scale = terms_of(divisor)[0]
    quotient = []
    for monomial, factor in terms_of(dividend):
        left = list(monomial)
        for atom in leading:
            if atom in left:
                left.remove(atom)
        if len(left) + len(leading) == len(monomial) and (factor % scale == 0 or not monomial):
            quotient.append((tuple(left), factor // scale))
    return collect(quotient)


def _below(size: Size, limit: Size) -> bool:
    return size == 0 or (bounds.nonnegative(size) and bounds.nonnegative(limit - 1 - size))


@memoized
def divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """`divmod`, rounding down as Python does."""
    if divisor == 0:
        raise ShapeError(f"the size {dividend} is divided by 0")
    if isinstance(divisor, int):
        if isinstance(dividend, int):
            return divmod(dividend, divisor)
        if divisor < 0:
            quotient, remainder = divide(-dividend, -divisor)
            return quotient, -remainder
    whole: Size = 0
    rest = dividend
    for _ in terms_of(dividend):
        step = _whole_multiples(rest, divisor)
        if step == 0:
            break
        whole, rest = whole + step, rest - step * divisor
    if _below(rest, divisor):
        return whole, rest
    if len(terms_of(divisor)) > 1:
        whole, rest = 0, dividend  # long division that leaves a remainder only adds terms
    if isinstance(divisor, int) and isinstance(rest, Dim):
        quotient, remainder = _divide_by_number(rest, divisor)
        return whole + quotient, remainder
    return whole + Atom("//", rest, divisor).size, Atom("%", rest, divisor).size


def _divide_by_number(dividend: Dim, divisor: int) -> tuple[Size, Size]:
    # (g * coarse + fine) // (g * d) is coarse // d, if fine stays below g.
    for common in sorted({math.gcd(factor, divisor) for _, factor in dividend.terms} - {1}, reverse=True):
        coarse = _whole_multiples(dividend, common)
        fine = dividend - coarse * common
        if _below(fine, common):
            quotient, remainder = divide(coarse, divisor // common)
            return quotient, remainder * common + fine
    quotient, remainder = Atom("//", dividend, divisor).size, Atom("%", dividend, divisor).size
    inner = dividend.atom
    if inner and inner.op in ("//", "%") and isinstance(first := inner.args[1], int):
        if inner.op == "//":
            quotient = inner.args[0] // (first * divisor)
        elif first % divisor == 0:
            return inner.args[0] // divisor % (first // divisor), inner.args[0] % divisor
    return quotient, remainder


def _divisions(size: Size) -> int:
    return sum(atom.op in ("//", "%") for atom in size.atoms) if isinstance(size, Dim) else 0


@memoized
def recombine(size: Size) -> Size:
    """Undo what splitting an index left behind: `x // d * d + x % d` is `x`."""
    for atom in size.atoms if isinstance(size, Dim) else ():
        if atom.op == "%":
            dividend, divisor = atom.args
            factor, rest = factor_out(size, atom)
            joined = factor * (dividend - dividend // divisor * divisor) + rest
            if _divisions(joined) < _divisions(size):
                return recombine(joined)
    return size


@overload
def ceil_div(size: int, divisor: int) -> int: ...
@overload
def ceil_div(size: Size, divisor: Size) -> Size: ...
def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


@overload
def round_up(size: int, multiple: int) -> int: ...
@overload
def round_up(size: Size, multiple: int) -> Size: ...
def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple
