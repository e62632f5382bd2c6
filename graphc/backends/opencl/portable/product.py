"""Matrix products, convolutions included. The sizes choose at launch among three ways.

Most are tiled. Those with too few tiles to fill the device also split the sum among work-groups. With only a
row or two, a product waits for memory alone, and runs as a reduction.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial

from graphc.backends.opencl.portable import reduction
from graphc.backends.opencl.portable.split_sums import SplitSums
from graphc.backends.opencl.portable.tiles import Panel, Side, Sums, coordinates_in
from graphc.backends.opencl.portable.vectors import contiguity
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import (
    Call,
    Lowering,
    Setting,
    Stage,
    Template,
    lowering_of,
)
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.schedule.kernels import Product, extent
from graphc.symbolic import Size, at_most, axis, ceil_div, substitute


@dataclass(frozen=True)
class _Tile:
    rows: Side
    columns: Side
    depth_bytes: int


_LARGE = _Tile(Side(8, 8), Side(16, 8), 64)
_SMALL = _Tile(Side(8, 8), Side(16, 4), 64)
_SMALL_COST = 55  # a small tile's time, as a percentage of a large one's
_THIN = 4  # rows or columns
_SHORTEST_SPLIT = 128


def _with_long_runs(kernel: Product) -> Product:
    """Vectors go along the last inner axis. One of 2, as for a byte's codes, joins the one before."""
    *others, last = kernel.inner
    if not others or last.extent != 2:
        return kernel
    merged = axis("run", 2 * others[-1].extent)
    parts = {others[-1]: merged // 2, last: merged % 2}
    return kernel.with_formulas(lambda size: substitute(size, parts), {"inner": (*others[:-1], merged)})


def _oriented(kernel: Product) -> Product:
    """The product or its transpose, whichever stores along its columns."""
    places = [store.place for store in kernel.stores]
    if contiguity(places, kernel.columns[-1]) >= contiguity(places, kernel.rows[-1]):
        return kernel
    return kernel.transposed


class _Product:
    def __init__(self, kernel: Product, setting: Setting) -> None:
        self._kernel, self._setting, self._dtype = kernel, setting, kernel.left.dtype
        self._extents = [extent(axes) for axes in (kernel.batch, kernel.rows, kernel.inner, kernel.columns)]
        self._thin = reduction.lower(_with_long_runs(kernel).as_reduction, setting)
        self._split = SplitSums(kernel, lambda sizes: self._choose(sizes)[2])
        self.tiled, self.joined = cache(self._tiled), self._split.joining(setting, [self._split.workspace])

    def _multiply(
        self,
        template: Template,
        scope: Scope,
        tile: _Tile,
        corner: tuple[Value, Value],
        steps: tuple[Value, Value],
    ) -> Sums:
        """While one pair of panels is multiplied, the next is on its way to the arrays' other halves."""
        k, kernel, depth = template.k, self._kernel, tile.depth_bytes // self._dtype.itemsize
        assert kernel.right is not None
        sides, (start, stop) = (tile.rows, tile.columns), steps
        panels = [
            Panel(k, kernel.left, kernel.rows, kernel.inner, tile.rows, depth),
            Panel(k, kernel.right, kernel.columns, kernel.inner, tile.columns, depth),
        ]
        arrays = [k.local(self._dtype, 2 * depth * side.stride) for side in sides]

        sums = Sums(k, self._dtype, *sides, coordinates_in(k, tile.columns))
        with k.when(start < stop):
            fetched = [[*map(k.variable, panel.fetch(scope, at, start))] for panel, at in zip(panels, corner)]
            with k.loop(start, stop, depth) as step:
                halves = [
                    k.advance(array, (step & depth) * side.stride) for array, side in zip(arrays, sides)
                ]
                for panel, half, variables, at in zip(panels, halves, fetched, corner):
                    panel.put(half, [variable.get() for variable in variables], scope, at, step)
                # Before the barrier, and in a branch: otherwise compilers put the loads off until their use.
                with k.when(step + depth < stop):
                    for panel, variables, at in zip(panels, fetched, corner):
                        for variable, value in zip(variables, panel.fetch(scope, at, step + depth)):
                            variable.set(value)
                k.barrier()
                sums.add_product(halves[0], halves[1], depth)
        return sums

    def _tiled(self, tile: _Tile, is_split: bool) -> Stage:
        write, items = partial(self._write_tiled, tile, is_split), tile.rows.items * tile.columns.items
        return Stage(self._kernel, self._setting, write, items, [self._split.workspace] * is_split)

    def _write_tiled(self, tile: _Tile, is_split: bool, template: Template) -> None:
        kernel, k, scope = self._kernel, template.k, template.scope
        batches, rows, depth, columns = map(scope.size, self._extents)
        across, down = k.ceil_div(columns, tile.columns.length), k.ceil_div(rows, tile.rows.length)
        corner = k.group // across % down * tile.rows.length, k.group % across * tile.columns.length
        matrix, steps, stores = k.group // across // down, (k.index(0), depth), kernel.stores
        if is_split:
            share, part, matrix = template.argument(), matrix // batches, matrix % batches
            steps = part * share, k.minimum(depth, (part + 1) * share)
            scope, stores = self._split.of_part(scope, template, part), (self._split.store,)
        scope = scope.at_offset(kernel.batch, matrix)
        sums = self._multiply(template, scope, tile, corner, steps)
        sums.store(scope, stores, (kernel.rows, corner[0]), (kernel.columns, corner[1]))

    def _choose(self, sizes: Sizes) -> tuple[_Tile | None, Size, int]:
        """The tile, if any; how many of them there are; and into how many parts the sum is split."""
        (batches, rows, depth, columns), units = self._extents, self._setting.hardware.units
        if not (sizes.exceeds(rows, _THIN) and sizes.exceeds(columns, _THIN)):
            return None, 0, 1
        large, small = (
            batches * ceil_div(rows, tile.rows.length) * ceil_div(columns, tile.columns.length)
            for tile in (_LARGE, _SMALL)
        )
        is_slower = sizes.exceeds(100 * ceil_div(large, units) - _SMALL_COST * ceil_div(small, units), 0)
        if not is_slower and sizes.exceeds(columns, _SMALL.columns.length):
            return _LARGE, large, 1
        if not sizes.exceeds(depth, 3 * _SHORTEST_SPLIT - 1):
            return _SMALL, small, 1
        parts = min(2 * units // max(sizes.about(small), 1), sizes.about(depth) // _SHORTEST_SPLIT)
        return _SMALL, small, parts if parts >= 3 else 1

    def possible_stages(self) -> list[Stage]:
        _, rows, depth, columns = self._extents
        if at_most(rows, _THIN) or at_most(columns, _THIN):
            return list(self._thin.stages)
        stages = [self.tiled(_SMALL, False)]
        if not (at_most(_THIN + 1, rows) and at_most(_THIN + 1, columns)):
            stages += self._thin.stages
        if not at_most(columns, _SMALL.columns.length):
            stages.append(self.tiled(_LARGE, False))
        if not at_most(depth, 3 * _SHORTEST_SPLIT - 1):
            stages += [self.tiled(_SMALL, True), self.joined]
        return stages

    def calls(self, sizes: Sizes) -> list[Call]:
        tile, tiles, parts = self._choose(sizes)
        if tile is None:
            return list(self._thin.calls(sizes))
        if parts == 1:
            return [self.tiled(tile, False).over(tiles)]
        share = ceil_div(sizes.about(self._extents[2]), parts * tile.depth_bytes) * tile.depth_bytes
        used = ceil_div(self._extents[2], share)
        return [
            self.tiled(tile, True).over(tiles * used, share),
            self._split.join(self.joined, used),
        ]


def lower(kernel: Product, setting: Setting) -> Lowering:
    product = _Product(_oriented(kernel), setting)
    return lowering_of(kernel, product.possible_stages, product.calls)
