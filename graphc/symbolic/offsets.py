"""Taking offsets apart, to see how several differ."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphc.symbolic.bounds import nonnegative
from graphc.symbolic.polynomial import Atom, Size, collect, terms_of


def _is_invariant(atom: Atom) -> bool:
    return all(at.atom and at.atom.op == "dim" for at in atom.variables) and nonnegative(atom.size)


def invariant_part(size: Size) -> Size:
    """The terms that no loop changes: numbers, times formulas in the dims that are never negative."""
    return collect(term for term in terms_of(size) if all(map(_is_invariant, term[0])))


def common_part(sizes: Sequence[Size]) -> tuple[Size, int]:
    """`base` and the largest `step` such that each size is `base + step * rest`, or 0 if all are equal.

    No `rest` has a negative factor.
    """
    factors = [dict(terms_of(size)) for size in sizes]
    # Any other term is missing from the first size and positive elsewhere, so its least factor is 0.
    monomials = {*factors[0], *(monomial for own in factors for monomial in own if own[monomial] < 0)}
    base = collect((monomial, min(own.get(monomial, 0) for own in factors)) for monomial in monomials)
    return base, math.gcd(*(factor for size in sizes for _, factor in terms_of(size - base)))
