"""Steps as a CUDA graph: one call launches them all, and each may start before the last has ended."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import addressof, byref, c_float, c_uint64
from itertools import accumulate, pairwise

from graphc.backends.opencl.cuda.driver import Driver, KernelNode
from graphc.backends.opencl.launcher import Block, Replay, Step
from graphc.backends.opencl.sizes import power_of_two

# A CUgraphEdgeData that lets a kernel start once the one before has said `griddepcontrol.launch_dependents`.
_PROGRAMMATIC_EDGE = 0x010001
# Work-groups beyond the run's count leave at once. Up to this many cost less than changing the graph.
_PADDED_GRID = 1024


def _padded(groups: int) -> int:
    return power_of_two(groups) if groups < _PADDED_GRID else groups


class _Graph:
    """A chain of kernels, or for a profile, of kernels with an event before and after each."""

    def __init__(
        self,
        driver: Driver,
        kernels: Sequence[KernelNode],
        overlaps: Sequence[bool] = (),
        is_timed: bool = False,
    ) -> None:
        """`overlaps` says for each kernel but the first whether it may start before the last has ended."""
        graph = driver.made("cuGraphCreate", 0)
        driver.release_after(self, "cuGraphDestroy", graph)
        self.nodes = chain = [
            driver.made("cuGraphAddKernelNode_v2", graph, None, 0, byref(kernel)) for kernel in kernels
        ]
        self.events = [driver.made("cuEventCreate", 0) for _ in range(len(kernels) + 1) if is_timed]
        if is_timed:
            for event in self.events:
                driver.release_after(self, "cuEventDestroy_v2", event)
            stamps = [
                driver.made("cuGraphAddEventRecordNode", graph, None, 0, event) for event in self.events
            ]
            chain = [stamps[0], *(node for pair in zip(self.nodes, stamps[1:]) for node in pair)]
        if count := len(chain) - 1:
            ends = (c_uint64 * len(chain))(*chain)
            edges = (c_uint64 * count)(*(_PROGRAMMATIC_EDGE if overlap else 0 for overlap in overlaps))
            driver.call("cuGraphAddDependencies_v2", graph, ends, byref(ends, 8), edges, count)
        self.handle = driver.made("cuGraphInstantiateWithFlags", graph, 0)
        driver.release_after(self, "cuGraphExecDestroy", self.handle)


class GraphReplay(Replay):
    """A first run launches step by step: many programs run only once."""

    def __init__(self, driver: Driver, stream: int, overlaps: bool, steps: Sequence[Step]) -> None:
        super().__init__(steps)
        self._driver, self._stream, self._overlaps = (
            driver,
            stream,
            [overlaps and step.may_overlap for step in steps[1:]],
        )
        *self._firsts, count = accumulate((len(step.places) + 1 for step in steps), initial=0)
        self._arguments = (c_uint64 * count)()
        start = addressof(self._arguments)
        self._pointers = (c_uint64 * count)(*range(start, start + 8 * count, 8))
        self._kernels = []
        self._of_record: dict[int, list[int]] = {}
        for number, (step, first) in enumerate(zip(steps, self._firsts)):
            self._arguments[first + len(step.places)] = step.record
            pointers = addressof(self._pointers) + 8 * first
            self._kernels.append(
                KernelNode(step.function.handle, (1, 1, 1), (step.group_size, 1, 1), 0, pointers)
            )
            self._of_record.setdefault(step.record, []).append(number)
        self._table: Sequence[int] = ()
        self._changed: set[int] = set()  # steps that the graph has older arguments for
        self._graph: _Graph | None = None
        self._has_run = False

    def _set_argument(self, step: int, position: int, block: Block) -> None:
        self._changed.add(step)
        self._arguments[self._firsts[step] + position] = block.key

    def _set_grids(self, table: Sequence[int]) -> None:
        before, self._table = self._table, ()
        for record, steps in self._of_record.items():
            if before and before[record] == table[record]:
                continue
            groups = table[record] if self.steps[steps[0]].is_exact else _padded(table[record])
            if not before or groups != self._kernels[steps[0]].grid[0]:
                self._changed.update(steps)
                for step in steps:
                    self._kernels[step].grid[0] = groups
        self._table = table

    def enqueue(self, table: Sequence[int]) -> None:
        call = self._driver.call
        if table != self._table:
            self._set_grids(table)
        if not self._has_run or len(self.steps) < 2:
            self._has_run = True
            for kernel in self._kernels:
                shape = *kernel.grid, *kernel.group
                call("cuLaunchKernel", kernel.function, *shape, 0, self._stream, kernel.arguments, None)
            return
        if (graph := self._graph) is None:
            graph = self._graph = _Graph(self._driver, self._kernels, self._overlaps)
        else:
            for step in self._changed:
                call(
                    "cuGraphExecKernelNodeSetParams_v2",
                    graph.handle,
                    graph.nodes[step],
                    byref(self._kernels[step]),
                )
        self._changed.clear()
        call("cuGraphLaunch", graph.handle, self._stream)

    def timed(self, table: Sequence[int]) -> list[float]:
        driver, milliseconds, seconds = self._driver, c_float(), []
        self._set_grids(table)
        graph = _Graph(driver, self._kernels, is_timed=True)
        driver.call("cuGraphLaunch", graph.handle, self._stream)
        driver.call("cuStreamSynchronize", self._stream)
        for start, end in pairwise(graph.events):
            driver.call("cuEventElapsedTime", byref(milliseconds), start, end)
            seconds.append(milliseconds.value * 1e-3)
        return seconds
