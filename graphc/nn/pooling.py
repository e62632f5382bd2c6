"""Pooling layers, on `[n, channels, height, width]`."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.errors import ShapeError, UsageError
from graphc.nn import initial
from graphc.nn.module import Module
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.convolution import PerAxis, avg_pool2d, max_pool2d
from graphc.tensors.creation import iota
from graphc.tensors.operands import Operand, as_float, cast, require, widen


class MaxPool2d(Module):
    """The largest value of each window."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        if return_indices:
            raise UsageError("MaxPool2d: return_indices is not supported; it gives the values alone")
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, x: Operand) -> Tensor:
        return max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class AvgPool2d(Module):
    """The mean of each window."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode, self.count_include_pad = padding, ceil_mode, count_include_pad

    def forward(self, x: Operand) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        return avg_pool2d(x, *settings)


def _binned(x: Tensor, axis: int, bins: int) -> Tensor:
    """The means of `bins` stretches that cover `axis`. They overlap where the size does not divide."""
    size = x.shape[axis]
    if size % bins == 0:
        return x.reshape(shapes.replaced(x.shape, axis, bins, size // bins)).mean(axis + 1)
    starts, stops = iota(bins) * size // bins, ((iota(bins) + 1) * size + (bins - 1)) // bins
    inside = (starts[:, None] <= iota(size)) & (iota(size) < stops[:, None])
    totals = maths.where(inside, shapes.moveaxis(x, axis, -1)[..., None, :], 0).sum(-1)
    return shapes.moveaxis(totals / (stops - starts), -1, axis)


class AdaptiveAvgPool2d(Module):
    """Means over a grid of `output_size`, whatever the input's size. None keeps an axis as it is."""

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        self.output_size = output_size
        sizes = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
        if len(sizes) != 2:
            raise ShapeError(f"AdaptiveAvgPool2d: output_size is one or two integers, not {output_size}")
        self._bins = [
            None if size is None else initial.count(size, "AdaptiveAvgPool2d", "output_size", lowest=1)
            for size in sizes
        ]

    def forward(self, x: Operand) -> Tensor:
        x = as_float(x, "AdaptiveAvgPool2d")
        complaint = f"AdaptiveAvgPool2d: it takes [n, channels, height, width] with pixels, not {x.shape}"
        if x.ndim not in (3, 4):
            raise ShapeError(complaint)
        means = widen(x)
        for size in x.shape[-2:]:
            means = require(means, 1, "<=", size, complaint)
        if self._bins == [1, 1]:
            return cast(means.mean((-2, -1), keepdims=True), x.dtype)
        for axis, bins in enumerate(self._bins, x.ndim - 2):
            means = means if bins is None else _binned(means, axis, bins)
        return cast(means, x.dtype)
