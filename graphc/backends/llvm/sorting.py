"""Sorting rows: short ones by counting, and long ones digit by digit, from the lowest.

Where only the start of the order is needed, only the keys under a bound are sorted.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache

from graphc.backends.llvm.partitions import own_rows
from graphc.backends.llvm.template import Lowered, Template, lanes_for
from graphc.codegen import serial
from graphc.codegen.builder import Builder
from graphc.codegen.folds import folded_lanes
from graphc.codegen.loop_ir import Function, Value
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, int32, int64, uint32, uint64
from graphc.schedule.kernels import Sort, extent
from graphc.symbolic import at_most

_RANKED = 6  # for each byte of a vector: a longer row of wide keys has enough elements for its buckets
_FEW_KEYS = 48  # they are sorted sooner than a bound is found
_LONG, _WIDE_DIGIT = 1 << 12, 11  # a longer row has wider digits, and so fewer passes


def _counting(keys: DType) -> DType:
    return int64 if keys.itemsize == 8 else int32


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


@cache
def _rank_sort(dtype: DType, lanes: int) -> Function:
    """`(keys, order, length)`. An element's place is the number of those that come before it."""
    k = Builder(f"rank_sort_{dtype}_{lanes}")
    keys, order, length = (
        k.parameter(dtype, pointer=True),
        k.parameter(int64, pointer=True),
        k.parameter(int64),
    )
    counting = _counting(dtype)
    with k.loop(0, length, lanes) as first:
        own_places, end = (
            k.ramp(lanes, counting) + k.convert(first, counting),
            k.minimum(first + lanes, length),
        )
        own = k.load(keys, first, lanes, mask := own_places < k.convert(length, counting))
        before = k.variable(k.constant(0, counting, lanes))
        stretches: list[tuple[Value | int, Value, Callable[[Value, Value], Value]]] = [
            (0, first, lambda key, at: key <= own),
            (first, end, lambda key, at: (key < own) | (key.equals(own) & (at < own_places))),
            (end, length, lambda key, at: key < own),
        ]
        for start, stop, comes_before in stretches:
            with k.loop(start, stop) as at:
                counts = comes_before(k.load(keys, at), k.convert(at, counting))
                before.set(before.get() + k.convert(counts, counting))
        k.store(order, k.convert(before.get(), int64), k.convert(own_places, int64), mask)
    return k.function


def _folded(
    keys: Value, length: Value, lanes: int, start: Value, add: Callable[[Value, Value], Value]
) -> Value:
    """`add` takes each lane's total and key, and gives its new total."""
    k = keys.builder
    total = k.variable(k.splat(start, lanes))
    with k.loop(0, length & -lanes, lanes) as first:
        total.set(add(total.get(), k.load(keys, first, lanes)))
    rest = k.ramp(lanes, int32) < k.convert(length & lanes - 1, int32)
    return k.select(rest, add(total.get(), k.load(keys, length & -lanes, lanes, rest)), total.get())


def _bound(keys: Value, length: Value, lanes: int, fewest: int, most: int) -> tuple[Value, Value]:
    """By bisection: a key, and how many are no larger. Only ties take that beyond `most`."""
    k, unsigned, counting = keys.builder, dtypes.unsigned(keys.dtype), _counting(keys.dtype)
    low, high = (
        k.variable(folded_lanes(_folded(keys, length, lanes, k.load(keys, 0), pick), pick))
        for pick in (k.minimum, k.maximum)
    )
    taken = k.variable(length)
    with k.repeat(low.get() < high.get()) as going:
        middle = low.get() + k.bitcast(k.bitcast(high.get() - low.get(), unsigned) >> 1, keys.dtype)
        counts = _folded(
            keys, length, lanes, k.constant(0, counting), lambda n, key: k.select(key <= middle, n + 1, n)
        )
        is_enough = (count := k.convert(folded_lanes(counts, operator.add), int64)) >= fewest
        low.set(k.select(is_enough, low.get(), middle + 1))
        high.set(k.select(is_enough, middle, high.get()))
        taken.set(k.select(is_enough, count, taken.get()))
        going.set((low.get() < high.get()) & (taken.get() > most))
    return high.get(), taken.get()


def _sort_start(
    template: Template, keys: Value, order: Value, length: Value, needed: int, room: int
) -> Value:
    """It gives whether it has done so: it does not if that would save little, or if too many keys tie."""
    k, most = template.k, needed + needed // 8 + 4
    is_done, lanes = k.variable(k.constant(False, dtypes.bool_)), _lanes(template, keys.dtype)
    places, picked = template.scratch(int64, room + 1), template.scratch(keys.dtype, room)
    with k.when((length > max(_FEW_KEYS, most * 4 // 3)) & (length < 2**31)):
        bound, taken = _bound(keys, length, lanes, needed, most)
        is_done.set(taken <= room)
        with k.when(is_done.get()):
            count = k.variable(k.index(0))
            with k.loop(0, length) as at:
                k.store(places, count.get(), at)
                count.set(count.get() + k.convert(k.load(keys, at) <= bound, int64))
            with k.loop(0, taken) as at:
                k.store(picked, at, k.load(keys, k.load(places, at)))
            with k.loop(0, length, 8) as at:
                k.store(order, k.minimum(at, length - 8), k.constant(0, int64, 8))
            k.call(_rank_sort(keys.dtype, lanes), picked, order, taken)
            with k.loop(0, needed) as at:
                k.store(order, at, k.load(places, k.load(order, at)))
    return is_done.get()


def _lanes(template: Template, dtype: DType) -> int:
    return template.host.vector_bytes // max(dtype.itemsize // 2, 2)


def lower(template: Template, kernel: Sort) -> Lowered:
    (rows, partition), k, scope = own_rows(template, kernel, 1), template.k, template.scope
    length, dtype = scope.size(extent(kernel.inner)), kernel.slots[0]
    ranked = _RANKED * template.host.vector_bytes * min(dtype.itemsize, 4) // 4
    lanes, is_done = (
        max(lanes_for(kernel.inner[-1], _lanes(template, dtype)), 2),
        k.constant(False, dtypes.bool_),
    )
    with k.loop(rows.start, rows.start + rows.count) as row:
        keys, order, spare = (k.advance(buffer, row * length) for buffer in scope.buffers)
        if kernel.needed and kernel.needed < ranked and not at_most(extent(kernel.inner), _FEW_KEYS):
            is_done = _sort_start(template, keys, order, length, kernel.needed, ranked)
        with k.when(~is_done & (length <= ranked)):
            k.call(_rank_sort(dtype, lanes), keys, order, length)
        with k.when(~is_done & (length > ranked) & (length < 2**32)):
            k.call(_radix_sort(dtype), keys, order, spare, length, template.scratch(uint32, 1 << _WIDE_DIGIT))
        if not at_most(extent(kernel.inner), 2**32 - 1):
            with k.when(length >= 2**32):
                serial.sort_row(scope, kernel, row)
    return template.finish(partition)
