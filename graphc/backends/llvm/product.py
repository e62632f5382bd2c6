"""Matrix products, convolutions included: cache blocks around the register-tiled multiply routines.

A task packs a slab of its left side, which stays in the L2 cache, and streams the right side past it, panel
by panel. Each tile's epilogue follows the tile at once, so its loads and stores overlap with the next tile.
"""

from __future__ import annotations

from dataclasses import replace

from graphc.backends.llvm import routines
from graphc.backends.llvm.blocking import MOST_COLUMNS, SLAB, block_sizes
from graphc.backends.llvm.host import Host
from graphc.backends.llvm.packing import pack, row_major
from graphc.backends.llvm.right_sides import STRIP, SUMS_STRIDE, RowMajor, right_side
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
from graphc.codegen.conversions import in_memory
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.elementwise import BITCAST, CAST
from graphc.ir.node import Node
from graphc.ir.sources import constant
from graphc.schedule.axes import with_simple_axes
from graphc.schedule.dots import Dots
from graphc.schedule.expressions import converted
from graphc.schedule.kernels import ALWAYS, LOAD, Product, extent, loads_in
from graphc.schedule.panels import DEPTH, STREAMS, Codes
from graphc.symbolic import Evaluator, ceil_div, linear_in, round_up, variables

_PAGE = 4096


def _as_multiplied(kernel: Product) -> Node:
    """The left side in the type that the routines take it in."""
    left, dots = kernel.left, kernel.layout
    if not isinstance(dots, Dots):
        return left
    was_widened = left.op is CAST and left.inputs[0].dtype == dots.left
    return BITCAST(left.inputs[0] if was_widened else converted(left, dots.left), dtype=in_memory(dots.left))


def _stride_in_place(kernel: Product, host: Host) -> int | None:
    """The distance between the left side's rows, if the routines can read it where it lies."""
    load = kernel.left
    if load.op is not LOAD or load.inputs != (ALWAYS,) or isinstance(kernel.layout, Dots):
        return None
    if not host.has_row_pointers or len(kernel.rows + kernel.inner) > 2:
        return None
    stride, step = (linear_in(load["offset"], axes[0]) for axes in (kernel.rows, kernel.inner))
    # Rows that are whole pages apart would crowd into a few of the caches' sets.
    spreads = isinstance(stride, int) and (stride * load.dtype.itemsize % _PAGE or not stride)
    return stride if step == 1 and spreads and isinstance(stride, int) else None


