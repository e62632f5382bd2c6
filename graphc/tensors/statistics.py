"""Medians, counts, places and differences, with NumPy's arguments."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphc.errors import DTypeError, ShapeError
from graphc.ir import dtypes
from graphc.ir.structured import GATHER, MAX, SCATTER
from graphc.symbolic import Size, product
from graphc.tensors import maths, ranks, shapes
from graphc.tensors.creation import full, iota, ones, zeros
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.indexing import checked, pick_along
from graphc.tensors.operands import (
    Axes,
    Operand,
    apply,
    as_axes,
    as_axis,
    as_float,
    as_int,
    as_int64,
    as_shape,
    as_size,
    as_tensor,
    cast,
    fit,
    promoted,
    size_from_data,
    widen,
)
from graphc.tensors.reductions import reduce
from graphc.tensors.sorting import sort, sort_keys

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


@advises_on_keywords
def median(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The middle value, or the mean of the two middle ones. It is NaN if a value is, or if there are none."""
    x = as_float(x, "median")
    axes = as_axes(axis, x.ndim, "median")
    kept, count = (
        [size for at, size in enumerate(x.shape) if at not in axes],
        product(x.shape[at] for at in axes),
    )
    ordered = sort(shapes.moveaxis(widen(x), axes, range(-len(axes), 0)).reshape((*kept, count)))
    low, high, last = (
        apply(GATHER, ordered, full((), rank, dtypes.int64), axis=len(kept))
        for rank in ((count - 1) // 2, count // 2, count - 1)
    )
    middle = maths.where(as_tensor(count % 2, "median"), low, (low + high) / 2)
    result = cast(maths.where((last == last) & (as_tensor(count, "median") > 0), middle, math.nan), x.dtype)
    return shapes.expand_dims(result, axes) if keepdims else result


def searchsorted(a: Operand, v: Operand, side: str = "left", sorter: Operand | None = None) -> Tensor:
    """Where each of `v` would go in the sorted vector `a`: before its equals, or on their "right".

    `sorter` has the indices that sort `a`, if it is not sorted. NaN is the largest value.
    """
    a, v = promoted("searchsorted", a, v)
    if a.ndim != 1:
        raise ShapeError(f"searchsorted: it searches a vector, not {a.shape}")
    if sorter is not None:
        order = checked(sorter, a.shape[0], "searchsorted", wrap=False)
        a = pick_along(a, fit(order, a.shape, f"searchsorted: the sorter is {order.shape}, not {a.shape}"), 0)
    return ranks.searchsorted(sort_keys(a), sort_keys(v), side)


def _labels(value: Operand, op: str) -> Tensor:
    x = as_tensor(value, op)
    if dtypes.is_float(x.dtype):
        raise DTypeError(f"{op}: it takes integers, not {x.dtype}")
    return as_int64(x)


def _classes(labels: Tensor, least: Size, op: str) -> Size:
    """One more than the largest label: a size from data."""
    top = maths.minimum(reduce(MAX, labels, None, False), 2**62)  # the sum must not wrap
    return size_from_data(maths.maximum(top + 1, least), op)


def bincount(x: Operand, weights: Operand | None = None, minlength: Size = 0) -> Tensor:
    """How often each of 0, 1, 2, ... comes in the vector `x`, or the sum of its `weights`."""
    x, (least,) = _labels(x, "bincount"), as_shape([minlength], "bincount")
    if x.ndim != 1:
        raise ShapeError(f"bincount: it takes a vector, not {x.shape}")
    terms = ones(x.shape, dtypes.int64) if weights is None else as_float(weights, "bincount")
    terms = fit(terms, x.shape, f"bincount: the weights are {terms.shape}, but the values are {x.shape}")
    count = _classes(x, least, "bincount")
    bins = checked(x, count, "bincount", wrap=False)
    return apply(SCATTER, zeros(count, terms.dtype), terms, bins, axis=0, add=True)


def one_hot(x: Operand, num_classes: Size = -1) -> Tensor:
    """As PyTorch's: int64, with a new last axis that is 1 at each label. By default, the labels size it."""
    x, count = _labels(x, "one_hot"), as_size(num_classes, "one_hot")
    (count,) = as_shape([_classes(x, 0, "one_hot") if count == -1 else count], "one_hot")
    return cast(checked(x, count, "one_hot", wrap=False)[..., None] == iota(count), dtypes.int64)


@advises_on_keywords
def diff(
    x: Operand, n: int = 1, axis: int = -1, prepend: Operand | None = None, append: Operand | None = None
) -> Tensor:
    """Each element less the one before it along `axis`, `n` times over. For bools, whether they differ."""
    x = as_tensor(x, "diff")
    axis = as_axis(axis, x.ndim, "diff")
    if as_int(n, "diff", "n") < 0:
        raise ShapeError(f"diff: n must be at least 0, not {n}")
    if not n:
        return x
    parts = promoted("diff", *(part for part in (prepend, x, append) if part is not None))
    edge = shapes.replaced(x.shape, axis, 1)
    x = shapes.concat([part if part.ndim else shapes.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = (x[(slice(None),) * axis + (cut,)] for cut in (slice(1, None), slice(-1)))
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x
