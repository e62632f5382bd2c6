"""A plan as native code. A run fills in the addresses, and walks the launch table with the GIL released."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping, Sequence
from itertools import chain, starmap
from typing import Any

import numpy as np

from graphc.backends import checked
from graphc.backends.interface import Argument, Outcome, Pause, Repeater, Rounds, SizedRun, Timing
from graphc.backends.llvm import repeats
from graphc.backends.llvm.abi import ARENA, END_LAUNCH, FIRST_CHECK, KERNEL, LOOP, NEXT_LAUNCH, Loop, Move
from graphc.backends.llvm.allocator import ALLOCATOR, SMALL_RESULT, Allocation, lasting_result, small_result
from graphc.backends.llvm.guards import Guarded, watching
from graphc.backends.llvm.pool import the_pool
from graphc.backends.llvm.stealing import MOST_THREADS
from graphc.backends.llvm.table import CompiledKernel, TableLayout
from graphc.backends.syncs import SYNCS
from graphc.ir.dtypes import Array
from graphc.ir.graph import NO_FAULT
from graphc.schedule.buffers import Buffer, Home
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator
from graphc.system.addresses import address_of
from graphc.system.quotas import usable_cores
from graphc.tensors.storage import HOST

_Kernel = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
)


def _integers(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values)).from_buffer_copy(np.array(values, np.int64).data)


class Executable:
    def __init__(self, plan: Plan, kernels: Sequence[CompiledKernel]) -> None:
        self.plan, self.kernels, self.pool = plan, kernels, the_pool()
        self.compiled = any([kernel.library.claim() for kernel in kernels])
        self.layout, table = TableLayout(plan, kernels, self.pool.state), plan.table
        self.outputs, self.checks = len(table.outputs), slice(FIRST_CHECK, self.layout.first_result)
        self.updates = [(buffer.home is Home.RESULT, buffer.number) for buffer in table.updates]
        self.results = [(*result.as_result, result.nbytes) for result in table.results]

    def __reduce__(self) -> tuple[object, ...]:
        return Executable, (self.plan, self.kernels)

    def hold(self, buffers: Sequence[Array | None]) -> tuple[Any, Sequence[Array | None]]:
        """A run's `bases`, and what they point into."""
        bases = [0] * self.layout.first_argument
        bases[END_LAUNCH], bases[self.checks] = len(self.kernels), [NO_FAULT] * len(self.plan.graph.checks)
        return _integers(bases + [0 if buffer is None else address_of(buffer) for buffer in buffers]), buffers

    def at(self, sizes: Evaluator, threads: int | None) -> SizedTable:
        return SizedTable(self, sizes, min(threads or usable_cores(), MOST_THREADS))

    def source(self, launch: int) -> str:
        return self.kernels[launch].library.text


