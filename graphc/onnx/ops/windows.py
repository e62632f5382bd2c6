"""Convolution and pooling, over any number of axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphc.errors import ShapeError
from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.structured import MAX
from graphc.onnx import folding
from graphc.onnx.ops.shapes import along, pad_axis
from graphc.onnx.registry import Call, chosen, op, ops
from graphc.symbolic import Shape, Size, at_most, ceil_div, largest, product, smallest
from graphc.tensors import Tensor, convolution, creation, maths, shapes
from graphc.tensors.operands import cast, fit, widen
from graphc.tensors.reductions import reduce

Ints = Sequence[int] | None
PLACEMENT = ("kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode")


class Windows:
    """Where the windows over some axes stand, from the attributes that these ops share."""

    def __init__(
        self,
        space: Shape,
        kernel_shape: Sequence[Size],
        strides: Ints = None,
        dilations: Ints = None,
        pads: Ints = None,
        auto_pad: str = "NOTSET",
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
        odd_first = chosen(
            "auto_pad", auto_pad, {"NOTSET": None, "": None, "VALID": None, "SAME_UPPER": 0, "SAME_LOWER": 1}
        )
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
        starts = creation.iota(count) * self.steps[axis] + (self.skips[axis] - self.margins[axis][0])
        return starts[:, None] + creation.iota(self.taps[axis]) * self.gaps[axis]


@op("Conv", also=PLACEMENT)
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int, **placement: Any
) -> Tensor:
    complaint = f"the weight {weight.shape} in {group} groups does not fit the input {x.shape}"
    x = fit(x, shapes.replaced(x.shape, 1, weight.shape[1] * group), complaint)
    placement["kernel_shape"] = weight.shape[2:]
    where = Windows(x.shape[2:], **placement, is_convolution=True)
    result = convolution.correlate(where.of(x, 0), weight, group)
    return cast(result if bias is None else result + bias, x.dtype).moveaxis(-1, 1)


def _spread(x: Tensor, axis: int, step: int) -> Tensor:
    """`x` with `step - 1` zeros between neighbours along an axis."""
    padded = pad_axis(x.expand_dims(axis + 1), axis + 1, 0, step - 1).flatten(axis, axis + 1)
    return shapes.narrow(padded, axis, 0, (x.shape[axis] - 1) * step + 1) if step > 1 else x


def _transposed(x: Tensor, weight: Tensor, group: int, where: Windows) -> Tensor:
    """The whole result, before any of it is cropped."""
    if len(where.space) == 1:
        flat = Windows((1, *where.space), (1, *where.taps), (1, *where.steps), (1, *where.gaps))
        return _transposed(x[:, :, None], weight[:, :, None], group, flat)[:, :, 0]
    if len(where.space) == 2:
        return convolution.conv_transpose2d(x, weight, None, where.steps, groups=group, dilation=where.gaps)
    for axis, step in enumerate(where.steps, 2):
        x = _spread(x, axis, step)
    grouped = weight.reshape(shapes.replaced(weight.shape, 0, group, weight.shape[0] // group))
    flipped = grouped.swapaxes(1, 2).flatten(0, 1).flip(where.axes)
    pads = [reach - 1 for reach in where.reaches] * 2
    return convolve(x, flipped, group=group, dilations=where.gaps, pads=pads)


@op("ConvTranspose", also=PLACEMENT)
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: str,
    output_padding: Ints,
    output_shape: Ints,
    **placement: Any,
) -> Tensor:
    placement["kernel_shape"] = weight.shape[2:]
    where = Windows(x.shape[2:], **placement)
    result = _transposed(x, weight, group, where)
    for at, (before, after) in enumerate(where.padding):
        axis, have = at + 2, result.shape[at + 2]
        whole = have + (output_padding[at] if output_padding else 0)
        wanted = whole - before - after
        if output_shape or auto_pad.startswith("SAME"):
            same = smallest(where.space[at] * where.steps[at], whole)
            wanted = output_shape[at - len(where.space)] if output_shape else same
            before = (largest(whole - wanted, 0) + (auto_pad != "SAME_UPPER")) // 2
        if not at_most(before + wanted, have):
            result = pad_axis(result, axis, 0, largest(before + wanted - have, 0))
        result = shapes.narrow(result, axis, before, wanted)
    return result if bias is None else result + along(bias, 1, x.ndim)


def _outer(parts: Sequence[Tensor], combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """One `[count, taps]` for each axis, as `[counts..., taps...]`."""
    rank = len(parts)
    spread = (
        part.expand_dims([n for n in range(2 * rank) if n not in (at, rank + at)])
        for at, part in enumerate(parts)
    )
    return functools.reduce(combine, spread)


def _flat_places(where: Windows, counts: Shape, column_major: bool = False) -> tuple[Tensor, Tensor]:
    """For each tap of each window: its offset in one image, and whether it lies inside."""
    places = [where.places(axis, count) for axis, count in enumerate(counts)]
    strides = [
        product(where.space[:at] if column_major else where.space[at + 1 :]) for at in range(len(places))
    ]
    offsets = _outer([at * stride for at, stride in zip(places, strides)], maths.add)
    return offsets, _outer(
        [(at >= 0) & (at < size) for at, size in zip(places, where.space)], maths.bitwise_and
    )


@op("MaxPool", also=PLACEMENT)
def max_pool(x: Tensor, *, storage_order: int = 0, call: Call, **placement: Any) -> tuple[Tensor, ...]:
    where = Windows(x.shape[2:], **placement)
    windows = where.of(x, dtypes.limits(x.dtype)[0])
    top = reduce(MAX, windows, where.axes, False)
    if not call.uses(1):
        return (top,)
    offsets, inside = _flat_places(where, top.shape[2:], bool(storage_order))
    is_top = inside & ((windows == top.expand_dims(where.axes)) | (windows != windows))
    taps = is_top.flatten(x.ndim).argmax(-1, keepdims=True)
    within = offsets.flatten(x.ndim - 2)[None, None].take_along_axis(taps)[..., 0]
    images = creation.iota(product(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(where.space))
    return top, images * product(where.space) + within


@op("AveragePool", also=PLACEMENT)
def average_pool(x: Tensor, *, count_include_pad: int, **placement: Any) -> Tensor:
    where = Windows(x.shape[2:], **placement)
    totals = where.of(widen(x), 0).sum(where.axes)
    counts: Any = 1
    for at, (size, padding, margins) in enumerate(zip(where.space, where.padding, where.margins)):
        before, after = padding if count_include_pad else (0, 0)
        if count_include_pad and where.gaps[at] > 1 and not at_most(margins[1], after):
            # ONNX's node test counts the taps beyond the padding, and ONNX Runtime does not.
            raise UnsupportedError(
                "runtimes disagree on how to count a dilated window that overhangs the padding"
            )
        places = where.places(at, totals.shape[at + 2])
        counted = along(((places >= -before) & (places < size + after)).sum(-1), at + 2, x.ndim)
        if where.gaps[at] > 1:  # all its taps may miss the input
            counted = maths.maximum(counted, 1)
        counts *= where.taps[at] if margins == (before, after) else folding.folded(counted)
    return cast(totals / counts, x.dtype)


@op("LpPool", also=PLACEMENT)
def lp_pool(x: Tensor, *, p: int, **placement: Any) -> Tensor:
    where = Windows(x.shape[2:], **placement)
    return cast(where.of(abs(widen(x)) ** p, 0).sum(where.axes) ** (1 / p), x.dtype)


ops(
    {
        "GlobalAveragePool": lambda x: x.mean(range(2, x.ndim), keepdims=True),
        "GlobalMaxPool": lambda x: x.max(range(2, x.ndim), keepdims=True),
        "GlobalLpPool": lambda x, *, p: cast(
            (abs(widen(x)) ** p).sum(range(2, x.ndim), keepdims=True) ** (1 / p), x.dtype
        ),
    }
)


@op("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Ints,
    pads: Ints,
) -> Tensor:
    where = Windows(x.shape[2:], kernel_shape, strides, None, pads)
    sides = zip(where.space, where.steps, where.taps, where.padding)
    natural = (
        *x.shape[:2],
        *((size - 1) * step + taps - sum(margins) for size, step, taps, margins in sides),
    )
    wanted = folding.sizes(shape, "shape") or natural
    return creation.zeros(product(wanted), x.dtype).at[indices].set(x).reshape(wanted)


@op("Col2Im")
def add_up_windows(
    columns: Tensor, image_shape: Tensor, block_shape: Tensor, *, strides: Ints, pads: Ints, dilations: Ints
) -> Tensor:
    space, taps = (
        tuple(folding.sizes(image_shape, "image's shape")),
        folding.sizes(block_shape, "block's shape"),
    )
    where = Windows(space, taps, strides, dilations, pads)
    offsets, inside = _flat_places(where, where.of(creation.zeros(space), 0).shape[: len(space)])
    leading = columns.shape[0], columns.shape[1] // product(taps)
    terms = columns.reshape(*leading, product(taps), columns.shape[2]).mT.reshape(*leading, *offsets.shape)
    images = creation.zeros((*leading, product(space)), columns.dtype)
    return images.at[:, :, offsets * inside].add(maths.where(inside, terms, False)).reshape(*leading, *space)
