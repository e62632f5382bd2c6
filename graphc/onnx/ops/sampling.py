"""Reading an image between its pixels: Resize and GridSample."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from graphc.errors import ShapeError
from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.structured import GATHER
from graphc.onnx import folding
from graphc.onnx.folding import Given
from graphc.onnx.registry import Call, chosen, op
from graphc.symbolic import Size, ceil_div
from graphc.tensors import Tensor, creation, maths, sampling, shapes
from graphc.tensors.operands import apply, as_axes, cast, fit, widen
from graphc.tensors.sampling import CUBIC, LINEAR, Grid, Tap
from graphc.tensors.shapes import along

_LONGEST_CHECKED = 1 << 18
_LONGEST_REACH = 256
_RADII = {"linear": LINEAR, "bilinear": LINEAR, "cubic": CUBIC, "bicubic": CUBIC}
_TIE = 1e-6  # a coordinate this near to a half counts as one
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: at.floor() + (at - at.floor() - 0.5 > _TIE),
    "round_prefer_ceil": lambda at: at.floor() + (at - at.floor() - 0.5 >= -_TIE),
    "floor": maths.floor,
    "ceil": maths.ceil,
}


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

    def sources(self, mode: str, dtype: DType, is_nearest: bool, is_copy: Tensor) -> Tensor:
        """Where each new pixel lies among the old.

        The last bit can decide which pixel is nearest, so each step rounds as it does in ONNX Runtime.
        """
        at = cast(creation.iota(self.new), dtype)
        old, new, start, end = (creation.full((), x, dtype) for x in (self.old, self.new, *self.crop))
        scale = new / old if self.scale is None else creation.full((), self.scale, dtype)
        centred = (at + 0.5) / scale - 0.5
        if mode == "tf_crop_and_resize":
            spread = start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
            return maths.where(new > 1, spread, (start + end) / 2 * (old - 1))
        wide = dtypes.float64 if is_nearest else dtype
        offset = old / 2 * (1 - new / (scale * old))
        sources = {
            "half_pixel": centred,
            "half_pixel_symmetric": cast(offset + (cast(at, wide) + 0.5) / scale - 0.5, dtype),
            "pytorch_half_pixel": maths.where(new > 1, centred, 0),
            "tf_half_pixel_for_nn": (at + 0.5) / scale,
            "asymmetric": at / scale,
            "align_corners": maths.where(new > 1, at * (old - 1) / (new - 1), 0),
        }
        return maths.where(
            is_copy | (scale == 1), at, chosen("coordinate_transformation_mode", mode, sources)
        )

    def shrink(self, radius: int) -> float:
        scale = self.scale
        if not scale:
            new, old = (folding.fixed_size(size, "filter's width") for size in (self.new, self.old))
            scale = new / old
        if (reach := math.ceil(radius / scale)) > _LONGEST_REACH:
            raise UnsupportedError(f"an antialiasing filter may reach {_LONGEST_REACH} pixels, not {reach}")
        return min(scale, 1)

    def pick(self, x: Tensor, pixel: Tensor) -> Tensor:
        return apply(GATHER, x, _table(pixel.clip(0, self.old - 1), dtypes.int64), axis=self.number)

    def holds(self, at: Tensor) -> Tensor:
        return (at >= 0) & (at <= self.old - 1)

    def blend(self, x: Tensor, taps: list[Tap]) -> Tensor:
        total = functools.reduce(maths.add, (weight for _, weight in taps))
        weights = (along(_table(weight / total, x.dtype), self.number, x.ndim) for _, weight in taps)
        return functools.reduce(maths.add, (self.pick(x, at) * w for (at, _), w in zip(taps, weights)))


@functools.cache
def _plain_ratio(scale: float) -> Fraction | None:
    """A small fraction that gives the same sizes as the scale, as 7/10 does for float32's 0.7."""
    ratio, sizes = Fraction(scale).limit_denominator(1024), np.arange(_LONGEST_CHECKED)
    products = np.floor(sizes.astype(np.float32) * np.float32(scale))
    return ratio if np.array_equal(products, sizes * ratio.numerator // ratio.denominator) else None


def _scaled(size: Size, scale: float) -> Size:
    """The whole part of a product that is rounded to float32 first."""
    if not 0 < scale < math.inf:
        raise ShapeError(f"a scale must be positive and finite, not {scale}")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    if ratio := _plain_ratio(scale):
        return size * ratio.numerator // ratio.denominator
    # Rounding adds half a unit in the last place, which doubles each time that the product does.
    top, bottom = scale.as_integer_ratio()
    starts = (ceil_div(2 ** (24 + bit), top) for bit in range(bottom.bit_length() - 1))
    half_unit = sum(ceil_div(2**bit, 2) * ((size - start) // 2**32 + 1) for bit, start in enumerate(starts))
    return (size * top + half_unit) // bottom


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
    scale = pick(np.float32(limit / size) for limit, size in zip(limits, have, strict=True))
    return [(int(float(size * scale) + 0.5), float(scale)) for size in have]


def _as_integers(x: Tensor, dtype: DType, truncates: bool) -> Tensor:
    """Rounding errors must not truncate a flat region of 100 to 99."""
    return cast(maths.where(abs(x - x.round()) < 1e-4, x.round(), x) if truncates else x.round(), dtype)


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
    resized = [
        _Axis(at, x.shape[at], new, scale, (start, end))
        for at, (new, scale), start, end in zip(
            numbers, targets, region[: len(numbers)], region[len(numbers) :], strict=True
        )
    ]
    is_nearest = mode == "nearest"
    blends_integers = not is_nearest and not dtypes.is_float(x.dtype)
    result = x if is_nearest else cast(x, dtypes.float32) if blends_integers else widen(x)
    inside = creation.ones((), dtypes.bool_)
    for axis in resized:
        if axis.new == axis.old and (antialias or axis.scale in (1, None)) and axis.crop == (0, 1):
            continue
        # A scale too near 1 to change the size is ignored: by a filter on its axis, else if all are so.
        growth = sum(abs(other.new - other.old) for other in ([axis] if antialias else resized))
        is_copy = folding.from_sizes([growth])[0] == 0
        dtype = dtypes.float32 if is_nearest else result.dtype
        sources = axis.sources(coordinate_transformation_mode, dtype, is_nearest, is_copy)
        if crops:
            inside &= along(_table(axis.holds(sources), dtypes.bool_), axis.number, x.ndim)
        if is_nearest:
            rounding = "ceil" if call.version < 11 and axis.scale and axis.scale < 1 else nearest_mode
            is_floored = (coordinate_transformation_mode, rounding) == ("asymmetric", "floor")
            if is_floored and axis.scale and axis.scale % 1 == 0:
                result = shapes.repeat(result, int(axis.scale), axis.number)
            else:
                result = axis.pick(result, chosen("nearest_mode", rounding, _ROUNDINGS)(sources))
        else:
            radius = chosen("mode", mode, _RADII)
            taps = sampling.taps(sources, radius, cubic_coeff_a, axis.shrink(radius) if antialias else 1.0)
            result = axis.blend(
                result, [(p, w * axis.holds(p)) for p, w in taps] if exclude_outside else taps
            )
    if blends_integers:
        result = _as_integers(result, x.dtype, truncates="linear" in mode and not antialias)
    result = cast(result, x.dtype)
    return (
        maths.where(inside, result, cast(creation.full((), extrapolation_value), x.dtype))
        if crops
        else result
    )


@op("GridSample")
def grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    space = x.shape[2:]
    grid = fit(
        widen(grid),
        (x.shape[0], *grid.shape[1:-1], len(space)),
        f"the grid {grid.shape} does not fit {x.shape}",
    )
    padding = chosen("padding_mode", padding_mode, {name: name for name in ("zeros", "border", "reflection")})
    layout, radius = Grid(padding, bool(align_corners)), chosen("mode", mode, {**_RADII, "nearest": None})
    coordinates = layout.coordinates(grid, space)
    return layout.sample(
        x, [*map(layout.padded, coordinates, space)] if radius == LINEAR else coordinates, radius
    )
