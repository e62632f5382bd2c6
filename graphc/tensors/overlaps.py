"""Adding up overlapping windows: the gradient of the window view, and a way to transpose a convolution.

Each element adds up the taps that lie on it, in a fixed order. Nothing is scattered.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING

from graphc.ir.structured import GATHER
from graphc.symbolic import Size
from graphc.tensors import maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import apply, broadcast, widen

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

# Each shifted copy is code of its own, so a longer window is summed in a loop.
MOST_SHIFTS = 16


def _run(step: int, dilation: int) -> int:
    """That many neighbouring taps never meet those of the next window, so they move as one."""
    return step if dilation == 1 else 1


def fold_windows(windows: Tensor, length: Size, axis: int, size: Size, step: int, dilation: int) -> Tensor:
    """The transpose of the window view over an axis of `length`, also known as col2im."""
    taps = shapes.moveaxis(windows, -1, axis + 1)
    if isinstance(size, int) and 0 < size <= _run(step, dilation) * MOST_SHIFTS:
        return shifted_sum(partial(shapes.narrow, taps, axis + 1), axis, length, size, step, dilation)
    return _gathered_sum(taps, axis, length, step, dilation)


def shifted_sum(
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
