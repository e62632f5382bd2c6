"""The inner routines that kernels call. They hold no fused work, so each is compiled once for all kernels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from graphc.backends.llvm.host import Host
from graphc.backends.llvm.template import LINE
from graphc.codegen.builder import Builder
from graphc.codegen.conversions import decode, in_memory
from graphc.codegen.loop_ir import Function, Value
from graphc.ir import dtypes
from graphc.ir.dtypes import DType

_UNROLL = 4
_PANELS_FOR_ONE_ROW = 4


@dataclass(frozen=True)
class Strides:
    """In elements: `a[row * a_row + step * a_step]` and `c[row * c_row + column]`."""

    a_row: int
    a_step: int
    c_row: int


class _Multiply:
    """`c = a @ b`, or `c += a @ b`, with `b` in panels. Each sum starts at 0 and goes step by step, in every
    shape of tile, so a row's bits do not depend on the rows around it."""

    def __init__(self, host: Host, stored: DType, strides: Strides, streams: bool) -> None:
        self.k = k = Builder(
            f"multiply_{stored}_{strides.a_row}_{strides.a_step}_{strides.c_row}_{streams:d}",
            native_half=host.native_half,
        )
        self._stored, self._strides, self._streams = stored, strides, streams
        self._dtype = dtypes.working(stored)
        self._width, self._lanes = host.panel_width(self._dtype), host.vector_bytes // self._dtype.itemsize
        a, b, c = (
            k.parameter(dtype, pointer=True) for dtype in (self._dtype, in_memory(stored), self._dtype)
        )
        rows, panels, self._depth, self._panel_stride, self._add = (
            k.parameter(dtypes.int64) for _ in range(5)
        )

        # A lone row has too few sums in one panel to keep the multipliers busy.
        wide = k.select(rows.equals(1), panels & -_PANELS_FOR_ONE_ROW, 0) if streams else k.index(0)
        if streams:
            with k.loop(0, wide, _PANELS_FOR_ONE_ROW) as panel:
                self._tile(
                    a,
                    k.advance(b, panel * self._panel_stride),
                    k.advance(c, panel * self._width),
                    1,
                    _PANELS_FOR_ONE_ROW,
                    None,
                )
        # The next panel is fetched a little at every step, spread evenly over all the tiles of this one.
        self._fetch_step = (
            _UNROLL * self._width + (tiles := (rows + host.tile_rows - 1) // host.tile_rows) - 1
        ) // tiles
        heights = sorted(
            {host.tile_rows, *(h for h in (8, 6, 5, 4, 3, 2, 1) if h < host.tile_rows)}, reverse=True
        )
        with k.loop(wide, panels) as panel:
            right, done = k.advance(b, panel * self._panel_stride), k.index(0)
            fetched = k.variable(self._panel_stride)
            for height in heights:
                stop = done + (rows - done) // height * height
                with k.loop(done, stop, height) as row:
                    out = k.advance(c, row * strides.c_row + panel * self._width)
                    self._tile(
                        k.advance(a, row * strides.a_row),
                        right,
                        out,
                        height,
                        1,
                        fetched.get() if streams else None,
                    )
                    fetched.set(fetched.get() + self._fetch_step * (self._depth // _UNROLL))
                done = stop

    def _multiply_add(self, *operands: Value) -> Value:
        a, b, c = self.k.matched(*operands)
        return self.k.pure("multiply_add", a, b, c) if a.dtype.kind == "f" else a * b + c

    def _tile(self, a: Value, b: Value, c: Value, height: int, panels: int, ahead: Value | None) -> None:
        k, strides = self.k, self._strides
        columns = range(0, panels * self._width, self._lanes)
        sums = [[k.variable(k.constant(0, self._dtype, self._lanes)) for _ in columns] for _ in range(height)]
        sources = [k.advance(b, self._panel_stride * panel) for panel in range(panels)]

        def multiply_add(first: Value, count: int) -> None:
            left = k.advance(a, first * strides.a_step)
            rights = [k.advance(source, first * self._width) for source in sources]
            for step in range(count):
                loaded = (
                    k.load(rights[at // self._width], step * self._width + at % self._width, self._lanes)
                    for at in columns
                )
                vectors = [decode(k, vector, self._stored) for vector in loaded]
                for row, row_sums in enumerate(sums):
                    factor = k.load(left, row * strides.a_row + step * strides.a_step)
                    for total, vector in zip(row_sums, vectors):
                        total.set(self._multiply_add(factor, vector, total.get()))

        for row in range(height * self._streams):
            for at in range(0, panels * self._width, LINE // self._dtype.itemsize):
                k.statement("prefetch", c, k.index(row * strides.c_row + at), level=1)
        unrolled, cursor = self._depth & -_UNROLL, None if ahead is None else k.variable(ahead)
        with k.loop(0, unrolled, _UNROLL) as first:
            if cursor:
                parts = max(1, self._width * self._stored.itemsize * 2 // LINE)
                for part in range(parts):
                    k.statement("prefetch", b, cursor.get() + self._fetch_step * part // parts, level=2)
                cursor.set(cursor.get() + self._fetch_step)
            multiply_add(first, _UNROLL)
        with k.loop(unrolled, self._depth) as first:
            multiply_add(first, 1)

        places = [
            (row * strides.c_row + at, total)
            for row in range(height)
            for at, total in zip(columns, sums[row])
        ]
        with k.when(self._add.differs(0)):
            for offset, total in places:
                total.set(total.get() + k.load(c, offset, self._lanes))
        for offset, total in places:
            k.store(c, offset, total.get())


@cache
def multiply(host: Host, stored: DType, strides: Strides, streams: bool) -> Function:
    """`(a, b, c, rows, panels, depth, panel stride, add)`. With `streams`, `b` and `c` come from far away."""
    return _Multiply(host, stored, strides, streams).k.function


def transpose_block(host: Host, dtype: DType) -> int:
    return min(host.vector_bytes // dtype.itemsize, 8)


@cache
def transpose(host: Host, dtype: DType) -> Function:
    """`(source, its stride, target, its stride, rows, columns)`. Both have room for whole blocks."""
    k, side = Builder(f"transpose_{dtype}"), transpose_block(host, dtype)
    source, source_stride = k.parameter(dtype, pointer=True), k.parameter(dtypes.int64)
    target, target_stride = k.parameter(dtype, pointer=True), k.parameter(dtypes.int64)
    rows, columns = k.parameter(dtypes.int64), k.parameter(dtypes.int64)
    with k.loop(0, columns, side) as column, k.loop(0, rows, side) as row:
        corner = k.advance(source, row * source_stride + column)
        block = [k.load(corner, source_stride * at, side) for at in range(side)]
        for gap in (1 << bit for bit in range(side.bit_length() - 1)):
            # Exchange the off-diagonal quarters of every square of side 2 * gap.
            upper = [side + lane - gap if lane & gap else lane for lane in range(side)]
            lower = [side + lane if lane & gap else lane + gap for lane in range(side)]
            block = [
                k.shuffle(block[at & ~gap], block[at | gap], lower if at & gap else upper)
                for at in range(side)
            ]
        corner = k.advance(target, column * target_stride + row)
        for at, vector in enumerate(block):
            k.store(corner, target_stride * at, vector)
    return k.function
