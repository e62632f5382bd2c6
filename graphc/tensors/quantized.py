"""Weights that are kept as small integer codes, with a scale for each group of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphc.errors import DTypeError, ShapeError, UsageError
from graphc.ir import checks, dtypes
from graphc.ir.dtypes import DType, DTypeLike
from graphc.ir.forms import Saved
from graphc.ir.node import Node
from graphc.symbolic import ceil_div
from graphc.tensors import shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import Operand, apply, as_float, as_tensor, cast, composite, fit

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def unpacked(codes: Tensor, bits: int) -> Tensor:
    """One code in each element of the last axis. Of a byte's two, the low one comes first."""
    if bits == 8:
        return codes
    return shapes.flatten((codes[..., None] >> cast(iota(2) * 4, dtypes.uint8)) & 15, -2)


def _check(codes: Node, scales: Node, *zeros: Node, bits: int, group: int, size: int, dtype: DType) -> None:
    checks.floats(scales)
    checks.has_axes(scales, 1)
    checks.expect(codes.dtype == dtypes.uint8 and bits in (4, 8) and group, "its codes are no 4 or 8 bits")
    groups = ceil_div(size, group)
    rows, (nbytes, spare) = scales.shape[:-1], divmod(groups * group * bits, 8)
    fits = all(part.shape == (*rows, groups) for part in (scales, *zeros))
    checks.expect(
        fits and groups and not spare and codes.shape == (*rows, nbytes), "its groups do not fit its codes"
    )


@composite(check=_check, saved=Saved(range(2, 4), bits="count", group="count", size="count", dtype="dtype"))
def DEQUANTIZE(
    codes: Tensor, scales: Tensor, *zeros: Tensor, bits: int, group: int, size: int, dtype: DType
) -> Tensor:
    grouped = shapes.reshape(unpacked(codes, bits), (*scales.shape, group))
    zero = cast(zeros[0], dtypes.float32)[..., None] if zeros else 2 ** (bits - 1)
    values = (cast(grouped, dtypes.float32) - zero) * cast(scales, dtypes.float32)[..., None]
    return cast(shapes.narrow(shapes.flatten(values, -2), values.ndim - 2, 0, size), dtype)


def dequantize(
    codes: Operand,
    scales: Operand,
    zeros: Operand | None = None,
    *,
    bits: int,
    size: int | None = None,
    dtype: DTypeLike = dtypes.float32,
) -> Tensor:
    """`(code - zero) * scale`, worked out in float32, in groups along the last axis.

    `codes` is uint8 `[..., groups * group * bits / 8]`. `scales` and `zeros` are `[..., groups]`, and a zero
    is by default the middle code. `size` drops the last group's padding. `x @ dequantize(...).T` keeps the
    weights small: they are dequantized inside the product.
    """
    if bits not in (4, 8):
        raise UsageError(f"dequantize: bits is 4 or 8, not {bits!r}")
    codes, scales = as_tensor(codes, "dequantize"), as_float(scales, "dequantize")
    if codes.dtype != dtypes.uint8:
        raise DTypeError(f"dequantize: the codes must be uint8, not {codes.dtype}")
    complaint = f"dequantize: {bits}-bit codes {codes.shape} do not divide into the groups {scales.shape}"
    if not (codes.ndim and scales.ndim and scales.shape[-1] != 0):
        raise ShapeError(complaint)
    groups, count = int(scales.shape[-1]), int(codes.shape[-1]) * 8 // bits
    group, size = count // groups, count if size is None else size
    if not group or count % groups or ceil_div(size, group) != groups:
        raise ShapeError(complaint)
    parts = (scales,) if zeros is None else (scales, as_tensor(zeros, "dequantize"))
    fitted = (fit(part, (*codes.shape[:-1], groups), complaint) for part in parts)
    return apply(DEQUANTIZE, codes, *fitted, bits=bits, group=group, size=size, dtype=dtypes.as_dtype(dtype))
