"""Indices whose number the data decides. They are in range whatever the data, so they need no check."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphc.errors import DTypeError, ShapeError
from graphc.ir import dtypes
from graphc.ir.structured import SCATTER
from graphc.symbolic import product
from graphc.tensors import maths, reductions, shapes
from graphc.tensors.creation import iota, ones, zeros
from graphc.tensors.operands import Operand, apply, as_int64, as_tensor, cast, size_from_data

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def true_positions(mask: Tensor, op: str) -> Tensor:
    """Where the flattened mask is true. Each such place goes to its rank, and the others to a spare slot."""
    mask = shapes.flatten(mask)
    flags, size = cast(mask, dtypes.int64), mask.shape[0]
    slots = maths.where(mask, reductions.cumsum(flags) - 1, size)
    packed = apply(SCATTER, zeros(size + 1, dtypes.int64), iota(size), slots, axis=0, add=False)
    return shapes.narrow(packed, 0, 0, size_from_data(reductions.sum(flags), op, most=size))


def true_indices(mask: Tensor, op: str) -> tuple[Tensor, ...]:
    flat, found = true_positions(mask, op), []
    for axis, size in enumerate(mask.shape):
        stride = product(mask.shape[axis + 1 :])
        index = flat if stride == 1 else flat // stride
        found.append(index % size if axis else index)
    return tuple(found)


def nonzero(x: Operand) -> tuple[Tensor, ...]:
    """As NumPy's: for each axis, the indices of the elements that are not zero, in row-major order."""
    x = as_tensor(x, "nonzero")
    if not x.ndim:
        raise ShapeError("nonzero: a tensor without axes has no indices; use x.reshape(1)")
    return true_indices(x if x.dtype == dtypes.bool_ else x != 0, "nonzero")


def repeated_positions(counts: Tensor) -> Tensor:
    """Each position of the vector `counts`, as often as it says."""
    if dtypes.is_float(counts.dtype):
        raise DTypeError(f"repeat: the counts must be integers, not {counts.dtype}")
    counts = as_int64(counts)
    # A negative count or a sum that wraps must not pass for a size.
    is_huge = reductions.sum(cast(counts, dtypes.float32)) >= 2.0**62
    lowest = reductions.min(shapes.pad_along(counts, 0, 0, 1))
    total = maths.where(lowest < 0, lowest, maths.where(is_huge, 2**62, reductions.sum(counts)))
    size = size_from_data(total, "repeat")
    ends = maths.clip(reductions.cumsum(counts), 0, size)
    steps = apply(
        SCATTER, zeros(size + 1, dtypes.int64), ones(ends.shape, dtypes.int64), ends, axis=0, add=True
    )
    return maths.minimum(reductions.cumsum(shapes.narrow(steps, 0, 0, size)), counts.shape[0] - 1)
