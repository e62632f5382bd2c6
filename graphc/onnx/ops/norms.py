"""Normalisation."""

from __future__ import annotations

from collections.abc import Callable

from graphc.nn.norm_functions import normalised_groups
from graphc.onnx.ops.elementwise import in_float32
from graphc.onnx.reading import dtype_of
from graphc.onnx.registry import Call, op
from graphc.tensors import Tensor, activations, convolution, maths, shapes
from graphc.tensors.operands import as_axis, cast, widen
from graphc.tensors.shapes import along


def _over_last_axes(
    norm: Callable[..., Tensor], axis: int, epsilon: float, x: Tensor, *affine: Tensor | None
) -> Tensor:
    parts = [x, *affine]
    if as_axis(axis, x.ndim, "the norm") < x.ndim - 1:
        parts = [None if part is None else part.broadcast_to(x.shape).flatten(axis) for part in parts]
    return norm(*parts, eps=epsilon).reshape(x.shape)


@op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    result = _over_last_axes(activations.layer_norm, axis, epsilon, x, scale, bias)
    axes, wide = range(axis % x.ndim, x.ndim), widen(x)
    statistics = wide.mean(axes, keepdims=True), maths.rsqrt(wide.var(axes, keepdims=True) + epsilon)
    return result, *(cast(statistic, dtype_of(stash_type)) for statistic in statistics)


@op("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return cast(_over_last_axes(activations.rms_norm, axis, epsilon, x, scale), scale.dtype)


def by_channel(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return widen(x) * along(widen(scale), 1, x.ndim) + along(widen(bias), 1, x.ndim)


@op("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[Tensor, ...]:
    if not spatial and x.ndim > 2:  # each element of a sample is a channel of its own
        flat = (part.ravel() for part in (scale, bias, mean, variance))
        return (batch_norm(x.flatten(1), *flat, epsilon=epsilon, momentum=momentum)[0].reshape(x.shape),)
    statistics, running = [widen(mean), widen(variance)], []
    if training_mode:
        axes = (0, *range(2, x.ndim))
        statistics = [widen(x).mean(axes), widen(x).var(axes)]
        moved = zip((mean, variance), statistics)
        running = [cast(widen(old) * momentum + new * (1 - momentum), old.dtype) for old, new in moved]
    factor = widen(scale) * maths.rsqrt(statistics[1] + epsilon)  # of weights alone, so worked out once
    return cast(by_channel(widen(x) - along(statistics[0], 1, x.ndim), factor, bias), x.dtype), *running


@op("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: int = 1,
    call: Call,
) -> Tensor:
    if call.version < 21:  # these were given for each group
        scale, bias = (shapes.repeat(part, x.shape[1] // part.shape[0]) for part in (scale, bias))
    return cast(by_channel(normalised_groups(x, num_groups, epsilon), scale, bias), x.dtype)


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    normalised = activations.layer_norm(widen(x).flatten(2), eps=epsilon).reshape(x.shape)
    return cast(by_channel(normalised, scale, bias), x.dtype)


@op("LpNormalization")
@in_float32
def lp_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    length = (abs(x) ** p).sum(axis, keepdims=True) ** (1 / p)
    return maths.where(length == 0, 0, x / length)


@op("LRN")
@in_float32
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    margins = [((size - 1) // 2, size // 2)]
    squares = convolution.windows((x * x).moveaxis(1, -1), [size], [1], [1], margins, 0, "LRN")
    return x / (bias + alpha / size * squares.sum(-1).moveaxis(-1, 1)) ** beta
