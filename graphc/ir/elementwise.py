"""Elementwise primitives. All inputs have the result's shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphc.errors import DTypeError
from graphc.ir import dtypes
from graphc.ir.dtypes import ALL, FLOATS, INTEGERS, NUMBERS, Array, DType
from graphc.ir.node import Node, Op, Type
from graphc.symbolic import Evaluator

_BITS = (dtypes.bool_, *INTEGERS)


class Elementwise(Op):
    """`cost` is roughly in additions; the scheduler weighs it against storing the value."""

    def __init__(
        self,
        name: str,
        meaning: Callable[..., Any],
        takes: tuple[DType, ...] = ALL,
        *,
        gives: DType | None = None,
        cost: int = 1,
    ) -> None:
        super().__init__(name)
        self.meaning, self.takes, self.gives, self.cost = meaning, takes, gives, cost

    def infer(self, node: Node) -> Type:
        operand = node.inputs[-1]
        if operand.dtype not in self.takes:
            raise DTypeError(f"{self.name}: not defined for {operand.dtype}; convert it with astype")
        return operand.shape, operand.dtype if self.gives is None else self.gives

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        result = self.meaning(*(dtypes.convert(value, dtypes.working(value.dtype)) for value in values))
        return dtypes.convert(np.asarray(result), node.dtype)


class _Conversion(Elementwise):
    def infer(self, node: Node) -> Type:
        return node.inputs[0].shape, node["dtype"]

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.asarray(self.meaning(values[0], node.dtype))


class _Identity(Elementwise):
    def __init__(self, name: str) -> None:
        super().__init__(name, lambda x: x, cost=0)


class _CheckIndex(Elementwise):
    """An int64 index into an axis of `size`, counted from the end if it is negative and `wrap` is set.

    A program that depends on one outside the axis raises `IndexRangeError`, naming the `caller`.
    """

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.asarray(values[0] + (values[0] < 0) * node["wrap"] * sizes(node["size"]))


def _function(name: str, meaning: Callable[[Array], Any], cost: int = 16) -> Elementwise:
    """Worked out in float64, so that the reference is as good as correctly rounded."""
    return Elementwise(name, lambda x: meaning(x.astype(dtypes.float64)), FLOATS, cost=cost)


def _power(base: Array, exponent: Array) -> Any:
    if dtypes.is_float(base.dtype):
        # Contiguous copies: NumPy takes a square root for a broadcast 0.5, which differs at -inf and -0.
        wide = (np.array(x, dtypes.float64).ravel() for x in (base, exponent))
        return np.power(*wide).reshape(base.shape)
    # 1 / base**n, truncated: only 1 and -1 leave anything.
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


def _extreme(first_wins: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    """Spelt out because NumPy leaves the choice between 0.0 and -0.0 to the host."""
    return lambda a, b: np.where(first_wins(a, b) | (a != a), a, b)


NEGATIVE = Elementwise("negative", np.negative, NUMBERS)
ABS = Elementwise("abs", np.abs, NUMBERS)
INVERT = Elementwise("invert", np.invert, _BITS)
FLOOR = Elementwise("floor", np.floor, FLOATS)
CEIL = Elementwise("ceil", np.ceil, FLOATS)
ROUND = Elementwise("round", np.rint, FLOATS)
SQRT = _function("sqrt", np.sqrt, cost=8)
EXP = _function("exp", np.exp)
# The exponential of what is at most 0. A result that would be subnormal may be 0, which makes it cheaper.
SOFTMAX_WEIGHT = _function("softmax_weight", np.exp, cost=12)
EXPM1 = _function("expm1", np.expm1)
LOG = _function("log", np.log)
LOG1P = _function("log1p", np.log1p)
SIN = _function("sin", np.sin)
COS = _function("cos", np.cos)
TANH = _function("tanh", np.tanh)
ERF = _function("erf", np.vectorize(math.erf, otypes=[float]))
SIGMOID = _function("sigmoid", lambda x: 1 / (1 + np.exp(-x)))

ADD = Elementwise("add", np.add, NUMBERS)
SUBTRACT = Elementwise("subtract", np.subtract, NUMBERS)
MULTIPLY = Elementwise("multiply", np.multiply, NUMBERS)
DIVIDE = Elementwise("divide", np.divide, FLOATS, cost=4)
FLOOR_DIVIDE = Elementwise("floor_divide", np.floor_divide, NUMBERS, cost=16)
REMAINDER = Elementwise("remainder", np.remainder, NUMBERS, cost=16)
POW = Elementwise("pow", _power, NUMBERS, cost=32)
MAXIMUM = Elementwise("maximum", _extreme(np.greater))
MINIMUM = Elementwise("minimum", _extreme(np.less))
AND = Elementwise("bitwise_and", np.bitwise_and, _BITS)
OR = Elementwise("bitwise_or", np.bitwise_or, _BITS)
XOR = Elementwise("bitwise_xor", np.bitwise_xor, _BITS)
LEFT_SHIFT = Elementwise("left_shift", np.left_shift, INTEGERS)
RIGHT_SHIFT = Elementwise("right_shift", np.right_shift, INTEGERS)
EQUAL = Elementwise("equal", np.equal, gives=dtypes.bool_)
NOT_EQUAL = Elementwise("not_equal", np.not_equal, gives=dtypes.bool_)
LESS = Elementwise("less", np.less, gives=dtypes.bool_)
LESS_EQUAL = Elementwise("less_equal", np.less_equal, gives=dtypes.bool_)
WHERE = Elementwise("where", np.where)

CAST = _Conversion("cast", dtypes.convert)
BITCAST = _Conversion("bitcast", lambda x, dtype: x.view(dtype))
CHECK_INDEX = _CheckIndex("check_index", lambda x: x, (dtypes.int64,))
COPY = _Identity("copy")  # a result of its own, told apart by its `number`
STOP_GRADIENT = _Identity("stop_gradient")
