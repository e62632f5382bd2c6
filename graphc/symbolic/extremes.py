"""The most that a formula can be, where some of its dims are known only to lie below a bound."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, reduce

from graphc.symbolic.bounds import largest, nonnegative, smallest
from graphc.symbolic.polynomial import Atom, Dim, Size, product, terms_of

_Span = tuple[Size, Size]  # the least and the most


def _times(left: _Span, right: _Span) -> _Span:
    if nonnegative(left[0]) and nonnegative(right[0]):
        return left[0] * right[0], left[1] * right[1]
    corners = [a * b for a in left for b in right]
    return reduce(smallest, corners), reduce(largest, corners)


def envelope(sizes: Iterable[Size]) -> Size:
    """No less than any of them, and as short as they are: each term is the largest of its kind."""
    factors: dict[tuple[Atom, ...], list[int]] = {}
    distinct = dict.fromkeys(sizes)
    for size in distinct:
        for monomial, factor in terms_of(size):
            factors.setdefault(monomial, []).append(factor)
    total: Size = 0
    for monomial, found in factors.items():
        term, own = product(atom.size for atom in monomial), found + [0] * (len(found) < len(distinct))
        total += max(own) * term if nonnegative(term) else largest(max(own) * term, min(own) * term)
    return total


def upper_bound(size: Size, bounds: Mapping[Dim, Size]) -> Size:
    """A formula without the dims in `bounds`, each of which lies between 0 and its own."""

    @cache
    def of_atom(atom: Atom) -> _Span:
        if atom.variables.isdisjoint(bounds):
            return atom.size, atom.size
        if atom.is_variable:
            return 0, span(bounds[atom.size])[1]
        (low, high), (other_low, other_high) = map(span, atom.args)
        if atom.op in ("min", "max"):
            pick = smallest if atom.op == "min" else largest
            return pick(low, other_low), pick(high, other_high)
        if atom.op == "%":
            return smallest(other_low, 0), largest(other_high - 1, 0)
        if isinstance(divisor := atom.args[1], int) and divisor > 0:
            return low // divisor, high // divisor
        most = largest(high, -low)
        return 0 if nonnegative(low) and nonnegative(other_low) else -most, most

    def span(part: Size) -> _Span:
        low: Size = 0
        high: Size = 0
        for monomial, factor in terms_of(part):
            term = reduce(_times, [(1, 1), *map(of_atom, monomial)])
            least, most = term if factor > 0 else term[::-1]
            low, high = low + factor * least, high + factor * most
        return low, high

    return span(size)[1]
