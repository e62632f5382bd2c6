"""Microkernels for weights in blocks, which they decode in registers.

A tile of the left side lies run by run, with a *record* for each of its rows. As floats, that is the run
itself. As bytes, it is the codes and then four words: their step, the sum of the numbers that they stand for,
and for each group the start of its integer sum, which takes the weights' zero off.

Every shape of tile does the same steps for a row, so its bits do not depend on the rows around it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from functools import cache, partial
from operator import add

from graphc.backends.llvm import byte_dots
from graphc.backends.llvm.host import Host
from graphc.backends.llvm.layouts.blocks import VECTORS, BlockLayout
from graphc.backends.llvm.microkernels import multiply_add
from graphc.backends.llvm.template import LINE
from graphc.codegen.builder import Builder
from graphc.codegen.conversions import decode, in_memory
from graphc.codegen.loop_ir import Function, Operand, Value, Variable
from graphc.ir.dtypes import DType, float32, int8, int32, int64, uint8, uint32
from graphc.tensors.quantized import LEAST_PEAK, RUN

_STEP, _TOTAL, _STARTS = range(VECTORS, VECTORS + 3)
_AHEAD = 4096  # bytes of weights that are on their way
_CHAINS = 6  # rows whose dot products take turns, since each waits for the one before
_ROUNDER = 1.5 * 2**23  # a sum with it holds the nearest integer in its last bits


def record_words(layout: BlockLayout) -> int:
    return VECTORS + 4 if layout.rounds else RUN


def heights(host: Host) -> list[int]:
    return [height for height in (1, 2, 3, 4, 6, 8, 12) if height <= byte_dots.tile_rows(host)]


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


class _Tile:
    """`(a, panel, blocks, c, height)`: `c[row, lane] = a @ panel`."""

    def __init__(self, host: Host, layout: BlockLayout) -> None:
        self.k = k = _builder("multiply_blocks", host, layout)
        self._host, self._layout, self._lanes = host, layout, layout.lanes
        self._a, self._panel = k.parameter(uint32, pointer=True), k.parameter(uint8, pointer=True)
        self._blocks, c, height = k.parameter(int64), k.parameter(float32, pointer=True), k.parameter(int64)
        for choice in heights(host):
            with k.when(height.equals(choice)):
                totals = [k.variable(k.constant(0, float32, self._lanes)) for _ in range(choice)]
                self._multiply(totals)
                for row, total in enumerate(totals):
                    k.store(c, row * self._lanes, total.get())

    def _load(self, block: Value, part: str, dtype: DType, first: Operand = 0, later: int = 0) -> Value:
        """The part's vector number `first + later`."""
        k, size = self.k, self._lanes * dtype.itemsize
        start = k.advance(k.advance(block, first * size), self._layout.start_of(part) + later * size)
        return decode(k, k.load(k.as_pointer(start, in_memory(dtype)), 0, self._lanes), dtype)

    def _codes(self, block: Value, run: Value) -> list[Value]:
        bits, table = self._layout.bits, self._layout.table
        if bits == 8:
            return [self._load(block, "low", uint32, run * VECTORS, at) for at in range(VECTORS)]
        lows = [self._load(block, "low", uint32, run * (VECTORS // 2), at) for at in range(VECTORS // 2)]
        codes = [
            word >> shift & 0x0F0F0F0F if shift else word & 0x0F0F0F0F for shift in (0, 4) for word in lows
        ]
        if more := bits - 4:
            highs = [self._load(block, "high", uint32, run * more, at) for at in range(more)]
            for at in range(VECTORS):
                word, shift = highs[at * more // 8], at * more % 8 - 4
                moved = word >> shift if shift > 0 else word << -shift if shift else word
                codes[at] |= moved & (2**more - 1) * 0x10101010
        return [byte_dots.looked_up(self.k, self._host, table, x) for x in codes] if table else codes

    @contextmanager
    def _runs(self, height: int) -> Iterator[tuple[Value, Value, Value, dict[str, Value]]]:
        """A loop over the runs: each one's records, its block, its number in that, and the block's factors."""
        k, layout = self.k, self._layout
        runs, words = layout.size // RUN, height * record_words(layout)
        share = -(-layout.block_bytes // runs)
        with k.loop(0, self._blocks) as number:
            block = k.advance(self._panel, number * layout.block_bytes)
            parts = ["scale", "offset"][: 1 + layout.has_offset]
            factors = {part: self._load(block, part, layout.scale_dtype) for part in parts}
            with k.loop(0, runs) as run:
                for at in range(0, share, LINE):
                    k.statement("prefetch", k.advance(block, run * share), k.index(_AHEAD + at), level=2)
                yield k.advance(k.advance(self._a, number * (runs * words)), run * words), block, run, factors

    def _multiply(self, totals: Sequence[Variable]) -> None:
        k, layout = self.k, self._layout
        count, each = layout.groups_in_a_run, VECTORS // layout.groups_in_a_run
        with self._runs(len(totals)) as (records, block, run, of_block):
            codes = self._codes(block, run)
            for group in range(count):
                factors = dict(of_block)
                for part in factors if layout.groups else ():
                    factors[part] *= k.convert(
                        self._load(block, f"group_{part}s", int8, run * count, group), float32
                    )
                add_group = self._add_bytes if layout.rounds else self._add_floats
                add_group(totals, records, group, codes[group * each :][:each], **factors)

    def _add_bytes(
        self,
        totals: Sequence[Variable],
        records: Value,
        group: int,
        codes: Sequence[Value],
        scale: Value,
        offset: Value | None = None,
    ) -> None:
        k, words, largest = self.k, record_words(self._layout), _largest_code(self._layout)

        def load(row: int, first: int, at: int = 0, dtype: DType = uint32) -> Value:
            return k.load(k.as_pointer(records, dtype), row * words + first + at)

        for first in range(0, len(totals), _CHAINS):
            rows = range(len(totals))[first : first + _CHAINS]
            starts = [
                (partial(load, row, group * len(codes)), load(row, _STARTS, group, int32)) for row in rows
            ]
            for row, sums in zip(rows, byte_dots.sums(k, self._host, codes, largest, starts)):
                factor = scale * load(row, _STEP, dtype=float32)
                total = multiply_add(k, k.convert(sums, float32), factor, totals[row].get())
                if offset is not None:
                    total = multiply_add(k, offset, load(row, _TOTAL, dtype=float32), total)
                totals[row].set(total)

    def _add_floats(
        self,
        totals: Sequence[Variable],
        records: Value,
        group: int,
        codes: Sequence[Value],
        scale: Value,
        offset: Value | None = None,
    ) -> None:
        k, floats = self.k, self.k.as_pointer(records, float32)
        offset = scale * -self._layout.zero if offset is None else offset
        with k.loop(0, 4) as byte:
            for at, word in enumerate(codes, group * len(codes)):
                code = k.bitcast(word >> k.convert(byte * 8, uint32) & 255, int32)
                weights = multiply_add(k, k.convert(code, float32), scale, offset)
                for row, total in enumerate(totals):
                    factor = k.load(k.advance(floats, byte), row * RUN + 4 * at)
                    total.set(multiply_add(k, factor, weights, total.get()))


@cache
def multiply_tile(host: Host, layout: BlockLayout) -> Function:
    return _Tile(host, layout).k.function
