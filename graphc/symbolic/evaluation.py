"""Putting numbers or other formulas in place of variables."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphc.errors import ShapeError
from graphc.symbolic.bounds import largest, smallest
from graphc.symbolic.division import recombine
from graphc.symbolic.polynomial import Atom, Dim, Shape, Size, memoized, product, terms_of, variables

_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
ON_FORMULAS: dict[str, Callable[[Size, Size], Size]] = {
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


@memoized
def nominal(size: Size) -> int:
    """A typical value, for choices that may affect speed or memory but never a result."""
    return _Nominal({})(size)


def substitute(size: Size, replacements: Mapping[Dim, Size]) -> Size:
    """`size` with variables replaced by other formulas, simplified."""
    if isinstance(size, int):
        return size
    return _substituted(
        size, frozenset((at, replacements[at]) for at in variables(size) if at in replacements)
    )


@memoized
def _substituted(size: Dim, pairs: frozenset[tuple[Dim, Size]]) -> Size:
    replacements = dict(pairs)
    known: dict[Atom, Size] = {}  # a formula is a graph, whose atoms may each be reached in many ways

    def replaced(atom: Atom) -> Size:
        if atom.variables.isdisjoint(replacements):
            return atom.size
        if atom not in known:
            known[atom] = (
                replacements[atom.size]
                if atom.is_variable
                else ON_FORMULAS[atom.op](*map(rebuilt, atom.args))
            )
        return known[atom]

    def rebuilt(part: Size) -> Size:
        if isinstance(part, int):
            return part
        return recombine(sum(product(map(replaced, monomial)) * factor for monomial, factor in part.terms))

    return rebuilt(size)


class Formulas:
    """Formulas that are evaluated again and again, as one Python function. Users' names stay out of it."""

    def __init__(self, sizes: Sequence[Size]) -> None:
        self._sizes = sizes
        names: list[str] = []
        lines: list[str] = []
        locals_of: dict[Atom, str] = {}

        def local(atom: Atom) -> str:
            if atom not in locals_of:
                if atom.is_variable:
                    names.append(atom.name)
                    value = f"values[names[{len(names) - 1}]]"
                else:
                    left, right = map(written, atom.args)
                    value = (
                        f"({left}) {atom.op} ({right})" if atom.op in "//%" else f"{atom.op}({left}, {right})"
                    )
                locals_of[atom] = f"atom{len(lines)}"
                lines.append(f"    {locals_of[atom]} = {value}\n")
            return locals_of[atom]

        def written(size: Size) -> str:
            terms = ["*".join([str(factor), *map(local, atoms)]) for atoms, factor in terms_of(size)] or ["0"]
            # Python's compiler recurses once for each `+`.
            return " + ".join(terms) if len(terms) < 16 else f"sum(({', '.join(terms)}))"

        results, scope = ", ".join(map(written, sizes)), dict[str, Any](names=names)
        exec(f"def evaluate(values):\n{''.join(lines)}    return [{results}]", scope)
        self._evaluate: Callable[[Mapping[str, int]], list[int]] = scope.pop("evaluate")

    def __len__(self) -> int:
        return len(self._sizes)

    def __call__(self, sizes: Evaluator) -> list[int]:
        try:
            return self._evaluate(sizes.values)
        except ZeroDivisionError:
            return list(map(sizes, self._sizes))  # which names the formula


class _Ceiling(Evaluator):
    def __init__(self, limit: int) -> None:
        super().__init__({})
        self._limit = limit

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return abs(size)
        if size not in self._known:
            self._known[size] = sum(abs(by) * math.prod(map(self._atom, atoms)) for atoms, by in size.terms)
        return self._known[size]

    def _atom(self, atom: Atom) -> int:
        return self._limit if atom.is_variable else max(1, *map(self, atom.args))


def ceiling(limit: int) -> Evaluator:
    """Gives a formula a number that its magnitude never passes while no variable passes `limit`."""
    return _Ceiling(limit)
