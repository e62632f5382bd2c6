"""The gradient of a convolution's image as a convolution. Op by op, each window's gradient is stored."""

from __future__ import annotations

from collections.abc import Container

from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT
from graphc.ir.structured import MATMUL
from graphc.ir.views import CONCAT, WINDOW, Rearrangement
from graphc.symbolic import Size
from graphc.tensors import Tensor
from graphc.tensors.convolution import by_phases, is_by_group
from graphc.tensors.operands import before_broadcast, wrap


def image_gradient(node: Node, gradient: Tensor, sources: Container[Node]) -> tuple[Node, Tensor] | None:
    """The image and its gradient, if the node is the product of a convolution whose windows overlap."""
    if node.op is not MATMUL or node["batch"] != 1 or node["inner"] < 2 or not dtypes.is_float(node.dtype):
        return None
    (left, right), rank = node.inputs, node["inner"] - 1
    if len(right.shape) != rank + 3:
        return None
    (groups, *taps, depth, filters), image, passed = right.shape, left, list[Node]()
    while isinstance(image.op, Rearrangement):
        passed, (image,) = [*passed, image], image.inputs
    patches, steps, gaps = image, list[int](), list[int]()
    while image.op is WINDOW and image["axis"] == rank + 1 - len(gaps):
        steps, gaps = [image["step"], *steps], [image["dilation"], *gaps]
        passed, (image,) = [*passed, image], image.inputs
    if all(size <= step for size, step in zip(taps, steps) if isinstance(size, int)):
        return None
    is_fixed = all(isinstance(size, int) and size for size in taps) and isinstance(groups, int)
    if not is_fixed or (len(gaps), len(image.shape)) != (rank, rank + 2):
        return None
    if not is_by_group(left, patches):
        return None
    crops: list[Size] = [0] * rank
    while image.op is CONCAT and image["axis"] > 1:
        unknown = [at for at, part in enumerate(image.inputs) if before_broadcast(part).op is not CONSTANT]
        if len(unknown) != 1:
            break
        crops[image["axis"] - 2] += sum(part.shape[image["axis"]] for part in image.inputs[: unknown[0]])
        passed, image = [*passed, image], image.inputs[unknown[0]]
    if any(skipped in sources for skipped in passed):
        return None
    weight = wrap(right).moveaxis((-1, -2), (1, 2)).reshape(groups * filters, depth, *taps)
    planes = gradient.moveaxis((0, -1), (1, 2)).flatten(1, 2)
    result = by_phases(planes, weight, steps, gaps, crops, image.shape[2:], int(groups))
    return image, result.moveaxis(-1, 1)
