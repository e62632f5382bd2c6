"""Adding up the gradients that arrive at one node.

The gradient of a slice or a gather is zero nearly everywhere. An unrolled loop over `x[i]` brings one for
each step, and adding those whole would cost the size of `x` at every step.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.ir.structured import ASSIGN, SCATTER
from graphc.ir.views import CONCAT
from graphc.ir.windows import is_zero, paddings
from graphc.symbolic import Shape, Size, nominal
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import zeros
from graphc.tensors.operands import apply, cast, widen, wrap

# Fewer are best added whole, which fuses into whatever reads the sum.
_FEWEST_SPARSE = 8
_SPARSE = 4  # a patch fills at most one in this many elements


class _Patch(NamedTuple):
    """Zeros, but for `values` from `starts`, `steps` apart."""

    values: Node
    starts: Shape
    steps: Shape


def _as_patch(node: Node) -> _Patch:
    if node.op is ASSIGN and is_zero(node.inputs[0]):
        return _Patch(node.inputs[1], node["starts"], node["steps"])
    starts: list[Size] = [0] * len(node.shape)
    for inside, axis, before, _ in paddings(node):
        starts[axis] += before
        node = inside
    return _Patch(node, tuple(starts), (1,) * len(starts))


def _is_scattered(node: Node) -> bool:
    return node.op is SCATTER and node["add"] and is_zero(node.inputs[0])


def _is_sparse(node: Node) -> bool:
    values = _as_patch(node).values
    return _is_scattered(node) or (
        values is not node and nominal(values.size) * _SPARSE <= nominal(node.size)
    )


def _added_in_place(total: Tensor, part: Tensor) -> Tensor:
    if _is_scattered(part.node):
        _, scattered, *indices = map(wrap, part.node.inputs)
        return apply(SCATTER, total, widen(scattered), *indices, **part.node.attributes)
    values, starts, steps = _as_patch(part.node)
    summed = shapes.region(total, starts, steps, values.shape) + widen(wrap(values))
    return apply(ASSIGN, total, summed, starts=starts, steps=steps)


def _side_by_side(parts: list[Tensor]) -> Tensor | None:
    """The gradients of a `split` fill their tensor, and need no adding."""
    axis, patches = parts[0].node.attributes.get("axis"), [_as_patch(part.node) for part in parts]
    if axis is None or any(part.node.op is not CONCAT for part in parts):
        return None
    by_start = {patch.starts: patch.values for patch in patches}
    shape, pieces = parts[0].shape, list[Node]()
    end: Size = 0
    while piece := by_start.pop(shapes.replaced((0,) * len(shape), axis, end), None):
        if shapes.replaced(piece.shape, axis, shape[axis]) != shape:
            return None
        pieces.append(piece)
        end += piece.shape[axis]
    return wrap(CONCAT(*pieces, axis=axis)) if (len(pieces), end) == (len(parts), shape[axis]) else None


def total_in_body(parts: list[Tensor]) -> Tensor:
    """A body stores a concat piece by piece. Elsewhere each reader would inline it, so a sum is better."""
    joined = _side_by_side(parts) if len(parts) > 1 else None
    return total_of(parts) if joined is None else joined


def total_of(parts: list[Tensor]) -> Tensor:
    """Their sum, in working precision, rounded once."""
    if len(parts) == 1:
        return parts[0]
    sparse = [part for part in parts if _is_sparse(part.node)] if len(parts) >= _FEWEST_SPARSE else []
    if len(sparse) >= _FEWEST_SPARSE:
        patched = reduce(_added_in_place, sparse, zeros(parts[0].shape, dtypes.working(parts[0].dtype)))
        terms = [patched, *(part for part in parts if not _is_sparse(part.node))]
    else:
        terms = parts
    return cast(reduce(maths.add, map(widen, terms)), parts[0].dtype)
