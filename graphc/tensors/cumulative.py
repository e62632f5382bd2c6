"""Running products, extremes and other folds along an axis, in log(n) steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from graphc.ir.dtypes import DTypeLike
from graphc.ir.structured import GATHER
from graphc.symbolic import at_most
from graphc.tensors import maths, shapes
from graphc.tensors.creation import iota, positions
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.indexing import pick_along
from graphc.tensors.logarithms import logaddexp
from graphc.tensors.operands import Operand, apply, as_axis, as_float, as_tensor, cast, require, widen
from graphc.tensors.reductions import summable

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

_MOST_DOUBLINGS = 32


def doublings(x: Tensor, axis: int, op: str) -> tuple[Tensor, int]:
    """How often 1 must be doubled to reach an axis's size, and `x` on the condition that it does."""
    size = x.shape[axis]
    if isinstance(size, int):
        return x, max(size - 1, 0).bit_length()
    count = next((n for n in range(_MOST_DOUBLINGS) if at_most(size, 2**n)), _MOST_DOUBLINGS)
    return require(x, size, "<=", 2**count, f"{op}: a dynamic axis may have 2**{count} elements"), count


def running(
    combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int, op: str, groups: Tensor | None = None
) -> Tensor:
    """Each element combined with all before it, or with those of its run in the sorted vector `groups`."""
    x, count = doublings(x, axis, op)
    at = iota(x.shape[axis])
    for distance in (2**step for step in range(count)):  # each round doubles the terms that an element holds
        earlier, joins = maths.maximum(at - distance, 0), at >= distance
        if groups is not None:
            joins &= apply(GATHER, groups, earlier, axis=0) == groups
        joins = shapes.along(joins, 0, x.ndim - axis)
        x = maths.where(joins, combine(apply(GATHER, x, earlier, axis=axis), x), x)
    return x


@advises_on_keywords
def cumprod(x: Operand, axis: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """Running products along `axis`, or through the flattened tensor. Integers and bools give int64."""
    x = summable(x, dtype, "cumprod")
    x = x.flatten() if axis is None else x
    return cast(running(maths.multiply, widen(x), as_axis(axis or 0, x.ndim, "cumprod"), "cumprod"), x.dtype)


def _running_extreme(
    extreme: Callable[[Tensor, Tensor], Tensor], value: Operand, axis: int, op: str
) -> tuple[Tensor, Tensor]:
    x = as_tensor(value, op)
    axis = as_axis(axis, x.ndim, op)
    is_record = (x == running(extreme, x, axis, op)) | (x != x)
    indices = running(maths.maximum, maths.where(is_record, positions(x.shape, [axis]), 0), axis, op)
    return pick_along(x, indices, axis), indices


def cummax(x: Operand, axis: int) -> tuple[Tensor, Tensor]:
    """The largest value so far, or NaN, and where it last stood."""
    return _running_extreme(maths.maximum, x, axis, "cummax")


def cummin(x: Operand, axis: int) -> tuple[Tensor, Tensor]:
    """The smallest value so far, or NaN, and where it last stood."""
    return _running_extreme(maths.minimum, x, axis, "cummin")


def logcumsumexp(x: Operand, axis: int) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow."""
    x = as_float(x, "logcumsumexp")
    return cast(running(logaddexp, widen(x), as_axis(axis, x.ndim, "logcumsumexp"), "logcumsumexp"), x.dtype)
