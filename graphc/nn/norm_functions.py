"""What the norm layers and `functional` share. They work in float32 or wider, and round once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphc.errors import ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.sources import EFFECT
from graphc.symbolic import Size, product
from graphc.tensors import Tensor, activations, maths, shapes
from graphc.tensors.operands import (
    Operand,
    apply,
    as_float,
    as_int,
    as_sizes,
    as_tensor,
    cast,
    fit,
    require,
    widen,
)


def over_last_axes(
    norm: Callable[..., Tensor],
    value: Operand,
    normalized_shape: Size | Sequence[Size],
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    op: str,
) -> Tensor:
    x, sizes = as_float(value, op), as_sizes(normalized_shape, op)
    x = fit(x, x.shape[: -len(sizes)] + sizes, f"{op}: the input {x.shape} does not end in {sizes}")
    complaint = f"{op}: the weight and bias must have the shape {sizes}"
    affine = (
        None if part is None else fit(as_tensor(part, op), sizes, complaint).flatten()
        for part in (weight, bias)
    )
    return norm(x.flatten(-len(sizes)), *affine, eps).reshape(x.shape)


def rms_norm(
    value: Operand, shape: Size | Sequence[Size], weight: Operand | None, eps: float | None, op: str
) -> Tensor:
    x = as_float(value, op)
    eps = float(np.finfo(dtypes.working(x.dtype)).eps) if eps is None else eps
    return over_last_axes(activations.rms_norm, x, shape, weight, None, eps, op)


def _with_channels(value: Operand, least_rank: int, op: str) -> Tensor:
    x = as_float(value, op)
    if x.ndim < least_rank:
        raise ShapeError(f"{op}: it takes [n, channels, ...] with at least {least_rank} axes, not {x.shape}")
    return x


def _per_channel(value: Operand, x: Tensor, op: str) -> Tensor:
    vector = as_tensor(value, op, x.dtype)
    return fit(vector, x.shape[1:2], f"{op}: it has {vector.size} channels, but the input is {x.shape}")


def _along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return shapes.along(vector, 0, x.ndim - 1)


def _affine(normalised: Tensor, weight: Operand | None, bias: Operand | None, x: Tensor, op: str) -> Tensor:
    if weight is not None:
        normalised *= _along_channels(_per_channel(weight, x, op), x)
    if bias is not None:
        normalised += _along_channels(_per_channel(bias, x, op), x)
    return cast(normalised, x.dtype)


def normalised_groups(x: Tensor, groups: Size, eps: float) -> Tensor:
    grouped = widen(x).reshape(shapes.replaced(x.shape, 1, groups, x.shape[1] // groups))
    return activations.layer_norm(grouped.flatten(2), eps=eps).reshape(x.shape)


def group_norm(
    value: Operand, groups: int, weight: Operand | None, bias: Operand | None, eps: float, op: str
) -> Tensor:
    x = _with_channels(value, 2, op)
    complaint = f"{op}: the channels of {x.shape} do not divide into {groups} groups"
    if as_int(groups, op, "num_groups") < 1:
        raise ShapeError(complaint)
    x = require(x, x.shape[1] % groups, "==", 0, complaint)
    return _affine(normalised_groups(x, groups, eps), weight, bias, x, op)


class Running(NamedTuple):
    """Running statistics, and the share of the way that they move towards a batch's."""

    mean: Tensor
    variance: Tensor
    share: float | Tensor
    batches: Tensor | None = None

    def moved(self, x: Tensor, mean: Tensor, variance: Tensor, count: Size, op: str) -> Tensor:
        """`x`, which now moves them in any program that uses it. The `variance` is that of `count` values."""
        for leaf, seen in ((self.mean, mean), (self.variance, variance * count / (count - 1))):
            if not (isinstance(leaf, Tensor) and leaf.is_leaf):
                raise UsageError(
                    f"{op}: running statistics are written, so they must be leaves from gc.tensor"
                )
            moved = widen(_per_channel(leaf, x, op)) * (1 - self.share) + seen.detach() * self.share
            x = apply(EFFECT, x, leaf, cast(moved.reshape(leaf.shape), leaf.dtype))
        return x if self.batches is None else apply(EFFECT, x, self.batches, self.batches + 1)


def batch_norm(
    value: Operand,
    running: Running | None,
    weight: Operand | None,
    bias: Operand | None,
    training: bool,
    eps: float,
    op: str,
) -> Tensor:
    """In `training` with the batch's statistics, and otherwise with the running ones."""
    x = _with_channels(value, 2, op)
    values = widen(x)
    if training:
        axes, count = (0, *range(2, x.ndim)), x.shape[0] * product(x.shape[2:])
        complaint = f"{op}: batch statistics need two values a channel, but x is {x.shape}"
        values = require(values, 2, "<=", count, complaint)
        mean, variance = values.mean(axes), values.var(axes)
        values = running.moved(values, mean, variance, count, op) if running else values
    elif running:
        mean, variance = (widen(_per_channel(part, x, op)) for part in (running.mean, running.variance))
    else:
        raise UsageError(f"{op}: without the input's own statistics, it needs running_mean and running_var")
    scale = maths.rsqrt(variance + eps)
    if weight is not None:
        scale *= _per_channel(weight, x, op)
    return _affine((values - _along_channels(mean, x)) * _along_channels(scale, x), None, bias, x, op)


def instance_norm(
    value: Operand,
    running: Running | None,
    weight: Operand | None,
    bias: Operand | None,
    training: bool,
    eps: float,
    op: str,
) -> Tensor:
    """In `training` with each sample's own statistics, and otherwise with the running ones."""
    x = _with_channels(value, 3, op)
    if not training:
        return batch_norm(x, running, weight, bias, False, eps, op)
    count, complaint = product(x.shape[2:]), f"{op}: it needs two values a channel, but x is {x.shape}"
    rows = require(widen(x), 2, "<=", count, complaint).flatten(2)
    if running:
        rows = require(rows, 1, "<=", x.shape[0], f"{op}: an empty batch has no statistics")
        rows = running.moved(rows, rows.mean(2).mean(0), rows.var(2).mean(0), count, op)
    return _affine(activations.layer_norm(rows, eps=eps).reshape(x.shape), weight, bias, x, op)
