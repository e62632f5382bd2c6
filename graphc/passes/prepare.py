"""Moving work on weights alone out of the run: it is done once, and again only when a weight is written."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from graphc.ir.control import Region
from graphc.ir.elementwise import CAST
from graphc.ir.graph import Graph, postorder, readers, rebuild, replace, walk
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.sources import ARGUMENT, CONSTANT
from graphc.ir.structured import ASSIGN, GATHER, MATMUL
from graphc.ir.views import CONCAT, PACKED, SLICE, TRANSPOSE, View
from graphc.symbolic import variables
from graphc.tensors.attention import ATTENTION
from graphc.tensors.blocks import DECODE_BLOCKS
from graphc.tensors.quantized import DEQUANTIZE

# Gives a matmul with its right side in the layout that the target's kernels read fastest, or None.
Packer = Callable[[Node], Node | None]


@dataclass(frozen=True)
class Preparation:
    """A graph whose arguments are the main graph's `sources`, and whose outputs are prepared values."""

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


def _related(values: Sequence[Node]) -> list[list[Node]]:
    """The values, in groups that share no weight and no work. So each step is compiled and done once."""
    read_by = readers(walk(values))

    def neighbours(node: Node) -> list[Node]:
        return [other for other in (*node.inputs, *read_by[node]) if other.inputs or other.op is ARGUMENT]

    group_of: dict[Node, list[Node]] = {}
    groups: list[list[Node]] = []
    for value in values:
        if value not in group_of:
            groups.append([])
            group_of.update(dict.fromkeys(postorder([value], neighbours), groups[-1]))
        group_of[value].append(value)
    return groups


def _standalone(values: Sequence[Node]) -> Preparation:
    arguments = [source for source in walk(values) if source.op is ARGUMENT]
    region = Region.over(arguments, Graph(tuple(values)))
    return Preparation(region.graph, tuple(old["number"] for old in arguments))


def _live(order: list[Node], frozen: Collection[int]) -> set[Node]:
    """The nodes that depend on what a call passes. Where a slice or its padding starts does not count."""
    found: set[Node] = set()
    for node in order:
        if node.op is ARGUMENT and node["number"] not in frozen:
            is_live = True
        elif node.op in (SLICE, ASSIGN):
            is_live = bool(variables(*node.shape))
        else:
            is_live = node.op is not CONSTANT and bool(node.formulas)
        if is_live or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _activations(order: list[Node], results: Iterable[Node], weight_bytes: Mapping[Node, int]) -> set[Node]:
    """What follows from a product that each run works out anyway, for `results` that are not live.

    Where the data is a leaf like any weight, only that tells a layer's result from a weight.
    """
    each_run = postorder(results, lambda node: node.inputs[:1] if node.op is MATMUL else node.inputs)
    found = {node for node in each_run if node.op in (MATMUL, ATTENTION) and weight_bytes.get(node)}
    for node in order:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _is_compact(node: Node, weight_bytes: Mapping[Node, int]) -> bool:
    """No larger than the weights that it is made from, so that quantized weights stay small."""
    return node in weight_bytes and 0 < int(node.nbytes) <= weight_bytes[node]


def _before_picking(right: Node) -> tuple[Node, Node] | None:
    """All the matrices, and the indices, if a product's right side is made from a few that a gather picks."""
    if right.op is GATHER:
        is_plain = right["axis"] == 0 and len(right.inputs) == 2 and len(right.inputs[1].shape) == 1
        return (right.inputs[0], right.inputs[1]) if is_plain and right.inputs[0].op is not PACKED else None
    if right.op not in (CAST, DEQUANTIZE, DECODE_BLOCKS) and not (
        right.op is TRANSPOSE and right["axes"][0] == 0
    ):
        return None
    found = [pair for pair in map(_before_picking, right.inputs) if pair]
    if len(found) < len(right.inputs) or len({(whole.shape[0], picks) for whole, picks in found}) > 1:
        return None
    return right.op(*(whole for whole, _ in found), **right.attributes), found[0][1]


def pack_weights(graph: Graph, weights: Collection[int], pack: Packer, *, narrow: bool = False) -> Graph:
    """Have products read their weights packed. One that each run updates is packed once a run."""
    order = walk(graph.roots)
    weight_bytes = _weight_bytes(order, weights)
    for node in _activations(order, set(graph.roots) - _live(order, weights), weight_bytes):
        weight_bytes.pop(node, None)

    def stays_small(right: Node, nbytes: int) -> bool:
        return 0 < int(right.size) <= (2 * nbytes if narrow else nbytes // right.dtype.itemsize)

    def with_picked(matmul: Node) -> Node | None:
        if not (matmul["batch"] == 1 and (found := _before_picking(matmul.inputs[1]))):
            return None
        whole, picks = found
        nbytes = _weight_bytes(walk([whole]), weights).get(whole)
        if not (
            nbytes
            and stays_small(whole, nbytes)
            and (new := pack(matmul.with_inputs((matmul.inputs[0], whole))))
        ):
            return None
        return new.with_inputs((new.inputs[0], GATHER(new.inputs[1], picks, axis=0)))

    def packed(node: Node, new: Node) -> Node:
        if (right := node.inputs[1]).op is PACKED:
            return new
        if nbytes := weight_bytes.get(right):
            return (stays_small(right, nbytes) and pack(new)) or new
        return with_picked(new) or new

    return graph.with_roots(rebuild(graph.roots, MATMUL, packed))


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
    kept: list[Node] = []
    runs, live = set(graph.roots), _live(order, frozen)
    feeds_live_work: set[Node] = set()
    for node in reversed(order):
        if node not in runs:
            continue
        if node in panels or (node in feeds_live_work and is_worth_keeping(node)):
            kept.append(node)
            continue
        runs.update(node.inputs)
        if node in live or node in feeds_live_work:
            feeds_live_work.update(node.inputs)
    groups = _related(kept)
    prepared: dict[Node, Node] = {}
    for number, node in enumerate(chain.from_iterable(groups), first_number):
        with on_behalf_of(node):
            prepared[node] = ARGUMENT.like(node, number=number)
    return graph.with_roots(replace(graph.roots, prepared)), list(map(_standalone, groups))
