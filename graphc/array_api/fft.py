"""The standard's Fourier transforms: `gc.fft`, on arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphc import fft as transforms
from graphc.array_api.arrays import Array, device_named, holding, standing_for
from graphc.array_api.dispatch import Function, call, for_each_shape
from graphc.ir.dtypes import DType
from graphc.ir.node import is_recording
from graphc.tensors import Tensor

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft", "irfftn",
    "rfft", "rfftfreq", "rfftn",
]  # fmt: skip


def _over_one(meaning: Callable[..., Tensor]) -> Function:
    def function(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
        return call(meaning, "fixed", x, n, axis, norm)

    function.__doc__ = meaning.__doc__
    return function


def _over_several(meaning: Callable[..., Tensor]) -> Function:
    def function(x: Tensor, /, *, s: Any = None, axes: Any = None, norm: str = "backward") -> Any:
        return call(meaning, "fixed", x, s, axes, norm)

    function.__doc__ = meaning.__doc__
    return function


def _of_frequencies(meaning: Callable[..., Tensor]) -> Function:
    def function(
        n: Any, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None
    ) -> Array:
        values, name = meaning(n, d, dtype=dtype), device_named(device)
        is_data = isinstance(n, int) and not isinstance(d, Tensor) and not is_recording()
        return holding(name, values.numpy(device=name)) if is_data else standing_for(name, values)

    function.__doc__ = meaning.__doc__
    return function


fft, ifft, rfft, irfft = map(_over_one, (transforms.fft, transforms.ifft, transforms.rfft, transforms.irfft))
hfft, ihfft = map(_over_one, (transforms.hfft, transforms.ihfft))
fftn, ifftn = map(_over_several, (transforms.fftn, transforms.ifftn))
rfftn, irfftn = map(_over_several, (transforms.rfftn, transforms.irfftn))
fftfreq, rfftfreq = map(_of_frequencies, (transforms.fftfreq, transforms.rfftfreq))


@for_each_shape
def fftshift(x: Tensor, /, *, axes: Any = None) -> Tensor:
    """A spectrum with frequency 0 in its middle."""
    return transforms.fftshift(x, axes)


@for_each_shape
def ifftshift(x: Tensor, /, *, axes: Any = None) -> Tensor:
    """The inverse of `fftshift`."""
    return transforms.ifftshift(x, axes)
