"""The NCHWc ops, whose images lie in blocks of channels though their shapes say NCHW.

The ordinary ops between them see that layout too, so it is kept. A file does not record the block's size,
which is that of the processor that wrote it. Like ONNX Runtime, this takes it to be this processor's.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from graphc.backends.llvm.host import this_host
from graphc.errors import ShapeError
from graphc.onnx.ops import sampling, windows
from graphc.onnx.ops.onnxruntime.fusions import fused_convolution
from graphc.onnx.registry import Call, op
from graphc.tensors import Tensor, shapes

_nchwc = partial(op, domain="com.microsoft.nchwc")


def _block() -> int:
    return 8 if this_host().is_x86 and this_host().vector_bytes < 64 else 16


def _blocks_of(x: Tensor, axis: int) -> int:
    count, spare = divmod(int(x.shape[axis]), _block())
    if spare:
        raise ShapeError(
            f"axis {axis} of {x.shape} is not in blocks of {_block()}, so the file was optimized for another "
            "processor; save it at ORT_ENABLE_EXTENDED"
        )
    return count


def _plain(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], _blocks_of(x, 1), *x.shape[2:], _block()).moveaxis(-1, 2).flatten(1, 2)


def _blocked(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], _blocks_of(x, 1), _block(), *x.shape[2:]).moveaxis(2, -1).reshape(x.shape)


@_nchwc("ReorderInput")
def to_blocks(x: Tensor, *, channels_last: int = 0) -> Tensor:
    x = x.moveaxis(-1, 1) if channels_last else x
    return _blocked(shapes.pad_along(x, 1, 0, -x.shape[1] % _block()))


@_nchwc("ReorderOutput")
def from_blocks(x: Tensor, *, channels: int, channels_last: int = 0) -> Tensor:
    return _plain(x)[:, :channels].moveaxis(1, -1 if channels_last else 1)


@_nchwc("Conv", also=[*windows.PLACEMENT, "activation", "activation_params"])
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    group: int = 1,
    **rest: Any,
) -> Tensor:
    """A first layer of few channels reads a plain image. Thin filters are blocked by output alone."""
    block, depth, taps = _block(), int(weight.shape[1]), weight.shape[2:]
    inner = 1 if depth < block else block
    parts = weight.reshape(
        _blocks_of(weight, 0), depth if depth < block else _blocks_of(weight, 1), *taps, inner, block
    )
    filters = parts.moveaxis((-1, -2), (1, 3)).reshape(weight.shape)
    image = x if depth < block and group == 1 else _plain(x)
    skip = None if skip is None else _plain(skip)
    return _blocked(fused_convolution(image, filters, bias, skip, group=group, **rest))


@_nchwc("MaxPool", also=[*windows.PLACEMENT, "storage_order"])
def max_pool(x: Tensor, *, call: Call, **placement: Any) -> Tensor:
    return _blocked(windows.max_pool(_plain(x), call=call, **placement)[0])


@_nchwc("AveragePool", also=windows.PLACEMENT)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **placement: Any) -> Tensor:
    return _blocked(windows.average_pool(_plain(x), count_include_pad=count_include_pad, **placement))


_nchwc("GlobalAveragePool")(lambda x: _plain(x).mean((2, 3), keepdims=True))
_nchwc("GlobalMaxPool")(lambda x: _plain(x).max((2, 3), keepdims=True))


@_nchwc("Upsample", also=["coordinate_transformation_mode"])
def upsample(x: Tensor, *, scales: list[int], mode: str = "nearest", call: Call, **options: Any) -> Tensor:
    return _blocked(
        sampling.resize(_plain(x), None, list(map(float, scales)), mode=mode, call=call, **options)
    )
