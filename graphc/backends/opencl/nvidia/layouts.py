"""Weights and images laid out so that tensor cores can read them in runs of 16 bytes along the sum."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.backends.opencl.layouts import PlaneLayouts
from graphc.backends.opencl.nvidia.runs import CHUNK, stride_along
from graphc.ir import dtypes
from graphc.ir.graph import Graph
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL
from graphc.ir.views import Rearrangement, View
from graphc.ir.windows import under_windows, with_windows
from graphc.passes.engine import rewrite, rule
from graphc.schedule.channels import ROW_MAJOR, image_under, is_argument, stored_channels_last
from graphc.symbolic import Dim, Index, at_most, axes_of, product, ravel, variables
from graphc.tensors import shapes
from graphc.tensors.operands import apply, wrap

_MANY_ROWS = 128  # a product that always has more is never a GEMV, and tiles are read either way round


def _under(node: Node, index: Index, kind: type[View]) -> tuple[Node, Index]:
    while isinstance(op := node.op, kind):
        node, index = node.inputs[0], op.source_index(node, index)
    return node, index


def _with_weights_along_sum(matmul: Node) -> Node | None:
    """The matmul with each column's weights side by side, where they are not so already."""
    (left, right), (batch, rows, inner, columns) = matmul.inputs, MATMUL.groups(matmul)
    index = axes_of(right.shape)
    terms = tuple(at for at in index[len(batch) :][: len(inner)] if isinstance(at, Dim))
    if right.dtype not in dtypes.HALVES or not terms or product(inner) % CHUNK != 0:
        return None
    base, there = _under(right, index, View)
    offset = ravel(there, base.shape)
    is_matrix = len(terms) == 1 and at_most(_MANY_ROWS + 1, product(rows))
    if is_matrix or stride_along(offset, terms) == 1 or variables(product(columns)):
        return None
    summed = list(range(len(batch), len(batch + inner)))
    last = list(range(-len(inner), 0))
    stored = apply(ROW_MAJOR, shapes.moveaxis(wrap(right), summed, last))
    return matmul.with_inputs((left, shapes.moveaxis(stored, last, summed).node))


@rule(MATMUL)
def _store_image_in_runs(node: Node) -> Node | None:
    """An image that a call passes gets its channels last, and as many more of zeros as fill 16 bytes."""
    patches, weight = node.inputs
    image = image_under(patches)
    if image is None or node["inner"] < 2 or patches.dtype not in dtypes.HALVES:
        return None
    channels, index = image.shape[1], axes_of(patches.shape)
    windows, there = _under(patches, index, Rearrangement)
    is_ungrouped = patches.shape[0] == 1 and there == (index[1], index[-1], *index[2:-1])
    missing = -channels % CHUNK if isinstance(channels, int) and is_ungrouped else 0
    if not missing:
        return (
            node.with_inputs((stored_channels_last(patches, image), weight)) if is_argument(image) else None
        )
    wider = shapes.pad_along(wrap(image), 1, 0, missing).node
    windows = stored_channels_last(with_windows(wider, under_windows(windows)[1]), wider)
    patches = shapes.moveaxis(wrap(windows), 1, -1)[None].node
    return node.with_inputs((patches, shapes.pad_along(wrap(weight), len(weight.shape) - 2, 0, missing).node))


@dataclass(frozen=True)
class TensorCoreLayouts(PlaneLayouts):
    def pack(self, matmul: Node) -> Node | None:
        return _with_weights_along_sum(matmul)

    def for_convolutions(self, graph: Graph) -> Graph:
        return graph.with_roots(rewrite(graph.roots, [_store_image_in_runs], []))
