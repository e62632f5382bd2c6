"""How the rows of a plain loop nest are dealt out as tasks."""

from __future__ import annotations

from dataclasses import replace

from graphc.backends.llvm.template import Partition, Span, Template, block_of, cost_of
from graphc.schedule.kernels import Axes, Loops, Serial, Sort, at_start, extent
from graphc.symbolic import Evaluator, Size, ceil_div, round_up

_TASK_WORK = 60_000  # in additions: less is not worth handing to another thread
_TASKS_FOR_EACH_THREAD = 4
SHORT_RUN = 2048  # a last axis that is never shared between tasks


def in_equal_parts(
    kernel: Loops | Serial | Sort,
    pieces: Size,
    multiple: int = 1,
    for_each_thread: int = _TASKS_FOR_EACH_THREAD,
) -> Partition:
    """Deals out `pieces` equal parts of the kernel's work, in multiples."""
    cost = 32 * isinstance(kernel, Sort) + cost_of(kernel.nodes)
    steps = extent(kernel.outer) * at_start(extent(kernel.inner), kernel.outer)

    def partition(sizes: Evaluator, threads: int) -> tuple[int, int]:
        count, worthwhile = sizes(pieces), max(sizes(steps) * cost // _TASK_WORK, 1)
        tasks = min(worthwhile, threads * for_each_thread if threads > 1 else 1)
        length = round_up(ceil_div(max(count, 1), tasks - tasks % threads or tasks), multiple)
        return ceil_div(count, length), length

    return partition


def own_part(template: Template, axes: Axes) -> Span:
    """The running task's steps through `axes`, which `in_equal_parts` deals out."""
    scope = template.scope
    return block_of(scope, axes, scope.size(extent(axes)), template.task, template.argument())


def own_rows(
    template: Template,
    kernel: Loops | Serial | Sort,
    multiple: int,
    for_each_thread: int = _TASKS_FOR_EACH_THREAD,
) -> tuple[Span, Partition]:
    """The outer indices of the running task, and how they are dealt out."""
    rows, run = own_part(template, kernel.outer), kernel.outer[-1].extent
    if multiple > 1 and len(kernel.outer) > 1 and isinstance(run, int) and 0 < run <= SHORT_RUN:
        rows, multiple = replace(rows, whole_runs=True), run
    return rows, in_equal_parts(kernel, extent(kernel.outer), multiple, for_each_thread)
