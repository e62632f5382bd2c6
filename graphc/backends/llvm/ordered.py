"""Scatters and running sums, which go through each row in order."""

from __future__ import annotations

from graphc.backends.llvm.partitions import (
    own_rows,
)
from graphc.backends.llvm.template import (
    Lowered,
    Span,
    Template,
    contiguity,
    lanes_for,
    vector_loop,
)
from graphc.codegen import serial
from graphc.codegen.scope import Scope
from graphc.ir.dtypes import float64
from graphc.schedule.kernels import Serial, extent, variables_under
from graphc.symbolic import at_most

_ROWS_AT_ONCE = 8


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


def lower(template: Template, kernel: Serial) -> Lowered:
    lanes = (
        lanes_for(kernel.outer[-1], template.host.lanes)
        if contiguity(kernel.roots, kernel.outer[-1]) > 0
        else 1
    )
    rows, partition = own_rows(template, kernel, lanes)
    k, scope = template.k, template.scope
    if lanes == 1 and kernel.term is not None and not at_most(extent(kernel.outer), 3):
        # Each sum waits for the one before it, so two rows go side by side.
        with k.loop(rows.start, rows.start + rows.count - 1, 2) as first:
            serial.run_in_order([scope.at_offset(rows.axes, first + at) for at in (0, 1)], kernel, float64)
        rows = Span(rows.axes, rows.start + (rows.count & -2), rows.count & 1)
    if lanes == 1 and _rows_share_indices(kernel):
        _scatter_in_blocks(scope, kernel, rows)
        return template.finish(partition)
    vector_loop(scope, rows, lanes, lambda row, _: serial.run_in_order([row], kernel, float64))
    return template.finish(partition)
