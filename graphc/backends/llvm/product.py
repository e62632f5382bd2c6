"""Matrix products, convolutions included: the loops of a blocked GEMM around its microkernels.

From the outside in, a task loops over slabs of K, strips of N, the slab's K blocks, the strip's panels, and
register tiles of M. The packed slab of the left side stays in the L2 cache while the right side streams past.
Each tile's epilogue follows the tile at once, so that its loads and stores overlap with the next tile.
"""

from __future__ import annotations

from dataclasses import replace

from graphc.backends.llvm import block_product, direct_product, inner_products, loops, microkernels, separable
from graphc.backends.llvm.blocking import MOST_COLUMNS, SHALLOW, SLAB, Blocking, Operands, ProductPartition
from graphc.backends.llvm.layouts.blocks import BlockLayout
from graphc.backends.llvm.layouts.direct import FEW_FILTERS
from graphc.backends.llvm.layouts.dots import DotProduct
from graphc.backends.llvm.layouts.panels import STREAMS
from graphc.backends.llvm.layouts.quantized import QuantizedLayout
from graphc.backends.llvm.left_sides import InPlace, left_side
from graphc.backends.llvm.packing import row_major
from graphc.backends.llvm.right_sides import MOST_WISHED_PLACES, MatrixWeight, RowMajor, right_side
from graphc.backends.llvm.template import (
    Lowered,
    Span,
    Template,
    block_of,
    contiguity,
    cost_of,
    prefetch_ahead,
    scalar_loop,
    vector_loop,
)
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.graph import walk
from graphc.ir.sources import constant
from graphc.schedule.axes import with_simple_axes
from graphc.schedule.kernels import SHUFFLED_STRIDES, Product, extent, loads_in
from graphc.symbolic import Dim, at_most, linear_in, variables

_SMALL_K, _FEW_ROWS = 64, 12
_SHORT_EPILOGUE = 16  # additions; a tile in registers has a copy for each row


