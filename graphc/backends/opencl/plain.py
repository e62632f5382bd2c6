"""The launcher that every device has: one OpenCL queue, through pyopencl."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.launcher import Block, Replay, Step
from graphc.backends.opencl.shutdown import driver_lock
from graphc.errors import DeviceError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.system.native import opencl_loader

# pyopencl asks for an event with each launch, which costs NVIDIA's GPUs 2 µs.
_enqueue = opencl_loader(cl._cl.__file__).clEnqueueNDRangeKernel
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_uint
_enqueue.argtypes = [_POINTER, _POINTER, _COUNT, _POINTER, _POINTER, _POINTER, _COUNT, _POINTER, _POINTER]

_keys = count()
_building = driver_lock()


def built(context: cl.Context, hardware: Hardware, code: str | bytes) -> cl.Program:
    """A program, from source or from a binary."""
    with _building:  # pyopencl warns of whatever a driver prints, and the filter is the process's
        program = (
            cl.Program(context, code)
            if isinstance(code, str)
            else cl.Program(context, context.devices, [code])
        )
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build(hardware.build_options, cache_dir=False)  # type: ignore[arg-type]
    return program


@lru_cache(maxsize=4096)
def _in_c(size: int) -> ctypes.Array[ctypes.c_size_t]:
    return (ctypes.c_size_t * 1)(size)


class _Kernels(Replay):
    """A kernel object keeps its arguments, so each step has its own."""

    def __init__(self, launcher: PlainLauncher, steps: Sequence[Step]) -> None:
        super().__init__(steps)
        self._launcher, self._kernels = launcher, [cl.Kernel(*step.function) for step in steps]
        for kernel, step in zip(self._kernels, steps):
            kernel.set_arg(len(step.places), np.int32(step.record))
        self._table: Sequence[int] | None = None
        self._calls: list[tuple[Any, ...]] = []

    def _set_argument(self, step: int, position: int, block: Block) -> None:
        self._kernels[step].set_arg(position, block.owner)

    def _enqueue_with_event(self, queue: cl.CommandQueue, number: int, table: Sequence[int]) -> cl.Event:
        step = self.steps[number]
        items = table[step.record] * step.group_size
        return cl.enqueue_nd_range_kernel(queue, self._kernels[number], (items,), (step.group_size,))

    def enqueue(self, table: Sequence[int]) -> None:
        queue = self._launcher.queue
        if table != self._table:
            self._table = None
            self._calls = [
                (kernel.int_ptr, _in_c(table[step.record] * step.group_size), _in_c(step.group_size))
                for kernel, step in zip(self._kernels, self.steps)
            ]
            self._table = table
        handle = queue.int_ptr
        for number, (kernel, items, group) in enumerate(self._calls):
            if _enqueue(handle, kernel, 1, None, items, group, 0, None, None):
                self._enqueue_with_event(queue, number, table)  # for pyopencl's error

    def timed(self, table: Sequence[int]) -> list[float]:
        self._launcher.finish()
        queue = self._launcher.timed_queue
        try:
            events = [self._enqueue_with_event(queue, number, table) for number in range(len(self.steps))]
        finally:
            queue.finish()
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]


class PlainLauncher:
    name = "opencl"
    replays = False

    def __init__(self, context: cl.Context, hardware: Hardware) -> None:
        self._context, self._hardware = context, hardware
        self.queue = cl.CommandQueue(context)
        self._pool = MemoryPool(ImmediateAllocator(self.queue))
        self._transfers: list[cl.Event] = []  # pyopencl waits for a transfer when its event is dropped
        # NVIDIA's driver can crash as a sub-buffer is released. So these stay, even through Python's exit.
        self._parts: list[tuple[Block, cl.Buffer]] = []
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @cached_property
    def timed_queue(self) -> cl.CommandQueue:
        """For profiles alone: stamping events slows every launch."""
        return cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def enter(self) -> None:
        """OpenCL has no current context."""

    def leave(self) -> None:
        pass

    def finished(self, binary: bytes) -> bytes:
        return binary

    def load(self, binary: bytes | str) -> Callable[[str], Any]:
        return self.functions_of(built(self._context, self._hardware, binary))

    def functions_of(self, program: cl.Program) -> Callable[[str], Any]:
        if self._hardware.capability is None:  # NVIDIA's driver answers 256, and runs more
            with _building:
                self._check_group_sizes(program)
        return lambda name: (program, name)

    def _check_group_sizes(self, program: cl.Program) -> None:
        """A kernel that needs many registers may get smaller work-groups than its device reports."""
        info, (device,) = cl.kernel_work_group_info, self._context.devices
        for kernel in program.all_kernels():
            most = kernel.get_work_group_info(info.WORK_GROUP_SIZE, device)
            wanted = kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device)[0]
            if wanted > most:
                raise DeviceError(
                    f"a kernel needs work-groups of {wanted}, but {self._hardware.name} allows it only {most}"
                )

    def replay(self, steps: Sequence[Step]) -> Replay:
        return _Kernels(self, steps)

    def allocate(self, nbytes: int) -> Block:
        if nbytes > self._hardware.buffer_bytes // 2:  # the pool's rounding up could pass the limit
            return Block(next(_keys), cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes))
        return Block(next(_keys), self._pool.allocate(nbytes))

    def part(self, block: Block, offset: int, nbytes: int) -> Block:
        whole: Any = cl.Buffer.from_int_ptr(block.owner.int_ptr)  # the pool's buffers cannot be divided
        self._parts.append((block, part := whole.get_sub_region(offset, nbytes)))
        return Block(next(_keys), part)

    def pinned(self, nbytes: int) -> Array:
        buffer = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: Array = cl.enqueue_map_buffer(self.queue, buffer, access, 0, (nbytes,), dtypes.uint8)[0]
        return mapped

    def write(self, block: Block, data: Array) -> None:
        self._transfers.append(cl.enqueue_copy(self.queue, block.owner, data, is_blocking=False))

    def read(self, data: Array, block: Block) -> None:
        self._transfers.append(cl.enqueue_copy(self.queue, data, block.owner, is_blocking=False))

    def copy(self, target: Block, source: Block, nbytes: int, offsets: tuple[int, int] = (0, 0)) -> None:
        cl.enqueue_copy(
            self.queue,
            target.owner,
            source.owner,
            byte_count=nbytes,
            dst_offset=offsets[0],
            src_offset=offsets[1],
        )

    def marker(self) -> Callable[[], None]:
        event = cl.enqueue_marker(self.queue)
        self.queue.flush()
        return event.wait

    def finish(self) -> None:
        self.queue.finish()
        self._transfers.clear()

    def usage(self) -> tuple[int, int]:
        return self._pool.active_bytes, self._pool.managed_bytes - self._pool.active_bytes

    def free_idle(self) -> None:
        self._pool.free_held()
