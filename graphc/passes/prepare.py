"""Moving work on weights alone out of the run: it is done once, and again only when a weight is written."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from graphc.ir.graph import Graph, replace, walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT
from graphc.ir.structured import MATMUL
from graphc.ir.views import CONCAT, PACKED, View
from graphc.tensors.attention import ATTENTION

# Gives a matmul with its right side in the layout that the target's kernels read fastest, or None.
Packer = Callable[[Node], Node | None]


@dataclass(frozen=True)
class Preparation:
    """A graph with one output, whose arguments are the main graph's `sources`."""

    graph: Graph
    sources: tuple[int, ...]


def _weight_bytes(order: list[Node], frozen: Collection[int]) -> dict[Node, int]:
    """For each node that depends on frozen arguments alone, and on no dim: how big those arguments are."""
    found: dict[Node, int] = {}
    for node in order:
        if node.formulas or any(source not in found for source in node.inputs):
            continue
        if node.op is not ARGUMENT:
            sizes = [found[source] for source in node.inputs]
            found[node] = sum(sizes) if node.op is CONCAT else max(sizes, default=0)
        elif node["number"] in frozen:
            found[node] = int(node.nbytes)
    return found


def _standalone(node: Node) -> Preparation:
    arguments = [source for source in walk([node]) if source.op is ARGUMENT]
    renumbered = {
        old: ARGUMENT(number=at, shape=old.shape, dtype=old.dtype) for at, old in enumerate(arguments)
    }
    return Preparation(Graph(tuple(replace([node], renumbered))), tuple(old["number"] for old in arguments))


def _is_compact(node: Node, weight_bytes: Mapping[Node, int]) -> bool:
    """No larger than the weights that it is made from, so that quantised weights stay small."""
    return node in weight_bytes and 0 < int(node.nbytes) <= weight_bytes[node]


def pack_weights(graph: Graph, weights: Collection[int], pack: Packer, *, narrow: bool = False) -> Graph:
    """Have products read their weights packed. One that each run updates is packed once a run."""
    order = walk(graph.roots)
    weight_bytes = _weight_bytes(order, weights)
    rebuilt: dict[Node, Node] = {}
    for node in order:
        new = node.with_inputs(tuple(rebuilt[source] for source in node.inputs))
        if node.op is MATMUL and weight_bytes.get(right := node.inputs[1]) and right.op is not PACKED:
            stays_small = (
                int(right.size) <= 2 * weight_bytes[right] if narrow else _is_compact(right, weight_bytes)
            )
            new = (stays_small and pack(new)) or new
        rebuilt[node] = new
    return graph.with_roots([rebuilt[root] for root in graph.roots])


def split_preparations(
    graph: Graph, frozen: Collection[int], first_number: int
) -> tuple[Graph, list[Preparation]]:
    """The graph, reading prepared values as arguments from `first_number` on; and how to make them."""
    order = walk(graph.roots)
    weight_bytes = _weight_bytes(order, frozen)
    panels = {node.inputs[0] for node in order if node.op is PACKED} & weight_bytes.keys()

    def is_worth_keeping(node: Node) -> bool:
        # A scalar is quicker to work out in the run than in a program of its own.
        computes = bool(node.inputs) and not isinstance(node.op, View) and node.size != 1
        # Attention's side results need its kernel.
        return computes and _is_compact(node, weight_bytes) and node.op is not ATTENTION

    # From the results down, so that the largest piece of weight work is the one that is kept.
    prepared: dict[Node, Node] = {}
    runs = set(graph.roots)
    feeds_live_work: set[Node] = set()
    for node in reversed(order):
        if node not in runs:
            continue
        if node in panels or (node in feeds_live_work and is_worth_keeping(node)):
            prepared[node] = ARGUMENT(number=first_number + len(prepared), shape=node.shape, dtype=node.dtype)
            continue
        runs.update(node.inputs)
        if node not in weight_bytes or node in feeds_live_work:
            feeds_live_work.update(node.inputs)
    return graph.with_roots(replace(graph.roots, prepared)), [_standalone(node) for node in prepared]
