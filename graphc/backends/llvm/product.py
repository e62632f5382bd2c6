"""Matrix products, convolutions included: cache blocks around the register-tiled multiply routine."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphc.backends.llvm import routines
from graphc.backends.llvm.packing import Block, in_panels, pack, row_major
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
from graphc.schedule.kernels import Product, Store, extent
from graphc.symbolic import Evaluator, ceil_div, round_up

# Terms summed in registers before they are added to the total. A panel this deep stays in the L1 cache.
# It fixes the order of the sum, so it must not depend on sizes or threads.
_DEPTH = 256
_MOST_ROWS = 288  # their packed block stays in the L2 cache
_MOST_COLUMNS = 1024
_STRIP = 128  # columns that are packed, and later finished, together

# In multiply-adds.
_PACKING_COST = 24
_TASK_COST = 40_000


def finish_rows(
    template: Template, scope: Scope, stores: Sequence[Store], rows: Span, columns: Span, sums: Block
) -> None:
    """The epilogue, on a row-major block of results."""
    k, lanes = template.k, template.host.panel_width(sums.data.dtype)
    with steps(scope, rows) as (row_scope, row):

        def finish(lane_scope: Scope, at: Value) -> None:
            lane_scope.with_result(k.load(k.advance(sums.data, row * sums.stride), at, lanes)).store(stores)
            fetch_ahead(lane_scope, [store.value for store in stores], rows.axes[-1])

        sweep(row_scope, columns, lanes, finish, [store.value for store in stores])


def _block_sizes(
    batch: int, rows: int, depth: int, columns: int, threads: int, tile: tuple[int, int]
) -> tuple[int, int]:
    """The rows and columns of a task with which the last thread should finish soonest."""

    def choices(size: int, most: int, multiple: int) -> set[int]:
        fewest = ceil_div(size, most)
        counts = [*range(fewest, fewest + 4), *(fewest * threads << shift for shift in range(3))]
        return {round_up(ceil_div(size, count), multiple) for count in counts}

    def finish_time(block: tuple[int, int]) -> float:
        counts = ceil_div(rows, block[0]), ceil_div(columns, block[1])
        work = rows * columns + _PACKING_COST * (rows * counts[1] + columns * counts[0])
        tasks = batch * math.prod(counts)
        each = work * (depth + _PACKING_COST) / math.prod(counts) + _TASK_COST
        # Threads never keep quite in step, so one of them is likely to wait for part of a task.
        largest = min(block[0], rows) * min(block[1], columns) * math.prod(counts) / (rows * columns)
        return each * (ceil_div(tasks, threads) - 1 + largest + 0.3 * (threads > 1 and tasks > 1))

    heights, widths = choices(rows, _MOST_ROWS, tile[0]), choices(columns, _MOST_COLUMNS, tile[1])
    return min(((height, width) for height in sorted(heights) for width in sorted(widths)), key=finish_time)


def lower(template: Template, kernel: Product) -> Lowered:
    k, host, dtype = template.k, template.host, kernel.left.dtype
    width, scope = host.panel_width(dtype), template.scope
    row_count, depth, column_count = (
        scope.size(extent(axes)) for axes in (kernel.rows, kernel.inner, kernel.columns)
    )
    block_rows, block_columns = template.argument(), template.argument()
    row_blocks, column_blocks = (
        (row_count + block_rows - 1) // block_rows,
        (column_count + block_columns - 1) // block_columns,
    )
    batch = template.task // row_blocks // column_blocks
    scope = scope.at_offset(kernel.batch, batch)
    rows = block_of(scope, kernel.rows, row_count, template.task % row_blocks, block_rows)
    columns = block_of(
        scope, kernel.columns, column_count, template.task // row_blocks % column_blocks, block_columns
    )

    left, sums = (
        row_major(template, dtype, _MOST_ROWS, _DEPTH),
        row_major(template, dtype, _MOST_ROWS, _MOST_COLUMNS),
    )
    stored = dtype if kernel.packed is None else kernel.slots[kernel.packed]
    multiply = routines.multiply(host, stored, routines.Strides(left.stride, 1, sums.stride), True)

    def right_side(inner: Span, strip: Span) -> tuple[Value, Value]:
        """The strip's first panel, and the distance between panels."""
        if kernel.right is None:
            assert kernel.packed is not None
            panel = batch * ((column_count + width - 1) // width) + strip.start // width
            return k.advance(
                scope.buffers[kernel.packed], (panel * depth + inner.start) * width
            ), depth * width
        right = in_panels(template, dtype, _DEPTH, _STRIP)
        pack(template, scope, kernel.right, inner, strip, right)
        return right.data, k.index(right.panel_stride)

    # At least one round, so that an empty sum gives zeros.
    with k.loop(0, k.maximum(depth, 1), _DEPTH) as first_step:
        inner = Span(kernel.inner, first_step, k.minimum(_DEPTH, depth - first_step))
        pack(template, scope, kernel.left, rows, inner, left)
        with k.loop(0, columns.count, _STRIP) as first:
            strip = Span(kernel.columns, columns.start + first, k.minimum(_STRIP, columns.count - first))
            strip_sums = sums._replace(data=k.advance(sums.data, first))
            panels, panel_stride = right_side(inner, strip)
            k.call(
                multiply,
                left.data,
                panels,
                strip_sums.data,
                rows.count,
                (strip.count + width - 1) // width,
                inner.count,
                panel_stride,
                first_step,
            )
            with k.when(first_step + _DEPTH >= depth):
                finish_rows(template, scope, kernel.stores, rows, strip, strip_sums)

    def partition(sizes: Evaluator, threads: int) -> tuple[int, int, int]:
        batches, m, steps, n = (sizes(extent(axes)) for axes in kernel.axis_groups.values())
        if not batches * m * n:
            return 0, 1, 1
        # A block of rows that is packed across, in vectors, must start on a whole vector.
        multiple = width if is_whole_vectors(kernel.rows[-1], width) else host.tile_rows
        height, breadth = _block_sizes(batches, m, steps, n, threads, (multiple, width))
        return batches * ceil_div(m, height) * ceil_div(n, breadth), height, breadth

    return template.finish(partition)
