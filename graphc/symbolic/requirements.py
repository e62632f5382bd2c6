"""A fact about sizes is proved, refuted, or kept as a requirement and checked before each launch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from graphc.errors import GraphcError, ShapeError
from graphc.symbolic.bounds import at_most, equal
from graphc.symbolic.evaluation import Evaluator
from graphc.symbolic.polynomial import Size, variables

Fact: TypeAlias = tuple[Size, Literal["==", "<="], Size]


@dataclass(frozen=True)
class Requirement:
    left: Size
    relation: Literal["==", "<="]
    right: Size
    complaint: str  # what to say if it fails, starting with the op's name
    error: type[GraphcError] = ShapeError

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
            values = ", ".join(sorted(f"{name} = {sizes(name)}" for name in variables(self.left, self.right)))
            raise self.error(
                f"{self.complaint}; it needs {self.left} {self.relation} {self.right}, but {values}{origin}"
            )
