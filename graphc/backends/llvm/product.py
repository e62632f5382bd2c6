"""Matrix products, convolutions included: cache blocks around the register-tiled multiply routines.

A task packs a slab of its left side, which stays in the L2 cache, and streams the right side past it, panel
by panel. Each tile's epilogue follows the tile at once, so its loads and stores overlap with the next tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

from graphc.backends.llvm import codes, routines
from graphc.backends.llvm.packing import in_panels, pack, row_major
from graphc.backends.llvm.template import (
    Lowered,
    Span,
    Template,
    block_of,
    fetch_ahead,
    is_whole_vectors,
    steps,
    sweep,
)
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.node import Node
from graphc.ir.sources import constant
from graphc.schedule.axes import with_simple_axes
from graphc.schedule.kernels import Product, extent
from graphc.schedule.panels import DEPTH, STREAMS, Codes, streams_for
from graphc.symbolic import Evaluator, ceil_div, round_up

_SLAB = 288  # rows times blocks of `DEPTH` steps
_MOST_COLUMNS = 1024  # of a task whose sums outlast a slab
_STRIP = 128  # columns that are packed together
# In multiply-adds.
_PACKING_COST = 12
_STREAMING_COST = 2
_TASK_COST = 20_000

# Multiplies one tile, given its part of the left side, its sums and its height.
_Multiply = Callable[[Value, Value, Value], None]


@lru_cache(maxsize=4096)
def _block_sizes(
    batch: int, rows: int, depth: int, columns: int, threads: int, tile: tuple[int, int], is_streamed: bool
) -> tuple[int, int]:
    """The rows and columns of a task with which the last thread should finish soonest."""
    blocks = max(ceil_div(depth, DEPTH), 1)

    def choices(size: int, most: int, multiple: int) -> list[int]:
        fewest = ceil_div(size, most - most % multiple)
        counts = [*range(fewest, fewest + 4), *(fewest * threads << shift for shift in range(4))]
        return sorted({round_up(ceil_div(size, count), multiple) for count in counts})

    def finish_time(block: tuple[int, int]) -> float:
        counts = ceil_div(rows, block[0]), ceil_div(columns, block[1])
        right_cost = _STREAMING_COST if is_streamed else 2 * _PACKING_COST
        work = rows * columns + _PACKING_COST * rows * counts[1] + right_cost * columns * counts[0]
        tasks = batch * math.prod(counts)
        each = work * (depth + _PACKING_COST) / math.prod(counts) + _TASK_COST
        # Threads never keep quite in step, so one of them is likely to wait for part of a task.
        largest = min(block[0], rows) * min(block[1], columns) * math.prod(counts) / (rows * columns)
        return each * (ceil_div(tasks, threads) - 1 + largest + 0.3 * (threads > 1 and tasks > 1))

    most_rows = _SLAB // min(blocks, 3) if is_streamed else _SLAB
    return min(
        (
            (height, width)
            for height in choices(rows, most_rows, tile[0])
            for width in choices(
                columns, columns + tile[1] if min(height, rows) * blocks <= _SLAB else _MOST_COLUMNS, tile[1]
            )
        ),
        key=finish_time,
    )


class _Product:
    def __init__(self, template: Template, kernel: Product) -> None:
        self.template, self.kernel, self.k, self.host = template, kernel, template.k, template.host
        self.dtype = dtype = kernel.left.dtype
        self.width = self.host.panel_width(dtype)
        scope, task = template.scope, template.task
        row_count, self.depth, self.column_count = (
            scope.size(extent(axes)) for axes in (kernel.rows, kernel.inner, kernel.columns)
        )
        height, breadth = template.argument(), template.argument()
        row_blocks, column_blocks = (
            (row_count + height - 1) // height,
            (self.column_count + breadth - 1) // breadth,
        )
        self.batch = task // row_blocks // column_blocks
        self.scope = scope.at_offset(kernel.batch, self.batch)
        self.rows = block_of(scope, kernel.rows, row_count, task % row_blocks, height)
        self.columns = block_of(
            scope, kernel.columns, self.column_count, task // row_blocks % column_blocks, breadth
        )
        self.left = row_major(template, dtype, _SLAB + self.width, DEPTH)._replace(majors=_SLAB)
        self.sums = template.scratch(dtype, _SLAB * (_MOST_COLUMNS + _STRIP))  # as [panel, row, column]
        self.strides = routines.Strides(self.left.stride, 1, self.width)
        self.is_lone = row_count.equals(1)
        self.at_once = self.k.select(self.is_lone, STREAMS * self.width, self.k.index(self.width))  # columns
        # Without the operands' formulas, more of the axes merge: a convolution's rows are one run.
        self.epilogue = with_simple_axes(replace(kernel, left=constant(0, dtype), right=None))

    def _finish(self, first_row: Value, height: Value, columns: Span, sums: Value) -> None:
        """The epilogue of one tile."""
        k, stores = self.k, self.epilogue.stores
        rows = Span(self.epilogue.rows, self.rows.start + first_row, height)
        values = [store.value for store in stores]

        def finish(lanes: Scope, at: Value) -> None:
            lanes.hoist(values)
            with steps(lanes, rows) as (row_scope, row):
                row_scope.with_result(k.load(sums, row * self.width + at, self.width)).store(stores)
                fetch_ahead(row_scope, values, self.epilogue.columns[-1], self.width)

        scope = self.template.scope.at_offset(self.epilogue.batch, self.batch)
        sweep(scope, replace(columns, axes=self.epilogue.columns), self.width, finish, values)

    def _weight_panel(self, column: Value) -> tuple[Value, Value]:
        """Where a packed weight's panel starts, and how far the next is, within a lone row's panels."""
        kernel, number = self.kernel, column // self.width
        streams, length = streams_for(int(extent(kernel.columns)), self.width)
        steps = extent(kernel.inner)
        size = int(kernel.codes.rows(steps) if kernel.codes else steps) * self.width
        place = (self.batch * streams + number % streams) * length + number // streams
        return place * size, self.k.index(size * length if streams > 1 else size)

    def _absorb(self, left: Value, inner: Span, columns: Span, sums: Value, multiply: _Multiply) -> None:
        """Add one block of steps to one panel's sums, or a lone row's, and finish them if it is the last."""
        k = self.k
        with routines.tiles(k, self.host, self.rows.count) as (row, height):
            c = k.advance(sums, row * self.width)
            multiply(k.advance(left, row * self.left.stride), c, height)
            with k.when(inner.start + DEPTH >= self.depth):
                self._finish(row, height, columns, c)

    def _by_floats(
        self, b: Value, stride: Value, inner: Span, columns: Span, ahead: Value | None
    ) -> _Multiply:
        """What is `ahead` of `b` is fetched a little in every round, spread evenly over the tiles."""
        k, host, kernel = self.k, self.host, self.kernel
        stored = self.dtype if kernel.packed is None else kernel.slots[kernel.packed]
        tiles = (self.rows.count + host.tile_rows - 1) // host.tile_rows
        step = k.index(0) if ahead is None else k.index(routines.UNROLL * self.width) // tiles + 1
        fetched = k.variable(k.index(0) if ahead is None else ahead)

        def multiply(a: Value, c: Value, height: Value) -> None:
            shared = a, b, c, inner.count, inner.start
            with k.when(self.is_lone):
                k.call(routines.multiply_row(host, stored), *shared, self._panels_in(columns), stride)
            with k.when(~self.is_lone):
                k.call(
                    routines.multiply_tile(host, stored, self.strides), *shared, height, fetched.get(), step
                )
            fetched.set(fetched.get() + step * (inner.count // routines.UNROLL))

        return multiply

    def _by_codes(self, layout: Codes, panel: Value, stride: Value, inner: Span, columns: Span) -> _Multiply:
        k, host, width = self.k, self.host, self.width
        widened, block = self.template.scratch(self.dtype, DEPTH * width), (panel, inner.start, inner.count)
        with k.when(~self.is_lone):
            k.call(codes.widen(host, layout), *block, widened)

        def multiply(a: Value, c: Value, height: Value) -> None:
            with k.when(self.is_lone):
                k.call(codes.multiply_row(host, layout), *block, a, c, self._panels_in(columns), stride)
            with k.when(~self.is_lone), k.loop(0, inner.count, layout.run) as start:
                step, count = inner.start + start, k.minimum(layout.run, inner.count - start)
                operands = k.advance(a, start), k.advance(widened, start * width), c
                scales = k.advance(panel, codes.header_of(layout, step, width))
                k.call(
                    routines.multiply_scaled_tile(host, self.strides), *operands, count, step, height, scales
                )

        return multiply

    def _panels_in(self, columns: Span) -> Value:
        return (columns.count + self.width - 1) // self.width

    def _absorb_weight(
        self, slot: int, left: Value, inner: Span, strip: Span, sums: Value, slab: Span
    ) -> None:
        k, weight = self.k, self.scope.buffers[slot]
        start, stride = self._weight_panel(strip.start)
        if self.kernel.codes:
            multiply = self._by_codes(self.kernel.codes, k.advance(weight, start), stride, inner, strip)
        else:
            here = start + inner.start * self.width
            next_panel = self._weight_panel(strip.start + self.width)[0] + slab.start * self.width
            ahead = k.select(
                inner.start + DEPTH < slab.start + slab.count, DEPTH * self.width, next_panel - here
            )
            multiply = self._by_floats(k.advance(weight, here), stride, inner, strip, ahead)
        self._absorb(left, inner, strip, sums, multiply)

    def _absorb_operand(self, value: Node, left: Value, inner: Span, strip: Span, sums: Value) -> None:
        k, right = self.k, in_panels(self.template, self.dtype, DEPTH, _STRIP)
        pack(self.template, self.scope, value, inner, strip, right)
        with k.loop(0, strip.count, self.at_once) as first:
            columns = Span(strip.axes, strip.start + first, k.minimum(self.at_once, strip.count - first))
            b = k.advance(right.data, first // self.width * right.panel_stride)
            multiply = self._by_floats(b, k.index(right.panel_stride), inner, columns, None)
            self._absorb(left, inner, columns, k.advance(sums, first * self.rows.count), multiply)

    def run(self) -> None:
        k, kernel, rows = self.k, self.kernel, self.rows.count
        # At least one round, so that an empty sum gives zeros.
        depth, slab_steps = k.maximum(self.depth, 1), k.index(_SLAB) // rows * DEPTH
        strip_width = self.at_once if kernel.right is None else k.index(_STRIP)
        with k.loop(0, depth, slab_steps) as slab_start:
            slab = Span(kernel.inner, slab_start, k.minimum(slab_steps, depth - slab_start))

            @contextmanager
            def blocks() -> Iterator[tuple[Value, Span]]:
                with k.loop(0, slab.count, DEPTH) as done:
                    left, first = (
                        k.advance(self.left.data, done // DEPTH * rows * self.left.stride),
                        slab_start + done,
                    )
                    yield left, Span(kernel.inner, first, k.minimum(DEPTH, self.depth - first))

            with blocks() as (left, inner):
                pack(self.template, self.scope, kernel.left, self.rows, inner, self.left._replace(data=left))
            with k.loop(0, self.columns.count, strip_width) as first, blocks() as (left, inner):
                count = k.minimum(strip_width, self.columns.count - first)
                strip = Span(kernel.columns, self.columns.start + first, count)
                sums = k.advance(self.sums, k.select(depth > slab_steps, first * rows, 0))
                if kernel.packed is not None:
                    self._absorb_weight(kernel.packed, left, inner, strip, sums, slab)
                elif kernel.right:
                    self._absorb_operand(kernel.right, left, inner, strip, sums)


def lower(template: Template, kernel: Product) -> Lowered:
    product = _Product(template, kernel)
    product.run()
    width, tile_rows = product.width, template.host.tile_rows
    # A block of rows that is packed across, in vectors, must start on a whole vector.
    vectors = (width, routines.transpose_block(template.host, product.dtype))
    rows_at_once = next((lanes for lanes in vectors if is_whole_vectors(kernel.rows[-1], lanes)), tile_rows)
    extents = tuple(map(extent, kernel.axis_groups.values()))

    def partition(sizes: Evaluator, threads: int) -> tuple[int, int, int]:
        batches, m, steps, n = sizes.shape(extents)
        if not batches * m * n:
            return 0, 1, 1
        tile = (rows_at_once, width) if m > 1 else (1, STREAMS * width)
        is_streamed = kernel.right is None and not (kernel.codes and m > 1)
        height, breadth = _block_sizes(batches, m, steps, n, threads, tile, is_streamed)
        return batches * ceil_div(m, height) * ceil_div(n, breadth), height, breadth

    return template.finish(partition)
