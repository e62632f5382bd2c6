"""Elementwise loops and folds: choosing a way for each, and those whose lanes are neighbouring results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphc.backends.llvm import copies, permutes, pieces, row_reductions, stencils, transposes
from graphc.backends.llvm.partitions import (
    SHORT_RUN,
    STRIP_ROWS,
    in_equal_parts,
    in_strips,
    own_part,
    own_rows,
)
from graphc.backends.llvm.template import (
    LINE,
    Lowered,
    Span,
    Template,
    all_of,
    beyond_the_cache,
    contiguity,
    is_whole_vectors,
    lanes_for,
    prefetch_ahead,
    prefetch_streams,
    scalar_loop,
    streams_in,
    tail_lanes,
    vector_loop,
)
from graphc.codegen import serial
from graphc.codegen.conversions import in_memory
from graphc.codegen.folds import Accumulator, fold_passes, only_folds
from graphc.codegen.loop_ir import Operand, Value
from graphc.codegen.scope import Scope
from graphc.ir.dtypes import bool_, float64
from graphc.ir.elementwise import WHERE
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT
from graphc.schedule.kernels import SHUFFLED_STRIDES, Axes, Loops, extent, loads_in, variables_under
from graphc.symbolic import at_most, axis, ceil_div, linear_in, nominal, round_up

_SHORT = 64  # of a row
_FEW_TERMS = 128  # so few need no wider total
_MOST_SHARE = 9  # pixels of the image for each result
_MANY_TERMS, _LONG_COLUMN = 27, 128
_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 8, 2048  # of a reduction down the columns


def _fold_in_order(
    row: Scope, folds: Sequence[Node], axes: Axes, masked: Sequence[Node]
) -> list[Accumulator]:
    wide = None if at_most(extent(axes), _FEW_TERMS) else float64
    totals = [Accumulator(row.k, fold, row.lanes, wide) for fold in folds]
    row.hoist(folds)
    cut = next(at for at in range(len(axes) + 1) if at_most(extent(axes[at:]), _FEW_TERMS))
    if cut and not at_most(extent(axes[cut:]), 3):  # only each window's total is widened, say
        with serial.every_index(row, axes[:cut]) as outside:
            for total, part in zip(totals, _fold_in_order(outside, folds, axes[cut:], masked)):
                total.add(part.result())
        return totals
    is_rare = row.mask is not None and row.vector is not None and not at_most(row.vector.extent, 2 * _SHORT)
    rolled = len(axes) if is_rare else stencils.rolled(axes, folds)
    with serial.every_index(row, axes[:rolled]) as outside:
        for index in stencils.each_index(axes[rolled:]):
            scope = outside.at(index)
            for fold, total in zip(folds, totals):
                total.add(scope.spread(fold.inputs[0]))
            if rolled == len(axes):
                prefetch_ahead(scope, folds, axes[-1])
            elif not index[axes[-1]]:
                prefetch_streams(scope, masked)
    return totals


def _reduce_row(row: Scope, kernel: Loops) -> None:
    """Its terms one after the other, under the row's own lanes."""
    for folds in fold_passes(kernel):
        # The hardware does not prefetch for masked loads.
        far = [] if row.mask is None else beyond_the_cache(folds, kernel.outer)
        totals = _fold_in_order(
            row, folds, kernel.inner, [x for x in far if contiguity([x], kernel.inner[-1]) > 0]
        )
        row.known.update((fold, total.result()) for fold, total in zip(folds, totals))
    if whole := kernel.element_stores:
        row.hoist([store.value for store in whole])
        with serial.every_index(row, kernel.inner) as step:
            step.store(whole)
    row.store(kernel.row_stores)


def _padding_condition(kernel: Loops) -> Node | None:
    """A condition on the indices alone, without which all that it stores is constant: a triangle's, say."""
    values = [store.value for store in kernel.stores]
    if not all(value.op is WHERE and value.inputs[2].op is CONSTANT for value in values):
        return None
    condition, *others = {value.inputs[0] for value in values}
    return None if others or loads_in([condition]) or not loads_in(values) else condition


