"""A kernel object keeps its arguments. So each call of a plan has its own, and a run sets only new ones."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import is_not, ne
from typing import Any

import numpy as np
import pyopencl as cl

from graphc.backends.opencl.calls import Work
from graphc.backends.opencl.memory import DeviceArray, DeviceMemory
from graphc.backends.opencl.template import Stage
from graphc.ir import dtypes
from graphc.schedule.buffers import Home
from graphc.schedule.plan import Plan

Step = tuple[cl.Kernel, tuple[int], tuple[int]]


class Checks:
    """The run's checks, in one buffer: one read fetches them, and one argument guards a write."""

    def __init__(self, memory: DeviceMemory, count: int, stride: int) -> None:
        whole = cl.Buffer(memory.context, cl.mem_flags.READ_WRITE, count * stride)
        self.whole = DeviceArray(whole, (count, stride // 8), dtypes.int64, count * stride)
        self.each = [whole.get_sub_region(at * stride, 8) for at in range(count)]


class Arguments:
    """A run's buffers are numbered: its results, the arena's slots, and then the arguments in `read`.

    What is about to change is first noted as unknown, so that Ctrl-C may come at any line.
    """

    def __init__(self, plan: Plan, checks: Checks | None) -> None:
        self._launches, self._checks, table = plan.launches, checks, plan.table
        used = (buffer for launch in table.launches for buffer in launch.buffers)
        self.read = {buffer.number: buffer for buffer in used if buffer.home is Home.ARGUMENT}
        places = [
            *((Home.RESULT, number) for number in range(len(table.results))),
            *((Home.ARENA, number) for number in range(len(table.slots))),
            *((Home.ARGUMENT, number) for number in self.read),
        ]
        self._numbers = {place: number for number, place in enumerate(places)}
        self._readers: list[list[tuple[int, int]]] = [[] for _ in places]
        for number, launch in enumerate(table.launches):
            for position, buffer in enumerate(launch.buffers):
                if buffer.home is not Home.CHECK:
                    self._readers[self._numbers[buffer.home, buffer.number]].append((number, position))
        self._functions: dict[tuple[int, Stage, int], cl.Kernel] = {}
        self._serials, self._workspace_serials = [-1] * len(places), list[int]()
        self._works: list[Work | None] = [None] * len(table.launches)
        self.steps: list[list[Step]] = [[] for _ in table.launches]

    def set(
        self, works: Sequence[Work], buffers: Sequence[DeviceArray], workspaces: Sequence[DeviceArray]
    ) -> None:
        """Make `steps` ready to be enqueued."""
        serials = [buffer.serial for buffer in buffers]
        for number in compress(range(len(serials)), list(map(ne, serials, self._serials))):
            data, self._serials[number] = buffers[number].data, -1
            for launch, position in self._readers[number]:
                for function, _, _ in self.steps[launch]:
                    function.set_arg(position, data)
            self._serials[number] = serials[number]
        if (serials := [space.serial for space in workspaces]) != self._workspace_serials:
            self._works = [None if work is None or work.workspaces else work for work in self._works]
            self._workspace_serials = serials
        for launch in compress(range(len(works)), list(map(is_not, works, self._works))):
            last, work, self._works[launch] = self._works[launch], works[launch], None
            if last and last.stages == work.stages:
                self._set_integers(launch, work, last)
            else:
                self._set_all(launch, work, buffers, workspaces)
            self._works[launch] = work

    def _set_integers(self, launch: int, work: Work, last: Work) -> None:
        steps, buffers = self.steps[launch], len(self._launches[launch].buffers)
        for call, stage in enumerate(work.stages):
            function, pairs = steps[call][0], zip(work.integers[call], last.integers[call])
            for position, (new, old) in enumerate(pairs, buffers + len(stage.workspaces)):
                if new != old:
                    function.set_arg(position, work.index_dtype.type(new))
            steps[call] = (function, *work.grids[call])

    def _set_all(
        self, launch: int, work: Work, buffers: Sequence[DeviceArray], workspaces: Sequence[DeviceArray]
    ) -> None:
        checks, self.steps[launch] = self._checks, []
        own: list[Any] = []
        for buffer in self._launches[launch].buffers:
            if checks and buffer.home is Home.CHECK:
                own.append(checks.each[buffer.number])
            else:
                own.append(buffers[self._numbers[buffer.home, buffer.number]].data)
        guard = [checks.whole.data, np.int32(len(checks.each))] if checks else []
        for call, stage in enumerate(work.stages):
            key = (launch, stage, work.stages[:call].count(stage))
            function = self._functions.get(key) or self._functions.setdefault(key, work.function(stage))
            work.set_arguments(function, call, own, [space.data for space in workspaces], guard)
            self.steps[launch].append((function, *work.grids[call]))
