"""The reference device: a plain NumPy interpreter, against which the compiled devices are judged."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphc.backends import host_memory
from graphc.backends.interface import Device, Outcome, Pause, SizedRun, Timing
from graphc.backends.syncs import SYNCS
from graphc.errors import UsageError
from graphc.ir.dtypes import Array, as_pairs, from_pairs
from graphc.ir.elementwise import Elementwise
from graphc.ir.graph import Graph, walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT
from graphc.ir.views import BROADCAST, SLICE, TRANSPOSE
from graphc.schedule.plan import Plan
from graphc.schedule.target import Target
from graphc.symbolic import Evaluator
from graphc.tensors.storage import HOST


def _steps(graph: Graph) -> Iterator[tuple[Node, list[Node]]]:
    """Each node in order, with the values that nothing reads after it."""
    order, roots = walk(graph.roots), set(graph.roots)
    last_reader = {source: node for node in order for source in node.inputs}
    for node in order:
        yield node, [source for source in set(node.inputs) - roots if last_reader[source] is node]


class _Interpretation(SizedRun):
    def __init__(self, plan: Plan, steps: list[tuple[Node, list[Node]]], sizes: Evaluator) -> None:
        self._plan, self.graph, self.steps, self.sizes = plan, plan.graph, steps, sizes
        self._peak = self._peak_bytes()

    @property
    def workspace_bytes(self) -> int:
        return max(self._peak - self.sizes(self._plan.peak_memory), 0)

    def _peak_bytes(self) -> int:
        """An estimate. NumPy makes temporaries, and sums are worked out in 64 bits."""
        sizes, live, peak = self.sizes, 0, 0
        owned: dict[Node, int] = {}
        for node, dead in self.steps:
            if node.op in (ARGUMENT, BROADCAST, SLICE, TRANSPOSE):
                # A view keeps its base alive.
                owned[node] = sum(owned.pop(source) for source in dead)
                continue
            widened = () if isinstance(node.op, Elementwise) else node.inputs
            owned[node] = sizes(node.nbytes)
            live += owned[node]
            peak = max(peak, live + 8 * sum(sizes(value.size) for value in (node, *widened)))
            live -= sum(owned.pop(source) for source in dead)
        return max(peak, live + sum(sizes(root.nbytes) for root in self.graph.roots))

    def run(
        self,
        held: Sequence[Array],
        fed: Mapping[int, Array],
        fetch: bool,
        timings: list[Timing] | None = None,
        pause: Pause | None = None,
    ) -> Outcome:
        if timings is not None:
            raise UsageError("profile: the reference device runs no kernels; use 'cpu' or 'opencl'")
        SYNCS.count += 1
        return self._interpret(held, fed, pause)

    def call(self, held: Sequence[Array], fed: Mapping[int, Array], pause: Pause | None) -> list[Array]:
        return self._interpret(held, fed, pause).outputs

    def prepare(self, held: Sequence[Array]) -> list[Array]:
        return self._interpret(held, {}, None).outputs

    def _interpret(self, held: Sequence[Array], fed: Mapping[int, Array], pause: Pause | None) -> Outcome:
        host_memory.require(self._peak, f"the run{self.sizes.place}")
        values: dict[Node, Array] = {}
        with np.errstate(all="ignore"):
            for node, dead in self.steps:
                if pause:
                    pause()
                if node.op is ARGUMENT:
                    number = node["number"]
                    values[node] = as_pairs(fed[number] if number in fed else held[number])
                    continue
                values[node] = node.op.evaluate(node, [values[source] for source in node.inputs], self.sizes)
                for source in dead:
                    del values[source]
        results = [np.array(values[root], order="C") for root in self.graph.outputs + self.graph.updates]
        for at in self._plan.complex_roots:
            results[at] = from_pairs(results[at])
        outputs, updates = results[: len(self.graph.outputs)], results[len(self.graph.outputs) :]
        return Outcome(outputs, updates, [int(values[check]) for check in self.graph.checks])


class _Interpreter:
    compiled = False

    def __init__(self, plan: Plan) -> None:
        self._plan, self._steps = plan, list(_steps(plan.graph))

    def hold(self, buffers: Sequence[Array | None]) -> Sequence[Array | None]:
        return buffers

    def at(self, sizes: Evaluator, threads: int | None) -> _Interpretation:
        return _Interpretation(self._plan, self._steps, sizes)

    def source(self, launch: int) -> str:
        return "(interpreted by NumPy)"


class ReferenceDevice(Device):
    name = "reference"
    target = Target()
    memory = HOST

    def build(self, plan: Plan) -> _Interpreter:
        return _Interpreter(plan)
