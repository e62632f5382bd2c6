"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from graphc.errors import ShapeError, UsageError
from graphc.ir.dtypes import DTypeLike
from graphc.nn import initial
from graphc.nn.module import Module
from graphc.tensors import Tensor, shapes
from graphc.tensors.convolution import Margins, PerAxis, convolve, margins_of
from graphc.tensors.operands import Operand, as_tensor
from graphc.tensors.transposed_convolution import convolve_transposed

PAD_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Filters(Module):
    """What convolutions and their transposes share: checked settings, a weight and a bias."""

    _rank: ClassVar[int]

    def _per_axis(self, value: PerAxis, name: str, lowest: int = 1) -> tuple[int, ...]:
        layer = type(self).__name__
        items = value if isinstance(value, Sequence) else [value] * self._rank
        if len(items) != self._rank:
            raise ShapeError(f"{layer}: {name} must be one or {self._rank} integers, not {value}")
        return tuple(initial.count(item, layer, name, lowest) for item in items)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis,
        groups: int,
    ) -> None:
        layer = type(self).__name__
        self.in_channels = initial.count(in_channels, layer, "in_channels")
        self.out_channels = initial.count(out_channels, layer, "out_channels")
        self.kernel_size = self._per_axis(kernel_size, "kernel_size")
        self.stride = self._per_axis(stride, "stride")
        self.dilation = self._per_axis(dilation, "dilation")
        self.groups = initial.count(groups, layer, "groups", lowest=1)
        if in_channels % groups or out_channels % groups:
            raise ShapeError(
                f"{layer}: {in_channels} and {out_channels} channels do not divide into {groups} groups"
            )

    def _start(self, whole: int, grouped: int, bias: bool, dtype: DTypeLike | None) -> None:
        shape = (whole, grouped // self.groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        self.weight = initial.by_fan_in(shape, fan_in, dtype)
        self.bias = initial.by_fan_in((self.out_channels,), fan_in, dtype) if bias else None


class _Conv(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        layer = type(self).__name__
        if padding_mode not in PAD_MODES:
            raise UsageError(f"{layer}: padding_mode is one of {', '.join(PAD_MODES)}; not {padding_mode!r}")
        self.padding = padding if isinstance(padding, str) else self._per_axis(padding, "padding", lowest=0)
        self._margins()  # a wrong name is refused now, not at the first call
        self.padding_mode = padding_mode
        self._start(out_channels, in_channels, bias, dtype)

    def _margins(self) -> Margins:
        return margins_of(self.padding, self.kernel_size, self.stride, self.dilation, type(self).__name__)

    def forward(self, x: Operand) -> Tensor:
        x, padding = as_tensor(x, type(self).__name__), self.padding
        if self.padding_mode != "zeros" and x.ndim > self._rank:
            widths = [*[(0, 0)] * (x.ndim - self._rank), *self._margins()]
            x, padding = shapes.pad(x, widths, PAD_MODES[self.padding_mode]), "valid"
        return convolve(
            self._rank, x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


class Conv1d(_Conv):
    """`[n, in_channels, length]` with a weight `[out_channels, in_channels / groups, taps]`."""

    _rank = 1


class Conv2d(_Conv):
    """`[n, in_channels, height, width]` with a weight `[out_channels, in_channels / groups, taps...]`."""

    _rank = 2


class Conv3d(_Conv):
    """As `Conv2d`, on `[n, in_channels, depth, height, width]`."""

    _rank = 3


class _ConvTranspose(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode != "zeros":
            raise UsageError(f"{type(self).__name__}: padding_mode can only be 'zeros', not {padding_mode!r}")
        self.padding = self._per_axis(padding, "padding", lowest=0)
        self.output_padding = self._per_axis(output_padding, "output_padding", lowest=0)
        self._start(in_channels, out_channels, bias, dtype)

    def forward(self, x: Operand) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return convolve_transposed(self._rank, x, self.weight, self.bias, *settings)


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`, with a weight `[in_channels, out_channels / groups, taps...]`."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`, with a weight `[in_channels, out_channels / groups, taps...]`."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """The transpose of `Conv3d`, with a weight `[in_channels, out_channels / groups, taps...]`."""

    _rank = 3
