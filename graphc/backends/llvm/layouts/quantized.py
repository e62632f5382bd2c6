"""Quantized weights, packed as the integer codes that they are."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.backends.llvm.layouts.panels import BLOCK_K, interleaved_panels, with_packed
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.ir.views import TRANSPOSE
from graphc.symbolic import Size, round_up
from graphc.tensors import shapes
from graphc.tensors.operands import cast, wrap
from graphc.tensors.quantized import DEQUANTIZE


@dataclass(frozen=True)
class QuantizedLayout:
    """Panels of 32-bit words. A word holds one column's next signed codes along K.

    Each group starts with a header: a row of scales, and perhaps one of zero points. Both are floats,
    adjusted for a code that has been shifted into a word's high bits.
    """

    bits: int
    group: int
    has_zeros: bool

    @property
    def k_per_word(self) -> int:
        return 32 // self.bits

    @property
    def header_rows(self) -> int:
        return 1 + self.has_zeros

    @property
    def group_rows(self) -> int:
        return self.header_rows + self.group // self.k_per_word

    @property
    def run(self) -> int:
        """How much of a K block shares one scale."""
        return self.group if BLOCK_K % self.group == 0 else BLOCK_K

    def rows(self, k_size: Size) -> Size:
        return (
            round_up(k_size, self.group) // self.group * self.group_rows + 1
        )  # a spare, for unaligned loads


def with_quantized_panels(matmul: Node, width: int) -> Node | None:
    """The matmul by packed codes, if its right side dequantizes weights that the CPU has a kernel for."""
    right = matmul.inputs[1]
    is_plain = (
        (matmul["batch"], matmul["inner"]) == (0, 1) and right.op is TRANSPOSE and right["axes"] == (1, 0)
    )
    if not is_plain or right.inputs[0].op is not DEQUANTIZE:
        return None
    (weight,) = right.inputs
    codes, scales, *zeros = map(wrap, weight.inputs)
    (columns, groups), group = scales.shape, weight["group"]
    layout = QuantizedLayout(weight["bits"], group, bool(zeros))
    fits_blocks = groups == 1 or BLOCK_K % group == 0 or group % BLOCK_K == 0
    fits_words = group % layout.k_per_word == weight["size"] % layout.k_per_word == 0
    has_whole_zeros = all(zero.dtype == dtypes.uint8 for zero in zeros)
    if weight.dtype != dtypes.float32 or not (fits_blocks and fits_words and has_whole_zeros):
        return None
    middle, lift = 2 ** (layout.bits - 1), 2.0 ** (32 - layout.bits)
    header = [cast(scales, weight.dtype) / lift, *((cast(x, weight.dtype) - middle) * lift for x in zeros)]
    signed = cast(codes ^ (0x80 if layout.bits == 8 else 0x88), dtypes.uint32).reshape(columns, groups, -1, 4)
    words = signed[..., 0] | signed[..., 1] << 8 | signed[..., 2] << 16 | signed[..., 3] << 24
    rows = shapes.concat([*(part[..., None] for part in header), words.bitcast(weight.dtype)], -1)
    return with_packed(
        matmul,
        interleaved_panels(shapes.pad(shapes.flatten(rows, 1), [(0, 0), (0, 1)]).T[None], width),
        layout,
    )
