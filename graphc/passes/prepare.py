"""Moving work on weights alone out of the run: it is done once, and again only when a weight is written."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

from graphc.ir.graph import Graph, replace, walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT, PACKED
from graphc.ir.structured import MATMUL
from graphc.ir.views import CONCAT, View
from graphc.tensors.attention import ATTENTION

# Given a matmul, its right side in the layout that the target's kernels read fastest, or None.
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


def split_preparations(
    graph: Graph, frozen: Collection[int], first_number: int, pack: Packer
) -> tuple[Graph, list[Preparation]]:
    """The graph, reading prepared values as further arguments from `first_number` on; and how to make them.

    Nothing is prepared that is larger than its weights, so quantised weights stay small.
    """
    order = walk(graph.roots)
    weight_bytes = _weight_bytes(order, frozen)
    numbers: dict[Node, int] = {}

    def is_compact(node: Node) -> bool:
        return node in weight_bytes and 0 < int(node.nbytes) <= weight_bytes[node]

    def is_worth_keeping(node: Node) -> bool:
        # A scalar is quicker to work out in the run than in a program of its own.
        computes = bool(node.inputs) and not isinstance(node.op, View) and node.size != 1
        return computes and is_compact(node) and node.op is not ATTENTION  # its side results need its kernel

    # From the results down, so that the largest piece of weight work is the one that is kept.
    prepared: dict[Node, Node] = {}
    packed: dict[Node, Node] = {}
    runs = set(graph.roots)
    feeds_live_work: set[Node] = set()
    for node in reversed(order):
        if node not in runs:
            continue
        if node in feeds_live_work and is_worth_keeping(node):
            number = numbers.setdefault(node, first_number + len(numbers))
            prepared[node] = ARGUMENT(number=number, shape=node.shape, dtype=node.dtype)
            continue
        inputs = node.inputs
        if node.op is MATMUL and is_compact(inputs[1]) and (panels := pack(node)) is not None:
            number = numbers.setdefault(panels, first_number + len(numbers))
            packed[node] = PACKED(number=number, shape=inputs[1].shape, dtype=node.dtype)
            inputs = inputs[:1]
        runs.update(inputs)
        if node not in weight_bytes or node in feeds_live_work:
            feeds_live_work.update(inputs)

    rebuilt = dict(prepared)
    for node in order:
        if node in runs and node not in prepared:
            if node in packed:
                rebuilt[node] = node.with_inputs((rebuilt[node.inputs[0]], packed[node]))
            else:
                rebuilt[node] = node.with_inputs(tuple(rebuilt[source] for source in node.inputs))
    return graph.with_roots([rebuilt[root] for root in graph.roots]), [_standalone(node) for node in numbers]
