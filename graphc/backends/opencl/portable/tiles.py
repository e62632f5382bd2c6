"""The pieces of a tiled product: panels in local memory, and each work-item's block of sums in registers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.portable.vectors import Place, contiguity, unpadded
from graphc.codegen.loop_ir import Operand, Value
from graphc.codegen.scope import Scope
from graphc.ir.dtypes import DType
from graphc.ir.node import Node
from graphc.schedule.kernels import Axes, Store, loads_in
from graphc.symbolic import nominal

RUN = 4  # neighbours that move together
_ROWS_AT_ONCE = 4  # in the epilogue, so that their loads overlap


@dataclass(frozen=True)
class Side:
    """A tile's side: `items` work-items with `each` elements, dealt out in runs to avoid bank conflicts."""

    items: int
    each: int
    longest_run: int = RUN

    @property
    def length(self) -> int:
        return self.items * self.each

    @property
    def run(self) -> int:
        return math.gcd(self.each, self.longest_run)

    @property
    def stride(self) -> int:
        """Of a panel's lines. The padding spreads a column over the banks."""
        return self.length + RUN

    def position(self, coordinate: Value, element: Operand) -> Value:
        """Where in the tile the work-item at `coordinate` has its `element`."""
        at = coordinate.builder.index(element)
        return coordinate * self.run + (at // self.run * (self.items * self.run) + at % self.run)

    def read(self, k: GroupBuilder, line: Value, coordinate: Value) -> Value:
        """A work-item's elements of one line."""
        own = k.advance(line, coordinate * self.run)
        return k.joined([k.load(own, at * self.items, self.run) for at in range(0, self.each, self.run)])


class Coordinates(NamedTuple):
    row: Value
    column: Value


def coordinates_in(k: GroupBuilder, columns: Side) -> Coordinates:
    """Every four neighbours form a square, so that each load from a panel serves two of them."""
    square, across = k.item // 4, columns.items // 2
    return Coordinates(square // across * 2 + k.item // 2 % 2, square % across * 2 + k.item % 2)


class Panel:
    """Carries `depth` lines of an operand into local memory. Views, padding and casts all happen here.

    Its user takes `in_a_row` panels between two tests for the end of the inner axes.
    """

    def __init__(
        self, k: GroupBuilder, value: Node, axes: Axes, inner: Axes, side: Side, depth: int, in_a_row: int = 1
    ) -> None:
        self._k, self._value, self._side, self._depth = k, value, side, depth
        merit = [(contiguity([value], last), min(nominal(last.extent), 32)) for last in (axes[-1], inner[-1])]
        self._is_transposed = merit[1] > merit[0]  # memory runs along the inner axes
        share = max(side.length * depth // k.group_size, 1)
        lanes = math.gcd(RUN, share, depth) if max(merit)[0] > 0 else 1
        self._across = unpadded(axes, 1 if self._is_transposed else lanes)
        self._down = unpadded(inner, lanes if self._is_transposed else 1)
        self._counts = side.length // self._across.lanes, depth // self._down.lanes
        self._reach = in_a_row * self._counts[1]

    def _own(self) -> list[tuple[Value, Value]]:
        """The work-item's vectors, by their numbers across and down the panel."""
        k, (across, down) = self._k, self._counts
        # More neighbours along the inner axes would read longer runs, but write to fewer banks.
        deep = min(down, 16 // self._down.lanes) if self._is_transposed else max(k.group_size // across, 1)
        deep = min(1 << deep.bit_length() - 1, down)
        wide = min(k.group_size // deep, across)
        item = k.item if wide * deep == k.group_size else k.item % (wide * deep)  # spare items repeat work
        first = (item // deep, item % deep) if self._is_transposed else (item % wide, item // wide)
        return [(first[0] + x, first[1] + y) for y in range(0, down, deep) for x in range(0, across, wide)]

    def _places(self, scope: Scope, first: Value, first_step: Value) -> Iterator[Place]:
        """Of the work-item's vectors. They are real within the inner axes; the others' ends do no harm."""
        for x, y in self._own():
            across = self._across.near(scope, first // self._across.lanes + x, self._counts[0])
            yield self._down.near(across.scope, first_step // self._down.lanes + y, self._reach)

    def fetch(self, scope: Scope, first: Value, first_step: Value) -> list[Value]:
        """Start the loads. Nothing uses them before `put`, so other work can hide their wait."""
        places = self._places(scope, first, first_step)
        return [place.scope.value(load) for place in places for load in loads_in([self._value])]

    def put(
        self, panel: Value, fetched: Iterable[Value], scope: Scope, first: Value, first_step: Value
    ) -> None:
        """Work the operand out from what was fetched at these positions. Beyond the inner axes it is 0."""
        k, stride, loaded = self._k, self._side.stride, iter(fetched)
        for (x, y), place in zip(self._own(), self._places(scope, first, first_step)):
            place.scope.known.update((load, next(loaded)) for load in loads_in([self._value]))
            is_real = place.real_lanes if self._is_transposed else place.is_real
            values = k.select(is_real, place.scope.spread(self._value), 0)
            corner = k.advance(panel, y * (self._down.lanes * stride) + x * self._across.lanes)
            for line in range(self._down.lanes):
                k.store(corner, line * stride, k.part(values, line, self._across.lanes))


class Sums:
    """A work-item's part of a tile, row by row in one long vector."""

    def __init__(
        self, k: GroupBuilder, dtype: DType, rows: Side, columns: Side, coordinates: Coordinates
    ) -> None:
        self._k, self.rows, self.columns, self._coordinates = k, rows, columns, coordinates
        self.totals = k.variable(k.constant(0, dtype, rows.each * columns.each))

    def by_row(self, values: Value) -> Value:
        """One value for each row, repeated for all of its columns."""
        order = [row for row in range(self.rows.each) for _ in range(self.columns.each)]
        return self._k.shuffle(values, values, order)

    def add_product(self, left: Value, right: Value, depth: int, unroll: int = 0) -> None:
        k, rows, columns = self._k, self.rows, self.columns
        with k.unrolled(0, depth, times=unroll) as step:
            a = rows.read(k, k.advance(left, step * rows.stride), self._coordinates.row)
            b = columns.read(k, k.advance(right, step * columns.stride), self._coordinates.column)
            self.totals.set(k.fma(self.by_row(a), k.joined([b] * rows.each), self.totals.get()))

    def store(
        self, scope: Scope, stores: Sequence[Store], rows: tuple[Axes, Value], columns: tuple[Axes, Value]
    ) -> None:
        """The epilogue, for the tile that starts at these positions. It is a loop, to keep the code short."""
        k, each, totals = self._k, self.columns.each, self.totals.get()
        down, across = unpadded(rows[0], 1), unpadded(columns[0], self.columns.run)
        results = k.private(totals.dtype, totals.lanes)
        k.store(results, 0, totals)
        with k.loop(0, each, across.lanes) as element:
            position = columns[1] + self.columns.position(self._coordinates.column, element)
            column = across.near(scope, position // across.lanes, self.columns.length // across.lanes)
            column.scope.hoist(store.value for store in stores)
            with k.unrolled(0, self.rows.each, times=_ROWS_AT_ONCE) as row:
                place = down.near(
                    column.scope, rows[1] + self.rows.position(self._coordinates.row, row), self.rows.length
                )
                inside = place.scope.with_result(k.load(results, row * each + element, across.lanes))
                inside.hoist(store.value for store in stores)
                with k.when(place.is_real & column.is_real):
                    inside.store(stores)
