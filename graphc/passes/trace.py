"""From the graph that a user holds to one that can be compiled and cached: no data, and no markers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as changed

from graphc.errors import UsageError
from graphc.ir.control import (
    DEFINITIONS,
    LOOP,
    PLACEHOLDER,
    Control,
    Region,
    deep_walk,
)
from graphc.ir.graph import Graph, collector_paused, replace, transform, walk
from graphc.ir.node import Node, Origin, on_behalf_of
from graphc.ir.origins import Origins
from graphc.ir.sources import AFTER, ARGUMENT, EFFECT, LEAF, MARKERS, REQUIRE
from graphc.ir.structured import CUSTOM_GRADIENT, DISTINCT
from graphc.passes.faults import IndexCheck, check_after, with_checks
from graphc.passes.loops import pruned
from graphc.passes.renaming import with_plain_names
from graphc.symbolic import Dim, Requirement, nonnegative, variables


@dataclass(frozen=True)
class Trace:
    graph: Graph
    leaves: tuple[Node, ...]  # by argument number
    read: frozenset[int]  # the arguments whose values matter; the others only lend their shapes
    dims: frozenset[str]
    requirements: Mapping[Requirement, str]  # each with the place that made it
    checks: tuple[IndexCheck, ...]  # for the graph's first checks; a further one only waits for prints
    origins: Origins  # of the graph's nodes
    leaf_origins: tuple[Origin, ...]


def implied_updates(effects: Collection[tuple[Node, ...]]) -> dict[Node, Node]:
    """The new value of each argument that effects write. A layer that runs twice moves its state twice."""
    implied = {argument: value for _, argument, value in effects}
    if len(implied) == len(effects):
        return implied
    # What no state reaches stands for itself, so that no effect walks the whole graph before it.
    current: dict[Node, Node] = {}
    for node in walk(value for _, _, value in effects):
        if node not in implied and all(source in current for source in node.inputs):
            current[node] = node
    for _, argument, value in effects:
        current[argument] = replace([value], current)[0] if argument in current else value
    return {argument: current[argument] for argument in implied}


@collector_paused()
def trace(outputs: Sequence[Node], updates: Mapping[Node, Node], origins: Origins) -> Trace:
    """`updates` maps leaves to their new values. Effects in the graph update the others."""
    own = Origins(origins)
    return own.following(_trace, outputs, updates, own)


class _Scope:
    """Takes the markers out of a graph or a region, and keeps what they said."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._requirements: dict[Requirement, str] = {}
        self._formulas: dict[Dim, Node] = {}
        self.numbers: dict[Node, int] = {}
        self.effects: dict[tuple[Node, ...], None] = {}
        self.awaited: dict[Node, None] = {}
        self.dims: set[Dim] = set()  # that its regions mention
        self.has_control = False

    def stripped(self, node: Node) -> Node:
        for size in node.formulas:
            self._formulas.setdefault(size, node)
        if node.op is LEAF:
            number = self.numbers.setdefault(node, len(self.numbers))
            argument = ARGUMENT.like(node, number=number)
            self._origins[argument] = self._origins.of(node)
            return argument
        if node.op is REQUIRE:
            self._requirements.setdefault(node["requirement"], node.place)
        elif node.op is EFFECT:
            self.effects[node.inputs] = None
        elif node.op is AFTER:
            self.awaited[node.inputs[1]] = None
        elif node.op is PLACEHOLDER:
            raise UsageError(
                "a tensor from inside a loop's body has no value outside it, nor while the body is built; "
                f"return it from the body, and branch on it with gc.cond or gc.where{node.place}"
            )
        elif isinstance(node.op, Control):
            self.has_control = True
            regions = tuple(self._region(region, node.op is LOOP) for region in node["regions"])
            with on_behalf_of(node):
                return node.op(*node.inputs, **node.attributes | {"regions": regions})
        return node.inputs[0] if node.op in MARKERS or node.op in (DISTINCT, CUSTOM_GRADIENT) else node

    def _region(self, region: Region, is_loop: bool) -> Region:
        """A branch keeps its requirements, so that it can fail only when it is taken."""
        inner = _Scope(self._origins)
        graph = region.graph.with_roots(transform(region.graph.roots, inner.stripped))
        graph = changed(graph, requirements=tuple(inner.requirements().items()))
        self.dims |= inner.mentioned().difference(graph.defined)
        if is_loop:
            graph, known_before = _without_early_requirements(graph)
            self._requirements |= known_before
        return Region(region.arguments, graph)

    def requirements(self) -> dict[Requirement, str]:
        for size, node in self._formulas.items():
            if size in node.shape and not nonnegative(size):
                complaint = f"{node.op.name}: the shape {node.shape} has a negative size"
                self._requirements.setdefault(Requirement(0, "<=", size, complaint), node.place)
        return self._requirements

    def mentioned(self) -> set[Dim]:
        return self.dims.union(variables(*self._formulas), *(fact.dims for fact in self._requirements))


def _without_early_requirements(graph: Graph) -> tuple[Graph, dict[Requirement, str]]:
    """Those that need none of the graph's sizes from data."""
    later = graph.defined.keys()
    early = {x: place for x, place in graph.requirements if later.isdisjoint(x.dims)}
    return changed(graph, requirements=tuple(x for x in graph.requirements if x[0] not in early)), early


def _trace(outputs: Sequence[Node], updates: Mapping[Node, Node], origins: Origins) -> Trace:
    scope, given = _Scope(origins), [*outputs, *updates.values(), *updates]
    sizes = DEFINITIONS.sizes_under(given)
    roots = transform([*given, *sizes], scope.stripped)
    results, rest = roots[: len(outputs)], roots[len(outputs) : len(given)]
    written = implied_updates(scope.effects) | dict(zip(rest[len(updates) :], rest))
    graph = Graph(
        tuple(results),
        tuple(written.values()),
        tuple(argument["number"] for argument in written),
        checks=(check_after(scope.awaited),) if scope.awaited else (),
        sizes=tuple(roots[len(given) :]),
        requirements=tuple(scope.requirements().items()),
    )
    graph, requirements = _without_early_requirements(graph)
    if sizes or scope.has_control:
        graph = with_plain_names(pruned(graph))
    graph, checks = with_checks(graph)
    return Trace(
        graph,
        tuple(scope.numbers),
        frozenset(node["number"] for node in walk(graph.roots) if node.op is ARGUMENT),
        frozenset(map(str, scope.mentioned() - {size["dim"] for size in sizes})),
        requirements,
        tuple(checks),
        origins.only(deep_walk(graph.roots)),
        tuple(map(origins.of, scope.numbers)),
    )
