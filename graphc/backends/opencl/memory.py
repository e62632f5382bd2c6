"""A device's memory, and the one queue through which everything reaches it.

The queue runs in order. So a buffer may be reused as soon as its last use has been enqueued, and all programs
can share one arena.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from graphc.backends import host_memory
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.sweeper import SWEEPER, TRIFLE
from graphc.backends.syncs import SYNCS
from graphc.errors import DeviceError, LimitError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType

_PINNED_BYTES = 128 << 20
_PINNED_ALIGNMENT = 256
_IDLE_SHARE = 8  # the pool keeps no more than an eighth of the memory for reuse
_serials = count()


class _Process:
    """A driver's threads and handles do not survive a fork: a child that used them would hang."""

    first_user: int | None = None

    @classmethod
    def claim(cls) -> None:
        if cls.first_user is None:
            cls.first_user = os.getpid()
        if cls.first_user != os.getpid():
            raise DeviceError(
                "OpenCL does not work in a forked child of a process that has used it; "
                'start children with multiprocessing.get_context("spawn")'
            )


claim_process = _Process.claim


class DeviceArray:
    """A row-major array. `serial` tells buffers apart without keeping them alive."""

    __slots__ = ("data", "dtype", "nbytes", "serial", "shape")

    def __init__(self, data: Any, shape: tuple[int, ...], dtype: DType, nbytes: int) -> None:
        self.data, self.shape, self.dtype, self.nbytes = data, shape, dtype, nbytes
        self.serial = next(_serials)


