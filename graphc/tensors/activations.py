"""Activations, softmax and the norms. Each is one op, which works in float32 or wider.

Their own gradient rules take fewer passes and stored values than their bodies would give.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from graphc.errors import ShapeError, UsageError
from graphc.ir import checks
from graphc.ir.dtypes import HALVES, working
from graphc.ir.elementwise import EXP, SOFTMAX_WEIGHT
from graphc.ir.forms import ALONG_AXES, OF_X, Saved, Signature
from graphc.ir.gradients import Gradients, widened
from graphc.ir.node import Fields, Node, Op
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
    before_broadcast,
    cast,
    composite,
    fit,
    number_or_node,
    promoted,
    scalar,
    stretch,
    widen,
)
from graphc.tensors.reductions import reduce

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.core import Tensor


# GELU's approximation is (1 + tanh(u)) / 2 of x, where u = GELU_SLOPE * (x + GELU_CUBIC * x ** 3).
GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@composite(gradient=lambda t, g, y, x: [maths.where(y <= 0, 0, g)], saved=Saved(1), signature=OF_X)
def RELU(x: Tensor) -> Tensor:
    return maths.where(x <= False, False, x)  # False is 0 in every dtype


def relu(x: Operand) -> Tensor:
    """`maximum(x, 0)`."""
    return apply(RELU, as_tensor(x, "relu"))


def _check_gelu(x: Node, approximate: str) -> None:
    checks.floats(x)
    checks.expect(approximate in ("none", "tanh"), f"there is no approximation {approximate!r:.60}")


def _gelu_gradient(t: Toolkit, g: Tensor, y: Tensor, x: Tensor, approximate: str) -> Gradients:
    if approximate == "none":
        density = maths.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return [g * (0.5 * (1 + maths.erf(x * math.sqrt(0.5))) + x * density)]
    linear = 2 * GELU_SLOPE
    quadratic = x * x * (linear * GELU_CUBIC)
    gate = maths.sigmoid(x * (linear + quadratic))
    return [g * (gate + gate * (1 - gate) * x * (linear + 3 * quadratic))]


@composite(
    check=_check_gelu,
    gradient=widened(_gelu_gradient),
    saved=Saved(1, approximate="text"),
    signature=Signature(("x",), options=("approximate",)),
)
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


@composite(check=checks.floats, saved=Saved(1), signature=OF_X)
def SILU(x: Tensor) -> Tensor:
    return cast(widen(x) * maths.sigmoid(widen(x)), x.dtype)


def silu(x: Operand) -> Tensor:
    """`x * sigmoid(x)`."""
    return apply(SILU, as_float(x, "silu"))


def _below_top(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return widen(x) - maths.without_gradient(reduce(MAX, widen(x), axes, True))


def _softmax_gradient(t: Toolkit, g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Gradients:
    return [y * (g - (g * y).sum(axes, keepdims=True))]


@composite(
    check=checks.floats_along_axes,
    gradient=widened(_softmax_gradient),
    saved=Saved(1, axes="counts"),
    signature=ALONG_AXES,
)
def SOFTMAX(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    weights = apply(SOFTMAX_WEIGHT if x.dtype in HALVES else EXP, _below_top(x, axes))
    return cast(weights * (1 / weights.sum(axes, keepdims=True)), x.dtype)


def _log_softmax_gradient(t: Toolkit, g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Gradients:
    # Not exp(y): the exponential would magnify the rounding of a 16-bit result.
    return [g - maths.exp(x.log_softmax(axes)) * g.sum(axes, keepdims=True)]


@composite(
    check=checks.floats_along_axes,
    gradient=widened(_log_softmax_gradient),
    saved=Saved(1, axes="counts"),
    signature=ALONG_AXES,
)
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


def _check_norm(x: Node, eps: Node, *affine: Node, has_weight: bool) -> None:
    checks.floats(x)
    checks.has_axes(x, 1)
    checks.alike(x, *affine)
    checks.expect((eps.shape, eps.dtype) == ((), working(x.dtype)), "its eps is no scalar")
    checks.expect(len(affine) - has_weight in (0, 1), "its weight and bias are miscounted")


def _norm_arguments(node: Node) -> dict[str, Any]:
    x, eps, *rest = node.inputs
    affine = map(before_broadcast, rest)
    weight, bias = next(affine) if node["has_weight"] else None, next(affine, None)
    return {"x": x, "weight": weight, "bias": bias, "eps": number_or_node(eps)}


def _rms_norm_gradient(
    t: Toolkit, g: Tensor, y: Tensor, x: Tensor, eps: Tensor, *affine: Tensor, has_weight: bool
) -> Gradients:
    scale = maths.rsqrt((x * x).mean(-1, keepdims=True) + eps)
    normalised = x * scale
    weighted = g * affine[0] if has_weight else g
    to_x = (weighted - normalised * (weighted * normalised).mean(-1, keepdims=True)) * scale
    return [to_x, None, *(g * normalised if has_weight and at == 0 else g for at in range(len(affine)))]


def _layer_norm_gradient(
    t: Toolkit, g: Tensor, y: Tensor, x: Tensor, eps: Tensor, *affine: Tensor, has_weight: bool
) -> Gradients:
    """It is the RMS norm of the centred input, and centring is its own transpose."""
    to_centred, *others = _rms_norm_gradient(t, g, y, _centred(x), eps, *affine, has_weight=has_weight)
    assert to_centred is not None
    return [_centred(to_centred), *others]


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdims=True)


_NORM = Fields(
    check=_check_norm,
    saved=Saved(range(2, 5), has_weight="flag"),
    signature=Signature(("x",), ("weight", "bias"), ("eps",), _norm_arguments),
)


@composite(**_NORM | Fields(gradient=widened(_layer_norm_gradient)))
def LAYER_NORM(x: Tensor, eps: Tensor, *affine: Tensor, has_weight: bool) -> Tensor:
    return _normalised(x, widen(x) - widen(x).mean(-1, keepdims=True), affine, eps, has_weight)


@composite(**_NORM | Fields(gradient=widened(_rms_norm_gradient)))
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
