"""A device's memory, and whose turn it is to use the device.

Its launcher runs everything in order. So a buffer may be reused as soon as its last use has been enqueued,
and all programs can share one arena.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from operator import le

import numpy as np
import pyopencl as cl

from graphc.backends import host_memory
from graphc.backends.opencl.cuda.driver import OutOfMemory
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.launcher import Block, Launcher
from graphc.backends.opencl.shutdown import Process, claim_process, driver_lock
from graphc.backends.opencl.sizes import power_of_two
from graphc.backends.opencl.transfers import SMALL, Loans, Mailbox, bytes_of
from graphc.backends.sweeper import SWEEPER, TRIFLE
from graphc.backends.syncs import SYNCS
from graphc.errors import DeviceError, LimitError
from graphc.ir.dtypes import Array, DType
from graphc.symbolic import Evaluator, round_up
from graphc.tensors.storage import Memory

_PINNED_BYTES = 128 << 20
_PINNED_ALIGNMENT = 256
_LARGE = 1 << 20
_LEAST_SLOT = 256 << 10
_IDLE_SHARE = 8  # the pool keeps no more than an eighth of the memory for reuse


class DeviceArray:
    """A row-major array."""

    __slots__ = ("data", "dtype", "is_shared", "nbytes", "shape")

    def __init__(self, data: Block, shape: tuple[int, ...], dtype: DType, nbytes: int) -> None:
        self.data, self.shape, self.dtype, self.nbytes = data, shape, dtype, nbytes
        self.is_shared = False  # it is, or was made from, another library's GPU array


def _with_room_to_grow(nbytes: int, least: int) -> int:
    """Moving a slot of the arena costs every step that uses it, which counts where runs are short."""
    whole = power_of_two(max(nbytes, least))
    return whole if whole <= 4 << 20 else round_up(nbytes, whole // 16) if whole <= 1 << 28 else nbytes


class DeviceMemory(Memory):
    """Apart from those of every `Memory`, its methods are for whoever has the `turn`."""

    def __init__(self, launcher: Launcher, hardware: Hardware) -> None:
        self.launcher, self._hardware = launcher, hardware
        self.inbox, self.outbox = (Mailbox(launcher, hardware.buffer_alignment) for _ in range(2))
        self.surely_fits = min(hardware.memory_bytes, hardware.buffer_bytes)  # bytes, in any buffers
        self.is_idle = True  # nothing that has been enqueued still needs the mailboxes
        self._loans = Loans(launcher)
        self._sources: list[Array] = []  # of copies that may be under way
        self._lock = driver_lock()
        self._arena: list[Block] = []
        self.capacities: list[int] = []  # of the arena's slots
        self.moves = 0  # how often one of those has moved or gone
        self._last_needed = 0  # the round of the sweeper in which a run last used much of the arena
        self._allocated, self._last_checked = 0, 0  # since the pool was last looked at, and in which round
        self._is_running = False
        self._pinned_used = 0
        self._arrivals: list[tuple[Array, Array]] = []
        if not hardware.is_gpu:
            host_memory.releasers.append(self._free_idle)

    @contextmanager
    def turn(self, for_a_run: bool = False) -> Iterator[None]:
        """Sole use of the launcher and of kernels' arguments. The driver's errors become graphc's."""
        claim_process()
        with self._lock:
            was_running = self._is_running
            if for_a_run and was_running:
                raise DeviceError(
                    "a signal handler cannot run a program on the OpenCL device that it interrupted"
                )
            self.launcher.enter()
            try:
                self._is_running |= for_a_run
                yield
            except (cl.MemoryError, OutOfMemory) as error:
                self._drop_arena()
                raise LimitError(
                    f"{self._hardware.name} ran out of memory, with {self.launcher.usage()[0]:,} of its "
                    f"{self._hardware.memory_bytes:,} bytes in use by graphc: {error}"
                ) from None
            except cl.Error as error:
                raise DeviceError(f"{self._hardware.name} failed: {error}") from None
            finally:
                self._is_running = was_running
                self.launcher.leave()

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

    def _block(self, nbytes: int) -> Block:
        self._allocated += nbytes
        return self.launcher.allocate(max(nbytes, 1))

    def allocate(self, shape: tuple[int, ...], dtype: DType, nbytes: int) -> DeviceArray:
        return DeviceArray(self._block(nbytes), shape, dtype, nbytes)

    def arena(
        self, slots: Sequence[int], result_bytes: int, fetched_bytes: int, sizes: Evaluator
    ) -> list[Block]:
        """A buffer for each slot. Raises unless the host has room for its part of the whole run."""
        arena, capacities, short = self._arena, self.capacities, {}
        if len(slots) > len(capacities) or not all(map(le, slots, capacities)):
            short = {
                at: min(
                    _with_room_to_grow(nbytes, _LEAST_SLOT * self._hardware.is_gpu),
                    self._hardware.buffer_bytes,
                )
                for at, nbytes in enumerate(slots)
                if at >= len(capacities) or capacities[at] < nbytes
            }
        new_bytes = 0 if self._hardware.is_gpu else result_bytes + sum(short.values())
        if fetched_bytes + new_bytes > SMALL:
            host_memory.require(fetched_bytes + new_bytes, f"the run{sizes.place}")
        for at, nbytes in short.items():
            self.moves += 1
            arena[at : at + 1] = [self._block(nbytes)]
            capacities[at : at + 1] = [nbytes]
        if self._last_needed != SWEEPER.rounds and 4 * sum(slots) >= sum(capacities):
            self._last_needed = SWEEPER.rounds
        return arena[: len(slots)]

    def _drop_arena(self) -> None:
        self.moves += 1
        self.capacities.clear()
        self._arena.clear()

    def _free_idle(self) -> None:
        if Process.first_user == os.getpid():
            self.launcher.free_idle()

    def _sweep(self) -> None:
        with self.turn():
            if SWEEPER.is_stale(self._last_needed):
                self._drop_arena()
                self._loans.free_idle()
                self.launcher.free_idle()

    @cached_property
    def _pinned(self) -> Array:
        """Larger arrays pass through here. It is handed out anew after each wait."""
        return self.launcher.pinned(_PINNED_BYTES)

    def _stage(self, nbytes: int) -> Array | None:
        start = self._pinned_used
        if start + nbytes > _PINNED_BYTES:
            return None
        self._pinned_used += round_up(nbytes, _PINNED_ALIGNMENT)
        return self._pinned[start : start + nbytes]

    def upload(self, array: Array) -> DeviceArray:
        self.check_fit([array.nbytes], what := f"an array of shape {array.shape}")
        if not self._hardware.is_gpu:
            host_memory.require(array.nbytes, what)
        with self.turn():
            buffer = self.allocate(array.shape, array.dtype, array.nbytes)
            if not array.nbytes:
                return buffer
            if self.launcher.replays and array.nbytes > _LARGE:  # the driver's own staging is quicker
                self._sources.append(array)
                self.launcher.write(buffer.data, bytes_of(array))
                return buffer
            staged = self._stage(array.nbytes)
            if staged is None:
                self.launcher.write(buffer.data, bytes_of(array))
                self.wait()
                return buffer
            staged[:] = bytes_of(array)
            self.launcher.write(buffer.data, staged)
            return buffer

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        self.check_fit([nbytes := math.prod(shape) * dtype.itemsize], f"an array of shape {shape}")
        with self.turn():
            return self.allocate(shape, dtype, nbytes)

    def _copy(
        self, target: DeviceArray, source: DeviceArray, target_row: int, source_row: int
    ) -> DeviceArray:
        """The smaller is one row of the other."""
        if nbytes := min(target.nbytes, source.nbytes):
            with self.turn():
                self.launcher.copy(
                    target.data, source.data, nbytes, (target_row * nbytes, source_row * nbytes)
                )
        return target

    def copy(self, buffer: DeviceArray) -> DeviceArray:
        return self._copy(self.empty(buffer.shape, buffer.dtype), buffer, 0, 0)

    def row(self, buffer: DeviceArray, number: int) -> DeviceArray:
        """A copy, since kernels take their buffers to be aligned."""
        return self._copy(self.empty(buffer.shape[1:], buffer.dtype), buffer, 0, number)

    def set_row(self, buffer: DeviceArray, number: int, row: DeviceArray) -> None:
        self._copy(buffer, row, number, 0)

    def fetch(self, buffer: DeviceArray, is_result: bool = False) -> Array:
        """An array that holds the buffer's value after the next `wait`."""
        is_lent = is_result and self.launcher.replays and buffer.nbytes > SMALL
        if is_lent and (loan := self._loans.lend(buffer.nbytes)) is not None:
            self.launcher.read(loan, buffer.data)
            return loan.view(buffer.dtype).reshape(buffer.shape)
        array = np.empty(buffer.shape, buffer.dtype)
        if buffer.nbytes:
            staged = self._stage(buffer.nbytes)
            self.launcher.read(bytes_of(array) if staged is None else staged, buffer.data)
            if staged is not None:
                self._arrivals.append((array, staged))
        return array

    def wait(self) -> None:
        SYNCS.count += 1
        self.launcher.finish()
        while self._arrivals:
            array, staged = self._arrivals.pop()
            bytes_of(array)[:] = staged
        self._sources.clear()
        self._pinned_used, self.is_idle = 0, True
        if self._allocated > TRIFLE or self._last_checked != SWEEPER.rounds:
            self._allocated, self._last_checked = 0, SWEEPER.rounds
            SWEEPER.add(self._sweep)
            if self.launcher.usage()[1] > self._hardware.memory_bytes // _IDLE_SHARE:
                self.launcher.free_idle()

    def download(self, buffer: DeviceArray) -> Array:
        with self.turn():
            host_memory.require(buffer.nbytes, f"an array of shape {buffer.shape}")
            array = self.fetch(buffer)
            self.wait()
            return array
