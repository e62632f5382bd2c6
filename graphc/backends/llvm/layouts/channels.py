"""Convolutions run along their channels. Their results are stored that way; these rules see to the rest."""

from __future__ import annotations

from graphc.ir.elementwise import MULTIPLY
from graphc.ir.graph import Graph
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL
from graphc.ir.views import BROADCAST, TRANSPOSE
from graphc.passes.engine import rewrite, rule
from graphc.schedule.channels import ROW_MAJOR, image_under, is_argument, stored_channels_last
from graphc.symbolic import at_most

_FEW_CHANNELS = 8


@rule(MATMUL)
def _pad_image_once(node: Node) -> Node | None:
    """With its channels last and its padding stored, each row of a window is one run."""
    patches, weight = node.inputs
    image = image_under(patches)
    if image is None or node["inner"] < 2:
        return None
    is_done = (image.inputs[0] if image.op is TRANSPOSE else image).op is ROW_MAJOR
    if is_done or not (at_most(image.shape[1], _FEW_CHANNELS) or is_argument(image)):
        return None
    return node.with_inputs((stored_channels_last(patches, image), weight))


@rule(MULTIPLY)
def _transpose_depthwise_filters(node: Node) -> Node | None:
    patches, filters = node.inputs
    if filters.op is BROADCAST and filters.inputs[0].op is TRANSPOSE and image_under(patches):
        return node.with_inputs((patches, filters.with_inputs((ROW_MAJOR(*filters.inputs),))))
    return None


def with_channels_last(graph: Graph) -> Graph:
    return graph.with_roots(rewrite(graph.roots, [_pad_image_once, _transpose_depthwise_filters], []))
