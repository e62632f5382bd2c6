"""Arithmetic, logic, comparisons and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from graphc.errors import DTypeError
from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.onnx import narrow
from graphc.onnx.reading import bits_of, dtype_of, element_type_of
from graphc.onnx.registry import chosen, op, ops
from graphc.tensors import Tensor, floats, maths, trigonometry
from graphc.tensors.operands import cast, widen, wrap


def in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An op of several steps rounds to 16 bits only at its end."""

    @functools.wraps(function)
    def wide(x: Tensor, *rest: Tensor, **attributes: object) -> Tensor:
        return cast(function(widen(x), *rest, **attributes), x.dtype)

    return wide


ops(
    {
        "Abs": maths.abs,
        "Neg": maths.negative,
        "Sign": maths.sign,
        "Floor": maths.floor,
        "Ceil": maths.ceil,
        "Round": lambda x: maths.round(x),
        "Reciprocal": lambda x: 1 / x,
        "Sqrt": maths.sqrt,
        "Exp": maths.exp,
        "Expm1": maths.expm1,
        "Log1p": maths.log1p,
        "Sin": maths.sin,
        "Cos": maths.cos,
        "Tanh": maths.tanh,
        "Tan": trigonometry.tan,
        "Asin": trigonometry.arcsin,
        "Acos": trigonometry.arccos,
        "Atan": trigonometry.arctan,
        "Sinh": trigonometry.sinh,
        "Cosh": trigonometry.cosh,
        "Asinh": trigonometry.arcsinh,
        "Acosh": trigonometry.arccosh,
        "Atanh": trigonometry.arctanh,
        "Erf": lambda x: cast(maths.erf(x), x.dtype),
        "IsNaN": maths.isnan,
        "Add": maths.add,
        "Sub": maths.subtract,
        "Mul": maths.multiply,
        "Max": lambda *terms: functools.reduce(maths.maximum, terms),
        "Min": lambda *terms: functools.reduce(maths.minimum, terms),
        "Sum": in_float32(lambda *terms: functools.reduce(maths.add, terms)),
        "Mean": in_float32(lambda *terms: functools.reduce(maths.add, terms) / len(terms)),
        "Equal": maths.equal,
        "Less": maths.less,
        "LessOrEqual": maths.less_equal,
        "Greater": lambda a, b: maths.less(b, a),
        "GreaterOrEqual": lambda a, b: maths.less_equal(b, a),
        "Where": maths.where,
    }
)
op("Not", "BitwiseNot")(maths.invert)
op("And", "BitwiseAnd")(maths.bitwise_and)
op("Or", "BitwiseOr")(maths.bitwise_or)
op("Xor", "BitwiseXor")(maths.bitwise_xor)


@op("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """A bound that is left out is the dtype's last finite value."""
    if dtypes.is_float(x.dtype):
        largest = float(np.nextafter(np.array(np.inf, x.dtype), np.array(0, x.dtype)))
        min, max = -largest if min is None else min, largest if max is None else max
    return maths.clip(x, min, max)


def _rounds_away_from_zero(a: Tensor, b: Tensor) -> Tensor:
    """Where `a // b`, which rounds down, is not the quotient that ONNX truncates."""
    return ((a < 0) ^ (b < 0)) & (a % b != 0)


@op("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if dtypes.is_float(a.dtype) else a // b + cast(_rounds_away_from_zero(a, b), a.dtype)


@op("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if not fmod:
        return a % b
    if dtypes.is_float(a.dtype):
        return floats.copysign(abs(a) % abs(b), a)
    return maths.where(_rounds_away_from_zero(a, b), a % b - b, a % b)


@op("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if dtypes.is_float(base.dtype) == dtypes.is_float(exponent.dtype) and exponent.dtype != dtypes.uint64:
        return cast(base**exponent, base.dtype)
    wide = dtypes.float64 if dtypes.is_float(exponent.dtype) else dtypes.working(base.dtype)
    return cast(cast(base, wide) ** cast(exponent, wide), base.dtype)


@op("BitShift")
def shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    return chosen("direction", direction, {"LEFT": maths.left_shift, "RIGHT": maths.right_shift})(x, count)


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@op("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if narrow.is_text(x) != (to == TensorProto.STRING):
        raise UnsupportedError("graphc has no string type that converts to or from numbers")
    if isinstance(x, narrow.Narrow) and to == x.element_type and not dtypes.is_float(x.dtype):
        return x
    if narrow.is_narrow(to):
        return narrow.rounded_to(x, to, bool(saturate), round_mode)
    return maths.astype(wrap(x.node, x.history), dtype_of(to))[...]


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast_to(x, to=element_type_of(like), saturate=saturate, round_mode=round_mode)


@op("BitCast")
def bitcast(x: Tensor, *, to: int) -> Tensor:
    if bits_of(to) != bits_of(element_type_of(x)):
        raise DTypeError(f"{narrow.type_name(element_type_of(x))} is not as wide as {narrow.type_name(to)}")
    x = narrow.to_bits(x, x.element_type) if isinstance(x, narrow.Narrow) else x
    if narrow.is_narrow(to):
        return narrow.from_bits(maths.bitcast(x, dtypes.uint8), to)
    return x != 0 if dtype_of(to) == dtypes.bool_ else maths.bitcast(x, dtype_of(to))[...]
