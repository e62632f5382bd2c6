"""Scatters that reduce, and bags of embeddings."""

from __future__ import annotations

import math
from typing import Any

from graphc.importing.patterns import step_of
from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.structured import SCATTER
from graphc.pytorch.ops.arguments import asserted, totals_by_row, typed, with_axis
from graphc.pytorch.ops.distances import norm
from graphc.pytorch.ops.indexing import corner
from graphc.pytorch.ops.selection import owners, rows_of
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.symbolic import Size, product
from graphc.tensors import Tensor, creation, indexing, maths, ranks, scattering, shapes
from graphc.tensors.operands import apply, as_axis, cast, widen

_NAMES = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}
_SUM, _MEAN, _MAX = range(3)  # a bag's modes


def _identity(reduction: str, dtype: dtypes.DType) -> Any:
    low, high = dtypes.limits(dtype)
    return {"prod": True, "max": low, "min": high}.get(reduction, False)


def _counts(rows: Tensor, count: Size) -> Tensor:
    return totals_by_row(creation.ones(rows.shape, dtypes.int64), rows, count)[:, None]


def _combined(table: Tensor, rows: Tensor, updates: Tensor, reduction: Any) -> Tensor:
    """A mean is left as a sum."""
    if table.dtype == dtypes.bool_:
        return _combined(cast(table, dtypes.int32), rows, cast(updates, dtypes.int32), reduction) != 0
    if reduction in ("sum", "mean"):
        return apply(SCATTER, widen(table), widen(updates), rows, axis=0, add=True)
    return scattering.scatter_reduce(table, rows, updates, reduction)


def _reduced(table: Tensor, rows: Tensor, updates: Tensor, reduction: str, include_self: bool) -> Tensor:
    reduction, counts = _NAMES.get(reduction, reduction), _counts(rows, table.shape[0])
    if not include_self:
        table = maths.where(counts > 0, _identity(reduction, table.dtype), table)
    result = _combined(table, rows, updates, reduction)
    if reduction != "mean":
        return result
    counts = maths.maximum(counts + include_self, 1)
    return (maths.divide if dtypes.is_float(table.dtype) else maths.floor_divide)(result, counts)


@lowers("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: int, indices: Tensor, values: Any, reduction: str, *, include_self: bool
) -> Tensor:
    if 0 in indices.shape:
        return x
    (x, axis), (indices, _) = with_axis(x, dim), with_axis(indices, dim)
    values = typed(values, x.dtype)
    values = corner(values, indices.shape, "scatter") if values.ndim else values.broadcast_to(indices.shape)
    places: Any = 0
    for at, size in enumerate(x.shape):
        own = indices if at == axis else creation.positions(indices.shape, [at])
        places = places * size + indexing.checked(own, size, "scatter", wrap=False)
    table, updates = x.reshape(x.size, 1), values.reshape(values.size, 1)
    return _reduced(table, places.flatten(), updates, reduction, include_self).reshape(x.shape)


@lowers("index_reduce")
def index_reduce(
    x: Tensor, dim: int, indices: Tensor, values: Tensor, reduction: str, *, include_self: bool
) -> Tensor:
    x, axis = with_axis(x, dim)
    x, values = x.moveaxis(axis, 0), with_axis(values, dim)[0].moveaxis(axis, 0)
    table, updates = (part.reshape(part.shape[0], product(x.shape[1:])) for part in (x, values))
    rows = indexing.checked(indices.flatten(), x.shape[0], "index_reduce", wrap=False)
    return _reduced(table, rows, updates, reduction, include_self).reshape(x.shape).moveaxis(0, axis)


@lowers("segment_reduce")
def segment_reduce(
    x: Tensor,
    reduction: str,
    *,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: Any,
    call: Call,
) -> Tensor:
    axis = as_axis(axis, x.ndim, "segment_reduce")
    size, lines, segments = x.shape[axis], product(x.shape[:axis]), call.shape[axis]
    if offsets is None:
        assert lengths is not None
        offsets = shapes.pad_along(lengths.cumsum(axis), axis, 1, 0)
        if not unsafe:
            asserted(call, lengths >= 0, "segment_reduce: a length is negative")
            asserted(call, offsets[..., -1] == size, "segment_reduce: the lengths do not add up to the size")
    at = creation.iota(size).broadcast_to((lines, size))
    own = ranks.searchsorted(offsets.reshape(lines, segments + 1), at, "right") - 1
    rows = maths.where(
        (own >= 0) & (own < segments), own + creation.iota(lines)[:, None] * segments, -1
    ).flatten()
    start, width = _identity(reduction, x.dtype) if initial is None else initial, product(x.shape[axis + 1 :])
    table = typed(start, x.dtype).broadcast_to((lines * segments, width))
    result = _combined(table, rows, x.reshape(lines * size, width), reduction)
    if reduction == "mean":
        counts = _counts(rows, lines * segments)
        result = maths.where(counts > 0, result / counts, math.nan if initial is None else result)
    return result.reshape(call.shape)


