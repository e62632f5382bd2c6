"""Elementwise loops, row reductions, and the kernels that go through each row in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphc.backends.llvm.template import (
    Lowered,
    Partition,
    Span,
    Template,
    block_of,
    contiguity,
    fetch_ahead,
    lanes_for,
    steps,
    sweep,
    vectors,
)
from graphc.codegen import serial
from graphc.codegen.folds import Accumulator, fold_passes
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.elementwise import Elementwise
from graphc.ir.node import Node
from graphc.schedule.kernels import Axes, Loops, Serial, Sort, extent
from graphc.symbolic import Evaluator, at_most, ceil_div, round_up, substitute

_TASK_WORK = 60_000  # in additions: less is not worth handing to another thread
_TASKS_FOR_EACH_THREAD = 4
_BLOCK = 1024  # terms that are summed in working precision before their total goes into a float64
_SHORT = 64  # so few terms need no wider total


def _own_rows(template: Template, kernel: Loops | Serial | Sort, multiple: int) -> tuple[Span, Partition]:
    """The outer indices of the running task, and how they are dealt out."""
    scope = template.scope
    rows = block_of(scope, kernel.outer, scope.size(extent(kernel.outer)), template.task, template.argument())
    cost = 32 * isinstance(kernel, Sort) + sum(
        node.op.cost if isinstance(node.op, Elementwise) else 1 for node in kernel.nodes
    )
    row_length = substitute(extent(kernel.inner), dict.fromkeys(kernel.outer, 0))

    def partition(sizes: Evaluator, threads: int) -> tuple[int, int]:
        count = sizes(extent(kernel.outer))
        worthwhile = max(count * sizes(row_length) * cost // _TASK_WORK, 1)
        tasks = min(worthwhile, threads * _TASKS_FOR_EACH_THREAD if threads > 1 else 1)
        length = round_up(ceil_div(max(count, 1), tasks - tasks % threads or tasks), multiple)
        return ceil_div(count, length), length

    return rows, partition


def _along_row(
    row: Scope, axes: Axes, lanes: int, needs: Sequence[Node], body: Callable[[Scope], None]
) -> None:
    """`body` on every inner index: in vectors along the last axis, or with one lane under the row's own."""
    row.hoist(needs)
    with serial.every_index(row, axes if lanes == 1 else axes[:-1]) as line:
        if lanes == 1:
            body(line)
        else:
            vectors(
                line,
                axes[-1],
                row.k.index(0),
                line.size(axes[-1].extent),
                lanes,
                lambda scope, _: body(scope),
            )


def _fold_along(row: Scope, folds: Sequence[Node], axes: Axes, lanes: int) -> list[Accumulator]:
    """Term i goes to lane i % lanes of block i // _BLOCK, whatever the row's length."""
    k, last = row.k, axes[-1]
    totals = [Accumulator(k, fold, 1, dtypes.float64) for fold in folds]
    row.hoist(folds)
    with serial.every_index(row, axes[:-1]) as line, k.loop(0, line.size(last.extent), _BLOCK) as first:
        partials = [Accumulator(k, fold, lanes) for fold in folds]

        def add_terms(scope: Scope, _: Value) -> None:
            for fold, partial in zip(folds, partials):
                partial.add(scope.spread(fold.inputs[0]), scope.mask)

        vectors(line, last, first, k.minimum(_BLOCK, line.size(last.extent) - first), lanes, add_terms)
        for total, partial in zip(totals, partials):
            total.add(partial.across_lanes())
    return totals


def _fold_in_order(row: Scope, folds: Sequence[Node], axes: Axes) -> list[Accumulator]:
    wide = None if at_most(extent(axes), _SHORT) else dtypes.float64
    totals = [Accumulator(row.k, fold, row.lanes, wide) for fold in folds]
    row.hoist(folds)
    with serial.every_index(row, axes) as scope:
        for fold, total in zip(folds, totals):
            total.add(scope.spread(fold.inputs[0]))
        fetch_ahead(scope, folds, axes[-1])
    return totals


def _reduce_row(row: Scope, kernel: Loops, lanes: int) -> None:
    for folds in fold_passes(kernel):
        totals = (
            _fold_along(row, folds, kernel.inner, lanes)
            if lanes > 1
            else _fold_in_order(row, folds, kernel.inner)
        )
        row.known.update((fold, total.result()) for fold, total in zip(folds, totals))
    if whole := [store for store in kernel.stores if not store.per_row]:
        _along_row(
            row, kernel.inner, lanes, [store.value for store in whole], lambda scope: scope.store(whole)
        )
    row.store([store for store in kernel.stores if store.per_row])


def lower_loops(template: Template, kernel: Loops) -> Lowered:
    outer, inner, most = kernel.outer[-1], kernel.inner[-1], template.host.lanes
    is_long = lanes_for(inner, most) >= min(most, 8)
    suits_vectors = is_long and contiguity(kernel.roots, inner) >= contiguity(kernel.roots, outer)
    if kernel.is_ragged or (fold_passes(kernel) and suits_vectors):
        rows, partition = _own_rows(template, kernel, 1)
        with steps(template.scope, rows) as (row, _):
            _reduce_row(row, kernel, lanes_for(inner, most))
    else:
        rows, partition = _own_rows(template, kernel, most)
        needs = [store.value for store in kernel.stores]
        sweep(template.scope, rows, lanes_for(outer, most), lambda row, _: _reduce_row(row, kernel, 1), needs)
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
