"""Pools over the last one, two or three axes, with PyTorch's arguments: windows under a fold."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from graphc.errors import ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.structured import GATHER, MAX
from graphc.symbolic import Size, ceil_div, product
from graphc.tensors import maths, shapes
from graphc.tensors.convolution import PerAxis, per_axis
from graphc.tensors.creation import iota
from graphc.tensors.operands import Operand, apply, as_float, as_size, as_tensor, cast, require, widen
from graphc.tensors.reductions import reduce
from graphc.tensors.windows import Windows

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

OutputSize: TypeAlias = "Size | Sequence[Size | None] | None"

_FEW_BINS, _LONG_BIN = 9, 32
_SPACE = {1: "length", 2: "height, width", 3: "depth, height, width"}


def _check_rank(x: Tensor, rank: int, op: str) -> None:
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(f"{op}: the input is [n, channels, {_SPACE[rank]}], not {x.shape}")


def _placed(
    op: str,
    rank: int,
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> Windows:
    _check_rank(x, rank, op)
    taps = per_axis(kernel_size, rank, op, "kernel_size")
    steps = per_axis(kernel_size if stride is None else stride, rank, op, "stride")
    gaps, widths = per_axis(dilation, rank, op, "dilation"), per_axis(padding, rank, op, "padding", lowest=0)
    if any(2 * width > (size - 1) * gap + 1 for width, size, gap in zip(widths, taps, gaps)):
        raise ShapeError(f"{op}: padding {padding} is more than half the window {kernel_size}")
    return Windows(x.shape[-rank:], taps, steps, gaps, widths * 2, ceil_mode=ceil_mode)


def max_pool(
    rank: int,
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> Tensor:
    op = f"max_pool{rank}d"
    x = as_tensor(x, op)
    where = _placed(op, rank, x, kernel_size, stride, padding, dilation, ceil_mode)
    return reduce(MAX, where.of(x, dtypes.limits(x.dtype)[0], op), where.axes, False)


def window_means(x: Tensor, where: Windows, count_include_pad: bool, divisor: int | None, op: str) -> Tensor:
    """Of windows without a dilation."""
    totals = where.of(widen(x), 0, op).sum(where.axes)
    counted = where.padding if count_include_pad else [(0, 0)] * len(where.axes)
    if divisor or where.margins == counted:
        return cast(totals / (divisor or product(where.taps)), x.dtype)
    counts = []
    for at in where.axes:
        starts, (before, after) = iota(totals.shape[at]) * where.steps[at] - where.padding[at][0], counted[at]
        stops = maths.minimum(starts + where.taps[at], where.space[at] + after)
        counts.append(stops - maths.maximum(starts, -before))
    return cast(totals / functools.reduce(lambda outer, inner: outer[..., None] * inner, counts), x.dtype)


def avg_pool(
    rank: int,
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Tensor:
    op = f"avg_pool{rank}d"
    if divisor_override == 0:
        raise UsageError(f"{op}: divisor_override cannot be 0")
    x = as_float(x, op)
    where = _placed(op, rank, x, kernel_size, stride, padding, 1, ceil_mode)
    return window_means(x, where, count_include_pad, divisor_override, op)


def _binned(x: Tensor, axis: int, bins: Size, is_mean: bool) -> Tensor:
    """A fold of `bins` stretches that cover `axis`. They overlap where the size does not divide."""
    size = x.shape[axis]
    if size % bins == 0:
        x = x.reshape(shapes.replaced(x.shape, axis, bins, size // bins))
        return x.mean(axis + 1) if is_mean else reduce(MAX, x, axis + 1, False)
    if (
        axis == x.ndim - 1
        and bins in range(_FEW_BINS)
        and isinstance(size, int)
        and size >= _LONG_BIN * int(bins)
    ):
        # Slices are read in vectors, and their gradients need no scatter.
        parts = [x[..., at * size // bins : ceil_div((at + 1) * size, bins)] for at in range(int(bins))]
        return shapes.stack(
            [part.mean(-1) if is_mean else reduce(MAX, part, -1, False) for part in parts], -1
        )
    at = iota(bins)[:, None]
    starts, stops = at * size // bins, ((at + 1) * size + (bins - 1)) // bins
    places = starts + iota(ceil_div(size, bins) + 1)
    taken, after = apply(GATHER, x, maths.minimum(places, stops - 1), axis=axis), (1,) * (x.ndim - axis - 1)
    is_inside = (places < stops).reshape(places.shape + after)
    taken = maths.where(is_inside, taken, 0 if is_mean else dtypes.limits(x.dtype)[0])
    if not is_mean:
        return reduce(MAX, taken, axis + 1, False)
    return taken.sum(axis + 1) / (stops - starts).reshape(bins, *after)


def adapted(x: Tensor, sizes: Sequence[Size], *, is_mean: bool) -> Tensor:
    """The last axes pooled to `sizes`, each in turn: the window of one result is a box."""
    result = widen(x) if is_mean else x
    for axis, bins in enumerate(sizes, x.ndim - len(sizes)):
        result = result if bins == x.shape[axis] else _binned(result, axis, bins, is_mean)
    return cast(result, x.dtype)


def output_sizes(output_size: OutputSize, rank: int, op: str) -> list[Size | None]:
    given = output_size if isinstance(output_size, list | tuple) else [output_size] * rank
    sizes = [None if size is None else as_size(size, op) for size in given]
    if len(sizes) != rank or any(isinstance(size, int) and size < 1 for size in sizes):
        raise ShapeError(f"{op}: output_size must be one or {rank} sizes from 1 up, not {output_size}")
    return sizes


def adaptive_pool(rank: int, x: Operand, output_size: OutputSize, *, is_mean: bool) -> Tensor:
    op = f"adaptive_{'avg' if is_mean else 'max'}_pool{rank}d"
    x = as_float(x, op) if is_mean else as_tensor(x, op)
    _check_rank(x, rank, op)
    space = x.shape[-rank:]
    sizes = [old if new is None else new for old, new in zip(space, output_sizes(output_size, rank, op))]
    for size in (*space, *sizes):
        x = require(
            x, 1, "<=", size, f"{op}: neither the input {x.shape} nor the output may have an empty axis"
        )
    if set(sizes) != {1}:
        return adapted(x, sizes, is_mean=is_mean)
    axes = range(-rank, 0)
    return cast(widen(x).mean(axes, keepdims=True), x.dtype) if is_mean else reduce(MAX, x, axes, True)


def max_pool1d(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value of each window of `[n, channels, length]`."""
    return max_pool(1, x, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value of each window of `[n, channels, height, width]`."""
    return max_pool(2, x, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value of each window of `[n, channels, depth, height, width]`."""
    return max_pool(3, x, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of `[n, channels, length]`."""
    return avg_pool(1, x, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of `[n, channels, height, width]`."""
    return avg_pool(2, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of `[n, channels, depth, height, width]`."""
    return avg_pool(3, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
