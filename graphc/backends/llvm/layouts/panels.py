"""A weight in the order that the CPU's products stream it: panel by panel, each a few columns wide."""

from __future__ import annotations

from graphc.ir.node import Node
from graphc.ir.structured import MATMUL
from graphc.ir.views import PACKED
from graphc.symbolic import ceil_div, product
from graphc.tensors import shapes
from graphc.tensors.core import Tensor
from graphc.tensors.operands import wrap

# Terms that a product sums before it adds them to its total. It fixes the order of the sum, so it must not
# depend on sizes or threads. A panel this deep stays in the L1 cache.
DEPTH = 256
# The panels that a lone row takes at once. One has too few sums to keep the multipliers busy, and memory
# gives a third more to several long streams than to one.
STREAMS = 4


def streams_for(columns: int, width: int) -> tuple[int, int]:
    """Into how many streams a weight's panels are dealt, and how many panels each stream has."""
    panels = ceil_div(columns, width)
    return (STREAMS, ceil_div(panels, STREAMS)) if panels >= STREAMS**2 else (1, panels)


def dealt(matrix: Tensor, width: int) -> Tensor:
    """`[batch, rows, columns]` as `[batch, stream, panel, row, column in the panel]`, padded with zeros."""
    batch, rows, columns = map(int, matrix.shape)
    streams, length = streams_for(columns, width)
    padded = shapes.pad(matrix, [(0, 0), (0, 0), (0, streams * length * width - columns)])
    return padded.reshape(batch, rows, length, streams, width).transpose(0, 3, 2, 1, 4)


def with_packed(matmul: Node, panels: Tensor, layout: object) -> Node:
    left, right = matmul.inputs
    return matmul.with_inputs(
        (left, PACKED(panels.node, shape=right.shape, dtype=right.dtype, layout=layout))
    )


def with_panels(matmul: Node, width: int) -> Node:
    batch, _, inner, columns = map(product, MATMUL.groups(matmul))
    panels = dealt(wrap(matmul.inputs[1]).reshape(batch, inner, columns), width)
    return with_packed(matmul, panels, None)
