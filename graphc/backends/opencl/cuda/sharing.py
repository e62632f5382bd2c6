"""Other libraries' GPU arrays, in and out through DLPack. They share its context, so none is copied."""

from __future__ import annotations

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphc.backends.opencl.cuda.launcher import CudaLauncher
from graphc.backends.opencl.hardware import VECTOR_BYTES, Hardware
from graphc.backends.opencl.launcher import Block
from graphc.backends.opencl.memory import DeviceArray, DeviceMemory
from graphc.errors import DTypeError
from graphc.ir.dtypes import DType
from graphc.tensors import dlpack


class SharedMemory(DeviceMemory):
    launcher: CudaLauncher

    def __init__(self, launcher: CudaLauncher, hardware: Hardware) -> None:
        super().__init__(launcher, hardware)
        self._device = dlpack.CUDA, launcher.driver.ordinal

    def borrow(self, value: Any, dtype: DType, what: str, *, copy: bool = False) -> DeviceArray | None:
        if dlpack.device_of(value) != self._device:
            return None
        # The owner has this stream wait for its own. A run ends with a wait, so the owner needs none.
        try:
            foreign = dlpack.described(value, self.launcher.stream)
        except (BufferError, RuntimeError, TypeError) as error:
            raise DTypeError(f"{what}: cannot read this {type(value).__name__}: {error}") from None
        if foreign.dtype != dtype or not foreign.flags.c_contiguous:
            cause = f"is {foreign.dtype}, not {dtype}" if foreign.dtype != dtype else "is not contiguous"
            warnings.warn(f"{what} {cause}, so it is copied through the host", RuntimeWarning, stacklevel=2)
            return None
        array = DeviceArray(Block(foreign.ctypes.data, foreign), foreign.shape, dtype, foreign.nbytes)
        if copy or array.data.key % VECTOR_BYTES or not array.nbytes:
            array = self._copied(array)
        array.is_shared = True
        return array

    def _copied(self, array: DeviceArray) -> DeviceArray:
        with self.turn():
            copy = self.allocate(array.shape, array.dtype, array.nbytes)
            copy.data.owner = array.data.owner  # which may otherwise be reused before it has been read
            if array.nbytes:
                self.launcher.copy(copy.data, array.data, array.nbytes)
            return copy

    def dlpack_device(self, buffer: DeviceArray, wanted: tuple[int, int] | None) -> tuple[int, int] | None:
        if wanted is None:
            return self._device if buffer.is_shared else None
        return self._device if tuple(wanted) == self._device else None

    def export(self, buffer: DeviceArray, *, copy: bool | None = None, max_version: Any = None) -> Any:
        with self.turn():
            buffer = self._copied(buffer) if copy else buffer
            self.launcher.finish()  # so that any stream may read it
            interface = {"shape": (buffer.nbytes,), "typestr": "|u1", "data": (buffer.data.key, False)}
            lent = np.asarray(SimpleNamespace(__array_interface__=interface))
            # A library lets go of an array while its kernels still use it, so the memory waits for those.
            self.launcher.driver.release_after(lent, "cuCtxSynchronize", keeping=buffer.data)
        return dlpack.export(
            lent.view(buffer.dtype).reshape(buffer.shape), self._device, max_version=max_version
        )