class _Product:
    def __init__(self, template: Template, kernel: Product) -> None:
        self.template, self.kernel, self.k = template, kernel, template.k
        dtype, scope, task = kernel.left.dtype, template.scope, template.task
        row_count, self.depth, column_count = (
            scope.size(extent(axes)) for axes in (kernel.rows, kernel.inner, kernel.columns)
        )
        height, breadth = template.argument(), template.argument()
        row_blocks, column_blocks = (
            (row_count + height - 1) // height,
            (column_count + breadth - 1) // breadth,
        )
        self.batch = task // row_blocks // column_blocks
        self.scope = scope.at_offset(kernel.batch, self.batch)
        # A thread's tasks are neighbours. They should share the larger side with no other thread's.
        by_rows = row_count >= column_count
        row = self.k.select(by_rows, task // column_blocks, task) % row_blocks
        column = self.k.select(by_rows, task, task // row_blocks) % column_blocks
        self.rows = block_of(scope, kernel.rows, row_count, row, height)
        self.columns = block_of(scope, kernel.columns, column_count, column, breadth)
        self.width, self.operand = template.host.panel_width(dtype), _as_multiplied(kernel)
        self.steps_in_a_word = dtype.itemsize // self.operand.dtype.itemsize
        self.block = DEPTH * self.steps_in_a_word
        self.left = row_major(template, self.operand.dtype, SLAB + 2 * self.width, self.block)._replace(
            majors=SLAB
        )
        self.sums = template.scratch(dtype, SLAB * SUMS_STRIDE)
        self.in_place = _stride_in_place(kernel, template.host)
        self.stride = self.left.stride if self.in_place is None else self.in_place
        a_row = self.stride // self.steps_in_a_word
        self.right = right_side(template, kernel, self.scope, self.batch, self.rows, a_row)
        # Without the operands' formulas, more of the axes merge: a convolution's rows are one run.
        self.epilogue = with_simple_axes(replace(kernel, left=constant(0, dtype), right=None))

    def _pack(self, left: Value, inner: Span) -> None:
        k, dots = self.k, self.kernel.layout
        pack(self.template, self.scope, self.operand, self.rows, inner, self.left._replace(data=left))
        if (
            isinstance(dots, Dots)
            and extent(inner.axes) % (at_once := dots.steps_in_a_word * dots.words_at_once) != 0
        ):
            with k.loop(0, self.rows.count) as row:
                k.store(left, row * self.left.stride + inner.count, k.constant(0, left.dtype, at_once))

    def _finish(self, first_row: Value, height: Value, columns: Span, sums: Value) -> None:
        """The epilogue of one tile."""
        k, stores = self.k, self.epilogue.stores
        rows = Span(self.epilogue.rows, self.rows.start + first_row, height)
        columns, values = replace(columns, axes=self.epilogue.columns), [store.value for store in stores]
        places = loads_in([*values, *(store.place for store in stores)])
        by_row = [place for place in places if not variables(place["offset"]).isdisjoint(rows.axes)]

        def finish(lanes: Scope, at: Value) -> None:
            lanes.hoist(values)
            with steps(lanes, rows) as (scope, row):
                scope.with_result(k.load(k.advance(sums, row * SUMS_STRIDE), at, self.width)).store(stores)
                fetch_ahead(scope, by_row, columns.axes[-1], self.width)

        batch = self.template.scope.at_offset(self.epilogue.batch, self.batch)
        sweep(batch, columns, self.width, finish, values)

    def _left_block(self, slab: Span, done: Value) -> tuple[Value, Span]:
        """Where a block of the slab is, and its steps."""
        k, kernel, first = self.k, self.kernel, slab.start + done
        inner = Span(kernel.inner, first, k.minimum(self.block, self.depth - first))
        if self.in_place is None:
            return k.advance(self.left.data, done // self.block * self.rows.count * self.stride), inner
        corner = self.scope.at({kernel.rows[0]: self.rows.start, kernel.inner[0]: first})
        return k.advance(corner.buffers[kernel.left["slot"]], corner.size(kernel.left["offset"])), inner

    def _absorb(self, left: Value, inner: Span, strip: Span, slab: Span, sums: Value) -> None:
        """Add a block of steps to a strip's sums, and finish them if it is the last."""
        k, right = self.k, self.right
        panel = right.panels(inner, strip, slab)
        with k.loop(0, strip.count, right.panel_columns) as along:
            columns = Span(
                strip.axes, strip.start + along, k.minimum(right.panel_columns, strip.count - along)
            )
            multiply = panel(columns, along)
            with right.tiles() as (row, height):
                tile = k.advance(sums, along + row * SUMS_STRIDE)
                multiply(k.advance(left, row * self.stride), tile, height)
                with k.when(inner.start + self.block >= self.depth):
                    self._finish(row, height, columns, tile)

    def run(self) -> None:
        k, right, columns = self.k, self.right, self.columns
        # At least one round, so that an empty sum gives zeros.
        depth, slab_steps = k.maximum(self.depth, 1), k.index(SLAB) // self.rows.count * self.block
        with right.in_use(), k.loop(0, depth, slab_steps) as start:
            slab = Span(self.kernel.inner, start, k.minimum(slab_steps, depth - start))
            if self.in_place is None:
                with k.loop(0, slab.count, self.block) as done:
                    self._pack(*self._left_block(slab, done))
            with (
                k.loop(0, columns.count, right.strip_columns) as first,
                k.loop(0, slab.count, self.block) as done,
            ):
                count = k.minimum(right.strip_columns, columns.count - first)
                sums = k.advance(self.sums, k.select(depth > slab_steps, first, 0))
                self._absorb(
                    *self._left_block(slab, done),
                    Span(columns.axes, columns.start + first, count),
                    slab,
                    sums,
                )


def lower(template: Template, kernel: Product) -> Lowered:
    product = _Product(template, kernel)
    product.run()
    width, host, steps_in_a_word = product.width, template.host, product.steps_in_a_word
    # A block of rows that is packed across, in vectors, must start on a whole vector.
    vectors = (host.panel_width(product.operand.dtype), routines.transpose_block(host, product.operand.dtype))
    lanes = next((lanes for lanes in vectors if is_whole_vectors(kernel.rows[-1], lanes)), None)
    tile_rows = product.right.tile_rows
    rows_at_once = (
        tile_rows if lanes is None else lanes if tile_rows == host.tile_rows else max(lanes, tile_rows)
    )
    wants_long_runs = isinstance(product.right, RowMajor)
    extents = tuple(map(extent, kernel.axis_groups.values()))

    def partition(sizes: Evaluator, threads: int) -> tuple[int, int, int]:
        batches, m, steps, n = sizes.shape(extents)
        if not batches * m * n:
            return 0, 1, 1
        if m == 1 and wants_long_runs:
            share = round_up(ceil_div(n, ceil_div(threads, batches)), STRIP)
            breadth = min(share, SLAB * MOST_COLUMNS - STRIP)
            return batches * ceil_div(n, breadth), 1, breadth
        tile = (rows_at_once, width) if m > 1 else (1, STREAMS * width)
        is_streamed = kernel.right is None and not (isinstance(kernel.layout, Codes) and m > 1)
        height, breadth = block_sizes(
            batches, m, ceil_div(steps, steps_in_a_word), n, threads, tile, is_streamed
        )
        return batches * ceil_div(m, height) * ceil_div(n, breadth), height, breadth

    return template.finish(partition)
