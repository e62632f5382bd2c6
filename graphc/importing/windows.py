"""Convolution and pooling over any number of axes, as `[n, channels, space...]`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from graphc.symbolic import Shape, Size, at_most, largest, product
from graphc.tensors import Tensor, convolution, maths, shapes, transposed_convolution
from graphc.tensors.operands import cast, fit
from graphc.tensors.windows import Windows


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, where: Windows) -> Tensor:
    complaint = f"the weight {weight.shape} in {groups} groups does not fit the input {x.shape}"
    x = fit(x, shapes.replaced(x.shape, 1, weight.shape[1] * groups), complaint)
    result = convolution.correlate(where.of(x, 0), weight, groups)
    biased: Tensor = result if bias is None else result + bias
    return shapes.moveaxis(cast(biased, x.dtype), -1, 1)


def convolve_transposed(x: Tensor, weight: Tensor, groups: int, where: Windows) -> Tensor:
    """The whole result, before any of it is cropped."""
    return transposed_convolution.convolve_transposed(
        x.ndim - 2, x, weight, None, where.steps, 0, 0, groups, where.gaps
    )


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
