"""Products with weights in blocks. A task takes some panels, and for each goes down a block of rows.

The rows are packed once for all of a thread's tasks, in tiles that each use one of the weight's matrices. So
where rows pick their matrices, neighbours that pick the same share its decoding.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from graphc.backends.llvm import block_microkernels
from graphc.backends.llvm.layouts.blocks import BlockLayout
from graphc.backends.llvm.template import (
    Lowered,
    Span,
    Template,
    all_of,
    block_of,
    prefetch_ahead,
    vector_loop,
)
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.sources import constant
from graphc.schedule.axes import with_simple_axes
from graphc.schedule.kernels import Product, extent, loads_in
from graphc.symbolic import Evaluator, Size, ceil_div, round_up, variables
from graphc.tensors.quantized import RUN

_PACKED_WORDS = 96 << 10  # of a block of rows, which stays in the L2 cache
_TASK_WORK = 1 << 20  # multiply-adds
_FEW_TILES = 4
_MOST_STREAMS = 8
_MEMORY_COST = 8  # of a weight, in multiply-adds


@dataclass(frozen=True)
class RowBlocks:
    rows: Size
    matrices: int  # roughly: many, if rows pick theirs
    panels: int
    weights_in_a_panel: int
    most_rows: int
    tile_rows: int

    def at(self, sizes: Evaluator, threads: int) -> tuple[int, int, int, int]:
        """The number of tasks, the rows in a block, and the panels in a task and in a microkernel's call."""
        rows = sizes(self.rows)
        blocks = max(ceil_div(rows, self.most_rows), 1)
        if rows >= _FEW_TILES * self.tile_rows * threads:  # then no two threads pack the same rows
            blocks = round_up(blocks, threads)
        length = round_up(max(ceil_div(rows, blocks), 1), self.tile_rows)
        # Many rows read a panel again and again, from the cache.
        at_once = (
            1 if length > _FEW_TILES * self.tile_rows * self.matrices else min(_MOST_STREAMS, self.panels)
        )
        work = (min(length, rows) + _MEMORY_COST) * self.weights_in_a_panel
        share = ceil_div(self.panels, ceil_div(threads, blocks))
        panels = ceil_div(share, ceil_div(share, round_up(ceil_div(_TASK_WORK, work), at_once)))
        return (
            ceil_div(rows, length) * ceil_div(self.panels, panels),
            length,
            panels,
            ceil_div(panels, ceil_div(panels, at_once)),
        )


