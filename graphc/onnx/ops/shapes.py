"""Ops that make constants, read shapes, or move elements about."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np
from onnx import TensorProto

from graphc.errors import ShapeError
from graphc.ir import dtypes
from graphc.ir.structured import GATHER
from graphc.ir.views import RESHAPE, TRANSPOSE
from graphc.onnx import data_sizes, folding
from graphc.onnx.folding import Given
from graphc.onnx.narrow import Narrow, narrowed
from graphc.onnx.reading import dtype_or
from graphc.onnx.registry import Call, chosen, op, ops
from graphc.symbolic import Dim, Size, at_most, ceil_div, largest, product, smallest
from graphc.tensors import Tensor, creation, maths, shapes
from graphc.tensors.broadcasting import dims_stretch
from graphc.tensors.operands import (
    apply,
    as_axes,
    as_axis,
    as_tensor,
    cast,
    common_shape,
    fit,
    require,
    widen,
    wrap,
)

# Exporters write "to the end" as the largest int32 or int64.
_FAR = 2**31 - 1

ops(
    {
        "Identity": lambda x: x,
        "Shape": lambda x, *, start=0, end=None: folding.from_sizes(x.shape[start:end]),
        "Size": lambda x: folding.from_sizes([x.size])[0],
        "Transpose": lambda x, *, perm: shapes.transpose(x, perm),
        "Concat": lambda *parts, axis: shapes.concat(parts, axis),
        "Unsqueeze": lambda x, axes: shapes.expand_dims(x, folding.numbers(axes, "list of axes")),
        "Tile": lambda x, repeats: shapes.tile(x, data_sizes.sizes(repeats, "Tile")),
    }
)


@op("Constant")
def constant(
    *,
    value: Tensor | None,
    sparse_value: Tensor | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
    call: Call,
) -> Tensor:
    if value_string is not None:
        return narrowed(call.strings([value_string])[0], TensorProto.STRING)
    if value_strings is not None:
        return call.strings(value_strings)
    for tensor in (value, sparse_value):
        if tensor is not None:
            return tensor
    if value_int is not None or value_ints is not None:
        return folding.literal(np.array(value_ints if value_int is None else value_int, dtypes.int64))
    if value_float is None and value_floats is None:
        raise ShapeError("it has no value")
    return folding.literal(np.array(value_floats if value_float is None else value_float, dtypes.float32))


@op("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None) -> Tensor:
    fill = 0.0 if value is None else folding.folded(value.reshape(()))
    result = creation.full(data_sizes.sizes(shape, "ConstantOfShape"), fill)
    return narrowed(result, value.element_type) if isinstance(value, Narrow) else result


def _counted(first: Any, stop: Any, step: Any, caller: str) -> Tensor:
    """A range of integers, of whose bounds some are tensors."""
    count = maths.maximum(-((first - stop) // step), 0)
    return maths.add(first, creation.iota(data_sizes.size(count, caller)) * step)


@op("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    if not dtypes.is_float(start.dtype):
        bounds = [x for bound in (start, limit, delta) for x in data_sizes.elements(bound, "Range")]
        first, stop, step = bounds
        if not any(isinstance(bound, Tensor) for bound in bounds):
            return creation.arange(first, stop, step, start.dtype)
        return cast(_counted(first, stop, step, "Range"), start.dtype)
    start, limit, step_size = (widen(bound.reshape(())) for bound in (start, limit, delta))
    steps = cast(((limit - start) / step_size).ceil(), dtypes.int64)
    (count,) = data_sizes.elements(steps, "Range")
    count = data_sizes.as_size(count.clip(0), "Range") if isinstance(count, Tensor) else count
    return cast(start + cast(creation.iota(largest(count, 0)), start.dtype) * step_size, delta.dtype)


@op("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None, k: int) -> Tensor:
    rows, columns = x.shape
    return creation.eye(rows, columns, k, dtype_or(dtype, x.dtype))


@op("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted: list[Any] = data_sizes.elements(shape, "Reshape")
    for at, size in enumerate(wanted):
        if isinstance(size, Tensor):
            wanted[at] = size if allowzero or at >= x.ndim else maths.where(size == 0, x.shape[at], size)
        elif size == 0 and not allowzero:
            wanted[at] = x.shape[at]
    if not any(isinstance(size, int) and size == -1 for size in wanted):  # then data may hold the -1
        whole = math.prod(wanted)
        wanted = [maths.where(n == -1, x.size // -whole, n) if isinstance(n, Tensor) else n for n in wanted]
    result = x.reshape([data_sizes.as_size(size, "Reshape") for size in wanted])
    # PyTorch's exports transpose attention's keys by merging their batch axes, and splitting them again.
    if x.node.op is TRANSPOSE and x.node["axes"] == (0, 2, 1) and (merged := x.node.inputs[0]).op is RESHAPE:
        (keys,) = merged.inputs
        if keys.shape[-2:] == merged.shape[-2:] and wrap(keys).mT.shape == result.shape:
            return wrap(keys, x.history).mT
    return result


@op("Squeeze")
def squeeze(x: Tensor, axes: Given = None) -> Tensor:
    listed = folding.numbers(axes, "list of axes")
    for size in (size for size in x.shape if not listed and not isinstance(size, int)):
        x = require(
            x, 1, "<=", abs(size - 1), f"Squeeze: without axes, {size} may be 1 only if it is an input's axis"
        )
    return x.squeeze(listed or None)


@op("Flatten")
def as_matrix(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


@op("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    wanted = data_sizes.elements(shape, "Expand")
    for axis in range(-min(x.ndim, len(wanted)), 0):
        own, size = x.shape[axis], wanted[axis]
        complaint = f"Expand: axis {x.ndim + axis} of {x.shape} does not broadcast with the size asked for"
        if own != 1 and isinstance(size, Tensor):
            wanted[axis] = size = data_sizes.size(maths.where(size == 1, own, size), "Expand")
            x = require(x, (own - 1) * (own - size), "==", 0, complaint)
            x = apply(GATHER, x, maths.minimum(creation.iota(size), own - 1), axis=x.ndim + axis)
        elif isinstance(own, Dim) and isinstance(size, Dim) and not at_most(own, 1) and not dims_stretch():
            x = require(x, (size - 1) * (size - own), "==", 0, complaint)
    return x.broadcast_to(common_shape([x.shape, tuple(data_sizes.as_size(n, "Expand") for n in wanted)]))


def _bound(position: Size, step: Size, is_start: bool) -> Size | None:
    if isinstance(position, int) and abs(position) >= _FAR:
        is_own_end = (position > 0) == (is_start == at_most(step, 0))
        return None if is_own_end else position
    return position


def _sliced_by_data(x: Tensor, axis: int, first: Any, last: Any, step: Any) -> Tensor:
    first, last, step = (as_tensor(bound, "Slice") for bound in (first, last, step))
    size, back = x.shape[axis], cast(step < 0, dtypes.int64)
    last = maths.where((step < 0) & ((last == _FAR) | (last == 2**63 - 1)), -last, last)
    first, last = (bound + maths.where(bound < 0, size, 0) for bound in (first, last))
    first, last = (
        maths.minimum(maths.maximum(n, low), size - back) for n, low in ((first, 0), (last, -back))
    )
    return apply(GATHER, x, _counted(first, last, step, "Slice"), axis=axis)


@op("Slice")
def sliced(x: Tensor, starts: Given, ends: Given, axes: Given = None, steps: Given = None) -> Tensor:
    firsts, lasts = data_sizes.elements(starts, "Slice"), data_sizes.elements(ends, "Slice")
    chosen_axes = as_axes(folding.numbers(axes, "list of axes") or range(len(firsts)), x.ndim, "Slice")
    strides = data_sizes.elements(steps, "Slice") or [1] * len(firsts)
    index = [slice(None)] * x.ndim
    for axis, first, last, step in zip(chosen_axes, firsts, lasts, strides, strict=True):
        if isinstance(first, Tensor) or isinstance(last, Tensor) or isinstance(step, Tensor):
            x = _sliced_by_data(x, axis, first, last, step)
            continue
        if at_most(step, 0) and at_most(first, -1):  # unlike NumPy, ONNX keeps such a start inside
            first = largest(first + x.shape[axis], 0)
        if at_most(step, 0) and last in (_FAR, 2**63 - 1):  # ONNX Runtime takes these as "to the end" too
            last = -last
        start = None if first == 0 and not at_most(step, 0) else _bound(first, step, True)
        index[axis] = slice(start, _bound(last, step, False), step)
    return x[tuple(index)]


def pieces(x: Tensor, axis: int, lengths: list[Size]) -> list[Tensor]:
    complaint = f"parts of the sizes {lengths} do not make up axis {axis} of {x.shape}"
    x = fit(x, shapes.replaced(x.shape, axis, sum(lengths)), complaint)
    for length in lengths:
        x = require(x, 0, "<=", length, complaint)
    return [shapes.narrow(x, axis, sum(lengths[:at]), length) for at, length in enumerate(lengths)]


@op("Split")
def split(
    x: Tensor, split: Given = None, *, axis: int, num_outputs: int | None = None, call: Call
) -> tuple[Tensor, ...]:
    axis, count = as_axis(axis, x.ndim, "Split"), len(call.outputs)
    width = ceil_div(x.shape[axis], count)
    ends = [smallest(width * at, x.shape[axis]) for at in range(count)] + [x.shape[axis]]
    lengths = data_sizes.sizes(split, "Split") or [b - a for a, b in pairwise(ends)]
    return tuple(pieces(x, axis, lengths))


def _cropped(x: Tensor, axis: int, before: Size, after: Size) -> Tensor:
    kept = x.shape[axis] + smallest(before, 0) + smallest(after, 0)
    x = require(x, 0, "<=", kept, f"Pad: negative widths take more than there is of axis {axis} of {x.shape}")
    return shapes.narrow(x, axis, largest(-before, 0), kept)


def _padded_by_data(x: Tensor, axis: int, before: Any, after: Any, fill: Any, mode: str) -> Tensor:
    """A gather, so that the new size is the only one that a run must read."""
    before, after, own = as_tensor(before, "Pad"), as_tensor(after, "Pad"), x.shape[axis]
    size = own + before + after
    if mode == "constant":
        places = creation.iota(data_sizes.size(size, "Pad")) - before
        places = maths.where((places >= 0) & (places < own), places, own)
        return apply(GATHER, shapes.pad_along(x, axis, 0, 1, fill), places, axis=axis)
    kept = own + maths.minimum(before, 0) + maths.minimum(after, 0)
    size = maths.where((kept > 0) | (size == 0), size, -1)  # there is nothing to repeat
    places, last = creation.iota(data_sizes.size(size, "Pad")) - maths.maximum(before, 0), kept - 1
    reflected = last - abs(places % maths.maximum(2 * last, 1) - last)
    places = chosen("mode", mode, {"edge": places.clip(0, last), "wrap": places % kept, "reflect": reflected})
    return apply(GATHER, x, places + maths.maximum(-before, 0), axis=axis)


@op("Pad")
def pad(x: Tensor, pads: Given, value: Any = None, axes: Given = None, *, mode: str) -> Tensor:
    widths = data_sizes.elements(pads, "Pad")
    padded = as_axes(folding.numbers(axes, "list of axes") or None, x.ndim, "Pad")
    fill = value.reshape(()) if isinstance(value, Tensor) and value.size == 1 else value
    fill = 0 if fill is None or getattr(fill, "size", 1) == 0 else fill
    for axis, before, after in zip(padded, widths[: len(padded)], widths[len(padded) :], strict=True):
        if isinstance(before, Tensor) or isinstance(after, Tensor):
            x = _padded_by_data(x, axis, before, after, fill, mode)
            continue
        margins = largest(before, 0), largest(after, 0)
        if mode == "constant":  # a negative width on one side may reach into the other side's padding
            x = _cropped(shapes.pad_along(x, axis, *margins, fill), axis, before, after)
        else:
            pairs = [margins if at == axis else (0, 0) for at in range(x.ndim)]
            x = shapes.pad(_cropped(x, axis, before, after), pairs, mode)
    return x


@op("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    offsets = creation.iota(x.shape[-1]) - creation.iota(x.shape[-2])[:, None]
    diagonal = 0 if k is None else k.reshape(())
    return x.masked_fill(offsets < diagonal if upper else offsets > diagonal, False)


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (n, depth, rows, columns), side = x.shape, blocksize
    channels = depth // side**2
    parts, order = chosen(
        "mode",
        mode,
        {
            "DCR": ((side, side, channels), (0, 3, 4, 1, 5, 2)),
            "CRD": ((channels, side, side), (0, 1, 4, 2, 5, 3)),
        },
    )
    return (
        x.reshape(n, *parts, rows, columns).permute(order).reshape(n, channels, rows * side, columns * side)
    )


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    n, channels, rows, columns = x.shape
    rows, columns = rows // blocksize, columns // blocksize
    order = chosen("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape(n, channels, rows, blocksize, columns, blocksize)
    return blocks.permute(order).reshape(n, channels * blocksize**2, rows, columns)
