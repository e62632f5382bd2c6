"""Running products, extremes and other folds along an axis, in log(n) steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from graphc.ir import checks, dtypes
from graphc.ir.dtypes import DTypeLike
from graphc.ir.forms import Saved
from graphc.ir.gradients import Gradients
from graphc.ir.node import Node
from graphc.ir.structured import CUMSUM, GATHER, MAX, MIN, PROD, Reduce
from graphc.symbolic import Size, at_most
from graphc.tensors import maths, shapes
from graphc.tensors.creation import iota, positions
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.indexing import pick_along
from graphc.tensors.logarithms import logaddexp
from graphc.tensors.operands import (
    Operand,
    apply,
    as_axis,
    as_float,
    as_tensor,
    cast,
    composite,
    require,
    widen,
    wrap,
)
from graphc.tensors.reductions import summable

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.core import Tensor

_MOST_DOUBLINGS = 32
_FOLDS = {reduce.name: reduce for reduce in (PROD, MAX, MIN)}
_Combine = Callable[["Tensor", "Tensor"], "Tensor"]


def _count_for(size: Size) -> int:
    if isinstance(size, int):
        return max(size - 1, 0).bit_length()
    return next((n for n in range(_MOST_DOUBLINGS) if at_most(size, 2**n)), _MOST_DOUBLINGS)


def doublings(x: Tensor, axis: int, op: str) -> tuple[Tensor, int]:
    """How often 1 must be doubled to reach an axis's size, and `x` on the condition that it does."""
    count = _count_for(size := x.shape[axis])
    return require(x, size, "<=", 2**count, f"{op}: a dynamic axis may have 2**{count} elements"), count


def running(combine: _Combine, x: Tensor, axis: int, op: str, groups: Tensor | None = None) -> Tensor:
    """Each element combined with all before it, or with those of its run in the sorted vector `groups`."""
    return _by_doubling(combine, doublings(x, axis, op)[0], axis, groups)


def _by_doubling(combine: _Combine, x: Tensor, axis: int, groups: Tensor | None = None) -> Tensor:
    at, count = iota(x.shape[axis]), _count_for(x.shape[axis])
    for distance in (2**step for step in range(count)):  # each round doubles the terms that an element holds
        earlier, joins = maths.maximum(at - distance, 0), at >= distance
        if groups is not None:
            joins &= apply(GATHER, groups, earlier, axis=0) == groups
        joins = shapes.along(joins, 0, x.ndim - axis)
        x = maths.where(joins, combine(apply(GATHER, x, earlier, axis=axis), x), x)
    return x


def _check(x: Node, axes: tuple[int, ...], reduce: str) -> None:
    checks.expect(reduce in _FOLDS, f"there is no running {reduce!r:.20}")
    checks.expect(len(axes) == 1 and x.dtype.kind in "iuf", "it takes one axis of real numbers")
    checks.along_axes(x, axes)


def _last_records(x: Tensor, extremes: Tensor, axis: int) -> Tensor:
    places = maths.where((x == extremes) | (x != x), positions(x.shape, [axis]), 0)
    return apply(RUNNING, places, axes=(axis,), reduce=MAX.name)


def _gradient(t: Toolkit, g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], reduce: str) -> Gradients:
    if reduce == PROD.name:
        return [apply(CUMPROD_GRADIENT, g, x, axes=axes)]
    return t.pull_back(pick_along(x, _last_records(x, y, axes[0]), axes[0]).node, g, [x.node])


@composite(check=_check, gradient=_gradient, saved=Saved(1, axes="counts", reduce="text"))
def RUNNING(x: Tensor, axes: tuple[int, ...], reduce: str) -> Tensor:
    """The body is for exports. Kernels get `as_scan`."""
    return _by_doubling(partial(apply, _FOLDS[reduce].combine), x, axes[0])


@composite()
def WITHOUT_DIVIDING(g: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The gradient of running products. Each round doubles the later terms that an element holds."""
    (axis,), size = axes, x.shape[axes[0]]

    def moved(value: Tensor, distance: int, fill: int) -> Tensor:
        at = iota(size) + distance
        is_inside = shapes.along((at >= 0) & (at < size), axis, x.ndim)
        return maths.where(is_inside, apply(GATHER, value, at.clip(0, size - 1), axis=axis), fill)

    factors = moved(x, 1, 0)
    for distance in (2**step for step in range(_count_for(size))):
        g, factors = g + factors * moved(g, distance, 0), factors * moved(factors, distance, 0)
    return g * apply(RUNNING, moved(x, -1, 1), axes=axes, reduce=PROD.name)


@composite(
    gradient=lambda t, g, y, *xs, axes: t.through_body(apply(WITHOUT_DIVIDING, *xs, axes=axes).node, g)
)
def CUMPROD_GRADIENT(g: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """In linear time. This is flat at a second zero, so its own gradient goes the long way."""
    (axis,), is_zero = axes, x == 0
    zeros = is_zero.cumsum(axis, dtype=dtypes.int32)
    is_first = is_zero & (zeros == 1)
    terms = g * apply(RUNNING, maths.where(is_first, 1, x), axes=axes, reduce=PROD.name)
    later = maths.where(zeros == 0, terms, 0).flip(axis).cumsum(axis).flip(axis)
    at_first = maths.where(zeros == 0, 0, terms).sum(axis, keepdims=True)
    return maths.where(zeros == 0, later / x, maths.where(is_first, at_first, 0))


def as_scan(node: Node) -> Node:
    (axis,) = node["axes"]
    rows = shapes.swapaxes(wrap(node.inputs[0]), axis, -1)
    return shapes.swapaxes(apply(CUMSUM, rows, reduce=_FOLDS[node["reduce"]]), axis, -1).node


def running_fold(reduce: Reduce, x: Tensor, axis: int, op: str) -> Tensor:
    if x.dtype.kind not in "iuf":
        return running(partial(apply, reduce.combine), x, axis, op)
    return apply(RUNNING, doublings(x, axis, op)[0], axes=(axis,), reduce=reduce.name)


@advises_on_keywords
def cumprod(x: Operand, axis: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """Running products along `axis`, or through the flattened tensor. Integers and bools give int64."""
    x = summable(x, dtype, "cumprod")
    x = x.flatten() if axis is None else x
    return cast(running_fold(PROD, widen(x), as_axis(axis or 0, x.ndim, "cumprod"), "cumprod"), x.dtype)


def _running_extreme(extreme: Reduce, value: Operand, axis: int, op: str) -> tuple[Tensor, Tensor]:
    x = as_tensor(value, op)
    axis = as_axis(axis, x.ndim, op)
    extremes = running_fold(extreme, widen(x), axis, op)
    return cast(extremes, x.dtype), _last_records(widen(x), extremes, axis)


def cummax(x: Operand, axis: int) -> tuple[Tensor, Tensor]:
    """The largest value so far, or NaN, and where it last stood."""
    return _running_extreme(MAX, x, axis, "cummax")


def cummin(x: Operand, axis: int) -> tuple[Tensor, Tensor]:
    """The smallest value so far, or NaN, and where it last stood."""
    return _running_extreme(MIN, x, axis, "cummin")


def logcumsumexp(x: Operand, axis: int) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow."""
    x = as_float(x, "logcumsumexp")
    return cast(running(logaddexp, widen(x), as_axis(axis, x.ndim, "logcumsumexp"), "logcumsumexp"), x.dtype)
