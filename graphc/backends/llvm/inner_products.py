"""A product of few columns and long sums, with terms in the lanes, as in a filter's gradient.

Both sides are read in place. A tile's sums stay in registers for a block of terms, which then stays in the
cache for the task's other tiles.
"""

from __future__ import annotations

import itertools
import operator
from dataclasses import replace

from graphc.backends.llvm import microkernels
from graphc.backends.llvm.layouts.direct import FEW_FILTERS, SHORT_ROW
from graphc.backends.llvm.partitions import EqualParts, own_part
from graphc.backends.llvm.template import Lowered, Span, Template, block_of, scalar_loop, vector_loop
from graphc.codegen.folds import folded_lanes
from graphc.codegen.loop_ir import Operand, Value
from graphc.codegen.scope import Scope
from graphc.ir.node import Node
from graphc.schedule.kernels import ALWAYS, Axes, Product, extent, loads_in
from graphc.schedule.layouts import by_stride
from graphc.symbolic import Dim, at_most, axis, ceil_div, linear_in, round_up

_TERMS, _TILE_COLUMNS, _TILES_OF_A_TASK = 2048, 4, 4
_TERMS_FOR_EACH_COLUMN, _FEW_BYTES = 16, 48
_Places = list[dict[Dim, Value]]


def suits(kernel: Product) -> bool:
    columns, along, is_matrix = extent(kernel.columns), kernel.inner[-1], len(kernel.inner) == 1
    # The microkernels read a plain matrix in place too, and are quicker once its columns fill a vector.
    most = _FEW_BYTES // kernel.left.dtype.itemsize if is_matrix else 2 * FEW_FILTERS
    if kernel.right is None or not isinstance(columns, int) or not 0 < columns <= most:
        return False
    sides = [loads_in([side]) for side in (kernel.left, kernel.right)]
    runs_along_terms = all(
        len(loads) == 1 and loads[0].inputs == (ALWAYS,) and linear_in(loads[0]["offset"], along) in (1, 2)
        for loads in sides
    )
    # Each result's lanes are added up at the end, which must take less than packing a matrix would.
    shortest = max(_TERMS_FOR_EACH_COLUMN * columns, 2 * SHORT_ROW) if is_matrix else SHORT_ROW
    return runs_along_terms and not at_most(along.extent, shortest)


def _add_tile(
    template: Template,
    scope: Scope,
    kernel: Product,
    rows: _Places,
    columns: _Places,
    terms: Span,
    totals: list[Value],
) -> None:
    k, dtype, right = template.k, kernel.left.dtype, kernel.right
    assert right
    lanes, zero = template.host.vector_bytes // dtype.itemsize, k.constant(0, dtype)
    sums = [k.variable(k.constant(0, dtype, lanes)) for _ in totals]

    def multiply(term: Scope, _: Value) -> None:
        def operands(side: Node, places: _Places) -> list[Value]:
            values = [term.at(place).spread(side) for place in places]
            return values if term.mask is None else [k.select(term.mask, value, zero) for value in values]

        for total, pair in zip(
            sums, itertools.product(operands(kernel.left, rows), operands(right, columns))
        ):
            total.set(microkernels.multiply_add(k, *pair, total.get()))

    vector_loop(scope, terms, lanes, multiply)
    for total, place in zip(sums, totals):
        k.store(place, 0, k.load(place, 0) + folded_lanes(total.get(), operator.add))


def lower(template: Template, kernel: Product) -> Lowered:
    k, host, dtype = template.k, template.host, kernel.left.dtype
    # Rows in the order of their memory, so that a tile's taps share their cache lines.
    kernel = replace(kernel, rows=by_stride(kernel.rows, loads_in([kernel.left])[0]["offset"]))
    height, width = host.tile_rows * host.tile_vectors // _TILE_COLUMNS, int(extent(kernel.columns))
    most_rows, stride = height * _TILES_OF_A_TASK, round_up(width, _TILE_COLUMNS)
    totals = template.scratch(dtype, most_rows * stride)
    blocks = (*kernel.batch, axis("block", ceil_div(extent(kernel.rows), most_rows)))
    with scalar_loop(template.scope, own_part(template, blocks)) as (scope, _):
        rows = block_of(
            scope, kernel.rows, scope.size(extent(kernel.rows)), scope.bound[blocks[-1]], most_rows
        )
        length = scope.size(extent(kernel.inner))

        def places(axes: Axes, first: Value, count: int, end: Operand) -> _Places:
            """The last stands in for those beyond the end."""
            scopes = [scope.at_offset(axes, k.minimum(first + at, end - 1)) for at in range(count)]
            return [{variable: own.bound[variable] for variable in axes} for own in scopes]

        with k.loop(0, most_rows * stride) as at:
            k.store(totals, at, k.constant(0, dtype))
        with (
            k.loop(0, length, _TERMS) as first,
            k.loop(0, rows.count, height) as row,
            k.loop(0, width, _TILE_COLUMNS) as column,
        ):
            down = places(kernel.rows, rows.start + row, height, rows.start + rows.count)
            across = places(kernel.columns, column, _TILE_COLUMNS, width)
            corner, tile = (
                k.advance(totals, row * stride + column),
                itertools.product(range(height), range(_TILE_COLUMNS)),
            )
            terms = Span(kernel.inner, first, k.minimum(_TERMS, length - first))
            _add_tile(
                template,
                scope,
                kernel,
                down,
                across,
                terms,
                [k.advance(corner, i * stride + j) for i, j in tile],
            )
        with scalar_loop(scope, rows) as (in_row, row), k.loop(0, width) as column:
            result = k.load(totals, row * stride + column)
            in_row.at_offset(kernel.columns, column).with_result(result).store(kernel.stores)
    work = extent(kernel.batch + kernel.rows) * extent(kernel.inner) * width
    return template.finish(EqualParts(extent(blocks), 1, work, tasks_per_thread=8))