def _elementwise(template: Template, kernel: Loops, lanes: int) -> Lowered:
    k, last, values = template.k, kernel.outer[-1], [store.value for store in kernel.stores]
    places = [store.place for store in kernel.stores]
    read, written = (streams_in(template.host, x, kernel.outer) for x in (values, places))
    condition = None if at_most(last.extent, lanes) else _padding_condition(kernel)

    def compute(row: Scope) -> None:
        prefetch_streams(row, read)
        row.store(kernel.stores)

    def step(row: Scope, _: Value) -> None:
        prefetch_streams(row, written)
        if condition is None:
            return compute(row)
        with k.when(is_needed := k.any(row.value(condition))):
            compute(row.at())
        with k.when(~is_needed):  # a load would fetch its cache line even under an empty mask
            return row.at().store([replace(x, value=x.value.inputs[2]) for x in kernel.stores])

    rows, partition = own_rows(template, kernel, lanes)
    vector_loop(template.scope.at(dict.fromkeys(kernel.inner, 0)), rows, lanes_for(last, lanes), step, values)
    return template.finish(partition)


def _prefetch_share(row: Scope, kernel: Loops, loads: Sequence[Node], ahead: Operand) -> None:
    """This vector's share of the image under a later row of results. The hardware does not foresee that."""
    *_, down, last = kernel.outer
    start = row.at(dict.fromkeys((last, *kernel.inner), 0)).at({down: row.bound[down] + ahead})
    for load in loads:
        pitch, line = linear_in(load["offset"], down), LINE // load.dtype.itemsize
        share = 0 if pitch is None else round(nominal(pitch) / max(nominal(last.extent), 1))
        if len(load.inputs) == 1 and 0 < share <= _MOST_SHARE:
            first = start.size(load["offset"], first_lane=True) + row.bound[last] * share
            for at in range(0, row.lanes * share, line):
                row.k.statement("prefetch", row.buffers[load["slot"]], first + at, level=2)


def _by_neighbours(template: Template, kernel: Loops, lanes: int) -> Lowered:
    k, scope, (*leading, across, last) = template.k, template.scope, kernel.outer
    count = stencils.neighbours(kernel) + 2 * (lanes < template.host.lanes)  # one register each leaves room
    groups, rest = (*leading, axis("group", ceil_div(across.extent, count))), across.extent % count
    loads, is_unordered = loads_in(_terms_of(kernel)), stencils.in_any_order(*fold_passes(kernel))
    far = [] if is_whole_vectors(last, lanes) else beyond_the_cache(loads, kernel.outer)
    unforeseen = [x for x in loads if is_unordered or x in far or last in variables_under(x.inputs[0])]

    def reduce_rows(start: Scope, together: int) -> None:
        def reduce(row: Scope, _: Value) -> None:
            for ahead in range(2 * _ROWS_AT_ONCE, 2 * _ROWS_AT_ONCE + together):
                _prefetch_share(row, kernel, unforeseen, ahead)
            stencils.reduce_neighbours(row, kernel, together)

        vector_loop(start, all_of(scope, (last,)), lanes, reduce, tail=tail_lanes(last, lanes))

    with scalar_loop(scope, own_part(template, groups)) as (outside, _):
        first, width = count * outside.bound[groups[-1]], scope.size(across.extent)
        is_whole = k.constant(True, bool_) if rest == 0 else first + count <= width
        with k.when(is_whole):
            reduce_rows(outside.at({across: first}), count)
        if step := rest if isinstance(rest, int) else 1:
            with k.when(~is_whole), k.loop(first, width, step) as at:
                reduce_rows(outside.at({across: at}), step)
    return template.finish(in_equal_parts(kernel, extent(groups)))


