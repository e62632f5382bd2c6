"""A plan as kernel calls. A run passes the buffers that have changed, enqueues all, and waits once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyopencl as cl

from graphc.backends import checked
from graphc.backends.interface import Outcome, Pause, Timing
from graphc.backends.opencl.arguments import Arguments, Checks
from graphc.backends.opencl.calls import Cases, Work, widest, worker
from graphc.backends.opencl.guards import Guarded
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.index_width import NARROW_LIMIT, is_narrow
from graphc.backends.opencl.launch import enqueue
from graphc.backends.opencl.memory import DeviceArray, DeviceMemory
from graphc.backends.opencl.routines import Routines
from graphc.backends.syncs import SYNCS
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.schedule.buffers import Buffer, Home
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator, Formulas, product

Held = Sequence[DeviceArray | None]

# Multiply-adds that take one compute unit some tens of milliseconds, or the fastest GPU's a few.
_STRETCH_ON_A_GPU, _STRETCH_ON_A_CPU = 10**10, 2 * 10**8


class Executable:
    def __init__(
        self, plan: Plan, memory: DeviceMemory, hardware: Hardware, build: Callable[[DType], Routines]
    ) -> None:
        self.plan, self.memory, self._build = plan, memory, build
        self.narrow = build(dtypes.int32)
        self.compiled = self.narrow.compiled
        with memory.turn():
            checks = len(plan.graph.checks)
            self.checks = Checks(memory, checks, hardware.buffer_alignment) if checks else None
        self.arguments, self.cases = Arguments(plan, self.checks), Cases(plan)
        self.stretch = hardware.units * (_STRETCH_ON_A_GPU if hardware.is_gpu else _STRETCH_ON_A_CPU)
        self.slot_bytes = Formulas(plan.table.slots)
        self.argument_bytes = Formulas([buffer.nbytes for buffer in self.arguments.read.values()])
        shapes = {buffer.shape for launch in plan.launches for buffer in launch.buffers}
        self._elements = Formulas(list(map(product, shapes)))
        self._narrow_work = worker(plan, self.narrow)
        self._is_narrow = lru_cache(maxsize=1024)(lambda at, dims: is_narrow(plan.launches[at].kernel, dims))

    @cached_property
    def wide(self) -> Routines:
        """Built when a run first has over 2**30 elements somewhere. Few programs ever do."""
        return self._build(dtypes.int64)

    @cached_property
    def _wide_work(self) -> Callable[[int, tuple[int, ...]], Work]:
        return worker(self.plan, self.wide)

    def works_at(self, sizes: Evaluator) -> list[Work]:
        """One for each case."""
        cases = self.cases.at(sizes)
        # What is narrow at the next powers of two is narrow here, and that answer is likely to be known.
        if max(self._elements(sizes), default=0) < NARROW_LIMIT and all(
            self._is_narrow(at, tuple([1 << size.bit_length() for size in dims])) or self._is_narrow(at, dims)
            for at, dims in cases
        ):
            works = [self._narrow_work(*case) for case in cases]
            if all(nbytes < NARROW_LIMIT for work in works for nbytes in work.workspaces):
                return works
        return [self._wide_work(*case) for case in cases]

    def hold(self, buffers: Held) -> Held:
        return buffers

    def at(self, sizes: Evaluator, threads: int | None) -> SizedCalls:
        return SizedCalls(self, sizes)

    def source(self, launch: int) -> str:
        return "\n".join(source.text for source in self.narrow.of_launch[launch].sources.values())


class SizedCalls:
    def __init__(self, executable: Executable, sizes: Evaluator) -> None:
        self._executable, self._memory, self._sizes = executable, executable.memory, sizes
        self._results = [
            (sizes.shape(result.shape), result.dtype, sizes(result.nbytes))
            for result in executable.plan.table.results
        ]
        self._result_bytes, self._what = [nbytes for _, _, nbytes in self._results], f"the run{sizes.place}"
        slots, others = executable.slot_bytes(sizes), executable.argument_bytes(sizes) + self._result_bytes
        self._memory.check_fit(slots + others, self._what)  # before any wide kernel is built
        works = executable.works_at(sizes)
        workspaces = widest(*(work.workspaces for work in works))
        self._slots, self.workspace_bytes = slots + workspaces, sum(workspaces)
        self._memory.check_fit(self._slots + others, self._what)
        self._works = [works[case] for case in executable.cases.of_launch]
        self._stops = (
            self._find_stops() if sum([work.cost for work in self._works]) > executable.stretch else []
        )

    def _find_stops(self) -> list[int]:
        """The launches before which a long run lets the device catch up, so that Ctrl-C can end it."""
        stops, cost = [], 0
        for number, (launch, work) in enumerate(zip(self._executable.plan.launches, self._works)):
            if cost > self._executable.stretch:
                stops.append(number)
                cost = 0
            if launch.writes_state:
                break
            cost += work.cost
        return stops

    def run(
        self,
        held: Held,
        fed: Mapping[int, DeviceArray],
        fetch: bool,
        timings: list[Timing] | None = None,
        pause: Pause | None = None,
    ) -> Outcome:
        executable, memory = self._executable, self._memory
        checks, table = executable.checks, executable.plan.table
        if checked.enabled and timings is None:
            return checked.run(executable.plan, self._sizes, memory, held, fed, fetch, self._trial, pause)
        with memory.turn(for_a_run=True):
            results = self._set_arguments(
                held, fed, sum(self._result_bytes[: len(table.outputs)]) if fetch else 0
            )
            if timings is not None:
                timings += self._run_timed()
            elif self._stops:
                self._run_in_stretches(pause)
            else:
                self._enqueue(0, len(self._works))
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

    def prepare(self, held: Held) -> list[DeviceArray]:
        """The queue runs in order, so nothing need wait for these."""
        if checked.enabled:
            return self.run(held, {}, fetch=False).outputs
        with self._memory.turn(for_a_run=True):
            results = self._set_arguments(held, {}, 0)
            self._enqueue(0, len(self._works))
        return results

    def _set_arguments(
        self, held: Held, fed: Mapping[int, DeviceArray], fetched_bytes: int
    ) -> list[DeviceArray]:
        executable, memory = self._executable, self._memory
        arguments: list[Any] = [fed.get(number) or held[number] for number in executable.arguments.read]
        arena = memory.arena(self._slots, sum(self._result_bytes), fetched_bytes, self._what)
        results, slots = (
            [memory.allocate(*result) for result in self._results],
            len(executable.plan.table.slots),
        )
        executable.arguments.set(self._works, [*results, *arena[:slots], *arguments], arena[slots:])
        return results

    def _enqueue(self, first: int, stop: int) -> None:
        enqueue(self._memory.queue, chain.from_iterable(self._executable.arguments.steps[first:stop]))

    def _run_in_stretches(self, pause: Pause | None) -> None:
        """The host keeps one stretch ahead, so the device never waits for it."""
        queue, earlier = self._memory.queue, None
        try:
            for first, stop in pairwise([0, *self._stops]):
                self._enqueue(first, stop)
                marker = cl.enqueue_marker(queue)
                queue.flush()
                if earlier:
                    SYNCS.count += 1
                    earlier.wait()
                if pause:
                    pause()
                earlier = marker
        except BaseException:
            queue.finish()  # the process may be about to exit
            raise
        self._enqueue(self._stops[-1], len(self._works))

    def _run_timed(self) -> list[Timing]:
        self._memory.queue.finish()
        queue = self._memory.timed_queue
        try:
            events = [
                [cl.enqueue_nd_range_kernel(queue, *step) for step in steps]
                for steps in self._executable.arguments.steps
            ]
        finally:
            queue.finish()
        return [
            Timing(launch, sum(event.profile.end - event.profile.start for event in own) * 1e-9)
            for launch, own in enumerate(events)
        ]

    def _trial(self, number: int, contents: Mapping[Buffer, Array], trial: int) -> dict[Buffer, Array]:
        memory, checks, work = self._memory, self._executable.checks, self._works[number]
        with memory.turn():
            copies = {
                buffer: Guarded(memory, checked.name_of(buffer, contents), data, trial)
                for buffer, data in contents.items()
            }
            spaces = [
                Guarded(memory, f"its workspace {at}", np.full(nbytes, checked.POISON, np.uint8), trial)
                for at, nbytes in enumerate(work.workspaces)
            ]
            own = [copies[buffer].data for buffer in self._executable.plan.launches[number].buffers]
            no_faults = [checks.whole.data, np.int32(0)] if checks else []
            for call, stage in enumerate(work.stages):
                function = work.function(stage)
                work.set_arguments(function, call, own, [space.data for space in spaces], no_faults)
                cl.enqueue_nd_range_kernel(memory.queue, function, *work.grids[call])
            for space in spaces:
                space.contents()
            return {buffer: copy.contents() for buffer, copy in copies.items()}
