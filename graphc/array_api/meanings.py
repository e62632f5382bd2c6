"""Elementwise functions on tensors that `gc` lacks, or for which the standard asks other results."""

from __future__ import annotations

from collections.abc import Callable

from graphc.ir import dtypes
from graphc.tensors import Tensor, maths
from graphc.tensors.operands import Operand, as_tensor, cast, promoted


def floor_divide(x: Operand, y: Operand) -> Tensor:
    """With an infinite operand it is the plain quotient, where Python's is NaN or -1."""
    x, y = promoted("floor_divide", x, y)
    whole = maths.floor_divide(x, y)
    return maths.where(x.isinf() | y.isinf(), x / y, whole) if dtypes.is_float(x.dtype) else whole


def trunc(x: Tensor) -> Tensor:
    """The nearest whole number towards 0."""
    return maths.where(x < 0, x.ceil(), x.floor()) if dtypes.is_inexact(x.dtype) else x


def on_truth(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*(cast(as_tensor(x, "logical"), dtypes.bool_) for x in operands))
