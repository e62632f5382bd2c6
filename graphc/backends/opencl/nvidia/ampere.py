"""From sm_80 on: threads copy tiles with cp.async, and each warp multiplies fragments with mma.sync."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.engine import (
    PANEL,
    STEP,
    Engine,
    Matrices,
    PanelCopy,
    Sums,
    Tile,
    swizzled,
)
from graphc.backends.opencl.nvidia.runs import CHUNK
from graphc.codegen.loop_ir import Value
from graphc.ir import dtypes

_CHUNKS = PANEL // CHUNK


class Ampere(Engine):
    local_bytes = 99 << 10  # what the smallest of these chips gives one work-group
    is_asynchronous = False
    barrier_wait = "test_wait"

    @property
    def arrivals(self) -> int:
        return ptx.WARP_GROUP

    def meet(self, matrices: Matrices, scratch: Value) -> None:
        self._matrices = matrices
        self.k.barrier()

    @contextmanager
    def copying(self) -> Iterator[None]:
        with self.k.when(self.group < 0):
            yield
            ptx.order(self.k, "cp.async.wait_all;")
            self.k.statement("leave")

    def _copy_panel(self, number: int, coordinates: Sequence[Value], address: Value) -> None:
        described = self._matrices[number]
        assert described is not None
        k, (matrix, box), chunk = self.k, described, self.k.item % _CHUNKS
        element = coordinates[0] + chunk * CHUNK
        nbytes = k.minimum(matrix.extents[0] - element, CHUNK) * 2
        with k.unrolled(0, box.lines, ptx.WARP_GROUP // _CHUNKS, times=2) as first:
            line = first + k.item // _CHUNKS
            place = [element, coordinates[1] + line, *coordinates[2:]]
            offset = k.convert(element, dtypes.uint64) * 2
            for at, stride in zip(place[1:], matrix.strides):
                offset += k.convert(at, dtypes.uint64) * stride
            inside = (nbytes > 0) & (place[1] < matrix.extents[1])
            target, count = (
                ptx.word(k, value) for value in (address + swizzled(line, chunk), k.select(inside, nbytes, 0))
            )
            source = matrix.address + k.select(inside, offset, 0)
            k.asm("cp.async.cg.shared.global [$0],[$1],16,$2;", target, source, count, touches_memory=True)

    def copy(self, panels: Sequence[PanelCopy], nbytes: int, barrier: Value) -> None:
        for panel in panels:
            self._copy_panel(*panel)
        self.arrive_after_own_copies(barrier)

    def _fragments(self, tile: Tile, side: Value, term: Value) -> Value:
        """Four 8 x 8 blocks. Each 8 threads name one block's corner, as a row or column and a term."""
        line, element = (term, side) if tile.box.terms_are_lines else (side, term)
        address = (
            tile.address
            + element // PANEL * tile.box.panel_bytes
            + swizzled(line + self.lane % 8, element % PANEL // CHUNK)
        )
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * tile.box.terms_are_lines}.shared.b16 {{$0}},[$1];"
        return ptx.load_four(self.k, text, dtypes.uint32, ptx.word(self.k, address))

    def multiply(self, sums: Sums, left: Tile | Value, right: Tile, step: int, fresh: bool) -> None:
        k = self.k
        odd, late = self.lane // 8 % 2 * 8, self.lane // 16 * 8
        if isinstance(left, Tile):
            left = self._fragments(left, self.warp % 4 * 16 + odd, step * STEP + late)
        for first in range(0, len(sums), 2):
            both = self._fragments(right, first * 8 + late, step * STEP + odd)
            for at, total in enumerate(sums[first : first + 2]):
                if fresh:
                    total.set(0)
                ptx.multiply_fragments(k, self.dtype, total, left, k.part(both, 2 * at, 2))
