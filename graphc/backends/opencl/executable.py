"""A plan as kernel calls. A run passes the buffers that have changed, enqueues all, and waits once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from graphc.backends import checked
from graphc.backends.interface import Outcome, Pause, Timing
from graphc.backends.opencl.guards import Guarded
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.index_width import NARROW_LIMIT, is_narrow
from graphc.backends.opencl.memory import DeviceArray, DeviceMemory
from graphc.backends.opencl.routines import Routine, Routines
from graphc.backends.opencl.template import Call, Stage
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.schedule.buffers import Buffer, Home, Launch
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator

Held = Sequence[DeviceArray | None]


class _Step(NamedTuple):
    launch: int
    function: cl.Kernel
    grid: tuple[int]
    group: tuple[int]


class _Checks:
    """The run's checks, in one buffer: one read fetches them, and one argument guards a write."""

    def __init__(self, memory: DeviceMemory, count: int, stride: int) -> None:
        whole = cl.Buffer(memory.context, cl.mem_flags.READ_WRITE, count * stride)
        self.whole = DeviceArray(whole, (count, stride // 8), dtypes.int64, count * stride)
        self.each = [whole.get_sub_region(at * stride, 8) for at in range(count)]


class Executable:
    def __init__(
        self, plan: Plan, memory: DeviceMemory, hardware: Hardware, build: Callable[[DType], Routines]
    ) -> None:
        self.plan, self.memory, self._build = plan, memory, build
        self.narrow = build(dtypes.int32)
        self.compiled = self.narrow.compiled
        with memory.turn():
            checks = len(plan.graph.checks)
            self.checks = _Checks(memory, checks, hardware.buffer_alignment) if checks else None
        # A kernel object keeps its arguments, so each call has its own, and a run sets only new ones.
        self._functions: dict[tuple[int, Stage, int], cl.Kernel] = {}
        self.last_sized: object = None
        self.last_serials: list[int] = []

    @cached_property
    def wide(self) -> Routines:
        """Built when a run first has over 2**30 elements somewhere. Few programs ever do."""
        return self._build(dtypes.int64)

    def function(self, launch: int, routine: Routine, stage: Stage, repeat: int) -> cl.Kernel:
        key = (launch, stage, repeat)
        if key not in self._functions:
            self._functions[key] = cl.Kernel(routine.program, routine.sources[stage].name)
        return self._functions[key]

    def hold(self, buffers: Held) -> Held:
        return buffers

    def at(self, sizes: Evaluator, threads: int | None) -> SizedCalls:
        return SizedCalls(self, sizes)

    def source(self, launch: int) -> str:
        return "\n".join(source.text for source in self.narrow.of_launch[launch].sources.values())


class SizedCalls:
    """A run's buffers are numbered: its results, then the arena's slots, then the arguments that it reads."""

    def __init__(self, executable: Executable, sizes: Evaluator) -> None:
        self._executable, self._memory, table = executable, executable.memory, executable.plan.table
        self._results = [
            (sizes.shape(result.shape), result.dtype, sizes(result.nbytes)) for result in table.results
        ]
        arguments = {
            buffer.number: sizes(buffer.nbytes)
            for launch in table.launches
            for buffer in launch.buffers
            if buffer.home is Home.ARGUMENT
        }
        self._arguments = list(arguments)
        slots = [sizes(slot) for slot in table.slots]
        at = ", ".join(f"{name} = {value}" for name, value in sizes.values.items())
        what, others = (
            f"the run at {at}" if at else "the run",
            [*arguments.values(), *(nbytes for _, _, nbytes in self._results)],
        )
        self._memory.check_fit(slots + others, what)

        dims = [sizes.shape(launch.sizes) for launch in table.launches]
        routines = executable.narrow
        calls, workspaces = _calls_of(routines.of_launch, table.launches, dims)
        buffers = {buffer for launch in table.launches for buffer in launch.buffers}
        if (
            any(sizes(buffer.nbytes) >= NARROW_LIMIT * buffer.dtype.itemsize for buffer in buffers)
            or any(nbytes >= NARROW_LIMIT for nbytes in workspaces)
            or not all(
                is_narrow(*case)
                for case in {(launch.kernel, values) for launch, values in zip(table.launches, dims)}
            )
        ):
            routines = executable.wide
            calls, workspaces = _calls_of(routines.of_launch, table.launches, dims)
        slots += workspaces
        self._memory.check_fit(slots + others, what)

        self._sizes, self._routines = sizes, routines
        largest_first = sorted(range(len(slots)), key=lambda slot: -slots[slot])
        self._slots = [slots[slot] for slot in largest_first]
        self._numbers = {
            key: number
            for number, key in enumerate(
                [
                    *((Home.RESULT, number) for number in range(len(table.results))),
                    *((Home.ARENA, slot) for slot in largest_first),
                    *((Home.ARGUMENT, number) for number in arguments),
                ]
            )
        }
        self._steps: list[_Step] = []
        self._readers: list[list[tuple[cl.Kernel, int]]] = [[] for _ in self._numbers]
        self._fixed: list[tuple[cl.Kernel, int, Any]] = []
        self._token = object()
        with self._memory.turn():
            for number, (routine, values) in enumerate(zip(routines.of_launch, dims)):
                self._add_launch(number, routine, calls[number], values, routines.index_dtype)

    def _add_launch(
        self, number: int, routine: Routine, calls: Sequence[Call], dims: Sequence[int], index_dtype: DType
    ) -> None:
        executable, table = self._executable, self._executable.plan.table
        checks = executable.checks
        repeats: Counter[Stage] = Counter()
        for stage, groups, arguments in calls:
            function = executable.function(number, routine, stage, repeats[stage])
            repeats[stage] += 1
            buffers = list(table.launches[number].buffers)
            for slot, space in enumerate(stage.workspaces, len(table.slots)):
                buffers.append(Buffer((), space.dtype, Home.ARENA, slot))
            for position, buffer in enumerate(buffers):
                if checks and buffer.home is Home.CHECK:
                    self._fixed.append((function, position, checks.each[buffer.number]))
                else:
                    self._readers[self._numbers[buffer.home, buffer.number]].append((function, position))
            rest = [index_dtype.type(value) for value in (*dims, *arguments)]
            if checks and routine.guarded:
                rest += [checks.whole.data, np.int32(len(checks.each))]
            self._fixed += [(function, position, value) for position, value in enumerate(rest, len(buffers))]
            self._steps.append(_Step(number, function, (groups * stage.group_size,), (stage.group_size,)))

    def run(
        self,
        held: Held,
        fed: Mapping[int, DeviceArray],
        fetch: bool,
        timings: list[Timing] | None = None,
        pause: Pause | None = None,
    ) -> Outcome:
        memory, checks, table = self._memory, self._executable.checks, self._executable.plan.table
        if checked.enabled and timings is None:
            return checked.run(
                self._executable.plan, self._sizes, memory, held, fed, fetch, self._trial, pause
            )
        arguments = [fed.get(number) or held[number] for number in self._arguments]
        with memory.turn():
            results = [memory.allocate(*result) for result in self._results]
            self._pass([*results, *memory.arena(self._slots), *arguments])  # type: ignore[list-item]
            if timings is None:
                queue, enqueue = memory.queue, cl.enqueue_nd_range_kernel
                for _, function, grid, group in self._steps:
                    enqueue(queue, function, grid, group)
            else:
                timings += self._run_timed()
            outputs = results[: len(table.outputs)]
            fetched = [memory.fetch(output) for output in outputs] if fetch else outputs
            found = memory.fetch(checks.whole) if checks else None
            memory.wait()
        updates = [
            results[buffer.number]
            if buffer.home is Home.RESULT
            else fed.get(buffer.number) or held[buffer.number]
            for buffer in table.updates
        ]
        return Outcome(fetched, updates, [] if found is None else found[:, 0].tolist())

    def _pass(self, buffers: Sequence[DeviceArray]) -> None:
        executable = self._executable
        is_same_size, executable.last_sized = executable.last_sized is self._token, None
        if not is_same_size:
            executable.last_serials = [-1] * len(buffers)
            for function, position, value in self._fixed:
                function.set_arg(position, value)
        serials = [buffer.serial for buffer in buffers]
        for buffer, readers, serial, last in zip(buffers, self._readers, serials, executable.last_serials):
            if serial != last:
                for function, position in readers:
                    function.set_arg(position, buffer.data)
        executable.last_sized, executable.last_serials = self._token, serials

    def _trial(self, number: int, contents: Mapping[Buffer, Array], trial: int) -> dict[Buffer, Array]:
        memory, launch = self._memory, self._executable.plan.launches[number]
        routine, dims = self._routines.of_launch[number], self._sizes.shape(launch.sizes)
        (calls,), workspaces = _calls_of([routine], [launch], [dims])
        with memory.turn():
            copies = {
                buffer: Guarded(memory, checked.name_of(buffer, contents), data, trial)
                for buffer, data in contents.items()
            }
            spaces = [
                Guarded(memory, f"its workspace {at}", np.full(nbytes, checked.POISON, np.uint8), trial)
                for at, nbytes in enumerate(workspaces)
            ]
            for stage, groups, arguments in calls:
                buffers = [*map(copies.__getitem__, launch.buffers), *spaces[: len(stage.workspaces)]]
                values: list[Any] = [buffer.data for buffer in buffers]
                values += map(self._routines.index_dtype.type, (*dims, *arguments))
                if self._executable.checks and routine.guarded:
                    values += [self._executable.checks.whole.data, np.int32(0)]
                function = cl.Kernel(routine.program, routine.sources[stage].name)
                for position, value in enumerate(values):
                    function.set_arg(position, value)
                grid, group = (groups * stage.group_size,), (stage.group_size,)
                cl.enqueue_nd_range_kernel(memory.queue, function, grid, group)
            for space in spaces:
                space.contents()
            return {buffer: copy.contents() for buffer, copy in copies.items()}

    def _run_timed(self) -> list[Timing]:
        self._memory.queue.finish()
        queue = self._memory.timed_queue
        try:
            events = [
                cl.enqueue_nd_range_kernel(queue, step.function, step.grid, step.group)
                for step in self._steps
            ]
        finally:
            queue.finish()
        seconds = [0.0] * len(self._executable.plan.launches)
        for step, event in zip(self._steps, events):
            seconds[step.launch] += (event.profile.end - event.profile.start) * 1e-9
        return [Timing(*timing) for timing in enumerate(seconds)]


def _calls_of(
    routines: Sequence[Routine], launches: Sequence[Launch], dims: Sequence[tuple[int, ...]]
) -> tuple[list[list[Call]], list[int]]:
    """Each launch's calls, and the bytes of the workspaces, which all launches share."""
    known: dict[object, list[Call]] = {}
    workspaces: dict[int, int] = {}
    cases = [(routine.lowering, values) for routine, values in zip(routines, dims)]
    for launch, (lowering, values) in zip(launches, cases):
        if (lowering, values) not in known:
            sizes = launch.kernel.sizes_at(values)
            known[lowering, values] = [call for call in lowering.calls(sizes) if call.groups]
            for call in known[lowering, values]:
                for at, space in enumerate(call.stage.workspaces):
                    workspaces[at] = max(workspaces.get(at, 0), space.nbytes(sizes))
    return [known[case] for case in cases], list(workspaces.values())
