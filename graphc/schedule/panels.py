"""A weight in the order that the CPU's products stream it: panel by panel, each a few columns wide."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.ir.structured import MATMUL
from graphc.ir.views import PACKED, TRANSPOSE
from graphc.symbolic import Size, ceil_div, product, round_up
from graphc.tensors import shapes
from graphc.tensors.core import Tensor
from graphc.tensors.operands import cast, wrap
from graphc.tensors.quantized import DEQUANTIZE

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


@dataclass(frozen=True)
class Codes:
    """Quantised weights in panels of 32-bit words. A word holds one column's signed codes for several steps.

    Each group starts with a row of scales, and perhaps one of zeros: floats, for a code at the top of a word.
    """

    bits: int
    group: int
    has_zeros: bool

    @property
    def steps_in_a_word(self) -> int:
        return 32 // self.bits

    @property
    def header_rows(self) -> int:
        return 1 + self.has_zeros

    @property
    def group_rows(self) -> int:
        return self.header_rows + self.group // self.steps_in_a_word

    @property
    def run(self) -> int:
        """The steps of a block that share their scales."""
        return self.group if DEPTH % self.group == 0 else DEPTH

    def rows(self, steps: Size) -> Size:
        return round_up(steps, self.group) // self.group * self.group_rows + 1  # loads reach into it


def with_codes(matmul: Node, width: int) -> Node | None:
    """The matmul by `Codes`, if its right side is dequantised weights that the CPU has a kernel for."""
    right = matmul.inputs[1]
    is_plain = (
        (matmul["batch"], matmul["inner"]) == (0, 1) and right.op is TRANSPOSE and right["axes"] == (1, 0)
    )
    if not is_plain or right.inputs[0].op is not DEQUANTIZE:
        return None
    (weight,) = right.inputs
    codes, scales, *zeros = map(wrap, weight.inputs)
    (columns, groups), group = scales.shape, weight["group"]
    layout = Codes(weight["bits"], group, bool(zeros))
    fits_blocks = groups == 1 or DEPTH % group == 0 or group % DEPTH == 0
    fits_words = group % layout.steps_in_a_word == weight["size"] % layout.steps_in_a_word == 0
    has_whole_zeros = all(zero.dtype == dtypes.uint8 for zero in zeros)
    if weight.dtype != dtypes.float32 or columns == 1 or not (fits_blocks and fits_words and has_whole_zeros):
        return None
    middle, lift = 2 ** (layout.bits - 1), 2.0 ** (32 - layout.bits)
    header = [cast(scales, weight.dtype) / lift, *((cast(x, weight.dtype) - middle) * lift for x in zeros)]
    signed = cast(codes ^ (0x80 if layout.bits == 8 else 0x88), dtypes.uint32).reshape(columns, groups, -1, 4)
    words = signed[..., 0] | signed[..., 1] << 8 | signed[..., 2] << 16 | signed[..., 3] << 24
    rows = shapes.concat([*(part[..., None] for part in header), words.bitcast(weight.dtype)], -1)
    return with_packed(
        matmul, dealt(shapes.pad(shapes.flatten(rows, 1), [(0, 0), (0, 1)]).T[None], width), layout
    )
