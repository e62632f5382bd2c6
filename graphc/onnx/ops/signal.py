"""Mel filters, and Fourier transforms as products with their matrices: n * n work for a length of n."""

from __future__ import annotations

import math

from graphc.errors import ShapeError
from graphc.onnx import data_sizes, folding
from graphc.onnx.folding import Given
from graphc.onnx.reading import dtype_of
from graphc.onnx.registry import op
from graphc.symbolic import Size, largest
from graphc.tensors import Tensor, convolution, maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import as_axis, cast, widen


def _cosines(steps: Tensor, length: Size, quarter_turns: int, like: Tensor) -> Tensor:
    """cos(2 pi (steps / length + quarter_turns / 4)). The angle is reduced exactly, in integers."""
    quarters = abs((4 * steps + (quarter_turns + 2) * length) % (4 * length) - 2 * length)
    return maths.sin(cast(length - quarters, like.dtype) * (math.pi / 2) / length)


def _transformed(x: Tensor, length: Size, count: Size, inverse: bool) -> Tensor:
    """`[..., samples, 1 or 2]` as `[..., count, 2]`, where the last axis is real and imaginary."""
    if x.shape[-1] not in (1, 2):
        raise ShapeError(f"the last axis holds a real or a complex number, but the shape is {x.shape}")
    steps = iota(x.shape[-2])[:, None] * iota(count)
    cos, sin = _cosines(steps, length, 0, x), _cosines(steps, length, -1 if inverse else 1, x)
    real, imaginary = x[..., 0] @ cos, x[..., 0] @ sin
    if x.shape[-1] == 2:
        real, imaginary = real - x[..., 1] @ sin, imaginary + x[..., 1] @ cos
    return shapes.stack([real, imaginary], -1) / (length if inverse else 1)


@op("DFT")
def fourier(
    x: Tensor, dft_length: Given = None, axis: Given = None, *, inverse: int, onesided: int
) -> Tensor:
    along = as_axis(-2 if axis is None else folding.number(axis, "axis"), x.ndim, "DFT")
    signal, is_half_spectrum = widen(x).moveaxis(along, -2), inverse and onesided
    length = largest(2 * signal.shape[-2] - 2, 0) if is_half_spectrum else signal.shape[-2]
    length = length if dft_length is None else folding.size(dft_length, "length")
    if is_half_spectrum:  # each term stands for its mirror image too, unless it is its own
        signal = signal[..., : length // 2 + 1, :]
        signal *= maths.where(2 * iota(signal.shape[-2]) % length == 0, 1, 2)[:, None]
        result = _transformed(signal, length, length, True)[..., :1]
    else:
        count = length // 2 + 1 if onesided else length
        result = _transformed(signal[..., :length, :], length, count, bool(inverse))
    return cast(result.moveaxis(-2, along), x.dtype)


@op("STFT")
def short_time_fourier(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    length = x.shape[1] if frame_length is None else folding.size(frame_length, "frame's length")
    length = length if window is None else window.shape[0]
    signal = (x if x.ndim == 3 else x[..., None]).mT
    frames = convolution.windows(
        widen(signal), [length], [folding.number(step, "step")], [1], [(0, 0)], 0, "STFT"
    )
    frames = frames if window is None else frames * window
    return cast(
        _transformed(frames.moveaxis(1, -1), length, length // 2 + 1 if onesided else length, False), x.dtype
    )


@op("MelWeightMatrix")
def mel_filters(
    bands: Tensor, length: Tensor, rate: Tensor, lowest: Tensor, highest: Tensor, *, output_datatype: int
) -> Tensor:
    """Triangles whose corners are whole bins, evenly spaced in mels."""
    count, bins = (data_sizes.size(x, "MelWeightMatrix") for x in (bands, length // 2 + 1))
    low, high = (maths.log1p(widen(x) / 700) for x in (lowest, highest))
    corners = (
        700 * maths.expm1(low + iota(count + 2) * (high - low) / (count + 2)) * (length + 1) / rate
    ).floor()
    at, left, middle, right = iota(bins)[:, None], corners[:-2], corners[1:-1], corners[2:]
    sides = maths.where(at < middle, (at - left) / (middle - left), (right - at) / (right - middle))
    return cast(maths.where(at == middle, 1, maths.maximum(sides, 0)), dtype_of(output_datatype))
