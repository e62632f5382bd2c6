"""Weights in blocks, packed so that a vector's lanes are neighbouring columns."""

from __future__ import annotations

from dataclasses import dataclass

from graphc.backends.llvm.layouts.panels import with_packed
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.node import Node
from graphc.ir.views import RESHAPE, TRANSPOSE
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, shapes
from graphc.tensors.blocks import DECODE_BLOCKS, FORMATS, Fields, fields_of
from graphc.tensors.creation import iota
from graphc.tensors.operands import cast, wrap
from graphc.tensors.quantized import DEQUANTIZE, ROUND_TO_BYTES, RUN, unpacked

VECTORS = RUN // 4  # of a run's codes, at four to a word


@dataclass(frozen=True)
class BlockLayout:
    """A panel is `lanes` columns, block after block. A block has its `parts`, in each of which columns run fastest.

    The codes come in words, of four neighbours along K. With fewer than 8 bits, a run's word `w` has the low
    four bits of its vectors `w` and `w + 4`. Their further bits follow, from each byte's lowest up.
    """

    lanes: int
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
        return sum(self.parts.values()) * self.lanes

    @property
    def groups_in_a_run(self) -> int:
        return max(self.groups * RUN // self.size, 1)

    def start_of(self, part: str) -> int:
        names = list(self.parts)
        return sum(self.parts[name] for name in names[: names.index(part)]) * self.lanes


def _bytes_of(x: Tensor) -> Tensor:
    """With a further axis for them."""
    bits = x.bitcast(dtypes.unsigned(x.dtype))
    return cast(bits[..., None] >> cast(iota(x.dtype.itemsize) * 8, bits.dtype), dtypes.uint8)


def _joined(codes: Tensor, bits: int, stride: int) -> Tensor:
    """`[..., 4]`: words in which a byte holds codes that are `stride` apart."""
    *leading, size = map(int, codes.shape)
    apart = codes.reshape(*leading, size * bits // 8 // stride, 8 // bits, stride) & 2**bits - 1
    joined = apart[..., 0, :]
    for at in range(1, 8 // bits):
        joined |= apart[..., at, :] << at * bits
    return joined.reshape(*leading, size * bits // 32, 4)


def _panels(fields: Fields, layout: BlockLayout) -> Tensor:
    """Of fields that are `[matrices, columns, blocks, count]`."""
    codes, bits = fields.codes, layout.bits
    parts = [_bytes_of(x) for x in fields[1:] if x is not None]
    parts.append(_joined(codes, 8, 4) if bits == 8 else _joined(codes, 4, RUN // 2))
    if 4 < bits < 8:
        parts.append(_joined(codes >> 4, bits - 4, 4))
    matrices, columns = map(int, codes.shape[:2])
    panels = ceil_div(columns, layout.lanes)

    def across_lanes(part: Tensor) -> Tensor:
        padded = shapes.pad_along(part, 1, 0, panels * layout.lanes - columns)
        lanes = padded.reshape(matrices, panels, layout.lanes, *part.shape[2:])
        return shapes.flatten(shapes.moveaxis(lanes, 2, -2), 3)

    return shapes.concat(list(map(across_lanes, parts)), -1)


def _unpacked(weight: Node) -> tuple[Fields, int, int, tuple[int, ...]] | None:
    """Its fields, and its codes' bits, zero and table."""
    first, *others = (x if x.ndim == 3 else x[None] for x in map(wrap, weight.inputs))
    if weight.op is DECODE_BLOCKS:
        own = FORMATS[weight["format"]]
        return fields_of(first, own), own.bits, own.zero, own.table
    (scales, *zeros), bits, group = others, weight["bits"], weight["group"]
    if group % RUN or weight["size"] % group or scales.dtype == dtypes.float64:
        return None
    codes, scales = unpacked(first, bits).reshape(*scales.shape, group), scales[..., None]
    if not zeros:
        return Fields(codes, scales), bits, 2 ** (bits - 1), ()
    scales = cast(scales, dtypes.float32)
    return Fields(codes, scales, -cast(zeros[0], scales.dtype)[..., None] * scales), bits, 0, ()


def _before_rounding(left: Node) -> Node | None:
    if left.op is ROUND_TO_BYTES:
        return left.inputs[0]
    keeps_runs = left.op is RESHAPE and left.inputs[0].shape[-1:] == left.shape[-1:]
    inner = _before_rounding(left.inputs[0]) if keeps_runs else None
    return inner and left.with_inputs((inner,))


def with_blocks(matmul: Node, lanes: int) -> Node | None:
    """The matmul by packed blocks. One matrix of `DEQUANTIZE` by plain floats is left to its own layout."""
    (left, right), batch = matmul.inputs, matmul["batch"]
    if batch > 1 or right.op is not TRANSPOSE or right["axes"] != (*range(batch), batch + 1, batch):
        return None
    (weight,), unrounded = right.inputs, _before_rounding(left)
    is_ours = weight.op is DECODE_BLOCKS or (weight.op is DEQUANTIZE and (unrounded or batch))
    if not is_ours or matmul["inner"] != 1 or weight.dtype != dtypes.float32:
        return None
    if (found := _unpacked(weight)) is None:
        return None
    fields = found[0]
    groups = 0 if fields.group_scales is None else int(fields.group_scales.shape[-1])
    layout = BlockLayout(
        lanes,
        int(fields.codes.shape[-1]),
        *found[1:],
        scale_dtype=fields.scale.dtype,
        has_offset=fields.offset is not None,
        groups=groups,
        rounds=unrounded is not None,
    )
    return with_packed(matmul.with_inputs((unrounded or left, right)), _panels(fields, layout), layout)
