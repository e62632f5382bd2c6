"""Convolutions run along their channels. Their results are stored that way; these rules see to the rest."""

from __future__ import annotations

from collections.abc import Container

from graphc.ir.elementwise import MULTIPLY
from graphc.ir.graph import Graph, postorder, walk
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.sources import ARGUMENT, CONSTANT
from graphc.ir.structured import MATMUL, SUM
from graphc.ir.views import BROADCAST, PACKED, TRANSPOSE, before_rearrangements
from graphc.passes.engine import rewrite, rule
from graphc.passes.prepare import Packer
from graphc.schedule.channels import ROW_MAJOR, image_under, is_argument, stored_channels_last
from graphc.schedule.policy import is_inlinable, only_moves
from graphc.symbolic import at_most, nominal, product
from graphc.tensors.convolution import is_by_group

_FEW_CHANNELS = 8


def _lies_channels_first(image: Node, roots: Container[Node]) -> bool:
    """As arguments and results do, and what is normalised over whole planes."""
    planes = nominal(product(image.shape[:2]))
    steps = postorder([image], lambda x: x.inputs if is_inlinable(x) and x not in roots else ())
    return is_argument(image) or any(
        (x in roots and x.shape[:2] == image.shape[:2]) or (x.op is SUM and nominal(x.size) <= planes)
        for x in steps
    )


def _needs_a_copy(image: Node, roots: Container[Node]) -> bool:
    is_done = (image.inputs[0] if image.op is TRANSPOSE else image).op is ROW_MAJOR
    return not is_done and (at_most(image.shape[1], _FEW_CHANNELS) or _lies_channels_first(image, roots))


def _is_fixed_argument(weight: Node) -> bool:
    """Or views of some, with their padding."""
    parts = postorder([weight], lambda x: x.inputs if only_moves(x) else ())
    sources = {x.op for x in parts if not only_moves(x) or x.op is PACKED}
    return sources - {CONSTANT} == {ARGUMENT} and not any(x.formulas for x in parts) and weight.size != 0


@rule(MULTIPLY)
def _transpose_depthwise_filters(node: Node) -> Node | None:
    patches, filters = node.inputs
    if filters.op is BROADCAST and filters.inputs[0].op is TRANSPOSE and image_under(patches):
        return node.with_inputs((patches, filters.with_inputs((ROW_MAJOR(*filters.inputs),))))
    return None


def with_channels_last(graph: Graph, pack: Packer) -> Graph:
    """With its channels last and its padding stored, each row of an image's window is one run.

    Filters are packed even if each call passes them, or every block of rows would gather them again.
    """
    roots, rebuilt = set(graph.roots), dict[Node, Node]()
    for node in walk(graph.roots):
        new = node.with_inputs(tuple(rebuilt[source] for source in node.inputs))
        if node.op is MATMUL and node["inner"] > 1 and (image := image_under(node.inputs[0])):
            patches, weight = new.inputs
            with on_behalf_of(node):
                if _needs_a_copy(image, roots):
                    new = new.with_inputs((stored_channels_last(patches, rebuilt[image]), weight))
                if _is_fixed_argument(weight) and is_by_group(patches, before_rearrangements(patches)):
                    new = pack(new) or new
        rebuilt[node] = new
    return graph.with_roots(rewrite([rebuilt[x] for x in graph.roots], [_transpose_depthwise_filters], []))
