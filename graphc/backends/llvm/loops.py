"""Elementwise loops, row reductions, and the kernels that go through each row in order."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from graphc.backends.llvm.packing import pack, row_major
from graphc.backends.llvm.rows import reduce_rows
from graphc.backends.llvm.template import (
    Lowered,
    Partition,
    Span,
    Template,
    block_of,
    contiguity,
    cost_of,
    fetch_ahead,
    lanes_for,
    steps,
    sweep,
)
from graphc.codegen import serial
from graphc.codegen.conversions import in_memory
from graphc.codegen.folds import Accumulator, fold_passes, only_folds
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.schedule.kernels import ALWAYS, Axes, Loops, Serial, Sort, at_start, extent, loads_in
from graphc.symbolic import (
    Dim,
    Evaluator,
    Size,
    at_most,
    axis,
    ceil_div,
    linear_in,
    nominal,
    round_up,
)

_TASK_WORK = 60_000  # in additions: less is not worth handing to another thread
_TASKS_FOR_EACH_THREAD = 4
_SHORT = 64  # so few terms need no wider total
_UNROLLED = 27  # terms, such as a small window's
_SHORT_RUN = 2048  # a last axis that is never shared between tasks
_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 8, 2048  # of a reduction down the columns
_TURNED_TILE = 64


def _partition(kernel: Loops | Serial | Sort, pieces: Size, multiple: int, for_each_thread: int) -> Partition:
    """Deals out `pieces` equal parts of the kernel's work, in multiples."""
    cost = 32 * isinstance(kernel, Sort) + cost_of(kernel.nodes)
    steps = extent(kernel.outer) * at_start(extent(kernel.inner), kernel.outer)

    def partition(sizes: Evaluator, threads: int) -> tuple[int, int]:
        count, worthwhile = sizes(pieces), max(sizes(steps) * cost // _TASK_WORK, 1)
        tasks = min(worthwhile, threads * for_each_thread if threads > 1 else 1)
        length = round_up(ceil_div(max(count, 1), tasks - tasks % threads or tasks), multiple)
        return ceil_div(count, length), length

    return partition


def _own_rows(
    template: Template,
    kernel: Loops | Serial | Sort,
    multiple: int,
    for_each_thread: int = _TASKS_FOR_EACH_THREAD,
) -> tuple[Span, Partition]:
    """The outer indices of the running task, and how they are dealt out."""
    scope, count, run = template.scope, extent(kernel.outer), kernel.outer[-1].extent
    rows = block_of(scope, kernel.outer, scope.size(count), template.task, template.argument())
    if multiple > 1 and len(kernel.outer) > 1 and isinstance(run, int) and 0 < run <= _SHORT_RUN:
        rows, multiple = replace(rows, whole_runs=True), run
    return rows, _partition(kernel, count, multiple, for_each_thread)


def _fold_in_order(row: Scope, folds: Sequence[Node], axes: Axes) -> list[Accumulator]:
    wide = None if at_most(extent(axes), _SHORT) else dtypes.float64
    totals = [Accumulator(row.k, fold, row.lanes, wide) for fold in folds]
    row.hoist(folds)
    rolled = len(axes)
    while rolled and row.mask is None and _is_few(extent(axes[rolled - 1 :]), folds):
        rolled -= 1
    with serial.every_index(row, axes[:rolled]) as outside:
        for index in itertools.product(*(range(int(variable.extent)) for variable in axes[rolled:])):
            scope = outside.at(dict(zip(axes[rolled:], index)))
            for fold, total in zip(folds, totals):
                total.add(scope.spread(fold.inputs[0]))
            if rolled == len(axes):
                fetch_ahead(scope, folds, axes[-1])
    return totals


def _is_few(terms: Size, folds: Sequence[Node]) -> bool:
    """Whether to unroll them, which lets their addresses and guards rise out of the loops around."""
    return isinstance(terms, int) and 0 < terms <= _UNROLLED and cost_of(walk(folds)) <= _UNROLLED * 2


def _reduce_row(row: Scope, kernel: Loops) -> None:
    """Its terms one after the other, under the row's own lanes."""
    for folds in fold_passes(kernel):
        totals = _fold_in_order(row, folds, kernel.inner)
        row.known.update((fold, total.result()) for fold, total in zip(folds, totals))
    if whole := kernel.element_stores:
        row.hoist([store.value for store in whole])
        with serial.every_index(row, kernel.inner) as step:
            step.store(whole)
    row.store(kernel.row_stores)


def _down_columns(template: Template, kernel: Loops, folds: Sequence[Node], lanes: int) -> Lowered:
    """A few rows at a time, with the totals in scratch, so that memory is read in long runs."""
    k, scope = template.k, template.scope
    own, partition = _own_rows(template, kernel, template.host.lanes, for_each_thread=1)
    depth = scope.size(extent(kernel.inner))
    kinds = [Accumulator.dtype_for(fold, dtypes.float64) for fold in folds]
    kept = [template.scratch(in_memory(dtype), _COLUMNS_AT_ONCE + lanes) for dtype in kinds]
    with (
        k.loop(0, own.count, _COLUMNS_AT_ONCE) as done,
        k.loop(0, k.maximum(depth, 1), _ROWS_AT_ONCE) as first,
    ):
        columns = Span(own.axes, own.start + done, k.minimum(_COLUMNS_AT_ONCE, own.count - done))
        rows = Span(kernel.inner, first, k.minimum(_ROWS_AT_ONCE, depth - first))

        def absorb(column: Scope, at: Value) -> None:
            totals = [Accumulator(k, fold, column.lanes, dtypes.float64) for fold in folds]
            with k.when(first > 0):
                for total, memory, dtype in zip(totals, kept, kinds):
                    total.running.set(k.convert(k.load(memory, at, column.lanes), dtype))
            column.hoist(folds)
            with steps(column, rows) as (row, _):
                for fold, total in zip(folds, totals):
                    total.add(row.spread(fold.inputs[0]))
            for total, memory in zip(totals, kept):
                k.store(memory, at, k.convert(total.running.get(), memory.dtype), column.mask)
            with k.when(first + _ROWS_AT_ONCE >= depth):
                last = column.at()
                last.known.update((fold, total.result()) for fold, total in zip(folds, totals))
                last.store(kernel.stores)

        sweep(scope, columns, lanes, absorb)
    return template.finish(partition)


def _turned_loads(kernel: Loops) -> tuple[Dim, list[Node]] | None:
    """Loads that jump along the last axis and run along another, as a transpose's do; and that axis."""
    last = kernel.outer[-1]
    loads = [
        load
        for load in loads_in(kernel.roots)
        if load.inputs == (ALWAYS,)
        and load.dtype.itemsize >= 2
        and linear_in(load["offset"], last) not in (0, 1)
    ]
    for across in kernel.outer[:-1]:
        turned = [load for load in loads if linear_in(load["offset"], across) == 1]
        is_large = min(nominal(across.extent), nominal(last.extent)) >= 8
        if (
            turned
            and is_large
            and all(linear_in(store.place["offset"], last) == 1 for store in kernel.stores)
        ):
            return across, turned
    return None


def _in_turned_tiles(template: Template, kernel: Loops, across: Dim, loads: Sequence[Node]) -> Lowered:
    k, (*others, last) = template.k, [variable for variable in kernel.outer if variable != across]
    down, along = (
        axis(f"tile_{variable}", ceil_div(variable.extent, _TURNED_TILE)) for variable in (across, last)
    )
    tiles, lanes = (*others, down, along), template.host.lanes
    own = block_of(
        template.scope, tiles, template.scope.size(extent(tiles)), template.task, template.argument()
    )
    blocks = [row_major(template, in_memory(load.dtype), _TURNED_TILE, _TURNED_TILE) for load in loads]
    with steps(template.scope, own) as (scope, _):
        rows, columns = (
            block_of(scope, (variable,), scope.size(variable.extent), scope.bound[tile], _TURNED_TILE)
            for variable, tile in ((across, down), (last, along))
        )
        for load, block in zip(loads, blocks):
            pack(template, scope, load, rows, columns, block)
        with steps(scope, rows) as (row_scope, row):

            def finish(element: Scope, at: Value) -> None:
                for load, block in zip(loads, blocks):
                    element.known[load] = k.load(k.advance(block.data, row * block.stride), at, lanes)
                _reduce_row(element, kernel)

            sweep(row_scope, columns, lanes, finish)
    return template.finish(_partition(kernel, extent(tiles), 1, _TASKS_FOR_EACH_THREAD))


def lower_loops(template: Template, kernel: Loops) -> Lowered:
    outer, inner, most = kernel.outer[-1], kernel.inner[-1], template.host.lanes
    passes, is_long = fold_passes(kernel), lanes_for(inner, most) >= min(most, 8)
    suits_vectors = is_long and contiguity(kernel.roots, inner) >= contiguity(kernel.roots, outer)
    if kernel.is_ragged or (passes and suits_vectors):
        rows, partition = _own_rows(template, kernel, 1)
        reduce_rows(template, kernel, rows, lanes_for(inner, most))
        return template.finish(partition)
    if only_folds(kernel) and not at_most(extent(kernel.inner), _SHORT) and not at_most(outer.extent, most):
        return _down_columns(template, kernel, passes[0], most)
    if extent(kernel.inner) == 1 and not passes and (turned := _turned_loads(kernel)):
        return _in_turned_tiles(template, kernel, *turned)
    rows, partition = _own_rows(template, kernel, most)
    needs = [store.value for store in kernel.stores]
    sweep(template.scope, rows, lanes_for(outer, most), lambda row, _: _reduce_row(row, kernel), needs)
    return template.finish(partition)


def lower_serial(template: Template, kernel: Serial) -> Lowered:
    lanes = (
        lanes_for(kernel.outer[-1], template.host.lanes)
        if contiguity(kernel.roots, kernel.outer[-1]) > 0
        else 1
    )
    rows, partition = _own_rows(template, kernel, lanes)
    sweep(template.scope, rows, lanes, lambda row, _: serial.run_in_order(row, kernel, dtypes.float64))
    return template.finish(partition)


def lower_sort(template: Template, kernel: Sort) -> Lowered:
    rows, partition = _own_rows(template, kernel, 1)
    with template.k.loop(rows.start, rows.start + rows.count) as row:
        serial.sort_row(template.scope, kernel, row)
    return template.finish(partition)