class SizedTable(SizedRun):
    can_repeat = True

    def __init__(self, executable: Executable, sizes: Evaluator, threads: int) -> None:
        self._executable, self._sizes, self._threads_asked = executable, sizes, threads
        self._table, self._threads, self._arena_bytes = executable.layout.at(sizes, threads)
        self._address = address_of(self._table)
        self._results = [
            (sizes.shape(shape), dtype, sizes(size)) for shape, dtype, size in executable.results
        ]
        self._large_results = [nbytes for _, _, nbytes in self._results if nbytes >= SMALL_RESULT]
        self._makers = list(starmap(ALLOCATOR.maker, self._results))

    @property
    def workspace_bytes(self) -> int:
        return self._arena_bytes - sum(map(self._sizes, self._executable.plan.table.slots))

    def _allocate(self) -> tuple[Allocation, list[Array]]:
        if arena := ALLOCATOR.arena(self._arena_bytes):
            results = []
            for make in self._makers:
                if (result := make()) is None:
                    break
                results.append(result)
            else:
                return arena, results
            results.clear()
            ALLOCATOR.idle_arenas.append(arena)
        arena, *large = ALLOCATOR.for_run(
            self._arena_bytes, self._large_results, f"the run{self._sizes.place}"
        )
        large.reverse()
        return arena, [
            small_result(shape, dtype, size)
            if size < SMALL_RESULT
            else ALLOCATOR.lend(large.pop(), shape, dtype)
            for shape, dtype, size in self._results
        ]

    def run(
        self,
        held: tuple[Any, Sequence[Array]],
        fed: Mapping[int, Array],
        fetch: bool,
        timings: list[Timing] | None = None,
        pause: Pause | None = None,
    ) -> Outcome:
        executable, (template, kept) = self._executable, held
        SYNCS.count += 1  # the wait for the worker threads
        if checked.enabled and timings is None:
            return checked.run(executable.plan, self._sizes, HOST, kept, fed, fetch, self._trial, pause)
        arena, results = self._allocate()
        faults = self._walk(template, fed, results, arena, timings, pause)[executable.checks]
        if not executable.updates:
            return Outcome(results, [], faults)
        updates = [results[at] if is_new else fed.get(at, kept[at]) for is_new, at in executable.updates]
        return Outcome(results[: executable.outputs], updates, faults)

    def repeater(self, held: tuple[Any, Sequence[Array]], expected: Sequence[Argument]) -> Repeater:
        layout, pool = self._executable.layout, self._executable.pool
        fed = (layout.first_argument + argument.number for argument in expected)
        places = [ARENA, *range(layout.first_result, layout.first_argument), *fed]
        record = repeats.record_of(self._address, pool.walk_address, places, expected)
        run, bases, allocate = pool.repeater_for(self._threads), np.array(held[0]), self._allocate

        def repeat(values: Sequence[Any], kept: object = held) -> list[Array] | None:  # `bases` points there
            if checked.enabled or len(values) != len(expected):
                return None
            arena, results = allocate()
            try:
                return results if run(record, bases.copy(), arena.memory, *results, *values) else None
            finally:
                ALLOCATOR.idle_arenas.append(arena)

        return repeat

    def call(
        self, held: tuple[Any, Sequence[Array]], fed: Mapping[int, Array], pause: Pause | None
    ) -> list[Array]:
        if checked.enabled:
            return self.run(held, fed, False, None, pause).outputs
        arena, results = self._allocate()
        self._walk(held[0], fed, results, arena, None, pause)
        return results

    def loop(
        self, held: tuple[Any, Sequence[Array]], fed: Mapping[int, Array], rounds: Rounds, pause: Pause | None
    ) -> list[Array] | None:
        """All rounds in one walk. Each carry has two buffers, and rows are used where they lie."""
        if checked.enabled:
            return None
        layout, count, start = self._executable.layout, len(rounds.carries), -1 if rounds.reverse else 0
        argument, result = layout.first_argument + rounds.first_carry, layout.first_result
        arena, evens = self._allocate()
        odds, moves = [np.empty_like(array) for array in evens[:count]], list[Move[int]]()
        for at, (even, odd) in enumerate(zip(evens, odds)):
            toggle = address_of(even) ^ address_of(odd)
            moves += Move(argument + at, result + at, 0, 0), Move(result + at, result + at, 0, toggle)
        for first, arrays in ((argument + count, rounds.sequences), (result + count, rounds.stacks)):
            steps = (array.nbytes // len(array) * (-1 if rounds.reverse else 1) for array in arrays)
            moves += (Move(at, at, step, 0) for at, step in enumerate(steps, first))
        loop = Loop(rounds.length or 2**63 - 1, 0 if rounds.length else argument, len(moves))
        record, template = (
            _integers([*loop, *chain.from_iterable(moves)]),
            type(held[0]).from_buffer_copy(held[0]),
        )
        template[LOOP] = ctypes.addressof(record)
        rows, results = (
            [array[start, ...] for array in arrays] for arrays in (rounds.sequences, rounds.stacks)
        )
        fed = {**fed, **dict(enumerate([*rounds.carries, *rows], rounds.first_carry))}
        self._walk(template, fed, evens[:count] + results, arena, None, pause)
        return evens[:count] if (loop.rounds - record[0]) % 2 else odds

    def prepare(self, held: tuple[Any, Sequence[Array]]) -> list[Array]:
        if checked.enabled:
            return self.run(held, {}, fetch=False).outputs
        results = list(starmap(lasting_result, self._results))
        (arena,) = ALLOCATOR.for_run(self._arena_bytes, [], "preparing a weight")
        self._walk(held[0], {}, results, arena, None, None)
        return results

    def _walk(
        self,
        template: Any,
        fed: Mapping[int, Array],
        results: Sequence[Array],
        arena: Allocation,
        timings: list[Timing] | None,
        pause: Pause | None,
    ) -> Any:
        """Run the launches, leave the arena idle, and give the run's `bases`."""
        executable = self._executable
        bases, layout, pool = type(template).from_buffer_copy(template), executable.layout, executable.pool
        for number in fed:
            bases[layout.first_argument + number] = address_of(fed[number])
        at = layout.first_result
        for array in results:
            bases[at], at = address_of(array), at + 1
        bases[ARENA] = arena.address
        try:
            if timings is not None:
                timings += [self._time(launch, bases) for launch in range(len(executable.kernels))]
            else:
                if self._threads > 1:
                    pool.wake(self._threads)
                # Python handles signals whenever the walker has stopped to let it.
                while pool.walk(self._address, bases):
                    if pause:
                        pause()
                    pool.wake(self._threads)
        finally:
            ALLOCATOR.idle_arenas.append(arena)
        return bases

    def _time(self, launch: int, bases: Any) -> Timing:
        bases[NEXT_LAUNCH], bases[END_LAUNCH] = launch, launch + 1
        self._executable.pool.wake(self._threads)
        start = time.perf_counter()
        self._executable.pool.walk(self._address, bases)
        return Timing(launch, time.perf_counter() - start)

    def _trial(self, number: int, contents: Mapping[Buffer, Array], trial: int) -> dict[Buffer, Array]:
        launch, kernel = self._executable.plan.launches[number], self._executable.kernels[number]
        dims = self._sizes.shape(launch.sizes)
        tasks, *chosen = kernel.partition.at(launch.kernel.sizes_at(dims), self._threads_asked)
        scratch = Guarded("its scratch", kernel.scratch_bytes, trial == 0)
        copies = {}
        for buffer, data in contents.items():
            copies[buffer] = Guarded(checked.name_of(buffer, contents), data.size, trial == 0)
            copies[buffer].bytes[:] = data
        places = [number for buffer in launch.buffers for number in (0, copies[buffer].address)]
        arguments, bases = _integers([*places, *dims, *chosen]), _integers([0])
        call = _Kernel(kernel.library.address(KERNEL))
        with watching([scratch, *copies.values()]):
            for task in range(tasks):
                call(arguments, bases, task, scratch.address, task - 1)
        return {buffer: copy.bytes.copy() for buffer, copy in copies.items()}
