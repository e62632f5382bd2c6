"""Routines that read quantised weights. Codes are multiplied as whole numbers, and each group's sum is
then scaled: one step fewer for every weight than scaling the weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from graphc.backends.llvm.routines import STREAM_AHEAD, add_to, multiply_add
from graphc.backends.llvm.template import LINE
from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Function, Value
from graphc.ir import dtypes
from graphc.schedule.panels import DEPTH, Codes

_LINE_WORDS, _WORDS_AHEAD = LINE // 4, 4 * STREAM_AHEAD // 4


def header_of(k: Builder, codes: Codes, panel: Value, step: Value) -> Value:
    """The scales of the group that `step` is in."""
    return k.advance(panel, step // codes.group * codes.group_words)


def run_length(codes: Codes) -> int:
    """The steps of a block that share their scales."""
    return codes.group if DEPTH % codes.group == 0 else DEPTH


class _Reader:
    def __init__(self, name: str, codes: Codes) -> None:
        self.k = k = Builder(f"{name}_{codes.bits}_{codes.group}_{codes.has_zeros:d}_{codes.lanes}")
        self._codes, self._panel = codes, k.parameter(dtypes.float32, pointer=True)
        self.first, self.depth = k.parameter(dtypes.int64), k.parameter(dtypes.int64)

    def _fetch(self, pointer: Value, words: int) -> None:
        for at in range(0, words, _LINE_WORDS):
            self.k.statement("prefetch", pointer, self.k.index(_WORDS_AHEAD + at), level=1)

    @contextmanager
    def runs(self) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the block's runs: how far along each starts and stops, and its header."""
        k, length = self.k, run_length(self._codes)
        with k.loop(0, self.depth, length) as start:
            header = header_of(k, self._codes, self._panel, self.first + start)
            self._fetch(header, self._codes.header_words)
            yield start, k.minimum(start + length, self.depth), header

    def centred(self, header: Value, start: Value, step: Value) -> Iterator[Value]:
        """A row's codes less their zeros, each as if it stood at the top of a word."""
        k, codes, lanes = self.k, self._codes, self._codes.lanes
        before = ((self.first + start) // codes.group + 1) * codes.header_words
        row = k.advance(k.advance(self._panel, before + self.first * codes.row_words), step * codes.row_words)
        self._fetch(row, codes.row_words)
        row_bytes, column = k.pure("as_pointer", row, dtype=dtypes.uint8, pointer=True), 0
        for word in range(0, codes.row_words, lanes):
            for byte in range(4):
                # A load that starts early brings a byte to the top of each lane, and saves a shift.
                early = k.advance(row_bytes, 4 * word + byte - 3)
                words = k.load(k.pure("as_pointer", early, dtype=dtypes.int32, pointer=True), 0, lanes)
                for shift in reversed(range(0, 8, codes.bits)):
                    top = k.convert(words << shift & -1 << 32 - codes.bits, dtypes.float32)
                    yield top - k.load(header, codes.width + column, lanes) if codes.has_zeros else top
                    column += lanes


@cache
def multiply_row(codes: Codes) -> Function:
    """`(panel, first step, depth, a, c)`: one row by a block of a panel."""
    reader = _Reader("multiply_row_by_codes", codes)
    k, columns = reader.k, range(0, codes.width, codes.lanes)
    a, c = (k.parameter(dtypes.float32, pointer=True) for _ in range(2))
    with reader.runs() as (start, stop, header):
        sums = [k.variable(k.constant(0, dtypes.float32, codes.lanes)) for _ in columns]
        with k.loop(start, stop) as step:
            factor = k.load(a, step)
            for total, weights in zip(sums, reader.centred(header, start, step)):
                total.set(multiply_add(k, factor, weights, total.get()))
        add_to(k, c, [(0, at, total) for at, total in zip(columns, sums)], reader.first + start, header)
    return k.function


@cache
def widen(codes: Codes, width: int, stride: int) -> Function:
    """`(panel, first step, depth, target)`: as float panels of `width`, `stride` apart."""
    reader = _Reader(f"widen_codes_{width}_{stride}", codes)
    k = reader.k
    target = k.parameter(dtypes.float32, pointer=True)
    with reader.runs() as (start, stop, header), k.loop(start, stop) as step:
        for at, weights in zip(range(0, codes.width, codes.lanes), reader.centred(header, start, step)):
            k.store(k.advance(target, step * width), at // width * stride + at % width, weights)
    return k.function
