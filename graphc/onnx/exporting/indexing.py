"""Gathers, scatters and sorting."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.node import Node
from graphc.ir.sources import IOTA, value_of
from graphc.ir.structured import ARGSORT, GATHER, SCATTER
from graphc.ir.views import SLICE, TRANSPOSE, View
from graphc.onnx.exporting.builder import Value
from graphc.onnx.exporting.elementwise import mapped
from graphc.onnx.exporting.kernels import kernel_dtype
from graphc.onnx.exporting.translation import Compact, Translation, exports, shortcut
from graphc.onnx.exporting.views import joined, narrowed, reshaped
from graphc.symbolic import Shape, Size, at_most, product
from graphc.tensors.operands import common_shape, wrap
from graphc.tensors.shapes import replaced
from graphc.tensors.sorting import sort_keys


@exports(ew.CHECK_INDEX)
def _wrapped_index(t: Translation, node: Node) -> Compact:
    """The check itself is one of the graph's roots."""
    size = t.sizes.scalar(node["size"])
    return mapped(t, node, lambda index: index.unless(index < 0, index + size) if node["wrap"] else index)


def _is_inside(index: Node, size: Size) -> bool:
    """In every run that does not fail."""
    while isinstance(index.op, View):
        (index,) = index.inputs
    if index.op in (ew.CHECK_INDEX, IOTA):
        return at_most(index["size"], size)
    if index.op is ARGSORT:
        return at_most(index.shape[-1], size)
    return (number := value_of(index)) is not None and number >= 0 and at_most(number + 1, size)


class _Addressed(NamedTuple):
    """A table whose indexed axes are one, with a spare row of zeros for any indices that point outside."""

    table: Value
    shape: Shape
    places: Compact
    has_spare: bool


def _addressed(t: Translation, table: Node, indices: Sequence[Node], axis: int) -> _Addressed:
    sizes = table.shape[axis : axis + len(indices)]
    shape = (*table.shape[:axis], product(sizes), *table.shape[axis + len(indices) :])
    rows, given = reshaped(t, t.full(table), table.shape, shape), [t.compact(index) for index in indices]
    places = given[0].value
    for index, size in zip(given[1:], sizes[1:]):
        places = places * t.sizes.scalar(size) + index.value
    outside = [
        (index.value < 0) | (index.value >= t.sizes.scalar(size))
        for node, index, size in zip(indices, given, sizes)
        if not _is_inside(node, size)
    ]
    if outside:
        places = places.unless(reduce(operator.or_, outside), t.sizes.scalar(shape[axis]))
        rows = joined([rows, t.expanded(Compact(rows.like(0), ()), replaced(shape, axis, 1))], axis)
    return _Addressed(rows, shape, Compact(places, common_shape([x.shape for x in given])), bool(outside))


@shortcut(GATHER)
def _checked_gather(t: Translation, node: Node) -> Value | None:
    """ONNX's own `Gather` counts from the end too."""
    table, index, *others = node.inputs
    if others or index.op is not ew.CHECK_INDEX or index["size"] != table.shape[node["axis"]]:
        return None
    return t.full(table).op("Gather", t.full(index.inputs[0]), axis=node["axis"])


@exports(GATHER)
def _gather(t: Translation, node: Node) -> Value:
    table, *indices = node.inputs
    found = _addressed(t, table, indices, node["axis"])
    return found.table.op("Gather", t.expanded(found.places, indices[0].shape), axis=node["axis"])


@exports(SCATTER)
def _scatter(t: Translation, node: Node) -> Value:
    """`ScatterElements`, since ONNX Runtime's `ScatterND` lets its threads race for a repeated index."""
    (table, values, *indices), axis = node.inputs, node["axis"]
    found = _addressed(t, table, indices, axis)
    shape = replaced(found.shape, axis, indices[0].size)
    along = (shape[axis],) + (1,) * (len(shape) - axis - 1)
    flat = reshaped(t, t.expanded(found.places, indices[0].shape), indices[0].shape, along)
    dtype = kernel_dtype("Add", node.dtype) if node["add"] else node.dtype
    result = found.table.cast(dtype).op(
        "ScatterElements",
        t.expanded(Compact(flat, along), shape),
        reshaped(t, t.full(values), values.shape, shape).cast(dtype),
        axis=axis,
        reduction="add" if node["add"] else None,
    )
    result = narrowed(t, result, axis, 0, -1) if found.has_spare else result
    return reshaped(t, result.cast(node.dtype), found.shape, node.shape)


def ordered_as_signed(x: Value) -> Value:
    """uint64 as int64, in the same order. The ops that compare many values have no kernel for it."""
    return (x ^ 1 << 63).cast(dtypes.int64) if x.dtype == dtypes.uint64 else x


def _comparable(t: Translation, keys: Node) -> Value:
    """Values in the order of `keys`. Those of float32 need no bits: float64 has room for NaN above them."""
    if keys.op is TRANSPOSE:
        return _comparable(t, keys.inputs[0]).transposed(keys["axes"])
    if keys.op is ew.WHERE and keys.inputs[0].op is ew.NOT_EQUAL:
        source = keys.inputs[0].inputs[0]
        if source.dtype == dtypes.float32 and sort_keys(wrap(source)).node is keys:
            x = t.full(source)
            return (
                x.cast(dtypes.float64)
                .at_most(float(np.finfo(dtypes.float64).max))
                .unless(x.isnan(), math.inf)
            )
    return ordered_as_signed(t.full(keys))


def _first_in_order(t: Translation, keys: Node, count: Size) -> Value:
    descending = keys.op is ew.INVERT
    x = _comparable(t, keys.inputs[0] if descending else keys)
    x = x.cast(kernel_dtype("TopK", x.dtype))
    results = t.builder.fresh("TopK", x.dtype), t.builder.fresh("order", dtypes.int64)
    t.builder.write("TopK", [x, t.sizes.vector((count,))], results, largest=int(descending))
    return results[1]


@exports(ARGSORT)
def _argsort(t: Translation, node: Node) -> Value:
    return _first_in_order(t, node.inputs[0], node.shape[-1])


@shortcut(SLICE)
def _topk(t: Translation, node: Node) -> Value | None:
    (order,) = node.inputs
    if order.op is not ARGSORT or not t.has_one_reader(order) or order.shape[:-1] != node.shape[:-1]:
        return None
    is_start = set(node["starts"]) == {0} and set(node["steps"]) == {1}
    return _first_in_order(t, order.inputs[0], node.shape[-1]) if is_start else None
