"""Sorting rows: short ones by merging, and long ones digit by digit, from the lowest."""

from __future__ import annotations

from functools import cache

from graphc.backends.llvm.partitions import own_rows
from graphc.backends.llvm.template import Lowered, Template
from graphc.codegen import serial
from graphc.codegen.builder import Builder
from graphc.codegen.loop_ir import Function, Value
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, int64, uint32, uint64
from graphc.schedule.kernels import Sort, extent

_SHORTEST = 12  # for each byte of a key: a shorter row has too few elements for its buckets
_LONG, _WIDE_DIGIT = 1 << 12, 11  # a longer row has wider digits, and so fewer passes


def _by_digit(
    k: Builder, source: Value, target: Value, length: Value, counts: Value, shift: Value, bits: Value
) -> Value:
    """A stable pass. It gives whether it has moved the entries: it does not if all have one digit."""
    buckets, mask = k.index(1) << bits, k.bitcast((k.index(1) << bits) - 1, uint64)

    def bucket_of(entry: Value) -> Value:
        return k.bitcast(entry >> k.bitcast(shift, uint64) & mask, int64)

    with k.loop(0, buckets, 16) as bucket:
        k.store(counts, bucket, k.constant(0, uint32, 16))
    with k.loop(0, length) as at:
        bucket = bucket_of(k.load(source, at))
        k.store(counts, bucket, k.load(counts, bucket) + 1)
    with k.when(moves := k.convert(k.load(counts, bucket_of(k.load(source, 0))), int64) < length):
        before = k.variable(k.constant(0, uint32))
        with k.loop(0, buckets) as bucket:
            count = k.load(counts, bucket)
            k.store(counts, bucket, before.get())
            before.set(before.get() + count)
        with k.loop(0, length) as at:
            place = k.load(counts, bucket := bucket_of(entry := k.load(source, at)))
            k.store(target, k.convert(place, int64), entry)
            k.store(counts, bucket, place + 1)
            k.statement("prefetch", target, k.convert(place, int64) + 8, level=1)
    return moves


@cache
def _radix_sort(dtype: DType) -> Function:
    """`(keys, order, spare, length, counts)`. An entry has 32 bits of a key above its element's index."""
    k = Builder(f"radix_sort_{dtype}")
    keys, order, spare = (k.parameter(own, pointer=True) for own in (dtypes.unsigned(dtype), uint64, uint64))
    length, counts = k.parameter(int64), k.parameter(uint32, pointer=True)
    width, bits = 8 * dtype.itemsize, k.select(length > _LONG, k.index(_WIDE_DIGIT), 8)
    here, both = k.variable(k.address_of(order)), k.address_of(order) ^ k.address_of(spare)
    for low in range(0, width, 32):
        entries = k.as_pointer(here.get(), uint64)
        with k.loop(0, length) as at:
            index = k.load(entries, at) & 2**32 - 1 if low else k.bitcast(at, uint64)
            key = k.convert(k.load(keys, k.bitcast(index, int64)), uint64) ^ (dtype.kind == "i") << width - 1
            k.store(entries, at, key >> low << 32 | index)
        with k.loop(32, 32 + min(width, 32), bits) as shift:
            source, target = (k.as_pointer(address, uint64) for address in (here.get(), here.get() ^ both))
            moves = _by_digit(k, source, target, length, counts, shift, bits)
            here.set(k.select(moves, k.address_of(target), k.address_of(source)))
    with k.loop(0, length) as at:
        k.store(order, at, k.load(k.as_pointer(here.get(), uint64), at) & 2**32 - 1)
    return k.function


def lower(template: Template, kernel: Sort) -> Lowered:
    (rows, partition), k, scope = own_rows(template, kernel, 1), template.k, template.scope
    length, dtype = scope.size(extent(kernel.inner)), kernel.slots[0]
    suits_digits = (length >= _SHORTEST * dtype.itemsize) & (length < 2**32)
    with k.loop(rows.start, rows.start + rows.count) as row:
        with k.when(suits_digits):
            buffers = (k.advance(buffer, row * length) for buffer in scope.buffers)
            k.call(_radix_sort(dtype), *buffers, length, template.scratch(uint32, 1 << _WIDE_DIGIT))
        with k.when(~suits_digits):
            serial.sort_row(scope, kernel, row)
    return template.finish(partition)
