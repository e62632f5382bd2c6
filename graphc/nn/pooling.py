"""Layers that pool or resize `[n, channels, space...]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from graphc.errors import UsageError
from graphc.nn.module import Module
from graphc.symbolic import Size
from graphc.tensors import Tensor
from graphc.tensors.convolution import PerAxis
from graphc.tensors.operands import Operand
from graphc.tensors.pooling import OutputSize, adaptive_pool, avg_pool, max_pool, output_sizes
from graphc.tensors.resizing import interpolate


def refuse_indices(return_indices: bool, caller: str) -> None:
    if return_indices:
        raise UsageError(f"{caller}: return_indices is not supported; it gives the values alone")


class _MaxPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        refuse_indices(return_indices, type(self).__name__)
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, x: Operand) -> Tensor:
        return max_pool(
            self._rank, x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


class _AvgPool(Module):
    _rank: ClassVar[int]
    divisor_override: int | None = None  # the pickles of release 0.2.0 have none

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode, self.count_include_pad = padding, ceil_mode, count_include_pad
        self.divisor_override = divisor_override

    def forward(self, x: Operand) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        return avg_pool(self._rank, x, *settings, self.divisor_override)


class _AdaptivePool(Module):
    _rank: ClassVar[int]
    _is_mean = True

    def __init__(self, output_size: OutputSize) -> None:
        output_sizes(output_size, self._rank, type(self).__name__)  # refused now, not at the first call
        self.output_size = output_size

    def forward(self, x: Operand) -> Tensor:
        return adaptive_pool(self._rank, x, self.output_size, is_mean=self._is_mean)


class _AdaptiveMaxPool(_AdaptivePool):
    _is_mean = False

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        refuse_indices(return_indices, type(self).__name__)
        super().__init__(output_size)


class MaxPool1d(_MaxPool):
    """The largest value of each window of `[n, channels, length]`."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The largest value of each window of `[n, channels, height, width]`."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """The largest value of each window of `[n, channels, depth, height, width]`."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """The mean of each window of `[n, channels, length]`."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of `[n, channels, height, width]`."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window of `[n, channels, depth, height, width]`."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptivePool):
    """Means of `[n, channels, length]` over a grid of `output_size`. None keeps an axis."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptivePool):
    """Means of `[n, channels, height, width]` over a grid of `output_size`. None keeps an axis."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptivePool):
    """Means of `[n, channels, depth, height, width]` over a grid of `output_size`. None keeps an axis."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Maxima of `[n, channels, length]` over a grid of `output_size`. None keeps an axis."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Maxima of `[n, channels, height, width]` over a grid of `output_size`. None keeps an axis."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Maxima of `[n, channels, depth, height, width]` over a grid of `output_size`. None keeps an axis."""

    _rank = 3


class Upsample(Module):
    """`gc.interpolate`: a resize to `size`, or by `scale_factor`."""

    def __init__(
        self,
        size: Size | Sequence[Size] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Operand) -> Tensor:
        return interpolate(
            x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )
