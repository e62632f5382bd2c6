"""How a product is cut up: into tasks, and within them into pieces that fit the caches."""

from __future__ import annotations

import math
from functools import lru_cache

from graphc.schedule.panels import DEPTH
from graphc.symbolic import ceil_div, round_up

SLAB = 288  # of the left side: rows times blocks of `DEPTH` words
MOST_COLUMNS = 1024  # of a task whose sums outlast a slab
# In multiply-adds.
_PACKING_COST = 12
_STREAMING_COST = 2
_TASK_COST = 20_000


@lru_cache(maxsize=4096)
def block_sizes(
    batch: int, rows: int, depth: int, columns: int, threads: int, tile: tuple[int, int], is_streamed: bool
) -> tuple[int, int]:
    """The rows and columns of a task with which the last thread should finish soonest."""
    blocks = max(ceil_div(depth, DEPTH), 1)

    def choices(size: int, most: int, multiple: int) -> list[int]:
        fewest = ceil_div(size, max(most - most % multiple, multiple))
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

    most_rows = SLAB // min(blocks, 3) if is_streamed else SLAB
    return min(
        (
            (height, width)
            for height in choices(rows, most_rows, tile[0])
            for width in choices(
                columns, columns + tile[1] if min(height, rows) * blocks <= SLAB else MOST_COLUMNS, tile[1]
            )
        ),
        key=finish_time,
    )
