"""Quantized weights, packed as the integer codes that they are."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.backends.llvm.layouts.panels import DEPTH, dealt, with_packed
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.ir.views import TRANSPOSE
from graphc.symbolic import Size, round_up
from graphc.tensors import shapes
from graphc.tensors.operands import cast, wrap
from graphc.tensors.quantized import DEQUANTIZE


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
