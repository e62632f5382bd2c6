"""What each launch calls at given sizes. Layers repeat, and most launches outlast a change of one dim."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import pyopencl as cl

from graphc.backends.opencl.routines import Routine, Routines
from graphc.backends.opencl.template import Stage
from graphc.ir.dtypes import DType
from graphc.schedule.kernels import Attention, Kernel, Product, at_start, extent
from graphc.schedule.plan import Plan
from graphc.symbolic import Evaluator, Formulas, Size, product

_ELEMENT_COST = 100  # multiply-adds in the time of one step of a kernel that is no product
Grid = tuple[tuple[int], tuple[int]]  # work-items in all, and in a group


class Work(NamedTuple):
    """One kernel at one set of values of its dims. Each stage that it calls has a grid and integers."""

    routine: Routine
    index_dtype: DType
    stages: tuple[Stage, ...]
    grids: list[Grid]
    integers: list[tuple[int, ...]]
    workspaces: list[int]  # bytes
    cost: int  # roughly, in multiply-adds

    def function(self, stage: Stage) -> cl.Kernel:
        return cl.Kernel(self.routine.program, self.routine.sources[stage].name)

    def set_arguments(
        self, function: cl.Kernel, call: int, buffers: list[Any], workspaces: list[Any], guard: list[Any]
    ) -> None:
        """`guard` is the checks and their count, for a routine that holds back after a fault."""
        values = buffers + workspaces[: len(self.stages[call].workspaces)]
        values += map(self.index_dtype.type, self.integers[call])
        for position, value in enumerate(values + guard * self.routine.guarded):
            function.set_arg(position, value)


def widest(*lists: list[int]) -> list[int]:
    """Workspaces that serve all of these, place by place."""
    return [max(sizes) for sizes in zip_longest(*lists, fillvalue=0)]


def _cost(kernel: Kernel) -> Size:
    extents = {name: extent(axes) for name, axes in kernel.axis_groups.items()}
    if isinstance(kernel, Attention):
        pairs = extents["batch"] * extents["query"] * extents["key"]
        return pairs * (extents["depth"] + extents["second_depth"] + extents["width"])
    # A ragged row's length depends on the row.
    steps = at_start(product(extents.values()), chain(*kernel.axis_groups.values()))
    return steps * (1 if isinstance(kernel, Product) else _ELEMENT_COST)


class Cases:
    """The distinct launches of a plan: those with one routine and the same formulas for its dims are one."""

    def __init__(self, plan: Plan) -> None:
        firsts: dict[tuple[Kernel, bool], int] = {}
        formulas: dict[Size, int] = {}
        cases: dict[tuple[int, tuple[int, ...]], int] = {}
        self.of_launch = []
        for number, launch in enumerate(plan.launches):
            first = firsts.setdefault((launch.kernel, launch.writes_state), number)
            dims = tuple(formulas.setdefault(size, len(formulas)) for size in launch.sizes)
            self.of_launch.append(cases.setdefault((first, dims), len(cases)))
        self._cases, self._formulas = list(cases), Formulas(list(formulas))

    def at(self, sizes: Evaluator) -> list[tuple[int, tuple[int, ...]]]:
        """For each case, a launch of its routine, and the values of its dims."""
        value = self._formulas(sizes).__getitem__
        return [(launch, tuple(map(value, dims))) for launch, dims in self._cases]


def worker(plan: Plan, routines: Routines) -> Callable[[int, tuple[int, ...]], Work]:
    """A function from a launch and the values of its dims to its `Work`."""
    cost_of = cache(_cost)

    @lru_cache(maxsize=1024)
    def work(launch: int, dims: tuple[int, ...]) -> Work:
        kernel, routine = plan.launches[launch].kernel, routines.of_launch[launch]
        sizes = kernel.sizes_at(dims)
        calls = [call for call in routine.lowering.calls(sizes) if call.groups]
        return Work(
            routine,
            routines.index_dtype,
            tuple(call.stage for call in calls),
            [((groups * stage.group_size,), (stage.group_size,)) for stage, groups, _ in calls],
            [(*dims, *call.arguments) for call in calls],
            widest(*([space.nbytes(sizes) for space in call.stage.workspaces] for call in calls)),
            sizes(cost_of(kernel)),
        )

    return work
