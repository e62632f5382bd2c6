"""Discrete Fourier transforms, with NumPy's arguments. They cost n log n at any length, dynamic ones too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from graphc.errors import DTypeError, ShapeError, UsageError
from graphc.fft import algorithms
from graphc.ir import dtypes
from graphc.ir.dtypes import DTypeLike, as_dtype
from graphc.symbolic import Size
from graphc.tensors import Tensor, complex_parts, maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.operands import (
    Axes,
    Operand,
    as_axes,
    as_axis,
    as_float,
    as_shape,
    as_size,
    as_tensor,
    cast,
    converted,
    require,
    widen,
)

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft",
    "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Norm = Literal["backward", "ortho", "forward"] | None
Sizes: TypeAlias = "Sequence[Size | None] | None"


def _along(x: Operand, n: Size | None, axis: int, norm: Norm, op: str) -> Tensor:
    """The transform that `op` names, or the one that it takes last if it is for several axes."""
    kind = op.rstrip("2n")
    gives_real, takes_real = kind in ("irfft", "hfft"), kind in ("rfft", "ihfft")
    if norm not in (None, "backward", "ortho", "forward"):
        raise UsageError(f"{op}: norm is 'backward', 'ortho' or 'forward', not {norm!r}")
    x = widen(as_float(x, op))
    if takes_real and dtypes.is_complex(x.dtype):
        raise DTypeError(f"{op}: it takes real numbers, not {x.dtype}; use fft, or take x.real")
    x = shapes.moveaxis(x, as_axis(axis, x.ndim, op), -1)
    length = (2 * x.shape[-1] - 2 if gives_real else x.shape[-1]) if n is None else as_size(n, op)
    x = require(x, 1, "<=", length, f"{op}: a transform needs at least one point, but its length is {length}")
    x = x if gives_real else algorithms.first(x, length)

    def scaled(part: Tensor) -> Tensor:
        if norm == "ortho":
            return part / maths.sqrt(converted(length, part.dtype, op))
        return part / length if kind.startswith("i") != (norm == "forward") else part

    if gives_real:
        result = scaled(algorithms.real_inverse(x.real, x.imag if kind == "irfft" else -x.imag, length))
    elif takes_real:
        real, imag = algorithms.real_transform(x)
        result = complex_parts.complex(scaled(real), scaled(imag if kind == "rfft" else -imag))
    else:
        order = 1 if kind == "fft" else -1  # with its parts swapped, a number turns the other way
        result = complex_parts.complex(
            *map(scaled, algorithms.transform(*(x.real, x.imag)[::order])[::order])
        )
    return shapes.moveaxis(result, -1, axis)


def _over_one(op: str, summary: str) -> Callable[..., Tensor]:
    def function(x: Operand, n: Size | None = None, axis: int = -1, norm: Norm = None) -> Tensor:
        return _along(x, n, axis, norm, op)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"{summary} The signal is cut or padded to `n` points."
    return advises_on_keywords(function)


def _over_several(op: str, default_axes: tuple[int, ...] | None) -> Callable[..., Tensor]:
    def function(x: Operand, s: Sizes = None, axes: Axes = default_axes, norm: Norm = None) -> Tensor:
        result = as_tensor(x, op)
        chosen = as_axes(range(-len(s), 0) if axes is None and s is not None else axes, result.ndim, op)
        if len(lengths := [None] * len(chosen) if s is None else s) != len(chosen):
            raise ShapeError(f"{op}: there are {len(lengths)} lengths for {len(chosen)} axes")
        if not chosen and "r" in op:
            raise ShapeError(f"{op}: it needs at least one axis")
        steps = [
            (axis, n, op if axis == chosen[-1] else op.replace("r", "")) for axis, n in zip(chosen, lengths)
        ]
        for axis, n, kind in steps if op.startswith("i") else reversed(steps):
            result = _along(result, result.shape[axis] if n == -1 else n, axis, norm, kind)
        return cast(result, dtypes.complex_of(result.dtype)) if not chosen else result

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"`{op[:-1]}` over several `axes`, with the lengths `s`. A real one comes last."
    return advises_on_keywords(function)


fft = _over_one("fft", "The spectrum.")
ifft = _over_one("ifft", "The inverse of `fft`.")
rfft = _over_one("rfft", "A real signal's spectrum, without the negative frequencies.")
irfft = _over_one("irfft", "The inverse of `rfft`.")
hfft = _over_one("hfft", "The real spectrum of a Hermitian signal, of which `x` is the first half.")
ihfft = _over_one("ihfft", "The inverse of `hfft`.")
fft2, ifft2, rfft2, irfft2 = (_over_several(f"{kind}fft2", (-2, -1)) for kind in ("", "i", "r", "ir"))
fftn, ifftn, rfftn, irfftn = (_over_several(f"{kind}fftn", None) for kind in ("", "i", "r", "ir"))


def _frequencies(steps: Tensor, length: Size, d: Any, dtype: DTypeLike | None) -> Tensor:
    wanted = dtypes.float32 if dtype is None else as_dtype(dtype)
    if not dtypes.is_float(wanted):
        raise DTypeError(f"fftfreq: frequencies are floats, not {wanted}")
    return cast(cast(steps, dtypes.working(wanted)) / length / d, wanted)


def fftfreq(n: Size | str, d: Operand = 1.0, *, dtype: DTypeLike | None = None) -> Tensor:
    """The frequency of each result of `fft`, for samples `d` apart."""
    (length,) = as_shape([n], "fftfreq")
    return _frequencies(
        maths.where(2 * iota(length) < length, iota(length), iota(length) - length), length, d, dtype
    )


def rfftfreq(n: Size | str, d: Operand = 1.0, *, dtype: DTypeLike | None = None) -> Tensor:
    """The frequency of each result of `rfft`, for samples `d` apart."""
    (length,) = as_shape([n], "rfftfreq")
    return _frequencies(iota(length // 2 + 1), length, d, dtype)


def _shifted(x: Operand, axes: Axes, sign: int, op: str) -> Tensor:
    x = as_tensor(x, op)
    for axis in as_axes(axes, x.ndim, op):
        x = shapes.roll(x, sign * (x.shape[axis] // 2), axis)
    return x


def fftshift(x: Operand, axes: Axes = None) -> Tensor:
    """A spectrum with frequency 0 in its middle."""
    return _shifted(x, axes, 1, "fftshift")


def ifftshift(x: Operand, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1, "ifftshift")