def _padded_windows(template: Template, kernel: Loops, lanes: int) -> Lowered:
    """Along a row, the masks of the padding would take longer than the terms."""
    (*_, down, last), loads = kernel.outer, loads_in(_terms_of(kernel))

    def go_down(columns: Scope, rows: Span) -> None:
        with scalar_loop(columns, rows) as (row, _):
            _prefetch_share(row, kernel, loads, rows.count)
            _reduce_row(row, kernel)

    return in_strips(template, template.scope, kernel, (down,), lanes, go_down, tail_lanes(last, lanes))


def _down_columns(template: Template, kernel: Loops, folds: Sequence[Node], lanes: int) -> Lowered:
    """A few rows at a time, with the totals in scratch, so that memory is read in long runs."""
    k, scope = template.k, template.scope
    own, partition = own_rows(template, kernel, template.host.lanes, tasks_per_thread=1)
    length = scope.size(extent(kernel.inner))
    kinds = [Accumulator.dtype_for(fold, float64) for fold in folds]
    kept = [template.scratch(in_memory(dtype), _COLUMNS_AT_ONCE + lanes) for dtype in kinds]
    with (
        k.loop(0, own.count, _COLUMNS_AT_ONCE) as done,
        k.loop(0, k.maximum(length, 1), _ROWS_AT_ONCE) as first,
    ):
        columns = Span(own.axes, own.start + done, k.minimum(_COLUMNS_AT_ONCE, own.count - done))
        rows = Span(kernel.inner, first, k.minimum(_ROWS_AT_ONCE, length - first))

        def accumulate(column: Scope, at: Value) -> None:
            totals = [Accumulator(k, fold, column.lanes, float64) for fold in folds]
            with k.when(first > 0):
                for total, memory, dtype in zip(totals, kept, kinds):
                    total.running.set(k.convert(k.load(memory, at, column.lanes), dtype))
            column.hoist(folds)
            parts = [Accumulator(k, fold, column.lanes) for fold in folds]  # only their totals are widened
            with scalar_loop(column, rows) as (row, _):
                for fold, part in zip(folds, parts):
                    part.add(row.spread(fold.inputs[0]))
            for total, part, memory in zip(totals, parts, kept):
                total.add(part.result())
                k.store(memory, at, k.convert(total.running.get(), memory.dtype), column.mask)
            with k.when(first + _ROWS_AT_ONCE >= length):
                last = column.at()
                last.known.update((fold, total.result()) for fold, total in zip(folds, totals))
                last.store(kernel.stores)

        vector_loop(scope, columns, lanes, accumulate)
    return template.finish(partition)


def _suits_lanes_along_rows(kernel: Loops, most: int) -> bool:
    """Whether a fold's lanes take neighbouring terms, and not neighbouring rows."""
    outer, inner, loads = kernel.outer[-1], kernel.inner[-1], loads_in(kernel.roots)
    if not at_most(extent(kernel.inner), _SHORT):  # what is read once for a long row hardly counts
        loads = [x for x in loads if not variables_under(x).isdisjoint(kernel.inner)]
    gathers = sum(inner in variables_under(*load.inputs[1:]) for load in loads)
    along_inner, along_outer = contiguity(loads, inner) - 2 * gathers, contiguity(loads, outer)
    strides = [(linear_in(load["offset"], outer), linear_in(load["offset"], inner)) for load in loads]
    is_window = at_most(inner.extent, most) and not at_most(outer.extent, inner.extent)
    if is_window and (
        along_outer > 0 or any(x in SHUFFLED_STRIDES[1:] and y in (1, 2, 3) for x, y in strides)
    ):
        return False
    # Down a long column, they would take one element of each cache line, which the next row needs again.
    if not at_most(extent(kernel.inner), _LONG_COLUMN) and any(
        x == 1 and y not in (0, 1) for x, y in strides
    ):
        return False
    return lanes_for(inner, most) >= min(most, 8) and along_inner >= along_outer


