"""Matrix products, convolutions included: cache blocks around the register-tiled multiply routines.

A task packs a slab of its left side, which stays in the L2 cache, and streams the right side past it, panel
by panel. Each tile's epilogue follows the tile at once, so its loads and stores overlap with the next tile.
"""

from __future__ import annotations

from dataclasses import replace

from graphc.backends.llvm import routines
from graphc.backends.llvm.blocking import MOST_COLUMNS, SLAB, Blocks, ProductPartition, Sides
from graphc.backends.llvm.layouts.panels import STREAMS
from graphc.backends.llvm.layouts.quantized import Codes
from graphc.backends.llvm.left_sides import left_side
from graphc.backends.llvm.right_sides import MatrixWeight, RowMajor, right_side
from graphc.backends.llvm.template import Lowered, Span, Template, block_of, cost_of, fetch_ahead, sweep
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.graph import walk
from graphc.ir.sources import constant
from graphc.schedule.axes import with_simple_axes
from graphc.schedule.kernels import Product, extent, loads_in
from graphc.symbolic import at_most, variables

_SHALLOW = 64  # steps
_SHORT_EPILOGUE = 16  # additions; a tile in registers has a copy for each row


def _own_piece(template: Template, kernel: Product) -> tuple[Value, Span, Span, Value]:
    """The running task's batch, rows and columns, and whether this thread's last task had another block."""
    k, scope, task, previous = template.k, template.scope, template.task, template.previous
    height, breadth, piece, pieces, down, across, by_rows = (template.argument() for _ in Blocks._fields[1:])
    first_task, (batch, block) = task - task % pieces, _divided(task // pieces, down * across)
    slow, fast = _divided(block, k.select(by_rows.differs(0), across, down))
    row, column = k.select(by_rows.differs(0), slow, fast), k.select(by_rows.differs(0), fast, slow)
    rows = block_of(scope, kernel.rows, scope.size(extent(kernel.rows)), row, height)
    whole = block_of(scope, kernel.columns, scope.size(extent(kernel.columns)), column, breadth)
    own = block_of(scope, kernel.columns, whole.count, task - first_task, piece)
    is_new_block = (previous < first_task) | (previous >= first_task + pieces)
    return batch, rows, replace(own, start=whole.start + own.start), is_new_block


def _divided(number: Value, divisor: Value) -> tuple[Value, Value]:
    return number // divisor, number % divisor


class _Product:
    def __init__(self, template: Template, kernel: Product) -> None:
        self.template, self.kernel, self.k = template, kernel, template.k
        k, dtype, scope = template.k, kernel.left.dtype, template.scope
        self.depth = scope.size(extent(kernel.inner))
        self.batch, self.rows, self.columns, self.is_new_block = _own_piece(template, kernel)
        self.width = template.host.panel_width(dtype)
        self.left = left_side(template, kernel, scope.at_offset(kernel.batch, self.batch), self.rows)
        self.sums = template.scratch(dtype, SLAB * MOST_COLUMNS)
        self.right = right_side(self.left, self.batch)
        # The sums lie panel by panel, and each panel has room for full tiles.
        self.sums_for_a_column = k.select(self.right.is_lone, 1, self.right.tile_count * self.right.tile_rows)
        # Without the operands' formulas, more of the axes merge: a convolution's rows are one run.
        self.epilogue = with_simple_axes(replace(kernel, left=constant(0, dtype), right=None))
        self.values = [store.value for store in self.epilogue.stores]
        self.outputs = scope.at_offset(self.epilogue.batch, self.batch)

    def _store(self, lanes: Scope, row: Value, sums: Value) -> None:
        """The epilogue of one vector, in a `row` of the task."""
        stores, rows = self.epilogue.stores, self.epilogue.rows
        places = loads_in([node for store in stores for node in (store.value, store.place)])
        scope = lanes.at_offset(rows, self.rows.start + row)
        scope.with_result(sums).store(stores)
        by_row = [place for place in places if not variables(place["offset"]).isdisjoint(rows)]
        fetch_ahead(scope, by_row, self.epilogue.columns[-1], self.width)

    def _finish(self, first_row: Value, height: Value, columns: Span, sums: Value) -> None:
        """The epilogue of one tile."""
        k = self.k

        def finish(lanes: Scope, at: Value) -> None:
            lanes.hoist(self.values)
            with k.loop(0, height) as row:
                self._store(lanes, first_row + row, k.load(k.advance(sums, row * self.width), at, self.width))

        sweep(self.outputs, replace(columns, axes=self.epilogue.columns), self.width, finish, self.values)

    def _is_shallow(self) -> bool:
        """Whether a call and a trip through memory would cost much beside a tile's few steps."""
        kernel, host = self.kernel, self.template.host
        depth = extent(kernel.inner)
        is_large = not at_most(extent(kernel.rows), 4 * host.tile_rows) and not at_most(
            extent(kernel.columns), self.width - 1
        )
        is_simple = (
            not self.left.own_steps
            and len(self.epilogue.columns) == 1
            and cost_of(walk(self.values)) <= _SHORT_EPILOGUE
        )
        return isinstance(depth, int) and 0 < depth <= _SHALLOW and is_large and is_simple

    def _in_registers(self, left: Value, right: Value, columns: Span) -> Value:
        """Multiply and finish a panel's whole tiles. It gives how many rows that was."""
        k, host, stride = self.k, self.template.host, self.left.stride
        is_whole = columns.count.equals(self.width)
        count = k.select(is_whole, routines.rows_in_whole_tiles(k, host, self.rows.count), 0)
        with k.loop(0, count, host.tile_rows) as first:
            depth = int(extent(self.kernel.inner))
            tile = routines.whole_tile(k, host, k.advance(left, first * stride), stride, right, depth)
            lanes = self.outputs.along(self.epilogue.columns[0], columns.start, self.width)
            lanes.hoist(self.values)
            for row, sums in enumerate(tile):
                self._store(lanes, first + row, sums)
        return count

    def _absorb(self, left: Value, inner: Span, strip: Span, slab: Span, sums: Value) -> None:
        """Add a block of steps to a strip's sums, and finish them if it is the last."""
        k, right = self.k, self.right
        panel = right.panels(inner, strip, slab)
        with k.loop(0, strip.count, right.panel_columns) as along:
            columns = Span(
                strip.axes, strip.start + along, k.minimum(right.panel_columns, strip.count - along)
            )
            multiply, numbers = panel(columns, along)
            done = (
                self._in_registers(left, numbers, columns)
                if numbers is not None and self._is_shallow()
                else k.index(0)
            )
            with right.tiles(done) as (row, height):
                place = along * self.sums_for_a_column + row * self.width
                tile = k.advance(sums, k.select(self.depth > self.left.block_steps, place, 0))
                multiply(k.advance(left, row * self.left.stride), tile, height)
                with k.when(inner.start + self.left.block_steps >= self.depth):
                    self._finish(row, height, columns, tile)

    def run(self) -> None:
        k, left, right, columns = self.k, self.left, self.right, self.columns
        depth = k.maximum(self.depth, 1)  # at least one round, so that an empty sum gives zeros
        slab_steps = depth if left.own_steps else k.index(SLAB) // self.rows.count * left.block_steps
        with right.in_use(), k.loop(0, depth, slab_steps) as start:
            slab = Span(self.kernel.inner, start, k.minimum(slab_steps, depth - start))
            with k.when(self.is_new_block):
                left.prepare(slab)
            with (
                k.loop(0, columns.count, right.strip_columns) as first,
                k.loop(0, slab.count, left.block_steps) as done,
            ):
                count = k.minimum(right.strip_columns, columns.count - first)
                sums = k.advance(self.sums, k.select(depth > slab_steps, first * self.sums_for_a_column, 0))
                strip = Span(columns.axes, columns.start + first, count)
                self._absorb(left.block(slab, done), left.steps_of(slab, done), strip, slab, sums)


def lower(template: Template, kernel: Product) -> Lowered:
    product = _Product(template, kernel)
    product.run()
    left, right = product.left, product.right
    rows_at_once = left.rows_at_once or right.tile_rows
    if isinstance(right, MatrixWeight):  # a lower tile would take as long as a full one
        rows_at_once = max(rows_at_once, right.tile_rows)
    is_weight = kernel.right is None
    is_streamed = is_weight and not isinstance(kernel.layout, Codes)  # codes are widened for several rows
    one_row = (1, STREAMS * product.width) if right.may_be_lone else (rows_at_once, product.width)
    partition = ProductPartition(
        extents=tuple(map(extent, kernel.axis_groups.values())),
        steps_in_a_word=left.steps_in_a_word,
        gemm=Sides((rows_at_once, product.width), is_streamed, left.own_steps),
        gemv=Sides(one_row, is_weight, left.own_steps),
        gemv_reads_rows=right.may_be_lone and isinstance(right, RowMajor),
    )
    return template.finish(partition)
