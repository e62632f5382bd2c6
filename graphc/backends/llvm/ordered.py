"""Scatters and running sums, which go through each row in order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from graphc.backends.llvm.partitions import own_rows
from graphc.backends.llvm.template import (
    Lowered,
    Span,
    Template,
    contiguity,
    lanes_for,
    vector_loop,
    vectors,
)
from graphc.codegen import serial
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.dtypes import bool_, float64
from graphc.schedule.kernels import Serial, extent, variables_under
from graphc.symbolic import at_most

_ROWS_AT_ONCE, _SHORT_ROW, _BLOCK = 8, 31, 256


def _rows_share_indices(kernel: Serial) -> bool:
    """Whether it is a scatter to the same places of every row, as the gradient of resizing is."""
    lookups = [lookup for store in kernel.stores for lookup in store.place.inputs[1:]]
    is_shared = bool(lookups) and variables_under(*lookups).isdisjoint(kernel.outer)
    return is_shared and len(kernel.outer) == 1 and not at_most(extent(kernel.outer), 1)


def _scatter_in_blocks(scope: Scope, kernel: Serial, rows: Span) -> None:
    """Each index is worked out once for a block of rows, whose sums do not wait for each other."""
    k, (across,) = scope.k, kernel.outer
    whole = rows.count & -_ROWS_AT_ONCE
    for start, stop, count in ((0, whole, _ROWS_AT_ONCE), (whole, rows.count, 1)):
        with k.loop(start, stop, count) as first, serial.every_index(scope, kernel.inner) as step:
            step.hoist(kernel.roots)
            for row in range(count):
                step.at({across: rows.start + first + row}).store(kernel.stores)


def _run_rows(template: Template, rows: Sequence[Scope], kernel: Serial) -> None:
    """Narrow types are slow to convert one by one, so a long scan of them converts a block in vectors."""
    k, term, along, lanes = template.k, kernel.term, kernel.inner[-1], template.host.lanes // 2
    is_long = len(kernel.inner) == 1 and not at_most(along.extent, _SHORT_ROW)
    is_narrow = any(dtype.itemsize < 4 for dtype in kernel.slots)
    if term is None or term.dtype == bool_ or rows[0].lanes > 1 or not (is_long and is_narrow):
        return serial.run_in_order(rows, kernel, float64)
    totals, length = serial.running_totals(rows, kernel, float64), rows[0].size(along.extent)
    blocks = [template.scratch(total.get().dtype, _BLOCK) for total in totals]

    def keep(block: Value, scope: Scope, at: Value) -> None:
        k.store(block, at, k.convert(scope.spread(term), block.dtype))

    def finish(block: Value, scope: Scope, at: Value) -> None:
        scope.with_result(k.convert(k.load(block, at, lanes), term.dtype)).store(kernel.stores)

    with k.loop(0, length, _BLOCK) as first:
        count = k.minimum(_BLOCK, length - first)
        for row, block in zip(rows, blocks):
            vectors(row, along, first, count, lanes, partial(keep, block))
        with k.loop(0, count) as at:
            for total, block in zip(totals, blocks):
                total.set(kernel.reduce.combine.emit(k, total.get(), k.load(block, at)))
                k.store(block, at, total.get())
        for row, block in zip(rows, blocks):
            vectors(row, along, first, count, lanes, partial(finish, block))
    return None


def lower(template: Template, kernel: Serial) -> Lowered:
    lanes = (
        lanes_for(kernel.outer[-1], template.host.lanes)
        if contiguity(kernel.roots, kernel.outer[-1]) > 0
        else 1
    )
    rows, partition = own_rows(template, kernel, lanes)
    k, scope = template.k, template.scope
    if lanes == 1 and kernel.term is not None and not at_most(extent(kernel.outer), 3):
        # Each sum waits for the one before it, so two rows go side by side: far apart, to be two streams.
        with k.loop(rows.start, rows.start + (half := rows.count // 2)) as first:
            _run_rows(template, [scope.at_offset(rows.axes, first + at * half) for at in (0, 1)], kernel)
        rows = Span(rows.axes, rows.start + (rows.count & -2), rows.count & 1)
    if lanes == 1 and _rows_share_indices(kernel):
        _scatter_in_blocks(scope, kernel, rows)
        return template.finish(partition)
    vector_loop(scope, rows, lanes, lambda row, _: _run_rows(template, [row], kernel))
    return template.finish(partition)
