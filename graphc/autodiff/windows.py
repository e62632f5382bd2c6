"""The gradient of sliding windows, and so of convolution and pooling.

Each input element adds up the taps that read it, in a fixed order. Nothing is scattered.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial, reduce

from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.ir.structured import GATHER, MAX, SUM
from graphc.ir.views import WINDOW
from graphc.symbolic import Size
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import apply, broadcast, cast, widen, wrap
from graphc.tensors.reductions import ARGMAX

# Each shifted copy is code of its own, so a longer window is summed in a loop.
_MOST_SHIFTS = 16


def _run(step: int, dilation: int) -> int:
    """That many neighbouring taps never meet those of the next window, so they move as one."""
    return step if dilation == 1 else 1


def fold_windows(windows: Tensor, length: Size, axis: int, size: Size, step: int, dilation: int) -> Tensor:
    """The transpose of the window view over an axis of `length`, also known as col2im."""
    taps = shapes.moveaxis(windows, -1, axis + 1)
    if isinstance(size, int) and 0 < size <= _run(step, dilation) * _MOST_SHIFTS:
        return _shifted_sum(partial(shapes.narrow, taps, axis + 1), axis, length, size, step, dilation)
    return _gathered_sum(taps, axis, length, step, dilation)


def _shifted_sum(
    some_taps: Callable[[int, int], Tensor], axis: int, length: Size, size: int, step: int, dilation: int
) -> Tensor:
    """`some_taps(first, count)` gives `[..., windows, count, ...]`."""
    run = _run(step, dilation)
    firsts, terms = range(0, size, run), []
    for first in firsts:
        taps = some_taps(first, width := min(run, size - first))
        line = shapes.flatten(shapes.pad_along(taps, axis + 1, 0, step - width), axis, axis + 1)
        terms.append(widen(shapes.pad_along(line, axis, first * dilation, (firsts[-1] - first) * dilation)))
    reach = (taps.shape[axis] - 1) * step + (size - 1) * dilation + 1
    return shapes.pad_along(shapes.narrow(reduce(maths.add, terms), axis, 0, reach), axis, 0, length - reach)


def _gathered_sum(taps: Tensor, axis: int, length: Size, step: int, dilation: int) -> Tensor:
    """The same sum over all `length` places, for any number of taps. A gather reads 0 outside its table."""
    tap = iota(taps.shape[axis + 1])
    start = iota(length)[:, None] - tap * dilation
    position = start if step == 1 else maths.where(start % step == 0, start // step, -1)
    return apply(GATHER, taps, *broadcast("grad", position, tap), axis=axis).sum(axis + 1)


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

    return _shifted_sum(some_taps, axis, x.shape[axis], windows["size"], windows["step"], windows["dilation"])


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
        if not isinstance(image["size"], int) or not 0 < image["size"] <= _MOST_SHIFTS:
            return None
        views, (image,) = [*views, image], image.inputs
    if len({view["axis"] for view in views}) < len(views) or all(x["size"] <= x["step"] for x in views):
        return None
    pooled, stages = image, []
    for view in views:
        stages.append(pooled := node.op(WINDOW(pooled, **view.attributes), axes=(rank,)))
    return image, reduce(_unpooled, reversed(stages), gradient)
