"""Microkernels for weights in blocks, which they decode in registers.

A tile of the left side lies run by run, with a *record* for each of its rows. As floats, that is the run
itself. As bytes, it is the codes and then four words: their step, the sum of the numbers that they stand for,
and for each group the start of its integer sum, which takes the weights' zero off.

Every shape of tile does the same steps for a row, so its bits do not depend on the rows around it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import cache
from operator import add

from graphc.backends.llvm import byte_dots
from graphc.backends.llvm.host import Host
from graphc.backends.llvm.layouts.blocks import STEPS, BlockLayout
from graphc.backends.llvm.microkernels import add_to, multiply_add
from graphc.backends.llvm.template import LINE
from graphc.codegen.builder import Builder
from graphc.codegen.conversions import decode, in_memory
from graphc.codegen.loop_ir import Function, Value
from graphc.ir.dtypes import DType, float32, int8, int32, int64, uint8, uint32
from graphc.symbolic import ceil_div
from graphc.tensors.quantized import LEAST_PEAK, RUN

_STEP, _TOTAL, _STARTS = range(STEPS, STEPS + 3)
_AHEAD = 512  # bytes of each panel that are on their way
_ROUNDER = 1.5 * 2**23  # a sum with it holds the nearest integer in its last bits


def record_words(layout: BlockLayout) -> int:
    return STEPS + 4 if layout.rounds else RUN


def heights(host: Host) -> list[int]:
    return [height for height in (1, 2, 3, 4, 6, 8) if height <= byte_dots.tile_rows(host)]


def _largest_code(layout: BlockLayout) -> int:
    return max(layout.table, default=2**layout.bits - 1)


def _builder(name: str, host: Host, layout: BlockLayout) -> Builder:
    parts = (bool(part) if isinstance(part, tuple) else part for part in astuple(layout))
    return Builder("_".join(map(str, (name, *parts))), native_half=host.native_half)


def _folded(k: Builder, combine: Callable[[Value, Value], Value], x: Value, count: int) -> Value:
    """Each of `count` equal parts of the vector, as one lane."""
    while (each := x.lanes // count) > 1:
        firsts = [at for at in range(x.lanes) if at % each < each // 2]
        x = combine(k.shuffle(x, x, firsts), k.shuffle(x, x, [at + each // 2 for at in firsts]))
    return x


@cache
def pack_row(host: Host, layout: BlockLayout) -> Function:
    """`(floats, runs, first record, words from one to the next)`."""
    k = _builder("pack_row", host, layout)
    source, runs = k.parameter(float32, pointer=True), k.parameter(int64)
    target, stride = k.parameter(float32, pointer=True), k.parameter(int64)
    zero = layout.zero - byte_dots.shift_of(host, _largest_code(layout))
    with k.loop(0, runs) as run:
        x, record = k.load(source, run * RUN, RUN), k.advance(target, run * stride)
        if not layout.rounds:
            k.store(record, 0, x)
        else:
            # As integers, a NaN is the largest.
            bits = _folded(k, k.maximum, k.bitcast(x, int32) & 0x7FFFFFFF, 1)
            peak = k.maximum(LEAST_PEAK, k.bitcast(bits, float32))
            codes = k.bitcast(x * (127 / peak) + _ROUNDER, int32) - k.bitcast(
                k.constant(_ROUNDER, float32), int32
            )
            step, sums = peak / 127 + (peak - peak), _folded(k, add, codes, layout.groups_in_a_run)
            k.store(k.as_pointer(record, int8), 0, k.convert(codes, int8))
            k.store(record, _STEP, step)
            k.store(record, _TOTAL, k.convert(_folded(k, add, sums, 1), float32) * step)
            k.store(record, _STARTS, k.bitcast(sums * -zero, float32))
    return k.function


def _moved(word: Value, down: int) -> Value:
    return word >> down if down > 0 else word << -down if down else word


class _Tile:
    """`(a, height, the panels' addresses, their count, blocks, c)`: `c[panel, row, column] = a @ panel`.

    Panels take turns run by run, since several streams get far more bandwidth from memory than one does. The
    sums wait in `c`, which leaves the registers to those of one run.
    """

    def __init__(self, host: Host, layout: BlockLayout) -> None:
        self.k = k = _builder("multiply_blocks", host, layout)
        self._host, self._layout, self._lanes = host, layout, layout.width // 2
        self._columns, self._words = (0, self._lanes), record_words(layout)
        a, height = k.parameter(uint32, pointer=True), k.parameter(int64)
        panels, count, blocks = k.parameter(int64, pointer=True), k.parameter(int64), k.parameter(int64)
        c, runs = k.parameter(float32, pointer=True), layout.size // RUN
        with k.loop(0, count * height) as row:
            k.store(c, row * layout.width, k.constant(0, float32, layout.width))
        for self._height in heights(host):
            with (
                k.when(height.equals(self._height)),
                k.loop(0, blocks) as number,
                k.loop(0, runs) as self._run,
            ):
                self._records = k.advance(a, (number * runs + self._run) * (self._height * self._words))
                with k.loop(0, count) as panel:
                    self._block = k.as_pointer(k.load(panels, panel) + number * layout.block_bytes, uint8)
                    self._sums = k.advance(c, panel * (self._height * layout.width))
                    self._prefetch()
                    for group in range(layout.groups_in_a_run):
                        (self._add_bytes if layout.rounds else self._add_floats)(group)

    def _prefetch(self) -> None:
        """What the next run needs."""
        k, layout, runs = self.k, self._layout, self._layout.size // RUN
        if runs == 1:
            spans = [(k.index(_AHEAD), layout.block_bytes)]
        else:
            is_last = self._run.equals(runs - 1)
            start, run = (
                k.select(is_last, k.index(layout.block_bytes), 0),
                k.select(is_last, 0, self._run + 1),
            )
            shares = {part: nbytes * layout.width // runs for part, nbytes in layout.parts.items() if nbytes}
            spans = [
                (start + run * shares[x] + layout.start_of(x), shares[x])
                for x in ("low", "high")
                if x in shares
            ]
            header = ceil_div(layout.start_of("low"), runs)
            spans.append((self._run * header + layout.block_bytes, header))
        for first, nbytes in spans:
            for at in range(0, nbytes, LINE):
                k.statement("prefetch", k.advance(self._block, first), k.index(at), level=1)

    def _load(self, part: str, dtype: DType, for_each_run: int, number: int, column: int) -> Value:
        """One of the part's vectors for this run."""
        k, size = self.k, self._layout.width * dtype.itemsize
        start = k.advance(self._block, self._run * (for_each_run * size))
        start = k.advance(start, self._layout.start_of(part) + number * size + column * dtype.itemsize)
        return decode(k, k.load(k.as_pointer(start, in_memory(dtype)), 0, self._lanes), dtype)

    def _factor(self, part: str, group: int, column: int) -> Value:
        """A group's "scale" or "offset"."""
        layout = self._layout
        factor = self._load(part, layout.scale_dtype, 0, 0, column)
        if not layout.groups:
            return factor
        return factor * self.k.convert(
            self._load(f"group_{part}s", int8, layout.groups_in_a_run, group, column), float32
        )

    def _codes(self, step: int) -> Iterator[Value]:
        bits, table = self._layout.bits, self._layout.table
        for column in self._columns:
            if bits == 8:
                yield self._load("low", uint32, STEPS, step, column)
                continue
            codes = (
                _moved(self._load("low", uint32, STEPS // 2, step // 2, column), step % 2 * 4) & 0x0F0F0F0F
            )
            if more := bits - 4:
                high = self._load("high", uint32, more, step * more // 8, column)
                codes |= _moved(high, step * more % 8 - 4) & (2**more - 1) * 0x10101010
            yield byte_dots.looked_up(self.k, self._host, table, codes) if table else codes

    def _of_rows(self, word: int, dtype: DType = uint32) -> Iterator[Value]:
        records = self.k.as_pointer(self._records, dtype)
        return (self.k.load(records, row * self._words + word) for row in range(self._height))

    def _steps(self, group: int) -> range:
        each = STEPS // self._layout.groups_in_a_run
        return range(group * each, (group + 1) * each)

    def _add_bytes(self, group: int) -> None:
        k, layout = self.k, self._layout
        sums = [
            [k.splat(start, self._lanes) for _ in self._columns]
            for start in self._of_rows(_STARTS + group, int32)
        ]
        byte_dots.add_products(
            k, self._host, sums, self._steps(group), _largest_code(layout), self._codes, self._of_rows
        )
        scales = [self._factor("scale", group, column) for column in self._columns]
        offsets = [self._factor("offset", group, column) for column in self._columns if layout.has_offset]
        for row, (own, step, total) in enumerate(
            zip(sums, self._of_rows(_STEP, float32), self._of_rows(_TOTAL, float32))
        ):
            for at, column in enumerate(self._columns):
                so_far = k.load(self._sums, row * layout.width + column, self._lanes)
                so_far = multiply_add(k, k.convert(own[at], float32), scales[at] * step, so_far)
                k.store(
                    self._sums,
                    row * layout.width + column,
                    multiply_add(k, offsets[at], total, so_far) if offsets else so_far,
                )

    def _add_floats(self, group: int) -> None:
        k, layout, records = self.k, self._layout, self.k.as_pointer(self._records, float32)
        scales = [self._factor("scale", group, column) for column in self._columns]
        offsets = [
            self._factor("offset", group, column) if layout.has_offset else scale * -layout.zero
            for column, scale in zip(self._columns, scales)
        ]
        sums = [
            [k.variable(k.constant(0, float32, self._lanes)) for _ in scales] for _ in range(self._height)
        ]
        with k.loop(0, 4) as byte:
            for step in self._steps(group):
                codes = (
                    k.bitcast(word >> k.convert(byte * 8, uint32) & 255, int32) for word in self._codes(step)
                )
                weights = [
                    multiply_add(k, k.convert(x, float32), *affine)
                    for x, *affine in zip(codes, scales, offsets)
                ]
                for row, own in enumerate(sums):
                    factor = k.load(k.advance(records, byte), row * RUN + 4 * step)
                    for total, weight in zip(own, weights):
                        total.set(multiply_add(k, factor, weight, total.get()))
        places = {
            row * layout.width + at: x for row, own in enumerate(sums) for at, x in zip(self._columns, own)
        }
        add_to(k, self._sums, places, k.index(1))


@cache
def multiply_tile(host: Host, layout: BlockLayout) -> Function:
    return _Tile(host, layout).k.function
