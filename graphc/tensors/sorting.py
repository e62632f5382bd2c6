"""Sorting. It is stable, NaN sorts last, and 0.0 equals -0.0."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from graphc.errors import ShapeError
from graphc.ir import dtypes
from graphc.ir.structured import ARGSORT, GATHER
from graphc.symbolic import Size, product
from graphc.tensors import maths, reductions, shapes
from graphc.tensors.compaction import placed, true_positions
from graphc.tensors.creation import iota
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.indexing import pick_along
from graphc.tensors.operands import Operand, apply, as_axis, as_shape, as_tensor, cast, require, widen

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def sort_keys(x: Tensor) -> Tensor:
    """Integers in the order of `x`, so that kernels need to compare nothing else."""
    if not dtypes.is_float(x.dtype):
        return cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x
    x = widen(x)
    magnitude = maths.bitcast(abs(x), dtypes.signed(x.dtype))
    return maths.where(x != x, dtypes.limits(magnitude.dtype)[1], maths.where(x < 0, -magnitude, magnitude))


@advises_on_keywords
def argsort(x: Operand, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort `x` along `axis`, or flattened. It is stable, asked to be or not."""
    x = shapes.flatten(x) if axis is None else as_tensor(x, "argsort")
    axis = as_axis(axis or 0, x.ndim, "argsort")
    keys = shapes.swapaxes(sort_keys(x), axis, -1)
    return shapes.swapaxes(apply(ARGSORT, ~keys if descending else keys), axis, -1)


@advises_on_keywords
def sort(x: Operand, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along `axis`, or flattened. It is stable, asked to be or not."""
    x = shapes.flatten(x) if axis is None else as_tensor(x, "sort")
    axis = as_axis(axis or 0, x.ndim, "sort")
    return pick_along(x, argsort(x, axis, descending=descending), axis, distinct=True)


def first_in_order(x: Tensor, count: Size, axis: int, descending: bool) -> Tensor:
    """The start of `argsort`, in the form that `select_before_sorting` looks for."""
    order = argsort(shapes.swapaxes(x, axis, -1), descending=descending)
    return shapes.swapaxes(shapes.narrow(order, x.ndim - 1, 0, count), axis, -1)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@advises_on_keywords
def topk(x: Operand, k: Size, axis: int = -1) -> TopK:
    """The `k` largest values along `axis`, largest first, and their indices."""
    x = as_tensor(x, "topk")
    axis, (count,) = as_axis(axis, x.ndim, "topk"), as_shape([k], "topk")
    x = require(
        x, count, "<=", x.shape[axis], f"topk: k = {count} is more than axis {axis} of {x.shape} holds"
    )
    indices = first_in_order(x, count, axis, descending=True)
    return TopK(pick_along(x, indices, axis, distinct=True), indices)


def _rows(x: Tensor, indices: Tensor, **hints: bool) -> Tensor:
    return apply(GATHER, x, indices, axis=0, **hints)


@advises_on_keywords
def unique(
    x: Operand,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    """As NumPy's: the distinct elements, or slices along `axis`, sorted. All NaNs count as one value.

    Asked for, there follow: where each comes first, which of them each element is, and how often each comes.
    """
    whole = as_tensor(x, "unique")
    at = 0 if axis is None else as_axis(axis, whole.ndim, "unique")
    x = shapes.flatten(whole) if axis is None else shapes.moveaxis(whole, at, 0)
    size, width = x.shape[0], product(x.shape[1:])
    if not isinstance(width, int):
        raise ShapeError(f"unique: the axes of {whole.shape} other than {axis} must have fixed sizes")
    keys, order = shapes.reshape(sort_keys(x), (size, width)), iota(size)
    for column in reversed(range(width)):
        order = _rows(order, apply(ARGSORT, _rows(keys[:, column], order)))
    before = _rows(order, maths.maximum(iota(size) - 1, 0))
    is_first = reductions.any(_rows(keys, order) != _rows(keys, before), axis=1) | (iota(size) == 0)
    starts = true_positions(is_first, "unique")
    index = _rows(order, starts)
    results = [shapes.moveaxis(_rows(x, index, distinct=True), 0, at), *([index] if return_index else [])]
    if return_inverse:
        groups = reductions.cumsum(cast(is_first, dtypes.int64)) - 1
        inverse = placed(groups, order, size)
        results.append(shapes.reshape(inverse, whole.shape) if axis is None else inverse)
    if return_counts:
        ends = shapes.pad(starts, (0, 1), constant_values=size)
        results.append(shapes.narrow(ends, 0, 1, starts.shape[0]) - starts)
    return tuple(results) if len(results) > 1 else results[0]
