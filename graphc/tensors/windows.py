"""Where the windows of a pool or a convolution stand, along any number of last axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from graphc.errors import ShapeError
from graphc.symbolic import Shape, Size, at_most, ceil_div, largest, smallest
from graphc.tensors import convolution, creation, maths, shapes

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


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

    def of(self, x: Tensor, fill: float, op: str = "the window") -> Tensor:
        for axis, skip in enumerate(self.skips, x.ndim - len(self.space)):
            x = x if skip == 0 else shapes.narrow(x, axis, skip, x.shape[axis] - skip)
        return convolution.windows(x, self.taps, self.steps, self.gaps, self.margins, fill, op)

    def places(self, axis: int, count: Size) -> Tensor:
        """`[count, taps]`: where along an axis of the input each tap lies."""
        starts: Tensor = creation.iota(count) * self.steps[axis] + (self.skips[axis] - self.margins[axis][0])
        return maths.add(starts[:, None], creation.iota(self.taps[axis]) * self.gaps[axis])
