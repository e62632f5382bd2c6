"""Matrix products, convolutions included: cache blocks around the register-tiled multiply routines.

A task packs a slab of its left side, which stays in the L2 cache, and streams the right side past it, panel
by panel. Each tile's epilogue follows the tile at once, so its loads and stores overlap with the next tile.
"""

from __future__ import annotations

import math
from dataclasses import replace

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
from graphc.ir.sources import constant
from graphc.schedule.axes import with_simple_axes
from graphc.schedule.kernels import Product, extent
from graphc.schedule.panels import DEPTH
from graphc.symbolic import Evaluator, ceil_div, round_up

_SLAB = 288  # rows times blocks of `DEPTH` steps
_MOST_COLUMNS = 1024  # of a task whose sums outlast a slab
_STRIP = 128  # columns that are packed together
# In multiply-adds.
_PACKING_COST = 12
_STREAMING_COST = 2
_TASK_COST = 20_000


def _block_sizes(
    batch: int, rows: int, depth: int, columns: int, threads: int, tile: tuple[int, int], is_packed: bool
) -> tuple[int, int]:
    """The rows and columns of a task with which the last thread should finish soonest."""
    blocks = max(ceil_div(depth, DEPTH), 1)

    def choices(size: int, most: int, multiple: int) -> list[int]:
        fewest = ceil_div(size, most - most % multiple)
        counts = [*range(fewest, fewest + 4), *(fewest * threads << shift for shift in range(4))]
        return sorted({round_up(ceil_div(size, count), multiple) for count in counts})

    def finish_time(block: tuple[int, int]) -> float:
        counts = ceil_div(rows, block[0]), ceil_div(columns, block[1])
        right_cost = _STREAMING_COST if is_packed else 2 * _PACKING_COST
        work = rows * columns + _PACKING_COST * rows * counts[1] + right_cost * columns * counts[0]
        tasks = batch * math.prod(counts)
        each = work * (depth + _PACKING_COST) / math.prod(counts) + _TASK_COST
        # Threads never keep quite in step, so one of them is likely to wait for part of a task.
        largest = min(block[0], rows) * min(block[1], columns) * math.prod(counts) / (rows * columns)
        return each * (ceil_div(tasks, threads) - 1 + largest + 0.3 * (threads > 1 and tasks > 1))

    most_rows = _SLAB // min(blocks, 3) if is_packed else _SLAB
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

    def _strip_width(self) -> Value:
        if self.kernel.packed is None or self.kernel.codes:
            return self.k.index(self.kernel.codes.width if self.kernel.codes else _STRIP)
        return self._columns_at_once()

    def _columns_at_once(self) -> Value:
        lone = self.kernel.codes.width if self.kernel.codes else routines.PANELS_FOR_ONE_ROW * self.width
        return self.k.select(self.rows.count.equals(1), lone, self.width)

    def _right_side(self, inner: Span, strip: Span) -> tuple[Value, Value]:
        """The strip's first panel, and the distance between panels."""
        k, kernel = self.k, self.kernel
        if kernel.packed is not None and not kernel.codes:
            panel = (
                self.batch * ((self.column_count + self.width - 1) // self.width) + strip.start // self.width
            )
            start = (panel * self.depth + inner.start) * self.width
            return k.advance(self.scope.buffers[kernel.packed], start), self.depth * self.width
        right = in_panels(self.template, self.dtype, DEPTH, _STRIP)
        if kernel.codes:
            with k.when(self.rows.count > 1):
                widen = codes.widen(kernel.codes, self.width, right.panel_stride)
                k.call(widen, self._codes(strip), inner.start, inner.count, right.data)
        elif kernel.right:
            pack(self.template, self.scope, kernel.right, inner, strip, right)
        return right.data, k.index(right.panel_stride)

    def _codes(self, strip: Span) -> Value:
        layout, slot = self.kernel.codes, self.kernel.packed
        assert layout and slot is not None
        words = (self.depth + layout.group - 1) // layout.group * layout.group_words
        return self.k.advance(self.scope.buffers[slot], strip.start // layout.width * words)

    def _multiply_codes(
        self, a: Value, b: Value, c: Value, height: Value, inner: Span, columns: Span
    ) -> None:
        k, layout = self.k, self.kernel.codes
        assert layout
        panel, length = self._codes(columns), codes.run_length(layout)
        with k.when(self.rows.count.equals(1)):
            k.call(codes.multiply_row(layout), panel, inner.start, inner.count, a, c)
        with k.when(self.rows.count > 1), k.loop(0, inner.count, length) as start:
            step, count = inner.start + start, k.minimum(length, inner.count - start)
            scales = k.advance(codes.header_of(k, layout, panel, step), columns.start % layout.width)
            routine = routines.multiply_scaled_tile(self.host, self.strides)
            k.call(
                routine, k.advance(a, start), k.advance(b, start * self.width), c, count, step, height, scales
            )

    def _absorb(self, left: Value, inner: Span, strip: Span, sums: Value) -> None:
        """Add one block of steps to a strip's sums, and finish them if it is the last."""
        k, host, width, rows = self.k, self.host, self.width, self.rows.count
        panels, stride = self._right_side(inner, strip)
        # A weight's next block is fetched a little in every round, spread evenly over the tiles of this one.
        fetch_step = k.index(routines.UNROLL * width) // ((rows + host.tile_rows - 1) // host.tile_rows) + 1
        fetch_step = fetch_step if self.kernel.right is None else k.index(0)
        stored = self.dtype if self.kernel.packed is None else self.kernel.slots[self.kernel.packed]
        with k.loop(0, strip.count, self._columns_at_once()) as first:
            columns = Span(
                strip.axes, strip.start + first, k.minimum(self._columns_at_once(), strip.count - first)
            )
            b, fetched = k.advance(panels, first // width * stride), k.variable(self._next_block(inner))
            with routines.tiles(k, host, rows) as (row, height):
                a, c = k.advance(left, row * self.left.stride), k.advance(sums, first * rows + row * width)
                if self.kernel.codes:
                    self._multiply_codes(a, b, c, height, inner, columns)
                else:
                    shared = a, b, c, inner.count, inner.start
                    with k.when(rows.equals(1)):
                        count = (columns.count + width - 1) // width
                        k.call(routines.multiply_row(host, stored), *shared, count, stride)
                    with k.when(rows > 1):
                        routine = routines.multiply_tile(host, stored, self.strides)
                        k.call(routine, *shared, height, fetched.get(), fetch_step)
                    fetched.set(fetched.get() + fetch_step * (inner.count // routines.UNROLL))
                with k.when(inner.start + DEPTH >= self.depth):
                    self._finish(row, height, columns, c)

    def _next_block(self, inner: Span) -> Value:
        """How far the weight's block that comes after this one is: it may be the next panel's."""
        if self.kernel.right is not None:
            return self.k.index(0)
        slab_start = inner.start // self._slab_steps * self._slab_steps
        ends_slab = inner.start + DEPTH >= self.k.minimum(slab_start + self._slab_steps, self.depth)
        return self.k.select(ends_slab, self.depth + slab_start - inner.start, DEPTH) * self.width

    @property
    def _slab_steps(self) -> Value:
        return self.k.index(_SLAB) // self.rows.count * DEPTH

    def run(self) -> None:
        k, kernel, rows = self.k, self.kernel, self.rows.count
        # At least one round, so that an empty sum gives zeros.
        depth = k.maximum(self.depth, 1)
        with k.loop(0, depth, self._slab_steps) as slab_start:
            slab_stop = k.minimum(slab_start + self._slab_steps, depth)

            def block_at(first: Value) -> tuple[Value, Span]:
                left = k.advance(self.left.data, (first - slab_start) // DEPTH * rows * self.left.stride)
                return left, Span(kernel.inner, first, k.minimum(DEPTH, self.depth - first))

            with k.loop(slab_start, slab_stop, DEPTH) as first_step:
                left, inner = block_at(first_step)
                pack(self.template, self.scope, kernel.left, self.rows, inner, self.left._replace(data=left))
            with k.loop(0, self.columns.count, self._strip_width()) as first:
                count = k.minimum(self._strip_width(), self.columns.count - first)
                strip = Span(kernel.columns, self.columns.start + first, count)
                sums = k.advance(self.sums, k.select(depth > self._slab_steps, first * rows, 0))
                with k.loop(slab_start, slab_stop, DEPTH) as first_step:
                    self._absorb(*block_at(first_step), strip, sums)


def lower(template: Template, kernel: Product) -> Lowered:
    product = _Product(template, kernel)
    product.run()
    width, tile_rows = product.width, template.host.tile_rows
    # A block of rows that is packed across, in vectors, must start on a whole vector.
    tile = (
        width if is_whole_vectors(kernel.rows[-1], width) else tile_rows,
        kernel.codes.width if kernel.codes else width,
    )

    def partition(sizes: Evaluator, threads: int) -> tuple[int, int, int]:
        batches, m, steps, n = (sizes(extent(axes)) for axes in kernel.axis_groups.values())
        if not batches * m * n:
            return 0, 1, 1
        lone = tile if m > 1 or kernel.codes else (1, routines.PANELS_FOR_ONE_ROW * width)
        is_packed = kernel.right is None and not (kernel.codes and m > 1)
        # A lone row waits for memory, and takes as long as several.
        height, breadth = _block_sizes(batches, m, steps, n, threads, lone, is_packed)
        return batches * ceil_div(m, height) * ceil_div(n, breadth), height, breadth

    return template.finish(partition)
