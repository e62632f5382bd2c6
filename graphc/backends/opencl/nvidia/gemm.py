"""Matrix products in tiles. A work-group stays for the whole launch, and takes task after task.

A task is one tile of the result, or with split-K one part of that tile's sum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from graphc.backends.opencl.nvidia import epilogue
from graphc.backends.opencl.nvidia.engine import BAND, PANEL, STEP, Box, Engine, Sums, Tile, new_sums
from graphc.backends.opencl.nvidia.operands import Operand, Precision
from graphc.backends.opencl.nvidia.pipeline import BOOKKEEPING_BYTES, Fetch, Ring, Turns
from graphc.backends.opencl.nvidia.tiling import Tiling
from graphc.backends.opencl.portable.split_sums import SplitSums
from graphc.backends.opencl.template import Template
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.schedule.kernels import Product, extent
from graphc.symbolic import ceil_div

_TILES_DOWN = 8  # tiles go down this far before they move across, so that those in flight share operands
_SPARE_REGISTERS = {1: 20, 2: 40}  # beside the sums, by the number of warp groups that multiply
_MOST_WITH_SPARE = 256  # columns of sums, in all of a warp group's bands
_MOST_SLOTS = 12
_PREFETCH_STEPS = 24  # before the last. What comes much earlier is pushed out of the cache again


class _Task(NamedTuple):
    scope: Scope
    position: Value  # its first, in the ring
    row: Value
    column: Value
    part: Value


class Gemm:
    """It takes two arguments: into how many parts the sum is split, and the steps of 64 terms in each."""

    def __init__(
        self,
        kernel: Product,
        engine_type: type[Engine],
        precision: Precision,
        operands: list[Operand],
        tiling: Tiling,
        split: SplitSums | None,
        template: Template,
    ) -> None:
        self.k, self.scope, self.kernel, self.template = template.k, template.scope, kernel, template
        self.precision, self.tiling, self.split = precision, tiling, split
        gathers = any(operand.gathered for operand in operands)
        self.engine = engine = engine_type(self.k, precision.dtype, tiling.groups, tiling.cluster, gathers)
        parts, steps = template.argument(), template.argument()
        self.parts = parts if split else self.k.index(1)
        length = extent(kernel.inner) * precision.halves
        self.steps = steps if split else self.k.ceil_div(self.scope.size(length), PANEL)
        self.down = self.k.ceil_div(self.scope.size(extent(kernel.rows)), tiling.rows * tiling.stacked)
        self.across = self.k.ceil_div(
            self.scope.size(extent(kernel.columns)), tiling.columns * tiling.abreast
        )
        left, right = operands
        self.sides = [
            (left, self._box(left, tiling.rows, tiling.abreast, tiling.stacked)),
            (right, self._box(right, tiling.columns, tiling.stacked, 1)),
        ]
        self.sharers = 1 if tiling.take_turns else tiling.groups
        slot_bytes = sum(box.nbytes for _, box in self.sides)
        room = (
            engine.local_bytes // tiling.residents - BOOKKEEPING_BYTES - tiling.groups * epilogue.GROUP_BYTES
        )
        self.ring = Ring(
            engine,
            min((room - 1024 * (tiling.residents - 1)) // slot_bytes, _MOST_SLOTS),
            slot_bytes,
            self.sharers,
        )
        matrices = [
            None if operand.gathered else (operand.matrix(self.scope, space), box)
            for (operand, box), space in zip(self.sides, template.workspaces)
        ]
        engine.meet(matrices, template.workspaces[len(matrices)])
        with engine.copying():
            template.await_inputs()
            self._copy()
        template.await_inputs()
        self._multiply()

    def _box(self, operand: Operand, length: int, sharers: int, spacing: int) -> Box:
        if operand.lines == self.kernel.inner:
            return Box(PANEL, ceil_div(length, PANEL), self.precision.parts, True, sharers, spacing)
        return Box(length, 1, self.precision.parts, False, sharers, spacing)

    @property
    def _task_count(self) -> Value:
        """Of this work-group."""
        k, cluster = self.k, self.tiling.cluster
        tasks = self.scope.size(extent(self.kernel.batch)) * self.down * self.across * self.parts
        return k.ceil_div(tasks - k.group // cluster, self.template.groups // cluster)

    def _task(self, visit: Value) -> _Task:
        k, tiling, each_batch = self.k, self.tiling, self.down * self.across
        task = visit * (self.template.groups // tiling.cluster) + k.group // tiling.cluster
        number, most_down = task // self.parts, _TILES_DOWN // tiling.stacked
        top = number % each_batch // (most_down * self.across) * most_down
        within, height = number % each_batch - top * self.across, k.minimum(most_down, self.down - top)
        return _Task(
            self.scope.at_offset(self.kernel.batch, number // each_batch),
            visit * self.steps,
            ((top + within % height) * tiling.stacked + self.engine.rank % tiling.stacked) * tiling.rows,
            (within // height * tiling.abreast + self.engine.rank // tiling.stacked) * tiling.columns,
            task % self.parts,
        )

    @contextmanager
    def _tasks(self, first: Value | int, stride: int) -> Iterator[_Task]:
        with self.k.unrolled(first, self._task_count, stride, times=1) as visit:
            yield self._task(visit)

    def _fetches(self, task: _Task, step: Value) -> list[Fetch]:
        term = (task.part * self.steps + step) * PANEL
        return [
            Fetch(number, operand, box, *((term, first) if box.terms_are_lines else (first, term)))
            for number, ((operand, box), first) in enumerate(zip(self.sides, (task.row, task.column)))
        ]

    def _copy(self) -> None:
        with self._tasks(0, 1) as task, self.k.unrolled(0, self.steps, times=1) as step:
            self.ring.fill(task.position + step, task.scope, self._fetches(task, step))
        self.ring.await_readers(self._task_count * self.steps)

    def _start_step(self, bands: list[Sums], first_band: Value | int, position: Value, fresh: bool) -> None:
        (_, left_box), (_, right_box) = self.sides
        address = self.ring.read(position)
        left, right = Tile(address, left_box).band(first_band), Tile(address + left_box.nbytes, right_box)
        with self.engine.batch():
            for number, (a, b) in enumerate(self.precision.products):
                for step in range(PANEL // STEP):
                    for band, sums in enumerate(bands):
                        self.engine.multiply(
                            sums, left.part(a).band(band), right.part(b), step, fresh and not number + step
                        )

    def _sum_in_place(
        self,
        bands: list[Sums],
        first_band: Value | int,
        position: Value,
        turns: Turns,
        prefetch: Callable[[], None],
    ) -> None:
        k, engine = self.k, self.engine
        with turns.take(), k.unrolled(0, self.steps, times=1) as step:
            self._start_step(bands, first_band, position + step, fresh=False)
            if engine.is_asynchronous:
                engine.wait(1)
                self.ring.release(position + step - 1, when=step > 0)
            else:
                self.ring.release(position + step)
            with k.when(step.equals(k.maximum(self.steps - _PREFETCH_STEPS, 0)) & self.parts.equals(1)):
                prefetch()
        if engine.is_asynchronous:
            engine.wait(0, *bands)
            self.ring.release(position + self.steps - 1)

    def _sum_by_steps(self, bands: list[Sums], first_band: Value | int, position: Value) -> None:
        """Tensor cores truncate as they add, so the steps' sums are added up in ordinary registers."""
        step_sums = [new_sums(self.k, self.tiling.columns) for _ in bands]
        with self.k.unrolled(0, self.steps, times=1) as step:
            self._start_step(step_sums, first_band, position + step, fresh=True)
            self.engine.wait(0, *step_sums)
            self.ring.release(position + step)
            for sums, terms in zip(bands, step_sums):
                for total, term in zip(sums, terms):
                    total.set(total.get() + term.get())

    def _leave_part(self, split: SplitSums, task: _Task, first_row: Value, bands: list[Sums]) -> None:
        k, kernel, engine = self.k, self.kernel, self.engine
        scope = split.of_part(task.scope, self.template, task.part)
        scope = scope.at_offset(kernel.columns, 0)
        column = task.column + engine.lane % 4 * 2
        for band, sums in enumerate(bands):
            for half in (0, 1):
                row = first_row + band * BAND + engine.warp % 4 * 16 + engine.lane // 4 + half * 8
                start = scope.at_offset(kernel.rows, row).size(split.store.place["offset"]) + column
                with k.when(row < scope.size(extent(kernel.rows))):
                    for at, block in enumerate(sums):
                        is_inside = column + at * 8 < scope.size(split.row_length)
                        pair = k.part(block.get(), 2 * half, 2)
                        k.store(scope.buffers[-1], k.multiple_of(start + at * 8, 2), pair, is_inside)

    def _multiply(self) -> None:
        k, engine, tiling, kernel = self.k, self.engine, self.tiling, self.kernel
        finisher = epilogue.Epilogue(engine, kernel.stores, kernel.rows, kernel.columns)
        turns, own_bands = Turns(engine, tiling.take_turns), tiling.rows // BAND // self.sharers
        first_band = 0 if self.sharers == 1 else engine.group * own_bands
        with self._tasks(*((engine.group, tiling.groups) if tiling.take_turns else (0, 1))) as task:
            first_row, end_row = task.row + first_band * BAND, self.scope.size(extent(kernel.rows))
            lines = chain.from_iterable(
                finisher.lines(task.scope, first_row + band * BAND, task.column, tiling.columns // 8, end_row)
                for band in range(own_bands)
            )
            # What the fused work loads is on its way while the tile is summed.
            is_full = own_bands * tiling.columns > _MOST_WITH_SPARE
            has_spare = engine.is_asynchronous and self.precision.parts == 1 and not is_full
            started = list(islice(lines, finisher.lines_in(_SPARE_REGISTERS[tiling.groups] * has_spare)))
            bands = [new_sums(k, tiling.columns) for _ in range(own_bands)]
            if self.precision.parts == 1:
                shape = own_bands * BAND, tiling.columns
                prefetch = partial(finisher.prefetch, task.scope, first_row, task.column, *shape)
                self._sum_in_place(bands, first_band, task.position, turns, prefetch)
            else:
                self._sum_by_steps(bands, first_band, task.position)
            if self.split:
                with k.when(self.parts > 1):
                    self._leave_part(self.split, task, first_row, bands)
            with k.when(self.parts.equals(1)):
                finisher.finish([[total.get() for total in sums] for sums in bands], lines, started)
