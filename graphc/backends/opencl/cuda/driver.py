"""The few functions of NVIDIA's driver library that graphc calls. The library comes with every driver."""

from __future__ import annotations

import ctypes
import weakref
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from graphc.errors import DeviceError
from graphc.system.native import CUDA_DRIVER

_OUT_OF_MEMORY = 2
# Each argument is an int (i), or a pointer, handle or size (p).
_SIGNATURES = {
    "cuInit": "i",
    "cuGetErrorString": "ip",
    "cuDeviceGetCount": "p",
    "cuDeviceGetUuid_v2": "pi",
    "cuDevicePrimaryCtxRetain": "pi",
    "cuCtxPushCurrent_v2": "p",
    "cuCtxPopCurrent_v2": "p",
    "cuCtxSynchronize": "",
    "cuStreamCreate": "pi",
    "cuStreamSynchronize": "p",
    "cuEventCreate": "pi",
    "cuEventRecord": "pp",
    "cuEventSynchronize": "p",
    "cuEventElapsedTime": "ppp",
    "cuEventDestroy_v2": "p",
    "cuMemPoolCreate": "pp",
    "cuMemPoolSetAttribute": "pip",
    "cuMemPoolGetAttribute": "pip",
    "cuMemPoolTrimTo": "pp",
    "cuMemAllocFromPoolAsync": "pppp",
    "cuMemFreeAsync": "pp",
    "cuMemHostRegister_v2": "ppi",
    "cuMemHostUnregister": "p",
    "cuMemcpyHtoDAsync_v2": "pppp",
    "cuMemcpyDtoHAsync_v2": "pppp",
    "cuMemcpyDtoDAsync_v2": "pppp",
    "cuModuleLoadData": "pp",
    "cuModuleGetFunction": "ppp",
    "cuModuleUnload": "p",
    "cuLaunchKernel": "piiiiiiippp",
    "cuGraphCreate": "pi",
    "cuGraphAddKernelNode_v2": "ppppp",
    "cuGraphAddEventRecordNode": "ppppp",
    "cuGraphAddDependencies_v2": "ppppp",
    "cuGraphInstantiateWithFlags": "ppp",
    "cuGraphExecKernelNodeSetParams_v2": "ppp",
    "cuGraphLaunch": "pp",
    "cuGraphExecDestroy": "p",
    "cuGraphDestroy": "p",
}


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("group", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


class OutOfMemory(DeviceError):
    pass


def open_library() -> Any:
    library = ctypes.CDLL(CUDA_DRIVER)
    for name, signature in _SIGNATURES.items():
        getattr(library, name).argtypes = [c_int if letter == "i" else c_void_p for letter in signature]
    return library


class Driver:
    """One device's primary context, which PyTorch, CuPy and JAX use too."""

    def __init__(self, name: str, uuid: bytes) -> None:
        try:
            self.library, self._name = open_library(), name
        except (OSError, AttributeError) as error:
            raise DeviceError(f"the driver's library is missing, or older than CUDA 12.3: {error}") from None
        self.call("cuInit", 0)
        self.ordinal = self._find(uuid)
        self._context, self._popped = self.made("cuDevicePrimaryCtxRetain", self.ordinal), byref(c_void_p())
        self._releases: dict[int, tuple[Any, ...]] = {}
        self._dropped: list[weakref.ref[Any]] = []

    def _find(self, uuid: bytes) -> int:
        self.call("cuDeviceGetCount", byref(count := c_int()))
        for ordinal in range(count.value):
            self.call("cuDeviceGetUuid_v2", found := ctypes.create_string_buffer(16), ordinal)
            if found.raw == uuid or count.value == 1:  # OpenCL may name a partition by its whole card
                return ordinal
        raise DeviceError(f"the driver's library does not list {self._name}")

    def call(self, name: str, *arguments: Any) -> None:
        if error := getattr(self.library, name)(*arguments):
            self.library.cuGetErrorString(error, byref(text := c_char_p()))
            kind = OutOfMemory if error == _OUT_OF_MEMORY else DeviceError
            raise kind(f"{self._name} failed in {name}: {(text.value or b'').decode()} (error {error})")

    def made(self, name: str, *arguments: Any) -> int:
        """The handle that a function leaves in its first argument."""
        self.call(name, byref(handle := c_uint64()), *arguments)
        return handle.value

    def enter(self) -> None:
        self.library.cuCtxPushCurrent_v2(self._context)

    def leave(self) -> None:
        self.library.cuCtxPopCurrent_v2(self._popped)

    def release_after(self, owner: object, name: str, *arguments: Any, keeping: object = None) -> None:
        """Have `release_dropped` call the function once `owner` is gone, `keeping` something alive till then.

        No Python runs as the owner goes, which may be on any thread, and where Ctrl-C would be lost.
        """
        watcher = weakref.ref(owner, self._dropped.append)
        self._releases[id(watcher)] = (watcher, keeping), name, *arguments

    def release_dropped(self) -> None:
        while self._dropped:
            self.call(*self._releases.pop(id(self._dropped.pop()))[1:])
