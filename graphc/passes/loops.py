"""Tidying loops and branches: what nothing needs goes, and work moves to the side that suits it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace as changed

from graphc.ir.control import (
    BRANCH,
    LOOP,
    PLACEHOLDER,
    RESULT_OF,
    Control,
    Region,
    dims_of,
    is_step,
    walk_with_sizes,
)
from graphc.ir.elementwise import CAST, Elementwise
from graphc.ir.graph import Graph, postorder, transform, walk
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.sources import ARGUMENT
from graphc.ir.views import View
from graphc.symbolic import variables

_Key = tuple[str, int]  # a result's kind and number


def _with_outputs(graph: Graph, outputs: Sequence[Node]) -> Graph:
    return pruned(changed(graph, outputs=tuple(outputs)))


def _used(arguments: Sequence[Node], graphs: Sequence[Graph]) -> list[int]:
    nodes = set(walk(root for graph in graphs for root in graph.roots))
    return [at for at, argument in enumerate(arguments) if argument in nodes]


class _Pruned:
    """A loop or a branch with only some of its results: the inputs that it keeps, and their new keys."""

    def __init__(self, token: Node, live: Collection[_Key]) -> None:
        self.attributes = dict(token.attributes)
        (self._branch if token.op is BRANCH else self._loop)(token, sorted(live))

    def _branch(self, token: Node, live: list[_Key]) -> None:
        regions: tuple[Region, ...] = token["regions"]
        graphs = [_with_outputs(x.graph, [x.graph.outputs[at] for _, at in live]) for x in regions]
        used = _used(regions[0].arguments, graphs)
        kept = [regions[0].arguments[at] for at in used]
        self.attributes["regions"] = tuple(Region.over(kept, graph) for graph in graphs)
        self.inputs = [0, *(at + 1 for at in used)]
        self.keys = {key: ("final", at) for at, key in enumerate(live)}

    def _loop(self, token: Node, live: list[_Key]) -> None:
        (region,), first, count = token["regions"], token["constants"], token["carries"]
        arguments, outputs = region.arguments, region.graph.outputs
        per_round = [key for key in live if key[0] != "final"]
        stacked = [
            outputs[count + at] if kind == "stack" else arguments[first + at] for kind, at in per_round
        ]
        carried = {at for kind, at in live if kind == "final"} | ({0} if token["length"] is None else set())
        while True:
            graph = _with_outputs(region.graph, [*(outputs[at] for at in sorted(carried)), *stacked])
            used = _used(arguments, [graph])
            if not (more := {at - first for at in used if first <= at < first + count} - carried):
                break
            carried |= more
        self.inputs = sorted({*used, *(first + at for at in carried)})
        self.attributes |= {
            "regions": (Region.over([arguments[at] for at in self.inputs], graph),),
            "constants": sum(at < first for at in used),
            "carries": len(carried),
        }
        self.keys = {("final", old): ("final", new) for new, old in enumerate(sorted(carried))}
        self.keys |= {key: ("stack", at) for at, key in enumerate(per_round)}


def pruned(graph: Graph) -> Graph:
    """Without the results, carries, arguments and sizes that nothing needs. No result is then a history."""
    sizes, facts = graph.defined, {x for fact, _ in graph.requirements for x in fact.dims}
    roots = [*graph.outputs, *graph.updates, *graph.checks, *(x for x in graph.sizes if x["dim"] in facts)]
    order, needed = walk_with_sizes(roots, sizes.get), set(roots)
    live: dict[Node, set[_Key]] = defaultdict(set)
    tokens: dict[Node, _Pruned] = {}
    for node in reversed(order):
        if node not in needed:
            continue
        needed.update(filter(None, map(sizes.get, dims_of(node))))
        if node.op is RESULT_OF:
            live[node.inputs[0]].add((node["kind"], node["number"]))
        if node.op in (LOOP, BRANCH):
            tokens[node] = _Pruned(node, live[node])
        needed.update([node.inputs[at] for at in tokens[node].inputs] if node in tokens else node.inputs)

    rebuilt: dict[Node, Node] = {}
    for node in filter(needed.__contains__, order):
        with on_behalf_of(node):
            if node in tokens:
                inputs = (rebuilt[node.inputs[at]] for at in tokens[node].inputs)
                rebuilt[node] = node.op(*inputs, **tokens[node].attributes)
            elif node.op is RESULT_OF and node.inputs[0] in tokens:
                kind, number = tokens[node.inputs[0]].keys[node["kind"], node["number"]]
                rebuilt[node] = RESULT_OF(
                    rebuilt[node.inputs[0]], **node.attributes | {"kind": kind, "number": number}
                )
            else:
                rebuilt[node] = node.with_inputs(tuple(map(rebuilt.__getitem__, node.inputs)))
    graph = changed(graph, sizes=tuple(filter(needed.__contains__, graph.sizes)))
    return graph.with_roots([rebuilt[root] for root in graph.roots])


def work_on_weights(order: Sequence[Node], frozen: Collection[int]) -> set[Node]:
    """What depends on frozen arguments alone. Each stretch of a run prepares its own, once."""
    found: set[Node] = set()
    for node in order:
        if node.op is ARGUMENT:
            is_fixed = node["number"] in frozen
        else:
            is_fixed = (
                not isinstance(node.op, Control) and not node.formulas and found.issuperset(node.inputs)
            )
        if is_fixed:
            found.add(node)
    return found


def views_weights_through_dims(graph: Graph, frozen: Collection[int]) -> bool:
    """Whether a view without dims reads weights through a shape with some, as `w.reshape(n)[7]` does.

    Rules may merge the dims away, and leave work on weights that is safe only where the requirements hold.
    """
    order = walk(graph.roots)
    found = work_on_weights(order, frozen)
    for node in order:
        if node.inputs and found.issuperset(node.inputs):
            if isinstance(node.op, View) and not node.formulas and variables(*node.inputs[0].shape):
                return True
            found.add(node)
    return False


def _is_cheap(node: Node) -> bool:
    if node.op is CAST and node.dtype.itemsize < node.inputs[0].dtype.itemsize:
        return False  # each round would read the wider values, as of a weight under autocast
    return (
        not node.inputs
        or isinstance(node.op, View)
        or (isinstance(node.op, Elementwise) and node.op.cost <= 1)
    )


def _with_better_edge(token: Node, fixed: Collection[Node], hoists: bool) -> Node:
    """Views and work on weights go inside. Costly work that is the same in every round comes out."""
    first = 1 if token.op is BRANCH else 0
    count = len(token.inputs) - 1 if first else token["constants"]
    outside, regions = token.inputs[first : first + count], token["regions"]
    # Stand-ins that are no node of the graph outside, so that it and the bodies can be one graph for a while.
    own = [PLACEHOLDER.like(x, serial=-1 - at) for at, x in enumerate(regions[0].arguments[count:])]
    graphs = [region.inlined([*outside, *own]) for region in regions]

    def is_edge(node: Node) -> bool:
        return node.op is ARGUMENT or (
            bool(node.inputs) and not isinstance(node.op, View) and node not in fixed
        )

    edge = {x for x in postorder(outside, lambda x: () if is_edge(x) else x.inputs) if is_edge(x)}
    roots = [root for graph in graphs for root in graph.roots]
    if hoists and token.op is LOOP:
        local, steady, order = set(graphs[0].defined), set(edge), walk(roots, stop=edge)
        are_weights = edge.intersection(fixed)
        for node in order:
            if node in edge or node in own or is_step(node) or not local.isdisjoint(dims_of(node)):
                continue
            if steady.issuperset(node.inputs):
                steady.add(node)
                if are_weights.issuperset(node.inputs) and not node.formulas:
                    are_weights.add(node)
                elif not _is_cheap(node):
                    edge.add(node)
    captures = [node for node in walk(roots, stop=edge) if node in edge]
    attributes = token.attributes | {
        "regions": tuple(Region.over([*captures, *own], graph) for graph in graphs)
    }
    if token.op is LOOP:
        attributes["constants"] = len(captures)
    with on_behalf_of(token):
        return token.op(*token.inputs[:first], *captures, *token.inputs[first + count :], **attributes)


def with_better_edges(graph: Graph, frozen: Collection[int], hoists: bool) -> Graph:
    fixed = work_on_weights(walk(graph.roots), frozen)
    return graph.with_roots(
        transform(graph.roots, lambda x: _with_better_edge(x, fixed, hoists) if x.op in (LOOP, BRANCH) else x)
    )
