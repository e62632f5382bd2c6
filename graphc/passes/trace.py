"""From the graph that a user holds to one that can be compiled and cached: no data, and no markers."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from graphc.ir.elementwise import CHECK_INDEX
from graphc.ir.graph import NO_FAULT, Graph, collector_paused, replace, transform, walk
from graphc.ir.node import Node, Origin, on_behalf_of
from graphc.ir.origins import Origins
from graphc.ir.sources import ARGUMENT, EFFECT, IOTA, LEAF, REQUIRE, SHAPED_BY
from graphc.ir.structured import DISTINCT, MAX
from graphc.symbolic import Dim, Requirement, Size, at_most, nonnegative, variables
from graphc.tensors import maths
from graphc.tensors.operands import wrap


@dataclass(frozen=True)
class IndexCheck:
    """What to say when one of a graph's checks finds an index."""

    caller: str
    size: Size
    wrap: bool
    place: str


@dataclass(frozen=True)
class Trace:
    graph: Graph
    leaves: tuple[Node, ...]  # by argument number
    read: frozenset[int]  # the arguments whose values matter; the others only lend their shapes
    dims: frozenset[str]
    requirements: Mapping[Requirement, str]  # each with the place that made it
    checks: tuple[IndexCheck, ...]
    origins: Origins  # of the graph's nodes
    leaf_origins: tuple[Origin, ...]


def _fault(check: Node) -> Node:
    with on_behalf_of(check):
        index, size = wrap(check.inputs[0]), check["size"]
        outside = (index < (-size if check["wrap"] else 0)) | (index >= size)
        found = maths.where(outside, maths.maximum(index, NO_FAULT + 1), NO_FAULT)
        return MAX(found.node, axes=tuple(range(index.ndim)))


def _may_fail(check: Node) -> bool:
    (index,) = check.inputs
    return not (index.op is IOTA and at_most(index["size"], check["size"]))


def _implied_updates(effects: Collection[tuple[Node, ...]]) -> dict[Node, Node]:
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


def _trace(outputs: Sequence[Node], updates: Mapping[Node, Node], origins: Origins) -> Trace:
    numbers: dict[Node, int] = {}
    requirements: dict[Requirement, str] = {}
    sizes: dict[Dim, Node] = {}
    effects: dict[tuple[Node, ...], None] = {}

    def stripped(node: Node) -> Node:
        for size in node.formulas:
            sizes.setdefault(size, node)
        if node.op is LEAF:
            argument = ARGUMENT(
                number=numbers.setdefault(node, len(numbers)), shape=node.shape, dtype=node.dtype
            )
            origins[argument] = origins.of(node)
            return argument
        if node.op is REQUIRE:
            requirements.setdefault(node["requirement"], node.place)
        elif node.op is EFFECT:
            effects[node.inputs] = None
        return node.inputs[0] if node.op in (REQUIRE, EFFECT, SHAPED_BY, DISTINCT) else node

    roots = transform([*outputs, *updates.values(), *updates], stripped)
    results, rest = roots[: len(outputs)], roots[len(outputs) :]
    written = _implied_updates(effects) | dict(zip(rest[len(updates) :], rest))

    needed = walk([*results, *written.values()])
    checks = [node for node in needed if node.op is CHECK_INDEX and _may_fail(node)]
    for size, node in sizes.items():
        if size in node.shape and not nonnegative(size):
            complaint = f"{node.op.name}: the shape {node.shape} has a negative size"
            requirements.setdefault(Requirement(0, "<=", size, complaint), node.place)
    updated = tuple(argument["number"] for argument in written)
    mentioned = variables(*sizes, *(side for fact in requirements for side in (fact.left, fact.right)))
    faults = tuple(map(_fault, checks))
    return Trace(
        Graph(tuple(results), tuple(written.values()), updated, faults),
        tuple(numbers),
        frozenset(node["number"] for node in needed if node.op is ARGUMENT),
        frozenset(map(str, mentioned)),
        requirements,
        tuple(IndexCheck(node["caller"], node["size"], node["wrap"], node.place) for node in checks),
        origins.only([*needed, *walk(faults, stop={check.inputs[0] for check in checks})]),
        tuple(map(origins.of, numbers)),
    )
