"""From a band of sums to the kernel's stores.

Tensor cores leave a thread only two neighbouring columns. So each warp passes its rows through local memory,
after which a thread has 16 contiguous bytes, and the fused work loads and stores whole cache lines.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, permutations
from typing import TypeAlias

from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.engine import LINE_BYTES, Engine, swizzled
from graphc.backends.opencl.nvidia.pipeline import local_bytes
from graphc.backends.opencl.nvidia.runs import prefetch
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.elementwise import ADD, CAST, ERF, MULTIPLY, SUBTRACT
from graphc.ir.graph import readers, walk
from graphc.ir.node import Node, Op
from graphc.ir.sources import value_of
from graphc.schedule.kernels import ALWAYS, RESULT, Axes, Store, extent, loads_in
from graphc.symbolic import ceil_div, linear_in, variables

WARP_BYTES = 16 * LINE_BYTES
GROUP_BYTES = 4 * WARP_BYTES
_WORKING_REGISTERS = 32
_PAIRED: dict[Op, str] = {ADD: "add", SUBTRACT: "sub", MULTIPLY: "mul"}

# A cache line's worth of columns. For each of the thread's four rows: the scope, and whether it is inside.
Line: TypeAlias = "list[tuple[Scope, Value]]"


def has_vector_columns(columns: Axes) -> bool:
    return len(columns) == 1 or columns[-1].extent % 8 == 0


def _under_one_plus_erf(node: Node) -> Node | None:
    """The x of a float32 `1 + erf(x)`, which GELU and its gradient hold."""
    for one, other in permutations(node.inputs) if node.op is ADD and node.dtype == dtypes.float32 else ():
        if value_of(one) == 1 and other.op is ERF:
            return other.inputs[0]
    return None


class Epilogue:
    def __init__(self, engine: Engine, stores: Sequence[Store], rows: Axes, columns: Axes) -> None:
        self._engine, self._stores, self._rows, self._columns = engine, stores, rows, columns
        self._values = [store.value for store in stores]
        self._result = RESULT(shape=(), dtype=dtypes.float32)
        uses = readers(walk(self._values)).get(self._result, [])
        self._is_rounded = (  # to 16 bits, before anything else is done to a sum
            len(uses) == 1
            and uses[0].op is CAST
            and uses[0].dtype in dtypes.HALVES
            and self._result not in self._values
        )
        if self._is_rounded:
            # It travels so, unless a thread's run of some wider result would then pass 16 bytes.
            if all(value.dtype.itemsize <= 2 for value in self._values):
                self._result = uses[0]
            engine.k.shortcuts["sigmoid"] = partial(ptx.sigmoid, engine.k)
        self._lanes = 16 // self._result.dtype.itemsize
        self.exchange = local_bytes(engine.k, engine.groups * GROUP_BYTES) + (engine.warp - 4) * WARP_BYTES

    @cached_property
    def _places(self) -> tuple[list[Value], list[Value]]:
        """In the exchange: where the thread's pair of each block goes, and where its rows come from."""
        lane = self._engine.lane
        pairs = ((number * 8 + lane % 4 * 2) * self._result.dtype.itemsize for number in range(self._lanes))
        return (
            [self.exchange + swizzled(lane // 4, byte // 16) + byte % 16 for byte in pairs],
            [self.exchange + swizzled(lane // 8 + first, lane % 8) for first in range(0, 16, 4)],
        )

    def _exchanged(self, blocks: Sequence[Value]) -> list[Value]:
        """From a line's worth of columns, the thread's 16 bytes of every fourth row from `lane // 8`."""
        k, dtype, (targets, places) = self._engine.k, self._result.dtype, self._places
        for target, block in zip(targets, blocks):
            for half in (0, 1):
                pair = [k.lane(block, 2 * half + at) for at in (0, 1)]
                words = ptx.pack_pairs(k, pair, dtype) if dtype in dtypes.HALVES else pair
                ptx.store_local(k, target + half * 8 * LINE_BYTES, words)
        ptx.sync_warp(k)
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

    def prefetch(self, scope: Scope, first_row: Value, first_column: Value, rows: int, columns: int) -> None:
        """Have a warp group bring into the L2 cache what the fused work loads for these results."""
        k = self._engine.k
        last_row, last_column = (scope.size(extent(axes)) - 1 for axes in (self._rows, self._columns))
        for load in filter(self._is_matrix, loads_in(self._values)):
            width = LINE_BYTES // load.dtype.itemsize
            across = ceil_div(columns, width)
            with k.unrolled(k.item % ptx.WARP_GROUP, rows * across, ptx.WARP_GROUP, times=1) as line:
                place = scope.at_offset(self._rows, k.minimum(first_row + line // across, last_row))
                place = place.at_offset(
                    self._columns, k.minimum(first_column + line % across * width, last_column)
                )
                prefetch(place, load)

    def _is_matrix(self, load: Node) -> bool:
        runs_along = load.inputs == (ALWAYS,) and linear_in(load["offset"], self._columns[-1]) == 1
        return runs_along and not variables(load["offset"]).isdisjoint(self._rows)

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
        """float16 goes two at a time where it can."""
        k = self._engine.k
        for node in walk(self._values, stop=scope.known):
            if node in scope.known or node.op is ERF:
                continue
            if node.dtype == dtypes.float16 and node.op in _PAIRED:
                scope.known[node] = ptx.pairwise(
                    k, partial(ptx.half_pair, k, _PAIRED[node.op]), *map(scope.spread, node.inputs)
                )
            elif self._is_rounded and (x := _under_one_plus_erf(node)):
                scope.known[node] = ptx.one_plus_erf(k, scope.value(x))
            else:
                scope.value(node)

    def finish(
        self, bands: Sequence[Sequence[Value]], lines: Iterator[Line], started: Sequence[Line] = ()
    ) -> None:
        """`bands` hold the sums for the `started` lines and then the others."""
        ahead = deque(started)
        free = self._engine.registers - _WORKING_REGISTERS - 4 * sum(map(len, bands))
        for blocks in (
            band[at : at + self._lanes] for band in bands for at in range(0, len(band), self._lanes)
        ):
            if not ahead:
                ahead.extend(islice(lines, 1))
            if self.lines_in(free) > len(ahead):  # its loads fly while earlier lines are worked out
                ahead.extend(islice(lines, 1))
            free += 4 * len(blocks)
            for (inner, inside), vector in zip(ahead.popleft(), self._exchanged(blocks)):
                inner.known[self._result] = vector
                self._work_out(inner)
                with self._engine.k.when(inside):
                    inner.store(self._stores)
