"""Finding the devices that drivers list, and opening them by name."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from functools import cache

import pyopencl as cl

from graphc.backends.interface import Description
from graphc.backends.opencl.device import OpenCLDevice
from graphc.backends.opencl.hardware import hardware_of
from graphc.backends.opencl.shutdown import claim_process
from graphc.errors import DeviceError

_NO_DRIVER = (
    "no OpenCL driver lists a device; install your GPU vendor's, or to run on the CPU, PoCL "
    "(Debian and Ubuntu: apt install pocl-opencl-icd; conda-forge: pocl-cpu). "
    "PoCL also needs a folder that it can write to: the home folder, or $POCL_CACHE_DIR"
)
_opening = threading.Lock()


class _Listed:
    def __init__(self, name: str, handle: cl.Device) -> None:
        self.name, self._handle, self.hardware = name, handle, hardware_of(handle)
        self._outcome: OpenCLDevice | str | None = None

    def open(self) -> OpenCLDevice | str:
        """The device, or why it does not work."""
        with _opening:
            if self._outcome is None:
                try:
                    self._outcome = OpenCLDevice(self.name, self._handle, self.hardware)
                except (DeviceError, cl.Error) as error:
                    self._outcome = str(error)
            return self._outcome

    def describe(self) -> Description:
        hardware, outcome = self.hardware, self.open()
        kind = "GPU, " * hardware.is_gpu
        text = (
            f"{hardware.name} ({kind}{hardware.units} compute units, {hardware.memory_bytes / 2**30:.0f} GiB)"
        )
        if isinstance(outcome, str):
            return Description(self.name, text, problem=outcome)
        return Description(self.name, text, outcome.routines.tiers[0].name)


@cache
def _find() -> list[_Listed]:
    """GPUs first. A driver that is registered twice lists the same handles twice."""
    # PoCL 3.1's default method vectorises across work-items, and then loses masks that live across a barrier.
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")
    handles: list[cl.Device] = []
    with suppress(cl.Error):  # having no platform, or no device on one, is reported as an error
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                handles += platform.get_devices()
    ordered = sorted(dict.fromkeys(handles), key=lambda handle: not handle.type & cl.device_type.GPU)
    return [_Listed(f"opencl:{number}", handle) for number, handle in enumerate(ordered)]


def _listed() -> list[_Listed]:
    claim_process()
    with _opening:
        found = _find()
    if not found:
        raise DeviceError(_NO_DRIVER)
    return found


def open_device(name: str) -> OpenCLDevice | None:
    """None if nothing has that name. "opencl" is the first device that works."""
    problems = []
    for listed in _listed():
        if name in ("opencl", listed.name):
            outcome = listed.open()
            if not isinstance(outcome, str):
                return outcome
            problems.append(f"{listed.name} does not work: {outcome}")
    if problems:
        raise DeviceError("\n".join(problems))
    return None


def gpus() -> list[str]:
    with suppress(DeviceError):
        return [x.name for x in _listed() if x.hardware.is_gpu and not isinstance(x.open(), str)]
    return []


def describe_devices() -> list[Description]:
    try:
        return [listed.describe() for listed in _listed()]
    except DeviceError as error:
        return [Description("opencl", "OpenCL", problem=str(error))]
