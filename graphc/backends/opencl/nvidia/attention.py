"""Attention on tensor cores. Each warp group owns 64 queries, and works out one tile's softmax while the
tensor cores apply the tile before. Keys go last to first, so that tiles which need a mask come first."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from graphc.backends.opencl.nvidia import epilogue, ptx
from graphc.backends.opencl.nvidia.engine import BAND, PANEL, STEP, Box, Engine, Sums, Tile, new_sums
from graphc.backends.opencl.nvidia.hopper import MAP_BYTES
from graphc.backends.opencl.nvidia.operands import MOST_BATCH_AXES, Operand, Precision, Staging, precision_of
from graphc.backends.opencl.nvidia.pipeline import BOOKKEEPING_BYTES, Fetch, Ring, Turns
from graphc.backends.opencl.nvidia.softmax import Softmax
from graphc.backends.opencl.template import Call, Lowering, Setting, Template, Workspace
from graphc.codegen.loop_ir import Value, Variable
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.schedule.kernels import Attention, extent, loads_in
from graphc.symbolic import Evaluator

_MOST_SLOTS = 8
_SHARERS = 8
_CACHED_BYTES = 32 << 20  # of keys and values that the work-groups in flight may share through the L2 cache


class Tiling(NamedTuple):
    groups: int
    keys: int
    take_turns: bool


def tiling_for(engine: type[Engine], precision: Precision, panels: int, is_plain: bool) -> Tiling | None:
    """As many queries and keys as registers allow, for heads of this many panels."""
    if not engine.is_asynchronous:
        keys = {(1, 1): 64, (1, 2): 64, (3, 1): 32}.get((precision.parts, panels))
        return Tiling(2, keys, False) if keys else None
    if (precision.parts, panels) == (1, 1) and is_plain:
        return Tiling(3, 128, True)
    keys = {(1, 1): 128, (1, 2): 128 if is_plain else 64, (1, 3): 64, (1, 4): 64, (3, 1): 96, (3, 2): 32}.get(
        (precision.parts, panels)
    )
    return Tiling(2, keys, True) if keys else None


def _panels(kernel: Attention) -> list[int]:
    return [-(-int(extent(axes)) // PANEL) for axes in (kernel.depth, kernel.width)]


class _Task(NamedTuple):
    scope: Scope
    first_query: Value
    tiles: Value  # of keys: at least one


class _Attention:
    def __init__(
        self,
        template: Template,
        kernel: Attention,
        engine: Engine,
        precision: Precision,
        tiling: Tiling,
        operands: list[Operand],
    ) -> None:
        self.k, self.scope, self.kernel = template.k, template.scope, kernel
        self.engine, self.precision, self.tiling, self.operands = engine, precision, tiling, operands
        self.work_groups, self.section = template.argument(), template.argument()
        depth, width = _panels(kernel)
        self.queries = tiling.groups * BAND
        self.boxes = [
            Box(self.queries, depth, precision.parts, False),
            Box(tiling.keys, depth, precision.parts, False),
            Box(tiling.keys, width, precision.parts, True),
        ]
        slot_bytes = max(box.nbytes for box in self.boxes[1:])
        room = (
            engine.local_bytes
            - BOOKKEEPING_BYTES
            - tiling.groups * epilogue.GROUP_BYTES
            - self.boxes[0].nbytes
        )
        self.query_ring = Ring(engine, 1, self.boxes[0].nbytes, tiling.groups)
        # Keys and values share a ring, in the order of their use: k0, k1, v0, k2, v1 and so on.
        self.ring = Ring(engine, min(room // slot_bytes, _MOST_SLOTS), slot_bytes, tiling.groups)
        self.k.barrier()
        matrices = [
            (operand.matrix(self.scope, space), box)
            for operand, box, space in zip(operands, self.boxes, template.workspaces)
        ]
        with engine.copying(matrices, template.workspaces[-1]):
            self._copy()
        self._attend()

    @contextmanager
    def _tasks(self) -> Iterator[tuple[_Task, Value, Value]]:
        """The work-group's tasks, with each one's first position in the two rings.

        Within a section of the batch the last queries come first: under a causal mask they take longest.
        Work-groups are dealt tasks back and forth, which evens their loads out.
        """
        k, kernel = self.k, self.kernel
        batch, query_count, key_count = (
            self.scope.size(extent(axes)) for axes in (kernel.batch, kernel.query, kernel.key)
        )
        blocks, position = k.ceil_div(query_count, self.queries), k.variable(k.index(0))

        def number_at(visit: Value) -> Value:
            return visit * self.work_groups + k.select(
                (visit & 1).equals(0), k.group, self.work_groups - 1 - k.group
            )

        whole_rounds = batch * blocks // self.work_groups
        with k.unrolled(
            0, whole_rounds + k.convert(number_at(whole_rounds) < batch * blocks, k.index_dtype), times=1
        ) as visit:
            first_batch = number_at(visit) // (self.section * blocks) * self.section
            within, members = (
                number_at(visit) - first_batch * blocks,
                k.minimum(self.section, batch - first_batch),
            )
            first_query = (blocks - 1 - within // members) * self.queries
            hidden = k.maximum(query_count - first_query - self.queries, 0) if kernel.causal else 0
            tiles = k.ceil_div(k.maximum(key_count - hidden, 1), self.tiling.keys)
            yield (
                _Task(self.scope.at_offset(kernel.batch, first_batch + within % members), first_query, tiles),
                visit,
                position.get(),
            )
            position.set(position.get() + 2 * tiles)

    def _copy(self) -> None:
        k, keys = self.k, self.tiling.keys
        with self._tasks() as (task, visit, position):

            def fetch(number: int, line: Value) -> list[Fetch]:
                return [Fetch(number, self.operands[number], self.boxes[number], line, k.index(0))]

            self.ring.fill(position, task.scope, fetch(1, (task.tiles - 1) * keys))
            self.query_ring.fill(visit, task.scope, fetch(0, task.first_query))
            with k.unrolled(1, task.tiles, times=1) as tile:
                self.ring.fill(position + 2 * tile - 1, task.scope, fetch(1, (task.tiles - 1 - tile) * keys))
                self.ring.fill(position + 2 * tile, task.scope, fetch(2, (task.tiles - tile) * keys))
            self.ring.fill(position + 2 * task.tiles - 1, task.scope, fetch(2, k.index(0)))

    def _start_scores(self, scores: Sums, queries: Tile, keys: Value) -> None:
        with self.engine.batch():
            for number, (a, b) in enumerate(self.precision.products):
                for step in range(-(-int(extent(self.kernel.depth)) // STEP)):
                    self.engine.multiply(
                        scores, queries.part(a), Tile(keys, self.boxes[1]).part(b), step, not number + step
                    )

    def _start_mix(self, sums: Sums, weights: list[list[Variable]], position: Value) -> None:
        values, fresh = Tile(self.ring.read(position), self.boxes[2]), self.precision.parts > 1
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
                words = [
                    ptx.pack_pair(k, rest[at], rest[at + 1], self.precision.dtype) for at in range(0, 8, 2)
                ]
                part[step].set(k.joined(words))
                if part is not weights[-1]:
                    kept = [
                        k.bitcast(bits, dtypes.float32)
                        for pair in words
                        for bits in (pair << 16, pair & 0xFFFF0000)
                    ]
                    rest = [value - rounded for value, rounded in zip(rest, kept)]

    def _attend(self) -> None:
        k, engine, kernel, keys = self.k, self.engine, self.kernel, self.tiling.keys
        finisher, turns = (
            epilogue.Epilogue(engine, kernel.stores, kernel.query, kernel.width),
            Turns(engine, self.tiling.take_turns),
        )
        width, is_split = self.boxes[2].panels * PANEL, self.precision.parts > 1
        with self._tasks() as (task, visit, position):
            first_query = task.first_query + engine.group * BAND
            softmax = Softmax(engine, kernel, task.scope, first_query, exact=is_split)
            scores, totals = new_sums(k, keys), new_sums(k, width)
            # Tensor cores truncate as they add, so float32 adds each tile's sum in ordinary registers.
            mixed = new_sums(k, width) if is_split else totals
            weights = [
                [k.variable(k.constant(0, dtypes.uint32, 4)) for _ in range(keys // STEP)]
                for _ in range(self.precision.parts)
            ]

            def scaled_totals(factor: Value) -> list[Value]:
                return [
                    (total.get() + new.get() if is_split else total.get()) * factor
                    for total, new in zip(totals, mixed)
                ]

            queries = Tile(self.query_ring.read(visit), self.boxes[0]).band(engine.group)
            self._start_scores(scores, queries, self.ring.read(position))
            engine.wait(0, scores)
            self.ring.release(position)
            softmax.absorb(scores, (task.tiles - 1) * keys)
            self._keep_weights(scores, weights)
            with k.unrolled(1, task.tiles, times=1) as tile:
                at = position + 2 * tile - 1
                key_tile = self.ring.read(at)
                with turns.take():
                    self._start_scores(scores, queries, key_tile)
                    self._start_mix(mixed, weights, at + 1)
                engine.wait(1, scores)
                self.ring.release(at)
                shrink = softmax.absorb(scores, (task.tiles - 1 - tile) * keys)
                engine.wait(0, mixed)
                self.ring.release(at + 1)
                for total, value in zip(totals, scaled_totals(shrink)):
                    total.set(value)
                self._keep_weights(scores, weights)
            self.query_ring.release(visit)
            self._start_mix(mixed, weights, position + 2 * task.tiles - 1)
            normaliser = softmax.normaliser()
            engine.wait(0, mixed)
            self.ring.release(position + 2 * task.tiles - 1)
            finisher.finish(task.scope, scaled_totals(normaliser), first_query, k.index(0))


def lower(kernel: Attention, setting: Setting, engine: type[Engine]) -> Lowering | None:
    precision = precision_of(kernel.q, kernel.k, kernel.v)
    tiling = precision and tiling_for(engine, precision, max(_panels(kernel)), not loads_in([kernel.score]))
    if not precision or not tiling or len(kernel.batch) > MOST_BATCH_AXES:
        return None
    operands = [
        Operand.of(value, precision, kernel.batch, lines, elements)
        for value, lines, elements in (
            (kernel.q, kernel.query, kernel.depth),
            (kernel.k, kernel.key, kernel.depth),
            (kernel.v, kernel.key, kernel.width),
        )
    ]
    units = setting.hardware.units
    staging = Staging(kernel, setting, operands, Workspace(dtypes.uint8, units * len(operands) * MAP_BYTES))
    template = Template(kernel, setting, ptx.WARP_GROUP * (tiling.groups + 1), staging.workspaces)
    _Attention(
        template, kernel, engine(template.k, precision.dtype, tiling.groups), precision, tiling, operands
    )
    stage = template.finish()

    def calls(sizes: Evaluator) -> list[Call]:
        batch, queries, keys = (sizes(extent(axes)) for axes in (kernel.batch, kernel.query, kernel.key))
        groups = min(units, batch * -(-queries // (tiling.groups * BAND)))
        nbytes = batch * keys * sizes(extent(kernel.depth) + extent(kernel.width)) * 2 * precision.parts
        # Few, large sections balance best. They may be as large as leaves each head several work-groups.
        fewest = min(-(-nbytes // _CACHED_BYTES), -(-batch * _SHARERS // units))
        sections = fewest if kernel.causal else batch
        return [*staging.calls(sizes), stage.over(groups, groups, -(-batch // sections))]

    return Lowering([*staging.stages, stage], calls)
