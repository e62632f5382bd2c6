"""From a graph's nodes to ONNX's: the table of exports, and the walk that calls them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from graphc.ir.control import walk_with_sizes
from graphc.ir.graph import Graph, readers
from graphc.ir.node import Node, Op
from graphc.ir.sources import ARGUMENT
from graphc.onnx.exporting.builder import Builder, Value, described
from graphc.onnx.exporting.sizes import Sizes
from graphc.symbolic import Requirement, Shape, Size


class Compact(NamedTuple):
    """A value whose `shape` broadcasts to its node's. It is expanded only for an op that cannot broadcast."""

    value: Value
    shape: Shape

    def padded(self, rank: int) -> Compact:
        missing = rank - len(self.shape)
        value = self.value.op("Unsqueeze", range(missing)) if missing else self.value
        return Compact(value, (1,) * missing + self.shape)


Export = Callable[["Translation", Node], Value | Compact | None]
Function = TypeVar("Function", bound=Export)

EXPORTS: dict[Op, Export] = {}
SHORTCUTS: dict[Op, list[Export]] = {}
_CONDITIONS: dict[Op, Callable[[Node], bool]] = {}


def exports(*ops: Op, when: Callable[[Node], bool] = lambda node: True) -> Callable[[Function], Function]:
    """The function writes these ops. A composite that fails `when`, or has no export, is its body."""

    def add(function: Function) -> Function:
        EXPORTS.update(dict.fromkeys(ops, function))
        _CONDITIONS.update(dict.fromkeys(ops, when))
        return function

    return add


def shortcut(op: Op) -> Callable[[Function], Function]:
    """The function may write the op and some of the nodes under it as one ONNX op, or else gives None."""

    def add(function: Function) -> Function:
        SHORTCUTS.setdefault(op, []).append(function)
        return function

    return add


def has_export(node: Node) -> bool:
    return node.op in EXPORTS and _CONDITIONS[node.op](node)


@dataclass
class Job:
    """What all the scopes of one export share."""

    builder: Builder
    lower: Callable[[Graph], Graph]
    refusals: list[str]


class Translation:
    """One graph or region, into the builder's current scope."""

    def __init__(self, job: Job, sizes: Sizes, graph: Graph, arguments: Sequence[Value]) -> None:
        self.job, self.builder, self.sizes = job, job.builder, sizes
        self.graph = job.lower(graph)
        self.results: dict[Node, list[Value]] = {}  # of each loop and branch
        self._values: dict[Node, Compact] = {}
        order = walk_with_sizes(self.graph.roots, {size["dim"]: size for size in self.graph.sizes}.get)
        self.readers = readers(order)
        for node in order:
            found = arguments[node["number"]] if node.op is ARGUMENT else self._written(node)
            if found is not None:
                self._values[node] = Compact(found, node.shape) if isinstance(found, Value) else found
                self._describe(node, *self._values[node])
        for requirement, _ in self.graph.requirements:
            self.require(requirement)

    def _written(self, node: Node) -> Value | Compact | None:
        if node.op not in EXPORTS:
            self.job.refusals.append(f"{node.op.name}: ONNX has no such op{node.place}")
            return self.builder.fresh("refused", node.dtype)
        shorter = (attempt(self, node) for attempt in SHORTCUTS.get(node.op, ()))
        return next(filter(None, shorter), None) or EXPORTS[node.op](self, node)

    def _describe(self, node: Node, value: Value, shape: Shape) -> None:
        """Runtimes fuse more where they know that two sizes are one."""
        assert value.dtype == node.dtype, f"the export of {node} gives {value.dtype}"
        self.builder.scope.types.setdefault(value.name, described(value, shape))

    def require(self, requirement: Requirement) -> None:
        sides, relation = (requirement.left, requirement.right), requirement.relation
        within = (min(max(x, -(2**63)), 2**63 - 1) if isinstance(x, int) else x for x in sides)
        left, right = (self.sizes.vector((side,)) for side in within)
        self.builder.forbid(
            ~left.equals(right) if relation == "==" else left > right,
            f"{requirement.complaint}; it needs {sides[0]} {relation} {sides[1]}",
        )

    def compact(self, node: Node) -> Compact:
        return self._values[node]

    def expanded(self, given: Compact, shape: Shape) -> Value:
        if given.shape == shape:
            return given.value
        if 0 in shape:  # ONNX Runtime's optimizer drops an `Expand` from 1 to 0
            nothing = self.builder.constant(np.empty(0, given.value.dtype))
            return nothing.op("Reshape", self.sizes.vector(shape), allowzero=1)
        own = (1,) * (len(shape) - len(given.shape)) + given.shape
        if own == shape:
            return given.padded(len(shape)).value
        return given.value.op(
            "Expand", self.sizes.vector(tuple(1 if a == b else b for a, b in zip(own, shape)))
        )

    def full(self, node: Node) -> Value:
        return self.expanded(self._values[node], node.shape)

    def iota(self, count: Size) -> Value:
        return self.sizes.scalar(0).op("Range", self.sizes.scalar(count), self.sizes.scalar(1))

    def has_one_reader(self, node: Node) -> bool:
        return len(self.readers[node]) == 1 and node not in self.graph.roots
