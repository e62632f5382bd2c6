"""The gradients of pools.

Where windows overlap, each input element adds up the taps that read it, in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from functools import reduce

from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.ir.structured import MAX, MIN, SCATTER, SUM
from graphc.ir.views import WINDOW
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import full, iota
from graphc.tensors.operands import apply, broadcast, cast, wrap
from graphc.tensors.overlaps import MOST_SHIFTS, shifted_sum
from graphc.tensors.reductions import ARGMAX

_SPARSE = 16  # elements for each window


def _unpooled(gradient: Tensor, pool: Node) -> Tensor:
    """The gradient of a sum or a maximum over the windows along one axis."""
    (windows,), rank = pool.inputs, gradient.ndim
    (x,), axis = windows.inputs, windows["axis"]

    def some_taps(first: int, count: int) -> Tensor:
        each = gradient.expand_dims(axis + 1)
        if pool.op is SUM:
            return each.broadcast_to(shapes.replaced(each.shape, axis + 1, count))
        winners = cast(apply(ARGMAX, wrap(windows), axes=(rank,)), dtypes.int32)
        taps = shapes.along(cast(iota(count) + first, dtypes.int32), axis + 1, rank + 1)
        return maths.where(winners.expand_dims(axis + 1) == taps, each, 0)

    return shifted_sum(some_taps, axis, x.shape[axis], windows["size"], windows["step"], windows["dilation"])


def _first_maxima(image: Tensor, views: Sequence[Node]) -> Tensor:
    """Each window's first best tap, in row-major order. The first and largest pass takes whole rows."""
    taps, axes = full(image.shape, 0, dtypes.int32), (image.ndim,)
    for view in views:
        windows, before = (apply(WINDOW, x, **view.attributes) for x in (image, taps))
        image = apply(MAX, windows, axes=axes)
        own = before * view["size"] + cast(iota(view["size"]), dtypes.int32)
        is_best = (windows == image[..., None]) | windows.isnan()
        taps = apply(MIN, maths.where(is_best, own, dtypes.limits(dtypes.int32)[1]), axes=axes)
    return taps


def _scattered(gradient: Tensor, image: Tensor, views: Sequence[Node]) -> Tensor:
    """For a maximum over windows that lie apart. Few places get anything."""
    taps, rank = cast(_first_maxima(image, views), dtypes.int64), gradient.ndim
    places = [shapes.along(iota(size), at, rank) for at, size in enumerate(gradient.shape)]
    for view in reversed(views):
        places[view["axis"]] = places[view["axis"]] * view["step"] + taps % view["size"]
        taps //= view["size"]
    zeros = full(image.shape, 0, gradient.dtype)
    return apply(SCATTER, zeros, gradient, *broadcast("grad", *places), axis=0, add=False, distinct=True)


def pooled_gradient(node: Node, gradient: Tensor, sources: Container[Node]) -> tuple[Node, Tensor] | None:
    """The image and its gradient, if the node is a pool whose windows overlap or are large.

    It goes axis by axis, so nothing is stored for each tap. A box's first maximum is in its first best row.
    """
    rank, views = len(node.shape), list[Node]()
    if node.op not in (MAX, SUM) or node["axes"] != tuple(range(rank, len(node.inputs[0].shape))):
        return None
    (image,) = node.inputs
    for _ in node["axes"]:
        if image.op is not WINDOW or image in sources or image["axis"] >= rank:
            return None
        if not isinstance(image["size"], int) or not 0 < image["size"] <= MOST_SHIFTS:
            return None
        views, (image,) = [*views, image], image.inputs
    if len({view["axis"] for view in views}) < len(views):
        return None
    if all(view["size"] <= view["step"] for view in views):
        is_sparse = math.prod(view["step"] for view in views) >= _SPARSE and all(
            x["dilation"] == 1 for x in views
        )
        return (
            (image, _scattered(gradient, wrap(image), views[::-1])) if node.op is MAX and is_sparse else None
        )
    pooled, stages = image, []
    for view in views:
        stages.append(pooled := node.op(WINDOW(pooled, **view.attributes), axes=(rank,)))
    return image, reduce(_unpooled, reversed(stages), gradient)
