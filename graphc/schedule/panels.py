"""A weight in the order that the CPU's products stream it: panel by panel, each a few columns wide."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL
from graphc.ir.views import PACKED, TRANSPOSE
from graphc.symbolic import ceil_div, product
from graphc.tensors import shapes
from graphc.tensors.core import Tensor
from graphc.tensors.creation import iota
from graphc.tensors.operands import cast, wrap
from graphc.tensors.quantized import DEQUANTIZE, unpacked

# Terms that a product sums before it adds them to its total. It fixes the order of the sum, so it must not
# depend on sizes or threads. A panel this deep stays in the L1 cache.
DEPTH = 256


def in_panels(matmul: Node, width: int) -> Node:
    """A matmul's right side as `[batch, panel, inner, column within the panel]`, padded with zeros."""
    batch, _, inner, columns = map(product, MATMUL.groups(matmul))
    panels = ceil_div(columns, width)
    matrix = wrap(matmul.inputs[1]).reshape(batch, inner, columns)
    padded = shapes.pad(matrix, [(0, 0), (0, 0), (0, panels * width - columns)])
    return PACKED(
        padded.reshape(batch, inner, panels, width).swapaxes(1, 2).node, shape=matmul.inputs[1].shape
    )


@dataclass(frozen=True)
class Codes:
    """Quantised weights in 32-bit words. For each group, a panel has a header and then a row for each step.

    In a row, the codes of one word are signed, and belong to the same lane of neighbouring vectors. The
    header is the columns' scales and then their zeros, in float32, for a code at the top of a word.
    """

    bits: int
    group: int
    has_zeros: bool
    lanes: int
    vectors: int = 8  # enough sums to keep the multipliers busy on one row

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def header_words(self) -> int:
        return self.width * (1 + self.has_zeros)

    @property
    def row_words(self) -> int:
        return self.width * self.bits // 32

    @property
    def group_words(self) -> int:
        return self.header_words + self.group * self.row_words


def codes_in_panels(right: Node, lanes: int) -> Node | None:
    """A matmul's right side as `Codes`, if it is dequantised weights that the CPU has a kernel for."""
    if right.op is not TRANSPOSE or right["axes"] != (1, 0) or right.inputs[0].op is not DEQUANTIZE:
        return None
    (weight,) = right.inputs
    codes, scales, *zeros = map(wrap, weight.inputs)
    (columns, groups), group = scales.shape, weight["group"]
    fits_blocks = groups == 1 or DEPTH % group == 0 or group % DEPTH == 0
    has_whole_zeros = all(zero.dtype == dtypes.uint8 for zero in zeros)
    if weight.dtype != dtypes.float32 or int(columns) < 2 or not (fits_blocks and has_whole_zeros):
        return None
    layout = Codes(weight["bits"], group, bool(zeros), lanes)
    panels, in_a_word = ceil_div(columns, layout.width), 32 // layout.bits

    def by_panel(x: Tensor, *shape: int) -> Tensor:
        return shapes.pad(x, [(0, panels * layout.width - columns), (0, 0)]).reshape(panels, *shape)

    middle, lift = 2 ** (layout.bits - 1), 2.0 ** (32 - layout.bits)
    parts = [
        cast(scales, dtypes.float32) / lift,
        *((cast(zero, dtypes.float32) - middle) * lift for zero in zeros),
    ]
    header = [
        by_panel(part.bitcast(dtypes.uint32), layout.width, int(groups)).swapaxes(1, 2) for part in parts
    ]
    apart = by_panel(unpacked(codes, layout.bits) ^ middle, -1, in_a_word, lanes, int(groups), group)
    shifted = cast(apart.transpose(0, 4, 5, 1, 3, 2), dtypes.uint32) << cast(
        iota(in_a_word) * layout.bits, dtypes.uint32
    )
    rows = shapes.flatten(shifted.sum(-1, dtype=dtypes.uint32), 2)
    words = shapes.concat([*header, rows], -1)
    return PACKED(words.bitcast(right.dtype).node, shape=right.shape, codes=layout)
