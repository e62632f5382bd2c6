"""Values by their rank, and places by their value."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphc.errors import ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.structured import GATHER, MAX
from graphc.symbolic import Size
from graphc.tensors import maths, shapes
from graphc.tensors.creation import full, positions
from graphc.tensors.cumulative import doublings, running_fold
from graphc.tensors.indexing import pick_along
from graphc.tensors.operands import Operand, apply, as_axis, as_tensor, fit, promoted, require
from graphc.tensors.sorting import argsort

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def _lines(value: Operand, axis: int, least: Size, op: str) -> tuple[Tensor, int]:
    x = as_tensor(value, op)
    axis = as_axis(axis, x.ndim, op)
    complaint = f"{op}: axis {axis} of {x.shape} needs at least {least} elements"
    return require(x, least, "<=", x.shape[axis], complaint), axis


def _ranked(x: Tensor, axis: int, rank: Any, keepdims: bool) -> tuple[Tensor, Tensor]:
    ranks = full(shapes.replaced(x.shape, axis, 1), rank, dtypes.int64)
    indices = pick_along(argsort(x, axis), ranks, axis)
    values = pick_along(x, indices, axis)
    return (values, indices) if keepdims else (values.squeeze(axis), indices.squeeze(axis))


def kthvalue(x: Operand, k: Size, axis: int = -1, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The `k`th smallest value along `axis`, counted from 1, and its index."""
    x, axis = _lines(x, axis, k, "kthvalue")
    return _ranked(require(x, 1, "<=", k, f"kthvalue: k counts from 1, but it is {k}"), axis, k - 1, keepdims)


def median(
    x: Operand, axis: int = -1, keepdims: bool = False, *, skip_nan: bool = False
) -> tuple[Tensor, Tensor]:
    """As PyTorch's: the lower of the middle values, or the first NaN, and its index."""
    x, axis = _lines(x, axis, 1, "median")
    numbers = (x == x).sum(axis, keepdims=True)
    middle = maths.maximum(numbers - 1, 0) // 2
    return _ranked(
        x, axis, middle if skip_nan else maths.where(numbers < x.shape[axis], numbers, middle), keepdims
    )


def mode(x: Operand, axis: int = -1, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    """The smallest of the most frequent values, and its last index."""
    x, axis = _lines(x, axis, 1, "mode")
    ordered, at = pick_along(x, argsort(x, axis), axis), positions(x.shape, [axis])
    is_first = ordered != pick_along(ordered, maths.maximum(at - 1, 0), axis)
    starts = running_fold(MAX, maths.where(is_first, at, 0), axis, "mode")
    return _ranked(x, axis, (at - starts).argmax(axis, keepdims=True), keepdims)


def searchsorted(ordered: Operand, values: Operand, side: str = "left") -> Tensor:
    """Where each value would go in the sorted last axis: before its equals, or on their right. NaN goes last.

    If `ordered` has leading axes, `values` has the same ones.
    """
    ordered, values = promoted("searchsorted", ordered, values)
    if side not in ("left", "right"):
        raise UsageError(f"searchsorted: the side is 'left' or 'right', not {side!r}")
    if not ordered.ndim:
        raise ShapeError("searchsorted: the sorted tensor has no axis")
    if ordered.ndim > 1:
        complaint = f"searchsorted: the leading axes of {ordered.shape} and {values.shape} differ"
        values = fit(values, ordered.shape[:-1] + values.shape[-1:], complaint)
    size = ordered.shape[-1]
    ordered, count = doublings(ordered, -1, "searchsorted")
    lines = [positions(values.shape, [at]).broadcast_to(values.shape) for at in range(ordered.ndim - 1)]
    found = full(values.shape, 0, dtypes.int64)
    for step in reversed(range(size.bit_length() if isinstance(size, int) else count + 1)):
        tried = found + 2**step
        last = apply(GATHER, ordered, *lines, tried - 1, axis=0)
        is_before = (last <= values if side == "right" else last < values) | (values != values)
        found = maths.where(is_before & (tried <= size), tried, found)
    return found
