"""Indices whose number the data decides. They are in range whatever the data, so they need no check."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphc.errors import DTypeError, ShapeError
from graphc.ir import dtypes
from graphc.ir.structured import GATHER, SCATTER
from graphc.symbolic import Size, product
from graphc.tensors import maths, reductions, shapes
from graphc.tensors.creation import iota, ones, zeros
from graphc.tensors.operands import Operand, apply, as_int64, as_tensor, cast, size_from_data

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def placed(values: Tensor, places: Tensor, size: Size) -> Tensor:
    """`size` zeros, with each value at its own place. Those whose place lies outside are left out."""
    return apply(SCATTER, zeros(size, values.dtype), values, places, axis=0, add=False, distinct=True)


def _true_ones_first(mask: Tensor) -> Tensor:
    """A vector's positions. The false ones fill the end, since a CPU would mispredict leaving them out."""
    size, ranks = mask.shape[0], reductions.cumsum(cast(mask, dtypes.int64)) - 1
    return placed(iota(size), maths.where(mask, ranks, ranks + size - iota(size)), size)


def true_positions(mask: Tensor, op: str) -> Tensor:
    """Where the flattened mask is true."""
    mask = shapes.flatten(mask)
    count = size_from_data(reductions.sum(cast(mask, dtypes.int64)), op, most=mask.shape[0])
    return shapes.narrow(_true_ones_first(mask), 0, 0, count)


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
    length, is_kept = counts.shape[0], counts > 0
    starts = maths.where(is_kept, reductions.cumsum(counts) - counts, -1)
    ranks = reductions.cumsum(placed(ones(length, dtypes.int64), starts, size)) - 1
    return apply(GATHER, _true_ones_first(is_kept), ranks, axis=0)
