"""Convolution and pooling over any number of axes, as `[n, channels, space...]`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphc.errors import ShapeError
from graphc.symbolic import Shape, Size, at_most, ceil_div, largest, product, smallest
from graphc.tensors import Tensor, convolution, creation, maths, shapes
from graphc.tensors.operands import cast, fit


class Windows:
    """Where the windows over some axes stand. `pads` has the widths before each axis, and then after.

    With `odd_first`, the padding keeps the size; an odd pixel goes before the input if it is 1, else after.
    """

    def __init__(
        self,
        space: Shape,
        kernel_shape: Sequence[Size],
        strides: Sequence[Any] | None = None,
        dilations: Sequence[Any] | None = None,
        pads: Sequence[Any] | None = None,
        odd_first: int | None = None,
        ceil_mode: int = 0,
        is_convolution: bool = False,
    ) -> None:
        rank = len(space)
        self.space, self.taps, self.axes = space, kernel_shape, tuple(range(-rank, 0))
        self.steps, self.gaps, widths = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        lengths = {len(self.taps), len(self.steps), len(self.gaps), len(widths) / 2}
        if lengths != {rank} or min(*self.steps, *self.gaps) < 1:
            raise ShapeError(
                f"the window {tuple(self.taps)} and its strides, dilations and pads do not fit {space}"
            )
        self.reaches = [(taps - 1) * gap + 1 for taps, gap in zip(self.taps, self.gaps)]
        self.padding: list[tuple[Size, Size]] = list(zip(widths[:rank], widths[rank:]))
        self.skips: list[Size] = [0] * rank
        if odd_first is not None:
            for at, (size, step, reach) in enumerate(zip(space, self.steps, self.reaches)):
                missing = (ceil_div(size, step) - 1) * step + reach - size
                total = largest(missing, 0)
                self.padding[at] = (total + odd_first) // 2, (total + 1 - odd_first) // 2
                # A stride beyond the window's reach leaves input over. ONNX Runtime skips about half of that.
                if not at_most(step, reach + 1):
                    self.skips[at] = largest(-missing - odd_first - is_convolution, 0) // 2
        self.margins = list(self.padding)
        if ceil_mode and odd_first is None:
            for at, (size, step, reach, (before, after)) in enumerate(
                zip(space, self.steps, self.reaches, self.padding)
            ):
                # Rounding up adds a last, partial window, unless that would start beyond the input.
                last = smallest(ceil_div(size + before + after - reach, step), (size + before - 1) // step)
                self.margins[at] = before, largest(last * step + reach - size - before, 0)

    def of(self, x: Tensor, fill: float) -> Tensor:
        for axis, skip in enumerate(self.skips, x.ndim - len(self.space)):
            x = x if skip == 0 else shapes.narrow(x, axis, skip, x.shape[axis] - skip)
        return convolution.windows(x, self.taps, self.steps, self.gaps, self.margins, fill, "the window")

    def places(self, axis: int, count: Size) -> Tensor:
        """`[count, taps]`: where along an axis of the input each tap lies."""
        starts: Tensor = creation.iota(count) * self.steps[axis] + (self.skips[axis] - self.margins[axis][0])
        return maths.add(starts[:, None], creation.iota(self.taps[axis]) * self.gaps[axis])


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, where: Windows) -> Tensor:
    complaint = f"the weight {weight.shape} in {groups} groups does not fit the input {x.shape}"
    x = fit(x, shapes.replaced(x.shape, 1, weight.shape[1] * groups), complaint)
    result = convolution.correlate(where.of(x, 0), weight, groups)
    biased: Tensor = result if bias is None else result + bias
    return shapes.moveaxis(cast(biased, x.dtype), -1, 1)


def _spread(x: Tensor, axis: int, step: int) -> Tensor:
    """`x` with `step - 1` zeros between neighbours along an axis."""
    padded = shapes.pad_along(x.expand_dims(axis + 1), axis + 1, 0, step - 1).flatten(axis, axis + 1)
    return shapes.narrow(padded, axis, 0, (x.shape[axis] - 1) * step + 1) if step > 1 else x


def convolve_transposed(x: Tensor, weight: Tensor, groups: int, where: Windows) -> Tensor:
    """The whole result, before any of it is cropped."""
    if len(where.space) == 1:
        flat = Windows((1, *where.space), (1, *where.taps), (1, *where.steps), (1, *where.gaps))
        return convolve_transposed(x[:, :, None], weight[:, :, None], groups, flat)[:, :, 0]
    if len(where.space) == 2:
        return convolution.conv_transpose2d(x, weight, None, where.steps, groups=groups, dilation=where.gaps)
    for axis, step in enumerate(where.steps, 2):
        x = _spread(x, axis, step)
    grouped = weight.reshape(shapes.replaced(weight.shape, 0, groups, weight.shape[0] // groups))
    flipped = grouped.swapaxes(1, 2).flatten(0, 1).flip(where.axes)
    pads = [reach - 1 for reach in where.reaches] * 2
    return convolve(x, flipped, None, groups, Windows(x.shape[2:], where.taps, None, where.gaps, pads))


def cropped(x: Tensor, axis: int, start: Size, count: Size) -> Tensor:
    """A part of an axis, with zeros where it goes beyond the end."""
    if not at_most(start + count, x.shape[axis]):
        x = shapes.pad_along(x, axis, 0, largest(start + count - x.shape[axis], 0))
    return shapes.narrow(x, axis, start, count)


def _outer(parts: Sequence[Tensor], combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """One `[count, taps]` for each axis, as `[counts..., taps...]`."""
    rank = len(parts)
    spread = (
        part.expand_dims([n for n in range(2 * rank) if n not in (at, rank + at)])
        for at, part in enumerate(parts)
    )
    return functools.reduce(combine, spread)


def flat_places(where: Windows, counts: Shape, column_major: bool = False) -> tuple[Tensor, Tensor]:
    """For each tap of each window: its offset in one image, and whether it lies inside."""
    places = [where.places(axis, count) for axis, count in enumerate(counts)]
    strides = [
        product(where.space[:at] if column_major else where.space[at + 1 :]) for at in range(len(places))
    ]
    offsets = _outer([at * stride for at, stride in zip(places, strides)], maths.add)
    return offsets, _outer(
        [(at >= 0) & (at < size) for at, size in zip(places, where.space)], maths.bitwise_and
    )
