"""Layers that normalise over features, groups of channels, samples or the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from graphc.errors import ShapeError
from graphc.ir import dtypes
from graphc.ir.dtypes import DTypeLike
from graphc.nn import initial
from graphc.nn.module import Module
from graphc.nn.norm_functions import Running, batch_norm, group_norm, instance_norm, over_last_axes, rms_norm
from graphc.tensors import Tensor, shapes
from graphc.tensors.activations import layer_norm
from graphc.tensors.operands import Operand, as_float, cast, fit


class _FeatureNorm(Module):
    """A norm over the last axes, whose sizes are `normalized_shape`."""

    def __init__(
        self, normalized_shape: int | Sequence[int], elementwise_affine: bool, dtype: DTypeLike | None
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = tuple(initial.count(size, type(self).__name__, "a size") for size in sizes)
        self.elementwise_affine = elementwise_affine
        self.weight = initial.constant(self.normalized_shape, 1, dtype) if elementwise_affine else None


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
        return over_last_axes(
            layer_norm, x, self.normalized_shape, self.weight, self.bias, self.eps, "LayerNorm"
        )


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
        return rms_norm(x, self.normalized_shape, self.weight, self.eps, "RMSNorm")


class GroupNorm(Module):
    """`(x - mean) / sqrt(var + eps)` over each group of a sample's channels, then `* weight + bias`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_groups = initial.count(num_groups, "GroupNorm", "num_groups", lowest=1)
        self.num_channels = initial.count(num_channels, "GroupNorm", "num_channels")
        if num_channels % num_groups:
            raise ShapeError(f"GroupNorm: {num_channels} channels do not divide into {num_groups} groups")
        self.eps, self.affine = eps, affine
        self.weight = initial.constant((num_channels,), 1, dtype) if affine else None
        self.bias = initial.constant((num_channels,), 0, dtype) if affine and bias else None

    def forward(self, x: Operand) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps, "GroupNorm")


class _ChannelNorm(Module):
    """A norm that may keep running statistics for each channel."""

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

    def _checked(self, value: Operand) -> Tensor:
        layer = type(self).__name__
        x = as_float(value, layer)
        if x.ndim not in self._ranks:
            raise ShapeError(f"{layer}: it takes {' or '.join(map(str, self._ranks))} axes, not {x.shape}")
        return x

    def _fitted(self, x: Tensor) -> Tensor:
        complaint = f"{type(self).__name__}: it has {self.num_features} channels, but the input is {x.shape}"
        return fit(x, shapes.replaced(x.shape, 1, self.num_features), complaint)


class _BatchNorm(_ChannelNorm):
    def forward(self, x: Operand) -> Tensor:
        x, running = self._fitted(self._checked(x)), None
        if self.running_mean is not None and (self.track_running_stats or not self.training):
            batches = self.num_batches_tracked
            share = 1 / cast(batches + 1, dtypes.working(x.dtype)) if self.momentum is None else self.momentum
            running = Running(self.running_mean, self.running_var, share, batches)
        is_own = self.training or not running
        return batch_norm(x, running, self.weight, self.bias, is_own, self.eps, type(self).__name__)


class BatchNorm1d(_BatchNorm):
    """As `BatchNorm2d`, on `[n, channels]` or `[n, channels, length]`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`(x - mean) / sqrt(var + eps) * weight + bias` for each channel of `[n, channels, height, width]`.

    In training it uses the batch's statistics, and every run moves the running ones; else it uses those.
    """

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """As `BatchNorm2d`, on `[n, channels, depth, height, width]`."""

    _ranks = (5,)


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, bias=bias, dtype=dtype)

    def forward(self, x: Operand) -> Tensor:
        x = self._checked(x)
        if x.ndim == self._ranks[0]:
            return self.forward(x[None])[0]
        running = (
            Running(self.running_mean, self.running_var, self.momentum or 0)
            if self.track_running_stats
            else None
        )
        x = self._fitted(x) if self.affine or running else x  # as in PyTorch, only what is kept has a size
        is_own = self.training or not running
        return instance_norm(x, running, self.weight, self.bias, is_own, self.eps, type(self).__name__)


class InstanceNorm1d(_InstanceNorm):
    """As `InstanceNorm2d`, on `[n, channels, length]`."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """`(x - mean) / sqrt(var + eps)` over each image of `[n, channels, height, width]`. `n` is optional."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """As `InstanceNorm2d`, on `[n, channels, depth, height, width]`."""

    _ranks = (4, 5)
