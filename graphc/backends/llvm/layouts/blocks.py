"""Weights in blocks, packed so that a vector's lanes are neighbouring columns."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.backends.llvm.layouts.panels import with_packed
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.node import Node, Op
from graphc.ir.views import RESHAPE
from graphc.schedule.block_weights import as_fields, quantized_side
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, shapes
from graphc.tensors.blocks import DECODE_BLOCKS, Fields
from graphc.tensors.creation import iota, zeros
from graphc.tensors.operands import apply, cast, composite, wrap
from graphc.tensors.quantized import ROUND_TO_BYTES, RUN

STEPS = RUN // 4
_PIECE, _MOST_PIECES = 1 << 21, 32  # weights, and pieces of a matrix


@dataclass(frozen=True)
class BlockLayout:
    """A panel is `width` columns, block after block. In each of a block's `parts`, the columns run fastest.

    Codes come in words, each with four neighbours along K: a *step*. With fewer than 8 bits, a word has the
    low bits of two steps, and their further bits follow in words of their own, from each byte's lowest up.
    """

    width: int  # two vectors
    size: int  # a multiple of `RUN`
    bits: int
    zero: int
    table: tuple[int, ...]
    scale_dtype: DType
    has_offset: bool
    groups: int  # in a block, with their own scales; or 0
    rounds: bool  # the left side becomes bytes

    @property
    def parts(self) -> dict[str, int]:
        """The bytes of each, for one column."""
        low = 8 if self.bits == 8 else 4
        return {
            "scale": self.scale_dtype.itemsize,
            "offset": self.scale_dtype.itemsize * self.has_offset,
            "group_scales": self.groups,
            "group_offsets": self.groups * self.has_offset,
            "low": self.size * low // 8,
            "high": self.size * (self.bits - low) // 8,
        }

    @property
    def block_bytes(self) -> int:
        return sum(self.parts.values()) * self.width

    @property
    def groups_in_a_run(self) -> int:
        return max(self.groups * RUN // self.size, 1)

    def start_of(self, part: str) -> int:
        names = list(self.parts)
        return sum(self.parts[name] for name in names[: names.index(part)]) * self.width


def _bytes_of(x: Tensor) -> Tensor:
    """With a further axis for them."""
    bits = x.bitcast(dtypes.unsigned(x.dtype))
    return cast(bits[..., None] >> cast(iota(x.dtype.itemsize) * 8, bits.dtype), dtypes.uint8)


def _joined(codes: Tensor, bits: int) -> Tensor:
    """`[..., 4]`: words, which hold the low `bits` of as many steps as fit."""
    *leading, size = map(int, codes.shape)
    apart = codes.reshape(*leading, size * bits // 32, 8 // bits, 4) & 2**bits - 1
    joined: Tensor = apart[..., 0, :]
    for at in range(1, 8 // bits):
        joined |= apart[..., at, :] << at * bits
    return joined


def _panels(fields: Fields, layout: BlockLayout) -> Tensor:
    """Of fields that are `[matrices, columns, blocks, count]`."""
    codes, bits = fields.codes, layout.bits
    parts = [_bytes_of(x) for x in fields[1:] if x is not None]
    parts.append(_joined(codes, 8 if bits == 8 else 4))
    if 4 < bits < 8:
        parts.append(_joined(codes >> 4, bits - 4))
    matrices, columns = map(int, codes.shape[:2])
    panels = ceil_div(columns, layout.width)

    def across_lanes(part: Tensor) -> Tensor:
        padded = shapes.pad_along(part, 1, 0, panels * layout.width - columns)
        return shapes.flatten(
            shapes.moveaxis(padded.reshape(matrices, panels, layout.width, *part.shape[2:]), 2, -2), 3
        )

    return shapes.concat(list(map(across_lanes, parts)), -1)


@composite()
def PACK_BLOCKS(
    *leaves: Tensor, op: Op, options: tuple[tuple[str, object], ...], layout: BlockLayout
) -> Tensor:
    """The panels of the weight that `op` makes, piece by piece, since unpacked codes take much room."""
    leaves = tuple(x if x.ndim == 3 else x[None] for x in leaves)
    (matrices, columns, length), result = map(int, apply(op, *leaves, **dict(options)).shape), None
    axis, count, unit = (
        (0, matrices, 1) if matrices > 1 else (1, ceil_div(columns, layout.width), layout.width)
    )
    step = ceil_div(count, min(ceil_div(matrices * columns * length, _PIECE), _MOST_PIECES))
    for first in range(0, count, step):
        own = (slice(None),) * axis + (slice(first * unit, (first + step) * unit),)
        found = as_fields(apply(op, *(x[own] for x in leaves), **dict(options)).node)
        assert found
        piece = _panels(found[0], layout)
        if step == count:
            return piece
        result = (
            zeros((*piece.shape[:axis], count, *piece.shape[axis + 1 :]), piece.dtype)
            if result is None
            else result
        )
        result = result.at[(slice(None),) * axis + (slice(first, first + step),)].set(piece)
    assert result is not None
    return result


def _before_rounding(left: Node) -> Node | None:
    if left.op is ROUND_TO_BYTES:
        return left.inputs[0]
    keeps_runs = left.op is RESHAPE and left.inputs[0].shape[-1:] == left.shape[-1:]
    inner = _before_rounding(left.inputs[0]) if keeps_runs else None
    return inner and left.with_inputs((inner,))


def with_blocks(matmul: Node, width: int) -> Node | None:
    """The matmul by packed blocks. One matrix of `DEQUANTIZE` by plain floats is left to its own layout."""
    (left, right), weight = matmul.inputs, quantized_side(matmul)
    unrounded = _before_rounding(left)
    if (
        not weight
        or weight.dtype != dtypes.float32
        or not (unrounded or matmul["batch"] or weight.op is DECODE_BLOCKS)
    ):
        return None
    if (found := as_fields(weight)) is None:
        return None
    fields, coding = found
    groups = 0 if fields.group_scales is None else int(fields.group_scales.shape[-1])
    layout = BlockLayout(
        width,
        int(fields.codes.shape[-1]),
        *coding,
        scale_dtype=fields.scale.dtype,
        has_offset=fields.offset is not None,
        groups=groups,
        rounds=unrounded is not None,
    )
    panels = PACK_BLOCKS(
        *weight.inputs, op=weight.op, options=tuple(weight.attributes.items()), layout=layout
    )
    return with_packed(matmul.with_inputs((unrounded or left, right)), wrap(panels), layout)