def _terms_of(kernel: Loops) -> list[Node]:
    return [fold.inputs[0] for folds in fold_passes(kernel) for fold in folds]


def _in_the_order_of_loads(kernel: Loops) -> Loops:
    """A fold loads many terms for each store, so its lanes follow the loads where no last axis suits them."""
    terms = _terms_of(kernel)
    if not only_folds(kernel) or kernel.is_ragged or at_most(extent(kernel.inner), 3):
        return kernel
    if any(contiguity(terms, axes[-1]) >= 0 for axes in (kernel.outer, kernel.inner)):
        return kernel
    along = [x for x in kernel.outer if contiguity(terms, x) > 0 and not at_most(x.extent, 7)]
    return replace(kernel, outer=(*(x for x in kernel.outer if x != along[0]), along[0])) if along else kernel


def _as_sliding(kernel: Loops) -> Loops | None:
    """If its terms overlap along the lanes, as a window's do. Those that lie nearest each other come last."""
    last, terms = kernel.outer[-1], _terms_of(kernel)
    for load in loads_in(terms) if only_folds(kernel) else ():
        strides = (linear_in(load["offset"], x) for x in (last, *kernel.inner))
        along, *steps = (0 if stride is None else abs(nominal(stride)) for stride in strides)
        if along in (1, 2) and any(0 < step < along * min(nominal(last.extent), 8) for step in steps):
            apart = dict(zip(kernel.inner, steps))
            return replace(kernel, inner=tuple(sorted(kernel.inner, key=lambda x: -apart[x])))
    return None


def lower_loops(template: Template, kernel: Loops) -> Lowered:
    kernel = _in_the_order_of_loads(kernel)
    outer, inner, most, passes = kernel.outer[-1], kernel.inner[-1], template.host.lanes, fold_passes(kernel)
    if kernel.is_ragged or (passes and _suits_lanes_along_rows(kernel, most)):
        return row_reductions.lower(template, kernel, lanes_for(inner, most))
    if extent(kernel.inner) == 1 and not passes:
        scope = template.scope.at(dict.fromkeys(kernel.inner, 0))
        for special in (transposes, permutes, copies, pieces):
            if moved := special.lower(template, scope, kernel):
                return moved  # type: ignore[no-any-return]
        return _elementwise(template, kernel, most)
    width, terms = outer.extent, extent(kernel.inner)
    if passes and isinstance(width, int) and 5 * round_up(width, most // 2) < 4 * round_up(width, most):
        most //= 2  # or much of the last vector would be empty
    is_small = at_most(most // 2, width) and at_most(width, SHORT_RUN) and at_most(terms, _FEW_TERMS)
    if is_small and (stencil := stencils.as_stencil(kernel)):
        return _by_neighbours(template, stencil, most)
    is_padded = any(outer in variables_under(load.inputs[0]) for load in loads_in(kernel.roots))
    is_plane = not at_most(width, most) and not at_most(extent(kernel.outer[-2:-1]), STRIP_ROWS)
    if is_padded and is_plane and at_most(terms, _MANY_TERMS):
        return _padded_windows(template, kernel, lanes_for(outer, most))
    if not at_most(terms, _SHORT) and (sliding := _as_sliding(kernel)):
        kernel = sliding
    elif only_folds(kernel) and not at_most(terms, _SHORT) and not at_most(width, template.host.lanes):
        return _down_columns(template, kernel, passes[0], template.host.lanes)
    if passes and not at_most(terms, _MANY_TERMS) and not at_most(width, 3 * most):
        most *= 2  # more totals at once, since each waits for its last term
    rows, partition = own_rows(template, kernel, most)
    needs = [store.value for store in kernel.stores]
    lanes = lanes_for(outer, most)
    tail = tail_lanes(outer, lanes) if rows.whole_runs else lanes
    vector_loop(template.scope, rows, lanes, lambda row, _: _reduce_row(row, kernel), needs, tail)
    return template.finish(partition)
