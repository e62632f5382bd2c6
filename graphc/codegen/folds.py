"""The pieces of a reduction that do not depend on how its terms are partitioned."""

from __future__ import annotations

from collections.abc import Callable

from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Value
from graphc.ir.dtypes import DType
from graphc.ir.node import Node
from graphc.ir.structured import SUM, Reduce
from graphc.schedule.kernels import FOLD, Kernel


def fold_passes(kernel: Kernel) -> list[list[Node]]:
    """The kernel's folds, in as few passes over a row as their needs of each other allow."""
    passes: list[list[Node]] = []
    after: dict[Node, int] = {}
    for node in kernel.nodes:
        after[node] = max((after[source] for source in node.inputs), default=0)
        if node.op is FOLD:
            if after[node] == len(passes):
                passes.append([])
            passes[after[node]].append(node)
            after[node] += 1
    return passes


def only_folds(kernel: Kernel) -> bool:
    """Whether one pass over each row is enough, so that its terms may be partitioned in any way."""
    return len(fold_passes(kernel)) == 1 and not kernel.element_stores


def folded_lanes(total: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """The lanes folded into one, half onto half."""
    while half := total.lanes // 2:
        total = combine(*(total.builder.shuffle(total, total, range(at, at + half)) for at in (0, half)))
    return total


class Accumulator:
    """A running fold in each lane. A float sum is kept in `wide`, if that is given."""

    def __init__(self, k: Builder, fold: Node, lanes: int, wide: DType | None = None) -> None:
        self._k, self._fold = k, fold
        dtype = self.dtype_for(fold, wide)
        self.running = k.variable(k.constant(fold["reduce"].identity(dtype), dtype, lanes))

    @staticmethod
    def dtype_for(fold: Node, wide: DType | None) -> DType:
        return wide if wide is not None and fold["reduce"] is SUM and fold.dtype.kind == "f" else fold.dtype

    def combine(self, left: Value, right: Value) -> Value:
        reduce: Reduce = self._fold["reduce"]
        return reduce.combine.emit(self._k, left, right)

    def add(self, term: Value, mask: Value | None = None) -> None:
        before = self.running.get()
        after = self.combine(before, self._k.convert(term, before.dtype))
        self.running.set(after if mask is None else self._k.select(mask, after, before))

    def across_lanes(self) -> Value:
        return folded_lanes(self.running.get(), self.combine)

    def result(self) -> Value:
        return self._k.convert(self.running.get(), self._fold.dtype)
