"""The launch table that the walker reads, laid out once for all sizes.

A table has thousands of entries, but few distinct values, since layers repeat. So new sizes work out only a
short list of numbers, and one gather copies those into the blanks of a skeleton table.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from graphc.backends.llvm.abi import ARENA, CHECKS, FIRST_CHECK, KERNEL, Header, Row, row_offset
from graphc.backends.llvm.jit import Library
from graphc.backends.llvm.template import LINE, Partition
from graphc.errors import LimitError
from graphc.ir.dtypes import Array
from graphc.schedule.buffers import Buffer, Home
from graphc.schedule.kernels import Kernel
from graphc.schedule.plan import Plan
from graphc.symbolic import Dim, Evaluator, Formulas, Size, round_up, variables

_PAGE = 4096
_MOST_TASKS = 2**32 - 1
_PARTITIONS_KEPT = 512


class CompiledKernel(NamedTuple):
    library: Library
    scratch_bytes: int
    partition: Partition


class FilledTable(NamedTuple):
    table: Array
    threads: int  # that it has work for
    arena_bytes: int


class _Blank(NamedTuple):
    """An entry that depends on the sizes."""

    source: int  # its place in the list of numbers


class _PartitionCache:
    """One kernel's partitions, by its loops' lengths. A new size changes few kernels' lengths."""

    def __init__(self, kernel: Kernel, partition: Partition) -> None:
        self._partition, self._known = partition, dict[tuple[int, ...], Sequence[int]]()
        lengths = {axis.extent: None for axes in kernel.axis_groups.values() for axis in axes}
        named = [dim for dim in kernel.dims if dim in variables(*lengths)]
        # Where a length depends on a loop variable it has no one value, so the key is the dims instead.
        is_ragged = len(named) < len(variables(*lengths))
        self.inputs = named if is_ragged else [length for length in lengths if isinstance(length, Dim)]

    def partition_at(self, sizes: Evaluator, key: tuple[int, ...]) -> Sequence[int]:
        """`key` is the threads, and the values of its `inputs`."""
        chosen = self._known.get(key)
        if chosen is None:
            chosen = self._partition.at(sizes, key[0])
            if chosen[0] > _MOST_TASKS:
                raise LimitError(
                    f"a kernel has {chosen[0]:,} tasks{sizes.place}; the most is {_MOST_TASKS:,}"
                )
            if len(self._known) >= _PARTITIONS_KEPT:
                self._known.clear()
            self._known[key] = chosen
        return chosen


class TableLayout:
    """The list of numbers is: the formulas' values, the slots' offsets, the threads, and the partitions."""

    def __init__(self, plan: Plan, kernels: Sequence[CompiledKernel], pool: int) -> None:
        self._plan, self._kernels, self._pool = plan, kernels, pool
        self.first_result = FIRST_CHECK + len(plan.graph.checks)
        self.first_argument = self.first_result + len(plan.table.results)
        self._scratch = round_up(max((compiled.scratch_bytes for compiled in kernels), default=0), _PAGE)
        distinct = {launch.kernel: compiled for launch, compiled in zip(plan.launches, kernels)}
        caches = {
            kernel: _PartitionCache(kernel, compiled.partition) for kernel, compiled in distinct.items()
        }
        formulas: dict[Size, int] = {}

        def place(size: Size) -> int:
            return formulas.setdefault(size, len(formulas))

        self._slots = [place(size) for size in plan.table.slots]
        self._dims = [tuple(map(place, launch.sizes)) for launch in plan.launches]
        numbers = {kernel: number for number, kernel in enumerate(caches)}
        self._kernel_of = [numbers[launch.kernel] for launch in plan.launches]
        self._partitioners = [
            (cache.partition_at, list(map(place, cache.inputs))) for cache in caches.values()
        ]
        self._formulas = Formulas(list(formulas))
        self._skeletons: dict[Hashable, tuple[Array, Array, Array]] = {}

    def at(self, sizes: Evaluator, threads: int) -> FilledTable:
        numbers = self._formulas(sizes)
        value = numbers.__getitem__
        partitions = [
            partition_at(sizes, (threads, *map(value, inputs))) for partition_at, inputs in self._partitioners
        ]
        slots = [-(-numbers[at] // LINE) * LINE for at in self._slots]
        numbers += accumulate(slots, initial=self._scratch * threads)
        arena_bytes, busy = numbers[-1], min(threads, max([tasks for tasks, *_ in partitions], default=1))
        if arena_bytes >= 2**62:
            raise LimitError(f"the run{sizes.place} needs {arena_bytes:,} bytes, which overflows 64 bits")
        numbers.append(busy)
        for partition in partitions:
            numbers += partition
        lengths = tuple(map(len, partitions))
        fixed, blanks, sources = self._skeletons.get(lengths) or self._skeletons.setdefault(
            lengths, self._skeleton(lengths)
        )
        table = fixed.copy()
        table[blanks] = np.array(numbers, np.int64)[sources]
        return FilledTable(table, busy, arena_bytes)

    def _skeleton(self, lengths: Sequence[int]) -> tuple[Array, Array, Array]:
        """The table with its constants filled in; its blanks; and which of the numbers goes in each."""
        launches, first_offset = self._plan.launches, len(self._formulas)
        threads = first_offset + len(self._slots) + 1
        starts = list(accumulate(lengths, initial=threads + 1))
        first_write = next((at for at, launch in enumerate(launches) if launch.writes_state), len(launches))
        header = Header(self._pool, first_write, len(self._plan.graph.checks), _Blank(threads), self._scratch)
        rows: list[int | _Blank] = []
        arguments: list[int | _Blank] = []
        for number, (launch, compiled, kernel) in enumerate(zip(launches, self._kernels, self._kernel_of)):
            distance = row_offset(len(launches)) + len(arguments) - row_offset(number)
            rows += Row[int | _Blank](compiled.library.address(KERNEL), _Blank(starts[kernel]), distance)
            for buffer in launch.buffers:
                in_arena = buffer.home is Home.ARENA
                arguments += (
                    (ARENA, _Blank(first_offset + buffer.number)) if in_arena else self._locate(buffer)
                )
            arguments += map(_Blank, (*self._dims[number], *range(starts[kernel] + 1, starts[kernel + 1])))
        entries = [*header, *rows, *arguments]
        blanks = {at: entry.source for at, entry in enumerate(entries) if isinstance(entry, _Blank)}
        table = [0 if isinstance(entry, _Blank) else entry for entry in entries]
        return np.array(table, np.int64), np.array(list(blanks)), np.array(list(blanks.values()))

    def _locate(self, buffer: Buffer) -> tuple[int, int]:
        """The buffer's entry in `bases`, and its offset from there."""
        if buffer.home is Home.CHECK:
            return CHECKS, 8 * buffer.number
        return (self.first_result if buffer.home is Home.RESULT else self.first_argument) + buffer.number, 0
