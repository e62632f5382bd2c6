"""Elementwise primitives. All inputs have the result's shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from graphc.errors import DTypeError
from graphc.ir import arithmetic, checks, dtypes
from graphc.ir.dtypes import ALL, FLOATS, INTEGERS, NUMBERS, Array, DType
from graphc.ir.forms import OF_X, OF_X_AND_Y, Saved, Signature
from graphc.ir.gradients import GradientRule, Gradients, to_first, to_none, widened
from graphc.ir.node import Fields, Node, Op, Type
from graphc.symbolic import Evaluator, Fact, Size

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.codegen.loop_ir import Value
    from graphc.tensors.core import Tensor

_BITS = (dtypes.bool_, *INTEGERS)


class Elementwise(Op):
    """An op on `arity` operands, of one of the dtypes that it `takes`. Files and users' rules can name it.

    `numpy(*arrays)` is its meaning, and `emit(k, *values)` writes that in the loop IR with the builder `k`.
    Both get 16-bit floats as float32, and then the attributes. `cost` is roughly in additions; the scheduler
    weighs it against storing the value.
    """

    def __init__(
        self,
        name: str,
        arity: int,
        takes: tuple[DType, ...],
        numpy: Callable[..., Any],
        emit: Callable[..., Value],
        *,
        gives: DType | None = None,
        cost: int = 1,
        **fields: Unpack[Fields],
    ) -> None:
        fields.setdefault("saved", Saved(arity))
        fields.setdefault("signature", {1: OF_X, 2: OF_X_AND_Y}.get(arity))
        super().__init__(name, **fields)
        self.arity, self.takes, self.gives, self.cost = arity, takes, gives, cost
        self.numpy, self.emit = numpy, emit

    def check(self, *inputs: Any, **attributes: Any) -> None:
        checks.alike(*inputs)

    def is_defined_for(self, dtype: DType) -> bool:
        return dtype in self.takes or (self.takes_complex and dtypes.is_complex(dtype))

    def infer(self, node: Node) -> Type:
        operand = node.inputs[-1]
        if not self.is_defined_for(operand.dtype):
            raise DTypeError(f"{self.name}: not defined for {operand.dtype}; convert it with astype")
        return operand.shape, operand.dtype if self.gives is None else self.gives

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        working = (dtypes.convert(value, dtypes.working(value.dtype)) for value in values)
        return dtypes.convert(np.asarray(self.numpy(*working, **node.attributes)), node.dtype)


def _unary(instruction: str) -> Callable[..., Value]:
    return lambda k, x: k.pure(instruction, x)


def _binary(instruction: str) -> Callable[..., Value]:
    return lambda k, a, b: k.binary(instruction, a, b)


def in_float64(numpy: Callable[..., Any]) -> Callable[..., Any]:
    """So that the reference is as good as correctly rounded."""
    return lambda *arrays: numpy(*(x.astype(dtypes.float64) for x in arrays))


# Arithmetic. A holomorphic function's gradient rule holds for complex numbers as it stands.

_also_complex = partial(Elementwise, takes_complex=True)

NEGATIVE = _also_complex(
    "negative", 1, NUMBERS, np.negative, lambda k, x: -x, gradient=lambda t, g, y, x: [-g]
)
ADD = _also_complex("add", 2, NUMBERS, np.add, _binary("add"), gradient=lambda t, g, y, a, b: [g, g])
SUBTRACT = _also_complex(
    "subtract", 2, NUMBERS, np.subtract, _binary("subtract"), gradient=lambda t, g, y, a, b: [g, -g]
)
MULTIPLY = _also_complex(
    "multiply", 2, NUMBERS, np.multiply, _binary("multiply"), gradient=lambda t, g, y, a, b: [g * b, g * a]
)
DIVIDE = _also_complex(
    "divide",
    2,
    FLOATS,
    numpy=np.divide,
    emit=_binary("divide"),
    gradient=widened(lambda t, g, y, a, b: [g / b, -g * (y / b)]),
    cost=4,
)
FLOOR_DIVIDE = Elementwise(
    "floor_divide",
    2,
    NUMBERS,
    numpy=np.floor_divide,
    emit=lambda k, a, b: arithmetic.floor_divmod(k, a, b)[0],
    gradient=to_none,
    cost=16,
)
REMAINDER = Elementwise(
    "remainder",
    2,
    NUMBERS,
    numpy=np.remainder,
    emit=lambda k, a, b: arithmetic.floor_divmod(k, a, b)[1],
    gradient=widened(lambda t, g, y, a, b: [g, -g * (a // b)]),
    cost=16,
)


def _power(base: Array, exponent: Array) -> Any:
    if dtypes.is_float(base.dtype):
        # Contiguous copies: NumPy takes a square root for a broadcast 0.5, which differs at -inf and -0.
        wide = (np.array(x, dtypes.float64).ravel() for x in (base, exponent))
        return np.power(*wide).reshape(base.shape)
    # 1 / base**n, truncated: only 1 and -1 leave anything.
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


def _power_gradient(t: Toolkit, g: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> Gradients:
    # The inner choices keep infinity out of the unused branch, where the next order would multiply it by 0.
    constant, vanishes = exponent == 0, (base == 0) & (exponent.real >= 0)
    return (
        t.where(constant, 0, g * (exponent * base ** t.where(constant, 0, exponent - 1))),
        g * (y * t.where(vanishes, 1, base).log()),
    )


POW = _also_complex("pow", 2, NUMBERS, _power, arithmetic.power, gradient=widened(_power_gradient), cost=32)

# Steps

FLOOR = Elementwise("floor", 1, FLOATS, np.floor, _unary("floor"), gradient=to_none)
CEIL = Elementwise("ceil", 1, FLOATS, np.ceil, _unary("ceil"), gradient=to_none)
ROUND = Elementwise("round", 1, FLOATS, np.rint, _unary("round"), gradient=to_none)

# Smooth functions


def _function(
    name: str,
    numpy: Callable[..., Any],
    gradient: GradientRule,
    cost: int = 16,
    signature: Signature | None = OF_X,
    takes_complex: bool = True,
) -> Elementwise:
    """One that `codegen/maths.py` has under this name."""
    return Elementwise(
        name,
        1,
        FLOATS,
        numpy=in_float64(numpy),
        emit=lambda k, x: k.maths(name, x),
        gradient=gradient,
        cost=cost,
        signature=signature,
        takes_complex=takes_complex,
    )


SQRT = _also_complex(
    "sqrt",
    1,
    FLOATS,
    numpy=in_float64(np.sqrt),
    emit=_unary("sqrt"),
    gradient=widened(lambda t, g, y, x: [g / (2 * y)]),
    cost=8,
)
EXP = _function("exp", np.exp, lambda t, g, y, x: [g * y])
# The exponential of what is at most 0. A result that would be subnormal may be 0, which makes it cheaper.
SOFTMAX_WEIGHT = _function(
    "softmax_weight", np.exp, EXP.gradient, cost=12, signature=None, takes_complex=False
)
EXPM1 = _function("expm1", np.expm1, widened(lambda t, g, y, x: [g * x.exp()]))
LOG = _function("log", np.log, lambda t, g, y, x: [g / x])
LOG1P = _function("log1p", np.log1p, widened(lambda t, g, y, x: [g / (1 + x)]))
SIN = _function("sin", np.sin, widened(lambda t, g, y, x: [g * x.cos()]))
COS = _function("cos", np.cos, widened(lambda t, g, y, x: [-g * x.sin()]))
TANH = _function("tanh", np.tanh, widened(lambda t, g, y, x: [g * (1 - y * y)]))
ERF = _function(
    "erf",
    np.vectorize(math.erf, otypes=[float]),
    widened(lambda t, g, y, x: [g * ((-x * x).exp() * (2 / math.sqrt(math.pi)))]),
    takes_complex=False,
)
SIGMOID = _function(
    "sigmoid",
    lambda x: 1 / (1 + np.exp(-x)),
    widened(lambda t, g, y, x: [g * (y * (1 - y))]),
    takes_complex=False,
)

# Bits and comparisons

INVERT = Elementwise("invert", 1, _BITS, np.invert, lambda k, x: ~x)
AND = Elementwise("bitwise_and", 2, _BITS, np.bitwise_and, _binary("and"))
OR = Elementwise("bitwise_or", 2, _BITS, np.bitwise_or, _binary("or"))
XOR = Elementwise("bitwise_xor", 2, _BITS, np.bitwise_xor, _binary("xor"))
LEFT_SHIFT = Elementwise("left_shift", 2, INTEGERS, np.left_shift, partial(arithmetic.shift, op="left_shift"))
RIGHT_SHIFT = Elementwise(
    "right_shift", 2, INTEGERS, np.right_shift, partial(arithmetic.shift, op="right_shift")
)
EQUAL = _also_complex("equal", 2, ALL, np.equal, _binary("equal"), gives=dtypes.bool_)
NOT_EQUAL = _also_complex("not_equal", 2, ALL, np.not_equal, _binary("not_equal"), gives=dtypes.bool_)
LESS, LESS_EQUAL = (
    Elementwise(op, 2, ALL, getattr(np, op), partial(arithmetic.compare, op=op), gives=dtypes.bool_)
    for op in ("less", "less_equal")
)

# Choices


def _extreme(name: str, largest: bool) -> Elementwise:
    def numpy(a: Array, b: Array) -> Any:
        """Spelt out because NumPy leaves the choice between 0.0 and -0.0 to the host."""
        return np.where((a > b if largest else a < b) | (a != a), a, b)

    def gradient(t: Toolkit, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        a_loses, b_loses = (a < b, b < a) if largest else (a > b, b > a)
        share = t.where(a == b, g * 0.5, g)
        return t.where(a_loses, 0, share), t.where(b_loses, 0, share)

    return Elementwise(name, 2, ALL, numpy, partial(arithmetic.extreme, largest=largest), gradient=gradient)


MAXIMUM, MINIMUM = _extreme("maximum", largest=True), _extreme("minimum", largest=False)
ABS = Elementwise(
    "abs",
    1,
    NUMBERS,
    numpy=np.abs,
    emit=arithmetic.absolute,
    gradient=lambda t, g, y, x: [t.where(x > 0, g, t.where(x < 0, -g, 0))],
)


class _Where(Elementwise):
    def check(self, condition: Node, a: Node, b: Node) -> None:
        checks.expect(
            (condition.shape, condition.dtype) == (a.shape, dtypes.bool_), "its condition is no mask"
        )
        checks.alike(a, b)

    def gradient(
        self, t: Toolkit, g: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor
    ) -> Gradients:
        if a.node is b.node:
            return None, g, None
        return None, t.where(condition, g, 0), t.where(condition, 0, g)


WHERE = _Where(
    "where",
    3,
    ALL,
    np.where,
    lambda k, *values: k.select(*values),
    signature=Signature(("condition", "x", "y")),
    takes_complex=True,
)

# Conversions and markers


def _unchanged(*arguments: Any, **attributes: Any) -> Any:
    return arguments[-1]


class _Conversion(Elementwise):
    """To the attribute `dtype`. Kernels convert between stored forms in `codegen/conversions.py`."""

    def __init__(self, name: str, numpy: Callable[..., Any], function: str, **fields: Unpack[Fields]) -> None:
        fields["saved"] = Saved(1, dtype="dtype")
        fields["signature"] = Signature(("x",), options=("dtype",), name=function)
        super().__init__(name, 1, ALL, numpy, _unchanged, **fields)

    def infer(self, node: Node) -> Type:
        dtypes.check_keeps_parts(node.inputs[0].dtype, node["dtype"], "astype")
        return node.inputs[0].shape, node["dtype"]

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.asarray(self.numpy(values[0], node.dtype))


def _check_widths(x: Node, dtype: DType) -> None:
    fits = x.dtype.itemsize == dtype.itemsize and {x.dtype, dtype} <= set(NUMBERS)
    checks.expect(fits, "the widths differ")


CAST = _Conversion("cast", dtypes.convert, "astype", gradient=to_first, takes_complex=True)
BITCAST = _Conversion(
    "bitcast", lambda x, dtype: x.view(dtype), "bitcast", check=_check_widths, gradient=to_none
)


class _Marker(Elementwise):
    """Its input. It is gone before a kernel is emitted."""

    def __init__(
        self, name: str, takes: tuple[DType, ...] = ALL, cost: int = 0, **fields: Unpack[Fields]
    ) -> None:
        fields["signature"] = None
        super().__init__(name, 1, takes, _unchanged, _unchanged, cost=cost, **fields)


class _CheckIndex(_Marker):
    """An int64 index into an axis of `size`, counted from the end if it is negative and `wrap` is set.

    A program that depends on one outside the axis raises `IndexRangeError`, naming the `caller`.
    """

    def bounds(self, x: Node, size: Size, wrap: bool, caller: str) -> Iterator[Fact]:
        yield 0, "<=", size
        yield from checks.in_int64(size)

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.asarray(values[0] + (values[0] < 0) * node["wrap"] * sizes(node["size"]))


CHECK_INDEX = _CheckIndex(
    "check_index", (dtypes.int64,), cost=1, saved=Saved(1, size="size", wrap="flag", caller="text")
)
COPY = _Marker("copy", gradient=to_first, saved=None)  # a result of its own, told apart by its `number`
STOP_GRADIENT = _Marker("stop_gradient", gradient=to_none, takes_complex=True)


# Complex numbers. A cotangent `g` stands for the linear map from a change `dz` to `real(g * dz)`, as in JAX.


class _Reparting(Elementwise):
    """Between complex numbers and their parts. It is gone before a kernel is emitted."""

    def __init__(self, name: str, arity: int, numpy: Callable[..., Any], gradient: GradientRule) -> None:
        takes = dtypes.COMPLEX if arity == 1 else (dtypes.float32, dtypes.float64)
        super().__init__(
            name, arity, takes, numpy, _unchanged, gradient=gradient, signature=None, takes_complex=arity == 1
        )

    def infer(self, node: Node) -> Type:
        shape, dtype = super().infer(node)
        return shape, dtypes.real_of(dtype) if self.arity == 1 else dtypes.complex_of(dtype)


COMPLEX = _Reparting(
    "complex", 2, lambda *parts: dtypes.from_pairs(np.stack(parts, -1)), lambda t, g, y, *x: [g.real, -g.imag]
)
REAL = _Reparting("real", 1, np.real, to_first)
IMAG = _Reparting("imag", 1, np.imag, lambda t, g, y, x: [t.apply(COMPLEX, t.zeros(g.shape, g.dtype), -g)])
