"""The devices that programs run on, behind the one small interface in `interface.py`."""

from __future__ import annotations

import os
import platform
from functools import cache

from graphc.backends import disk_cache
from graphc.backends.interface import Description, Device
from graphc.backends.llvm.entry import enters_llvm
from graphc.errors import DeviceError


@enters_llvm
@cache
def _open_cpu() -> Device:
    from graphc.backends.llvm.device import CpuDevice

    return CpuDevice()


def _prepare_pyopencl() -> None:
    """It keeps a cache of its own, and raises where it cannot make that."""
    if not disk_cache.can_write_user_folder():
        os.environ.setdefault("PYOPENCL_NO_CACHE", "1")


@cache
def _open(name: str) -> Device:
    # Each back end is imported when it is first asked for: llvmlite and pyopencl are slow to load.
    if name == "cpu":
        return _open_cpu()
    if name == "reference":
        from graphc.backends.reference import ReferenceDevice

        return ReferenceDevice()
    if name.partition(":")[0] == "opencl":
        _prepare_pyopencl()
        from graphc.backends.opencl import discovery

        if device := discovery.open_device(name):
            return device
    raise DeviceError(f"there is no device {name!r}; this machine has {', '.join(devices())}")


def open_device(name: str | None = None) -> Device:
    """The device called `name`; by default `$GRAPHC_DEVICE`, or else the CPU."""
    return _open(str(name or os.environ.get("GRAPHC_DEVICE") or "cpu"))


def describe_devices() -> list[Description]:
    """Every device on this machine, those that do not work included."""
    _prepare_pyopencl()
    from graphc.backends.opencl import discovery

    return [
        Description("cpu", f"this machine's {platform.machine()} processor, through LLVM"),
        Description("reference", "a plain NumPy interpreter"),
        *discovery.describe_devices(),
    ]


def gpus() -> list[str]:
    """The names of the GPUs that work."""
    _prepare_pyopencl()
    from graphc.backends.opencl import discovery

    return discovery.gpus()


def devices() -> list[str]:
    """The names of the devices that work on this machine."""
    working = [device.name for device in describe_devices() if device.problem is None]
    return list(dict.fromkeys(alias for name in working for alias in (name.partition(":")[0], name)))
