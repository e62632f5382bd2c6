"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphc.importing.patterns import checked, gathered_as_view
from graphc.ir import dtypes
from graphc.ir.structured import GATHER, SCATTER
from graphc.pytorch.ops.arguments import typed, with_axis
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.symbolic import Size
from graphc.tensors import Tensor, compaction, creation, indexing, maths, shapes
from graphc.tensors.operands import apply, broadcast, cast, require


def _items(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """PyTorch takes uint8 for a mask."""
    return tuple(slice(None) if x is None else x != 0 if x.dtype == dtypes.uint8 else x for x in indices)


def _clamped(indices: Tensor, size: Size, op: str, wrap: bool) -> Tensor:
    """PyTorch's decompositions vouch for these, so a run need not check them."""
    return cast(maths.where(indices < 0, indices + size, indices).clip(0, size - 1), dtypes.int64)


@lowers("_unsafe_index")
def unchecked_index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return index(x, indices, _clamped)


@lowers("index")
def index(x: Tensor, indices: Sequence[Tensor | None], safe: Callable[..., Tensor] = checked) -> Tensor:
    axes = [at for at, item in enumerate(indices) if item is not None]
    picks = [item for item in indices if item is not None and item.dtype.kind == "i"]
    if len(picks) < len(axes) or axes[-1] - axes[0] >= len(axes):
        return x[_items(indices)]
    if (view := gathered_as_view(x, broadcast("index", *picks), axes[0], "index")) is not None:
        return view
    picks = [safe(item, x.shape[at], "index", wrap=True) for at, item in zip(axes, picks)]
    return apply(GATHER, x, *broadcast("index", *picks), axis=axes[0])


@lowers("index_put", "_unsafe_index_put")
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    selected, values = x.at[_items(indices)], cast(values, x.dtype)
    if isinstance(selected, indexing.MaskedSelection) and values.size != 1:
        selected = indexing.Selection(x, _items(indices))
    return selected.add(values) if accumulate else selected.set(values)


@lowers("index_select")
def index_select(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x, axis = with_axis(x, dim)
    return _rows(x, indices.flatten(), axis, "index_select")


def _rows(x: Tensor, indices: Tensor, axis: int, op: str) -> Tensor:
    view = gathered_as_view(x, [indices], axis, op)
    return apply(GATHER, x, checked(indices, x.shape[axis], op), axis=axis) if view is None else view


@lowers("embedding")
def embedding(table: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Tensor:
    rows = _rows(table, ids, 0, "embedding")
    return (
        rows if padding < 0 else maths.where((ids == padding)[..., None], maths.without_gradient(rows), rows)
    )


def corner(x: Tensor, shape: Sequence[Size], op: str) -> Tensor:
    for own, size in zip(x.shape, shape):
        x = require(x, size, "<=", own, f"{op}: the indices {tuple(shape)} are larger than {x.shape}")
    return shapes.region(x, (0,) * x.ndim, (1,) * x.ndim, tuple(shape))


@lowers("gather")
def gather(x: Tensor, dim: int, indices: Tensor, *, sparse_grad: bool, call: Call) -> Tensor:
    if 0 in indices.shape:
        return creation.zeros(call.shape, x.dtype)
    (x, axis), (indices, _) = with_axis(x, dim), with_axis(indices, dim)
    x = corner(x, shapes.replaced(indices.shape, axis, x.shape[axis]), "gather")
    return indexing.pick_along(x, checked(indices, x.shape[axis], "gather"), axis)


def scatter(x: Tensor, dim: int, indices: Tensor, values: Any, add: bool = False) -> Tensor:
    if 0 in indices.shape:
        return x
    (x, axis), (indices, _) = with_axis(x, dim), with_axis(indices, dim)
    values = typed(values, x.dtype)
    values = corner(values, indices.shape, "scatter") if values.ndim else values.broadcast_to(indices.shape)
    indices = checked(indices, x.shape[axis], "scatter")
    if indices.shape == shapes.replaced(x.shape, axis, 1):  # one place in each row, as a loss's gradient has
        return maths.where(creation.positions(x.shape, [axis]) == indices, x + values if add else values, x)
    grid = [indices if at == axis else creation.positions(indices.shape, [at]) for at in range(x.ndim)]
    if x.dtype == dtypes.bool_ and add:
        return x.at[tuple(grid)].add(values)
    for size, own in zip(shapes.replaced(indices.shape, axis, 0), x.shape):
        x = require(x, size, "<=", own, f"scatter: the indices {indices.shape} are larger than {x.shape}")
    return apply(SCATTER, x, cast(values, x.dtype), *broadcast("scatter", *grid), axis=0, add=add)


lower_all(
    {
        "scatter.src scatter.value": lambda x, dim, indices, values: scatter(x, dim, indices, values),
        "scatter_add": lambda x, dim, indices, values: scatter(x, dim, indices, values, add=True),
        "nonzero": lambda x: (
            shapes.stack(compaction.nonzero(x), 1)
            if x.ndim
            else compaction.nonzero(x[None])[0][:, None][:, :0]
        ),
    }
)
