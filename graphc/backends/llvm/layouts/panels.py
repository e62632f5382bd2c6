"""Prepacked weights. A panel is all K rows of as many columns as a register tile has, row after row."""

from __future__ import annotations

from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.elementwise import CAST
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL
from graphc.ir.views import PACKED, before_rearrangements
from graphc.symbolic import ceil_div, product
from graphc.tensors import shapes
from graphc.tensors.core import Tensor
from graphc.tensors.operands import cast, wrap

# A product sums this much of K in registers, and then adds that to its total. It fixes the order of the sum,
# so it must not depend on sizes or threads. One K block of a panel fits in the L1 cache.
BLOCK_K = 256
# The panels that a GEMV reads at once. One alone has too few accumulators to keep the multipliers busy, and
# several sequential streams get a third more bandwidth from memory than one does.
STREAMS = 4


def streams_for(columns: int, width: int) -> tuple[int, int]:
    """The number of streams, and the panels in each. Panel `p` lies in stream `p % streams`."""
    panels = ceil_div(columns, width)
    return (STREAMS, ceil_div(panels, STREAMS)) if panels >= STREAMS**2 else (1, panels)


def interleaved_panels(matrix: Tensor, width: int) -> Tensor:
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


def with_panels(matmul: Node, width: int, dtype: DType | None = None) -> Node:
    (_, _, k_size, columns), right = map(product, MATMUL.groups(matmul)), wrap(matmul.inputs[1])
    matrices = cast(right, right.dtype if dtype is None else dtype).reshape(
        product(right.shape[: matmul["batch"]]), k_size, columns
    )
    return with_packed(matmul, interleaved_panels(matrices, width), None)


def with_halves(matmul: Node, width: int) -> Node | None:
    """A 16-bit weight that is widened for the product stays as it is, and the microkernels widen it."""
    source = before_rearrangements(matmul.inputs[1])
    is_widened = (
        source.op is CAST and source.dtype == dtypes.float32 and source.inputs[0].dtype in dtypes.HALVES
    )
    return with_panels(matmul, width, source.inputs[0].dtype) if is_widened else None
