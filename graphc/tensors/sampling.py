"""Reading an image between its pixels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from graphc.ir import dtypes
from graphc.ir.structured import GATHER
from graphc.symbolic import Size, largest
from graphc.tensors import creation, maths
from graphc.tensors.operands import apply, cast, widen

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

Tap: TypeAlias = "tuple[Tensor, Tensor]"  # a whole coordinate, as a float, and its weight

LINEAR, CUBIC = 1, 2  # the filters, by their radius


def filter_weight(gap: Tensor, radius: int, steepness: float) -> Tensor:
    """Of a pixel at this distance."""
    a = steepness
    near, far = ((a + 2) * gap - (a + 3)) * gap * gap + 1, (((gap - 5) * gap + 8) * gap - 4) * a
    return maths.where(gap >= radius, 0, 1 - gap if radius == LINEAR else maths.where(gap <= 1, near, far))


def taps(at: Tensor, radius: int, steepness: float = -0.75, shrink: float = 1) -> list[Tap]:
    """The pixels around each coordinate. `shrink` widens the filter against aliasing."""
    reach = math.ceil(radius / shrink)
    pixels = {offset: at.floor() + offset for offset in range(1 - reach, reach + 1)}
    if reach == LINEAR:  # without the filter's kinks, which would lose the gradient at whole coordinates
        return [(pixels[0], 1 - (at - pixels[0])), (pixels[1], 1 - (pixels[1] - at))]
    return [(pixel, filter_weight(abs(pixel - at) * shrink, radius, steepness)) for pixel in pixels.values()]


class Grid:
    """`padding` is what lies outside the image: "zeros", "border" or "reflection"."""

    def __init__(self, padding: str, align_corners: bool) -> None:
        self._padding, self._align_corners = padding, align_corners

    def coordinates(self, grid: Tensor, space: Sequence[Size]) -> list[Tensor]:
        """In pixels, along each of the image's axes. The grid has them last first, from -1 to 1."""
        shares = [(widen(grid)[..., -1 - axis] + 1) / 2 for axis in range(len(space))]
        return [x * (size - 1) if self._align_corners else x * size - 0.5 for x, size in zip(shares, space)]

    def padded(self, at: Tensor, size: Size) -> Tensor:
        """The coordinate that the padding reads. On the edge it has no gradient, as in PyTorch."""
        if self._padding == "zeros":
            return at
        if self._padding == "reflection":
            low, span = (0, largest(size - 1, 1)) if self._align_corners else (-0.5, size)
            at = span - abs((at - low) % (2 * span) - span) + low
        return maths.where(at <= 0, 0, maths.where(at >= size - 1, size - 1, at))

    def sample(self, x: Tensor, coordinates: Sequence[Tensor], radius: int | None) -> Tensor:
        """Without a filter's `radius`, the nearest pixel."""
        shape, by_axis = coordinates[0].shape, []
        for at, size in zip(coordinates, x.shape[2:]):
            around = taps(at, radius) if radius else [(at.round(), creation.ones((), at.dtype))]
            pixels = [self.padded(pixel, size) for pixel, _ in around]
            # A gather reads 0 outside its table.
            places = [
                cast(maths.where(pixel == pixel, pixel, -1), dtypes.int64).clip(-1, size) for pixel in pixels
            ]
            by_axis.append([(place, weight) for place, (_, weight) in zip(places, around)])
        images = creation.positions(shape, [0]).broadcast_to(shape)
        terms = (
            apply(GATHER, widen(x).moveaxis(1, -1), images, *(place for place, _ in corner), axis=0)
            * functools.reduce(maths.multiply, (weight for _, weight in corner))[..., None]
            for corner in itertools.product(*by_axis)
        )
        return cast(functools.reduce(maths.add, terms).moveaxis(-1, 1), x.dtype)
