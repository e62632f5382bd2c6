"""The gradient of sliding windows, and so of convolution and pooling.

Each input element adds up the taps that read it, in a fixed order. Nothing is scattered.
"""

from __future__ import annotations

from functools import reduce

from graphc.ir.structured import GATHER
from graphc.symbolic import Size
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import apply, broadcast, widen

# Each shifted copy is code of its own, so a longer window is summed in a loop.
_MOST_SHIFTS = 16


def fold_windows(windows: Tensor, length: Size, axis: int, size: Size, step: int, dilation: int) -> Tensor:
    """The transpose of the window view over an axis of `length`, also known as col2im."""
    taps = shapes.moveaxis(windows, -1, axis + 1)
    # That many neighbouring taps never meet those of the next window, so they move as one.
    run = step if dilation == 1 else 1
    if isinstance(size, int) and 0 < size <= run * _MOST_SHIFTS:
        covered = _shifted_sum(taps, axis, size, step, dilation, run)
        return shapes.pad_along(covered, axis, 0, length - covered.shape[axis])
    return _gathered_sum(taps, axis, length, step, dilation)


def _shifted_sum(taps: Tensor, axis: int, size: int, step: int, dilation: int, run: int) -> Tensor:
    """`[..., windows, taps, ...]` summed into the stretch of the input from the first tap to the last."""
    firsts = range(0, size, run)
    terms = []
    for first in firsts:
        width = min(run, size - first)
        strided = shapes.pad_along(shapes.narrow(taps, axis + 1, first, width), axis + 1, 0, step - width)
        line = shapes.flatten(strided, axis, axis + 1)
        terms.append(widen(shapes.pad_along(line, axis, first * dilation, (firsts[-1] - first) * dilation)))
    reach = (taps.shape[axis] - 1) * step + (size - 1) * dilation + 1
    return shapes.narrow(reduce(maths.add, terms), axis, 0, reach)


def _gathered_sum(taps: Tensor, axis: int, length: Size, step: int, dilation: int) -> Tensor:
    """The same sum over all `length` places, for any number of taps. A gather reads 0 outside its table."""
    tap = iota(taps.shape[axis + 1])
    start = iota(length)[:, None] - tap * dilation
    position = start if step == 1 else maths.where(start % step == 0, start // step, -1)
    return apply(GATHER, taps, *broadcast("grad", position, tap), axis=axis).sum(axis + 1)
