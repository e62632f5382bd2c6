"""Winograd's 3 x 3 convolution: a transform of each tile, one product for each of its places, and another."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from graphc.ir import dtypes
from graphc.ir.elementwise import Elementwise
from graphc.ir.node import Node
from graphc.ir.structured import GATHER, MATMUL
from graphc.ir.views import WINDOW, before_rearrangements
from graphc.ir.windows import under_windows
from graphc.passes.engine import Rule, rule
from graphc.passes.prepare import Packer
from graphc.symbolic import Size, at_most, ceil_div
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.convolution import is_by_group
from graphc.tensors.creation import iota, positions
from graphc.tensors.operands import apply, wrap
from graphc.tensors.products import contract

if TYPE_CHECKING:
    from graphc.codegen.builder import Builder
    from graphc.codegen.loop_ir import Value

Matrix = tuple[tuple[int, ...], ...]


class _Transforms(NamedTuple):
    """Along one axis. Where the image's has more rows than the filter's, they all meet its last."""

    of_image: Matrix
    of_filter: Matrix  # times 24
    of_result: Matrix


# By the stride, and the side of a tile of results.
_TRANSFORMS = {
    (1, 2): _Transforms(
        ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        ((24, 0, 0), (12, 12, 12), (12, -12, 12), (0, 0, 24)),
        ((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    (1, 4): _Transforms(
        (
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
        ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)),
        ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
    ),
    # The even pixels meet two taps, in five products. The odd ones meet the middle tap as they are.
    (2, 4): _Transforms(
        (
            (2, 0, -1, 0, -2, 0, 1, 0, 0),
            (0, 0, -2, 0, -1, 0, 1, 0, 0),
            (0, 0, 2, 0, -3, 0, 1, 0, 0),
            (0, 0, -1, 0, 0, 0, 1, 0, 0),
            (0, 0, 2, 0, -1, 0, -2, 0, 1),
            *(tuple(int(at == odd) for at in range(9)) for odd in (1, 3, 5, 7)),
        ),
        ((12, 0, 0), (-12, 0, -12), (-4, 0, 4), (4, 0, 8), (0, 0, 24), (0, 24, 0)),
        (
            (1, 1, 1, 1, 0, 1, 0, 0, 0),
            (0, 1, -1, 2, 0, 0, 1, 0, 0),
            (0, 1, 1, 4, 0, 0, 0, 1, 0),
            (0, 1, -1, 8, 1, 0, 0, 0, 1),
        ),
    ),
}
_FEWEST_CHANNELS = 64  # with fewer, the transforms cost what they save
_LARGE_FILTER = 256 * 256  # beyond it, reading weights that have grown fourfold costs more than it saves


def _emit_kronecker(k: Builder, at: Value, matrix: Matrix) -> Value:
    height, width = len(matrix), len(matrix[0])
    rows, columns = at // width**2, at % width**2
    result = k.constant(1, dtypes.float32)
    for place in (rows // height * width + columns // width, rows % height * width + columns % width):
        entry = k.constant(0, dtypes.float32)
        for number, value in enumerate(chain(*matrix)):
            entry = k.select(place.equals(number), value, entry) if value else entry
        result = result * entry
    return result


# The entry at a row-major place of a matrix's Kronecker product with itself. A back end that finds this as a
# product's left side knows all of it, and may apply the matrix axis by axis.
KRONECKER = Elementwise(
    "kronecker",
    1,
    (dtypes.int64,),
    lambda at, matrix: np.kron(matrix, matrix).ravel()[at],
    _emit_kronecker,
    gives=dtypes.float32,
    saved=None,
    signature=None,
)


def _on_both_axes(matrix: Matrix, x: Tensor) -> Tensor:
    """The first two."""
    shape = (len(matrix),) * 2 + (len(matrix[0]),) * 2
    return contract(apply(KRONECKER, positions(shape, range(4)), matrix=matrix), x, batch=0, inner=2)


def _side_for(stride: int, pixels: Size, weights: int) -> int | None:
    if weights > _LARGE_FILTER or at_most(pixels, 36):
        return 2 if stride == 1 else None
    return 4 if stride <= 2 else None


def _multiplied(tiles: Tensor, filters: Tensor, pack: Packer) -> Tensor:
    """Each place of the tiles by its own matrix."""
    places, matrices = tiles.shape[0], filters.shape[0]
    left, whole = tiles.flatten(0, 1), filters.flatten(0, 1)
    own = maths.minimum(iota(places), matrices - 1)
    picks = (own[:, None] * matrices + own).flatten()
    product = contract(left, apply(GATHER, whole, picks, axis=0), batch=1, inner=1).node
    if packed := pack(product.with_inputs((left.node, whole.node))):
        right = packed.inputs[1] if places == matrices else GATHER(packed.inputs[1], picks.node, axis=0)
        product = packed.with_inputs((left.node, right))
    return wrap(product).reshape(*tiles.shape[:-1], filters.shape[-1])


def winograd_rule(is_weight: Callable[[Node], bool], pack: Packer) -> Rule:
    @rule(MATMUL)
    def winograd(node: Node) -> Node | None:
        """A tile's 16 results take 36 multiplications, or 81 with a stride of 2, for 144."""
        left, weight = node.inputs
        if node.dtype != dtypes.float32 or len(weight.shape) != 5 or weight.shape[:3] != (1, 3, 3):
            return None
        channels, filters = weight.shape[3:]
        image, views = under_windows(patches := before_rearrangements(left))
        stride = views[0]["step"] if views else 0
        if [(x["axis"], x["step"], x["dilation"]) for x in views] != [(2, stride, 1), (3, stride, 1)]:
            return None
        if not is_weight(weight) or not is_by_group(left, patches):
            return None
        (_, n, height, width, _), tiles = node.shape, wrap(image)
        side = _side_for(stride, height * width, int(channels * filters))
        if not side or min(int(channels), int(filters)) < _FEWEST_CHANNELS:
            return None
        of_image, of_filter, of_result = _TRANSFORMS[stride, side]
        down, across, step = ceil_div(height, side), ceil_div(width, side), side * stride
        for at, count in ((2, down), (3, across)):
            tiles = shapes.narrow(tiles, at, 0, (node.shape[at] - 1) * stride + 3)
            tiles = shapes.pad_along(tiles, at, 0, (count * side - node.shape[at]) * stride)
        for at, count in ((2, down), (3, across)):
            tiles = apply(WINDOW, tiles, axis=at, size=len(of_image[0]), step=step, dilation=1, count=count)
        tiles = _on_both_axes(of_image, tiles.transpose(4, 5, 0, 2, 3, 1))
        tiles = _multiplied(tiles, _on_both_axes(of_filter, wrap(weight)[0]) / 24**2, pack)
        tiles = _on_both_axes(of_result, tiles)
        whole = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(1, n, down * side, across * side, filters)
        return shapes.region(whole, (0,) * 5, (1,) * 5, node.shape).node

    return winograd
