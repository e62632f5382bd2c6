"""Activations, softmax and the norms. Each is one op, which works in float32 or wider."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphc.errors import ShapeError, UsageError
from graphc.ir.dtypes import HALVES, working
from graphc.ir.elementwise import EXP, SOFTMAX_WEIGHT
from graphc.ir.node import Op
from graphc.ir.structured import MAX
from graphc.tensors import maths
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.operands import (
    Axes,
    Operand,
    apply,
    as_axes,
    as_float,
    as_tensor,
    cast,
    composite,
    fit,
    promoted,
    scalar,
    stretch,
    widen,
)
from graphc.tensors.reductions import reduce

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


# GELU's approximation is (1 + tanh(u)) / 2 of x, where u = GELU_SLOPE * (x + GELU_CUBIC * x ** 3).
GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@composite
def RELU(x: Tensor) -> Tensor:
    return maths.where(x <= False, False, x)  # False is 0 in every dtype


def relu(x: Operand) -> Tensor:
    """`maximum(x, 0)`."""
    return apply(RELU, as_tensor(x, "relu"))


@composite
def GELU(x: Tensor, approximate: str) -> Tensor:
    wide = widen(x)
    if approximate == "none":
        return cast(wide * 0.5 * (1 + maths.erf(wide * math.sqrt(0.5))), x.dtype)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and loses no digits for negative x.
    slope = 2 * GELU_SLOPE
    return cast(wide * maths.sigmoid(wide * (slope + wide * wide * (slope * GELU_CUBIC))), x.dtype)


def gelu(x: Operand, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function at `x`, or with "tanh" its usual approximation."""
    if approximate not in ("none", "tanh"):
        raise UsageError(f"gelu: approximate is 'none' or 'tanh', not {approximate!r}")
    return apply(GELU, as_float(x, "gelu"), approximate=approximate)


@composite
def SILU(x: Tensor) -> Tensor:
    return cast(widen(x) * maths.sigmoid(widen(x)), x.dtype)


def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)`."""
    return apply(SILU, as_float(x, "silu"))


def _below_top(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return widen(x) - maths.without_gradient(reduce(MAX, widen(x), axes, True))


@composite
def SOFTMAX(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    weights = apply(SOFTMAX_WEIGHT if x.dtype in HALVES else EXP, _below_top(x, axes))
    return cast(weights * (1 / weights.sum(axes, keepdims=True)), x.dtype)


@composite
def LOG_SOFTMAX(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    shifted = _below_top(x, axes)
    return cast(shifted - maths.log(maths.exp(shifted).sum(axes, keepdims=True)), x.dtype)


def _along(op: Op, value: Operand, axis: Axes) -> Tensor:
    x = as_float(value, op.name)
    return apply(op, x, axes=tuple(sorted(as_axes(axis, x.ndim, op.name))))


@advises_on_keywords
def softmax(x: Operand, axis: Axes = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return _along(SOFTMAX, x, axis)


@advises_on_keywords
def log_softmax(x: Operand, axis: Axes = -1) -> Tensor:
    """`log(softmax(x))`, without overflow."""
    return _along(LOG_SOFTMAX, x, axis)


def _normalised(
    x: Tensor, centred: Tensor, affine: tuple[Tensor, ...], eps: Tensor, has_weight: bool
) -> Tensor:
    result = centred * maths.rsqrt((centred * centred).mean(-1, keepdims=True) + eps)
    for at, operand in enumerate(affine):
        result = result * widen(operand) if has_weight and at == 0 else result + widen(operand)
    return cast(result, x.dtype)


@composite
def LAYER_NORM(x: Tensor, eps: Tensor, *affine: Tensor, has_weight: bool) -> Tensor:
    return _normalised(x, widen(x) - widen(x).mean(-1, keepdims=True), affine, eps, has_weight)


@composite
def RMS_NORM(x: Tensor, eps: Tensor, *affine: Tensor, has_weight: bool) -> Tensor:
    return _normalised(x, widen(x), affine, eps, has_weight)


def _norm(op: Op, x: Operand, weight: Operand | None, bias: Operand | None, eps: float) -> Tensor:
    x, *affine = promoted(op.name, x, *(item for item in (weight, bias) if item is not None), floating=True)
    if not x.ndim:
        raise ShapeError(f"{op.name}: it works over the last axis, but the tensor has none")
    complaints = [f"{op.name}: a weight or bias of shape {a.shape} does not fit {x.shape}" for a in affine]
    for operand, complaint in zip(affine, complaints):
        if operand.shape[-1:] not in ((), (1,)) and isinstance(operand.shape[-1], int):
            x = fit(x, (*x.shape[:-1], operand.shape[-1]), complaint)
    affine = [stretch(operand, x.shape, complaint) for operand, complaint in zip(affine, complaints)]
    return apply(op, x, scalar(eps, working(x.dtype), op.name), *affine, has_weight=weight is not None)


def layer_norm(
    x: Operand, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over the last axis."""
    return _norm(LAYER_NORM, x, weight, bias, eps)


def rms_norm(
    x: Operand, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight + bias`, over the last axis."""
    return _norm(RMS_NORM, x, weight, bias, eps)
