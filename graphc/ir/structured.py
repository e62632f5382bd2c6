"""Primitives whose elements depend on many of their inputs', or on where indices point."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import Array, DType
from graphc.ir.node import Node, Op, Type, on_behalf_of
from graphc.ir.views import region
from graphc.symbolic import Evaluator, Shape


def _wide(values: Array) -> Array:
    """The reference adds floats up in float64."""
    return values.astype(dtypes.float64) if dtypes.is_float(values.dtype) else values


class Reduce(Op):
    """Folds the sorted `axes` away with `combine`. An empty fold gives its identity."""

    def __init__(self, name: str, combine: ew.Elementwise, meaning: np.ufunc) -> None:
        super().__init__(name)
        self.combine, self.meaning = combine, meaning

    def identity(self, dtype: DType) -> float:
        low, high = dtypes.limits(dtype)
        return {ew.ADD: 0, ew.MULTIPLY: 1, ew.MAXIMUM: low, ew.MINIMUM: high}[self.combine]

    def infer(self, node: Node) -> Type:
        (source,) = node.inputs
        return tuple(size for at, size in enumerate(source.shape) if at not in node["axes"]), source.dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        terms = _wide(values[0])
        total = self.meaning.reduce(terms, node["axes"], terms.dtype, initial=self.identity(node.dtype))
        return dtypes.convert(np.asarray(total), node.dtype)


class _Matmul(Op):
    """`[batch..., rows..., inner...] x [batch..., inner..., columns...] -> [batch..., rows..., columns...]`.

    `batch` and `inner` count axes. With whole groups of axes, convolution and einsum need no reshape.
    """

    def groups(self, node: Node) -> tuple[Shape, Shape, Shape, Shape]:
        """The sizes of the batch, row, inner and column axes."""
        left, right = (operand.shape for operand in node.inputs)
        batch, inner = node["batch"], node["inner"]
        return (
            left[:batch],
            left[batch : len(left) - inner],
            right[batch : batch + inner],
            right[batch + inner :],
        )

    def infer(self, node: Node) -> Type:
        batch, rows, _, columns = self.groups(node)
        return batch + rows + columns, node.inputs[0].dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        batch, rows, inner, columns = (math.prod(sizes.shape(group)) for group in self.groups(node))
        result = _wide(values[0]).reshape(batch, rows, inner) @ _wide(values[1]).reshape(
            batch, inner, columns
        )
        return dtypes.convert(result.reshape(sizes.shape(node.shape)), node.dtype)


class _Cumsum(Op):
    """Running sums along the last axis."""

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        terms = _wide(values[0])
        return dtypes.convert(np.cumsum(terms, -1, terms.dtype), node.dtype)


class _Argsort(Op):
    """The stable order of integer keys along the last axis."""

    def infer(self, node: Node) -> Type:
        return node.inputs[0].shape, dtypes.int64

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.argsort(values[0], -1, kind="stable").astype(dtypes.int64)


def _selectors(node: Node, indices: Sequence[Array], table: Array) -> tuple[Any, Any]:
    """NumPy's indices for the elements that point into `table`: on the values' side, and on the table's."""
    sizes = table.shape[node["axis"] :]
    valid = np.asarray(np.all([(at >= 0) & (at < size) for at, size in zip(indices, sizes)], axis=0))
    leading = (slice(None),) * node["axis"]
    return (*leading, valid), (*leading, *(at[valid] for at in indices))


class _Gather(Op):
    """`(table, *indices)`: int64 indices of one shape, for the axes from `axis` on. Outside, it reads 0."""

    def infer(self, node: Node) -> Type:
        table, *indices = node.inputs
        before, after = table.shape[: node["axis"]], table.shape[node["axis"] + len(indices) :]
        return before + indices[0].shape + after, table.dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        valid, picked = _selectors(node, values[1:], values[0])
        result = np.zeros(sizes.shape(node.shape), node.dtype)
        result[valid] = values[0][picked]
        return result


class _Scatter(Op):
    """`(table, values, *indices)`: gather's mirror. It writes, or with `add` adds, in the indices' order."""

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        valid, picked = _selectors(node, values[2:], values[0])
        if node["add"]:
            result = _wide(values[0]).copy()
            np.add.at(result, picked, _wide(values[1])[valid])
        else:
            result = values[0].copy()
            result[picked] = values[1][valid]
        return dtypes.convert(result, node.dtype)


class _Assign(Op):
    """`(base, values)`: slice's mirror. `base`, with `values` written from `starts`, `steps` apart."""

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        result = values[0].copy()
        result[region(node, node.inputs[1].shape, sizes)] = values[1]
        return result


_TYPES_KEPT = 256


class Composite(Op):
    """A name over a body of other ops. Rules and gradients see the name; everything else may use the body."""

    def __init__(self, name: str, build: Callable[..., Node]) -> None:
        super().__init__(name)
        self._build = build
        self._types: dict[object, Type] = {}

    def body(self, node: Node) -> Node:
        with on_behalf_of(node):
            return self._build(*node.inputs, **node.attributes)

    def infer(self, node: Node) -> Type:
        """Layers repeat, so the body is built once for each kind of input."""
        key = (*((source.shape, source.dtype) for source in node.inputs), *node.attributes.items())
        found = self._types.get(key)
        if found is None:
            if len(self._types) >= _TYPES_KEPT:
                self._types.clear()
            body = self.body(node)
            found = self._types[key] = body.shape, body.dtype
        return found

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Any:
        raise AssertionError(f"{self.name} must be expanded before it is evaluated")


SUM = Reduce("sum", ew.ADD, np.add)
PROD = Reduce("prod", ew.MULTIPLY, np.multiply)
MAX = Reduce("max", ew.MAXIMUM, np.maximum)
MIN = Reduce("min", ew.MINIMUM, np.minimum)
MATMUL = _Matmul("matmul")
CUMSUM = _Cumsum("cumsum")
ARGSORT = _Argsort("argsort")
GATHER = _Gather("gather")
SCATTER = _Scatter("scatter")
ASSIGN = _Assign("assign")
# Its input, told from equal tensors by a `serial` number, so that each has a gradient of its own.
DISTINCT = Composite("distinct", lambda value, serial: value)
