"""What `math="fast"` allows: rewrites that do less arithmetic, and round otherwise."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache

from graphc.ir import dtypes
from graphc.ir.elementwise import ADD, DIVIDE, MULTIPLY, SUBTRACT
from graphc.ir.graph import Graph, readers, walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT, constant
from graphc.ir.structured import MATMUL
from graphc.ir.views import BROADCAST, PACKED, WINDOW, Rearrangement, before_rearrangements
from graphc.passes.engine import Firing, Rule, rewrite, rule
from graphc.passes.prepare import Packer
from graphc.symbolic import at_most, axis, ceil_div
from graphc.tensors import Tensor, shapes
from graphc.tensors.convolution import is_by_group
from graphc.tensors.creation import iota
from graphc.tensors.operands import apply, cast, wrap
from graphc.tensors.products import contract

NAMES = ("fold_batch_norm", "winograd", "tf32")

_Matrix = Sequence[Sequence[int]]
# By the side of a tile of results: the transforms of the image, of the filter (times 24) and of the result.
_WINOGRAD: dict[int, tuple[_Matrix, _Matrix, _Matrix]] = {
    2: (
        [(1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)],
        [(24, 0, 0), (12, 12, 12), (12, -12, 12), (0, 0, 24)],
        [(1, 1, 1, 0), (0, 1, -1, -1)],
    ),
    4: (
        [
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ],
        [(6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)],
        [(1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)],
    ),
}
_FEWEST_CHANNELS = 64  # with fewer, the transforms cost what they save
_LARGE_FILTER = 256 * 256  # beyond it, reading weights that have grown fourfold costs more than it saves


def _on_both_axes(matrix: _Matrix) -> Tensor:
    """`[i, j, a, b]` is `matrix[i][a] * matrix[j][b]`. No leaf can be added, so rows are digits."""
    numbers = [sum(entry + 32 << 6 * at for at, entry in enumerate(row)) for row in matrix]
    rows = shapes.concat([wrap(constant(number, dtypes.int64, (1, 1))) for number in numbers])
    table = cast((rows >> 6 * iota(len(matrix[0])) & 63) - 32, dtypes.float32)
    return table[:, None, :, None] * table[None, :, None, :]


def _winograd(is_weight: Callable[[Node], bool], pack: Packer) -> Rule:
    @rule(MATMUL)
    def winograd(node: Node) -> Node | None:
        """A 3 x 3 convolution as three products: 36 multiplications give a tile's 16 results, for 144."""
        left, weight = node.inputs
        if node.dtype != dtypes.float32 or len(weight.shape) != 5 or weight.shape[:3] != (1, 3, 3):
            return None
        channels, filters = weight.shape[3:]
        image = patches = before_rearrangements(left)
        for at in (3, 2):
            if image.op is not WINDOW or (image["axis"], image["step"], image["dilation"]) != (at, 1, 1):
                return None
            (image,) = image.inputs
        if not is_weight(weight) or not is_by_group(left, patches):
            return None
        if min(int(channels), int(filters)) < _FEWEST_CHANNELS:
            return None
        (_, n, height, width, _), tiles = node.shape, wrap(image)
        side = 2 if int(channels * filters) > _LARGE_FILTER or at_most(height * width, 36) else 4
        of_image, of_filter, of_result = map(_on_both_axes, _WINOGRAD[side])
        down, across = ceil_div(height, side), ceil_div(width, side)
        for at, count in ((2, down), (3, across)):
            tiles = shapes.pad_along(tiles, at, 0, count * side - node.shape[at])
        for at, count in ((2, down), (3, across)):
            tiles = apply(WINDOW, tiles, axis=at, size=side + 2, step=side, dilation=1, count=count)
        tiles = contract(of_image, tiles.transpose(4, 5, 0, 2, 3, 1), batch=0, inner=2)
        products = contract(
            tiles, contract(of_filter, wrap(weight)[0], batch=0, inner=2) / 24**2, batch=2, inner=1
        )
        tiles = contract(of_result, wrap(pack(products.node) or products.node), batch=0, inner=2)
        whole = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(1, n, down * side, across * side, filters)
        return shapes.region(whole, (0,) * 5, (1,) * 5, node.shape).node

    return winograd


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
        graph = graph.with_roots(rewrite(graph.roots, [_winograd(is_weight, pack)], log))
    return graph
