"""Reductions, running sums and sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.ir import dtypes
from graphc.pytorch.ops.arguments import reduced_axes, with_axis
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.tensors import Tensor, creation, indexing, maths, reductions, sorting
from graphc.tensors.operands import cast


def _over(function: Callable[..., Tensor], converts: bool = False) -> Callable[..., Tensor]:
    """With `converts`, the terms first get the result's dtype."""

    def lowered(x: Tensor, dims: Any = None, keepdim: bool = False, *, call: Call) -> Tensor:
        if converts:
            x = cast(x, call.dtype)
        return function(x, reduced_axes(x, dims), keepdim)

    return lowered


def _truth(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For these, an empty list means no axis."""
    return lambda x, dims=None, keepdim=False: function(x, dims if x.ndim else None, keepdim)


def _with_place(extreme: Callable[..., Tensor], place: Callable[..., Tensor]) -> Callable[..., Any]:
    def lowered(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        x, axis = with_axis(x, dim)
        return extreme(x, axis, keepdim), place(x, axis, keepdim)

    return lowered


def _spread(function: Callable[..., Tensor], with_mean: bool = False) -> Callable[..., Any]:
    def lowered(x: Tensor, dims: Any, *, correction: float | None, keepdim: bool) -> Any:
        axes = reduced_axes(x, dims)
        result = function(x, axes, keepdim, correction=1 if correction is None else correction)
        return (result, reductions.mean(x, axes, keepdim)) if with_mean else result

    return lowered


@lowers("cumsum")
def cumsum(x: Tensor, dim: int, *, call: Call) -> Tensor:
    return reductions.cumsum(*with_axis(x, dim), dtype=call.dtype)


@lowers("sort.default")
def sort(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    x, axis = with_axis(x, dim)
    order = sorting.argsort(x, axis, descending=descending)
    return indexing.pick_along(x, order, axis), order


@lowers("sort.stable")
def stable_sort(x: Tensor, *, stable: bool | None, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return sort(x, dim, descending)


@lowers("topk")
def topk(x: Tensor, k: Any, dim: int, largest: bool, is_sorted: bool, *, call: Call) -> tuple[Tensor, Tensor]:
    x, axis = with_axis(x, dim)
    count = call.shape[axis] if call.shape else 1
    order = sorting.first_in_order(x, count, axis, largest)
    return indexing.pick_along(x, order, axis), order


@lowers("hash_tensor")
def hashed(x: Tensor, dims: Any, *, keepdim: bool) -> Tensor:
    """The exclusive or of the elements, each widened to 64 bits."""
    words = maths.bitcast(cast(x, dtypes.float64 if dtypes.is_float(x.dtype) else dtypes.int64), dtypes.int64)
    shifts = creation.iota(64)
    return (((words[..., None] >> shifts).sum(reduced_axes(x, dims), keepdim) & 1) << shifts).sum(-1)


lower_all(
    {
        "sum": _over(reductions.sum, converts=True),
        "prod": _over(reductions.prod, converts=True),
        "mean": _over(reductions.mean, converts=True),
        "amax max.default": _over(reductions.max),
        "amin min.default": _over(reductions.min),
        "argmax": _over(reductions.argmax),
        "argmin": _over(reductions.argmin),
        "any": _truth(reductions.any),
        "all": _truth(reductions.all),
        "max.dim": _with_place(reductions.max, reductions.argmax),
        "min.dim": _with_place(reductions.min, reductions.argmin),
        "var.correction": _spread(reductions.var),
        "std.correction": _spread(reductions.std),
        "var_mean.correction": _spread(reductions.var, with_mean=True),
        "std_mean.correction": _spread(reductions.std, with_mean=True),
        "prims.sum": reductions.sum,
        "prims.prod": reductions.prod,
        "prims.amax": reductions.max,
        "prims.amin": reductions.min,
        "prims.var": lambda x, dims, correction: reductions.var(x, dims, correction=correction),
    }
)
