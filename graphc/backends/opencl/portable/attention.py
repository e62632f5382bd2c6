"""Online-softmax attention: tiled products for each block of keys, with the weights in local memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

from graphc.backends.opencl.portable.split_kv import Split, SplitKV, may_split, parts_at_most
from graphc.backends.opencl.portable.tiles import Panel, Side, Sums, coordinates_in
from graphc.backends.opencl.portable.vectors import Vectors
from graphc.backends.opencl.sizes import Sizes, power_of_two
from graphc.backends.opencl.template import Call, Lowering, Setting, Stage, Template, lowering_of
from graphc.codegen import maths
from graphc.codegen.loop_ir import Value
from graphc.codegen.visibility import diagonal, keys_seen
from graphc.ir.node import Node
from graphc.schedule.kernels import Attention, Axes, Store, extent
from graphc.symbolic import Size, at_most, ceil_div

_PANEL_BYTES = 128  # a panel's depth
_FEW_QUERIES = 48
_UNROLL = 8
_SHORTEST_PART = 128  # keys
_MOST_PARTS = 32
_FEWEST_UNITS = 8  # a smaller device is seldom short of work, and is spared building the split


@dataclass(frozen=True)
class _Tile:
    queries: Side
    keys: Side  # one run of each work-item's keys makes a panel
    width: Side  # a wider head takes several work-groups, which each work out the scores


def _tile_for(kernel: Attention, has_many_queries: bool) -> _Tile:
    depth, width = _PANEL_BYTES // kernel.q.dtype.itemsize, int(extent(kernel.width))
    across = 8 if has_many_queries and width <= 64 else 16
    each = min(power_of_two(ceil_div(width, across)), 8)
    queries = Side(128 // across, 8) if has_many_queries else Side(16, 1)
    if has_many_queries and kernel.q.dtype.itemsize == 8:
        queries = Side(queries.items, 4)
    return _Tile(
        queries,
        Side(across, 8 if has_many_queries and len(kernel.pairs) == 1 else 4, depth // across),
        Side(across, each),
    )


class _Attention:
    def __init__(self, template: Template, kernel: Attention, tile: _Tile, parts: SplitKV | None) -> None:
        self.k = k = template.k
        self.parts, self.part_count = parts, template.argument() if parts else k.index(1)
        self.part, group = k.group % self.part_count, k.group // self.part_count
        self.kernel, self.tile, self.dtype = kernel, tile, kernel.q.dtype
        self.depth = tile.keys.items * tile.keys.run
        self.coordinates = coordinates_in(k, tile.keys)
        self.left = k.local(self.dtype, self.depth * tile.queries.stride)
        self.right = k.local(self.dtype, self.depth * max(tile.keys.stride, tile.width.stride))
        self.exchange = k.local(self.dtype, tile.keys.items * tile.queries.stride)

        scope = template.scope
        self.query_count, self.key_count = (scope.size(extent(axes)) for axes in (kernel.query, kernel.key))
        blocks = k.ceil_div(self.query_count, tile.queries.length)
        slices = ceil_div(int(extent(kernel.width)), tile.width.length)
        # Last block first: under a causal mask it is the longest, and short ones even out the end.
        self.first_query = (blocks - 1 - group // slices % blocks) * tile.queries.length
        self.first_column = group % slices * tile.width.length
        self.scope = scope.at_offset(kernel.batch, group // slices // blocks)
        if parts:
            self.scope = parts.of_part(self.scope, template, self.part, k.index(0))

    def _products(self, first_key: Value, q: Node, key_side: Node, along: Axes) -> Value:
        k, kernel, tile = self.k, self.kernel, self.tile
        size = int(extent(along))
        depth = min(self.depth, power_of_two(size))
        queries = Panel(k, q, kernel.query, along, tile.queries, depth)
        keys = Panel(k, key_side, kernel.key, along, tile.keys, depth)
        products = Sums(k, self.dtype, tile.queries, tile.keys, self.coordinates)
        with k.unrolled(0, size, depth, times=1) as step:
            at_queries, at_keys = (self.scope, self.first_query, step), (self.scope, first_key, step)
            fetched = queries.fetch(*at_queries), keys.fetch(*at_keys)
            k.barrier()
            queries.put(self.left, fetched[0], *at_queries)
            keys.put(self.right, fetched[1], *at_keys)
            k.barrier()
            products.add_product(self.left, self.right, depth, _UNROLL)
        return products.totals.get()

    def _scores(self, first_key: Value) -> list[Value]:
        """Scaled and masked, for each of the work-item's queries."""
        k, kernel, queries, keys = self.k, self.kernel, self.tile.queries, self.tile.keys
        products = [self._products(first_key, *pair) for pair in kernel.pairs]
        rows: list[list[Value]] = [[] for _ in range(queries.each)]
        for element in range(0, keys.each, keys.run):
            key = first_key + keys.position(self.coordinates.column, element)
            column = Vectors(kernel.key, keys.run).near(self.scope, key // keys.run, keys.length // keys.run)
            column.scope.hoist([kernel.score])
            for row, parts in enumerate(rows):
                query = self.first_query + queries.position(self.coordinates.row, row)
                place = Vectors(kernel.query).near(column.scope, query, queries.length)
                own = [k.part(product, row * keys.each + element, keys.run) for product in products]
                is_seen = column.real_lanes
                if kernel.causal:
                    beyond = k.ramp(keys.run, k.index_dtype) + (key - diagonal(self.scope, kernel, query))
                    is_seen = is_seen & (beyond >= 0 if kernel.transposed else beyond <= 0)
                score = place.scope.with_products(own).spread(kernel.score)
                parts.append(k.select(is_seen, score, 0 if kernel.is_gradient else -math.inf))
        return [k.joined(parts) for parts in rows]

    def _write_line(self, line: Value, values: Value) -> None:
        """One value for each of the work-item's queries."""
        k, queries = self.k, self.tile.queries
        own = k.advance(line, self.coordinates.row * queries.run)
        for at in range(0, queries.each, queries.run):
            k.store(own, at * queries.items, k.part(values, at, queries.run))

    def _fold_rows(self, rows: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
        k = self.k
        return k.joined([reduce(combine, (k.lane(row, at) for at in range(row.lanes))) for row in rows])

    def _share(self, own: Value, start: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Fold `own` over the work-items that have the same queries."""
        k, queries = self.k, self.tile.queries
        self._write_line(k.advance(self.exchange, self.coordinates.column * queries.stride), own)
        k.barrier()
        total = k.variable(start)
        with k.unrolled(0, self.tile.keys.items) as column:
            line = queries.read(k, k.advance(self.exchange, column * queries.stride), self.coordinates.row)
            total.set(combine(line, total.get()))
        return total.get()

    def _add_values(self, totals: Sums, weights: list[Value], first_key: Value) -> None:
        k, kernel, keys, stride = self.k, self.kernel, self.tile.keys, self.tile.queries.stride
        values = Panel(
            k, kernel.v, kernel.width, kernel.key, self.tile.width, self.depth, keys.each // keys.run
        )
        for element in range(0, keys.each, keys.run):
            at_values = self.scope, self.first_column, first_key + element * keys.items
            fetched = values.fetch(*at_values)
            k.barrier()
            for at in range(keys.run):
                line = k.advance(self.left, (self.coordinates.column * keys.run + at) * stride)
                self._write_line(line, k.joined([k.lane(row, element + at) for row in weights]))
            values.put(self.right, fetched, *at_values)
            k.barrier()
            totals.add_product(self.left, self.right, self.depth, _UNROLL)

    def _store_statistics(self, stores: Sequence[Store], **sides: Value) -> None:
        k, queries = self.k, self.tile.queries
        for row in range(queries.each * bool(stores)):
            place = Vectors(self.kernel.query).near(
                self.scope, self.first_query + queries.position(self.coordinates.row, row)
            )
            with k.when(place.is_real & (self.coordinates.column + self.first_column).equals(0)):
                place.scope.with_result(**{name: k.lane(side, row) for name, side in sides.items()}).store(
                    stores
                )

    def _add_softmax(self, totals: Sums, start: Value, stop: Value) -> None:
        k, kernel, tile = self.k, self.kernel, self.tile
        zeros = k.constant(0, self.dtype, tile.queries.each)
        row_max, own_weight = k.variable(k.constant(-math.inf, self.dtype, zeros.lanes)), k.variable(zeros)
        with k.loop(start, stop, tile.keys.length) as first_key:
            scores, old_max = self._scores(first_key), row_max.get()
            # A NaN may be passed over here: it spreads through its weight.
            new_max = self._share(self._fold_rows(scores, k.maximum), old_max, k.maximum)
            shift = k.select(new_max.equals(-math.inf), 0, new_max)
            weights = [maths.softmax_weight(k, row - k.lane(shift, at)) for at, row in enumerate(scores)]
            rescale = maths.softmax_weight(k, old_max - shift)
            row_max.set(new_max)
            own_weight.set(k.fma(own_weight.get(), rescale, self._fold_rows(weights, operator.add)))
            totals.totals.set(totals.totals.get() * totals.by_row(rescale))
            self._add_values(totals, weights, first_key)
        weight = self._share(own_weight.get(), zeros, operator.add)
        if self.parts:
            self._store_statistics(self.parts.statistics, row_max=row_max.get(), total=weight)
            return
        is_empty = weight.equals(0) if kernel.zero_if_masked else self.key_count.equals(0)
        normaliser = 1 / k.select(is_empty, 1, weight)
        totals.totals.set(totals.totals.get() * totals.by_row(normaliser))
        self._store_statistics(
            kernel.row_stores,
            row_max=k.select(row_max.get().equals(-math.inf), 0, row_max.get()),
            normaliser=normaliser,
        )

    def run(self) -> None:
        kernel, tile = self.kernel, self.tile
        totals = Sums(self.k, self.dtype, tile.queries, tile.width, self.coordinates)
        start, stop = keys_seen(self.scope, kernel, self.first_query, tile.queries.length)
        start = start // tile.keys.length * tile.keys.length
        if self.parts:
            share = self.k.ceil_div(stop, self.part_count * tile.keys.length) * tile.keys.length
            start, stop = self.part * share, self.k.minimum(stop, (self.part + 1) * share)
        if kernel.is_gradient:
            with self.k.loop(start, stop, tile.keys.length) as first_key:
                self._add_values(totals, self._scores(first_key), first_key)
        else:
            self._add_softmax(totals, start, stop)
        totals.store(
            self.scope,
            [self.parts.sums] if self.parts else kernel.element_stores,
            (kernel.query, self.first_query),
            (kernel.width, self.first_column),
        )


def lower(kernel: Attention, setting: Setting) -> Lowering:
    many, few = _tile_for(kernel, True), _tile_for(kernel, False)

    units = setting.hardware.units
    can_split = units >= _FEWEST_UNITS and may_split(kernel, _SHORTEST_PART)

    @cache
    def groups(tile: _Tile) -> Size:
        batches, queries, width = map(extent, (kernel.batch, kernel.query, kernel.width))
        return batches * ceil_div(queries, tile.queries.length) * ceil_div(width, tile.width.length)

    def split_at(sizes: Sizes) -> Split:
        most = min(parts_at_most(kernel, _SHORTEST_PART, sizes), _MOST_PARTS) if can_split else 1
        return Split(max(min(2 * units // max(sizes.about(groups(few)), 1), most), 1))

    parts = SplitKV(kernel, split_at)

    @cache
    def stage(tile: _Tile, is_split: bool) -> Stage:
        def write(template: Template) -> None:
            _Attention(template, kernel, tile, parts if is_split else None).run()

        return Stage(
            kernel, setting, write, tile.queries.items * tile.keys.items, [parts.workspace] * is_split
        )

    joining = parts.joining(setting, [parts.workspace])

    def possible_stages() -> list[Stage]:
        stages = [stage(few, False)]
        if not at_most(extent(kernel.query), _FEW_QUERIES):
            stages.append(stage(many, False))
        return stages + ([stage(few, True), joining] if can_split else [])

    def calls(sizes: Sizes) -> list[Call]:
        if sizes.exceeds(extent(kernel.query), _FEW_QUERIES) and sizes.exceeds(3 * groups(many), units - 1):
            return [stage(many, False).over(groups(many))]
        count = split_at(sizes).parts
        if count == 1:
            return [stage(few, False).over(groups(few))]
        return [stage(few, True).over(groups(few) * count, count), parts.join(joining, sizes)]

    return lowering_of(kernel, possible_stages, calls)
