"""How a product is cut up: into blocks that fit the caches, and those into pieces that threads can trade."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from graphc.backends.llvm.layouts.panels import DEPTH
from graphc.symbolic import Evaluator, Size, ceil_div, round_up

SLAB = 288  # of the left side: rows times blocks of `DEPTH` words
MOST_COLUMNS = 1024  # of a block whose sums outlast a slab
STRIP = 128  # columns that are packed together; no fewer than a lone row multiplies at once
# In multiply-adds.
_PACKING_COST = 12  # or of fetching the left side from afar
_STREAMING_COST = 2
_MEMORY_COST = 24  # with fewer rows than this, a block waits for its weights
_BLOCK_COST = 20_000
_PIECE = 300_000


class Blocks(NamedTuple):
    """A task is one piece of one block. A thread that goes on within a block keeps the left side it has."""

    tasks: int
    height: int
    breadth: int
    piece: int  # columns
    pieces: int
    row_blocks: int
    column_blocks: int
    by_rows: bool  # whether neighbouring blocks share their rows, or else their columns


class Sides(NamedTuple):
    tile: tuple[int, int]  # a block's rows and columns are multiples of these
    is_streamed: bool  # the right side needs no packing
    own_steps: int = 0  # those that each row adds to the cache, where rows overlap and so need no slabs


def blocks_of(batch: int, rows: int, columns: int, height: int, breadth: int, piece: int) -> Blocks:
    counts = ceil_div(breadth, piece), ceil_div(rows, height), ceil_div(columns, breadth)
    # A thread's tasks are neighbours. They should share the larger side with no other thread's.
    return Blocks(batch * math.prod(counts), height, breadth, piece, *counts, by_rows=rows >= columns)


def _lengths(size: int, most: int, multiple: int, threads: int) -> list[int]:
    fewest = ceil_div(size, max(most - most % multiple, multiple))
    counts = [*range(fewest, fewest + 4), *(fewest * threads << shift for shift in range(4))]
    return sorted({round_up(ceil_div(size, count), multiple) for count in counts})


@lru_cache(maxsize=256)
def quickest_blocks(batch: int, rows: int, depth: int, columns: int, threads: int, sides: Sides) -> Blocks:
    """Those with which the last thread should finish soonest."""
    deep = max(ceil_div(sides.own_steps or depth, DEPTH), 1)

    def is_one_slab(height: int) -> bool:
        return bool(sides.own_steps) or min(height, rows) * deep <= SLAB

    def piece_of(height: int, breadth: int, count: int) -> int:
        if not (1 < threads <= count and is_one_slab(height)):
            return breadth
        least = ceil_div(_PIECE, min(height, rows) * max(depth, 1))
        return min(breadth, round_up(least, sides.tile[1] if sides.is_streamed else STRIP))

    def finish_time(block: tuple[int, int]) -> float:
        down, across = ceil_div(rows, block[0]), ceil_div(columns, block[1])
        if sides.is_streamed:
            each_column = max(rows, _MEMORY_COST * down) + _STREAMING_COST * down
        else:
            each_column = rows + 2 * _PACKING_COST * down
        work, count = each_column * columns + _PACKING_COST * rows * across, batch * down * across
        each = work * (depth + _PACKING_COST) / (down * across) + _BLOCK_COST
        largest = min(block[0], rows) * min(block[1], columns) * down * across / (rows * columns)
        # Threads never keep quite in step, so one of them is likely to wait for part of a task.
        overhang = (
            ceil_div(count, threads) - 1 + largest - count / threads + 0.15 * (threads > 1 and count > 1)
        )
        return each * (count / threads + overhang * max(piece_of(*block, count) / block[1], 0.1))

    most_rows = SLAB // min(deep, 3) if sides.is_streamed else SLAB
    height, breadth = min(
        (
            (height, breadth)
            for height in _lengths(rows, most_rows, sides.tile[0], threads)
            for breadth in _lengths(
                columns,
                columns + sides.tile[1] if is_one_slab(height) else MOST_COLUMNS,
                sides.tile[1],
                threads,
            )
        ),
        key=finish_time,
    )
    count = batch * ceil_div(rows, height) * ceil_div(columns, breadth)
    return blocks_of(batch, rows, columns, height, breadth, piece_of(height, breadth, count))


@dataclass(frozen=True)
class ProductPartition:
    extents: tuple[Size, ...]  # batches, M, K and N
    steps_in_a_word: int
    gemm: Sides
    gemv: Sides  # where M is 1
    gemv_reads_rows: bool  # of the right side, where they lie; so it wants one long run for each thread

    def at(self, sizes: Evaluator, threads: int) -> Blocks:
        batches, m, k, n = sizes.shape(self.extents)
        if not batches * m * n:
            return blocks_of(0, 1, 1, 1, 1, 1)
        if m == 1 and self.gemv_reads_rows:
            share = round_up(ceil_div(n, ceil_div(threads, batches)), STRIP)
            breadth = min(share, SLAB * MOST_COLUMNS - STRIP)
            return blocks_of(batches, m, n, 1, breadth, breadth)
        words = ceil_div(k, self.steps_in_a_word)
        return quickest_blocks(batches, m, words, n, threads, self.gemv if m == 1 else self.gemm)
