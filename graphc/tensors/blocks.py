"""GGUF's formats, in which a row of weights is a run of blocks, each with its own scales and codes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from graphc.errors import DTypeError, ShapeError
from graphc.ir import checks, dtypes
from graphc.ir.dtypes import DType, DTypeLike
from graphc.ir.forms import Saved
from graphc.ir.node import Node
from graphc.tensors import maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import Operand, apply, as_tensor, cast, composite, scalar

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


class Fields(NamedTuple):
    """What all formats come to. A weight is `(value - zero) * scale + offset`, where the value is its code.

    Each has the shape `[..., blocks, count]`. A group's own scale and offset multiply its block's.
    """

    codes: Tensor  # uint8, one for each weight
    scale: Tensor
    offset: Tensor | None = None
    group_scales: Tensor | None = None  # int8
    group_offsets: Tensor | None = None


@dataclass(frozen=True)
class BlockFormat:
    name: str
    size: int  # weights in a block
    nbytes: int
    bits: int
    zero: int
    fields: Callable[[Tensor], Fields] = field(compare=False, repr=False)  # of `[..., blocks, nbytes]`
    table: tuple[int, ...] = ()  # the codes' values, where those are not the codes themselves


def _half(block: Tensor, at: int) -> Tensor:
    low, high = (cast(block[..., byte : byte + 1], dtypes.uint16) for byte in (at, at + 1))
    return (low | high << 8).bitcast(dtypes.float16)


def _unpacked(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds that many numbers in its lowest bits, and the next ones in the bits above."""
    runs = packed.reshape(*packed.shape[:-1], int(packed.shape[-1]) // run, 1, run)
    return shapes.flatten(runs >> cast(iota(8 // bits)[:, None] * bits, dtypes.uint8) & 2**bits - 1, -3)


def _small_block(block: Tensor, has_offset: bool = False, has_fifth_bits: bool = False) -> Fields:
    codes = _unpacked(block[..., -16:], 4, 16)
    if has_fifth_bits:
        codes |= _unpacked(block[..., -20:-16], 1, 1) << 4
    return Fields(codes, _half(block, 0), _half(block, 2) if has_offset else None)


def _q8_0(block: Tensor) -> Fields:
    return Fields(block[..., 2:] ^ 128, _half(block, 0))


def _q4_k(block: Tensor, has_fifth_bits: bool = False) -> Fields:
    """Of eight 6-bit numbers, the last four keep their high bits above the first four."""
    codes, lows = _unpacked(block[..., -128:], 4, 32), block[..., 12:16]
    if has_fifth_bits:
        codes |= _unpacked(block[..., 16:48], 1, 32) << 4
    scales, offsets = (
        shapes.concat([first & 63, first >> 6 << 4 | low], -1).bitcast(dtypes.int8)
        for first, low in ((block[..., 4:8], lows & 15), (block[..., 8:12], lows >> 4))
    )
    return Fields(codes, _half(block, 0), -_half(block, 2), scales, offsets)


def _q6_k(block: Tensor) -> Fields:
    codes = _unpacked(block[..., :128], 4, 64) | _unpacked(block[..., 128:192], 2, 32) << 4
    return Fields(codes, _half(block, 208), None, block[..., 192:208].bitcast(dtypes.int8))


_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FORMATS = {
    own.name: own
    for own in (
        BlockFormat("Q4_0", 32, 18, 4, 8, _small_block),
        BlockFormat("Q4_1", 32, 20, 4, 0, partial(_small_block, has_offset=True)),
        BlockFormat("Q5_0", 32, 22, 5, 16, partial(_small_block, has_fifth_bits=True)),
        BlockFormat("Q5_1", 32, 24, 5, 0, partial(_small_block, has_offset=True, has_fifth_bits=True)),
        BlockFormat("Q8_0", 32, 34, 8, 128, _q8_0),
        BlockFormat("Q4_K", 256, 144, 4, 0, _q4_k),
        BlockFormat("Q5_K", 256, 176, 5, 0, partial(_q4_k, has_fifth_bits=True)),
        BlockFormat("Q6_K", 256, 210, 6, 32, _q6_k),
        BlockFormat("IQ4_NL", 32, 18, 4, 128, _small_block, tuple(x + 128 for x in _IQ4_VALUES)),
    )
}


def fields_of(blocks: Tensor, own: BlockFormat) -> Fields:
    return own.fields(blocks.reshape(*blocks.shape[:-1], int(blocks.shape[-1]) // own.nbytes, own.nbytes))


def _looked_up(codes: Tensor, table: tuple[int, ...]) -> Tensor:
    """Sixteen bytes are two constants."""
    low, high = (scalar(int.from_bytes(table[at:][:8], "little"), dtypes.uint64, "") for at in (0, 8))
    return maths.where(codes < 8, low, high) >> cast((codes & 7) << 3, dtypes.uint64) & 255


def _of_groups(factor: Tensor, groups: Tensor | None) -> Tensor:
    factor = cast(factor, dtypes.float32)
    return (factor if groups is None else factor * cast(groups, dtypes.float32))[..., None]


def _check(blocks: Node, format: str, dtype: DType) -> None:
    checks.has_axes(blocks, 1)
    checks.expect(format in FORMATS and dtypes.is_float(dtype), "there is no such format")
    length = blocks.shape[-1]
    is_whole = isinstance(length, int) and length % FORMATS[format].nbytes == 0
    checks.expect(blocks.dtype == dtypes.uint8 and is_whole, "its input is no whole blocks of bytes")


@composite(check=_check, saved=Saved(1, format="text", dtype="dtype"))
def DECODE_BLOCKS(blocks: Tensor, format: str, dtype: DType) -> Tensor:
    own = FORMATS[format]
    fields = fields_of(blocks, own)
    scales = _of_groups(fields.scale, fields.group_scales)
    codes = fields.codes.reshape(*scales.shape[:-1], own.size // int(scales.shape[-2]))
    weights = (cast(_looked_up(codes, own.table) if own.table else codes, dtypes.float32) - own.zero) * scales
    if fields.offset is not None:
        weights += _of_groups(fields.offset, fields.group_offsets)
    return cast(shapes.flatten(weights, -3), dtype)


def decode_blocks(blocks: Operand, format: str, dtype: DTypeLike = dtypes.float32) -> Tensor:
    """The weights that uint8 `[..., bytes]` holds in one of GGUF's formats, worked out in float32.

    `x @ decode_blocks(...).T` keeps the weights small: they are decoded inside the product.
    """
    blocks, wanted = as_tensor(blocks, "decode_blocks"), dtypes.as_dtype(dtype)
    if format not in FORMATS:
        raise DTypeError(f"decode_blocks: the format is one of {', '.join(FORMATS)}, not {format!r}")
    if blocks.dtype != dtypes.uint8 or not dtypes.is_float(wanted):
        raise DTypeError(f"decode_blocks: it makes floats of uint8, not {wanted} of {blocks.dtype}")
    nbytes = FORMATS[format].nbytes
    if not blocks.ndim or not isinstance(blocks.shape[-1], int) or blocks.shape[-1] % nbytes:
        raise ShapeError(f"decode_blocks: {blocks.shape} has no whole {format} blocks of {nbytes} bytes")
    return apply(DECODE_BLOCKS, blocks, format=format, dtype=wanted)
