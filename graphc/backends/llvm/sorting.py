"""Sorting rows: short ones by counting, and long ones digit by digit, from the lowest.

Where only the start of the order is needed, only the keys under a bound are sorted.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, reduce
from operator import add

from graphc.backends.llvm.partitions import own_rows
from graphc.backends.llvm.template import Lowered, Template, lanes_for
from graphc.codegen import serial
from graphc.codegen.builder import Builder
from graphc.codegen.folds import folded_lanes
from graphc.codegen.loop_ir import Function, Value
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, int32, int64, uint32, uint64
from graphc.ir.structured import MOST_SELECTED
from graphc.schedule.kernels import Sort, extent
from graphc.symbolic import at_most, round_up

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


def _bound(template: Template, keys: Value, length: Value, groups: int, needed: int) -> Value:
    """At least `needed` keys are no larger, and seldom twice as many: it bounds so many groups' lowest."""
    k, lanes, counting = template.k, _lanes(template, keys.dtype), _counting(keys.dtype)
    minima, starts = template.scratch(keys.dtype, groups), range(0, groups, lanes)
    for at in starts:
        k.store(minima, at, k.load(keys, at, lanes))
    with k.loop(groups, length, groups) as first:
        for at in starts:  # a key in two groups would count twice
            with k.when(first + at + lanes <= length):
                k.store(minima, at, k.minimum(k.load(minima, at, lanes), k.load(keys, first + at, lanes)))
    vectors = [k.load(minima, at, lanes) for at in starts]
    low, high = (k.variable(folded_lanes(reduce(pick, vectors), pick)) for pick in (k.minimum, k.maximum))
    with k.repeat(low.get() < high.get()) as going:
        reach = k.bitcast(high.get() - low.get(), dtypes.unsigned(keys.dtype))
        middle = low.get() + k.bitcast(reach >> 1, keys.dtype)
        count = folded_lanes(reduce(add, (k.convert(x <= middle, counting) for x in vectors)), add)
        low.set(k.select(count < needed, middle + 1, low.get()))
        high.set(k.select(count < needed, high.get(), middle))
        going.set((low.get() < high.get()) & ((count < needed) | (count > needed + needed // 8 + 1)))
    return high.get()


def _sort_start(
    template: Template, keys: Value, order: Value, length: Value, groups: int, needed: int
) -> None:
    """It picks the keys under a bound. If they fill its room, it keeps the best and lowers the bound."""
    k, lanes, room = template.k, _lanes(template, keys.dtype), 2 * groups
    places, picked = template.scratch(int64, room + lanes), template.scratch(keys.dtype, room + lanes)
    bound = k.variable(_bound(template, keys, length, groups, needed))
    done, count = k.variable(k.index(0)), k.variable(k.index(0))
    with k.repeat(length > 0) as sorting:
        with k.repeat(length > 0) as picking:
            first = done.get()
            start = k.minimum(first, length - lanes)
            with k.each_bit(k.mask_bits(k.load(keys, start, lanes) <= bound.get()) >> first - start) as lane:
                k.store(places, count.get(), first + lane)
                k.store(picked, count.get(), k.load(keys, first + lane))
                count.set(count.get() + 1)
            done.set(first + lanes)
            picking.set((done.get() < length) & (count.get() < room))
        k.call(_rank_sort(keys.dtype, lanes), picked, order, count.get())
        with k.loop(0, needed) as at:
            k.store(order, at, k.load(places, k.load(order, at)))
        sorting.set(done.get() < length)
        with k.when(sorting.get()):
            with k.loop(0, needed) as at:
                k.store(places, at, place := k.load(order, at))
                k.store(picked, at, k.load(keys, place))
            count.set(needed)
            bound.set(k.maximum(k.load(picked, needed - 1), dtypes.limits(keys.dtype)[0] + 1) - 1)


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
        if (
            (needed := kernel.needed)
            and needed <= MOST_SELECTED
            and not at_most(extent(kernel.inner), _FEW_KEYS)
        ):
            groups = round_up(2 * needed, _lanes(template, dtype))
            with k.when(is_done := length >= max(groups, _FEW_KEYS)):
                _sort_start(template, keys, order, length, groups, needed)
        with k.when(~is_done & (length <= ranked)):
            k.call(_rank_sort(dtype, lanes), keys, order, length)
        with k.when(~is_done & (length > ranked) & (length < 2**32)):
            k.call(_radix_sort(dtype), keys, order, spare, length, template.scratch(uint32, 1 << _WIDE_DIGIT))
        if not at_most(extent(kernel.inner), 2**32 - 1):
            with k.when(length >= 2**32):
                serial.sort_row(scope, kernel, row)
    return template.finish(partition)
