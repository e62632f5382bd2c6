"""Convolution and pooling, over any number of axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.importing import windows
from graphc.importing.refusals import UnsupportedError
from graphc.importing.windows import flat_places
from graphc.ir import dtypes
from graphc.ir.elementwise import CAST, MULTIPLY, SUBTRACT
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, constant, value_of
from graphc.ir.structured import MAX
from graphc.onnx import folding
from graphc.onnx.registry import Call, chosen, op, ops
from graphc.symbolic import Shape, Size, at_most, largest, product, smallest
from graphc.tensors import Tensor, creation, maths, shapes
from graphc.tensors.operands import before_broadcast, cast, widen, wrap
from graphc.tensors.reductions import reduce
from graphc.tensors.shapes import along
from graphc.tensors.windows import Windows

Ints = Sequence[int] | None
_MOST_BYTE_PRODUCTS = 2**31 // 383**2  # whose sum fits in int32, whatever the zero points
PLACEMENT = ("kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode")


def _placed(space: Shape, auto_pad: str = "NOTSET", **placement: Any) -> Windows:
    modes = {"NOTSET": None, "": None, "VALID": None, "SAME_UPPER": 0, "SAME_LOWER": 1}
    return Windows(space, odd_first=chosen("auto_pad", auto_pad, modes), **placement)


def _steps_and_scale(x: Tensor, count: Size) -> tuple[Tensor, Tensor] | None:
    """If `x` is dequantized bytes, with one scale or `count` along its first axis: those bytes."""
    if x.node.op is not MULTIPLY or x.dtype != dtypes.float32 or x.node.inputs[0].op is not CAST:
        return None
    (steps,), scale = x.node.inputs[0].inputs, wrap(before_broadcast(x.node.inputs[1]))
    parts = map(before_broadcast, steps.inputs) if steps.op is SUBTRACT else [steps]
    if steps.dtype != dtypes.int32 or not all(map(_is_byte, parts)):
        return None
    if scale.node.op is CONSTANT:
        scale = wrap(constant(value_of(scale.node), x.dtype))
    is_by_filter = scale.shape == (count,) + (1,) * (x.ndim - 1)
    return (wrap(steps, x.history), scale.ravel()) if scale.size == 1 or is_by_filter else None


def _is_byte(node: Node) -> bool:
    if node.op is CONSTANT:
        return -128 <= value_of(node) <= 255  # type: ignore[no-any-return]
    return node.op is CAST and node.inputs[0].dtype in dtypes.BYTES


@op("Conv", also=PLACEMENT)
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int, **placement: Any
) -> Tensor:
    sides = _steps_and_scale(x, 1), _steps_and_scale(weight, weight.shape[0])
    if sides[0] and sides[1] and at_most(product(weight.shape[1:]), _MOST_BYTE_PRODUCTS):
        (steps, scale), (codes, scales) = sides[0], sides[1]
        totals = cast(convolve(steps, codes, group=group, **placement), x.dtype)
        result = totals * shapes.along(scale * scales, 1, x.ndim)
        return result if bias is None else result + shapes.along(bias, 1, x.ndim)
    placement["kernel_shape"] = weight.shape[2:]
    return windows.convolve(x, weight, bias, group, _placed(x.shape[2:], **placement, is_convolution=True))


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
    where = _placed(x.shape[2:], **placement)
    result = windows.convolve_transposed(x, weight, group, where)
    for at, (before, after) in enumerate(where.padding):
        axis, have = at + 2, result.shape[at + 2]
        whole = have + (output_padding[at] if output_padding else 0)
        wanted = whole - before - after
        if output_shape or auto_pad.startswith("SAME"):
            same = smallest(where.space[at] * where.steps[at], whole)
            wanted = output_shape[at - len(where.space)] if output_shape else same
            before = (largest(whole - wanted, 0) + (auto_pad != "SAME_UPPER")) // 2
        result = windows.cropped(result, axis, before, wanted)
    return result if bias is None else result + along(bias, 1, x.ndim)


@op("MaxPool", also=PLACEMENT)
def max_pool(x: Tensor, *, storage_order: int = 0, call: Call, **placement: Any) -> tuple[Tensor, ...]:
    where = _placed(x.shape[2:], **placement)
    patches = where.of(x, dtypes.limits(x.dtype)[0])
    top = reduce(MAX, patches, where.axes, False)
    if not call.uses(1):
        return (top,)
    offsets, inside = flat_places(where, top.shape[2:], bool(storage_order))
    is_top = inside & ((patches == top.expand_dims(where.axes)) | (patches != patches))
    taps = is_top.flatten(x.ndim).argmax(-1, keepdims=True)
    within = offsets.flatten(x.ndim - 2)[None, None].take_along_axis(taps)[..., 0]
    images = creation.iota(product(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(where.space))
    return top, images * product(where.space) + within


@op("AveragePool", also=PLACEMENT)
def average_pool(x: Tensor, *, count_include_pad: int, **placement: Any) -> Tensor:
    where = _placed(x.shape[2:], **placement)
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
    where = _placed(x.shape[2:], **placement)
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
    offsets, inside = flat_places(where, where.of(creation.zeros(space), 0).shape[: len(space)])
    leading = columns.shape[0], columns.shape[1] // product(taps)
    terms = columns.reshape(*leading, product(taps), columns.shape[2]).mT.reshape(*leading, *offsets.shape)
    images = creation.zeros((*leading, product(space)), columns.dtype)
    return images.at[:, :, offsets * inside].add(maths.where(inside, terms, False)).reshape(*leading, *space)
