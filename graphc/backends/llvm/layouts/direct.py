"""Which convolutions run along their image's rows, with the filters as a product's left side."""

from __future__ import annotations

from graphc.ir import dtypes
from graphc.ir.elementwise import MULTIPLY
from graphc.ir.graph import Graph, replace, walk
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL
from graphc.ir.views import BROADCAST, CONCAT, WINDOW, before_rearrangements
from graphc.passes.engine import rewrite, rule
from graphc.schedule.channels import ROW_MAJOR, image_under, is_argument
from graphc.schedule.policy import is_packed
from graphc.symbolic import at_most, product, round_up
from graphc.tensors import Tensor
from graphc.tensors.convolution import is_by_group
from graphc.tensors.operands import wrap
from graphc.tensors.products import contract

FEW_FILTERS = 16  # they would fill too little of a tile's width
SHORT_ROW = 12  # it would fill too little of a vector
_MOST_WEIGHTS = 1 << 17  # each vector of the image meets them all, so they must stay in the L2 cache


def _last_window(patches: Node) -> Node | None:
    patches = before_rearrangements(patches)
    suits_vectors = patches.op is WINDOW and patches["step"] <= 2 and not at_most(patches["count"], SHORT_ROW)
    return patches if suits_vectors else None


def _swapped(node: Node, patches: Node) -> Node:
    """Channels go outermost, so that a window's taps share their cache lines."""
    batch, rows, inner, columns = map(len, MATMUL.groups(node))

    def last(x: Tensor, count: int) -> Tensor:
        return x.moveaxis(range(batch, batch + count), range(-count, 0))

    left = last(wrap(node.inputs[1]), inner).moveaxis(-1, -inner)
    right = last(wrap(patches), rows).moveaxis(batch + inner - 1, batch)
    return last(contract(left, right, batch=batch, inner=inner), columns).node


@rule(MULTIPLY)
def _pad_depthwise_image_once(node: Node) -> Node | None:
    """An argument lies channels first, so its padding would cost a mask for every tap."""
    patches, filters = node.inputs
    image = image_under(patches)
    if not image or image.op is not CONCAT or not is_argument(image) or filters.op is not BROADCAST:
        return None
    return node.with_inputs((*replace([patches], {image: ROW_MAJOR(image)}), filters))


def with_direct_convolutions(graph: Graph, lanes: int) -> Graph:
    """Those with few filters, and those between an argument and results, which both lie channels first."""
    feeds_windows = set(walk(node for node in walk(graph.roots) if node.op is WINDOW))

    @rule(MATMUL)
    def swap_sides(node: Node) -> Node | None:
        (patches, weight), (_, rows, inner, columns) = node.inputs, MATMUL.groups(node)
        window, filters, terms = _last_window(patches), product(columns), product(inner)
        if not window or is_packed(weight) or node.dtype not in (dtypes.float32, dtypes.float64):
            return None
        if len(rows) != len(inner) or not isinstance(filters, int):
            return None
        image, width = window, window["count"]
        while image.op is WINDOW:
            (image,) = image.inputs
        stored = replace([patches], {image: image if image.op is ROW_MAJOR else ROW_MAJOR(image)})[0]
        if not is_by_group(patches, window):  # the filters' gradient, whose terms run along the image
            is_direct = filters <= (2 * FEW_FILTERS if is_argument(image) else FEW_FILTERS)
            return node.with_inputs((stored, weight)) if is_direct and stored is not patches else None
        if not isinstance(terms, int):
            return None
        fills_vectors = not isinstance(width, int) or 5 * width >= 4 * round_up(width, lanes)
        is_alone = is_argument(image) and node not in feeds_windows and filters * terms <= _MOST_WEIGHTS
        # With one tap, copying an image to lie channels first costs as much as the unused lanes.
        few = FEW_FILTERS if is_argument(image) or image_under(patches) else FEW_FILTERS // 2
        if not (1 < filters <= few or (is_alone and fills_vectors)):
            return None
        return _swapped(node, stored)

    return graph.with_roots(rewrite(graph.roots, [swap_sides, _pad_depthwise_image_once], []))
