"""Reductions along contiguous rows, in vectors, with the work before and after them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from graphc.backends.llvm.layouts.panels import STREAMS
from graphc.backends.llvm.partitions import own_rows
from graphc.backends.llvm.template import (
    Lowered,
    Span,
    Template,
    cost_of,
    prefetch_ahead,
    prefetch_streams,
    scalar_loop,
    streams_in,
    vectors,
)
from graphc.codegen import serial
from graphc.codegen.builder import Builder
from graphc.codegen.conversions import in_memory
from graphc.codegen.folds import Accumulator, fold_passes, folded_lanes, only_folds
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.elementwise import Elementwise
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.structured import MAX, MIN
from graphc.schedule.kernels import Axes, Loops, extent
from graphc.symbolic import Size, at_most, largest, round_up, smallest

_BLOCK = 1024  # terms that are summed in working precision before their total goes into a float64
_CHEAP, _COSTLY = 6, 12  # in additions
_KEPT = 1 << 15  # the longest row whose costly terms are kept for its stores
_KEPT_IF_FIXED = 1 << 20
_IN_A_BLOCK, _MOST_ROWS = 2048, 16  # terms, and rows


class _Extreme(Accumulator):
    """A float maximum or minimum that notes NaN on the side, so that each step waits for one instruction."""

    def __init__(self, k: Builder, fold: Node, lanes: int) -> None:
        super().__init__(k, fold, lanes)
        self._pick = k.maximum if fold["reduce"] is MAX else k.minimum
        self._bits = dtypes.signed(fold.dtype)
        self._saw_nan = k.variable(k.constant(0, self._bits, lanes))

    def add(self, term: Value, mask: Value | None = None) -> None:
        k, before = self._k, self.running.get()
        term = term if mask is None else k.select(mask, term, before)
        self.running.set(self._pick(term, before))
        self._saw_nan.set(self._saw_nan.get() | -k.convert(term.differs(term), self._bits))

    def across_lanes(self) -> Value:
        k = self._k
        return k.select(
            k.any(self._saw_nan.get() < 0), math.nan, folded_lanes(self.running.get(), self._pick)
        )


def _accumulator(k: Builder, fold: Node, lanes: int) -> Accumulator:
    is_extreme = fold["reduce"] in (MAX, MIN) and fold.dtype.kind == "f"
    return (_Extreme if is_extreme else Accumulator)(k, fold, lanes)


def _fold_along(
    rows: Sequence[Scope], folds: Sequence[Node], axes: Axes, lanes: int, also: Callable[[Scope], None]
) -> None:
    """Term i goes to lane i % lanes of block i // _BLOCK, whatever the row's length. Rows go side by side."""
    k, last, work = rows[0].k, axes[-1], [(row, fold) for row in rows for fold in folds]
    wide = None if len(axes) == 1 and at_most(last.extent, _BLOCK) else dtypes.float64
    totals = [Accumulator(k, fold, 1, wide) for _, fold in work]
    for row in rows:
        row.hoist(folds)
    with serial.every_index(rows[0], axes[:-1]) as line, k.loop(0, line.size(last.extent), _BLOCK) as first:
        partials = [_accumulator(k, fold, lanes) for _, fold in work]

        def add_terms(lead: Scope, _: Value) -> None:
            place = {variable: lead.bound[variable] for variable in axes}
            scopes = [lead, *(row.at(place).along(last, place[last], lanes, lead.mask) for row in rows[1:])]
            for block, (scope, fold) in zip(partials, itertools.product(scopes, folds)):
                block.add(scope.spread(fold.inputs[0]), scope.mask)
            also(lead)

        vectors(line, last, first, k.minimum(_BLOCK, line.size(last.extent) - first), lanes, add_terms)
        for total, block in zip(totals, partials):
            total.add(block.across_lanes())
    for (row, fold), total in zip(work, totals):
        row.known[fold] = total.result()


def _side_by_side(template: Template, kernel: Loops, rows: Span, folds: Sequence[Node], lanes: int) -> None:
    """Cheap folds are bound by memory, which has more bandwidth for several streams than for one."""
    k, apart = template.k, (rows.count + STREAMS - 1) // STREAMS
    with k.loop(0, apart) as first:
        numbers = [first + apart * stream for stream in range(STREAMS)]
        scopes = [
            template.scope.at_offset(rows.axes, rows.start + k.minimum(at, rows.count - 1)) for at in numbers
        ]
        _fold_along(scopes, folds, kernel.inner, lanes, lambda _: None)
        for number, scope in zip(numbers, scopes):
            with k.when(number < rows.count):
                scope.at().store(kernel.stores)


