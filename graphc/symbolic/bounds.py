"""Proofs about sizes. "False" always means "not proved", never "disproved"."""

from __future__ import annotations

import math

from graphc.symbolic.polynomial import Atom, Dim, Size, factor_out, memoized, terms_of

Interval = tuple[float, float]
# A proof tries up to two cases for each atom that it removes, so its depth bounds its cost.
_PROOF_DEPTH = 9


def _multiply(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _atom_interval(atom: Atom) -> Interval:
    if atom.op == "dim":
        return 0, math.inf
    low, high = interval(atom.args[0])
    if atom.op == "axis":
        return 0, max(high - 1, 0)
    other_low, other_high = interval(atom.args[1])
    if atom.op == "min":
        return min(low, other_low), min(high, other_high)
    if atom.op == "max":
        return max(low, other_low), max(high, other_high)
    if other_low < 0:
        return -math.inf, math.inf
    if atom.op == "%":
        return 0, max(min(other_high - 1, high if low >= 0 else math.inf), 0)
    divisors = (max(other_low, 1), max(other_high, 1))
    corners = [x if x in (math.inf, -math.inf) else x // d for x in (low, high) for d in divisors]
    return min(corners), max(corners)


@memoized
def interval(size: Size) -> Interval:
    """Numbers that `size` stays between."""
    if isinstance(size, int):
        return size, size
    low: float = 0
    high: float = 0
    for monomial, factor in size.terms:
        term: Interval = (factor, factor)
        for atom in monomial:
            term = _multiply(term, _atom_interval(atom))
        low, high = low + term[0], high + term[1]
    return low, high


@memoized
def nonnegative(size: Size, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `size >= 0` at every size. Replaces one atom at a time by its worst case."""
    low, high = interval(size)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    assert isinstance(size, Dim)
    for atom in sorted(size.atoms, key=lambda atom: (-atom.depth, -len(atom.order))):
        if atom.op != "dim":
            factor, rest = factor_out(size, atom)
            if nonnegative(factor, depth - 1):
                return _holds_at_lowest(atom, factor, rest, depth - 1)
            if nonnegative(-factor, depth - 1):
                return _holds_at_highest(atom, factor, rest, depth - 1)
    return False


def _holds_at_lowest(atom: Atom, factor: Size, rest: Size, depth: int) -> bool:
    if atom.op in ("min", "max"):
        cases = (nonnegative(factor * arg + rest, depth) for arg in atom.args)
        return all(cases) if atom.op == "min" else any(cases)
    low, _ = _atom_interval(atom)
    if low != -math.inf and nonnegative(factor * int(low) + rest, depth):
        return True
    if atom.op == "//" and isinstance(divisor := atom.args[1], int):
        return nonnegative(factor * (atom.args[0] - divisor + 1) + rest * divisor + divisor - 1, depth)
    return False


def _holds_at_highest(atom: Atom, factor: Size, rest: Size, depth: int) -> bool:
    if atom.op == "axis":
        return nonnegative(factor * (atom.args[0] - 1) + rest, depth)
    if atom.op in ("min", "max"):
        cases = (nonnegative(factor * arg + rest, depth) for arg in atom.args)
        return any(cases) if atom.op == "min" else all(cases)
    dividend, divisor = atom.args
    if atom.op == "//" and isinstance(divisor, int):
        return nonnegative(factor * dividend + rest * divisor + divisor - 1, depth)
    if not nonnegative(divisor, depth):
        return False
    if atom.op == "%" and nonnegative(factor * (divisor - 1) + rest, depth):
        return True
    return nonnegative(dividend, depth) and nonnegative(factor * dividend + rest, depth)


@memoized
def at_most(left: Size, right: Size) -> bool:
    return nonnegative(right - left)


def equal(left: Size, right: Size) -> bool:
    return left == right or (at_most(left, right) and at_most(right, left))


def _ordered(left: Size, right: Size) -> list[Size]:
    return sorted((left, right), key=lambda size: (isinstance(size, int), str(size)))


def _flattened(op: str, left: Size, right: Size) -> Size:
    """`max(max(n - 1, 0) - 1, 0)` is `max(n - 2, 0)`, so that slices of slices do not nest without end."""
    formula, limit = _ordered(left, right)
    shift = dict(terms_of(formula)).get((), 0)
    inner = formula - shift
    if isinstance(limit, int) and isinstance(inner, Dim) and inner.atom and inner.atom.op == op:
        value, bound = inner.atom.args
        if isinstance(bound, int) and (bound + shift <= limit if op == "max" else bound + shift >= limit):
            return (largest if op == "max" else smallest)(value + shift, limit)
    return Atom(op, formula, limit).size


def smallest(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else _flattened("min", left, right)


def largest(left: Size, right: Size) -> Size:
    if at_most(left, right):
        return right
    return left if at_most(right, left) else _flattened("max", left, right)
