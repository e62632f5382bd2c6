"""Microkernels for quantized weights. They multiply by the integer codes and then scale each group's sum,
which takes one instruction fewer for each weight than scaling the weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from graphc.backends.llvm.host import Host
from graphc.backends.llvm.layouts.quantized import QuantizedLayout
from graphc.backends.llvm.microkernels import add_to, multiply_add, streams
from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Function, Value
from graphc.ir import dtypes


class _CodeReader:
    def __init__(self, name: str, host: Host, layout: QuantizedLayout) -> None:
        self.k = k = Builder(f"{name}_{layout.bits}_{layout.group}_{layout.has_zeros:d}")
        self._layout, self.width, self.lanes = (
            layout,
            host.panel_width(dtypes.float32),
            host.vector_bytes // 4,
        )
        self.panel = k.parameter(dtypes.float32, pointer=True)
        self.first, self.k_size = k.parameter(dtypes.int64), k.parameter(dtypes.int64)

    @contextmanager
    def runs(self) -> Iterator[tuple[Value, Value]]:
        """A loop over the K block's runs that share a scale: each one's start, and its header's offset."""
        with self.k.loop(0, self.k_size, self._layout.run) as start:
            yield start, header_of(self._layout, self.first + start, self.width)

    @contextmanager
    def each_byte(self, start: Value, header: Value) -> Iterator[tuple[Value, Value, int]]:
        """A loop over a run's bytes: each one's first K index, offset in the panel and number of codes."""
        k, layout = self.k, self._layout
        per_byte, per_word = 8 // layout.bits, layout.k_per_word
        row = k.variable(
            (header + ((self.first + start) % layout.group // per_word + layout.header_rows) * self.width) * 4
        )
        with k.loop(start, k.minimum(start + layout.run, self.k_size), per_word) as k_step:
            with k.loop(0, 4) as byte:
                yield k_step + byte * per_byte, row.get() + byte, per_byte
            row.set(row.get() + self.width * 4)

    def centred(self, panel: Value, header: Value, byte: Value, column: int) -> Iterator[Value]:
        """The codes in one byte of each word, less their zero points, as if in the word's high bits."""
        k, bits = self.k, self._layout.bits
        start = k.advance(k.as_pointer(panel, dtypes.uint8), byte)

        def words(offset: int) -> Value:
            pointer = k.as_pointer(k.advance(start, offset), dtypes.int32)
            return k.load(pointer, column, self.lanes)

        # An unaligned load puts the byte at one end of a lane, so that one shift or mask extracts a code.
        for code in range(8 // bits):
            is_low = bits == 4 and not code
            top = k.convert(words(0) << 28 if is_low else words(-3) & -1 << 32 - bits, dtypes.float32)
            zeros = self._layout.has_zeros
            yield top - k.load(panel, header + (self.width + column), self.lanes) if zeros else top


def header_of(layout: QuantizedLayout, k_step: Value, width: int) -> Value:
    """Where in a panel the scales are for the group that `k_step` is in."""
    return k_step // layout.group * (layout.group_rows * width)


@cache
def gemv(host: Host, layout: QuantizedLayout) -> Function:
    """`(panel, first_k, k_size, a, c, panels, panel_stride)`: one row by a K block of a few panels."""
    reader = _CodeReader("quantized_gemv", host, layout)
    k = reader.k
    a, c = (k.parameter(dtypes.float32, pointer=True) for _ in range(2))
    places = [
        (panel, at) for panel in streams(k, reader.panel) for at in range(0, reader.width, reader.lanes)
    ]
    with reader.runs() as (start, header):
        sums = [k.variable(k.constant(0, dtypes.float32, reader.lanes)) for _ in places]
        with reader.each_byte(start, header) as (k_step, byte, count):
            factors = [k.load(k.advance(a, k_step), at) for at in range(count)]
            for total, (panel, column) in zip(sums, places):
                for factor, weights in zip(factors, reader.centred(panel, header, byte, column)):
                    total.set(multiply_add(k, factor, weights, total.get()))
        for total, (panel, column) in zip(sums, places):
            total.set(total.get() * k.load(k.advance(panel, header), column, reader.lanes))
        add_to(k, c, {at * reader.lanes: total for at, total in enumerate(sums)}, reader.first + start)
    return k.function


@cache
def widen(host: Host, layout: QuantizedLayout) -> Function:
    """`(panel, first_k, k_size, target)`: a K block of a panel as floats, not yet scaled."""
    reader = _CodeReader("widen_codes", host, layout)
    k, width = reader.k, reader.width
    target = k.parameter(dtypes.float32, pointer=True)
    with reader.runs() as (start, header), reader.each_byte(start, header) as (k_step, byte, _):
        for column in range(0, width, reader.lanes):
            for later, weights in enumerate(reader.centred(reader.panel, header, byte, column)):
                k.store(k.advance(target, k_step * width), later * width + column, weights)
    return k.function
