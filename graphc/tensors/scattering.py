"""Scatters that multiply, keep an extreme, or add in float64. The primitive only writes or adds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from graphc.ir import dtypes
from graphc.ir.structured import GATHER, SCATTER
from graphc.tensors import maths
from graphc.tensors.creation import full, iota
from graphc.tensors.cumulative import running
from graphc.tensors.indexing import COMBINERS, pick_along
from graphc.tensors.operands import apply, cast, composite, widen
from graphc.tensors.sorting import argsort

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

Reduction = Literal["prod", "max", "min"]


def add_wide_to_few_rows(table: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """A scatter along the first axis that adds in float64, but widens only the rows that it touches.

    A row's total is kept in the place of its last update, which is also the last to be written back.
    """
    rows, updates = rows.reshape(rows.size), updates.reshape(rows.size, *table.shape[1:])
    ends = apply(
        SCATTER, full(table.shape[:1], 0, dtypes.int64), iota(rows.size) + 1, rows, axis=0, add=False
    )
    places = apply(GATHER, ends, rows, axis=0) - 1  # a row outside the table has none
    before, terms = (cast(x, dtypes.float64) for x in (apply(GATHER, table, rows, axis=0), updates))
    totals = apply(SCATTER, before, terms, places, axis=0, add=True)
    return apply(SCATTER, table, cast(totals, table.dtype), rows, axis=0, add=False)


def scatter_reduce(table: Tensor, rows: Tensor, updates: Tensor, reduction: Reduction) -> Tensor:
    """The matrix `table`, with each row of `updates` combined into the one that the checked `rows` name.

    The updates are put in such an order that the last write to each place is its result.
    """
    if reduction == "prod":
        order = argsort(rows)
        rows, updates = (apply(GATHER, x, order, axis=0) for x in (rows, widen(updates)))
        products = apply(GATHER, table, rows, axis=0) * running(maths.multiply, updates, 0, "scatter", rows)
        return apply(SCATTER, table, cast(products, table.dtype), rows, axis=0, add=False)
    return apply(SCATTER_EXTREME, table, cast(updates, table.dtype), rows, reduction=reduction)


@composite()
def SCATTER_EXTREME(table: Tensor, updates: Tensor, rows: Tensor, reduction: Reduction) -> Tensor:
    """Kernels get a scatter that combines, in place of this body."""
    opposite = maths.negative if dtypes.is_float(updates.dtype) else maths.invert  # NaN stays last
    order = argsort(updates if reduction == "max" else opposite(updates), 0)
    places = apply(GATHER, rows, order, axis=0), iota(table.shape[1]).broadcast_to(order.shape)
    values = COMBINERS[reduction](apply(GATHER, table, *places, axis=0), pick_along(updates, order, 0))
    return apply(SCATTER, table, values, *places, axis=0, add=False)
