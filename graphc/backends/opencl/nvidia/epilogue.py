"""From a band of sums to the kernel's stores.

Tensor cores leave a thread only two neighbouring columns. So each warp passes its rows through local memory,
after which a thread has 16 contiguous bytes, and the fused work loads and stores whole cache lines.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TypeAlias

from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.engine import LINE_BYTES, Engine, swizzled
from graphc.backends.opencl.nvidia.pipeline import local_bytes
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.elementwise import ADD, CAST, MULTIPLY, SUBTRACT
from graphc.ir.graph import readers, walk
from graphc.ir.node import Op
from graphc.schedule.kernels import RESULT, Axes, Store, extent, loads_in
from graphc.symbolic import variables

_WARP_BYTES = 16 * LINE_BYTES
GROUP_BYTES = 4 * _WARP_BYTES
_PAIRED: dict[Op, str] = {ADD: "add", SUBTRACT: "sub", MULTIPLY: "mul"}

# A cache line's worth of columns. For each of the thread's four rows: the scope, and whether it is inside.
Line: TypeAlias = "list[tuple[Scope, Value]]"


def has_vector_columns(columns: Axes) -> bool:
    return len(columns) == 1 or columns[-1].extent % 8 == 0


class Epilogue:
    def __init__(self, engine: Engine, stores: Sequence[Store], rows: Axes, columns: Axes) -> None:
        self._engine, self._stores, self._rows, self._columns = engine, stores, rows, columns
        self._values = [store.value for store in stores]
        # Where the first thing done to a sum is to round it to 16 bits, it travels in 16 bits.
        self._result = RESULT(shape=(), dtype=dtypes.float32)
        uses = readers(walk(self._values)).get(self._result, [])
        if (
            len(uses) == 1
            and uses[0].op is CAST
            and uses[0].dtype in dtypes.HALVES
            and self._result not in self._values
        ):
            self._result = uses[0]
            engine.k.shortcuts |= {
                "sigmoid": partial(ptx.sigmoid, engine.k),
                "to_bfloat16": partial(ptx.to_bfloat16, engine.k),
            }
        self._lanes = 16 // self._result.dtype.itemsize
        self._exchange = local_bytes(engine.k, engine.groups * GROUP_BYTES) + (engine.warp - 4) * _WARP_BYTES

    def _exchanged(self, blocks: Sequence[Value]) -> list[Value]:
        """From a line's worth of columns, the thread's 16 bytes of every fourth row from `lane // 8`."""
        k, lane, dtype = self._engine.k, self._engine.lane, self._result.dtype
        for number, block in enumerate(blocks):
            byte = (number * 8 + lane % 4 * 2) * dtype.itemsize
            for half in (0, 1):
                pair = ptx.lanes_of(k, block)[2 * half :][:2]
                words = ptx.pack_pairs(k, pair, dtype) if dtype in dtypes.HALVES else pair
                ptx.store_local(
                    k,
                    self._exchange + swizzled(lane // 4, byte // 16) + byte % 16 + half * 8 * LINE_BYTES,
                    words,
                )
        ptx.sync_warp(k)
        places = [self._exchange + swizzled(lane // 8 + first, lane % 8) for first in range(0, 16, 4)]
        if dtype in dtypes.HALVES:
            vectors = [ptx.halves_of(k, ptx.load_local(k, place, dtypes.uint32)) for place in places]
        else:
            vectors = [ptx.load_local(k, place, dtype) for place in places]
        ptx.sync_warp(k)
        return vectors

    def _line(self, scope: Scope, first_row: Value, end_row: Value, column: Value) -> Line:
        k, last, lanes = self._engine.k, self._columns[-1], self._lanes
        column_count = scope.size(extent(self._columns))
        # Places outside are clamped, so that their loads need no test.
        if last.extent % lanes == 0:
            scope = scope.at_offset(self._columns, k.minimum(column, column_count - lanes))
            scope = scope.along(last, k.multiple_of(scope.bound[last], lanes), lanes)
        else:
            scope = scope.along(last, column, lanes, k.ramp(lanes, k.index_dtype) < column_count - column)
        loads = loads_in(self._values)
        scope.hoist(loads)
        found = []
        for row in (first_row + self._engine.lane // 8 + step for step in range(0, 16, 4)):
            inner = scope.at_offset(self._rows, k.minimum(row, end_row - 1))
            inner.hoist(loads)
            found.append((inner, (row < end_row) & (column < column_count)))
        return found

    def lines(
        self, scope: Scope, first_row: Value, first_column: Value, blocks: int, end_row: Value
    ) -> Iterator[Line]:
        """Of a band that starts at this row and column. Nothing is stored from `end_row` on.

        A line's loads start when it is taken.
        """
        engine = self._engine
        for start in range(0, blocks, self._lanes):
            column = first_column + start * 8 + engine.lane % 8 * self._lanes
            line = self._line(scope, first_row + engine.warp % 4 * 16, end_row, column)
            if start + self._lanes > blocks:  # the rest of the line is another tile's
                line = [(inner, inside & (column < first_column + blocks * 8)) for inner, inside in line]
            yield line

    def lines_in(self, registers: int) -> int:
        """How many lines' loads fit."""
        rows, columns = set(self._rows), set(self._columns)
        nbytes = 0
        for load in loads_in(self._values):
            axes = variables(load["offset"])
            nbytes += max(load.dtype.itemsize * (self._lanes if axes & columns else 1), 4) * (
                4 if axes & rows else 1
            )
        return 4 * registers // max(nbytes, 1)

    def _work_out(self, scope: Scope) -> None:
        """16-bit floats go two at a time where they can: one alone is rounded at an eighth of the rate."""
        k = self._engine.k
        for node in walk(self._values, stop=scope.known):
            if node in scope.known:
                continue
            if node.dtype == dtypes.float16 and node.op in _PAIRED:
                scope.known[node] = ptx.pairwise(
                    k, partial(ptx.half_pair, k, _PAIRED[node.op]), *map(scope.spread, node.inputs)
                )
            elif node.dtype in dtypes.HALVES and node.op is CAST and node.inputs[0].dtype == dtypes.float32:
                scope.known[node] = ptx.pairwise(
                    k, partial(self._rounded, node.dtype), scope.spread(node.inputs[0])
                )
            else:
                scope.value(node)

    def _rounded(self, dtype: DType, pair: Value) -> Value:
        k = self._engine.k
        return ptx.pack_pair(k, k.lane(pair, 0), k.lane(pair, 1), dtype)

    def finish(
        self, bands: Sequence[Sequence[Value]], lines: Iterator[Line], started: Sequence[Line] = ()
    ) -> None:
        """`bands` hold the sums for the `started` lines and then the others."""
        ahead = deque(started or islice(lines, 1))
        for blocks in (
            band[at : at + self._lanes] for band in bands for at in range(0, len(band), self._lanes)
        ):
            ahead.extend(islice(lines, 1))  # its loads fly while earlier lines are worked out
            for (inner, inside), vector in zip(ahead.popleft(), self._exchanged(blocks)):
                inner.known[self._result] = vector
                self._work_out(inner)
                with self._engine.k.when(inside):
                    inner.store(self._stores)
