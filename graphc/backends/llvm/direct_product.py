"""A product of few rows whose right side is read in place: a direct convolution, with positions in the lanes.

Nothing is packed. A vector of the right side is loaded once for several rows, whose sums stay in registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from graphc.backends.llvm import microkernels
from graphc.backends.llvm.host import Host
from graphc.backends.llvm.layouts.direct import FEW_FILTERS, SHORT_ROW, TINY_ROW, is_short
from graphc.backends.llvm.layouts.panels import BLOCK_K
from graphc.backends.llvm.partitions import EqualParts, own_part
from graphc.backends.llvm.stencils import each_index
from graphc.backends.llvm.template import (
    Lowered,
    Template,
    block_of,
    lanes_for,
    prefetch_ahead,
    scalar_loop,
    tail_lanes,
    vector_loop,
)
from graphc.codegen import serial
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.dtypes import int32
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import constant
from graphc.schedule.axes import with_merged_axes
from graphc.schedule.kernels import ALWAYS, LOAD, Axes, Product, extent, formula_of, loads_in, with_formulas
from graphc.schedule.layouts import by_stride
from graphc.symbolic import Dim, at_most, axis, ceil_div, linear_in, round_up, substitute

_VECTORS_AHEAD, _ROWS_AHEAD, _TASKS_PER_THREAD = 4, 4, 8
_FEW_TERMS, _CACHED = 36, 1 << 18

_ALIASING_PITCH = 512
_UNROLLED_TAPS = 7
_PIECE = 256  # of a row of the image: no task has less
_SMALL_IMAGE = 16 * _PIECE  # threads could not share it evenly


def suits(kernel: Product) -> bool:
    rows, terms, along = extent(kernel.rows), extent(kernel.inner), kernel.columns[-1]
    if kernel.right is None or not isinstance(rows, int) or not isinstance(terms, int) or rows < 2:
        return False
    if [linear_in(load["offset"], along) for load in loads_in([kernel.right])] not in ([1], [2]):
        return False
    if len(kernel.inner) == 1:
        # Strips of a right side that has many long rows come too slowly from memory.
        is_near = terms <= BLOCK_K or at_most(terms * extent(kernel.columns), _CACHED)
        return is_near and (rows <= 2 * FEW_FILTERS or _gains_by_weaving(kernel, terms))
    if not at_most(extent(kernel.inner[1:]), BLOCK_K):
        return False
    if any(_is_tap(kernel.right, inner, kernel.columns) for inner in kernel.inner[1:]):
        return not at_most(along.extent, TINY_ROW)
    return rows <= (_FEW_TERMS if terms <= _FEW_TERMS else FEW_FILTERS) and not is_short(along.extent, rows)


def _gains_by_weaving(kernel: Product, terms: int) -> bool:
    """Many rows read the right side again and again, so its own rows must not fall into a few cache sets."""
    assert kernel.right
    pitch = linear_in(loads_in([kernel.right])[0]["offset"], kernel.inner[0])
    is_spread = isinstance(pitch, int) and pitch % _ALIASING_PITCH != 0
    return terms >= FEW_FILTERS and is_spread and _woven_epilogue(kernel) is not None


def is_bound_by_stores(kernel: Product) -> bool:
    """Whether it has hardly any terms, and each row can read the right side again from the cache."""
    terms = extent(kernel.inner)
    return at_most(terms, 4) and at_most(terms * extent(kernel.columns), _CACHED) and suits(kernel)


def _is_tap(right: Node, inner: Dim, columns: Axes) -> bool:
    """Whether its steps read what other columns do."""
    (load,) = loads_in([right])
    step, offset = linear_in(load["offset"], inner), load["offset"]
    if step is None or not at_most(1, step):
        return False
    pitches = (linear_in(offset, column) for column in columns[:-1])
    rows_down = (gap * pitch for pitch in pitches if pitch is not None for gap in (1, 2, 3))
    return step in range(1, SHORT_ROW) or step in rows_down or at_most(step + 1, columns[-1].extent)


def _as_shuffled(value: Value) -> Value:
    """AVX2 picks every second element within each half of a vector. The sums can stay in that order.

    This swaps the middle quarters of each register, which undoes itself.
    """
    quarter = 8 // value.dtype.itemsize
    order = np.arange(value.lanes).reshape(-1, 2, 2, quarter).swapaxes(1, 2)
    return value.builder.shuffle(value, value, order.ravel().tolist())


def _sum_rows(
    host: Host, lanes: Scope, kernel: Product, first_row: Value, count: int, totals: Value
) -> Value:
    """Into `totals`. The last rows of all overlap those before them, so it gives where these start."""
    k, (outer, *inner), right = lanes.k, kernel.inner, kernel.right
    assert right
    start = k.minimum(first_row, int(extent(kernel.rows)) - count)
    length, block = int(outer.extent), max(BLOCK_K // max(int(extent(tuple(inner))), 1), 1)
    (load,) = loads_in([right])
    is_plain = load.inputs == (ALWAYS,)  # each guard takes a register
    rolled = len(inner) - bool(is_plain and inner and at_most(inner[-1].extent, _UNROLLED_TAPS))
    taps = each_index(tuple(inner[rolled:]))
    is_strided = linear_in(load["offset"], kernel.columns[-1]) == 2
    is_shuffled = is_strided and host.vector_bytes == 32 <= lanes.lanes * right.dtype.itemsize
    with k.loop(0, max(length, 1), block) as first:
        sums = [k.variable(k.constant(0, right.dtype, lanes.lanes)) for _ in range(count)]
        with k.loop(first, k.minimum(first + block, length)) as at:
            corner = lanes.at({outer: at} | dict.fromkeys(inner, 0))
            prefetch_ahead(corner, [right], kernel.columns[-1], _VECTORS_AHEAD * lanes.lanes)
            with serial.every_index(lanes.at({outer: at}), tuple(inner[:rolled])) as line:
                # The hardware does not foresee the jump to the next channel, or to a matrix's next rows.
                start_of_line, ahead = line.at(dict.fromkeys(inner[rolled:], 0)), 1 if inner else _ROWS_AHEAD
                prefetch_ahead(
                    start_of_line, [right] if is_plain else [], outer, ahead, level=1, more_lines=bool(inner)
                )
                for tap in taps:
                    (numbers,) = with_formulas([right], partial(substitute, replacements=tap))
                    vector = _as_shuffled(line.spread(numbers)) if is_shuffled else line.spread(numbers)
                    for row, total in enumerate(sums):
                        factor = _in_row(line, kernel, start, row, tap)
                        total.set(microkernels.multiply_add(k, factor, vector, total.get()))
        for total in sums if is_shuffled else ():
            total.set(_as_shuffled(total.get()))
        microkernels.add_to(k, totals, {at * lanes.lanes: total for at, total in enumerate(sums)}, first)
    return start


def _in_row(term: Scope, kernel: Product, start: Value, row: int, tap: dict[Dim, int]) -> Value:
    """The left side. With the row written into its formulas, all rows' loads share one address register."""
    if len(kernel.rows) > 1:
        return term.at(tap).at_offset(kernel.rows, start + row).value(kernel.left)
    (own,) = kernel.rows
    (left,) = with_formulas([kernel.left], partial(substitute, replacements={**tap, own: own + row}))
    return term.at({own: start}).value(left)


