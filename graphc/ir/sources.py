"""Primitives without inputs, and markers that pass their input on."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from graphc.ir import checks, dtypes
from graphc.ir.checks import expect
from graphc.ir.dtypes import Array, DType
from graphc.ir.forms import Saved
from graphc.ir.gradients import to_first
from graphc.ir.node import Node, Op, Type
from graphc.symbolic import Evaluator, Shape, Size


class Source(Op):
    """Its attributes include its `shape` and `dtype`."""

    takes_complex = True

    def infer(self, node: Node) -> Type:
        return node["shape"], node["dtype"]

    def like(self, value: Node, **attributes: Any) -> Node:
        """One with the shape and dtype of `value`."""
        return self(shape=value.shape, dtype=value.dtype, **attributes)


class _Leaf(Source):
    """Data, in its `storage`. It is only in graphs that users hold."""

    saved = Saved(0, storage="storage", shape="sizes", dtype="dtype")

    def check(self, storage: Any, shape: Shape, dtype: DType) -> None:
        value = storage.contents
        if storage.random:
            expect(
                (shape, dtype, storage.name, value) == ((), dtypes.uint64, None, None),
                "it is no stream's key",
            )
        elif value is None:
            expect(storage.name, "its value is missing")
        else:
            # A call binds an input's dims to its value's sizes.
            sizes = (
                own == wanted or (storage.name and not isinstance(wanted, int))
                for own, wanted in zip(value.shape, shape)
            )
            fits = (len(value.shape), value.dtype) == (len(shape), dtype) and all(sizes)
            expect(fits, f"it is {dtype}{shape}, but its value is {value.dtype}{value.shape}")


class _Constant(Source):
    """One value everywhere. It is kept as `bits`, which tell 0.0 from -0.0 and make NaN equal itself."""

    saved = Saved(0, bits="bits", shape="sizes", dtype="dtype")

    def check(self, bits: int, shape: Shape, dtype: DType) -> None:
        expect(
            bits.bit_length() <= (1 if dtype == dtypes.bool_ else 8 * dtype.itemsize), "it has too many bits"
        )

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.broadcast_to(scalar_of(node), sizes.shape(node.shape))


class _Iota(Op):
    """0, 1, ... below `size`."""

    saved = Saved(0, size="size")

    def infer(self, node: Node) -> Type:
        return (node["size"],), dtypes.int64

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.arange(sizes(node["size"]), dtype=dtypes.int64)


class _Formula(Op):
    """A `formula` in the dims, as a scalar."""

    saved = Saved(0, formula="size")

    def check(self, formula: Size) -> None:
        expect(not isinstance(formula, int), "its formula is a number")

    def infer(self, node: Node) -> Type:
        return (), dtypes.int64

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.array(sizes(node["formula"]), dtypes.int64)


def check_update(target: Node, new: Node) -> None:
    expect(target.op is LEAF and not target["storage"].random, "it overwrites what is no leaf")
    checks.alike(target, new)


LEAF = _Leaf("leaf")
CONSTANT = _Constant("constant")
IOTA = _Iota("iota")
FORMULA = _Formula("formula")
# A region's argument with this `number`; in a graph being compiled, the leaf with it.
ARGUMENT = Source("argument", saved=Saved(0, number="count", shape="sizes", dtype="dtype"))
# The argument with this `number` of a function in an attribute.
PARAMETER = Source("parameter", saved=Saved(0, number="count", shape="sizes", dtype="dtype"))

_marker = partial(Op, gradient=to_first, takes_complex=True)
# Its input, in programs whose sizes meet the `requirement`.
REQUIRE = _marker("require", saved=Saved(1, requirement="requirement"))
# (value, other): `value`, in programs that take the inputs of `other` too.
SHAPED_BY = _marker("shaped_by", saved=Saved(2))
# (value, leaf, new): `value`, in programs that also write `new` to `leaf`.
EFFECT = _marker("effect", check=lambda value, leaf, new: check_update(leaf, new), saved=Saved(3))

# (value, done): `value`, in programs that also work out `done` for its effect, such as a print. That is the
# bool result of a host call, or of a loop or a branch around one, and its value means nothing.
AFTER = _marker(
    "after",
    check=lambda value, done: expect(done.dtype == dtypes.bool_, "what it waits for is no bool"),
    saved=Saved(2),
)
MARKERS = (REQUIRE, SHAPED_BY, EFFECT, AFTER)


def constant(value: object, dtype: DType, shape: Shape = ()) -> Node:
    with np.errstate(all="ignore"):
        bits = int.from_bytes(np.array(value, dtype).tobytes(), sys.byteorder)
    return CONSTANT(bits=bits, shape=shape, dtype=dtype)


def constant_with_shape(node: Node, shape: Shape) -> Node:
    return CONSTANT(bits=node["bits"], shape=shape, dtype=node.dtype)


@lru_cache(maxsize=256)
def _from_bits(bits: int, dtype: DType) -> Array:
    return np.frombuffer(bytearray(bits.to_bytes(dtype.itemsize, sys.byteorder)), dtype).reshape(())


def scalar_of(node: Node) -> Array:
    """A constant's value, as an array without axes."""
    return _from_bits(node["bits"], node.dtype)


def value_of(node: Node) -> Any:
    """A constant's value as a Python number; None for any other node."""
    return scalar_of(node).item() if node.op is CONSTANT else None
