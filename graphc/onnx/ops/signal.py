"""Fourier transforms and mel filters."""

from __future__ import annotations

from graphc import fft
from graphc.errors import ShapeError
from graphc.fft import algorithms
from graphc.onnx import data_sizes, folding
from graphc.onnx.folding import Given
from graphc.onnx.reading import dtype_of
from graphc.onnx.registry import op
from graphc.symbolic import Size
from graphc.tensors import Tensor, complex_parts, convolution, maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.operands import as_axis, cast, widen


def _transformed(x: Tensor, inverse: bool, onesided: bool, length: Size) -> Tensor:
    """`[..., samples, 1 or 2]` as `[..., frequencies, 2]`, where the last axis is real and imaginary."""
    if x.shape[-1] not in (1, 2):
        raise ShapeError(f"the last axis holds a real or a complex number, but the shape is {x.shape}")
    signal = x[..., 0] if x.shape[-1] == 1 else complex_parts.complex(x[..., 0], x[..., 1])
    if inverse and onesided:
        return fft.irfft(signal, length)[..., None]
    transform = fft.ifft if inverse else fft.rfft if onesided and x.shape[-1] == 1 else fft.fft
    spectrum = algorithms.first(transform(signal, length), length // 2 + 1 if onesided else length)
    return shapes.stack([spectrum.real, spectrum.imag], -1)


@op("DFT")
def fourier(
    x: Tensor, dft_length: Given = None, axis: Given = None, *, inverse: int, onesided: int
) -> Tensor:
    along = as_axis(-2 if axis is None else folding.number(axis, "axis"), x.ndim, "DFT")
    signal = widen(x).moveaxis(along, -2)
    length = 2 * signal.shape[-2] - 2 if inverse and onesided else signal.shape[-2]
    length = length if dft_length is None else folding.size(dft_length, "length")
    return cast(_transformed(signal, bool(inverse), bool(onesided), length).moveaxis(-2, along), x.dtype)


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
    return cast(_transformed(frames.moveaxis(1, -1), False, bool(onesided), length), x.dtype)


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