def _pitch(kernel: Product, lanes: int) -> int | None:
    """The distance between the image's rows, if they fill more lanes end to end, margins and all."""
    if (
        len(kernel.columns) < 2
        or not (right := kernel.right)
        or right.op is not LOAD
        or right.inputs != (ALWAYS,)
    ):
        return None
    *_, down, along = kernel.columns
    pitch, height, width = linear_in(right["offset"], down), down.extent, along.extent
    if not (isinstance(pitch, int) and isinstance(height, int) and isinstance(width, int) and height):
        return None
    if linear_in(right["offset"], along) != 1 or pitch < width or at_most(extent(kernel.inner), _FEW_TERMS):
        return None
    # Half a vector takes about two thirds of a whole one's time.
    tail = lanes if width % lanes > lanes // 2 else lanes * 2 // 3 * bool(width % lanes)
    apart, joined = height * (width - width % lanes + tail), round_up((height - 1) * pitch + width, lanes)
    return pitch if 9 * joined < 8 * apart else None


def _as_one_row(kernel: Product, pitch: int) -> Product:
    """Its two sides, with the image's last two axes as one. The stores stay as they are."""
    *leading, down, along = kernel.columns
    flat = axis("flat", (down.extent - 1) * pitch + along.extent)
    assert kernel.right
    (right,) = with_formulas([kernel.right], partial(substitute, replacements={down: 0, along: flat}))
    return replace(kernel, columns=(*leading, flat), right=right)


