"""Primitives without inputs, and markers that pass their input on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.ir.node import Node, Op, Type
from graphc.symbolic import Evaluator, Shape


class Source(Op):
    """Its attributes include its `shape` and `dtype`."""

    def infer(self, node: Node) -> Type:
        return node["shape"], node["dtype"]


class _Constant(Source):
    """One value everywhere. It is kept as `bits`, which tell 0.0 from -0.0 and make NaN equal itself."""

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.broadcast_to(scalar_of(node), sizes.shape(node.shape))


class _Iota(Op):
    def infer(self, node: Node) -> Type:
        return (node["size"],), dtypes.int64

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.arange(sizes(node["size"]), dtype=dtypes.int64)


class _Formula(Op):
    def infer(self, node: Node) -> Type:
        return (), dtypes.int64

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.array(sizes(node["formula"]), dtypes.int64)


LEAF = Source("leaf")  # data, in its `storage`; only in graphs that users hold
ARGUMENT = Source("argument")  # the leaf with this `number`; only in graphs being compiled
PARAMETER = Source("parameter")  # the argument with this `number` of a scalar function in an attribute
CONSTANT = _Constant("constant")
IOTA = _Iota("iota")  # 0, 1, ... below `size`
FORMULA = _Formula("formula")  # a `formula` in the dims, as a scalar

REQUIRE = Op("require")  # its input, in programs whose sizes meet the `requirement`
SHAPED_BY = Op("shaped_by")  # (value, other): `value`, in programs that take the inputs of `other` too
EFFECT = Op("effect")  # (value, leaf, new): `value`, in programs that also write `new` to `leaf`


def constant(value: object, dtype: DType, shape: Shape = ()) -> Node:
    with np.errstate(all="ignore"):
        bits = int(np.array(value, dtype).view(dtypes.unsigned(dtype)))
    return CONSTANT(bits=bits, shape=shape, dtype=dtype)


@lru_cache(maxsize=256)
def _from_bits(bits: int, dtype: DType) -> Array:
    return np.array(bits, dtypes.unsigned(dtype)).view(dtype)


def scalar_of(node: Node) -> Array:
    """A constant's value, as an array without axes."""
    return _from_bits(node["bits"], node.dtype)


def value_of(node: Node) -> Any:
    """A constant's value as a Python number; None for any other node."""
    return scalar_of(node).item() if node.op is CONSTANT else None