def _own_task(template: Template, kernel: Product) -> tuple[Value, Span, Span, Value]:
    """The running task's batch, rows and columns, and whether this thread's last task had another block."""
    k, scope, task, previous = template.k, template.scope, template.task, template.previous
    block_m, block_n, task_n, tasks_per_block, m_blocks, n_blocks, by_rows = (
        template.argument() for _ in Blocking._fields[1:]
    )
    first_task = task - task % tasks_per_block
    batch, block = _divided(task // tasks_per_block, m_blocks * n_blocks)
    slow, fast = _divided(block, k.select(by_rows.differs(0), n_blocks, m_blocks))
    row, column = k.select(by_rows.differs(0), slow, fast), k.select(by_rows.differs(0), fast, slow)
    rows = block_of(scope, kernel.rows, scope.size(extent(kernel.rows)), row, block_m)
    whole = block_of(scope, kernel.columns, scope.size(extent(kernel.columns)), column, block_n)
    own = block_of(scope, kernel.columns, whole.count, task - first_task, task_n)
    is_new_block = (previous < first_task) | (previous >= first_task + tasks_per_block)
    return batch, rows, replace(own, start=whole.start + own.start), is_new_block


def _divided(number: Value, divisor: Value) -> tuple[Value, Value]:
    return number // divisor, number % divisor


def _goes_down(epilogue: Product) -> bool:
    """Whether its vectors run down the columns. A bias, which all rows or columns share, has no say."""
    down, along = epilogue.rows[-1], epilogue.columns[-1]
    offsets = [place["offset"] for place in loads_in(epilogue.roots)]
    offsets = [x for x in offsets if down in variables(x) and (along in variables(x) or along.extent == 1)]

    def nearness(axis: Dim) -> int:
        return sum(2 if (step := linear_in(x, axis)) == 1 else step in SHUFFLED_STRIDES for x in offsets)

    return nearness(down) > nearness(along) and not at_most(down.extent, _FEW_ROWS)


class _Product:
    def __init__(self, template: Template, kernel: Product) -> None:
        self.template, self.kernel, self.k = template, kernel, template.k
        k, dtype, scope = template.k, kernel.left.dtype, template.scope
        self.k_size = scope.size(extent(kernel.inner))
        self.batch, self.rows, self.columns, self.is_new_block = _own_task(template, kernel)
        self.width = template.host.panel_width(dtype)
        self.left = left_side(template, kernel, scope.at_offset(kernel.batch, self.batch), self.rows)
        self.sums = template.scratch(dtype, SLAB * MOST_COLUMNS)
        self.right = right_side(self.left, self.batch)
        # The sums lie panel by panel, and each panel has room for full tiles.
        self.sums_per_column = k.select(self.right.is_gemv, 1, self.right.tile_count * self.right.tile_rows)
        # Without the operands' formulas, more of the axes merge: a convolution's rows are one run.
        self.epilogue = with_simple_axes(replace(kernel, left=constant(0, dtype), right=None, matrix=None))
        self.values = [store.value for store in self.epilogue.stores]
        self.outputs = scope.at_offset(self.epilogue.batch, self.batch)
        self.goes_down = _goes_down(self.epilogue)
        self.by_row = [
            place
            for place in loads_in([x for store in self.epilogue.stores for x in (store.value, store.place)])
            if len(place.inputs) == 1
            and linear_in(place["offset"], self.epilogue.columns[-1]) == 1
            and not variables(place["offset"]).isdisjoint(self.epilogue.rows)
        ][:MOST_WISHED_PLACES]
        # A short tile leaves memory no time to answer, so its epilogue prefetches for the next panel's.
        self.prefetches_along_k = not (
            kernel.layout or self.goes_down or at_most(extent(kernel.inner), SHALLOW)
        )

    def _store(self, lanes: Scope, row: Value, sums: Value) -> None:
        """The epilogue of one vector, in a `row` of the task."""
        scope = lanes.at_offset(self.epilogue.rows, self.rows.start + row)
        scope.with_result(sums).store(self.epilogue.stores)
        if not self.prefetches_along_k:
            prefetch_ahead(scope, self.by_row, self.epilogue.columns[-1], self.width)

    def _wish(self, left: Value, first_row: Value, height: Value, columns: Span, k_block: Span) -> None:
        """For what the tile's epilogue will touch, and then for the next tile's left side."""
        k, count, table = self.k, self.k.variable(self.k.index(0)), self.right.wishes
        if not self.prefetches_along_k:
            return

        def add(pointer: Value, offset: Value) -> None:
            count.set(count.get() + 1)
            k.store(table, count.get(), k.address_of(k.advance(pointer, offset)))

        corner = self.outputs.at_offset(self.epilogue.columns, columns.start)
        with k.when(k_block.start + 2 * self.left.block_k > self.k_size), k.loop(0, height) as row:
            scope = corner.at_offset(self.epilogue.rows, self.rows.start + first_row + row)
            for place in self.by_row:
                add(scope.buffers[place["slot"]], scope.size(place["offset"]))
        # A narrow tile is over too soon to repay the list.
        if isinstance(self.left, InPlace) and not at_most(extent(self.kernel.columns), 2 * FEW_FILTERS):
            is_unread = self.is_new_block & columns.start.equals(self.columns.start)
            with k.when(is_unread), k.loop(0, k_block.count, self.width) as at, k.loop(0, height) as row:
                add(left, (first_row + height + row) * self.left.stride + at)
        k.store(table, 0, count.get())

    def _tile_epilogue(self, first_row: Value, height: Value, columns: Span, sums: Value) -> None:
        k = self.k

        def finish(lanes: Scope, at: Value) -> None:
            lanes.hoist(self.values)
            with k.loop(0, height) as row:
                self._store(lanes, first_row + row, k.load(k.advance(sums, row * self.width), at, self.width))

        vector_loop(
            self.outputs, replace(columns, axes=self.epilogue.columns), self.width, finish, self.values
        )

    def _panel_epilogue(self, columns: Span, sums: Value) -> None:
        """Column by column, for results that lie so, such as images with their channels first."""
        k, host, rows = (
            self.k,
            self.template.host,
            replace(self.rows, axes=self.epilogue.rows, is_aligned=False),
        )
        turned = row_major(self.template, sums.dtype, self.width, SLAB)
        transpose, count = microkernels.transpose(host, sums.dtype), host.vector_bytes // sums.dtype.itemsize
        with k.loop(0, columns.count, self.width) as first:  # only a GEMV has several panels
            panel = Span(
                self.epilogue.columns, columns.start + first, k.minimum(self.width, columns.count - first)
            )
            k.call(
                transpose,
                k.advance(sums, first),
                self.width,
                turned.data,
                turned.stride,
                rows.count,
                panel.count,
            )
            with scalar_loop(self.outputs, panel) as (scope, column):

                def finish(lanes: Scope, at: Value) -> None:
                    result = k.load(k.advance(turned.data, column * turned.stride), at, count)
                    lanes.with_result(result).store(self.epilogue.stores)
                    prefetch_ahead(lanes, self.epilogue.roots, panel.axes[-1], 2)

                vector_loop(scope, rows, count, finish, self.values)

    def _has_small_k(self) -> bool:
        """Whether to inline the microkernel: with so small a K, a call and storing the tile cost much."""
        kernel, host = self.kernel, self.template.host
        k_size = extent(kernel.inner)
        is_large = not at_most(extent(kernel.rows), 4 * host.tile_rows) and not at_most(
            extent(kernel.columns), self.width - 1
        )
        is_simple = (
            not (self.left.unique_k or self.goes_down)
            and len(self.epilogue.columns) == 1
            and cost_of(walk(self.values)) <= _SHORT_EPILOGUE
        )
        return isinstance(k_size, int) and 0 < k_size <= _SMALL_K and is_large and is_simple

    def _in_registers(self, left: Value, right: Value, columns: Span, k_block: Span) -> Value:
        """Multiply and finish a panel's whole tiles. It gives how many rows that was."""
        k, host, stride = self.k, self.template.host, self.left.stride
        is_whole = columns.count.equals(self.width)
        count = k.select(is_whole, microkernels.rows_in_whole_tiles(k, host, self.rows.count), 0)
        with k.loop(0, count, host.tile_rows) as first:
            k_size = int(extent(self.kernel.inner))
            self._wish(left, first, k.index(host.tile_rows), columns, k_block)
            wishes = microkernels.Wishes(host, self.right.wishes)
            tile = microkernels.whole_tile(
                host, k.advance(left, first * stride), stride, right, k_size, wishes
            )
            lanes = self.outputs.along(self.epilogue.columns[0], columns.start, self.width)
            lanes.hoist(self.values)
            for row, sums in enumerate(tile):
                self._store(lanes, first + row, sums)
        return count

    def _accumulate(self, left: Value, k_block: Span, strip: Span, slab: Span, sums: Value) -> None:
        """Add one K block's products to a strip's sums. After the last block, run the epilogue."""
        k, right = self.k, self.right
        panel = right.panels(k_block, strip, slab)
        with k.loop(0, strip.count, right.panel_columns) as along:
            columns = Span(
                strip.axes, strip.start + along, k.minimum(right.panel_columns, strip.count - along)
            )
            multiply, numbers = panel(columns, along)
            done = (
                self._in_registers(left, numbers, columns, k_block)
                if numbers is not None and self._has_small_k()
                else k.index(0)
            )
            is_deep, is_last = (
                self.k_size > self.left.block_k,
                k_block.start + self.left.block_k >= self.k_size,
            )
            own = k.advance(sums, k.select(is_deep, along * self.sums_per_column, 0))
            with right.tiles(done) as (row, height):
                tile = k.advance(
                    own, row * self.width if self.goes_down else k.select(is_deep, row * self.width, 0)
                )
                self._wish(left, row, height, columns, k_block)
                multiply(k.advance(left, row * self.left.stride), tile, height)
                if not self.goes_down:
                    with k.when(is_last):
                        self._tile_epilogue(row, height, columns, tile)
            if self.goes_down:
                with k.when(is_last):
                    self._panel_epilogue(columns, own)

    def run(self) -> None:
        k, left, right, columns = self.k, self.left, self.right, self.columns
        k_size = k.maximum(self.k_size, 1)  # at least one round, so that an empty sum gives zeros
        slab_k = k_size if left.unique_k else k.index(SLAB) // self.rows.count * left.block_k
        with right.in_use(), k.loop(0, k_size, slab_k) as start:
            slab = Span(self.kernel.inner, start, k.minimum(slab_k, k_size - start))
            with k.when(self.is_new_block):
                left.prepare(slab)
            with (
                k.loop(0, columns.count, right.strip_columns) as first,
                k.loop(0, slab.count, left.block_k) as done,
            ):
                count = k.minimum(right.strip_columns, columns.count - first)
                sums = k.advance(self.sums, k.select(k_size > slab_k, first * self.sums_per_column, 0))
                strip = Span(columns.axes, columns.start + first, count)
                self._accumulate(left.block(slab, done), left.k_block_of(slab, done), strip, slab, sums)


def _is_quicker_transposed(kernel: Product) -> bool:
    """Whether far fewer elements are then transposed, as two matrices are packed and their product stored."""
    if kernel.right is None or len(kernel.rows + kernel.inner + kernel.columns) != 3:
        return False
    (down,), (inner,), (along,) = kernel.rows, kernel.inner, kernel.columns
    places = [store.place for store in kernel.stores]
    if contiguity(places, down) > contiguity(places, along):
        return all(at_most(2 * inner.extent, x.extent) for x in (down, along))
    left_runs, right_runs = (contiguity([side], inner) > 0 for side in (kernel.left, kernel.right))
    small, large = (x.extent for x in ((down, along) if left_runs else (along, down)))
    is_deep = at_most((8 if left_runs else 2) * small, inner.extent)  # or the result outweighs the side
    return (
        left_runs == right_runs and is_deep and at_most(FEW_FILTERS // 2, small) and at_most(2 * small, large)
    )


def lower(template: Template, kernel: Product) -> Lowered:
    if isinstance(kernel.layout, BlockLayout):
        return block_product.lower(template, kernel, kernel.layout)
    if (
        extent(kernel.rows) == 1
        and kernel.right
        and contiguity([kernel.right], kernel.inner[-1])
        > max(contiguity([kernel.right], kernel.columns[-1]), 0)
    ):
        return loops.lower_loops(template, kernel.as_reduction)  # packing would take longer than multiplying
    if direct_product.is_bound_by_stores(kernel):
        return loops.lower_loops(template, kernel.as_reduction)  # it writes one stream, and not a tile's many
    for unpacked in (separable, direct_product, inner_products):
        if unpacked.suits(kernel):
            return unpacked.lower(template, kernel)  # type: ignore[no-any-return]
    if kernel.right and len(kernel.inner) == 1 and inner_products.suits(kernel.transposed):
        return inner_products.lower(template, kernel.transposed)
    is_narrow = (
        at_most(extent(kernel.columns), FEW_FILTERS) and contiguity([kernel.left], kernel.inner[-1]) < 0
    )
    if kernel.right and is_narrow and direct_product.suits(kernel.transposed):
        return direct_product.lower(template, kernel.transposed)
    if _is_quicker_transposed(kernel):
        kernel = kernel.transposed
    if not kernel.layout and (kernel.packed is None or kernel.slots[kernel.packed] == kernel.left.dtype):
        template = template.tiled_for(template.host.for_columns(extent(kernel.columns), kernel.left.dtype))
    elif isinstance(kernel.layout, DotProduct):
        template = template.tiled_for(template.host.for_dots(kernel.layout, extent(kernel.columns)))
    product = _Product(template, kernel)
    product.run()
    left, right = product.left, product.right
    row_multiple = left.row_multiple or right.tile_rows
    if isinstance(right, MatrixWeight):  # a tile of fewer rows would take as long as a full one
        row_multiple = max(row_multiple, right.tile_rows)
    is_weight = kernel.right is None
    # A GEMM widens quantized weights into scratch, which costs as much as packing.
    is_streamed = is_weight and not isinstance(kernel.layout, QuantizedLayout)
    gemv_tile = (1, STREAMS * product.width) if right.may_be_gemv else (row_multiple, product.width)
    partition = ProductPartition(
        extents=tuple(map(extent, kernel.axis_groups.values())),
        k_per_word=left.k_per_word,
        gemm=Operands(
            (row_multiple, product.width), is_streamed, left.unique_k, template.host.needs_stream_prefetch
        ),
        gemv=Operands(gemv_tile, is_weight, left.unique_k),
        gemv_reads_rows=right.may_be_gemv and isinstance(right, RowMajor),
    )
    return template.finish(partition)