class _Product:
    def __init__(self, template: Template, kernel: Product, layout: BlockLayout) -> None:
        self.template, self.kernel, self.layout, self.k = template, kernel, layout, template.k
        self.length, self.heights = int(extent(kernel.inner)), block_microkernels.heights(template.host)
        self.row_words = self.length // RUN * block_microkernels.record_words(layout)
        self.most_rows = max(_PACKED_WORDS // self.row_words // self.heights[-1], 2) * self.heights[-1]
        self.panels = ceil_div(int(extent(kernel.columns)), layout.width)
        self.packed = template.scratch(dtypes.float32, self.most_rows * self.row_words)
        # For each row its matrix, and for a tile's first row its height.
        self.matrices, self.tiles = (template.scratch(dtypes.int64, self.most_rows + 1) for _ in range(2))

    def _note_matrices(self, rows: Span) -> None:
        k, kernel, scope = self.k, self.kernel, self.template.scope
        with k.loop(0, rows.count) as row:
            batch = (rows.start + row) // scope.size(extent(kernel.rows))
            matrix = (
                batch if kernel.matrix is None else scope.at_offset(kernel.batch, batch).value(kernel.matrix)
            )
            k.store(self.matrices, row, matrix)
        k.store(self.matrices, rows.count, k.index(-1))

    def _height_at(self, first: Value, rows: Span) -> Value:
        """That of the highest tile whose rows have one matrix."""
        k, height = self.k, self.k.index(1)
        matrix, is_same = k.load(self.matrices, first), k.constant(True, dtypes.bool_)
        for later in range(1, self.heights[-1]):
            is_same &= k.load(self.matrices, k.minimum(first + later, rows.count)).equals(matrix)
            if later + 1 in self.heights:
                height = k.select(is_same, later + 1, height)
        return height

    def _pack_row(self, row: Scope, records: Value, stride: Value) -> None:
        k, left = self.k, self.kernel.left
        floats = self.template.scratch(dtypes.float32, self.length + RUN)
        inner = all_of(row, self.kernel.inner)
        vector_loop(
            row, inner, self.layout.width, lambda lanes, at: k.store(floats, at, lanes.spread(left)), [left]
        )
        pack = block_microkernels.pack_row(self.template.host, self.layout)
        k.call(pack, floats, self.length // RUN, records, stride)

    def pack(self, rows: Span) -> None:
        k, words = self.k, block_microkernels.record_words(self.layout)
        self._note_matrices(rows)
        done = k.variable(k.index(0))
        with k.repeat(rows.count > 0) as going:
            height = self._height_at(first := done.get(), rows)
            k.store(self.tiles, first, height)
            with k.loop(0, height) as row:
                scope = self.template.scope.at_offset(rows.axes, rows.start + first + row)
                self._pack_row(
                    scope, k.advance(self.packed, first * self.row_words + row * words), height * words
                )
            done.set(first + height)
            going.set(first + height < rows.count)

    def _finish(self, first_row: Value, height: Value, panel: Value, sums: Value) -> None:
        k, scope, lanes = self.k, self.template.scope, self.layout.width
        kernel = with_simple_axes(replace(self.kernel, left=constant(0, dtypes.float32), matrix=None))
        values = [store.value for store in kernel.stores]
        places = loads_in([*values, *(store.place for store in kernel.stores)])
        by_row = [place for place in places if not variables(place["offset"]).isdisjoint(kernel.rows)]

        def store(columns: Scope, at: Value) -> None:
            columns.hoist(values)
            with k.loop(0, height) as row:
                own = columns.at_offset(kernel.batch + kernel.rows, first_row + row)
                own.with_result(k.load(k.advance(sums, row * lanes), at, lanes)).store(kernel.stores)
                prefetch_ahead(own, by_row, kernel.columns[-1], 2 * lanes)

        columns = block_of(scope, kernel.columns, scope.size(extent(kernel.columns)), panel, lanes)
        vector_loop(scope, columns, lanes, store, values)

    def multiply(self, rows: Span, first_panel: Value, count: Value) -> None:
        k, layout, blocks = self.k, self.layout, self.length // self.layout.size
        assert self.kernel.packed is not None
        sums = self.template.scratch(dtypes.float32, (_MOST_STREAMS * self.heights[-1] + 1) * layout.width)
        addresses, streams = (
            self.template.scratch(dtypes.int64, _MOST_STREAMS),
            min(_MOST_STREAMS, self.panels),
        )

        def panel_of(number: Value) -> Value:
            """Tasks count across a few equal parts of a matrix, so that a thread reads each in order."""
            stream = number % streams
            return (
                stream * (self.panels // streams)
                + k.minimum(stream, self.panels % streams)
                + number // streams
            )

        done, weight = k.variable(k.index(0)), k.address_of(self.template.scope.buffers[self.kernel.packed])
        with k.repeat(rows.count > 0) as going:
            height, matrix = k.load(self.tiles, first := done.get()), k.load(self.matrices, first)
            with k.loop(first_panel, first_panel + count) as panel:
                place = matrix * self.panels + panel_of(panel)
                k.store(addresses, panel - first_panel, weight + place * (blocks * layout.block_bytes))
            tile = block_microkernels.multiply_tile(self.template.host, layout)
            k.call(
                tile, k.advance(self.packed, first * self.row_words), height, addresses, count, blocks, sums
            )
            with k.loop(0, count) as at:
                self._finish(
                    rows.start + first,
                    height,
                    panel_of(first_panel + at),
                    k.advance(sums, at * height * layout.width),
                )
            done.set(first + height)
            going.set(first + height < rows.count)


def lower(template: Template, kernel: Product, layout: BlockLayout) -> Lowered:
    k, scope, product = template.k, template.scope, _Product(template, kernel, layout)
    (length, panels, at_once), axes = (template.argument() for _ in range(3)), kernel.batch + kernel.rows
    tasks = (panels + (product.panels - 1)) // panels
    block, first = template.task // tasks, template.task % tasks * panels
    rows = block_of(scope, axes, scope.size(extent(axes)), block, length)
    with k.when((template.previous < 0) | (template.previous // tasks).differs(block)):
        product.pack(rows)
    with k.loop(first, stop := k.minimum(first + panels, product.panels), at_once) as panel:
        product.multiply(rows, panel, k.minimum(at_once, stop - panel))
    shape = 1 if kernel.matrix is None else product.most_rows, product.panels, product.length * layout.width
    return template.finish(RowBlocks(extent(axes), *shape, product.most_rows, product.heights[-1]))
