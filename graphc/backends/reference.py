"""The reference device: a plain NumPy interpreter, against which the compiled devices are judged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphc.backends.interface import Outcome, Timing
from graphc.errors import UsageError
from graphc.ir.dtypes import Array
from graphc.ir.graph import Graph, walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT
from graphc.schedule.plan import Plan
from graphc.schedule.target import Target
from graphc.symbolic import Evaluator
from graphc.tensors.storage import HOST


@dataclass(frozen=True)
class _Interpretation:
    graph: Graph
    order: list[Node]
    sizes: Evaluator

    def run(
        self,
        held: Sequence[Array],
        fed: Mapping[int, Array],
        fetch: bool,
        timings: list[Timing] | None = None,
    ) -> Outcome:
        if timings is not None:
            raise UsageError("profile: the reference device runs no kernels; use 'cpu' or 'opencl'")
        last_reader = {source: node for node in self.order for source in node.inputs}
        roots = set(self.graph.roots)
        values: dict[Node, Array] = {}
        with np.errstate(all="ignore"):
            for node in self.order:
                if node.op is ARGUMENT:
                    values[node] = fed[node["number"]] if node["number"] in fed else held[node["number"]]
                    continue
                values[node] = node.op.evaluate(node, [values[source] for source in node.inputs], self.sizes)
                for source in set(node.inputs) - roots:
                    if last_reader[source] is node:
                        del values[source]
        outputs, updates = (
            [np.array(values[root], order="C") for root in group]
            for group in (self.graph.outputs, self.graph.updates)
        )
        return Outcome(outputs, updates, [int(values[check]) for check in self.graph.checks])


class _Interpreter:
    compiled = False

    def __init__(self, graph: Graph) -> None:
        self._graph, self._order = graph, walk(graph.roots)

    def hold(self, buffers: Sequence[Array | None]) -> Sequence[Array | None]:
        return buffers

    def at(self, sizes: Evaluator, threads: int | None) -> _Interpretation:
        return _Interpretation(self._graph, self._order, sizes)

    def source(self, launch: int) -> str:
        return "(interpreted by NumPy)"


class ReferenceDevice:
    name = "reference"
    target = Target()
    memory = HOST

    def build(self, plan: Plan) -> _Interpreter:
        return _Interpreter(plan.graph)
