"""One trace of a jitted function: a program, and the sizes that it serves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from graphc.control.rewriting import deep_transform
from graphc.errors import GraphcError, ShapeError
from graphc.ir.control import DEFINITIONS, walk_with_sizes
from graphc.ir.dtypes import DType, int64
from graphc.ir.node import Node
from graphc.ir.sources import FORMULA, REQUIRE, constant
from graphc.program.program import Program
from graphc.symbolic import Dim, Evaluator, Fact, Shape, Size, dim, solved, substitute, variables
from graphc.symbolic.assumptions import Example, assuming
from graphc.tensors import creation
from graphc.tensors.core import DimScalar
from graphc.tensors.operands import as_kind, rebuilt
from graphc.transforms.tracing import Traced, traced


class Slot(NamedTuple):
    """A leaf of the arguments that a call passes in."""

    name: str
    shape: Shape | None  # None for an int, which is the dim of this name
    dtype: DType = int64
    sign: int = 1  # of an int
    is_number: bool = False  # a float, which takes the dtype of the tensors that it meets

    def traced(self, fixed: Mapping[Dim, Size]) -> Any:
        if self.shape is None:
            return substitute(dim(self.name), fixed) * self.sign
        x = creation.input(self.name, [substitute(size, fixed) for size in self.shape], self.dtype)
        return as_kind(DimScalar, x) if self.is_number else x


def _holds(fact: Fact, sizes: Evaluator) -> bool:
    try:
        left, right = sizes(fact[0]), sizes(fact[2])
    except ShapeError:  # a division by 0
        return False
    return left == right if fact[1] == "==" else left <= right


def _requirements(call: Traced, example: Example) -> dict[Fact, str]:
    """Those on the call's own sizes, each with the op that made it."""
    nodes = walk_with_sizes([x.node for x in call.results], DEFINITIONS.size_of)
    found = (node["requirement"] for node in nodes if node.op is REQUIRE)
    return {
        (x.left, x.relation, x.right): x.complaint.partition(":")[0]
        for x in found
        if example.knows(x.left) and example.knows(x.right)
    }


def _without_number_formula(node: Node) -> Node:
    return (
        constant(node["formula"], int64) if node.op is FORMULA and isinstance(node["formula"], int) else node
    )


class Specialization:
    """`call` runs the user's function on one value for each slot."""

    def __init__(
        self,
        call: Callable[[list[Any]], Any],
        slots: Sequence[Slot],
        sizes: Mapping[str, int],
        **options: Any,
    ) -> None:
        self.facts: dict[Fact, str] = {}  # what it needs of a call's sizes, and why
        self._sizes, self._fixed = sizes, dict[Dim, Size]()
        result = self._fitting_trace(call, slots)
        self.tree, outputs = result.tree, result.results or result.prints
        # Kernels are better for knowing that two dims are one, or that one is a number.
        if equal := solved(self.facts, list(map(dim, sizes))):
            roots = [x.node for x in outputs]
            outputs = rebuilt(outputs, lambda: deep_transform(roots, _without_number_formula, names=equal))
        self.program = Program(outputs, **options)
        self.inputs = set(self.program.inputs)
        axes = {str(size) for port in self.program.inputs for size in port.shape}
        self.dims = [name for name in self.program.dims if name in sizes and name not in axes]

    def _fix(self, names: Sequence[Dim], why: str) -> None:
        for name in names:
            self._fixed[name] = self._sizes[str(name)]
            self.facts[name, "==", self._sizes[str(name)]] = why

    def _fitting_trace(self, call: Callable[[list[Any]], Any], slots: Sequence[Slot]) -> Traced:
        """With as few sizes fixed as lets the example through."""
        sizes = Evaluator(dict(self._sizes))
        while True:
            example, free = Example(self._sizes), [x for x in map(dim, self._sizes) if x not in self._fixed]
            try:
                with assuming(example):
                    result = traced(lambda: call([slot.traced(self._fixed) for slot in slots]), "jit")
            except GraphcError as error:
                if not free:
                    raise
                self._fix(free, str(error))  # if that does not help, the error at least has the real sizes
                continue
            needs = _requirements(result, example)
            if not (broken := [fact for fact in needs if not _holds(fact, sizes)]):
                self.facts |= example.facts | needs
                return result
            involved = [x for x in free if x in variables(broken[0][0], broken[0][2])]
            ones = [x for x in free if sizes(x) == 1 and any(x in variables(a, b) for a, _, b in broken)]
            self._fix(ones or involved, "it is broadcast" if ones else needs[broken[0]])

    def objection(self, sizes: Evaluator) -> str | None:
        """Why it does not serve these sizes."""
        for (left, relation, right), why in self.facts.items():
            if not _holds((left, relation, right), sizes):
                values = ", ".join(sorted(f"{x} = {sizes(x)}" for x in variables(left, right)))
                return f"{values}, but an earlier trace needs {left} {relation} {right} ({why})"
        return None
