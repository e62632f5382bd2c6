"""Reading an image at places that data gives: pools over boxes, and deformable convolution."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

from graphc.ir import dtypes
from graphc.ir.structured import GATHER, MAX
from graphc.onnx import data_sizes
from graphc.onnx.registry import chosen, op
from graphc.symbolic import Size, product
from graphc.tensors import Tensor, convolution, indexing, maths
from graphc.tensors.creation import full, iota
from graphc.tensors.operands import apply, broadcast, cast, fit, widen
from graphc.tensors.reductions import reduce
from graphc.tensors.shapes import along

_SAMPLES = (2, 4)  # of the axes [box, row, its sample, column, its sample, channel]


def _on_grid(x: Tensor, axis: int) -> Tensor:
    """`[box, bin, sample]` of the rows or the columns, ready to meet the other."""
    return x[:, :, :, None, None] if axis == 0 else x[:, None, None]


def _pixels(x: Tensor, images: Tensor, rows: Tensor, columns: Tensor, caller: str) -> Tensor:
    """The rows and columns are whole floats, which are held inside the image."""
    inside = (cast(at, dtypes.int64).clip(0, size - 1) for at, size in zip((rows, columns), x.shape[2:]))
    images = along(indexing.checked(images, x.shape[0], caller, wrap=False), 0, 5)
    return apply(GATHER, widen(x).moveaxis(1, -1), *broadcast(caller, images, *inside), axis=0)


def _most(counts: Tensor, caller: str) -> Size:
    return data_sizes.size(maths.maximum(reduce(MAX, cast(counts, dtypes.int64), None, False), 1), caller)


@op("RoiAlign")
def align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    """Without a `sampling_ratio`, each box takes as many samples as the largest, and ignores the spare."""
    is_mean = chosen("mode", mode, {"avg": True, "max": False})
    shift = chosen(
        "coordinate_transformation_mode",
        coordinate_transformation_mode,
        {"half_pixel": 0.5, "output_half_pixel": 0},
    )
    corners = (widen(boxes) * spatial_scale - shift)[..., None, None]
    taps, is_used = [], []
    for axis, (bins, size) in enumerate(zip((output_height, output_width), x.shape[2:])):
        start, end = corners[:, 1 - axis], corners[:, 3 - axis]
        step = (end - start if shift else maths.maximum(end - start, 1)) / bins
        count = full(step.shape, sampling_ratio, step.dtype) if sampling_ratio > 0 else step.ceil()
        samples = iota(sampling_ratio if sampling_ratio > 0 else _most(count, "RoiAlign"))
        at = start + iota(bins)[:, None] * step + (samples + 0.5) * step / maths.maximum(count, 1)
        is_near, at = _on_grid((at >= -1) & (at <= size), axis), _on_grid(at.clip(0, size - 1), axis)
        taps.append(
            [(at.floor(), (at.floor() + 1 - at) * is_near), (at.floor() + 1, (at - at.floor()) * is_near)]
        )
        is_used.append(_on_grid(samples < count, axis))
    first, *others = (
        _pixels(x, images, row, column, "RoiAlign") * (down * across)[..., None]
        for (row, down), (column, across) in itertools.product(*taps)
    )
    used = (is_used[0] & is_used[1])[..., None]
    if is_mean:
        result = maths.where(used, sum(others, first), 0).sum(_SAMPLES) / maths.maximum(used.sum(_SAMPLES), 1)
    else:  # of the weighted corners, as ONNX defines it
        for term in others:
            first = maths.maximum(first, term)
        result = _largest(first, used)
    return cast(result.moveaxis(-1, 1), x.dtype)


def _largest(values: Tensor, used: Tensor) -> Tensor:
    return maths.where(
        used.any(_SAMPLES), reduce(MAX, maths.where(used, values, -math.inf), _SAMPLES, False), 0
    )


@op("MaxRoiPool")
def pool_boxes(x: Tensor, boxes: Tensor, *, pooled_shape: list[int], spatial_scale: float) -> Tensor:
    scaled = (widen(boxes)[:, 1:] * spatial_scale)[..., None, None]
    corners, places, is_used = (abs(scaled) + 0.5).floor() * scaled.sign(), [], []
    for axis, (bins, size) in enumerate(zip(pooled_shape, x.shape[2:], strict=True)):
        start, each = corners[:, 1 - axis], iota(bins)[:, None]
        step = maths.maximum(corners[:, 3 - axis] - start + 1, 1) / bins
        low, high = (
            (start + edge).clip(0, size) for edge in ((each * step).floor(), ((each + 1) * step).ceil())
        )
        at = low + iota(_most(high - low, "MaxRoiPool"))
        places.append(_on_grid(at, axis))
        is_used.append(_on_grid(at < high, axis))
    values = _pixels(x, cast(boxes[:, 0], dtypes.int64), places[0], places[1], "MaxRoiPool")
    return cast(_largest(values, (is_used[0] & is_used[1])[..., None]).moveaxis(-1, 1), x.dtype)


@op("DeformConv", also=["kernel_shape"])
def convolve_deformed(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    strides: list[int] | None,
    dilations: list[int] | None,
    pads: list[int] | None,
    **_: Any,
) -> Tensor:
    (batch, channels, *space), taps, rank = x.shape, weight.shape[2:], x.ndim - 2
    steps, gaps, widths = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    counts = [
        (size + widths[at] + widths[rank + at] - (taps[at] - 1) * gaps[at] - 1) // steps[at] + 1
        for at, size in enumerate(space)
    ]
    offsets = fit(
        offsets,
        (batch, offset_group * product(taps) * rank, *counts),
        f"the offsets {offsets.shape} do not fit {x.shape}",
    )
    moves = widen(offsets).reshape(batch * offset_group, *taps, rank, *counts).moveaxis(1 + rank, 0)
    sides = []
    for at, (size, move) in enumerate(zip(space, moves)):
        tap, start = along(iota(taps[at]), at, 2 * rank), along(iota(counts[at]), rank + at, 2 * rank)
        place = move + (tap * gaps[at] + start * steps[at] - widths[at])
        pixels = place.floor(), place.floor() + 1
        sides.append(
            [
                (cast(p, dtypes.int64).clip(0, size - 1), (1 - abs(place - p)) * ((p >= 0) & (p < size)))
                for p in pixels
            ]
        )
    images = widen(x).reshape(batch * offset_group, channels // offset_group, *space).moveaxis(1, -1)
    own = along(iota(images.shape[0]), 0, 2 * rank + 1).broadcast_to(moves.shape[1:])
    factor = full((), 1.0) if mask is None else mask.reshape(own.shape)
    first, *others = (
        apply(GATHER, images, own, *(pixel for pixel, _ in corner), axis=0)
        * functools.reduce(maths.multiply, (share for _, share in corner), factor)[..., None]
        for corner in itertools.product(*sides)
    )
    patches = sum(others, first).moveaxis(-1, 1).reshape(batch, channels, *taps, *counts)
    patches = patches.moveaxis(tuple(range(2, 2 + rank)), tuple(range(-rank, 0)))
    result = convolution.correlate(cast(patches, x.dtype), weight, group)
    return cast(result if bias is None else result + bias, x.dtype).moveaxis(-1, 1)
