"""Ops that keep or repeat elements, so that data decides where each goes."""

from __future__ import annotations

from typing import Any

from graphc.control import scan
from graphc.ir import dtypes
from graphc.ir.structured import GATHER, SCATTER
from graphc.pytorch.ops.arguments import asserted, totals_by_row, typed
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.symbolic import Size, product
from graphc.tensors import Tensor, compaction, creation, maths, shapes, sorting
from graphc.tensors.operands import apply, as_axis, broadcast, cast


def rows_of(x: Tensor, rows: Tensor) -> Tensor:
    """Unchecked: a row outside `x` is 0."""
    return apply(GATHER, x, rows, axis=0)


def _slots(mask: Tensor) -> Tensor:
    """For each element of the flattened mask, how many true ones come before it. A false one has -1."""
    mask = cast(mask.flatten(), dtypes.bool_)
    return maths.where(mask, mask.cumsum(0) - 1, -1)


@lowers("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = broadcast("masked_select", x, mask)
    return rows_of(x.flatten(), compaction.true_positions(mask, "masked_select"))


@lowers("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor, *, call: Call) -> Tensor:
    x, mask = broadcast("masked_scatter", x, mask)
    asserted(call, mask.sum() <= source.size, "masked_scatter: the source has too few elements for the mask")
    return maths.where(mask, rows_of(source.flatten(), _slots(mask)).reshape(x.shape), x)


@lowers("masked_scatter_backward")
def masked_scatter_backward(g: Tensor, mask: Tensor, shape: Any, *, call: Call) -> Tensor:
    g, mask = broadcast("masked_scatter", g, mask)
    return totals_by_row(g.flatten(), _slots(mask), product(call.shape)).reshape(call.shape)


@lowers("nonzero_static")
def nonzero_static(x: Tensor, *, size: Size, fill_value: int, call: Call) -> Tensor:
    if not x.ndim:
        return creation.zeros(call.shape, call.dtype)
    unfilled = creation.full((size,), -1, dtypes.int64)
    flat = apply(SCATTER, unfilled, creation.iota(x.size), _slots(x), axis=0, add=False)
    indices = [flat // product(x.shape[axis + 1 :]) % own for axis, own in enumerate(x.shape)]
    return maths.where(flat[:, None] < 0, fill_value, shapes.stack(indices, 1))


def owners(starts: Tensor, count: Size) -> Tensor:
    """For each of `count` places, the last of the ascending `starts` that is not beyond it."""
    starts = cast(starts, dtypes.int64)
    return maths.subtract(
        totals_by_row(creation.ones(starts.shape, dtypes.int64), starts, count).cumsum(0), 1
    )


@lowers("repeat_interleave.Tensor")
def repeat_interleave(counts: Tensor, *, output_size: Size | None, call: Call) -> Tensor:
    counts = counts.flatten()
    if output_size is None:
        return compaction.repeated_positions(counts)
    fits = (counts >= 0).all() & (counts.sum() == typed(output_size, dtypes.int64))
    asserted(call, fits, "repeat_interleave: a count is negative, or their sum is not output_size")
    return owners(counts.cumsum(0) - counts, call.shape[0])


def _order_of_rows(rows: Tensor) -> Tensor:
    if rows.shape[1] == 1:
        return sorting.argsort(rows[:, 0])

    def by_column(order: Tensor, column: Tensor) -> tuple[Tensor, None]:
        return rows_of(order, sorting.argsort(rows_of(column, order))), None

    return scan(by_column, creation.iota(rows.shape[0]), rows.T, reverse=True)[0]  # type: ignore[no-any-return]


def _unique(whole: Tensor, dim: int | None, sorts: bool, call: Call) -> list[Tensor]:
    """Unlike NumPy's, this counts every NaN as a value of its own."""
    axis = 0 if dim is None else as_axis(dim, whole.ndim, "unique")
    x = whole.flatten() if dim is None else whole.moveaxis(axis, 0)
    rows, at = x.reshape(x.shape[0], product(x.shape[1:])), creation.iota(x.shape[0])
    order = _order_of_rows(rows) if sorts else at
    ordered = rows_of(rows, order)
    is_first = (ordered != rows_of(ordered, at - 1)).any(1) | (at == 0)
    starts = at if x.shape[0] == 0 else compaction.true_positions(is_first, "unique")
    groups = is_first.cumsum(0) - 1
    inverse = totals_by_row(groups, order, x.shape[0]) if sorts else groups
    counts = totals_by_row(creation.ones(at.shape, dtypes.int64), groups, starts.shape[0])
    extras = zip([inverse.reshape(whole.shape) if dim is None else inverse, counts], call.results[1:])
    # What was not asked for is empty.
    return [
        rows_of(x, rows_of(order, starts)).moveaxis(0, axis),
        *(at[:0] if list(map(str, example.shape)) == ["0"] else own for own, example in extras),
    ]


lower_all(
    {
        "_unique _unique2": lambda x, *options, call: _unique(x, None, True, call),
        "unique_dim": lambda x, dim, *options, call: _unique(x, dim, True, call),
        "unique_consecutive": lambda x, inverse, counts, dim, *, call: _unique(x, dim, False, call),
    }
)
