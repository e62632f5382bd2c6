"""Work that goes through one row in order: scans, scatters and sorts. The caller picks the row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from graphc.codegen.loop_ir import Value, Variable
from graphc.codegen.scope import Scope
from graphc.ir.dtypes import DType
from graphc.ir.structured import PROD, SUM
from graphc.schedule.kernels import Axes, Serial, Sort, extent


@contextmanager
def every_index(scope: Scope, axes: Axes) -> Iterator[Scope]:
    """Nested loops over `axes`."""
    with ExitStack() as loops:
        for axis in axes:
            scope = scope.at({axis: loops.enter_context(scope.k.loop(0, scope.size(axis.extent)))})
        yield scope


def running_totals(rows: Sequence[Scope], kernel: Serial, float_total: DType) -> list[Variable]:
    """Of a scan, one for each row."""
    k, term = rows[0].k, kernel.term
    assert term
    rounds = term.dtype.kind == "f" and kernel.reduce in (SUM, PROD)
    wide = float_total if rounds and term.dtype.itemsize < float_total.itemsize else term.dtype
    return [k.variable(k.constant(kernel.start(wide), wide, row.lanes)) for row in rows]


def run_in_order(rows: Sequence[Scope], kernel: Serial, float_total: DType) -> None:
    """A scatter in one row, or scans of rows side by side, whose floats add up in `float_total`."""
    k, term = rows[0].k, kernel.term
    if term is None:
        with every_index(rows[0], kernel.inner) as step:
            step.store(kernel.stores)
        return
    totals = running_totals(rows, kernel, float_total)
    with every_index(rows[0], kernel.inner) as place:
        for row, total in zip(rows, totals):
            step = row.at({axis: place.bound[axis] for axis in kernel.inner})
            before = total.get()
            total.set(kernel.reduce.combine.emit(k, before, k.convert(step.value(term), before.dtype)))
            step.with_result(k.convert(total.get(), term.dtype)).store(kernel.stores)


def _merge_pass(scope: Scope, keys: Value, source: Value, target: Value, length: Value, width: Value) -> None:
    k = scope.k
    with k.loop(0, length, 2 * width) as start:
        middle, stop = k.minimum(start + width, length), k.minimum(start + 2 * width, length)
        left, right = k.variable(start), k.variable(middle)
        with k.loop(start, stop) as at:
            i, j = left.get(), right.get()
            # Clamped, so that both heads can be read and compared without a branch.
            a, b = k.load(source, k.minimum(i, stop - 1)), k.load(source, k.minimum(j, stop - 1))
            key_a, key_b = (k.load(keys, k.convert(head, k.index_dtype)) for head in (a, b))
            take_left = (i < middle) & ((j >= stop) | (key_a <= key_b))
            k.store(target, at, k.select(take_left, a, b))
            left.set(k.select(take_left, i + 1, i))
            right.set(k.select(take_left, j, j + 1))


def sort_row(scope: Scope, kernel: Sort, row: Value) -> None:
    """A bottom-up merge sort, two passes a round so that the result ends in the first buffer."""
    k, length = scope.k, scope.size(extent(kernel.inner))
    keys, order, spare = (k.advance(buffer, row * length) for buffer in scope.buffers)
    with k.loop(0, length) as at:
        k.store(order, at, k.convert(at, order.dtype))
    width = k.variable(k.index(1))
    with k.repeat(length > 1) as going:
        _merge_pass(scope, keys, order, spare, length, width.get())
        _merge_pass(scope, keys, spare, order, length, 2 * width.get())
        width.set(4 * width.get())
        going.set(width.get() < length)
