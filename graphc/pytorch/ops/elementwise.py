"""Elementwise ops. As in PyTorch, each works in its result's dtype, or in float32 if that has 16 bits."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from graphc.ir import dtypes
from graphc.pytorch.ops.arguments import common_operands, typed
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.tensors import Tensor, activations, floats, logarithms, maths
from graphc.tensors.operands import cast


def operands(call: Call, *values: Any) -> list[Any]:
    """None stays None."""
    return [None if value is None else typed(value, dtypes.working(call.dtype)) for value in values]


def pointwise(table: Mapping[str, Callable[..., Tensor]]) -> None:
    """Lower ops whose arguments are all operands."""
    for names, function in table.items():
        lowers(*names.split())(lambda *values, call, function=function: function(*operands(call, *values)))


def _predicate(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *values, call: function(*common_operands(call, *values))


def _logical(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *values: function(*(cast(value, dtypes.bool_) for value in values))


def truncated(x: Tensor) -> Tensor:
    return maths.where(x < 0, maths.ceil(x), maths.floor(x)) if dtypes.is_float(x.dtype) else x


def _fmod(x: Tensor, y: Tensor) -> Tensor:
    if dtypes.is_float(x.dtype):
        return floats.copysign(abs(x) % abs(y), x)
    rest = x % y
    return maths.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _divided_towards_zero(x: Tensor, y: Tensor) -> Tensor:
    return truncated(x / y) if dtypes.is_float(x.dtype) else (x - _fmod(x, y)) // y


def _scaled(y: Any, alpha: Any, call: Call) -> Any:
    return (
        operands(call, y)[0]
        if isinstance(alpha, int) and alpha == 1
        else operator.mul(*operands(call, y, alpha))
    )


@lowers("add", "prims.add")
def add(x: Any, y: Any, alpha: Any = 1, *, call: Call) -> Tensor:
    return maths.add(operands(call, x)[0], _scaled(y, alpha, call))


@lowers("sub", "prims.sub")
def subtract(x: Any, y: Any, alpha: Any = 1, *, call: Call) -> Tensor:
    return maths.subtract(operands(call, x)[0], _scaled(y, alpha, call))


@lowers("div", "true_divide", "prims.div")
def divide(x: Any, y: Any, *, rounding_mode: str | None = None, call: Call) -> Tensor:
    x, y = operands(call, x, y)
    if rounding_mode is None and dtypes.is_float(x.dtype):
        return maths.divide(x, y)
    return maths.floor_divide(x, y) if rounding_mode == "floor" else _divided_towards_zero(x, y)


@lowers("pow", "prims.pow")
def power(x: Any, exponent: Any, *, call: Call) -> Tensor:
    roots = {0.5: maths.sqrt, -0.5: maths.rsqrt}  # PyTorch takes these for roots, also at -0 and -inf
    if isinstance(exponent, float) and exponent in roots:
        return roots[exponent](*operands(call, x))
    return maths.pow(*operands(call, x, exponent))


@lowers("where", "prims.where")
def where(condition: Tensor, x: Any, y: Any, *, call: Call) -> Tensor:
    return maths.where(condition, typed(x, call.dtype), typed(y, call.dtype))


@lowers("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return maths.where(mask, typed(value, x.dtype), x)


@lowers("round", "prims.round")
def rounded(x: Tensor, *, decimals: int = 0) -> Tensor:
    return maths.round(x, decimals)


@lowers("gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return activations.gelu(x, approximate)


lower_all(
    {
        "eq prims.eq": _predicate(maths.equal),
        "ne prims.ne": _predicate(maths.not_equal),
        "lt prims.lt": _predicate(operator.lt),
        "le prims.le": _predicate(operator.le),
        "gt prims.gt": _predicate(operator.gt),
        "ge prims.ge": _predicate(operator.ge),
        "logical_and": _logical(maths.bitwise_and),
        "logical_or": _logical(maths.bitwise_or),
        "logical_xor": _logical(maths.bitwise_xor),
        "logical_not": _logical(maths.invert),
        "isnan": maths.isnan,
        "isinf": maths.isinf,
        "prims.isfinite": maths.isfinite,
        "signbit prims.signbit": floats.signbit,
        "relu": activations.relu,
        "silu": activations.silu,
    }
)
pointwise(
    {
        "mul prims.mul": maths.multiply,
        "floor_divide": maths.floor_divide,
        "remainder prims.remainder": maths.remainder,
        "fmod prims.fmod": _fmod,
        "maximum prims.maximum max.other": maths.maximum,
        "minimum prims.minimum min.other": maths.minimum,
        "fmax prims.fmax": lambda x, y: maths.where((x > y) | (y != y), x, y),
        "fmin prims.fmin": lambda x, y: maths.where((x < y) | (y != y), x, y),
        "clamp hardtanh": maths.clip,
        "clamp_min": maths.maximum,
        "clamp_max": maths.minimum,
        "copysign": floats.copysign,
        "bitwise_and prims.bitwise_and": maths.bitwise_and,
        "bitwise_or prims.bitwise_or": maths.bitwise_or,
        "bitwise_xor prims.bitwise_xor": maths.bitwise_xor,
        "bitwise_not prims.bitwise_not": maths.invert,
        "bitwise_left_shift __lshift__ prims.shift_left": maths.left_shift,
        "bitwise_right_shift __rshift__ prims.shift_right_arithmetic": maths.right_shift,
        "neg prims.neg": maths.negative,
        "abs prims.abs": maths.abs,
        "sign sgn prims.sign": lambda x: maths.where(x != x, False, maths.sign(x)),
        "floor prims.floor": maths.floor,
        "ceil prims.ceil": maths.ceil,
        "trunc prims.trunc": truncated,
        "reciprocal prims.reciprocal": lambda x: 1 / x,
        "sqrt prims.sqrt": maths.sqrt,
        "rsqrt prims.rsqrt": maths.rsqrt,
        "exp prims.exp": maths.exp,
        "exp2 prims.exp2": logarithms.exp2,
        "expm1 prims.expm1": maths.expm1,
        "log prims.log": maths.log,
        "log2 prims.log2": logarithms.log2,
        "log10 prims.log10": logarithms.log10,
        "log1p prims.log1p": maths.log1p,
        "sin prims.sin": maths.sin,
        "cos prims.cos": maths.cos,
        "tanh prims.tanh": maths.tanh,
        "erf prims.erf": maths.erf,
        "sigmoid": maths.sigmoid,
    }
)
