"""A plan as a native launch table. A run fills in the addresses, and makes one call with the GIL released."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphc.backends import checked
from graphc.backends.interface import Outcome, Timing
from graphc.backends.llvm.guards import Guarded, watching
from graphc.backends.llvm.jit import Library
from graphc.backends.llvm.pool import the_pool, usable_cores
from graphc.backends.llvm.template import LINE, Partition
from graphc.errors import LimitError
from graphc.ir.dtypes import Array, DType
from graphc.ir.graph import NO_FAULT
from graphc.schedule.buffers import Buffer, Home
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator, round_up
from graphc.tensors.storage import HOST

_PAGE = 4096
_ARENA, _CHECKS, _HOMES = 0, 1, 2  # the first entries of a run's `bases`
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class Native(NamedTuple):
    library: Library
    scratch_bytes: int
    partition: Partition


def _address(array: Array) -> int:
    return array.ctypes.data


def _aligned(nbytes: int, boundary: int) -> Array:
    memory = np.empty(nbytes + boundary, np.uint8)
    return memory[-_address(memory) % boundary :][:nbytes]


def _new_result(shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
    # Vectors that straddle cache lines cost more than aligning does, except in small arrays.
    return (
        np.empty(shape, dtype) if nbytes < 16 * _PAGE else _aligned(nbytes, LINE).view(dtype).reshape(shape)
    )


class _Arena:
    """Programs share arenas, since one lives only during a run. Concurrent runs each take their own."""

    def __init__(self, nbytes: int) -> None:
        self._memory = _aligned(nbytes, _PAGE)
        self.nbytes, self.address = nbytes, _address(self._memory)


_idle_arenas: list[_Arena] = []


def _take_arena(nbytes: int) -> _Arena:
    try:
        arena = _idle_arenas.pop()
    except IndexError:
        return _Arena(nbytes)
    return arena if arena.nbytes >= nbytes else _Arena(nbytes)


def _integers(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


class Executable:
    def __init__(self, plan: Plan, natives: Sequence[Native]) -> None:
        self.plan, self.natives, self.pool = plan, natives, the_pool()
        self.compiled = any([native.library.claim() for native in natives])
        self.first_result = _HOMES + len(plan.graph.checks)
        self.first_argument = self.first_result + len(plan.table.results)

    def hold(self, buffers: Sequence[Array | None]) -> tuple[Any, Sequence[Array | None]]:
        """A run's `bases`: arena, checks' address, checks, results, arguments. And what they point into."""
        bases = [0] * _HOMES + [NO_FAULT] * len(self.plan.graph.checks) + [0] * len(self.plan.table.results)
        return _integers(bases + [0 if buffer is None else _address(buffer) for buffer in buffers]), buffers

    def at(self, sizes: Evaluator, threads: int | None) -> SizedTable:
        return SizedTable(self, sizes, threads or usable_cores())

    def source(self, launch: int) -> str:
        return self.natives[launch].library.text


class SizedTable:
    def __init__(self, executable: Executable, sizes: Evaluator, threads: int) -> None:
        self._executable, self._pool = executable, executable.pool
        self._sizes, self._threads_asked = sizes, threads
        plan, table = executable.plan, executable.plan.table
        self._scratch_bytes = round_up(
            max((native.scratch_bytes for native in executable.natives), default=0), _PAGE
        )
        self._slot_offsets, self._arena_bytes = [], self._scratch_bytes * threads
        for slot in table.slots:
            self._slot_offsets.append(self._arena_bytes)
            self._arena_bytes += round_up(sizes(slot), LINE)
        self._results = [
            (sizes.shape(result.shape), result.dtype, sizes(result.nbytes)) for result in table.results
        ]
        _check_memory(self._arena_bytes + sum(nbytes for _, _, nbytes in self._results), sizes)

        partitions: dict[object, Sequence[int]] = {}
        arguments: list[int] = []
        rows = []
        for launch, native in zip(table.launches, executable.natives):
            dims = sizes.shape(launch.sizes)
            if (key := (native.partition, dims)) not in partitions:
                partitions[key] = native.partition(launch.kernel.sizes_at(dims), threads)
            tasks, *chosen = partitions[key]
            rows.append((native.library.address("kernel"), tasks, len(arguments)))
            arguments += [
                *(number for buffer in launch.buffers for number in self._locate(buffer)),
                *dims,
                *chosen,
            ]
        self._arguments = _integers(arguments)
        first = ctypes.addressof(self._arguments)
        self._rows = _integers(
            [number for kernel, tasks, at in rows for number in (kernel, tasks, first + 8 * at)]
        )
        self._threads = min(threads, max((tasks for _, tasks, _ in rows), default=1))
        self._harmless = next((at for at, launch in enumerate(table.launches) if launch.writes_state), -1)
        self._checks = slice(_HOMES, _HOMES + len(plan.graph.checks))
        self._updates = [(buffer.home is Home.RESULT, buffer.number) for buffer in table.updates]
        self._whole = self._walk(0, len(rows))

    def _locate(self, buffer: Buffer) -> tuple[int, int]:
        """The buffer's entry in `bases`, and its offset from there."""
        if buffer.home is Home.ARENA:
            return _ARENA, self._slot_offsets[buffer.number]
        if buffer.home is Home.CHECK:
            return _CHECKS, 8 * buffer.number
        first = (
            self._executable.first_result if buffer.home is Home.RESULT else self._executable.first_argument
        )
        return first + buffer.number, 0

    def _walk(self, first: int, count: int) -> Any:
        rows, checks = ctypes.addressof(self._rows) + 24 * first, self._checks.stop - self._checks.start
        return _integers(
            [
                self._pool.state,
                rows,
                count,
                self._harmless - first,
                checks,
                self._threads,
                self._scratch_bytes,
            ]
        )

    def run(
        self,
        held: tuple[Any, Sequence[Array]],
        fed: Mapping[int, Array],
        fetch: bool,
        timings: list[Timing] | None = None,
    ) -> Outcome:
        template, kept = held
        if checked.enabled and timings is None:
            return checked.run(self._executable.plan, self._sizes, HOST, kept, fed, fetch, self._trial)
        executable, bases = self._executable, type(template).from_buffer_copy(template)
        for number, array in fed.items():
            bases[executable.first_argument + number] = _address(array)
        results = [_new_result(*result) for result in self._results]
        for at, array in enumerate(results, executable.first_result):
            bases[at] = _address(array)
        arena = _take_arena(self._arena_bytes)
        bases[_ARENA], bases[_CHECKS] = arena.address, ctypes.addressof(bases) + 8 * _HOMES
        if self._threads > 1:
            self._pool.wake(self._threads)
        if timings is None:
            self._pool.walk(self._whole, bases)
        else:
            self._walk_timed(bases, timings)
        _idle_arenas.append(arena)
        table = executable.plan.table
        updates = [results[at] if is_new else fed.get(at, kept[at]) for is_new, at in self._updates]
        return Outcome(results[: len(table.outputs)], updates, bases[self._checks])

    def _trial(self, number: int, contents: Mapping[Buffer, Array], trial: int) -> dict[Buffer, Array]:
        launch, native = self._executable.plan.launches[number], self._executable.natives[number]
        dims = self._sizes.shape(launch.sizes)
        tasks, *chosen = native.partition(launch.kernel.sizes_at(dims), self._threads_asked)
        scratch = Guarded("its scratch", native.scratch_bytes, trial == 0)
        copies = {}
        for buffer, data in contents.items():
            copies[buffer] = Guarded(checked.name_of(buffer, contents), data.size, trial == 0)
            copies[buffer].bytes[:] = data
        places = [number for buffer in launch.buffers for number in (0, copies[buffer].address)]
        arguments, bases = _integers([*places, *dims, *chosen]), _integers([0])
        kernel = _Kernel(native.library.address("kernel"))
        with watching([scratch, *copies.values()]):
            for task in range(tasks):
                kernel(arguments, bases, task, scratch.address)
        return {buffer: copy.bytes.copy() for buffer, copy in copies.items()}

    def _walk_timed(self, bases: Any, timings: list[Timing]) -> None:
        for launch in range(len(self._executable.natives)):
            walk = self._walk(launch, 1)
            self._pool.wake(self._threads)
            start = time.perf_counter()
            self._pool.walk(walk, bases)
            timings.append(Timing(launch, time.perf_counter() - start))


def _check_memory(nbytes: int, sizes: Evaluator) -> None:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if nbytes > installed:
        at = "".join(f", {name} = {value}" for name, value in sizes.values.items())
        raise LimitError(f"the run needs {nbytes:,} bytes{at}, but this machine has {installed:,}")
