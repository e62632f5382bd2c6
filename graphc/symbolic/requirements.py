"""A fact about sizes is proved, refuted, or kept as a requirement and checked before each launch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphc.errors import GraphcError, ShapeError
from graphc.symbolic.bounds import at_most, equal
from graphc.symbolic.evaluation import Evaluator, substitute
from graphc.symbolic.polynomial import Dim, Size, variables

Fact: TypeAlias = tuple[Size, Literal["==", "<="], Size]


@dataclass(frozen=True)
class Requirement:
    left: Size
    relation: Literal["==", "<="]
    right: Size
    complaint: str  # what to say if it fails, starting with the op's name
    error: type[GraphcError] = ShapeError

    @property
    def dims(self) -> frozenset[Dim]:
        return variables(self.left, self.right)

    def is_open(self) -> bool:
        """False if it holds at every size. Raises if it holds at none."""
        if equal(self.left, self.right) if self.relation == "==" else at_most(self.left, self.right):
            return False
        if at_most(self.right + 1, self.left) or (
            self.relation == "==" and at_most(self.left + 1, self.right)
        ):
            raise self.error(self.complaint)
        return True

    def check(self, sizes: Evaluator, origin: str) -> None:
        try:
            left, right = sizes(self.left), sizes(self.right)
        except ShapeError as error:
            raise ShapeError(f"{self.complaint}; {error}{origin}") from None
        if left != right if self.relation == "==" else left > right:
            values = ", ".join(sorted(f"{name} = {sizes(name)}" for name in self.dims))
            raise self.error(
                f"{self.complaint}; it needs {self.left} {self.relation} {self.right}, but {values}{origin}"
            )


def solved(facts: Iterable[Fact], order: Sequence[Dim]) -> dict[Dim, Size]:
    """The dims of `order` that the facts make numbers, or polynomials of others. The first of two stays."""
    found: dict[Dim, Size] = {}
    for left, relation, right in facts:
        sides = [substitute(side, found) for side in (left, right)]
        atoms = (atom for side in sides if isinstance(side, Dim) for atom in side.atoms)
        if relation == "==" and all(atom.is_variable for atom in atoms):
            pairs = [(a, b) for a, b in (sides, sides[::-1]) if isinstance(a, Dim) and a in order]
            if pairs := [(a, b) for a, b in pairs if a not in variables(b)]:
                name, value = max(pairs, key=lambda pair: order.index(pair[0]))
                found = {old: substitute(size, {name: value}) for old, size in found.items()} | {name: value}
    return found
