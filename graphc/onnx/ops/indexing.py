"""Gathers and scatters."""

from __future__ import annotations

from functools import partial

from graphc.errors import ShapeError
from graphc.importing.patterns import checked, gathered_as_view
from graphc.ir import dtypes
from graphc.ir.structured import GATHER
from graphc.onnx import data_sizes, folding
from graphc.onnx.registry import chosen, op
from graphc.symbolic import Shape, product
from graphc.tensors import Tensor, creation, maths, shapes
from graphc.tensors.operands import apply, as_axis, cast, fit, require, stretch
from graphc.tensors.scattering import Reduction, scatter_reduce
from graphc.tensors.shapes import along

_REDUCTIONS: dict[str, Reduction] = {"mul": "prod", "max": "max", "min": "min"}
_checked = partial(checked, wrap=True, fixed=folding.fixed)


def grid(shape: Shape) -> list[Tensor]:
    """For each axis, every element's place along it."""
    return [creation.positions(shape, [axis]).broadcast_to(shape) for axis in range(len(shape))]


def _all_checked(x: Tensor, indices: list[Tensor], axis: int, caller: str) -> list[Tensor]:
    return [_checked(index, x.shape[at], caller) for at, index in enumerate(indices, axis)]


def _gathered(x: Tensor, indices: list[Tensor], axis: int, caller: str) -> Tensor:
    view = gathered_as_view(x, indices, axis, caller)
    return apply(GATHER, x, *_all_checked(x, indices, axis, caller), axis=axis) if view is None else view


def unchecked_gather(table: Tensor, rows: Tensor) -> Tensor:
    """For rows that are in range by construction."""
    return apply(GATHER, table, cast(rows, dtypes.int64), axis=0)


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = as_axis(axis, x.ndim, "Gather")
    if indices.size == 1 and folding.known(indices) is not None:  # a view
        picked = x[(slice(None),) * axis + (folding.size(indices, "index"),)]
        return picked.reshape(shapes.replaced(x.shape, axis, *indices.shape))
    return _gathered(x, [indices], axis, "Gather")


def _elements(x: Tensor, indices: Tensor, axis: int, caller: str) -> list[Tensor]:
    """An index for each axis of `x`: `indices` along `axis`, and its own places along the others."""
    axis, complaint = as_axis(axis, x.ndim, caller), f"{caller}: indices {indices.shape} do not fit {x.shape}"
    if indices.ndim != x.ndim:
        raise ShapeError(complaint)
    for at in set(range(x.ndim)) - {axis}:
        indices = require(indices, indices.shape[at], "<=", x.shape[at], complaint)
    index = grid(indices.shape)
    index[axis] = _checked(indices, x.shape[axis], caller)
    return index


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return apply(GATHER, x, *_elements(x, indices, axis, "GatherElements"), axis=0)


def _parts(tuples: Tensor, rank: int) -> list[Tensor]:
    if not 1 <= tuples.shape[-1] <= rank:
        raise ShapeError(f"indices of shape {tuples.shape} do not index {rank} axes")
    return list(tuples.moveaxis(-1, 0))


@op("GatherND")
def gather_tuples(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    complaint = f"GatherND: the batch axes of {indices.shape} and {x.shape} differ"
    indices = fit(indices, x.shape[:batch_dims] + indices.shape[batch_dims:], complaint)
    batch = grid(indices.shape[:-1])[:batch_dims]
    return _gathered(x, [*batch, *_parts(indices, x.ndim - batch_dims)], 0, "GatherND")


def _scatter(x: Tensor, index: list[Tensor], updates: Tensor, reduction: str) -> Tensor:
    rest = x.shape[len(index) :]
    updates = fit(updates, index[0].shape + rest, f"updates of shape {updates.shape} do not fit the indices")
    if reduction in ("none", "add"):
        selection = x.at[tuple(index)]
        return selection.set(updates) if reduction == "none" else selection.add(updates)
    if reduction == "mean":
        counts = creation.ones(x.shape, dtypes.int32).at[tuple(index)].add(1)
        totals = x.at[tuple(index)].add(updates)
        return totals / counts if dtypes.is_float(x.dtype) else cast(totals // cast(counts, x.dtype), x.dtype)
    places = index[0]
    for part, size in zip(index[1:], x.shape[1:]):
        places = places * size + part
    table = x.reshape(product(x.shape[: len(index)]), product(rest))
    rows = updates.reshape(places.size, product(rest))
    return scatter_reduce(table, places.ravel(), rows, chosen("reduction", reduction, _REDUCTIONS)).reshape(
        x.shape
    )


@op("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    return _scatter(x, _elements(x, indices, axis, "ScatterElements"), updates, reduction)


@op("ScatterND")
def scatter_tuples(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scatter(x, _all_checked(x, _parts(indices, x.ndim), 0, "ScatterND"), updates, reduction)


@op("TensorScatter")
def write_to_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, mode: str, axis: int
) -> Tensor:
    axis = as_axis(axis, cache.ndim, "TensorScatter")
    index = grid(update.shape[: axis + 1])
    if starts is not None:
        index[axis] += along(starts, 0, axis + 1)
    if chosen("mode", mode, {"linear": False, "circular": True}):
        index[axis] %= cache.shape[axis]
    return cache.at[tuple(index)].set(update)


@op("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    classes, hot = data_sizes.size(depth, "OneHot"), cast(indices, dtypes.int64).expand_dims(axis)
    is_hot = maths.where(hot < 0, hot + classes, hot) == along(creation.iota(classes), axis, hot.ndim)
    return maths.where(is_hot, values[1], values[0])


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    times, ends = (
        along(creation.iota(x.shape[time_axis]), time_axis, x.ndim),
        along(lengths, batch_axis, x.ndim),
    )
    sources = stretch(
        maths.where(times < ends, ends - 1 - times, times), x.shape, "there is a length for each batch"
    )
    return gather_elements(x, sources, axis=time_axis)
