"""Convolutions run along their channels. Their results are stored that way; these rules see to the rest."""

from __future__ import annotations

from collections.abc import Container

from graphc.ir.elementwise import MULTIPLY
from graphc.ir.graph import Graph, postorder
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT, CONSTANT
from graphc.ir.structured import MATMUL, SUM
from graphc.ir.views import BROADCAST, CONCAT, PACKED, TRANSPOSE, View, before_rearrangements
from graphc.passes.engine import rewrite, rule
from graphc.passes.prepare import Packer
from graphc.schedule.channels import ROW_MAJOR, image_under, is_argument, stored_channels_last
from graphc.schedule.policy import is_inlinable
from graphc.symbolic import at_most, nominal, product
from graphc.tensors.convolution import is_by_group

_FEW_CHANNELS = 8


def _moves(node: Node) -> bool:
    return node.op is CONCAT or (isinstance(node.op, View) and node.op is not PACKED)


def _lies_channels_first(image: Node, roots: Container[Node]) -> bool:
    """As arguments and results do, and what is normalised over whole planes."""
    planes = nominal(product(image.shape[:2]))
    steps = postorder([image], lambda x: x.inputs if is_inlinable(x) and x not in roots else ())
    return is_argument(image) or any(
        (x in roots and x.shape[:2] == image.shape[:2]) or (x.op is SUM and nominal(x.size) <= planes)
        for x in steps
    )


@rule(MULTIPLY)
def _transpose_depthwise_filters(node: Node) -> Node | None:
    patches, filters = node.inputs
    if filters.op is BROADCAST and filters.inputs[0].op is TRANSPOSE and image_under(patches):
        return node.with_inputs((patches, filters.with_inputs((ROW_MAJOR(*filters.inputs),))))
    return None


def with_channels_last(graph: Graph, pack: Packer) -> Graph:
    roots = set(graph.roots)

    @rule(MATMUL)
    def pad_image_once(node: Node) -> Node | None:
        """With its channels last and its padding stored, each row of a window is one run."""
        patches, weight = node.inputs
        image = image_under(patches)
        if (
            image is None
            or node["inner"] < 2
            or (image.inputs[0] if image.op is TRANSPOSE else image).op is ROW_MAJOR
        ):
            return None
        if not (at_most(image.shape[1], _FEW_CHANNELS) or _lies_channels_first(image, roots)):
            return None
        return node.with_inputs((stored_channels_last(patches, image), weight))

    @rule(MATMUL)
    def pack_filters_once(node: Node) -> Node | None:
        """Even those that each call passes: every block of rows would gather them again."""
        patches, weight = node.inputs
        views = postorder([weight], lambda x: x.inputs if _moves(x) else ())
        is_plain = all((_moves(x) or x.op in (CONSTANT, ARGUMENT)) and not x.formulas for x in views)
        if not is_plain or not weight.size or node["inner"] < 2 or not image_under(patches):
            return None
        return pack(node) if is_by_group(patches, before_rearrangements(patches)) else None

    rules = [pad_image_once, pack_filters_once, _transpose_depthwise_filters]
    return graph.with_roots(rewrite(graph.roots, rules, []))
