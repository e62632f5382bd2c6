"""Convolutions run along their channels. Their results are stored that way; these rules see to the rest."""

from __future__ import annotations

from collections.abc import Container, Sequence

from graphc.ir.elementwise import MULTIPLY
from graphc.ir.graph import Graph, postorder, rebuild, replace
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT, CONSTANT
from graphc.ir.structured import MATMUL, SUM
from graphc.ir.views import BROADCAST, PACKED, TRANSPOSE, before_rearrangements
from graphc.passes.engine import rewrite, rule
from graphc.passes.prepare import Packer
from graphc.schedule.channels import ROW_MAJOR, image_under, is_argument, stored_channels_last
from graphc.schedule.policy import inlinable_steps, joins_values, only_moves
from graphc.symbolic import Size, at_most, nominal, product
from graphc.tensors.convolution import is_by_group
from graphc.tensors.operands import apply, wrap
from graphc.tensors.shapes import replaced

_FEW_CHANNELS, _SMALL_FILTERS = 8, 1 << 14


def _lies_channels_first(image: Node, steps: Sequence[Node], roots: Container[Node]) -> bool:
    """As arguments and results do, and what is normalised over whole planes."""
    planes = nominal(product(image.shape[:2]))
    return is_argument(image) or any(
        ((x in roots or x.op is ARGUMENT) and x.shape[:2] == image.shape[:2])
        or (x.op is SUM and nominal(x.size) <= planes)
        for x in steps
    )


def _needs_a_copy(image: Node, depth: Size, roots: Container[Node]) -> bool:
    is_done = (image.inputs[0] if image.op is TRANSPOSE else image).op is ROW_MAJOR
    if is_done or at_most(depth, _FEW_CHANNELS):
        return not is_done
    steps = inlinable_steps(image, roots.__contains__)
    # In a joined image, each tap would choose between the parts.
    return any(map(joins_values, steps)) or _lies_channels_first(image, steps, roots)


def _stored_group_by_group(patches: Node, depth: Size) -> Node:
    """Each group has its own channels last, so that its taps along a row are still one run."""
    image = image_under(patches)
    assert image
    if depth == image.shape[1]:
        return stored_channels_last(patches, image)
    groups = wrap(image).reshape(replaced(image.shape, 1, image.shape[1] // depth, depth))
    stored = apply(ROW_MAJOR, groups.moveaxis(2, -1)).moveaxis(-1, 2).reshape(image.shape)
    return replace([patches], {image: stored.node})[0]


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
    roots = set(graph.roots)

    def laid_out(node: Node, new: Node) -> Node:
        if node["inner"] < 2 or not (image := image_under(node.inputs[0])):
            return new
        patches, weight = new.inputs
        windows = before_rearrangements(patches)
        is_forward = is_by_group(patches, windows)
        # A window of the user's own may lie along the channels.
        has_groups = is_forward and windows.shape[1] == image.shape[1] and patches.shape[-1] != 0
        depth = patches.shape[-1] if has_groups else image.shape[1]
        if _needs_a_copy(image, depth, roots):
            new = new.with_inputs((_stored_group_by_group(patches, depth), weight))
        if not is_forward:  # the filters' gradient: scattering it costs more than transposing it afterwards
            return new if at_most(new.size, _SMALL_FILTERS) else ROW_MAJOR(new)
        return (_is_fixed_argument(weight) and pack(new)) or new

    return graph.with_roots(
        rewrite(rebuild(graph.roots, MATMUL, laid_out), [_transpose_depthwise_filters], [])
    )