@lowers("put")
def put(x: Tensor, indices: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    selected = x.flatten().at[indices.flatten()]
    return (selected.add if accumulate else selected.set)(values.flatten()).reshape(x.shape)


@lowers("embedding_renorm")
def embedding_renorm(table: Tensor, ids: Tensor, most: Any, order: float) -> Tensor:
    ids = indexing.checked(ids.flatten(), table.shape[0], "embedding")
    rows = widen(rows_of(table, ids))
    lengths, most = norm(rows, order)[:, None], typed(most, rows.dtype)
    rows = maths.where(lengths > most, rows * (most / (lengths + 1e-7)), rows)
    return apply(SCATTER, table, cast(rows, table.dtype), ids, axis=0, add=False)


def _bags(ids: Tensor, offsets: Tensor, padding: int) -> Tensor:
    """Each id's bag. Padding has -1."""
    bags = owners(offsets, ids.shape[0])
    return bags if padding < 0 else maths.where(ids == padding, -1, bags)


def _largest_of_bags(rows: Tensor, bags: Tensor, count: Size) -> Tensor:
    """For each bag and column, which row has the first largest value. An empty bag has none of the rows."""
    at, none = creation.iota(rows.shape[0])[:, None], rows.shape[0]

    def first(chosen: Any) -> Tensor:
        places = maths.where(chosen, at, none)
        return scattering.scatter_reduce(creation.full((count, places.shape[1]), none), bags, places, "min")

    # Only a NaN that comes first wins.
    keys = maths.where(rows == rows, rows, maths.where(at == rows_of(first(True), bags), math.inf, -math.inf))
    top = scattering.scatter_reduce(
        creation.full((count, rows.shape[1]), -math.inf, keys.dtype), bags, keys, "max"
    )
    return first(keys == rows_of(top, bags))


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int,
    *,
    call: Call,
) -> list[Tensor]:
    in_order = (
        (offsets[:1] == 0).all() & (offsets[:-1] <= offsets[1:]).all() & (offsets <= ids.shape[0]).all()
    )
    asserted(call, in_order, "embedding_bag: the offsets must ascend from 0, and stay within the ids")
    ids, count = indexing.checked(ids, table.shape[0], "embedding_bag", wrap=False), call.shape[0]
    rows, bags = widen(rows_of(table, ids)), _bags(ids, offsets, padding)
    sizes, winners = _counts(bags, call.shape_of(2)[0]), creation.zeros(call.shape_of(3), ids.dtype)
    if mode == _MAX:
        places = _largest_of_bags(rows, bags, count)
        result, winners = indexing.pick_along(rows, places, 0), rows_of(ids, places)
    else:
        terms = rows if weights is None else rows * weights[:, None]
        if padding < 0 and (step := step_of(offsets)) and step * count == ids.shape[0]:  # a matrix of ids
            result, counts = terms.reshape(count, step, table.shape[1]).sum(1), creation.full((), step)
        else:
            result, counts = totals_by_row(terms, bags, count), _counts(bags, count)
        result = result / maths.maximum(counts, 1) if mode == _MEAN else result
    return [result, owners(offsets, call.shape_of(1)[0]), sizes[:, 0], winners]


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    g: Tensor,
    ids: Tensor,
    offsets: Tensor,
    own_bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    count: Size,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int,
) -> Tensor:
    if by_frequency or sparse:
        raise UnsupportedError("graphc has no gradient for a bag with scale_grad_by_freq or sparse")
    g, bags = widen(g), _bags(ids, offsets, padding)
    sizes = _counts(bags, g.shape[0])
    if mode == _MAX:
        table = creation.zeros((count, g.shape[1]), g.dtype)
        return table.at[winners, creation.iota(g.shape[1])].add(maths.where(sizes > 0, g, 0))
    rows = rows_of(g / maths.maximum(sizes, 1) if mode == _MEAN else g, bags)
    return totals_by_row(rows if weights is None else rows * weights[:, None], cast(ids, dtypes.int64), count)


@lowers("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    g: Tensor, table: Tensor, ids: Tensor, offsets: Tensor, own_bags: Tensor, mode: int, padding: int
) -> Tensor:
    bags = _bags(ids, offsets, padding)
    return maths.where(
        bags < 0, 0, (rows_of(widen(g), bags) * rows_of(table, cast(ids, dtypes.int64))).sum(1)
    )


lower_all(
    {
        "scatter.reduce scatter.value_reduce": lambda x, dim, indices, values, *, reduce: scatter_reduce(
            x, dim, indices, values, reduce, include_self=True
        )
    }
)
