"""Reading an image between its pixels: Resize and GridSample."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.structured import GATHER
from graphc.onnx import folding
from graphc.onnx.folding import Given
from graphc.onnx.model import UnsupportedError
from graphc.onnx.ops.shapes import along
from graphc.onnx.registry import Call, chosen, op
from graphc.symbolic import Size, largest
from graphc.tensors import Tensor, creation, maths, shapes
from graphc.tensors.operands import apply, as_axes, cast, fit, widen

Tap = tuple[Tensor, Tensor]  # a whole coordinate, as a float, and its weight

_LONGEST_TABLE, _LONGEST_REACH = 1 << 16, 256
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: (at - 0.5).ceil(),
    "round_prefer_ceil": lambda at: (at + 0.5).floor(),
    "floor": maths.floor,
    "ceil": maths.ceil,
}


def _taps(at: Tensor, mode: str, steepness: float = -0.75, shrink: float = 1) -> list[Tap]:
    """The pixels around each coordinate. `shrink` widens the filter against aliasing."""
    radius = chosen("mode", mode, {"linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2})
    reach, taps = math.ceil(radius / shrink), []
    if reach > _LONGEST_REACH:
        raise UnsupportedError(f"an antialiasing filter may reach {_LONGEST_REACH} pixels, not {reach}")
    for pixel in (at.floor() + offset for offset in range(1 - reach, reach + 1)):
        gap, a = abs(pixel - at) * shrink, steepness
        near, far = ((a + 2) * gap - (a + 3)) * gap * gap + 1, (((gap - 5) * gap + 8) * gap - 4) * a
        weight = 1 - gap if radius == 1 else maths.where(gap <= 1, near, far)
        taps.append((pixel, maths.where(gap < radius, weight, 0)))
    return taps


def _table(x: Tensor, dtype: DType) -> Tensor:
    value = folding.fixed(x)
    return cast(x, dtype) if value is None else folding.literal(dtypes.convert(value, dtype))


@dataclass(frozen=True)
class _Axis:
    """One resized axis."""

    number: int
    old: Size
    new: Size
    scale: float | None  # None: exactly new / old
    crop: tuple[float, float]

    def sources(self, mode: str) -> Tensor:
        """Where each new pixel lies among the old. For fixed sizes that is a table, made in float64."""
        is_fixed = isinstance(self.old, int) and isinstance(self.new, int) and self.new <= _LONGEST_TABLE
        dtype = dtypes.float64 if is_fixed else dtypes.float32
        at, old = cast(creation.iota(self.new), dtype), creation.full((), self.old, dtype)
        whole = creation.full((), self.new, dtype)
        new = whole if self.scale is None else old * self.scale
        centred, (start, end) = (at + 0.5) * old / new - 0.5, self.crop
        corners = at * (old - 1) / (whole - 1)
        sources = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + old / 2 * (1 - self.new / new),
            "pytorch_half_pixel": maths.where(whole > 1, centred, 0),
            "tf_half_pixel_for_nn": centred + 0.5,
            "asymmetric": at * old / new,
            "align_corners": maths.where(whole > 1, corners, 0),
            "tf_crop_and_resize": maths.where(
                whole > 1, start * (old - 1) + corners * (end - start), (start + end) / 2 * (old - 1)
            ),
        }
        return chosen("coordinate_transformation_mode", mode, sources)

    def shrink(self) -> float:
        if self.scale:
            return min(self.scale, 1)
        new, old = (folding.fixed_size(size, "filter's width") for size in (self.new, self.old))
        return min(new / old, 1)

    def pick(self, x: Tensor, pixel: Tensor) -> Tensor:
        return apply(GATHER, x, _table(pixel.clip(0, self.old - 1), dtypes.int64), axis=self.number)

    def holds(self, at: Tensor) -> Tensor:
        return (at >= 0) & (at <= self.old - 1)

    def blend(self, x: Tensor, taps: list[Tap]) -> Tensor:
        total = functools.reduce(maths.add, (weight for _, weight in taps))
        weights = (along(_table(weight / total, x.dtype), self.number, x.ndim) for _, weight in taps)
        return functools.reduce(maths.add, (self.pick(x, at) * w for (at, _), w in zip(taps, weights)))


def _scaled(size: Size, scale: float) -> Size:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale).limit_denominator(1024)
    return size * ratio.numerator // ratio.denominator


def _new_sizes(old: list[Size], scales: Given, sizes: Given, policy: str) -> list[tuple[Size, Any]]:
    wanted = folding.sizes(sizes, "new size")
    if not wanted:
        return [
            (_scaled(size, by), by) for size, by in zip(old, folding.numbers(scales, "scale"), strict=True)
        ]
    if policy == "stretch":
        return [(size, None) for size in wanted]
    have, limits = ([folding.fixed_size(size, "aspect ratio") for size in side] for side in (old, wanted))
    pick = chosen("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})
    scale = pick(limit / size for limit, size in zip(limits, have, strict=True))
    return [(int(size * scale + 0.5), scale) for size in have]


@op("Resize", "Upsample")
def resize(
    x: Tensor,
    roi: Given = None,
    scales: Given = None,
    sizes: Given = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    call: Call,
) -> Tensor:
    if call.version < 11 and scales is None:  # there was no region then
        scales = roi
    numbers, crops = as_axes(axes, x.ndim, "Resize"), coordinate_transformation_mode == "tf_crop_and_resize"
    region = (folding.numbers(roi, "region") if crops else []) or [0] * len(numbers) + [1] * len(numbers)
    targets = _new_sizes([x.shape[at] for at in numbers], scales, sizes, keep_aspect_ratio_policy)
    is_whole = mode == "nearest" or dtypes.is_float(x.dtype)
    result = x if mode == "nearest" else widen(x) if is_whole else cast(x, dtypes.float32)
    is_floored = (mode, coordinate_transformation_mode, nearest_mode) == ("nearest", "asymmetric", "floor")
    inside = creation.ones((), dtypes.bool_)
    for at, (new, scale), *crop in zip(
        numbers, targets, region[: len(numbers)], region[len(numbers) :], strict=True
    ):
        axis = _Axis(at, x.shape[at], new, scale, (crop[0], crop[1]))
        if new == axis.old and scale in (1, None) and crop == [0, 1]:
            continue
        sources = axis.sources(coordinate_transformation_mode)
        if crops:
            inside &= along(_table(axis.holds(sources), dtypes.bool_), at, x.ndim)
        if is_floored and scale and scale % 1 == 0:
            result = shapes.repeat(result, int(scale), at)
        elif mode == "nearest":
            result = axis.pick(result, chosen("nearest_mode", nearest_mode, _ROUNDINGS)(sources))
        else:
            taps = _taps(sources, mode, cubic_coeff_a, axis.shrink() if antialias else 1.0)
            result = axis.blend(
                result, [(p, w * axis.holds(p)) for p, w in taps] if exclude_outside else taps
            )
    result = maths.where(inside, result, extrapolation_value) if crops else result
    return cast(result if is_whole else result.round(), x.dtype)


def _reflected(at: Tensor, size: Size, align_corners: int) -> Tensor:
    low, span = (0, largest(size - 1, 1)) if align_corners else (-0.5, size)
    return span - abs((at - low) % (2 * span) - span) + low


@op("GridSample")
def grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    space = x.shape[2:]
    grid = fit(
        widen(grid),
        (x.shape[0], *grid.shape[1:-1], len(space)),
        f"the grid {grid.shape} does not fit {x.shape}",
    )
    zeros = chosen("padding_mode", padding_mode, {"zeros": True, "border": False, "reflection": False})

    def kept_inside(at: Tensor, size: Size) -> Tensor:
        return (_reflected(at, size, align_corners) if padding_mode == "reflection" else at).clip(0, size - 1)

    by_axis = []
    for axis, size in enumerate(space):
        share = (grid[..., -1 - axis] + 1) / 2
        at = share * (size - 1) if align_corners else share * size - 0.5
        at = at if zeros or "cubic" in mode else kept_inside(at, size)
        taps = [(at.round(), creation.ones((), at.dtype))] if mode == "nearest" else _taps(at, mode)
        by_axis.append(
            [
                (
                    cast(kept_inside(pixel, size), dtypes.int64),
                    weight * (pixel == pixel.clip(0, size - 1)) if zeros else weight,
                )
                for pixel, weight in taps
            ]
        )
    images = along(creation.iota(x.shape[0]), 0, grid.ndim - 1).broadcast_to(grid.shape[:-1])
    terms = (
        apply(GATHER, widen(x).moveaxis(1, -1), images, *(pixel for pixel, _ in corner), axis=0)
        * functools.reduce(maths.multiply, (weight for _, weight in corner))[..., None]
        for corner in itertools.product(*by_axis)
    )
    return cast(functools.reduce(maths.add, terms).moveaxis(-1, 1), x.dtype)
