"""Partitioning the outer indices of a plain loop nest into tasks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from graphc.backends.llvm.template import (
    Lowered,
    Span,
    Template,
    block_of,
    cost_of,
    scalar_loop,
    vector_loop,
)
from graphc.codegen.scope import Scope
from graphc.ir.graph import walk
from graphc.schedule.kernels import (
    LOOKUP,
    Axes,
    Fourier,
    Loops,
    Serial,
    Sort,
    at_start,
    extent,
    loads_in,
    variables_under,
)
from graphc.symbolic import Evaluator, Size, axis, ceil_div, largest, round_up, smallest

_TASK_WORK = 60_000  # in additions: less is not worth handing to another thread
_TASKS_PER_THREAD = 4
_PASSES_COST = 32  # of a sort or a Fourier transform, in additions for each element
SHORT_RUN = 2048  # a last axis that is never shared between tasks
STRIP_ROWS, _MOST_STRIP_ROWS = 8, 64


@dataclass(frozen=True)
class EqualParts:
    """Each task takes the same number of items, which is the kernel's one argument."""

    items: Size
    multiple: int  # of a task's items
    work: Size  # of the whole kernel, in additions
    tasks_per_thread: int = _TASKS_PER_THREAD
    group: int = 1  # a better multiple, if there are enough items for every thread

    def at(self, sizes: Evaluator, threads: int) -> tuple[int, int]:
        items, worthwhile = sizes(self.items), max(sizes(self.work) // _TASK_WORK, 1)
        tasks = min(worthwhile, threads * self.tasks_per_thread if threads > 1 else 1)
        if tasks > threads:
            tasks -= tasks % threads
        multiple = self.multiple * (self.group if items >= self.group * threads else 1)
        length = round_up(ceil_div(max(items, 1), tasks), multiple)
        return ceil_div(items, length), length


def in_equal_parts(
    kernel: Loops | Serial | Sort | Fourier,
    items: Size,
    multiple: int = 1,
    tasks_per_thread: int = _TASKS_PER_THREAD,
) -> EqualParts:
    lookups = [x for x in kernel.nodes if x.op is LOOKUP]
    picks_rows = lookups and variables_under(*lookups).isdisjoint((kernel.outer[-1], *kernel.inner))
    once_a_row = walk(x.inputs[0] for x in loads_in(kernel.roots) if x.inputs[1:]) if picks_rows else ()
    cost = cost_of(set(kernel.nodes).difference(once_a_row))
    cost += _PASSES_COST if isinstance(kernel, Sort | Fourier) else 0
    iterations = extent(kernel.outer) * at_start(extent(kernel.inner), kernel.outer)
    return EqualParts(items, multiple, iterations * cost, tasks_per_thread)


def own_part(template: Template, axes: Axes) -> Span:
    """The running task's range of `axes`, for a kernel whose partition is `EqualParts`."""
    scope = template.scope
    return block_of(scope, axes, scope.size(extent(axes)), template.task, template.argument())


def in_strips(
    template: Template,
    scope: Scope,
    kernel: Loops,
    rows: Axes,
    lanes: int,
    body: Callable[[Scope, Span], None],
    tail: int = 0,
) -> Lowered:
    """`body` takes a vector of columns down a block of `rows`, so work on the columns is done once."""
    *leading, last = (x for x in kernel.outer if x not in rows)
    # Short rows lie together in the cache, so more of them share that work.
    height = smallest(largest(STRIP_ROWS, SHORT_RUN * 2 // largest(last.extent, 1)), _MOST_STRIP_ROWS)
    pieces = axis("down", ceil_div(extent(rows), height)), axis("across", ceil_div(last.extent, SHORT_RUN))
    blocks = (*leading, *pieces)
    with scalar_loop(scope, own_part(template, blocks)) as (block, _):
        down = block_of(block, rows, block.size(extent(rows)), block.bound[pieces[0]], block.size(height))
        across = block_of(block, (last,), block.size(last.extent), block.bound[pieces[1]], SHORT_RUN)
        vector_loop(block, across, lanes, lambda columns, _: body(columns, down), tail=tail)
    return template.finish(in_equal_parts(kernel, extent(blocks)))


def own_rows(
    template: Template,
    kernel: Loops | Serial | Sort | Fourier,
    multiple: int,
    tasks_per_thread: int = _TASKS_PER_THREAD,
) -> tuple[Span, EqualParts]:
    """The outer indices of the running task, and the partition that gives them."""
    rows, run = own_part(template, kernel.outer), kernel.outer[-1].extent
    if multiple > 1 and len(kernel.outer) > 1 and isinstance(run, int) and 0 < run <= SHORT_RUN:
        rows, multiple = replace(rows, whole_runs=True), run
    return rows, in_equal_parts(kernel, extent(kernel.outer), multiple, tasks_per_thread)
