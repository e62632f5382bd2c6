"""A graph with loops, branches, host calls or sizes from data, as steps. Stretches of launches lie between.

Values pass from step to step in numbered registers, of which the graph's arguments are the first. Only the
last stretch writes an argument, so a run that ends before it has changed no state.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphc.ir.control import (
    BRANCH,
    HOST_CALL,
    LOOP,
    RESULT_OF,
    SIZE,
    Control,
    Region,
    deep_walk,
    dims_of,
    is_step,
    types_given,
    walk_with_sizes,
)
from graphc.ir.graph import Graph, readers, walk
from graphc.ir.node import Node, Op
from graphc.ir.sources import ARGUMENT
from graphc.ir.views import View
from graphc.passes.loops import work_on_weights


@dataclass(frozen=True)
class Stretch:
    """Launches, with nothing to decide between them."""

    region: Region
    reads: tuple[int, ...]  # a register for each of its arguments
    writes: tuple[int | None, ...]  # and for each result that is needed

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.region,)

    @property
    def steady(self) -> tuple[int, ...]:
        """The registers that its regions take as they are, as their first arguments."""
        return self.reads


@dataclass(frozen=True)
class _Controlled:
    node: Node
    reads: tuple[int, ...]
    writes: tuple[int | None, ...]

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.node.attributes.get("regions", ())  # type: ignore[no-any-return]

    @property
    def steady(self) -> tuple[int, ...]:
        return self.reads[: self.node["constants"]] if self.node.op is LOOP else self.reads[1:]


class Loop(_Controlled):
    """It writes its last carries, and then its stacks."""


class Branch(_Controlled):
    """It reads its condition first."""


class ReadSize(_Controlled):
    """The host waits for one integer, and only then sizes the steps after it."""


class HostCall(_Controlled):
    """The host waits for its inputs, calls a function on them, and hands the results back."""


Step: TypeAlias = Stretch | Loop | Branch | ReadSize | HostCall
_STEP_OF: dict[Op, type[Loop | Branch | HostCall]] = {LOOP: Loop, BRANCH: Branch, HOST_CALL: HostCall}


def has_steps(graph: Graph) -> bool:
    return bool(graph.sizes or graph.requirements) or any(
        isinstance(node.op, Control) for node in walk(graph.roots)
    )


def _in_order_of_effects(graph: Graph) -> list[Node]:
    """The steps that print or check, as they were built. They go first, so that no later error hides them."""
    serials = {
        node: max((x["serial"] for x in deep_walk([node], stop=node.inputs) if x.op is HOST_CALL), default=0)
        for node in walk(graph.roots)
        if isinstance(node.op, Control)
    }
    return sorted(filter(serials.__getitem__, serials), key=serials.__getitem__)


class _Cutter:
    def __init__(self, graph: Graph, arguments: int, frozen: Collection[int]) -> None:
        self._graph, self._count = graph, arguments
        self._order = walk_with_sizes([*_in_order_of_effects(graph), *graph.roots], graph.defined.get)
        self._read_by, self._fixed = readers(self._order), work_on_weights(self._order, frozen)
        self._registers = {node: node["number"] for node in self._order if node.op is ARGUMENT}

    def _kept(self, node: Node) -> int:
        self._registers[node], self._count = self._count, self._count + 1
        return self._count - 1

    def _stored_under(self, roots: Sequence[Node]) -> list[Node]:
        return [node for node in walk(roots, stop=self._registers) if node in self._registers]

    def _stretch_for(self, targets: Sequence[Node]) -> Iterator[Stretch]:
        """It also keeps what later steps need of its work, but for what they make again at no cost."""
        outputs = dict.fromkeys(node for node in targets if node not in self._registers)
        if not outputs:
            return
        inside = dict.fromkeys(x for x in walk(outputs, stop=self._registers) if x not in self._registers)
        roots = set(self._graph.roots)
        for node in inside:
            if node in roots or any(reader not in inside for reader in self._read_by[node]):
                while isinstance(node.op, View) and node in inside and node not in outputs:
                    node = node.inputs[0]
                if node in inside and node.inputs and node not in self._fixed:
                    outputs[node] = None
        sources = self._stored_under(list(outputs))
        reads = tuple(self._registers[source] for source in sources)
        yield Stretch(Region.over(sources, Graph(tuple(outputs))), reads, tuple(map(self._kept, outputs)))

    def _writes_of(self, token: Node) -> tuple[int | None, ...]:
        firsts = defaultdict(int, stack=token["carries"] if token.op is LOOP else 0)
        results = {firsts[x["kind"]] + x["number"]: x for x in self._read_by[token] if x.op is RESULT_OF}
        count = len(types_given(token))
        return tuple(self._kept(results[at]) if at in results else None for at in range(count))

    def _last(self) -> Stretch:
        graph = self._graph
        written = [ARGUMENT.like(value, number=number) for number, value in zip(graph.updated, graph.updates)]
        self._registers |= {argument: argument["number"] for argument in written}
        sources = list(
            dict.fromkeys([*written, *self._stored_under(graph.outputs + graph.updates + graph.checks)])
        )
        straight = Graph(graph.outputs, graph.updates, tuple(range(len(written))), graph.checks)
        return Stretch(Region.over(sources, straight), tuple(map(self._registers.__getitem__, sources)), ())

    def _checks_before(self) -> dict[Node, list[Node]]:
        """For each step that may fail, the checks that nothing holds up. A bad index may be the cause."""
        sizes = self._graph.defined
        fallible = [node for node in self._order if node.op in (SIZE, HOST_CALL)]
        if not fallible or not self._graph.checks:
            return {}
        waits: dict[Node, int] = {}  # the place of the last step that a node needs
        for at, node in enumerate(self._order):
            needs = [*node.inputs, *filter(None, map(sizes.get, dims_of(node)))]
            waits[node] = at if is_step(node) else max(map(waits.__getitem__, needs), default=-1)
        return {step: [x for x in self._graph.checks if waits[x] < waits[step]] for step in fallible}

    def steps(self) -> Iterator[Step]:
        checks = self._checks_before()
        for node in self._order:
            if is_step(node):
                yield from self._stretch_for([*node.inputs, *checks.get(node, ())])
                reads = tuple(map(self._registers.__getitem__, node.inputs))
                if node.op is SIZE:
                    yield ReadSize(node, reads, ())
                else:
                    yield _STEP_OF[node.op](node, reads, self._writes_of(node))
        yield self._last()


def steps_of(graph: Graph, arguments: int, frozen: Collection[int]) -> list[Step]:
    """The last is a stretch, which gives the graph's own results. Its loops have been pruned."""
    return list(_Cutter(graph, arguments, frozen).steps())
