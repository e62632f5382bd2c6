"""Rules that reach a result by a shorter way."""

from __future__ import annotations

import math
from functools import partial

from graphc.ir import dtypes
from graphc.ir.elementwise import ADD, CAST, DIVIDE, MULTIPLY, ROUND, SUBTRACT
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, value_of
from graphc.ir.structured import ARGSORT, MATMUL, MAX, MIN, MOST_SELECTED, SCATTER, SUM
from graphc.ir.views import BROADCAST, CONCAT, SLICE, WINDOW, before_rearrangements
from graphc.ir.windows import is_zero, paddings, under_windows, with_windows
from graphc.passes.engine import Rule, rule
from graphc.symbolic import at_most, ceil_div, largest, nominal, smallest
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import full, iota
from graphc.tensors.indexing import pick_along
from graphc.tensors.operands import apply, before_broadcast, wrap
from graphc.tensors.reductions import ARGMIN

_LONGEST_BLOCK = 64
_PASS_COST = 5  # of storing a value and reading it again, in taps


def _first(keys: Tensor, count: int, longest: int, levels: int = 2) -> Tensor:
    """The start of the stable order. It lies in the `count` blocks whose own lowest keys come first."""
    *rows, length = keys.shape
    last, share = len(rows), length // count
    if count == 1:
        return wrap(ARGMIN.body(apply(ARGMIN, keys, axes=(last,)).node))[..., None]
    if not levels or at_most(share, 8) or (count <= MOST_SELECTED and at_most(length, longest)):
        return shapes.narrow(apply(ARGSORT, keys, needed=count), last, 0, count)
    size = (
        min(1 << round(math.log2(share) / 2), _LONGEST_BLOCK)
        if isinstance(share, int)
        else smallest(share // 16 + 1, 32)
    )
    blocks, first = (
        largest(ceil_div(length, size), count),
        partial(_first, longest=longest, levels=levels - 1),
    )
    padded = shapes.pad_along(keys, last, 0, blocks * size - length, dtypes.limits(keys.dtype)[1])
    chosen = first(apply(MIN, padded.reshape(*rows, blocks, size), axes=(last + 1,)), count)
    places = (pick_along(chosen, apply(ARGSORT, chosen), last)[..., None] * size + iota(size)).flatten(-2)
    return pick_along(places, first(pick_along(padded, places, last), count), last)


def selection(longest: int) -> Rule:
    """For a target whose sorting kernel finds the start of so long a row quickly by itself."""

    @rule(SLICE)
    def select_before_sorting(node: Node) -> Node | None:
        """`topk` needs only the start of each row's order."""
        (order,) = node.inputs
        if (
            order.op is not ARGSORT
            or order.attributes
            or set(node["starts"]) != {0}
            or set(node["steps"]) != {1}
            or node.shape[:-1] != order.shape[:-1]
        ):
            return None
        count = node.shape[-1]
        if not isinstance(count, int) or not count or at_most(order.shape[-1], 2 * count):
            return None
        return _first(wrap(order.inputs[0]), count, longest).node

    return select_before_sorting


def _padded_afterwards(fold: Node, axis: int) -> Node:
    """Padding on an axis that a fold of windows leaves alone would cost it masks and more vectors."""
    image, views = under_windows(fold.inputs[0])
    padding = next(paddings(image, is_zero if fold.op is SUM else lambda part: part.op is CONSTANT), None)
    if not padding or padding.axis != axis or any(view["axis"] == axis for view in views):
        return fold

    def folded(part: Node) -> Node:
        whole = fold.op(with_windows(part, views), **fold.attributes)
        return whole if part is padding.inside else CONSTANT(**part.attributes | {"shape": whole.shape})

    return CONCAT(*map(folded, image.inputs), axis=axis)


def folded_axis_by_axis(node: Node, pass_cost: int) -> Node | None:
    """A fold of windows in two passes, if that is cheaper. `pass_cost` is in taps."""
    (outer,) = node.inputs
    if outer.op is not WINDOW or outer.inputs[0].op is not WINDOW or node.dtype in dtypes.HALVES:
        return None
    (inner,), rank = outer.inputs, len(outer.shape)
    taps = outer.shape[len(node.shape) :]
    if (
        node["axes"] != tuple(range(len(node.shape), rank))
        or len(taps) < 2
        or outer["axis"] >= len(node.shape)
    ):
        return None
    if not all(isinstance(size, int) for size in taps):
        return None
    others, own = math.prod(map(int, taps[:-1])), int(taps[-1])
    if others + pass_cost + own >= others * own:
        return None
    folded = node.op(inner, axes=node["axes"][:-1])
    folded = _padded_afterwards(folded, outer["axis"]) if outer["step"] > 1 else folded
    return node.op(WINDOW(folded, **outer.attributes), axes=node["axes"][:1])


@rule(MAX, MIN, SUM)
def fold_windows_axis_by_axis(node: Node) -> Node | None:
    """Overlapping boxes share their folds along one side, and strided ones load whole vectors for them."""
    return folded_axis_by_axis(node, _PASS_COST)


@rule(SCATTER)
def scatter_axis_by_axis(node: Node) -> Node | None:
    """At a grid of places, as in the gradient of enlarging an image. Whole rows are added up first."""
    table, values, *indices = map(wrap, node.inputs)
    axis, grid = node["axis"], indices[0].shape
    if (
        not node["add"]
        or node.dtype not in (dtypes.float32, dtypes.float64)
        or not 1 < len(indices) == len(grid)
    ):
        return None
    sources = (wrap(before_broadcast(index.node)) for index in indices)
    rows, *others = (x.reshape((1,) * (len(grid) - x.ndim) + x.shape) for x in sources)
    is_grid = rows.shape == (grid[0],) + (1,) * len(others) and all(x.shape[0] == 1 for x in others)
    height = table.shape[axis]
    if not is_grid or not at_most(2 * height, nominal(grid[0]) if isinstance(height, int) else grid[0]):
        return None
    nothing = full(shapes.replaced(values.shape, axis, height), -0.0, node.dtype)
    added = apply(SCATTER, nothing, values, rows.reshape(grid[0]), axis=axis, add=True)
    columns = (x.reshape(x.shape[1:]).broadcast_to(grid[1:]) for x in others)
    return apply(SCATTER, table, added, *columns, axis=axis + 1, add=True).node


def _is_scaled_codes(term: Node) -> bool:
    if (
        term.op is not MULTIPLY
        or term.inputs[0].op is not CAST
        or term.inputs[1].op not in (CONSTANT, BROADCAST)
    ):
        return False
    codes = before_rearrangements(term.inputs[0].inputs[0])
    codes = codes.inputs[0] if codes.op is SUBTRACT else codes
    codes = codes.inputs[0] if codes.op is CAST and codes.dtype == dtypes.int32 else codes
    return codes.dtype in dtypes.BYTES or (codes.op, codes.dtype) == (MATMUL, dtypes.int32)


@rule(ROUND)
def divide_scales(node: Node) -> Node | None:
    """Requantizing a sum of scaled integers, or one with a bias. A division takes as long as all the rest."""
    (quotient,) = node.inputs
    if quotient.op is not DIVIDE or quotient.inputs[0].op is not ADD or node.dtype != dtypes.float32:
        return None
    (first, second), divisor = quotient.inputs[0].inputs, value_of(quotient.inputs[1])
    if not divisor or not 2.0**-40 < divisor < 2.0**40 or not _is_scaled_codes(first):
        return None
    if not _is_scaled_codes(second) and second.op is not BROADCAST:
        return None

    def divided(term: Node) -> Tensor:
        if term.op is MULTIPLY:
            return wrap(term.inputs[0]) * divided(term.inputs[1])
        return maths.divide(wrap(before_broadcast(term)), divisor)

    return ROUND((divided(first) + divided(second)).node)


SELECTION = selection(longest=0)
RULES = [SELECTION, fold_windows_axis_by_axis, scatter_axis_by_axis, divide_scales]
