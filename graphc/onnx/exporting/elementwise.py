"""The elementwise primitives, and those without inputs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.node import Node, Op
from graphc.ir.sources import CONSTANT, FORMULA, IOTA, scalar_of
from graphc.onnx.exporting import arithmetic, conversions
from graphc.onnx.exporting.builder import Value
from graphc.onnx.exporting.translation import Compact, Translation, exports
from graphc.tensors.operands import common_shape

_SAME_IN_ONNX = (ew.FLOOR, ew.CEIL, ew.ROUND, ew.SQRT, ew.EXP, ew.LOG, ew.SIN, ew.COS, ew.TANH, ew.SIGMOID)

# Each gets 16-bit floats as float32.
_FORMULAS: dict[Op, Callable[..., Value]] = {
    **{op: partial(Value.op, name=op.name.title()) for op in _SAME_IN_ONNX},
    ew.NEGATIVE: operator.neg,
    ew.ABS: abs,
    ew.ADD: operator.add,
    ew.SUBTRACT: operator.sub,
    ew.MULTIPLY: operator.mul,
    ew.DIVIDE: operator.truediv,
    ew.FLOOR_DIVIDE: lambda a, b: arithmetic.floor_divmod(a, b)[0],
    ew.REMAINDER: lambda a, b: arithmetic.floor_divmod(a, b)[1],
    ew.POW: arithmetic.power,
    ew.SOFTMAX_WEIGHT: lambda x: x.op("Exp"),
    ew.EXPM1: arithmetic.expm1,
    ew.LOG1P: arithmetic.log1p,
    ew.ERF: arithmetic.erf,
    ew.INVERT: operator.invert,
    ew.AND: operator.and_,
    ew.OR: operator.or_,
    ew.XOR: operator.xor,
    ew.LEFT_SHIFT: partial(arithmetic.shift, direction="LEFT"),
    ew.RIGHT_SHIFT: partial(arithmetic.shift, direction="RIGHT"),
    ew.EQUAL: Value.equals,
    ew.NOT_EQUAL: lambda a, b: a.isnan() if a is b and dtypes.is_float(a.dtype) else ~a.equals(b),
    ew.LESS: operator.lt,
    ew.LESS_EQUAL: operator.le,
    ew.MAXIMUM: Value.at_least,
    ew.MINIMUM: Value.at_most,
    ew.WHERE: arithmetic.where,
}


def mapped(t: Translation, node: Node, formula: Callable[..., Value]) -> Compact:
    """`formula` of the node's inputs, none of which is expanded for it."""
    operands = [t.compact(x) for x in node.inputs]
    result = formula(*(x.value.widened() for x in operands))
    return Compact(result.cast(node.dtype), common_shape([x.shape for x in operands]))


@exports(*_FORMULAS)
def _elementwise(t: Translation, node: Node) -> Compact:
    return mapped(t, node, _FORMULAS[node.op])


@exports(ew.CAST, ew.BITCAST)
def _conversion(t: Translation, node: Node) -> Compact:
    value, shape = t.compact(node.inputs[0])
    convert = conversions.converted if node.op is ew.CAST else conversions.reinterpreted
    return Compact(convert(value, node.dtype), shape)


@exports(CONSTANT)
def _constant(t: Translation, node: Node) -> Compact:
    return Compact(t.builder.constant(scalar_of(node)), ())


@exports(FORMULA)
def _formula(t: Translation, node: Node) -> Value:
    return t.sizes.scalar(node["formula"])


@exports(IOTA)
def _iota(t: Translation, node: Node) -> Value:
    return t.iota(node["size"])