def _rows_at_once(kernel: Loops) -> Size:
    """A short row's passes would wait for each other, so each pass goes through a block of rows."""
    if kernel.is_ragged or only_folds(kernel):
        return 1
    return smallest(largest(_IN_A_BLOCK // largest(extent(kernel.inner), 1), 1), _MOST_ROWS)


def _by_blocks(
    template: Template, kernel: Loops, rows: Span, run_pass: Callable[[int, Scope, Value], None]
) -> None:
    """`run_pass` takes a pass's number, a row and its place in the block. The last pass is the stores'."""
    k, passes, at_once = template.k, [*fold_passes(kernel), []], _rows_at_once(kernel)
    height = template.scope.size(at_once)
    if at_once == 1:
        with scalar_loop(template.scope, rows) as (row, _):
            for number in range(len(passes)):
                run_pass(number, row, k.index(0))
        return
    results: dict[Node, Value] = {}
    with k.loop(0, rows.count, height) as first:
        block = Span(rows.axes, rows.start + first, k.minimum(height, rows.count - first))
        for number, folds in enumerate(passes):
            with scalar_loop(template.scope, block) as (row, at):
                row.known.update((x, k.convert(k.load(memory, at), x.dtype)) for x, memory in results.items())
                run_pass(number, row, at)
                for fold in folds:
                    results[fold] = memory = template.scratch(in_memory(fold.dtype), _MOST_ROWS)
                    k.store(memory, at, k.convert(row.known[fold], memory.dtype))


def _in_passes(template: Template, kernel: Loops, rows: Span, lanes: int) -> None:
    k, last, passes = template.k, kernel.inner[-1], fold_passes(kernel)
    whole = kernel.element_stores
    values = [store.value for store in whole]
    # Terms that the stores need again, such as a softmax's exponentials.
    terms = (
        [term for fold in passes[-1] for term in fold.inputs if term in walk(values, stop=passes[-1])]
        if passes
        else []
    )
    is_one_run = len(kernel.inner) == 1 and not kernel.is_ragged
    costly = [
        term for term in terms if is_one_run and isinstance(term.op, Elementwise) and term.op.cost >= _COSTLY
    ]
    room = last.extent if isinstance(last.extent, int) and last.extent <= _KEPT_IF_FIXED else _KEPT
    # A block of several rows has at most `_IN_A_BLOCK` terms, and each row is rounded up to whole vectors.
    kept = {x: template.scratch(x.dtype, max(room, _IN_A_BLOCK) + _MOST_ROWS * lanes) for x in costly}
    first_terms = [fold.inputs[0] for folds in passes[:1] for fold in folds]

    # Only the first pass reads memory, so the busiest of the later ones fetches the next row.
    last_fold, storing = len(passes) - 1, len(passes)
    busiest = last_fold if kept and last_fold else storing
    has_room = not at_most(_KEPT, extent(kernel.inner))  # in the cache, for other rows than this

    read, written = (
        streams_in(template.host, roots, kernel.outer + kernel.inner)
        for roots in (first_terms, [store.place for store in whole])
    )

    def place_of(scope: Scope, at: Value) -> Value:
        """In the kept terms, for the row at that place of its block."""
        start = at * scope.size(round_up(last.extent, lanes))
        return k.select(scope.size(last.extent) <= room, start + scope.bound[last], 0)

    def meanwhile(number: int, at: Value, scope: Scope) -> None:
        prefetch_streams(scope, read if number == 0 else written if number == storing else ())
        if has_room and number and number == last_fold:
            prefetch_ahead(scope, [store.place for store in whole], last, 0)
        if has_room and number == busiest:
            prefetch_ahead(scope, first_terms, kernel.outer[-1], _rows_at_once(kernel))
        for term, memory in kept.items() if number == last_fold else ():
            k.store(memory, place_of(scope, at), scope.spread(term))

    def finish(at: Value, scope: Scope, _: Value) -> None:
        for term, memory in kept.items():
            value = k.variable(k.load(memory, place_of(scope, at), lanes))
            if not at_most(last.extent, room):
                with k.when(scope.size(last.extent) > room):
                    value.set(scope.at().spread(term))
            scope.known[term] = value.get()
        scope.store(whole)
        meanwhile(storing, at, scope)

    def run_pass(number: int, row: Scope, at: Value) -> None:
        if number < storing:
            return _fold_along([row], passes[number], kernel.inner, lanes, partial(meanwhile, number, at))
        if whole:
            row.hoist(values)
            with serial.every_index(row, kernel.inner[:-1]) as line:
                vectors(line, last, k.index(0), line.size(last.extent), lanes, partial(finish, at))
        return row.store(kernel.row_stores)

    _by_blocks(template, kernel, rows, run_pass)


def lower(template: Template, kernel: Loops, lanes: int) -> Lowered:
    passes, (rows, partition) = fold_passes(kernel), own_rows(template, kernel, 1)
    is_small = at_most(extent(kernel.outer), 2 * STREAMS) or at_most(
        extent(kernel.outer + kernel.inner), _KEPT
    )
    if only_folds(kernel) and not kernel.is_ragged and not is_small and cost_of(walk(passes[0])) <= _CHEAP:
        _side_by_side(template, kernel, rows, passes[0], lanes)
        return template.finish(replace(partition, group=STREAMS))
    _in_passes(template, kernel, rows, lanes)
    return template.finish(partition)
