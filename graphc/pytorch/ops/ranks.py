"""Running folds, values by rank, searches and histograms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphc.ir import dtypes
from graphc.ir.structured import MAX, MIN
from graphc.pytorch.ops.arguments import asserted, common_operands, totals_by_row, typed, with_axis
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.symbolic import Size, smallest
from graphc.tensors import Tensor, creation, cumulative, indexing, maths, ranks, shapes
from graphc.tensors.operands import as_size, cast
from graphc.tensors.reductions import reduce


def _median_of_all(x: Tensor, skip_nan: bool) -> Tensor:
    """Of nothing it is NaN, as that is converted to the dtype."""
    nothing = math.nan if dtypes.is_float(x.dtype) else dtypes.limits(x.dtype)[0] * (x.dtype.itemsize > 2)
    padded = shapes.pad(x.flatten(), (0, 1 - smallest(x.size, 1)), constant_values=nothing)
    return ranks.median(padded, skip_nan=skip_nan)[0]


def _along(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda x, dim, *rest: function(*with_axis(x, dim), *rest, **options)


@lowers("searchsorted")
def searchsorted(
    ordered: Tensor,
    values: Any,
    *,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
    call: Call,
) -> Tensor:
    ordered, values = common_operands(call, ordered, values)
    if sorter is not None:
        places = indexing.checked(sorter, ordered.shape[-1], "searchsorted", wrap=False)
        ordered = indexing.pick_along(ordered, places, ordered.ndim - 1)
    return ranks.searchsorted(ordered, values, "right" if right else side or "left")


@lowers("bucketize")
def bucketize(values: Any, bounds: Tensor, *, out_int32: bool, right: bool, call: Call) -> Tensor:
    values, bounds = common_operands(call, values, bounds)
    return ranks.searchsorted(bounds, values, "right" if right else "left")


def _counted(bins: Tensor, count: Size, weights: Tensor | None) -> Tensor:
    terms = creation.ones(bins.size, dtypes.int64) if weights is None else weights.flatten()
    return totals_by_row(terms, bins.flatten(), count)


def _range(x: Tensor, given: Sequence[Any] | None, call: Call) -> tuple[Tensor, Tensor]:
    """Without one, that of the values."""
    if given is None:
        is_empty = typed(x.size, dtypes.int64) == 0
        given = [maths.where(is_empty, at, reduce(op, x, None, False)) for at, op in enumerate((MIN, MAX))]
    low, high = (typed(bound, x.dtype) for bound in given)
    asserted(call, maths.isfinite(low) & maths.isfinite(high), "a histogram's range is not finite")
    return low, high


@lowers("histc")
def histc(x: Tensor, count: Size, low: Any, high: Any, *, call: Call) -> Tensor:
    x = cast(x, dtypes.working(x.dtype) if dtypes.is_float(x.dtype) else dtypes.float64)
    low, high = (typed(bound, x.dtype) for bound in (low, high))
    is_open, is_empty = low == high, typed(x.size, dtypes.int64) == 0
    own = (
        maths.where(is_open & ~is_empty, reduce(op, x, None, False), x0)
        for op, x0 in ((MIN, low), (MAX, high))
    )
    low, high = _range(x, list(own), call)
    low, high = low - (low == high), high + (low == high)
    bins = maths.minimum(cast((x - low) * count / (high - low), dtypes.int64), count - 1)
    return _counted(maths.where((x >= low) & (x <= high), bins, -1), count, None)


def _even_edges(x: Tensor, count: Size, given: Sequence[Any] | None, call: Call) -> Tensor:
    low, high = _range(x, given, call)
    low, high = maths.where(low == high, low - 0.5, low), maths.where(low == high, high + 0.5, high)
    at, step = creation.iota(count + 1), (high - low) / count
    return maths.where(at < (count + 1) // 2, low + step * at, high - step * (count - at))  # as `linspace`


def _histogram(
    points: Sequence[Tensor], edges: Sequence[Tensor], weights: Tensor | None, density: bool
) -> Tensor:
    """Along each axis, the last bin has both of its edges."""
    shape = [own.shape[0] - 1 for own in edges]
    bins: Any = 0
    inside: Any = True
    volumes: Any = 1
    for at, (x, own, count) in enumerate(zip(points, edges, shape)):
        bins = bins * count + maths.minimum(ranks.searchsorted(own, x, "right"), count) - 1
        inside &= (x >= own[0]) & (x <= own[-1])
        volumes = (volumes[..., None] if at else volumes) * (own[1:] - own[:-1])
    totals = _counted(maths.where(inside, bins, -1), math.prod(shape), weights).reshape(shape)
    totals = cast(totals, edges[0].dtype)
    return totals / totals.sum() / volumes if density else totals


@lowers("histogram")
def histogram(
    x: Tensor, bins: Any, *, range: Any = None, weight: Tensor | None, density: bool, call: Call
) -> tuple[Tensor, Tensor]:
    edges = bins if isinstance(bins, Tensor) else _even_edges(x, bins, range, call)
    return _histogram([x], [edges], weight, density), edges


@lowers("_histogramdd_bin_edges")
def histogram_edges(
    x: Tensor, counts: Sequence[Size], *, range: Any, weight: Tensor | None, density: bool, call: Call
) -> list[Tensor]:
    return [
        _even_edges(x[..., at], count, range and range[2 * at : 2 * at + 2], call)
        for at, count in enumerate(counts)
    ]


@lowers("_histogramdd_from_bin_tensors", "_histogramdd_from_bin_cts")
def histogram_of_points(
    x: Tensor, bins: Sequence[Any], *, range: Any = None, weight: Tensor | None, density: bool, call: Call
) -> Tensor:
    if not isinstance(bins[0], Tensor):
        bins = histogram_edges(x, bins, range=range, weight=weight, density=density, call=call)
    return _histogram([x[..., at] for at, _ in enumerate(bins)], bins, weight, density)


@lowers("bincount")
def bincount(x: Tensor, weights: Tensor | None, least: Size, *, call: Call) -> Tensor:
    x = cast(x, dtypes.int64)
    asserted(call, x >= 0, "bincount: a value is negative")
    count = as_size(maths.maximum(maths.maximum(reduce(MAX, x, None, False), -1) + 1, least), "bincount")
    return _counted(x, count, None if weights is None else cast(weights, call.dtype))


lower_all(
    {
        "cumprod": lambda x, dim, *, call: cumulative.cumprod(*with_axis(cast(x, call.dtype), dim)),
        "cummax": _along(cumulative.cummax),
        "cummin": _along(cumulative.cummin),
        "logcumsumexp _logcumsumexp": _along(cumulative.logcumsumexp),
        "median.default": partial(_median_of_all, skip_nan=False),
        "nanmedian.default": partial(_median_of_all, skip_nan=True),
        "median.dim": _along(ranks.median),
        "nanmedian.dim": _along(ranks.median, skip_nan=True),
        "mode": _along(ranks.mode),
        "kthvalue": lambda x, k, dim, keepdim: ranks.kthvalue(with_axis(x, dim)[0], k, dim, keepdim),
    }
)
