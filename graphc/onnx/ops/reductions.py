"""Reductions, running totals and sorting."""

from __future__ import annotations

from collections.abc import Callable

from graphc.ir import dtypes
from graphc.ir.structured import MAX, MIN
from graphc.onnx import data_sizes, folding
from graphc.onnx.folding import Given
from graphc.onnx.registry import op
from graphc.symbolic import product
from graphc.tensors import Tensor, cumulative, reductions, shapes
from graphc.tensors.operands import as_axes, as_axis, cast, require, widen
from graphc.tensors.sorting import first_in_order

Axes = tuple[int, ...]


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if dtypes.is_float(x.dtype):
        return x.mean(axes)
    total = x.sum(axes)
    return total.sign() * (abs(total) // product(x.shape[axis] for axis in axes))


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "Sum": reductions.sum,
    "Prod": reductions.prod,
    "Mean": _mean,
    # Of nothing, ONNX has the identity where graphc's own functions raise.
    "Max": lambda x, axes: reductions.reduce(MAX, x, axes, False),
    "Min": lambda x, axes: reductions.reduce(MIN, x, axes, False),
    "L1": lambda x, axes: abs(x).sum(axes),
    "L2": lambda x, axes: (widen(x) * widen(x)).sum(axes).sqrt(),
    "SumSquare": lambda x, axes: (widen(x) * widen(x)).sum(axes),
    "LogSum": lambda x, axes: widen(x).sum(axes).log(),
    "LogSumExp": reductions.logsumexp,
}


def _register_reduction(name: str, function: Callable[[Tensor, Axes], Tensor]) -> None:
    @op(f"Reduce{name}")
    def reduce(x: Tensor, axes: Given = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
        listed = folding.numbers(axes, "list of axes")
        over = as_axes(listed if listed or noop_with_empty_axes else None, x.ndim, f"Reduce{name}")
        result = cast(function(x, over), x.dtype)
        return result.expand_dims(over) if keepdims else result


def _register_position(name: str, first: Callable[[Tensor, int, bool], Tensor]) -> None:
    @op(name)
    def position(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - first(x.flip(axis), axis, bool(keepdims))
        return first(x, axis, bool(keepdims))


for _name, _function in _REDUCTIONS.items():
    _register_reduction(_name, _function)
_register_position("ArgMax", reductions.argmax)
_register_position("ArgMin", reductions.argmin)


def _shifted(x: Tensor, axis: int, distance: int, fill: int) -> Tensor:
    return shapes.narrow(shapes.pad_along(x, axis, distance, 0, fill), axis, 0, x.shape[axis])


def _register_running(name: str, running: Callable[[Tensor, int], Tensor], identity: int) -> None:
    @op(name)
    def accumulate(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        at = as_axis(folding.number(axis, "axis"), x.ndim, name)
        terms = x.flip(at) if reverse else x
        totals = cast(running(_shifted(terms, at, 1, identity) if exclusive else terms, at), x.dtype)
        return totals.flip(at) if reverse else totals


_register_running("CumSum", reductions.cumsum, 0)
_register_running("CumProd", cumulative.cumprod, 1)


@op("TopK")
def top(x: Tensor, k: Given, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    axis, count = as_axis(axis, x.ndim, "TopK"), data_sizes.size(k, "TopK")
    x = require(x, count, "<=", x.shape[axis], f"TopK: k = {count} is more than axis {axis} of {x.shape}")
    indices = first_in_order(x, count, axis, bool(largest))
    return x.take_along_axis(indices, axis), indices
