"""Memory, copies and kernels in the primary context, on a stream of graphc's own."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_uint64
from typing import NamedTuple

import numpy as np

from graphc.backends.opencl.cuda.driver import Driver, OutOfMemory
from graphc.backends.opencl.cuda.replay import GraphReplay
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.launcher import Block, Replay, Step
from graphc.ir.dtypes import Array
from graphc.system.addresses import address_of
from graphc.system.pages import fresh

_NON_BLOCKING, _DISABLE_TIMING = 1, 2
_RELEASE_THRESHOLD, _RESERVED_BYTES, _USED_BYTES = 4, 5, 7  # attributes of a pool


def without_opencl_registers(ptx: bytes) -> bytes:
    """OpenCL's launcher passes a grid's offsets in registers that no other sets. graphc's are all 0."""
    return re.sub(rb"%envreg[0-5]\b", b"0", ptx.rstrip(b"\0"))


class _Module:
    def __init__(self, driver: Driver, binary: bytes) -> None:
        self.handle = driver.made("cuModuleLoadData", binary)
        driver.release_after(self, "cuModuleUnload", self.handle)


class _Function(NamedTuple):
    handle: int
    module: _Module


class CudaLauncher:
    name = "cuda"
    replays = True

    def __init__(self, hardware: Hardware, uuid: bytes) -> None:
        self.driver = driver = Driver(hardware.name, uuid)
        self._overlaps, self._call = hardware.can_overlap, driver.call
        self.enter, self.leave = driver.enter, driver.leave
        driver.enter()
        try:
            self.stream = driver.made("cuStreamCreate", _NON_BLOCKING)
            # CUmemPoolProps: pinned, not for export, on this device.
            self._pool = driver.made("cuMemPoolCreate", (c_int * 22)(1, 0, 1, driver.ordinal))
            driver.call("cuMemPoolSetAttribute", self._pool, _RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))
        finally:
            driver.leave()

    def finished(self, binary: bytes) -> bytes:
        """PTX, which the driver assembles and caches. Its linker would not do: it ignores `setmaxnreg`."""
        return without_opencl_registers(binary)

    def load(self, binary: bytes | str) -> Callable[[str], _Function]:
        assert isinstance(binary, bytes)
        driver = self.driver

        def function(name: str) -> _Function:
            driver.enter()
            try:
                return _Function(driver.made("cuModuleGetFunction", module.handle, name.encode()), module)
            finally:
                driver.leave()

        driver.enter()
        try:
            module = _Module(driver, binary)
        finally:
            driver.leave()
        return function

    def replay(self, steps: Sequence[Step]) -> Replay:
        return GraphReplay(self.driver, self.stream, self._overlaps, steps)

    def allocate(self, nbytes: int) -> Block:
        self.driver.release_dropped()
        try:
            address = self.driver.made("cuMemAllocFromPoolAsync", nbytes, self._pool, self.stream)
        except OutOfMemory:
            self.free_idle()
            address = self.driver.made("cuMemAllocFromPoolAsync", nbytes, self._pool, self.stream)
        self.driver.release_after(block := Block(address), "cuMemFreeAsync", address, self.stream)
        return block

    def part(self, block: Block, offset: int, nbytes: int) -> Block:
        return Block(block.key + offset, block)

    def pinned(self, nbytes: int) -> Array:
        """Ordinary pages that the driver is told of: unlike its own, a forked child can read them."""
        pages = fresh(nbytes)
        array = np.frombuffer(pages, np.uint8)
        self._call("cuMemHostRegister_v2", array.ctypes.data, nbytes, 0)
        self.driver.release_after(array.base, "cuMemHostUnregister", array.ctypes.data, keeping=pages)
        return array

    def write(self, block: Block, data: Array) -> None:
        self._call("cuMemcpyHtoDAsync_v2", block.key, address_of(data), data.nbytes, self.stream)

    def read(self, data: Array, block: Block) -> None:
        self._call("cuMemcpyDtoHAsync_v2", address_of(data), block.key, data.nbytes, self.stream)

    def copy(self, target: Block, source: Block, nbytes: int, offsets: tuple[int, int] = (0, 0)) -> None:
        self._call(
            "cuMemcpyDtoDAsync_v2", target.key + offsets[0], source.key + offsets[1], nbytes, self.stream
        )

    def marker(self) -> Callable[[], None]:
        def wait() -> None:
            self._call("cuEventSynchronize", event)

        event = self.driver.made("cuEventCreate", _DISABLE_TIMING)
        self.driver.release_after(wait, "cuEventDestroy_v2", event)
        self._call("cuEventRecord", event, self.stream)
        return wait

    def finish(self) -> None:
        self.driver.release_dropped()
        self._call("cuStreamSynchronize", self.stream)

    def usage(self) -> tuple[int, int]:
        self.driver.release_dropped()
        used, reserved = c_uint64(), c_uint64()
        self._call("cuMemPoolGetAttribute", self._pool, _USED_BYTES, byref(used))
        self._call("cuMemPoolGetAttribute", self._pool, _RESERVED_BYTES, byref(reserved))
        return used.value, reserved.value - used.value

    def free_idle(self) -> None:
        self.finish()
        self._call("cuMemPoolTrimTo", self._pool, 0)
