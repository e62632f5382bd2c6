"""Putting numbers or other formulas in place of variables."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

from graphc.errors import ShapeError
from graphc.symbolic.bounds import largest, smallest
from graphc.symbolic.division import recombine
from graphc.symbolic.polynomial import Atom, Dim, Shape, Size, product

_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
_ON_FORMULAS: dict[str, Callable[[Size, Size], Size]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": smallest,
    "max": largest,
}


class Evaluator:
    """Evaluates formulas at one set of dim values, each formula once."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self.values = values
        self._known: dict[Dim, int] = {}

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        total = self._known.get(size)
        if total is None:
            total = 0
            for monomial, factor in size.terms:
                for atom in monomial:
                    factor *= self._atom(atom)
                total += factor
            self._known[size] = total
        return total

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self, shape))

    @property
    def place(self) -> str:
        """The part of a message that gives the dims' values, if there are any."""
        values = ", ".join(f"{name} = {value}" for name, value in self.values.items())
        return values and f" at {values}"

    def _atom(self, atom: Atom) -> int:
        if atom.is_variable:
            return self.values[atom.name]
        left, right = map(self, atom.args)
        if right == 0 and atom.op in ("//", "%"):
            raise ShapeError(f"the size '{atom}' divides by 0")
        return _ON_NUMBERS[atom.op](left, right)


class _Nominal(Evaluator):
    def _atom(self, atom: Atom) -> int:
        if atom.is_variable:
            return 256
        left, right = map(self, atom.args)
        return _ON_NUMBERS[atom.op](left, right or (atom.op in ("//", "%")))


def nominal(size: Size) -> int:
    """A typical value, for choices that may affect speed or memory but never a result."""
    return _Nominal({})(size)


def substitute(size: Size, replacements: Mapping[Dim, Size]) -> Size:
    """`size` with variables replaced by other formulas, simplified."""

    known: dict[Atom, Size] = {}  # a formula is a graph, whose atoms may each be reached in many ways

    def replaced(atom: Atom) -> Size:
        if atom.variables.isdisjoint(replacements):
            return atom.size
        if atom not in known:
            known[atom] = (
                replacements[atom.size]
                if atom.is_variable
                else _ON_FORMULAS[atom.op](*map(rebuilt, atom.args))
            )
        return known[atom]

    def rebuilt(part: Size) -> Size:
        if isinstance(part, int):
            return part
        return recombine(sum(product(map(replaced, monomial)) * factor for monomial, factor in part.terms))

    return rebuilt(size)
