"""Resizing signals, images and volumes, with PyTorch's arguments. Each axis is resized in turn."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import TYPE_CHECKING, Any

from graphc.errors import ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.structured import GATHER
from graphc.symbolic import Size, ceil_div, largest
from graphc.tensors import maths, pooling, shapes
from graphc.tensors.creation import full, iota
from graphc.tensors.operands import Operand, apply, as_float, as_size, as_tensor, cast, require, widen
from graphc.tensors.sampling import CUBIC, LINEAR, filter_weight, taps

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

_OP = "interpolate"
_RANKS_OF_FILTERS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", *_RANKS_OF_FILTERS, "area")
_LARGEST_DENOMINATOR = 10**6


def _step(old: Size, new: Size, factor: float | None, align_corners: bool, dtype: DType) -> Tensor:
    """How many old pixels lie between two new ones."""
    if factor and not align_corners:
        return full((), 1 / factor, dtype)
    top, bottom = old - align_corners, new - align_corners
    return maths.where(full((), bottom, dtypes.int64) > 0, full((), top, dtype) / bottom, 0)


def _unless_copied(step: Tensor, old: Size, new: Size) -> Tensor:
    """A factor too near 1 to change the size is ignored."""
    return maths.where(full((), new - old, dtypes.int64) == 0, 1, step)


def _pixels(x: Tensor, axis: int, at: Tensor) -> Tensor:
    return apply(GATHER, x, cast(at, dtypes.int64).clip(0, x.shape[axis] - 1), axis=axis)


def _nearest(x: Tensor, axis: int, new: Size, factor: float | None, is_centred: bool) -> Tensor:
    old = x.shape[axis]
    if factor is not None and factor == int(factor):
        return shapes.repeat(x, int(factor), axis)
    if factor is None and isinstance(old, int) and new % old == 0:
        return shapes.repeat(x, new // old, axis)
    if factor is not None and 1 / factor in (2, 4, 8) and isinstance(old, int):  # whose steps are exact
        step = round(1 / factor)
        starts, steps = shapes.replaced((0,) * x.ndim, axis, step // 2 * is_centred), [1] * x.ndim
        steps[axis] = step
        return shapes.region(x, starts, tuple(steps), shapes.replaced(x.shape, axis, new))
    # In float32, as PyTorch works: the last bit can decide which pixel is nearest.
    at = cast(iota(new), dtypes.float32) + 0.5 * is_centred
    return _pixels(x, axis, at * _step(old, new, factor, False, at.dtype))


def _filtered(
    x: Tensor, axis: int, new: Size, factor: float | None, radius: int, align_corners: bool
) -> Tensor:
    old, at = x.shape[axis], cast(iota(new), x.dtype)
    step = _step(old, new, factor, align_corners, x.dtype)
    step = _unless_copied(step, old, new) if radius == LINEAR else step
    at = at * step if align_corners else (at + 0.5) * step - 0.5
    along = (new,) + (1,) * (x.ndim - axis - 1)
    terms = (_pixels(x, axis, pixel) * weight.reshape(along) for pixel, weight in taps(at, radius))
    return functools.reduce(maths.add, terms)


def antialiased(
    x: Tensor, axis: int, new: Size, factor: float | None, radius: int, align_corners: bool
) -> Tensor:
    """With a filter that widens as the axis shrinks. `x` is float32 or wider."""
    old = x.shape[axis]
    if new == old:
        return x
    step = _step(old, new, factor, align_corners, x.dtype)
    widest: Size
    if factor and not align_corners:
        step, widest = _unless_copied(step, old, new), math.ceil(1 / factor)
    else:
        widest = largest(ceil_div(old - align_corners, largest(new - align_corners, 1)), 1)
    centres, width = (cast(iota(new), x.dtype)[:, None] + 0.5) * step, maths.maximum(step, 1)
    first, end = (cast(centres + side * radius * width + 0.5, dtypes.int64) for side in (-1, 1))
    pixels = maths.maximum(first, 0) + iota(2 * radius * widest + 1)
    pixels = maths.where((pixels < end) & (pixels < old), pixels, -1)
    weights = maths.where(pixels < 0, 0, filter_weight(abs((pixels - centres + 0.5) / width), radius, -0.5))
    total = weights.sum(-1, keepdims=True)
    taken = apply(GATHER, x.moveaxis(axis, -1), pixels, axis=x.ndim - 1)
    return (taken * (weights / maths.where(total == 0, 1, total))).sum(-1).moveaxis(-1, axis)


def _for_each_axis(value: Any, x: Tensor, name: str) -> list[Any]:
    items = list(value) if isinstance(value, list | tuple) else [value] * (x.ndim - 2)
    if len(items) != x.ndim - 2:
        raise ShapeError(f"{_OP}: {name} {value} does not fit the axes of {x.shape} after the channels")
    return items


def _scaled(size: Size, factor: float) -> Size:
    if not isinstance(factor, Real) or not 0 < factor < math.inf:
        raise ShapeError(f"{_OP}: scale_factor must be a positive number, not {factor!r}")
    if isinstance(size, int):
        return math.floor(size * float(factor))
    ratio = Fraction(float(factor)).limit_denominator(_LARGEST_DENOMINATOR)
    return size * ratio.numerator // ratio.denominator


def _check_mode(x: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if mode not in _MODES:
        raise UsageError(f"{_OP}: mode is one of {', '.join(_MODES)}; not {mode!r}")
    if align_corners is not None and mode not in _RANKS_OF_FILTERS:
        raise UsageError(f"{_OP}: align_corners goes with {', '.join(_RANKS_OF_FILTERS)}; not with {mode!r}")
    if antialias and _RANKS_OF_FILTERS.get(mode) != 2:
        raise UsageError(f"{_OP}: antialias goes with bilinear and bicubic; not with {mode!r}")
    ranks = [_RANKS_OF_FILTERS[mode] + 2] if mode in _RANKS_OF_FILTERS else [3, 4, 5]
    if x.ndim not in ranks:
        raise ShapeError(f"{_OP}: mode {mode!r} takes {' or '.join(map(str, ranks))} axes, not {x.shape}")


def interpolate(
    x: Operand,
    size: Size | Sequence[Size] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`[n, channels, space...]` with its space resized to `size`, which may hold dims, or by `scale_factor`.

    The modes are nearest, nearest-exact, linear, bilinear, bicubic, trilinear and area.
    """
    x = as_tensor(x, _OP)
    _check_mode(x, mode, align_corners, antialias)
    if (size is None) == (scale_factor is None):
        raise UsageError(f"{_OP}: it takes either size or scale_factor")
    factors = _for_each_axis(scale_factor, x, "scale_factor")
    if size is None:
        sizes = list(map(_scaled, x.shape[2:], factors))
    else:
        sizes = [as_size(new, _OP) for new in _for_each_axis(size, x, "size")]
    for length in (*x.shape[2:], *sizes):
        x = require(x, 1, "<=", length, f"{_OP}: {x.shape[2:]} to {tuple(sizes)} has an empty axis")
    is_nearest = mode.startswith("nearest")
    x = x if is_nearest else as_float(x, _OP)
    if mode == "area":
        return pooling.adapted(x, sizes, is_mean=True)
    result, radius = x if is_nearest else widen(x), CUBIC if mode == "bicubic" else LINEAR
    for axis, (new, given) in enumerate(zip(sizes, factors), 2):
        factor = None if given is None or recompute_scale_factor else float(given)
        if new == x.shape[axis] and factor in (None, 1):
            continue
        if is_nearest:
            result = _nearest(result, axis, new, factor, mode == "nearest-exact")
        else:
            resized = antialiased if antialias else _filtered
            result = resized(result, axis, new, factor, radius, bool(align_corners))
    return cast(result, x.dtype)
