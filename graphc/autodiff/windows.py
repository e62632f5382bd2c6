"""The gradient of a pool whose windows overlap.

Each input element adds up the taps that read it, in a fixed order. Nothing is scattered.
"""

from __future__ import annotations

from collections.abc import Container
from functools import reduce

from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.ir.structured import MAX, SUM
from graphc.ir.views import WINDOW
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import apply, cast, wrap
from graphc.tensors.overlaps import MOST_SHIFTS, shifted_sum
from graphc.tensors.reductions import ARGMAX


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


def pooled_gradient(node: Node, gradient: Tensor, sources: Container[Node]) -> tuple[Node, Tensor] | None:
    """The image and its gradient, if the node is a pool whose windows overlap.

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
    if len({view["axis"] for view in views}) < len(views) or all(x["size"] <= x["step"] for x in views):
        return None
    pooled, stages = image, []
    for view in views:
        stages.append(pooled := node.op(WINDOW(pooled, **view.attributes), axes=(rank,)))
    return image, reduce(_unpooled, reversed(stages), gradient)
