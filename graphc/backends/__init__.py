"""The devices that programs run on, behind the one small interface in `interface.py`."""

from __future__ import annotations

import os
from functools import cache

from graphc.backends.interface import Device
from graphc.errors import DeviceError


@cache
def _open(name: str) -> Device:
    # Each back end is imported when it is first asked for: llvmlite and pyopencl are slow to load.
    if name == "cpu":
        from graphc.backends.llvm.device import CpuDevice

        return CpuDevice()
    if name == "reference":
        from graphc.backends.reference import ReferenceDevice

        return ReferenceDevice()
    raise DeviceError(f"there is no device {name!r}; this machine has {', '.join(devices())}")


def open_device(name: str | None = None) -> Device:
    """The device called `name`; by default `$GRAPHC_DEVICE`, or else the CPU."""
    return _open(str(name or os.environ.get("GRAPHC_DEVICE") or "cpu"))


def devices() -> list[str]:
    """The names of the devices that work on this machine."""
    return ["cpu", "reference"]
