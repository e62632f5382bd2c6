"""Transforms along the last axis, of any length, on real and imaginary parts. None is scaled.

A short fixed length is a matrix product, one with small factors goes to the kernel, and any other becomes a
convolution by Bluestein's identity. A dynamic length chooses between the last two in each run.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from graphc.control import cond
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.symbolic import Size, largest
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.complex_maths import Parts, multiply
from graphc.tensors.creation import iota, tensor, zeros
from graphc.tensors.fourier import fourier, roots_of_unity
from graphc.tensors.operands import as_tensor, fit, size_from_data

_LONGEST_PRODUCT = 64
_LARGEST_FACTOR = 31
_SMOOTH = 2**26 * 3**8 * 5**6  # times the largest factor, it fits in int64
_PADDED = sorted(
    odd << shift for odd in (1, 3, 5, 9, 15, 25, 27, 45, 75, 81) for shift in range(3, 41)
)  # lengths that are quick


def _leaves(values: Array, dtype: DType) -> Parts:
    return tensor(values.real, dtype), tensor(values.imag, dtype)


@lru_cache(maxsize=32)
def _fixed_roots(length: int, dtype: DType, *shape: int) -> Parts:
    """To the power of each index, or of the product of two."""
    steps = np.multiply.reduce(np.indices(shape)) % length
    angles = np.stack([length - np.minimum(4 * steps, 4 * (length - steps)), 4 * steps - 2 * length])
    angles[1] = np.clip(angles[1], -4 * steps, 4 * (length - steps))
    real, imag = np.sin(angles / length * (np.pi / 2))
    return tensor(real, dtype), tensor(imag, dtype)


@lru_cache(maxsize=8)
def _fixed_chirp(length: int, count: int, padded: int, dtype: DType) -> tuple[Parts, Parts]:
    chirp = np.exp(-1j * np.pi / length * (np.arange(length) ** 2 % (2 * length)))
    taps = np.concatenate([chirp[:count], np.zeros(padded - count - length + 1), chirp[:0:-1]])
    return _leaves(chirp, dtype), _leaves(np.fft.fft(taps.conj()) / padded, dtype)


def _chirp(length: Size, count: Size, dtype: DType) -> tuple[Parts, Parts]:
    """`exp(-pi i k**2 / length)`, and the scaled spectrum of the filter that is its conjugate."""
    if isinstance(length, int) and isinstance(count, int):
        return _fixed_chirp(length, count, next(x for x in _PADDED if x >= length + count - 1), dtype)
    sizes = _padded_sizes()
    padded = size_from_data(maths.where(sizes >= length + count, sizes, 2**62).min(), "fft")
    at = iota(padded)
    distances = maths.where(at < count, at, padded - at)
    chirp, (real, imag) = (
        roots_of_unity(x * x % (2 * length), 2 * length, dtype) for x in (iota(length), distances)
    )
    return chirp, fourier(real / padded, -imag / padded)


@lru_cache(maxsize=1)
def _padded_sizes() -> Tensor:
    return tensor(_PADDED, dtypes.int64)


def first(x: Tensor, count: Size) -> Tensor:
    """`count` elements along the last axis, cut or padded with zeros."""
    if x.shape[-1] == count:
        return x
    kept = x[..., :count]
    return fit(
        shapes.pad_along(kept, x.ndim - 1, 0, largest(count - x.shape[-1], 0)),
        (*x.shape[:-1], count),
        f"fft: the length {count} is negative",
    )


def _bluestein(real: Tensor, imag: Tensor | None, count: Size) -> Parts:
    chirp, spectrum = _chirp(real.shape[-1], count, real.dtype)
    turned = (real * chirp[0], real * chirp[1]) if imag is None else multiply(real, imag, *chirp)
    product = multiply(*fourier(*(first(part, spectrum[0].shape[0]) for part in turned)), *spectrum)
    a, b, c, d = (first(part, count) for part in (*fourier(*product[::-1])[::-1], *chirp))
    return multiply(a, b, c, d)


def _by_length(length: Size, is_even: bool, direct: Callable[[], Parts], other: Callable[[], Parts]) -> Parts:
    """`direct` if the length has only small factors, and is even where that is asked for."""
    if isinstance(length, int):
        is_smooth = any(_SMOOTH * factor % max(length, 1) == 0 for factor in range(1, _LARGEST_FACTOR + 1))
        return direct() if is_smooth and not (is_even and length % 2) else other()
    size = as_tensor(length, "fft")
    suits = ((iota(_LARGEST_FACTOR) + 1) * _SMOOTH % size == 0).any()
    return cond(suits & (size % 2 == 0) if is_even else suits, direct, other)  # type: ignore[no-any-return]


def _is_short(length: Size) -> bool:
    return isinstance(length, int) and 0 < length <= _LONGEST_PRODUCT


def transform(real: Tensor, imag: Tensor) -> Parts:
    length = real.shape[-1]
    if _is_short(length):
        cos, sin = _fixed_roots(length, real.dtype, length, length)
        return real @ cos - imag @ sin, real @ sin + imag @ cos
    return _by_length(length, False, lambda: fourier(real, imag), lambda: _bluestein(real, imag, length))


def _by_halves(x: Tensor) -> Parts:
    """The even and the odd samples are the parts of a transform of half the length."""
    half, length, last = x.shape[-1] // 2, x.shape[-1], x.ndim - 1
    parts = fourier(*(shapes.narrow(x, last, start, half, 2) for start in (0, 1)))
    a, b = (shapes.concat([part, first(part, 1)], last) for part in parts)
    c, d = (shapes.flip(part, last) for part in (a, b))
    roots = (
        _fixed_roots(length, x.dtype, half + 1)
        if isinstance(length, int)
        else roots_of_unity(iota(half + 1), length, x.dtype)
    )
    real, imag = multiply(b + d, c - a, *roots)
    return (a + c + real) / 2, (b - d + imag) / 2


def real_transform(x: Tensor) -> Parts:
    """The frequencies that are not negative."""
    length = x.shape[-1]
    count = length // 2 + 1
    if _is_short(length):
        cos, sin = _fixed_roots(length, x.dtype, length, count)
        return x @ cos, x @ sin

    def whole() -> Parts:
        real, imag = fourier(x, zeros(x.shape, x.dtype))
        return first(real, count), first(imag, count)

    if isinstance(length, int) and length % 2:
        return _by_length(length, False, whole, lambda: _bluestein(x, None, count))
    return _by_length(length, True, lambda: _by_halves(x), lambda: _bluestein(x, None, count))


def real_inverse(real: Tensor, imag: Tensor, length: Size) -> Tensor:
    """Of `real_transform`. Each term stands for its mirror image too, unless it is its own."""
    count = length // 2 + 1
    is_own = 2 * iota(count) % length == 0
    real, imag = first(real, count), first(imag, count)
    real, imag = maths.where(is_own, real, 2 * real), maths.where(is_own, 0, 2 * imag)
    if _is_short(length):
        cos, sin = _fixed_roots(length, real.dtype, count, length)
        return real @ cos + imag @ sin
    return transform(first(imag, length), first(real, length))[1]
