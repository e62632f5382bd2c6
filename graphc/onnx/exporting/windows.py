"""Finding convolutions and pools again, which a graph holds as windows under a product or a reduction."""

from __future__ import annotations

from typing import Any, NamedTuple

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.node import Node
from graphc.ir.sources import Source, value_of
from graphc.ir.structured import MATMUL, MAX, SUM
from graphc.ir.views import BROADCAST, RESHAPE, TRANSPOSE, WINDOW
from graphc.ir.windows import paddings
from graphc.onnx.exporting.builder import Value
from graphc.onnx.exporting.layers import is_single
from graphc.onnx.exporting.reductions import with_nan
from graphc.onnx.exporting.translation import Translation, exports
from graphc.passes.engine import rule, rules_in
from graphc.symbolic import Shape, at_most, equal, product
from graphc.tensors import Tensor, shapes
from graphc.tensors.activations import RELU
from graphc.tensors.operands import cast, wrap

# Their attributes are ONNX's. A convolution's inputs are the image, the filters and perhaps a bias.
CONV, MAX_POOL, AVERAGE_POOL = Source("Conv"), Source("MaxPool"), Source("AveragePool")


class _Windows(NamedTuple):
    image: Tensor
    taps: Shape
    counts: Shape
    placement: dict[str, tuple[int, ...]]


def _unpadded(x: Node, axis: int, fill: float) -> tuple[Node, int, int]:
    found = next(paddings(x, lambda part: value_of(part) == fill), None)
    if found and found.axis == axis and isinstance(found.before, int) and isinstance(found.after, int):
        return found.inside, found.before, found.after
    return x, 0, 0


