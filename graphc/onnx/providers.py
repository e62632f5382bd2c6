"""ONNX Runtime's execution providers, as graphc's devices."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphc.backends import gpus
from graphc.errors import DeviceError, UsageError

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_OF_GPUS = [
    f"{name}ExecutionProvider"
    for name in ("NvTensorRTRTX", "Tensorrt", "CUDA", "MIGraphX", "ROCM", "Dml", "WebGpu")
]


class Choice(NamedTuple):
    device: str | None  # None for the default
    options: dict[str, dict[str, str]]  # of each provider that is in use, the first one first


def get_all_providers() -> list[str]:
    """The providers that mean a device. So does any name in `gc.devices()`."""
    return [*_OF_GPUS, _CPU]


def get_available_providers() -> list[str]:
    """CUDA's stands for any GPU."""
    return [_CUDA, _CPU] if gpus() else [_CPU]


def get_device() -> str:
    """It is "GPU" if this machine has one that works, and else "CPU"."""
    return "GPU" if gpus() else "CPU"


def _pairs(providers: Providers, options: Sequence[Mapping[str, Any]] | None) -> list[tuple[str, Any]]:
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise UsageError(f"providers is a list of names, or of names with their options, not {providers!r}")
    if options and len(options) != len(providers):
        raise UsageError("provider_options must have one dict for each of the providers")
    pairs: list[Any] = [
        (item, options[at] if options else {}) if isinstance(item, str) else item
        for at, item in enumerate(providers)
    ]
    for pair in pairs:
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], Mapping)):
            raise UsageError(f"a provider is a name, or a tuple of a name and a dict, not {pair!r}")
    return pairs


def _device(provider: str, options: Mapping[str, Any]) -> str | None:
    if provider == _CPU:
        return "cpu"
    if provider.partition(":")[0] in ("cpu", "opencl", "reference"):
        return provider
    if provider not in _OF_GPUS or not (found := gpus()):
        return None
    if (number := int(options.get("device_id", 0))) not in range(len(found)):
        raise DeviceError(f"{provider}: there is no GPU with the device_id {number}; there are {len(found)}")
    return found[number]


def chosen(providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> Choice:
    """The first that this machine has. As in ONNX Runtime, the others are passed over with a warning."""
    if not providers:
        return Choice(None, {_CPU: {}})
    for provider, own in _pairs(providers, options):
        if device := _device(provider, own):
            return Choice(device, {provider: {key: str(value) for key, value in own.items()}} | {_CPU: {}})
        warnings.warn(f"the provider {provider!r} is not available on this machine", stacklevel=4)
    return Choice("cpu", {_CPU: {}})