class DeviceMemory:
    """Apart from `upload` and `download`, its methods are for whoever has the `turn`."""

    def __init__(self, context: cl.Context, hardware: Hardware) -> None:
        self.context, self._hardware = context, hardware
        self.queue = cl.CommandQueue(context)
        self._pool = MemoryPool(ImmediateAllocator(self.queue))
        self._lock = threading.RLock()
        self._arena: list[DeviceArray] = []
        self._last_needed = 0  # the round of the sweeper in which a run last used much of the arena
        self._is_running = False
        self._pinned_used = 0
        self._transfers: list[cl.Event] = []  # pyopencl waits for a transfer when its event is dropped
        self._arrivals: list[tuple[Array, Array]] = []
        if not hardware.is_gpu:
            host_memory.releasers.append(self._free_idle)

    @cached_property
    def timed_queue(self) -> cl.CommandQueue:
        """For profiles alone: stamping events slows every launch."""
        return cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    @contextmanager
    def turn(self, for_a_run: bool = False) -> Iterator[None]:
        """Sole use of the queue and of kernels' arguments. The driver's errors become graphc's."""
        claim_process()
        with self._lock:
            was_running = self._is_running
            if for_a_run and was_running:
                raise DeviceError(
                    "a signal handler cannot run a program on the OpenCL device that it interrupted"
                )
            try:
                self._is_running |= for_a_run
                yield
            except cl.MemoryError as error:
                self._arena.clear()
                raise LimitError(
                    f"{self._hardware.name} ran out of memory, with {self._pool.active_bytes:,} of its "
                    f"{self._hardware.memory_bytes:,} bytes in use by this process: {error}"
                ) from None
            except cl.Error as error:
                raise DeviceError(f"{self._hardware.name} failed: {error}") from None
            finally:
                self._is_running = was_running

    def check_fit(self, buffers: Sequence[int], what: str) -> None:
        """Refuse buffers of these sizes, if no amount of freeing could make room for them."""
        hardware, largest = self._hardware, max(buffers, default=0)
        if sum(buffers) > hardware.memory_bytes:
            raise LimitError(
                f"{what} needs {sum(buffers):,} bytes, but {hardware.name} has {hardware.memory_bytes:,}"
            )
        if largest > hardware.buffer_bytes:
            raise LimitError(
                f"{what} needs a buffer of {largest:,} bytes, "
                f"but the largest that {hardware.name} allows has {hardware.buffer_bytes:,}"
            )

    def allocate(self, shape: tuple[int, ...], dtype: DType, nbytes: int) -> DeviceArray:
        if nbytes > self._hardware.buffer_bytes // 2:  # the pool's rounding up could pass the limit
            return DeviceArray(cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes), shape, dtype, nbytes)
        return DeviceArray(self._pool.allocate(max(nbytes, 1)), shape, dtype, nbytes)

    def arena(
        self, slots: Sequence[int], result_bytes: int, fetched_bytes: int, what: str
    ) -> list[DeviceArray]:
        """A buffer for each slot. Raises unless the host has room for its part of the whole run."""
        # With the largest first, programs' needs overlap the most.
        order, arena = sorted(range(len(slots)), key=slots.__getitem__, reverse=True), self._arena
        short = [at for at, slot in enumerate(order) if at >= len(arena) or arena[at].nbytes < slots[slot]]
        new_bytes = result_bytes + sum(slots[order[at]] for at in short)
        host_memory.require(fetched_bytes + (0 if self._hardware.is_gpu else new_bytes), what)
        for at in short:
            nbytes = slots[order[at]]
            arena[at : at + 1] = [self.allocate((nbytes,), dtypes.uint8, nbytes)]
        if self._last_needed != SWEEPER.rounds and 4 * sum(slots) >= sum(buffer.nbytes for buffer in arena):
            self._last_needed = SWEEPER.rounds
        if new_bytes > TRIFLE or self._pool.managed_bytes > TRIFLE:
            SWEEPER.add(self._sweep)
        buffers = dict(zip(order, arena))
        return [buffers[slot] for slot in range(len(slots))]

    def _free_idle(self) -> None:
        if _Process.first_user == os.getpid():
            self._pool.free_held()

    def _sweep(self) -> None:
        with self._lock:
            if SWEEPER.is_stale(self._last_needed):
                self._arena.clear()
                self._pool.free_held()

    @cached_property
    def _pinned(self) -> Array:
        """Host memory that the device copies to and from directly. It is dealt out anew after each wait."""
        buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, _PINNED_BYTES)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: Array = cl.enqueue_map_buffer(self.queue, buffer, access, 0, (_PINNED_BYTES,), dtypes.uint8)[
            0
        ]
        return mapped

    def _stage(self, nbytes: int) -> Array | None:
        start = self._pinned_used
        if start + nbytes > _PINNED_BYTES:
            return None
        self._pinned_used += nbytes + -nbytes % _PINNED_ALIGNMENT
        return self._pinned[start : start + nbytes]

    def upload(self, array: Array) -> DeviceArray:
        self.check_fit([array.nbytes], what := f"an array of shape {array.shape}")
        if not self._hardware.is_gpu:
            host_memory.require(array.nbytes, what)
        with self.turn():
            buffer = self.allocate(array.shape, array.dtype, array.nbytes)
            if not array.nbytes:
                return buffer
            staged = self._stage(array.nbytes)
            if staged is None:
                cl.enqueue_copy(self.queue, buffer.data, _bytes_of(array))
                self.wait()
            else:
                staged[:] = _bytes_of(array)
                self._transfers.append(cl.enqueue_copy(self.queue, buffer.data, staged, is_blocking=False))
            return buffer

    def fetch(self, buffer: DeviceArray) -> Array:
        """An array that holds the buffer's value after the next `wait`."""
        array = np.empty(buffer.shape, buffer.dtype)
        if buffer.nbytes:
            staged = self._stage(buffer.nbytes)
            target = _bytes_of(array) if staged is None else staged
            self._transfers.append(cl.enqueue_copy(self.queue, target, buffer.data, is_blocking=False))
            if staged is not None:
                self._arrivals.append((array, staged))
        return array

    def wait(self) -> None:
        SYNCS.count += 1
        self.queue.finish()
        while self._arrivals:
            array, staged = self._arrivals.pop()
            _bytes_of(array)[:] = staged
        self._transfers.clear()
        self._pinned_used = 0
        if self._pool.managed_bytes - self._pool.active_bytes > self._hardware.memory_bytes // _IDLE_SHARE:
            self._pool.free_held()

    def download(self, buffer: DeviceArray) -> Array:
        with self.turn():
            host_memory.require(buffer.nbytes, f"an array of shape {buffer.shape}")
            array = self.fetch(buffer)
            self.wait()
            return array


def _bytes_of(array: Array) -> Array:
    return array.ravel().view(np.uint8)