def _windows_of(patches: Node, rank: int, fill: float, is_pool: bool = False) -> _Windows | None:
    """If `patches` is all the windows over the last `rank` axes of an image."""
    views, image, first = list[Node](), patches, len(patches.shape) - 2 * rank
    for axis in reversed(range(first, first + rank)):
        if image.op is not WINDOW or image["axis"] != axis:
            return None
        views.insert(0, image)
        (image,) = image.inputs
    pads: list[tuple[int, int]] = []
    for view in reversed(views):
        axis, reach = view["axis"], (view["size"] - 1) * view["dilation"] + 1
        if not equal(view["count"], (view.inputs[0].shape[axis] - reach) // view["step"] + 1):
            return None
        inner, before, after = _unpadded(image, axis, fill)
        # A pool takes neither a window of padding alone, nor an empty image.
        is_filled = at_most(1, inner.shape[axis]) or at_most(before + after + 1, reach)
        if is_pool and not (is_filled and at_most(max(before, after) + 1, view["size"])):
            inner, before, after = image, 0, 0
        image = inner
        pads.insert(0, (before, after))
    taps, counts, steps, gaps = (
        tuple(x[name] for x in views) for name in ("size", "count", "step", "dilation")
    )
    if not views or 0 in taps:
        return None
    placement = {"strides": steps, "dilations": gaps, "pads": sum(zip(*pads), ())}
    if all(isinstance(size, int) for size in taps):
        placement["kernel_shape"] = taps
    return _Windows(wrap(image), taps, counts, placement)


def _uncast(node: Node) -> Node:
    return node.inputs[0] if node.op is ew.CAST else node


def _channels_last(found: _Windows, filters: Tensor, groups: int) -> Tensor:
    shape = (found.image.shape[0], filters.shape[0], *found.counts)
    image = cast(found.image, filters.dtype).node
    result = CONV(image, filters.node, shape=shape, dtype=filters.dtype, group=groups, **found.placement)
    return shapes.moveaxis(wrap(result), 1, -1)


@rule(MATMUL)
def recognise_convolution(node: Node) -> Node | None:
    """The views around the result undo those that `correlate` adds, and so they all vanish."""
    left, rank = _uncast(node.inputs[0]), node["inner"] - 1
    if not is_single(node) or left.op is not TRANSPOSE or (grouped := left.inputs[0]).op is not RESHAPE:
        return None
    patches, right = grouped.inputs[0], wrap(node.inputs[1])
    if (node["batch"], right.ndim, left["axes"]) != (1, rank + 3, (1, 0, *range(3, 2 * rank + 3), 2)):
        return None
    groups, depth, width = right.shape[0], right.shape[-2], right.shape[-1]
    found = _windows_of(patches, rank, 0)
    if not found or not isinstance(groups, int) or not groups or found.image.ndim != rank + 2:
        return None
    if grouped.shape != shapes.replaced(patches.shape, 1, groups, depth):
        return None
    filters = shapes.flatten(shapes.moveaxis(right, (-2, -1), (2, 1)), 0, 1)
    result = _channels_last(found, filters, groups)
    return shapes.moveaxis(result.reshape(*result.shape[:-1], groups, width), -2, 0).node


@rule(SUM)
def recognise_depthwise_convolution(node: Node) -> Node | None:
    """The sum over the taps of `[n, positions..., taps..., channels]` times `[taps..., channels]`."""
    (terms,), rank = node.inputs, len(node["axes"])
    if (
        terms.op is not ew.MULTIPLY
        or not is_single(node)
        or node["axes"] != (*range(rank + 1, 2 * rank + 1),)
    ):
        return None
    left, right = _uncast(terms.inputs[0]), terms.inputs[1]
    if (
        left.op is not TRANSPOSE
        or left["axes"] != (0, *range(2, 2 * rank + 2), 1)
        or right.op is not BROADCAST
    ):
        return None
    found, taps, channels = _windows_of(left.inputs[0], rank, 0), wrap(right.inputs[0]), terms.shape[-1]
    if not found or not isinstance(channels, int) or not channels or taps.shape != (*found.taps, channels):
        return None
    return _channels_last(found, shapes.expand_dims(shapes.moveaxis(taps, -1, 0), 1), channels).node


def _is_moved_convolution(node: Node) -> bool:
    return node.op is TRANSPOSE and node.inputs[0].op is CONV and node["axes"][-1] == 1


@rule(ew.ADD)
def take_in_bias(node: Node) -> Node | None:
    """One value for each filter."""
    moved, spread = node.inputs
    if not _is_moved_convolution(moved) or spread.op is not BROADCAST:
        return None
    (conv,), (bias,) = moved.inputs, spread.inputs
    if len(conv.inputs) > 2 or bias.shape != node.shape[-1:]:
        return None
    return moved.with_inputs((CONV(*conv.inputs, bias, **conv.attributes),))


@rule(ew.CAST)
def cast_with_channels_first(node: Node) -> Node | None:
    """So that the transposes on its two sides meet."""
    (moved,) = node.inputs
    if not _is_moved_convolution(moved):
        return None
    return TRANSPOSE(ew.CAST(moved.inputs[0], dtype=node.dtype), axes=moved["axes"])


@rule(MAX, SUM)
def recognise_pool(node: Node) -> Node | None:
    """ONNX's pools take a batch of images, each with at least one channel."""
    (patches,), rank = node.inputs, len(node["axes"])
    if not is_single(node) or node["axes"] != (*range(len(node.shape), len(patches.shape)),):
        return None
    found = _windows_of(patches, rank, 0 if node.op is SUM else dtypes.limits(node.dtype)[0], is_pool=True)
    if not found or rank > 3 or "kernel_shape" not in found.placement:
        return None
    leading = found.image.shape[:-rank]
    leading = leading if len(leading) == 2 and at_most(1, leading[1]) else (product(leading), 1)
    images = cast(found.image, dtypes.float32).reshape(leading + found.image.shape[-rank:])
    pool = MAX_POOL if node.op is MAX else AVERAGE_POOL
    result = wrap(pool(images.node, shape=leading + found.counts, dtype=dtypes.float32, **found.placement))
    return (
        cast(result if node.op is MAX else result * product(found.taps), node.dtype).reshape(node.shape).node
    )


@rule(ew.DIVIDE, ew.MULTIPLY)
def keep_average(node: Node) -> Node | None:
    """An average, times its count and over it again."""
    total, factor = node.inputs[0], value_of(node.inputs[1])
    if total.op is not ew.MULTIPLY or total.inputs[0].op is not AVERAGE_POOL:
        return None
    count = product(total.inputs[0]["kernel_shape"])
    undoes = value_of(total.inputs[1]) == count and factor == (count if node.op is ew.DIVIDE else 1 / count)
    return total.inputs[0] if undoes else None


RULES = rules_in(list(globals().values()))


def _placement(node: Node) -> dict[str, Any]:
    return {name: value for name, value in node.attributes.items() if name not in ("shape", "dtype")}


@exports(CONV)
def _convolution(t: Translation, node: Node) -> Value:
    image, *others = map(t.full, node.inputs)
    return image.op("Conv", *(x.widened() for x in others), **_placement(node))


@exports(AVERAGE_POOL, MAX_POOL)
def _pool(t: Translation, node: Node) -> Value:
    def averaged(images: Value) -> Value:
        return images.op("AveragePool", count_include_pad=1, **_placement(node))

    (source,), x = node.inputs, t.full(node.inputs[0])
    if node.op is AVERAGE_POOL:
        return averaged(x)
    return with_nan(x.op("MaxPool", **_placement(node)), x if source.op is RELU else abs(x), averaged)
