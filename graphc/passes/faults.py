"""Index checks as results. One in a loop or a branch becomes a further result of that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from graphc.ir import dtypes
from graphc.ir.control import BRANCH, HOST_CALL, RESULT_OF, Control, Region, loop_parts, result_of
from graphc.ir.elementwise import CHECK_INDEX
from graphc.ir.graph import NO_FAULT, Graph, transform, walk
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.sources import ARGUMENT, IOTA, constant
from graphc.ir.structured import MAX
from graphc.symbolic import Size, at_most
from graphc.tensors import maths
from graphc.tensors.operands import wrap


@dataclass(frozen=True)
class IndexCheck:
    """What to say when one of a graph's checks finds an index."""

    caller: str
    size: Size
    wrap: bool
    place: str


def _fault(check: Node) -> Node:
    index, size = wrap(check.inputs[0]), check["size"]
    outside = (index < (-size if check["wrap"] else 0)) | (index >= size)
    found = maths.where(outside, maths.maximum(index, NO_FAULT + 1), NO_FAULT)
    return MAX(found.node, axes=tuple(range(index.ndim)))


def all_done(effects: Iterable[Node]) -> Node:
    """A bool scalar that depends on these bools."""
    return reduce(maths.bitwise_or, (wrap(x).any() if x.shape else wrap(x) for x in effects)).node


def check_after(effects: Iterable[Node]) -> Node:
    """One that finds no fault. A graph is cut into steps before a rule drops the choice between equals."""
    sound = wrap(constant(NO_FAULT, dtypes.int64))
    return maths.where(wrap(all_done(effects)), sound, sound).node


def _may_fail(check: Node) -> bool:
    (index,) = check.inputs
    return not (index.op is IOTA and at_most(index["size"], check["size"]))


def _checked_branch(token: Node, graphs: Sequence[Graph]) -> Node:
    sound = [(constant(NO_FAULT, dtypes.int64),) * len(graph.checks) for graph in graphs]
    faults = graphs[0].checks + sound[1], sound[0] + graphs[1].checks
    regions = tuple(
        Region(region.arguments, replace(graph, outputs=graph.outputs + own, checks=()))
        for region, graph, own in zip(token["regions"], graphs, faults)
    )
    return BRANCH(*token.inputs, regions=regions)


def _checked_loop(token: Node, graph: Graph) -> Node:
    """Further carries keep the first fault. One also ends a loop that has no length."""
    arguments, count = token["regions"][0].arguments, token["carries"]
    before = [
        ARGUMENT(number=len(arguments) + at, shape=(), dtype=dtypes.int64) for at in range(len(graph.checks))
    ]
    faults = [
        maths.where(wrap(old) == NO_FAULT, wrap(new), wrap(old)) for old, new in zip(before, graph.checks)
    ]
    outputs = [*graph.outputs[:count], *(fault.node for fault in faults), *graph.outputs[count:]]
    for fault in faults if token["length"] is None else ():
        outputs[0] = (wrap(outputs[0]) & (fault == NO_FAULT)).node
    constants, carries, rows = loop_parts(token, arguments)
    region = Region.over(
        [*constants, *carries, *before, *rows], replace(graph, outputs=tuple(outputs), checks=())
    )
    constants, carries, sequences = loop_parts(token, token.inputs)
    carries += [constant(NO_FAULT, dtypes.int64)] * len(faults)
    attributes = token.attributes | {"regions": (region,), "carries": len(carries)}
    return token.op(*constants, *carries, *sequences, **attributes)


def with_faults_as_results(token: Node, graphs: Sequence[Graph]) -> tuple[Node, list[Node]]:
    """A loop or a branch with these graphs as its bodies, and its further results for their checks."""
    is_branch = token.op is BRANCH
    first = len(graphs[0].outputs) if is_branch else token["carries"]
    token = _checked_branch(token, graphs) if is_branch else _checked_loop(token, graphs[0])
    return token, [result_of(token, "final", first + at) for at in range(sum(len(x.checks) for x in graphs))]


def with_checks(graph: Graph) -> tuple[Graph, list[IndexCheck]]:
    """With a check for each index that may be out of range, and what to say of each."""
    faults: list[Node] = []
    checks: list[IndexCheck] = []

    def checked(node: Node) -> Node:
        if node.op is CHECK_INDEX and _may_fail(node):
            with on_behalf_of(node):
                faults.append(_fault(node))
            checks.append(IndexCheck(node["caller"], node["size"], node["wrap"], node.place))
        if not isinstance(node.op, Control) or node.op is HOST_CALL:
            return node
        graphs, own = zip(*(with_checks(region.graph) for region in node["regions"]))
        if not any(own):
            return node
        with on_behalf_of(node):
            token, results = with_faults_as_results(node, graphs)
        faults.extend(results)
        checks.extend(check for part in own for check in part)
        return token

    order = walk(graph.roots)
    if any(node.op is RESULT_OF for node in order):
        graph = graph.with_roots(transform(graph.roots, checked))
    else:
        for node in order:
            checked(node)
    return replace(graph, checks=(*faults, *graph.checks)), checks
