"""Cache blocking of an M x K by K x N product, and its partition into tasks.

The result is cut into blocks of `block_m` x `block_n`. A task is `task_n` columns of one block. Tasks are
small so that threads can balance their load; a thread whose next task is in the same block reuses the left
side that it has packed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from graphc.backends.llvm.layouts.panels import BLOCK_K
from graphc.symbolic import Evaluator, Size, ceil_div, round_up

# A slab is as much of the left side as is packed at once, for the L2 cache. This is its rows times K blocks.
SLAB = 288
MOST_COLUMNS = 1024  # of a block that takes several slabs, whose partial sums then wait in scratch
STRIP = 128  # columns of the right side that are packed together, unless a GEMV takes more at once
# Costs, in multiply-adds.
_PACKING_COST = 12  # of one element; or of loading one of the left side from beyond the L2 cache
_STREAMING_COST = 2  # of one prepacked weight
_MEMORY_COST = 24  # so a block with fewer rows than this is bound by memory
_BLOCK_COST = 20_000
_TASK_WORK = 300_000
SHALLOW, _UNCACHED, _STREAMED_ROWS = 48, 1 << 22, 60


class Blocking(NamedTuple):
    """The number of tasks, and then the kernel's arguments."""

    tasks: int
    block_m: int
    block_n: int
    task_n: int
    tasks_per_block: int
    m_blocks: int
    n_blocks: int
    by_rows: bool  # whether neighbouring blocks share their rows, or else their columns


class Operands(NamedTuple):
    tile: tuple[int, int]  # a block's rows and columns are multiples of these
    is_streamed: bool  # the right side needs no packing
    unique_k: int = 0  # see `LeftSide`
    tracks_few_streams: bool = False  # of the processor's prefetcher


def blocking_of(batches: int, m: int, n: int, block_m: int, block_n: int, task_n: int) -> Blocking:
    counts = ceil_div(block_n, task_n), ceil_div(m, block_m), ceil_div(n, block_n)
    # A thread's tasks are neighbours. They should share the larger side with no other thread's.
    return Blocking(batches * math.prod(counts), block_m, block_n, task_n, *counts, by_rows=m >= n)


def _lengths(size: int, most: int, multiple: int, threads: int) -> list[int]:
    fewest = ceil_div(size, max(most - most % multiple, multiple))
    doublings = (8 * fewest * threads >> shift for shift in range(threads.bit_length() + 2))
    counts = [*range(fewest, fewest + 4), *(max(count, fewest) for count in doublings)]
    return sorted({round_up(ceil_div(size, count), multiple) for count in counts})


@lru_cache(maxsize=256)
def quickest_blocking(batches: int, m: int, k: int, n: int, threads: int, operands: Operands) -> Blocking:
    """The one with which, by a cost model, the last thread finishes soonest."""
    k_blocks = max(ceil_div(operands.unique_k or k, BLOCK_K), 1)
    # Threads never keep quite in step. The more there are, the more of a task they wait for the last one.
    lag = 0.15 * math.log2(threads)

    def is_one_slab(block_m: int) -> bool:
        return bool(operands.unique_k) or min(block_m, m) * k_blocks <= SLAB

    def task_n_of(block_m: int, block_n: int, count: int) -> int:
        if not (1 < threads <= count and is_one_slab(block_m)):
            return block_n
        least = ceil_div(_TASK_WORK, min(block_m, m) * max(k, 1))
        return min(block_n, round_up(least, operands.tile[1] if operands.is_streamed else STRIP))

    def finish_time(block: tuple[int, int]) -> float:
        m_blocks, n_blocks = ceil_div(m, block[0]), ceil_div(n, block[1])
        if operands.is_streamed:
            each_column = max(m, _MEMORY_COST * m_blocks) + _STREAMING_COST * m_blocks
        else:
            each_column = m + 2 * _PACKING_COST * m_blocks
        work, count = each_column * n + _PACKING_COST * m * n_blocks, batches * m_blocks * n_blocks
        each = work * (k + _PACKING_COST) / (m_blocks * n_blocks) + _BLOCK_COST
        largest = min(block[0], m) * min(block[1], n) * m_blocks * n_blocks / (m * n)
        overhang = ceil_div(count, threads) - 1 + largest - count / threads + lag * (count > 1)
        return each * (count / threads + overhang * max(task_n_of(*block, count) / block[1], 0.1))

    most_rows = SLAB // min(k_blocks, 3) if operands.is_streamed else SLAB
    if operands.tracks_few_streams and k <= SHALLOW and m * n > _UNCACHED:  # storing takes the time
        most_rows = _STREAMED_ROWS
    block_m, block_n = min(
        (
            (block_m, block_n)
            for block_m in _lengths(m, most_rows, operands.tile[0], threads)
            for block_n in _lengths(
                n,
                n + operands.tile[1] if is_one_slab(block_m) else MOST_COLUMNS,
                operands.tile[1],
                threads,
            )
        ),
        key=finish_time,
    )
    count = batches * ceil_div(m, block_m) * ceil_div(n, block_n)
    return blocking_of(batches, m, n, block_m, block_n, task_n_of(block_m, block_n, count))


@dataclass(frozen=True)
class ProductPartition:
    extents: tuple[Size, ...]  # batches, M, K and N
    k_per_word: int
    gemm: Operands
    gemv: Operands  # where M is 1
    gemv_reads_rows: bool  # a row-major right side is read in place, in one long run for each thread

    def at(self, sizes: Evaluator, threads: int) -> Blocking:
        batches, m, k, n = sizes.shape(self.extents)
        if not batches * m * n:
            return blocking_of(0, 1, 1, 1, 1, 1)
        if m == 1 and self.gemv_reads_rows:
            share = round_up(ceil_div(n, ceil_div(threads, batches)), STRIP)
            block_n = min(share, SLAB * MOST_COLUMNS - STRIP)
            return blocking_of(batches, m, n, 1, block_n, block_n)
        words = ceil_div(k, self.k_per_word)
        return quickest_blocking(batches, m, words, n, threads, self.gemv if m == 1 else self.gemm)
