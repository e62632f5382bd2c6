"""Softmax and the norms, each as graphc's own op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from graphc.pytorch.ops.arguments import with_axis
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.symbolic import Size
from graphc.tensors import Tensor, activations, maths
from graphc.tensors.operands import cast, widen
from graphc.tensors.shapes import along


def _along_axis(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim, half_to_float, *, call: function(*with_axis(cast(x, call.dtype), dim))


@lowers("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: Any, *, call: Call) -> Tensor:
    x, axis = with_axis(cast(x, call.dtype), dim)
    return maths.where((x == -math.inf).all(axis, keepdims=True), 0, activations.softmax(x, axis))


def _as_rows(x: Tensor, shape: Sequence[Any], *affine: Tensor | None) -> list[Any]:
    rows = x.flatten(x.ndim - len(shape))
    return [rows, *(None if part is None else part.flatten() for part in affine)]


@lowers("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[Any], weight: Tensor | None, bias: Tensor | None, eps: float, *, call: Call
) -> tuple[Tensor | None, ...]:
    rows, weight, bias = _as_rows(x, shape, weight, bias)
    result = activations.layer_norm(rows, weight, bias, eps).reshape(call.shape)
    if not (call.uses(1) or call.uses(2)):
        return result, None, None
    mean = widen(rows).mean(-1, keepdims=True)
    centred = widen(rows) - mean
    scale = maths.rsqrt((centred * centred).mean(-1, keepdims=True) + eps)
    return result, mean.reshape(call.shape_of(1)), scale.reshape(call.shape_of(2))


@lowers("native_group_norm")
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    n: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    grouped = widen(x).reshape(n, groups, channels // groups, *x.shape[2:])
    axes = range(2, grouped.ndim)
    mean = grouped.mean(axes, keepdims=True)
    scale = maths.rsqrt(grouped.var(axes, keepdims=True) + eps)
    result = ((grouped - mean) * scale).reshape(x.shape)
    result = result if weight is None else result * along(weight, 1, x.ndim)
    result = result if bias is None else result + along(bias, 1, x.ndim)
    return result, mean.reshape(n, groups), scale.reshape(n, groups)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
    *,
    call: Call,
) -> tuple[Tensor, ...]:
    spread = maths.rsqrt(widen(variance) + eps)
    scale = spread if weight is None else spread * widen(weight)
    shift = -widen(mean) * scale if bias is None else widen(bias) - widen(mean) * scale
    result = widen(x) * along(scale, 1, x.ndim) + along(shift, 1, x.ndim)
    # On the CPU, the statistics that it hands on are empty.
    return result, *(part[: call.shape_of(at)[0]] for at, part in ((1, mean), (2, spread)))


lower_all(
    {"_softmax": _along_axis(activations.softmax), "_log_softmax": _along_axis(activations.log_softmax)}
)
