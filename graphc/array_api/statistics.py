"""The standard's reductions and running folds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc.array_api.dispatch import Function, call, for_each_shape, on_arrays
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.tensors import Tensor, cumulative, reductions, shapes, statistics
from graphc.tensors.operands import Axes, as_axis


def accumulator(x: Tensor, dtype: DType | None) -> DType | None:
    """Unlike in `gc`, unsigned integers stay unsigned."""
    return dtypes.uint64 if dtype is None and x.dtype in dtypes.UNSIGNED else dtype


def _reduction(meaning: Callable[..., Tensor]) -> Function:
    def function(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Any:
        return call(meaning, "dynamic", x, axis, keepdims)

    function.__doc__ = meaning.__doc__
    return function


def _spread(meaning: Callable[..., Tensor]) -> Function:
    def function(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Any:
        return call(meaning, "dynamic", x, axis, keepdims, correction=float(correction))

    function.__doc__ = meaning.__doc__
    return function


max, min, mean = map(_reduction, (reductions.max, reductions.min, reductions.mean))
any, all, argmax, argmin = map(
    _reduction, (reductions.any, reductions.all, reductions.argmax, reductions.argmin)
)
count_nonzero = _reduction(lambda x, *where: reductions.sum(x != 0, *where))
var, std = map(_spread, (reductions.var, reductions.std))


@on_arrays
def sum(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The sum. Integers give 64 bits."""
    return reductions.sum(x, axis, keepdims, dtype=accumulator(x, dtype))


def prod(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Any:
    """The product. Integers give 64 bits."""
    running: Any = "fixed" if dtypes.is_complex(x.dtype if dtype is None else dtype) else "dynamic"
    return call(reductions.prod, running, x, axis, keepdims, dtype=accumulator(x, dtype))


def _after(initial: int, x: Tensor, axis: int | None, is_wanted: bool) -> Tensor:
    return shapes.pad_along(x, as_axis(axis or 0, x.ndim, "cumulative"), int(is_wanted), 0, initial)


@on_arrays
def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """Running sums, perhaps after a first 0."""
    return _after(0, reductions.cumsum(x, axis, dtype=accumulator(x, dtype)), axis, include_initial)


@for_each_shape
def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """Running products, perhaps after a first 1."""
    return _after(1, cumulative.cumprod(x, axis, dtype=accumulator(x, dtype)), axis, include_initial)


@on_arrays
def diff(x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Tensor:
    """Each element less the one before it along `axis`, `n` times over."""
    return statistics.diff(x, n, axis, prepend, append)
