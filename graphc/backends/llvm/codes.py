"""Routines that read quantised weights. Codes are multiplied as whole numbers, and each group's sum is then
scaled: one step fewer for every weight than scaling the weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from graphc.backends.llvm.host import Host
from graphc.backends.llvm.layouts.quantized import Codes
from graphc.backends.llvm.routines import add_to, multiply_add, streams
from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Function, Value
from graphc.ir import dtypes


class _Reader:
    def __init__(self, name: str, host: Host, codes: Codes) -> None:
        self.k = k = Builder(f"{name}_{codes.bits}_{codes.group}_{codes.has_zeros:d}")
        self._codes, self.width, self.lanes = codes, host.panel_width(dtypes.float32), host.vector_bytes // 4
        self.panel = k.parameter(dtypes.float32, pointer=True)
        self.first, self.depth = k.parameter(dtypes.int64), k.parameter(dtypes.int64)

    @contextmanager
    def runs(self) -> Iterator[tuple[Value, Value]]:
        """A loop over the block's runs: how far along each starts, and where its header is in the panel."""
        with self.k.loop(0, self.depth, self._codes.run) as start:
            yield start, header_of(self._codes, self.first + start, self.width)

    @contextmanager
    def steps(self, start: Value, header: Value) -> Iterator[tuple[Value, Value, int]]:
        """A loop over a run's bytes: each one's first step, place in the panel and number of codes."""
        k, codes = self.k, self._codes
        in_a_byte, in_a_word = 8 // codes.bits, codes.steps_in_a_word
        row = k.variable(
            (header + ((self.first + start) % codes.group // in_a_word + codes.header_rows) * self.width) * 4
        )
        with k.loop(start, k.minimum(start + codes.run, self.depth), in_a_word) as step:
            with k.loop(0, 4) as byte:
                yield step + byte * in_a_byte, row.get() + byte, in_a_byte
            row.set(row.get() + self.width * 4)

    def centred(self, panel: Value, header: Value, byte: Value, column: int) -> Iterator[Value]:
        """The codes in one byte of each word, less their zeros, as if they stood at the word's top."""
        k, bits = self.k, self._codes.bits
        start = k.advance(k.as_pointer(panel, dtypes.uint8), byte)

        def words(offset: int) -> Value:
            pointer = k.as_pointer(k.advance(start, offset), dtypes.int32)
            return k.load(pointer, column, self.lanes)

        # Loads between words bring the byte to a lane's bottom or top, where one step sets a code apart.
        for code in range(8 // bits):
            is_low = bits == 4 and not code
            top = k.convert(words(0) << 28 if is_low else words(-3) & -1 << 32 - bits, dtypes.float32)
            zeros = self._codes.has_zeros
            yield top - k.load(panel, header + (self.width + column), self.lanes) if zeros else top


def header_of(codes: Codes, step: Value, width: int) -> Value:
    """Where in a panel the scales are for the group that `step` is in."""
    return step // codes.group * (codes.group_rows * width)


@cache
def multiply_row(host: Host, codes: Codes) -> Function:
    """`(panel, first step, depth, a, c, panels, panel stride)`: one row by a block of a few panels."""
    reader = _Reader("multiply_row_by_codes", host, codes)
    k = reader.k
    a, c = (k.parameter(dtypes.float32, pointer=True) for _ in range(2))
    places = [
        (panel, at) for panel in streams(k, reader.panel) for at in range(0, reader.width, reader.lanes)
    ]
    with reader.runs() as (start, header):
        sums = [k.variable(k.constant(0, dtypes.float32, reader.lanes)) for _ in places]
        with reader.steps(start, header) as (step, byte, count):
            factors = [k.load(k.advance(a, step), at) for at in range(count)]
            for total, (panel, column) in zip(sums, places):
                for factor, weights in zip(factors, reader.centred(panel, header, byte, column)):
                    total.set(multiply_add(k, factor, weights, total.get()))
        for total, (panel, column) in zip(sums, places):
            total.set(total.get() * k.load(k.advance(panel, header), column, reader.lanes))
        add_to(k, c, {at * reader.lanes: total for at, total in enumerate(sums)}, reader.first + start)
    return k.function


@cache
def widen(host: Host, codes: Codes) -> Function:
    """`(panel, first step, depth, target)`: a block of a panel as floats, not yet scaled."""
    reader = _Reader("widen_codes", host, codes)
    k, width = reader.k, reader.width
    target = k.parameter(dtypes.float32, pointer=True)
    with reader.runs() as (start, header), reader.steps(start, header) as (step, byte, _):
        for column in range(0, width, reader.lanes):
            for later, weights in enumerate(reader.centred(reader.panel, header, byte, column)):
                k.store(k.advance(target, step * width), later * width + column, weights)
    return k.function
