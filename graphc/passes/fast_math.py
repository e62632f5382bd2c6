"""What `math="fast"` allows: rewrites that do less arithmetic, and round otherwise."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache

from graphc.ir import dtypes
from graphc.ir.elementwise import ADD, DIVIDE, MULTIPLY, SUBTRACT
from graphc.ir.graph import Graph, readers, walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT
from graphc.ir.structured import MATMUL
from graphc.ir.views import BROADCAST, PACKED, Rearrangement
from graphc.passes.engine import Firing, Rule, rewrite, rule
from graphc.passes.prepare import Packer
from graphc.passes.winograd import winograd_rule
from graphc.symbolic import axis
from graphc.tensors import Tensor
from graphc.tensors.operands import wrap

NAMES = ("fold_batch_norm", "winograd", "tf32")


def _folding(is_weight: Callable[[Node], bool], is_shared: Callable[[Node], bool]) -> Rule:
    def by_column(node: Node, views: Sequence[Node], product: Node) -> Tensor | None:
        """The weight's vector, if `node` repeats one that runs along the product's columns."""
        if (
            node.op is not BROADCAST
            or not is_weight(vector := node.inputs[0])
            or vector.size != product.shape[-1]
        ):
            return None
        index = own = tuple(axis(f"at{at}", size) for at, size in enumerate(node.shape))
        for view in views:
            index = view.op.source_index(view, index)  # type: ignore[attr-defined]
        moving = [at for at, size in zip(own[::-1], vector.shape[::-1]) if size != 1]
        return wrap(vector).reshape(-1) if moving == [index[-1]] else None

    def taken_apart(node: Node) -> tuple[list[Node], Node, Tensor | None] | None:
        """Views of a product by weights, perhaps with a bias under them."""
        views: list[Node] = []
        while isinstance(node.op, Rearrangement):
            views, (node,) = [*views, node], node.inputs
        bias = by_column(node.inputs[1], [], node) if node.op is ADD else None
        product = node if bias is None else node.inputs[0]
        if product.op is not MATMUL or not is_weight(product.inputs[1]) or not MATMUL.groups(product)[-1]:
            return None
        return None if any(map(is_shared, [*views, node, product])) else (views, product, bias)

    @rule(ADD, SUBTRACT, MULTIPLY, DIVIDE)
    def fold_batch_norm(node: Node) -> Node | None:
        """A factor for each column goes into the weights, and a term into the bias."""
        if node.dtype not in (dtypes.float32, dtypes.float64) or not (parts := taken_apart(node.inputs[0])):
            return None
        views, product, bias = parts
        if (vector := by_column(node.inputs[1], views, product)) is None:
            return None
        if node.op in (MULTIPLY, DIVIDE):
            factor = vector if node.op is MULTIPLY else 1 / vector
            product = product.with_inputs((product.inputs[0], (wrap(product.inputs[1]) * factor).node))
            bias = None if bias is None else bias * factor
        else:
            term = vector if node.op is ADD else -vector
            bias = term if bias is None else bias + term
        result = product if bias is None else (wrap(product) + bias).node
        for view in reversed(views):
            result = view.with_inputs((result,))
        return result

    return fold_batch_norm


def with_fast_math(
    graph: Graph, allowed: Collection[str], frozen: Collection[int], pack: Packer | None, log: list[Firing]
) -> Graph:
    """Only weights that are prepared ahead take part. Without `pack`, the target has no use for Winograd."""

    @cache
    def is_weight(root: Node) -> bool:
        return not any(
            node.formulas or node.op is PACKED or (node.op is ARGUMENT and node["number"] not in frozen)
            for node in walk([root])
        )

    if "fold_batch_norm" in allowed:
        read_by = readers(walk(graph.roots))
        folding = _folding(is_weight, lambda node: len(read_by.get(node, ())) + (node in graph.roots) > 1)
        graph = graph.with_roots(rewrite(graph.roots, [folding], log))
    if "winograd" in allowed and pack:
        graph = graph.with_roots(rewrite(graph.roots, [winograd_rule(is_weight, pack)], log))
    return graph
