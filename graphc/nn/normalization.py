"""Layers that normalise over features, or over the batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from graphc.errors import ShapeError
from graphc.ir import dtypes
from graphc.ir.dtypes import DTypeLike
from graphc.ir.sources import EFFECT
from graphc.nn import initial
from graphc.nn.module import Module
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.activations import layer_norm, rms_norm
from graphc.tensors.operands import Operand, apply, as_float, cast, fit, require, widen


class _FeatureNorm(Module):
    """A norm over the last axes, whose sizes are `normalized_shape`."""

    def __init__(
        self, normalized_shape: int | Sequence[int], elementwise_affine: bool, dtype: DTypeLike | None
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = tuple(initial.count(size, type(self).__name__, "a size") for size in sizes)
        self.elementwise_affine = elementwise_affine
        self.weight = initial.constant(self.normalized_shape, 1, dtype) if elementwise_affine else None

    def _normalised(self, norm: Callable[..., Tensor], x: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        rank = len(self.normalized_shape)
        complaint = f"{type(self).__name__}: the input {x.shape} does not end in {self.normalized_shape}"
        x = fit(x, x.shape[:-rank] + self.normalized_shape, complaint)
        affine = (None if leaf is None else leaf.flatten() for leaf in (self.weight, bias))
        return norm(x.flatten(-rank), *affine, eps).reshape(x.shape)


class LayerNorm(_FeatureNorm):
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over the last axes: `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, dtype)
        self.eps = eps
        self.bias = initial.constant(self.normalized_shape, 0, dtype) if elementwise_affine and bias else None

    def forward(self, x: Operand) -> Tensor:
        return self._normalised(layer_norm, as_float(x, "LayerNorm"), self.bias, self.eps)


class RMSNorm(_FeatureNorm):
    """`x / sqrt(mean(x * x) + eps) * weight`. By default `eps` is that of the float type it works in."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, dtype)
        self.eps = eps

    def forward(self, x: Operand) -> Tensor:
        x = as_float(x, "RMSNorm")
        eps = float(np.finfo(dtypes.working(x.dtype)).eps) if self.eps is None else self.eps
        return self._normalised(rms_norm, x, None, eps)


class _BatchNorm(Module):
    _ranks: ClassVar[tuple[int, ...]]
    _optional_state = ("num_batches_tracked",)  # many published weights have none

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_features = initial.count(num_features, type(self).__name__, "num_features")
        self.eps, self.momentum = eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = initial.constant((num_features,), 1, dtype) if affine else None
        self.bias = initial.constant((num_features,), 0, dtype) if affine and bias else None
        for name, start in {
            "running_mean": np.zeros(num_features, initial.weight_dtype(dtype)),
            "running_var": np.ones(num_features, initial.weight_dtype(dtype)),
            "num_batches_tracked": 0,
        }.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, x: Operand) -> Tensor:
        layer = type(self).__name__
        x = as_float(x, layer)
        if x.ndim not in self._ranks:
            raise ShapeError(f"{layer}: it takes {' or '.join(map(str, self._ranks))} axes, not {x.shape}")
        complaint = f"{layer}: it has {self.num_features} channels, but the input is {x.shape}"
        values = widen(fit(x, shapes.replaced(x.shape, 1, self.num_features), complaint))
        if self.training or self.running_mean is None:
            values, mean, variance = self._with_batch_statistics(values)
        else:
            mean, variance = widen(self.running_mean), widen(self.running_var)
        per_channel = (self.num_features,) + (1,) * (x.ndim - 2)
        scale = maths.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale *= self.weight
        result = (values - mean.reshape(per_channel)) * scale.reshape(per_channel)
        return cast(result if self.bias is None else result + self.bias.reshape(per_channel), x.dtype)

    def _with_batch_statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`x`, which now moves the running statistics in any program that uses it; its mean and variance."""
        axes, count = (0, *range(2, x.ndim)), x.size // max(self.num_features, 1)
        complaint = f"{type(self).__name__}: batch statistics need two values a channel, but x is {x.shape}"
        x = require(x, 2, "<=", count, complaint)
        mean, variance = x.mean(axes), x.var(axes)
        if self.training and self.track_running_stats:
            batches = self.num_batches_tracked + 1
            share = 1 / cast(batches, x.dtype) if self.momentum is None else self.momentum
            unbiased = variance * count / (count - 1)
            for leaf, seen in ((self.running_mean, mean), (self.running_var, unbiased)):
                moved = widen(leaf) * (1 - share) + seen.detach() * share
                x = apply(EFFECT, x, leaf, cast(moved, leaf.dtype))
            x = apply(EFFECT, x, self.num_batches_tracked, batches)
        return x, mean, variance


class BatchNorm1d(_BatchNorm):
    """As `BatchNorm2d`, on `[n, channels]` or `[n, channels, length]`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`(x - mean) / sqrt(var + eps) * weight + bias` for each channel of `[n, channels, height, width]`.

    In training it uses the batch's statistics, and every run moves the running ones; else it uses those.
    """

    _ranks = (4,)
