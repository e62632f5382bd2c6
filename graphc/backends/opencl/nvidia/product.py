"""Matrix products on tensor cores. A work-group stays for the whole launch, and takes tile after tile."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import NamedTuple

from graphc.backends.opencl.nvidia import epilogue, ptx
from graphc.backends.opencl.nvidia.engine import BAND, PANEL, STEP, Box, Engine, Sums, Tile, new_sums
from graphc.backends.opencl.nvidia.hopper import MAP_BYTES
from graphc.backends.opencl.nvidia.operands import (
    CHUNK,
    MOST_BATCH_AXES,
    Operand,
    Precision,
    Staging,
    precision_of,
)
from graphc.backends.opencl.nvidia.pipeline import BOOKKEEPING_BYTES, Fetch, Ring, Turns
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Lowering, Setting, Stage, Template, Workspace
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.schedule.kernels import Axes, Product, extent, loads_in
from graphc.symbolic import at_most, ceil_div, linear_in

_GROUPS = 2
# Lines that straddle cache lines load at half the rate, so an operand that many tiles read is aligned first.
_HALF_LINE, _FEW_READS = 32, 3
_TILES_DOWN = 8  # tiles go down this far before they move across, so that those in flight share operands
_SPARE_REGISTERS = 40  # beside the sums of a warp group that has a tile to itself


class Tiling(NamedTuple):
    rows: int
    columns: int
    take_turns: bool  # each warp group has tiles of its own; otherwise they share each tile's rows


def tiling_for(engine: type[Engine], precision: Precision) -> Tiling:
    if precision.parts > 1:
        return Tiling(128, 128 if engine.is_asynchronous else 64, take_turns=False)
    return Tiling(128, 128, take_turns=engine.is_asynchronous)


def _runs_along(value: Node, axes: Axes) -> int:
    return sum(linear_in(load["offset"], axes[-1]) == 1 for load in loads_in([value]))


def _side(kernel: Product, value: Node, own: Axes, length: int, precision: Precision) -> tuple[Operand, Box]:
    """Tensor cores read a 16-bit tile either way round, so its lines follow the operand's memory."""
    is_across = _runs_along(value, own) > _runs_along(value, kernel.inner)
    box = (
        Box(PANEL, length // PANEL, precision.parts, True)
        if is_across
        else Box(length, 1, precision.parts, False)
    )
    lines, elements = (kernel.inner, own) if is_across else (own, kernel.inner)
    other = kernel.columns if own is kernel.rows else kernel.rows
    is_reread = not at_most(extent(other), _FEW_READS * length) and not at_most(extent(elements), PANEL)
    return Operand.of(
        value, precision, kernel.batch, lines, elements, _HALF_LINE if is_reread else CHUNK
    ), box


class _Product:
    def __init__(
        self,
        template: Template,
        kernel: Product,
        engine: Engine,
        precision: Precision,
        sides: list[tuple[Operand, Box]],
    ) -> None:
        self.k, self.scope, self.kernel = template.k, template.scope, kernel
        self.engine, self.precision, self.sides = engine, precision, sides
        self.tiling = tiling_for(type(engine), precision)
        self.work_groups = template.groups
        self.down, self.across, self.steps = (
            self.k.ceil_div(self.scope.size(extent(axes)), length)
            for axes, length in (
                (kernel.rows, self.tiling.rows),
                (kernel.columns, self.tiling.columns),
                (kernel.inner, PANEL),
            )
        )
        self.sharers = 1 if self.tiling.take_turns else _GROUPS
        slot_bytes = sum(box.nbytes for _, box in sides)
        slots = (engine.local_bytes - BOOKKEEPING_BYTES - _GROUPS * epilogue.GROUP_BYTES) // slot_bytes
        self.ring = Ring(engine, slots, slot_bytes, self.sharers)
        self.k.barrier()
        matrices = [
            (operand.matrix(self.scope, space), box)
            for (operand, box), space in zip(sides, template.workspaces)
        ]
        with engine.copying(matrices, template.workspaces[-1]):
            self._copy()
        self._multiply()

    @contextmanager
    def _tiles(self, first: Value | int, stride: int) -> Iterator[tuple[Scope, Value, Value, Value]]:
        """The work-group's tiles: each one's scope, first position in the ring, row and column."""
        k, each_batch = self.k, self.down * self.across
        count = k.ceil_div(
            self.scope.size(extent(self.kernel.batch)) * each_batch - k.group, self.work_groups
        )
        with k.unrolled(first, count, stride, times=1) as visit:
            number = visit * self.work_groups + k.group
            top = number % each_batch // (_TILES_DOWN * self.across) * _TILES_DOWN
            within, height = number % each_batch - top * self.across, k.minimum(_TILES_DOWN, self.down - top)
            scope = self.scope.at_offset(self.kernel.batch, number // each_batch)
            yield (
                scope,
                visit * self.steps,
                (top + within % height) * self.tiling.rows,
                within // height * self.tiling.columns,
            )

    def _copy(self) -> None:
        with self._tiles(0, 1) as (scope, position, *corner), self.k.unrolled(0, self.steps, times=1) as step:
            fetches = [
                Fetch(
                    number,
                    operand,
                    box,
                    *((step * PANEL, first) if box.terms_are_lines else (first, step * PANEL)),
                )
                for number, ((operand, box), first) in enumerate(zip(self.sides, corner))
            ]
            self.ring.fill(position + step, scope, fetches)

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
        self, bands: list[Sums], first_band: Value | int, position: Value, turns: Turns
    ) -> None:
        k, engine = self.k, self.engine
        with turns.take(), k.unrolled(0, self.steps, times=1) as step:
            self._start_step(bands, first_band, position + step, fresh=False)
            if engine.is_asynchronous:
                engine.wait(1)
                self.ring.release(position + step - 1, when=step > 0)
            else:
                self.ring.release(position + step)
        if engine.is_asynchronous:
            engine.wait(0, *bands)
            self.ring.release(position + self.steps - 1)

    def _sum_by_steps(self, bands: list[Sums], first_band: Value | int, position: Value) -> None:
        """Tensor cores truncate as they add, so the steps' sums are added up in ordinary registers."""
        partials = [new_sums(self.k, self.tiling.columns) for _ in bands]
        with self.k.unrolled(0, self.steps, times=1) as step:
            self._start_step(partials, first_band, position + step, fresh=True)
            self.engine.wait(0, *partials)
            self.ring.release(position + step)
            for sums, partial in zip(bands, partials):
                for total, term in zip(sums, partial):
                    total.set(total.get() + term.get())

    def _multiply(self) -> None:
        engine, tiling, kernel = self.engine, self.tiling, self.kernel
        finisher, turns = (
            epilogue.Epilogue(engine, kernel.stores, kernel.rows, kernel.columns),
            Turns(engine, tiling.take_turns),
        )
        own_bands = tiling.rows // BAND // self.sharers
        first_band = 0 if tiling.take_turns else engine.group * own_bands
        with self._tiles(*((engine.group, _GROUPS) if tiling.take_turns else (0, 1))) as (
            scope,
            position,
            row,
            column,
        ):
            end_row, blocks = scope.size(extent(kernel.rows)), tiling.columns // 8
            lines = chain.from_iterable(
                finisher.lines(scope, row + (first_band + band) * BAND, column, blocks, end_row)
                for band in range(own_bands)
            )
            # What the fused work loads is on its way while the tile is summed.
            started = list(islice(lines, finisher.lines_in(_SPARE_REGISTERS * tiling.take_turns)))
            bands = [new_sums(self.k, tiling.columns) for _ in range(own_bands)]
            if self.precision.parts == 1:
                self._sum_in_place(bands, first_band, position, turns)
            else:
                self._sum_by_steps(bands, first_band, position)
            finisher.finish([total.get() for sums in bands for total in sums], lines, started)


def lower(kernel: Product, setting: Setting, engine: type[Engine]) -> Lowering | None:
    if (
        kernel.right is None
        or len(kernel.batch) > MOST_BATCH_AXES
        or not epilogue.has_vector_columns(kernel.columns)
    ):
        return None
    precision = precision_of(kernel.left, kernel.right)
    if precision is None:
        return None
    tiling, units = tiling_for(engine, precision), setting.hardware.units
    sides = [
        _side(kernel, kernel.left, kernel.rows, tiling.rows, precision),
        _side(kernel, kernel.right, kernel.columns, tiling.columns, precision),
    ]
    staging = Staging(
        kernel,
        setting,
        [operand for operand, _ in sides],
        Workspace(dtypes.uint8, units * len(sides) * MAP_BYTES),
    )

    def write(template: Template) -> None:
        _Product(template, kernel, engine(template.k, precision.dtype, _GROUPS), precision, sides)

    stage = Stage(kernel, setting, write, ptx.WARP_GROUP * (_GROUPS + 1), staging.workspaces)

    def calls(sizes: Sizes) -> list[Call]:
        batch, rows, columns = map(extent, (kernel.batch, kernel.rows, kernel.columns))
        groups = min(
            units, sizes.about(batch * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns))
        )
        return [*staging.calls(sizes), stage.over(groups)]

    return Lowering([*staging.stages, stage], calls)
