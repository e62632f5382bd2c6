"""Weights that are kept as small integer codes, with a scale for each group of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphc.errors import DTypeError, ShapeError, UsageError
from graphc.ir import checks, dtypes
from graphc.ir.dtypes import DType, DTypeLike
from graphc.ir.forms import Saved
from graphc.ir.gradients import to_first
from graphc.ir.node import Node
from graphc.symbolic import ceil_div
from graphc.tensors import maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import Operand, apply, as_float, as_tensor, cast, composite, fit, widen

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


RUN = 32  # activations that share a scale
LEAST_PEAK = 1e-30  # so that 127 over it is finite


def _check_rows(x: Node) -> None:
    checks.floats(x)
    checks.has_axes(x, 1)
    checks.expect(isinstance(x.shape[-1], int), "its last axis is dynamic")


@composite(check=_check_rows, gradient=to_first, saved=Saved(1))
def ROUND_TO_BYTES(x: Tensor) -> Tensor:
    """Each run along the last axis, as the nearest of 255 equal steps up to its largest magnitude."""
    *rows, size = x.shape
    count = ceil_div(size, RUN)
    runs = shapes.pad_along(widen(x), len(rows), 0, count * RUN - size).reshape(*rows, count, RUN)
    peak = maths.maximum(abs(runs).max(-1, keepdims=True), LEAST_PEAK)
    rounded = shapes.flatten(maths.round(runs * (127 / peak)) * (peak / 127), -2)
    return cast(shapes.narrow(rounded, len(rows), 0, size), x.dtype)


def round_to_bytes(x: Operand) -> Tensor:
    """8-bit activations, as the floats that they stand for. A product with codes then sums in integers."""
    x = as_float(x, "round_to_bytes")
    if not x.ndim or not isinstance(x.shape[-1], int):
        raise ShapeError(f"round_to_bytes: it needs a last axis of a fixed size, not {x.shape}")
    return apply(ROUND_TO_BYTES, x)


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
