"""The gradient of a convolution's image as a convolution. Op by op, each window's gradient is stored."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from graphc.ir import dtypes
from graphc.ir.elementwise import CAST, MULTIPLY
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT
from graphc.ir.structured import MATMUL
from graphc.ir.views import BROADCAST, WINDOW, Rearrangement
from graphc.ir.windows import paddings
from graphc.symbolic import Size, nominal, product
from graphc.tensors import Tensor
from graphc.tensors.convolution import is_by_group
from graphc.tensors.operands import before_broadcast, wrap
from graphc.tensors.transposed_convolution import by_phases

_MOST_WASTE = 4


class _Convolution(NamedTuple):
    weight: Tensor  # [filters, channels / groups, taps...]
    gradient: Tensor  # [n, filters, positions...]
    groups: Size
    reads: Callable[[Node], bool]  # whether its first input is these windows, as `correlate` arranges them


def _as_product(node: Node, gradient: Tensor) -> _Convolution | None:
    left, right = node.inputs
    if node["batch"] != 1 or node["inner"] < 2 or len(right.shape) != node["inner"] + 2:
        return None
    groups, *taps, depth, filters = right.shape
    weight = wrap(right).moveaxis((-1, -2), (1, 2)).reshape(groups * filters, depth, *taps)
    planes = gradient.moveaxis((0, -1), (1, 2)).flatten(1, 2)
    return _Convolution(weight, planes, groups, lambda patches: is_by_group(left, patches))


def _as_depthwise(node: Node, gradient: Tensor) -> _Convolution | None:
    """The terms of a sum over taps: `[n, positions..., taps..., channels]`."""
    (left, right), rank = node.inputs, len(node.shape) // 2 - 1
    if rank < 1 or len(node.shape) % 2 or right.op is not BROADCAST or gradient.node.op is not BROADCAST:
        return None
    places, (*taps, channels) = node.shape[: rank + 1], node.shape[rank + 1 :]
    weight, total = wrap(right.inputs[0]), wrap(gradient.node.inputs[0])
    if set(weight.shape[: -rank - 1]) - {1} or set(total.shape[-rank - 1 : -1]) - {1}:
        return None
    weight = weight.reshape(weight.shape[-rank - 1 :]).broadcast_to((*taps, channels)).moveaxis(-1, 0)
    planes = total.broadcast_to((*places, *[1] * rank, channels)).reshape(*places, channels).moveaxis(-1, 1)
    left = left.inputs[0] if left.op is CAST else left
    return _Convolution(weight[:, None], planes, channels, lambda x: wrap(x).moveaxis(1, -1).node is left)


def image_gradient(node: Node, gradient: Tensor, sources: Container[Node]) -> tuple[Node, Tensor] | None:
    """The image and its gradient, if the node is the product of a convolution whose windows overlap."""
    if node.op not in (MATMUL, MULTIPLY) or not dtypes.is_float(node.dtype):
        return None
    image, passed = node.inputs[0], list[Node]()
    while isinstance(image.op, Rearrangement) or (image.op is CAST and node.op is MULTIPLY and not passed):
        passed, (image,) = [*passed, image], image.inputs
    if image.op is not WINDOW or not (
        found := (_as_product if node.op is MATMUL else _as_depthwise)(node, gradient)
    ):
        return None
    patches, taps, steps, gaps = image, found.weight.shape[2:], list[int](), list[int]()
    while image.op is WINDOW and image["axis"] == len(taps) + 1 - len(gaps):
        steps, gaps = [image["step"], *steps], [image["dilation"], *gaps]
        passed, (image,) = [*passed, image], image.inputs
    is_fixed = all(isinstance(size, int) and size for size in (*taps, found.groups))
    if not is_fixed or (len(gaps), len(image.shape)) != (len(taps), len(taps) + 2):
        return None
    if all(int(size) <= step for size, step in zip(taps, steps)) or not found.reads(patches):
        return None
    # Where the filter is nearly as large as the image, most products would be of padding.
    if nominal(product(image.shape[2:])) > _MOST_WASTE * nominal(
        product(found.gradient.shape[2:]) * product(steps)
    ):
        return None
    crops: list[Size] = [0] * len(taps)
    for inside, axis, before, _ in paddings(image, lambda part: before_broadcast(part).op is CONSTANT):
        if axis < 2:
            break
        crops[axis - 2] += before
        passed, image = [*passed, image], inside
    if any(skipped in sources for skipped in passed):
        return None
    result = by_phases(found.gradient, found.weight, steps, gaps, crops, image.shape[2:], int(found.groups))
    return image, result.moveaxis(-1, 1)