@contextmanager
def _each_row_under(lanes: Scope, columns: Axes, pitch: int) -> Iterator[Scope]:
    """A vector of `_as_one_row`, as a part of each row that it reaches."""
    k, (*_, down, along) = lanes.k, columns
    assert lanes.vector is not None
    first = lanes.bound[lanes.vector]
    with k.loop(first // pitch, k.minimum((first + lanes.lanes - 1) // pitch + 1, int(down.extent))) as row:
        places = k.ramp(lanes.lanes, int32) + k.convert(first - row * pitch, int32)
        mask = (places >= 0) & (places < int(along.extent))
        yield lanes.at({down: row}).along(along, first - row * pitch, lanes.lanes, mask)


def _rows_as_stored(kernel: Product) -> Axes:
    return by_stride(kernel.rows, kernel.stores[0].place["offset"])


def _woven_epilogue(kernel: Product) -> Product | None:
    """If pairs of rows take turns along the columns, as a transposed convolution's phases do."""
    (*rows, phase), (*leading, along) = _rows_as_stored(kernel), kernel.columns
    epilogue = replace(kernel, left=constant(0, kernel.left.dtype), right=None)
    formulas = [formula_of(node) for node in walk(epilogue.roots)]
    steps = [(linear_in(formula, phase), linear_in(formula, along)) for formula in formulas]
    if not rows or phase.extent != 2 or (1, 2) not in steps or not set(steps) <= {(0, 0), (1, 2)}:
        return None
    both = axis("both", 2 * along.extent)
    change = partial(substitute, replacements={phase: both, along: 0})
    return epilogue.with_formulas(change, {"rows": tuple(rows), "columns": (*leading, both)})


def lower(template: Template, kernel: Product) -> Lowered:
    k, host, rows, dtype = template.k, template.host, int(extent(kernel.rows)), kernel.left.dtype
    woven = _woven_epilogue(kernel)
    epilogue, together = (woven, 2) if woven else (kernel, 1)
    if woven:
        left, (merged,) = with_merged_axes(kernel.left, _rows_as_stored(kernel))
        kernel = replace(kernel, left=left, rows=merged)
    at_once = round_up(ceil_div(rows, ceil_div(rows, host.tile_rows)), together)
    # Few sums would wait for each other, so they take longer vectors.
    width = host.panel_width(dtype) * (2 if 4 * at_once <= host.tile_rows else 1)
    pitch = _pitch(kernel, width)
    sides = _as_one_row(kernel, pitch) if pitch else kernel
    *leading, along = sides.batch + sides.columns
    width = lanes_for(along, width)
    totals = template.scratch(dtype, at_once * width)

    def multiply_rows(lanes: Scope, first: Value, count: int) -> None:
        start = _sum_rows(host, lanes, sides, first, count, totals)
        size, across = lanes.lanes, epilogue.columns[-1]
        if woven:
            mask = None if lanes.mask is None else k.repeated_lanes(lanes.mask, 2)
            lanes = lanes.along(across, 2 * lanes.bound[along], 2 * size, mask)
        places = _each_row_under(lanes, epilogue.columns, together * pitch) if pitch else nullcontext(lanes)
        with places as place, k.loop(first - start, count, together) as at:
            result = k.interleaved([k.load(totals, (at + own) * size, size) for own in range(together)])
            row = place.at_offset(epilogue.rows, (start + at) // together)
            row.with_result(result).store(epilogue.stores)
            prefetch_ahead(row, [store.place for store in epilogue.stores], across, together * width, level=1)

    def multiply(lanes: Scope, _: Value) -> None:
        # If the overlap would waste much, that many of the last tiles have a row less.
        is_wasteful = 12 * (-rows % at_once) > rows and lanes.mask is None and not woven
        lower_tiles = -rows % at_once if is_wasteful else 0
        with k.loop(0, cut := rows - lower_tiles * (at_once - 1), at_once) as first:
            multiply_rows(lanes, first, at_once)
        if lower_tiles:
            with k.loop(cut, rows, at_once - 1) as first:
                multiply_rows(lanes, first, at_once - 1)

    is_small = pitch or at_most(extent(kernel.batch + kernel.columns), _SMALL_IMAGE)
    length = max(width, _PIECE // 4) if is_small else _PIECE
    pieces = (*leading, axis("piece", ceil_div(along.extent, length)))
    with scalar_loop(template.scope, own_part(template, pieces)) as (scope, _):
        piece = block_of(scope, (along,), scope.size(along.extent), scope.bound[pieces[-1]], length)
        vector_loop(scope, piece, width, multiply, tail=tail_lanes(along, width))
    work = extent(kernel.batch + kernel.columns) * extent(kernel.inner) * rows
    return template.finish(EqualParts(extent(pieces), 1, work, _TASKS_PER_THREAD))
