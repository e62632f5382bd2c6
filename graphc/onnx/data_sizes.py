"""Shape-valued inputs that data decides.

Exporters join known sizes and computed ones in one tensor. Each element is followed back on its own, so the
known ones stay numbers or formulas, and only the others are read in a run.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from graphc.errors import ShapeError
from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.node import Node
from graphc.ir.views import CONCAT, View
from graphc.onnx import folding
from graphc.onnx.folding import Given
from graphc.symbolic import Size
from graphc.tensors import Tensor, shapes
from graphc.tensors.operands import apply, cast, size_from_data, wrap

_DEEPEST = 24


def elements(given: Given, op: str) -> list[Size | Tensor]:
    """A size for each that is known at import, and an int64 scalar for each other."""
    if not isinstance(given, Tensor) or _is_known(given):
        return list(folding.sizes(given, "shape"))

    @cache
    def picked(node: Node, index: tuple[int, ...], depth: int) -> Tensor:
        if depth and not any(source.formulas for source in (node, *node.inputs)):
            if isinstance(node.op, View):
                return picked(node.inputs[0], tuple(node.op.source_index(node, index)), depth - 1)
            if node.op is CONCAT:
                axis = node["axis"]
                at = index[axis]
                for part in node.inputs:
                    if at < part.shape[axis]:
                        return picked(part, shapes.replaced(index, axis, at), depth - 1)
                    at -= part.shape[axis]
            if isinstance(node.op, ew.Elementwise) and index and node.op is not ew.CHECK_INDEX:
                return apply(node.op, *(picked(x, index, depth - 1) for x in node.inputs), **node.attributes)
        whole = wrap(node, given.history)
        return whole[index] if index else whole

    shape = [folding.fixed_size(size, f"number of values that {op} reads") for size in given.shape]
    found = (cast(picked(given.node, index, _DEEPEST), dtypes.int64) for index in np.ndindex(*shape))
    return [folding.size(x, "shape") if _is_known(x) else x for x in found]


def _is_known(x: Tensor) -> bool:
    value = folding.pinned(x)
    return value is not None and (value.dtype != object or not dtypes.is_float(x.dtype))


def as_size(element: Size | Tensor, op: str) -> Size:
    """One that data makes negative is an error in that run."""
    return size_from_data(element, op) if isinstance(element, Tensor) else element


def sizes(given: Given, op: str) -> list[Size]:
    return [as_size(element, op) for element in elements(given, op)]


def size(given: Given, op: str) -> Size:
    found = sizes(given, op)
    if len(found) != 1:
        raise ShapeError(f"{op}: the size must be one value, not {len(found)}")
    return found[0]
