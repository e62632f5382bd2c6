"""The microkernels of products. They hold no fused work, so each is compiled once for all kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cache

from graphc.backends.llvm.host import Host
from graphc.backends.llvm.layouts.dots import DotProduct
from graphc.backends.llvm.layouts.panels import STREAMS
from graphc.backends.llvm.template import LINE
from graphc.codegen.builder import Builder
from graphc.codegen.conversions import decode, in_memory
from graphc.codegen.loop_ir import Function, Operand, Value, Variable
from graphc.ir import dtypes
from graphc.ir.dtypes import DType

UNROLL = 4
_FEWEST_ROWS = 4  # a last tile with fewer rows takes some from the one before

# How a right side is stored: in a dtype, or in words for a dot product, as its left side then is.
RightFormat = DType | DotProduct


@dataclass(frozen=True)
class Strides:
    """In elements: `a[row * a_row + k * a_k]` and `c[row * c_row + column]`."""

    a_row: int | None  # None where the microkernel takes it as a parameter, after `add`
    a_k: int
    c_row: int


@dataclass(frozen=True)
class Indirection:
    """`a[run * run_stride + row]` is the address of a run along K. Its length is a parameter, after `add`."""

    run_stride: int
    c_row: int


def multiply_add(k: Builder, *operands: Value) -> Value:
    a, b, c = k.matched(*operands)
    return k.pure("multiply_add", a, b, c) if a.dtype.kind == "f" else a * b + c


def dot(k: Builder, dots: DotProduct, a: Value, b: Value, total: Value) -> Value:
    """`total`, plus the products of the numbers in one word of `a` with those in each word of `b`."""
    lanes, name = b.lanes * dots.k_per_word, "llvm." + dots.instruction
    left = k.pure("bitcast", k.splat(a, b.lanes), dtype=dots.left, lanes=lanes)
    right = k.pure("bitcast", b, dtype=dots.right, lanes=lanes)
    if "pmadd" in name:  # these leave the addition to us
        return total + k.pure("intrinsic", left, right, dtype=total.dtype, lanes=total.lanes, name=name)
    return k.pure("intrinsic", total, left, right, dtype=total.dtype, lanes=total.lanes, name=name)


def _unroll_factor(host: Host, dots: DotProduct | None) -> int:
    """Of the K loop. Unrolling spills registers where LLVM regroups additions or, on Arm, hoists loads."""
    return UNROLL if host.is_x86 and not (dots and "pmadd" in dots.instruction) else 1


def _heights(host: Host) -> list[int]:
    return sorted({host.tile_rows, *(height for height in (8, 6, 5, 4, 3, 2, 1) if height < host.tile_rows)})


@contextmanager
def tiles(k: Builder, host: Host, rows: Value, start: Operand = 0) -> Iterator[tuple[Value, Value]]:
    """A loop over tiles' first rows and heights. A tile of few rows is slow, so the last two share."""
    done, full = k.variable(k.index(start)), host.tile_rows
    with k.repeat(rows > start) as going:
        first = done.get()
        left, height = rows - first, k.index(1)
        for choice in _heights(host)[1:]:
            height = k.select(left >= choice, choice, height)
        height = k.select((left > full) & (left < full + _FEWEST_ROWS), full * 2 // 3, height)
        yield first, height
        done.set(first + height)
        going.set(first + height < rows)


def rows_in_whole_tiles(k: Builder, host: Host, rows: Value) -> Value:
    """How many of `tiles`' first rows are in tiles of the full height."""
    rest = rows % host.tile_rows
    return k.maximum(
        rows - rest - k.select((rest > 0) & (rest < _FEWEST_ROWS), k.index(host.tile_rows), 0), 0
    )


class Wishes:
    """A list of addresses, from each of which a microkernel prefetches a panel's width as it goes along K.

    All at once, they would fill the queue of cache misses, and the multipliers would wait.
    """

    def __init__(self, host: Host, table: Value) -> None:
        self._host, self._k, self.table = host, table.builder, table  # the count, and then the addresses
        self._count = self._k.load(table, 0)

    def grant(self, k_index: Value) -> None:
        k, at = self._k, k_index // UNROLL
        with k.when(at < self._count):
            start = k.as_pointer(k.load(self.table, at + 1), dtypes.uint8)
            for offset in range(0, self._host.panel_bytes, LINE):
                k.statement("prefetch", start, k.index(offset), level=2)


def whole_tile(host: Host, a: Value, a_row: int, b: Value, k_size: int, wishes: Wishes) -> list[Value]:
    """The rows of a tile, left in registers, with the bits that `multiply_tile` would give them."""
    k, width, unroll = b.builder, host.panel_width(b.dtype), _unroll_factor(host, None)
    sums = [k.variable(k.constant(0, b.dtype, width)) for _ in range(host.tile_rows)]

    def accumulate(first: Value, count: int) -> None:
        for k_step in range(count):
            right = k.load(k.advance(b, first * width), k_step * width, width)
            for row, total in enumerate(sums):
                factor = k.load(k.advance(a, first), row * a_row + k_step)
                total.set(multiply_add(k, factor, right, total.get()))

    with k.loop(0, k_size & -UNROLL, UNROLL) as first:
        wishes.grant(first)
        with k.loop(0, UNROLL, unroll) as k_step:
            accumulate(first + k_step, unroll)
    accumulate(k.index(k_size & -UNROLL), k_size % UNROLL)
    return [total.get() for total in sums]


class _Microkernel:
    """`c = a @ b`, or `c += a @ b`, with `b` in panels. Each sum starts at 0 and goes along K in order, in
    every shape of tile, so a row's bits do not depend on the rows around it."""

    def __init__(
        self, name: str, host: Host, right_format: RightFormat, strides: Strides | Indirection
    ) -> None:
        self._dots = dots = right_format if isinstance(right_format, DotProduct) else None
        name = "_".join(map(str, (name, dots.instruction if dots else right_format, *astuple(strides))))
        self.k = k = Builder(name, native_half=host.native_half)
        if isinstance(right_format, DotProduct):
            self.dtype = dtypes.float32 if dtypes.is_float(right_format.left) else dtypes.int32
            left = self._stored = dtypes.uint32
        else:
            self._stored, self.dtype, left = (
                right_format,
                dtypes.working(right_format),
                dtypes.working(right_format),
            )
        self._host, self._strides = host, strides
        self._width, self._lanes = host.panel_width(self.dtype), host.vector_bytes // self.dtype.itemsize
        self._left, left = left, dtypes.int64 if isinstance(strides, Indirection) else left
        self.a, self.b, self.c = (
            k.parameter(dtype, pointer=True) for dtype in (left, in_memory(self._stored), self.dtype)
        )
        self._k_size, self._add = k.parameter(dtypes.int64), k.parameter(dtypes.int64)
        a_row = strides.a_row if isinstance(strides, Strides) else None
        self.a_row = self._run = k.parameter(dtypes.int64) if a_row is None else k.index(a_row)
        self.scales: Value | None = None  # for the columns' sums, before they are added
        self.wishes: Wishes | None = None
        self.vectors: int | None = None

    @contextmanager
    def _runs(self, a: Value, height: int) -> Iterator[tuple[list[Value], Value, Value]]:
        """A loop over the runs along K: each row's address, the run's first K index, and its length."""
        k, strides = self.k, self._strides
        if isinstance(strides, Strides):
            lefts = [k.advance(a, self.a_row * row) for row in range(height)]
            if strides.a_row is None:  # or LLVM works each out from the last, in every round
                lefts = [k.pure("opaque", left, pointer=True) for left in lefts]
            yield lefts, k.index(0), self._k_size
            return
        at = k.variable(k.index(0))
        with k.loop(0, self._k_size, self._run) as done:
            lefts = [k.as_pointer(k.load(a, at.get() + row), self._left) for row in range(height)]
            yield lefts, done, self._run
            at.set(at.get() + strides.run_stride)

    def any_height(
        self, a: Value, b: Value, c: Value, height: Value, prefetch: tuple[Value, Value] | None
    ) -> None:
        for choice in reversed(_heights(self._host)):
            with self.k.when(height.equals(choice)):
                self.multiply(a, [b], c, choice, prefetch)

    def multiply(
        self, a: Value, panels: Sequence[Value], c: Value, height: int, prefetch: tuple[Value, Value] | None
    ) -> None:
        """`prefetch` is an offset from `b` to prefetch from, and its stride in each iteration."""
        k, strides = self.k, self._strides
        columns = range(0, len(panels) * self._width, self._lanes)
        sums = [[k.variable(k.constant(0, self.dtype, self._lanes)) for _ in columns] for _ in range(height)]
        line, a_k = LINE // self._stored.itemsize, strides.a_k if isinstance(strides, Strides) else 1

        def accumulate(first: Value, count: int) -> None:
            rights = [
                k.advance(k.advance(panel, done * self._width), first * self._width) for panel in panels
            ]
            for k_step in range(count):
                loaded = (
                    k.load(rights[at // self._width], k_step * self._width + at % self._width, self._lanes)
                    for at in columns[: self.vectors]
                )
                vectors = [decode(k, vector, self._stored) for vector in loaded]
                for row, row_sums in enumerate(sums):
                    factor = k.load(k.advance(lefts[row], first * a_k), k_step * a_k)
                    for total, vector in zip(row_sums, vectors):
                        operands = factor, vector, total.get()
                        total.set(dot(k, self._dots, *operands) if self._dots else multiply_add(k, *operands))

        for row in range(height) if prefetch else ():
            for at in range(0, self._width, LINE // self.dtype.itemsize):
                k.statement("prefetch", c, k.index(row * strides.c_row + at), level=1)
        unroll = _unroll_factor(self._host, self._dots)
        cursor = k.variable(k.address_of(k.advance(panels[0], prefetch[0]))) if prefetch else None
        with self._runs(a, height) as (lefts, done, k_size):
            with k.loop(0, k_size & -UNROLL, UNROLL) as first:
                if prefetch and cursor:
                    parts = max(1, 2 * self._width // line)
                    ahead = k.as_pointer(cursor.get(), panels[0].dtype)
                    for part in range(parts):
                        k.statement("prefetch", ahead, prefetch[1] * part // parts, level=2)
                    cursor.set(k.address_of(k.advance(ahead, prefetch[1])))
                if self.wishes:
                    self.wishes.grant(done + first)
                with k.loop(0, UNROLL, unroll) as k_step:
                    accumulate(first + k_step, unroll)
            with k.loop(k_size & -UNROLL, k_size) as first:
                accumulate(first, 1)
        if self.scales is not None:
            for at, total in (place for row_sums in sums for place in zip(columns, row_sums)):
                total.set(total.get() * k.load(self.scales, at, self._lanes))
        places = {
            row * strides.c_row + at: total for row in range(height) for at, total in zip(columns, sums[row])
        }
        add_to(k, c, places, self._add)


def add_to(k: Builder, c: Value, sums: Mapping[int, Variable], add: Value) -> None:
    """Store `sums` at their offsets; with `add`, on top of what is there."""
    with k.when(add.differs(0)):
        for offset, total in sums.items():
            total.set(total.get() + k.load(c, offset, total.slot.lanes))
    for offset, total in sums.items():
        k.store(c, offset, total.get())


def streams(k: Builder, first: Value) -> list[Value]:
    """Takes two more parameters, a count of panels and their stride. The last stands in for missing ones."""
    count, stride = k.parameter(dtypes.int64), k.parameter(dtypes.int64)
    return [k.advance(first, k.minimum(panel, count - 1) * stride) for panel in range(STREAMS)]


@cache
def multiply(host: Host, dtype: DType, strides: Strides) -> Function:
    """`(a, b, c, k_size, add, rows)`, for one panel that is in the cache."""
    tile = _Microkernel("multiply", host, dtype, strides)
    k = tile.k
    with tiles(k, host, k.parameter(dtypes.int64)) as (row, height):
        a, c = k.advance(tile.a, row * tile.a_row), k.advance(tile.c, row * strides.c_row)
        tile.any_height(a, tile.b, c, height, None)
    return k.function


@cache
def multiply_tile(
    host: Host, right_format: RightFormat, strides: Strides | Indirection, vectors: int | None = None
) -> Function:
    """`(a, b, c, k_size, add, height, prefetch, its stride, wishes)`, for one of `tiles`.

    A last panel may fill only some `vectors`. The sums of the others are 0.
    """
    tile = _Microkernel(f"multiply_tile{vectors or ''}", host, right_format, strides)
    tile.vectors = vectors
    height, prefetch, stride = (tile.k.parameter(dtypes.int64) for _ in range(3))
    tile.wishes = Wishes(host, tile.k.parameter(dtypes.int64, pointer=True))
    tile.any_height(tile.a, tile.b, tile.c, height, (prefetch, stride))
    return tile.k.function


@cache
def multiply_scaled_tile(host: Host, strides: Strides | Indirection) -> Function:
    """`(a, b, c, k_size, add, height, the columns' scales)`, for one of `tiles`."""
    tile = _Microkernel("multiply_scaled_tile", host, dtypes.float32, strides)
    height, tile.scales = tile.k.parameter(dtypes.int64), tile.k.parameter(dtypes.float32, pointer=True)
    tile.any_height(tile.a, tile.b, tile.c, height, None)
    return tile.k.function


@cache
def gemv(host: Host, right_format: RightFormat) -> Function:
    """`(a, b, c, k_size, add, panels, panel stride)`: one row by up to `STREAMS` panels."""
    tile = _Microkernel("gemv", host, right_format, Strides(0, 1, 0))
    tile.multiply(tile.a, streams(tile.k, tile.b), tile.c, 1, None)
    return tile.k.function


def transpose_block(host: Host, dtype: DType) -> int:
    return min(host.vector_bytes // dtype.itemsize, 8)


def transposed(k: Builder, block: Sequence[Value]) -> list[Value]:
    """A square of vectors, transposed in registers."""
    side, block = len(block), list(block)
    for gap in (1 << bit for bit in range(side.bit_length() - 1)):
        # Exchange the off-diagonal quarters of every square of side 2 * gap.
        upper = [side + lane - gap if lane & gap else lane for lane in range(side)]
        lower = [side + lane if lane & gap else lane + gap for lane in range(side)]
        block = [
            k.shuffle(block[at & ~gap], block[at | gap], lower if at & gap else upper) for at in range(side)
        ]
    return block


@cache
def transpose(host: Host, dtype: DType) -> Function:
    """`(source, its stride, target, its stride, rows, columns)`. Both have room for whole blocks."""
    k, side = Builder(f"transpose_{dtype}"), transpose_block(host, dtype)
    source, source_stride = k.parameter(dtype, pointer=True), k.parameter(dtypes.int64)
    target, target_stride = k.parameter(dtype, pointer=True), k.parameter(dtypes.int64)
    rows, columns = k.parameter(dtypes.int64), k.parameter(dtypes.int64)
    with k.loop(0, columns, side) as column, k.loop(0, rows, side) as row:
        corner = k.advance(source, row * source_stride + column)
        block = transposed(k, [k.load(corner, source_stride * at, side) for at in range(side)])
        corner = k.advance(target, column * target_stride + row)
        for at, vector in enumerate(block):
            k.store(corner, target_stride * at, vector)
    return k.function
