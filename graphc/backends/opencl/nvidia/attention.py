"""Attention on tensor cores. Each warp group owns 64 queries, and works out one tile's softmax while the
tensor cores apply the tile before. Keys go last to first, so that tiles which need a mask come first."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from graphc.backends.opencl.nvidia import epilogue, ptx
from graphc.backends.opencl.nvidia.engine import BAND, PANEL, STEP, Box, Engine, Sums, Tile, new_sums
from graphc.backends.opencl.nvidia.hopper import MAP_BYTES
from graphc.backends.opencl.nvidia.key_loads import KeyLoads
from graphc.backends.opencl.nvidia.operands import MOST_BATCH_AXES, Operand, Precision, Staging
from graphc.backends.opencl.nvidia.pipeline import BOOKKEEPING_BYTES, Fetch, Ring, Turns
from graphc.backends.opencl.nvidia.softmax import Scores, Softmax
from graphc.backends.opencl.portable.split_kv import Split, SplitKV, may_split, parts_at_most
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Lowering, Setting, Stage, Template, Workspace
from graphc.codegen.loop_ir import Value, Variable
from graphc.codegen.scope import Scope
from graphc.codegen.visibility import keys_seen
from graphc.ir import dtypes
from graphc.schedule.kernels import Attention, Axes, extent, loads_in
from graphc.symbolic import Size, ceil_div

_ENOUGH_SLOTS, _MOST_SLOTS = 4, 8
_WIDEST = {1: 4, 3: 2}  # panels of results that fit in registers, by the parts of a number
_CACHED_BYTES = 16 << 20  # of keys and values that the work-groups in flight may share through the L2 cache
# In the time of one tile of keys: starting and ending a task, and the stage that joins its parts.
_TASK_COST, _JOIN_COST = 2, 5
_LEAST_GAIN = 1.02  # below which a split is not worth its workspace
_MOST_PARTS = 32
_SHORTEST_PART = 256  # keys


class Tiling(NamedTuple):
    groups: int
    keys: int


def tiling_for(engine: type[Engine], precision: Precision, kernel: Attention) -> Tiling:
    """As many queries and keys as registers allow."""
    panels = max(_panels(axes) for axes in (kernel.depth, kernel.second_depth, kernel.width))
    is_plain = not loads_in([kernel.score])
    if precision.parts > 1:
        return Tiling(2, 96 if engine.is_asynchronous and panels == 1 and not kernel.is_gradient else 32)
    if not engine.is_asynchronous:
        return Tiling(2, 32 if kernel.is_gradient else 64)
    if panels == 1 and not kernel.is_gradient:
        return Tiling(3 if is_plain else 2, 128)
    if panels == 1:
        return Tiling(3, 64) if len(kernel.pairs) == 1 else Tiling(2, 64 if kernel.transposed else 128)
    return Tiling(2, 128 if panels == 2 and is_plain else 64)


def _panels(axes: Axes) -> int:
    return ceil_div(int(extent(axes)), PANEL)


class _Layout:
    """A kernel's operands and their tiles: each product's queries, each product's keys, and the values."""

    def __init__(self, kernel: Attention, engine: type[Engine], precision: Precision, tiling: Tiling) -> None:
        self.precision, self.tiling = precision, tiling
        self.queries = self.tiling.groups * BAND
        sides = [(q, kernel.query, depth, self.queries, False) for q, _, depth in kernel.pairs]
        sides += [(k, kernel.key, depth, self.tiling.keys, False) for _, k, depth in kernel.pairs]
        sides.append((kernel.v, kernel.key, kernel.width, self.tiling.keys, True))
        self.operands = [
            Operand.of(value, precision, kernel.batch, lines, along) for value, lines, along, *_ in sides
        ]
        self.boxes = [
            Box(lines, _panels(along), precision.parts, across) for _, _, along, lines, across in sides
        ]
        pairs = len(kernel.pairs)
        self.of_queries, self.of_keys, self.of_values = (
            range(pairs),
            range(pairs, 2 * pairs),
            range(2 * pairs, 2 * pairs + 1),
        )
        self.slot_bytes = max(self.nbytes(self.of_keys), self.nbytes(self.of_values))
        taken = BOOKKEEPING_BYTES + self.tiling.groups * epilogue.GROUP_BYTES + self.nbytes(self.of_queries)
        # With room for two, the next task's queries arrive while this one's are in use.
        room = engine.local_bytes - taken - self.nbytes(self.of_queries)
        self.query_slots = 2 if room >= _ENOUGH_SLOTS * self.slot_bytes else 1
        taken += (self.query_slots - 1) * self.nbytes(self.of_queries)
        self.slots = min((engine.local_bytes - taken) // self.slot_bytes, _MOST_SLOTS)

    def nbytes(self, numbers: range) -> int:
        return sum(self.boxes[number].nbytes for number in numbers)

    def tiles(self, numbers: range, address: Value) -> list[Tile]:
        return [
            Tile(address + self.nbytes(range(numbers.start, number)), self.boxes[number])
            for number in numbers
        ]


class _Task(NamedTuple):
    scope: Scope
    first_query: Value
    end_query: Value
    last_key: Value  # where the last tile of keys starts
    tiles: Value  # at least one
    part: Value  # of the keys; -1 if they are not split


class _Attention:
    def __init__(
        self, template: Template, kernel: Attention, engine: Engine, layout: _Layout, parts: SplitKV | None
    ) -> None:
        self.k, self.scope, self.kernel = template.k, template.scope, kernel
        self.engine, self.layout, self.precision, self.keys = (
            engine,
            layout,
            layout.precision,
            layout.tiling.keys,
        )
        self.work_groups, self.section = template.groups, template.argument()
        self.parts = parts
        self.whole_tasks, self.part_count, first_split_row = (template.argument() for _ in range(3))
        self.query_ring = Ring(engine, layout.query_slots, layout.nbytes(layout.of_queries), engine.groups)
        # Keys and values share a ring, in the order of their use: k0, k1, v0, k2, v1 and so on.
        self.ring = Ring(engine, layout.slots, layout.slot_bytes, engine.groups)
        matrices = [
            operand.matrix(self.scope, space) for operand, space in zip(layout.operands, template.workspaces)
        ]
        engine.meet(list(zip(matrices, layout.boxes)), template.workspaces[len(matrices)])
        with engine.copying():
            template.await_inputs()
            self._copy()
        template.await_inputs()
        finisher = epilogue.Epilogue(engine, kernel.element_stores, kernel.query, kernel.width)
        turns = Turns(engine, engine.is_asynchronous)
        with self._tasks() as (task, visit, position):
            first_query = task.first_query + engine.group * BAND
            own_query = first_query + engine.warp % 4 * 16 + engine.lane // 4
            scores = Scores(self.k, kernel, task.scope, first_query, own_query, task.end_query)
            softmax = (
                None
                if kernel.is_gradient
                else Softmax(self.k, kernel, scores, exact=self.precision.parts > 1)
            )
            shared = KeyLoads(self.k, kernel, task.scope, finisher.exchange, self.keys, task.last_key)
            sums = self._attend(task, scores, shared, softmax, visit, position, turns)
            if parts and softmax:
                with self.k.when(task.part >= 0):
                    softmax.leave_part(
                        parts, lambda row: parts.of_part(row, template, task.part, first_split_row), sums
                    )
            with self.k.when(task.part < 0):
                results = softmax.finish(sums) if softmax else sums
                lines = finisher.lines(task.scope, first_query, self.k.index(0), len(results), task.end_query)
                finisher.finish([results], lines)

    @contextmanager
    def _tasks(self) -> Iterator[tuple[_Task, Value, Value]]:
        """The work-group's tasks, with each one's first position in the two rings.

        Under a causal mask, tasks grow longer through one section of the batch and shorter through the next,
        ending short. Work-groups are dealt them back and forth, which evens such slopes out.
        After the whole tasks come the parts of those that are split.
        """
        k, kernel, queries = self.k, self.kernel, self.layout.queries
        batch, query_count = (self.scope.size(extent(axes)) for axes in (kernel.batch, kernel.query))
        blocks, position = k.ceil_div(query_count, queries), k.variable(k.index(0))

        def number_at(visit: Value) -> Value:
            return visit * self.work_groups + k.select(
                (visit & 1).equals(0), k.group, self.work_groups - 1 - k.group
            )

        count = self.whole_tasks + (batch * blocks - self.whole_tasks) * self.part_count
        whole_rounds = count // self.work_groups
        visits = whole_rounds + k.convert(number_at(whole_rounds) < count, k.index_dtype)
        with k.unrolled(0, visits, times=1) as visit:
            number, part = number_at(visit), k.index(-1)
            if self.parts:
                beyond = number - self.whole_tasks
                number = k.select(beyond < 0, number, self.whole_tasks + beyond // self.part_count)
                part = k.select(beyond < 0, -1, beyond % self.part_count)
            first_batch = number // (self.section * blocks) * self.section
            within = number - first_batch * blocks
            members = k.minimum(self.section, batch - first_batch)
            from_the_end = ((batch - 1 - first_batch) // self.section & 1).equals(int(kernel.transposed))
            block = within // members
            if kernel.causal:
                block = k.select(from_the_end, blocks - 1 - block, block)
            # Where blocks cannot line up with the tiles of keys, the short one goes first: it sees fewest.
            lines_up = not kernel.causal or queries % self.keys == 0
            end_query = (block + 1) * queries - (0 if lines_up else blocks * queries - query_count)
            first_query, end_query = k.maximum(end_query - queries, 0), k.minimum(end_query, query_count)
            scope = self.scope.at_offset(kernel.batch, first_batch + within % members)
            start, stop = keys_seen(scope, kernel, first_query, end_query - first_query)
            last = (k.maximum(stop, 1) - 1) // self.keys
            tiles = last + 1 - start // self.keys
            if self.parts:
                skipped = k.maximum(part, 0) * tiles // self.part_count
                last -= skipped
                tiles = k.select(part < 0, tiles, (part + 1) * tiles // self.part_count - skipped)
            yield _Task(scope, first_query, end_query, last * self.keys, tiles, part), visit, position.get()
            position.set(position.get() + 2 * tiles)

    def _copy(self) -> None:
        k, layout = self.k, self.layout
        with self._tasks() as (task, visit, position):

            def fill(ring: Ring, at: Value, numbers: range, line: Value) -> None:
                ring.fill(
                    at,
                    task.scope,
                    [Fetch(n, layout.operands[n], layout.boxes[n], line, k.index(0)) for n in numbers],
                )

            fill(self.ring, position, layout.of_keys, task.last_key)
            fill(self.query_ring, visit, layout.of_queries, task.first_query)
            with k.unrolled(1, task.tiles, times=1) as tile:
                fill(self.ring, position + 2 * tile - 1, layout.of_keys, task.last_key - tile * self.keys)
                fill(self.ring, position + 2 * tile, layout.of_values, task.last_key - (tile - 1) * self.keys)
            fill(
                self.ring,
                position + 2 * task.tiles - 1,
                layout.of_values,
                task.last_key - (task.tiles - 1) * self.keys,
            )

    def _start_products(self, products: list[Sums], queries: list[Tile], slot: Value) -> None:
        keys = self.layout.tiles(self.layout.of_keys, slot)
        with self.engine.batch():
            for sums, left, right, (_, _, depth) in zip(products, queries, keys, self.kernel.pairs):
                for number, (a, b) in enumerate(self.precision.products):
                    for step in range(ceil_div(int(extent(depth)), STEP)):
                        self.engine.multiply(sums, left.part(a), right.part(b), step, not number + step)

    def _start_mix(self, sums: Sums, weights: list[list[Variable]], position: Value) -> None:
        values, fresh = Tile(self.ring.read(position), self.layout.boxes[-1]), self.precision.parts > 1
        words = [[step.get() for step in part] for part in weights]
        with self.engine.batch():
            for number, (a, b) in enumerate(self.precision.products):
                for step, left in enumerate(words[a]):
                    self.engine.multiply(sums, left, values.part(b), step, fresh and not number + step)

    def _keep_weights(self, scores: Sums, weights: list[list[Variable]]) -> None:
        """Round the weights to what tensor cores take; further parts hold what the rounding left."""
        k = self.k
        for step in range(len(scores) // 2):
            rest = [value for block in scores[2 * step :][:2] for value in ptx.lanes_of(k, block.get())]
            for part in weights:
                words = ptx.pack_pairs(k, rest, self.precision.dtype)
                part[step].set(k.joined(words))
                if part is not weights[-1]:
                    kept = [
                        k.bitcast(bits, dtypes.float32)
                        for pair in words
                        for bits in (pair << 16, pair & 0xFFFF0000)
                    ]
                    rest = [value - rounded for value, rounded in zip(rest, kept)]

    def _attend(
        self,
        task: _Task,
        scores: Scores,
        shared: KeyLoads,
        softmax: Softmax | None,
        visit: Value,
        position: Value,
        turns: Turns,
    ) -> list[Value]:
        k, engine, kernel, keys = self.k, self.engine, self.kernel, self.keys
        width, is_split = _panels(kernel.width) * PANEL, self.precision.parts > 1
        products, totals = [new_sums(k, keys) for _ in kernel.pairs], new_sums(k, width)
        # Tensor cores truncate as they add, so float32 adds each tile's sum in ordinary registers.
        mixed = new_sums(k, width) if is_split else totals
        weights = [
            [k.variable(k.constant(0, dtypes.uint32, 4)) for _ in range(keys // STEP)]
            for _ in range(self.precision.parts)
        ]

        def weigh(first_key: Value, at: Value, pending: int) -> None:
            """Wait for the products and turn them into weights."""
            key_scopes = scores.fetch(first_key, keys, shared)
            engine.wait(pending, *products)
            self.ring.release(at)
            if softmax:
                softmax.absorb(products[0], first_key, key_scopes)
            else:
                scores.modify(products, key_scopes)
                scores.hide_unseen(products[0], first_key, 0)

        def add_mixed(at: Value) -> None:
            engine.wait(0, mixed)
            self.ring.release(at)
            for total, new in zip(totals, mixed if is_split else ()):
                total.set(total.get() + new.get())

        queries = [
            tile.band(engine.group)
            for tile in self.layout.tiles(self.layout.of_queries, self.query_ring.read(visit))
        ]
        self._start_products(products, queries, self.ring.read(position))
        weigh(task.last_key, position, pending=0)
        self._keep_weights(products[0], weights)
        with k.unrolled(1, task.tiles, times=1) as tile:
            at = position + 2 * tile - 1
            slot = self.ring.read(at)
            with turns.take():
                self._start_products(products, queries, slot)
                self._start_mix(mixed, weights, at + 1)
            weigh(task.last_key - tile * keys, at, pending=1)
            add_mixed(at + 1)
            self._keep_weights(products[0], weights)
            if softmax:  # last, since its branch would keep the rounding from overlapping the exponentials
                softmax.shrink(totals)
        self.query_ring.release(visit)
        self._start_mix(mixed, weights, position + 2 * task.tiles - 1)
        add_mixed(position + 2 * task.tiles - 1)
        return [total.get() for total in totals]


def _split_of(kernel: Attention, layout: _Layout, units: int, sizes: Sizes) -> tuple[Size, Split]:
    """The tasks that stay whole. The others, which would leave units idle, have their keys split."""
    batch, queries, keys = map(extent, (kernel.batch, kernel.query, kernel.key))
    blocks = ceil_div(queries, layout.queries)
    most = 1 if kernel.is_gradient else parts_at_most(kernel, _SHORTEST_PART, sizes)
    if most < 2:
        return batch * blocks, Split()
    tiles = sizes.about(ceil_div(keys, layout.tiling.keys))
    rounds, rest = divmod(sizes(batch * blocks), units)

    def time(parts: int) -> float:
        last = ceil_div(rest * parts, units) * (ceil_div(tiles, parts) + _TASK_COST)
        return rounds * tiles + last if parts == 1 else (rounds * tiles + last + _JOIN_COST) * _LEAST_GAIN

    # Causal tasks differ in length, and even themselves out over several rounds.
    parts = 1 if kernel.causal and rounds else min(range(1, min(most, _MOST_PARTS) + 1), key=time)
    if parts == 1:
        return batch * blocks, Split()
    first_batch, block = divmod(rounds * units, sizes(blocks))
    return rounds * units, Split(parts, first_batch * queries + block * layout.queries)


def in_tiles(
    kernel: Attention, setting: Setting, engine: type[Engine], precision: Precision
) -> Lowering | None:
    if len(kernel.batch) > MOST_BATCH_AXES or _panels(kernel.width) > _WIDEST[precision.parts]:
        return None
    tiling = tiling_for(engine, precision, kernel)
    layout = _Layout(kernel, engine, precision, tiling)
    if layout.slots < 2 + engine.is_asynchronous:  # groups that take turns are a tile apart
        return None
    usual = _in_layout(kernel, setting, engine, layout)
    if tiling.groups == 2 or kernel.is_gradient:
        return usual
    # While every task has a compute unit of its own, smaller ones end sooner.
    small = _in_layout(kernel, setting, engine, _Layout(kernel, engine, precision, tiling._replace(groups=2)))
    tasks = extent(kernel.batch) * ceil_div(extent(kernel.query), 2 * BAND)

    def way(sizes: Sizes) -> Lowering:
        return usual if sizes.exceeds(tasks, setting.hardware.units) else small

    if isinstance(tasks, int):
        return way(Sizes())
    return Lowering([*usual.stages, *small.stages], lambda sizes: way(sizes).calls(sizes))


def _in_layout(kernel: Attention, setting: Setting, engine: type[Engine], layout: _Layout) -> Lowering:
    precision, units = layout.precision, setting.hardware.units
    split_at = partial(_split_of, kernel, layout, units)
    parts, can_split = SplitKV(kernel, lambda sizes: split_at(sizes)[1]), may_split(kernel, _SHORTEST_PART)
    maps = Workspace(dtypes.uint8, units * len(layout.operands) * MAP_BYTES, is_private=True)
    staging = Staging(kernel, setting, layout.operands, maps, parts.workspace)

    def write(template: Template) -> None:
        if precision.parts == 1:
            template.k.shortcuts["softmax_weight"] = partial(ptx.exp, template.k)
        cores = engine(template.k, precision.dtype, layout.tiling.groups)
        _Attention(template, kernel, cores, layout, parts if can_split else None)

    items = ptx.WARP_GROUP * (layout.tiling.groups + 1)
    stage = Stage(kernel, setting, write, items, staging.workspaces, starts_early=True, shrinks_cache=True)
    joins = [parts.joining(setting, staging.workspaces)] if can_split else []

    def calls(sizes: Sizes) -> list[Call]:
        batch, queries, keys = map(extent, (kernel.batch, kernel.query, kernel.key))
        whole, split = split_at(sizes)
        groups = min(units, sizes.about(batch * ceil_div(queries, layout.queries)) * split.parts)
        nbytes = batch * keys * (extent(kernel.depth) + extent(kernel.width)) * 2 * precision.parts
        section = ceil_div(batch, sizes(ceil_div(nbytes, _CACHED_BYTES))) if kernel.causal else 1
        return [
            *staging.calls(sizes),
            stage.over(groups, section, whole, *split),
            *(parts.join(join, sizes) for join in joins),
        ]

    return Lowering([*staging.stages, stage, *joins], calls)
