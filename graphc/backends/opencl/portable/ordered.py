"""Scans, scatters and sorts, spread over work-items in ways that keep their order. None needs an atomic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.hardware import GROUP
from graphc.backends.opencl.portable import elementwise
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Lowering, Setting, Stage, Template, Workspace
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.schedule.kernels import Serial, Sort, Store, extent, loads_in
from graphc.symbolic import Size, at_most, ceil_div

_SHORTEST_SEGMENT = 64
_SCANNED, _BATCH = 32, 8  # indices that are looked at together, and written together
_RANKED = 32  # a sort starts from runs this long


def lower_serial(kernel: Serial, setting: Setting) -> Lowering:
    if kernel.term is not None:
        return _scan(kernel, setting)
    if extent(kernel.inner) == 1:  # as where the indices are distinct, so there is no order to keep
        return elementwise.lower(kernel, setting)
    return _scatter(kernel, setting)


def _scan(kernel: Serial, setting: Setting) -> Lowering:
    """Each work-item scans one segment of a row, on top of the totals of all that comes before it.

    A block has as many segments as a segment has terms, about the cube root of the length. So no work-item
    adds many totals: those of the earlier blocks, and those of the earlier segments of its own.
    """
    term, rows, length = kernel.term, extent(kernel.outer), extent(kernel.inner)
    assert term is not None
    identity, combine = kernel.start(term.dtype), kernel.reduce.combine.emit

    def segments(sizes: Sizes) -> tuple[Size, int]:
        span = max(1 << sizes.about(length).bit_length() // 3, _SHORTEST_SEGMENT)
        return ceil_div(length, span), span

    def blocks(sizes: Sizes) -> Size:
        return ceil_div(*segments(sizes))

    def total(k: GroupBuilder, totals: Value, start: Value, stop: Value, step: Value) -> Value:
        found = k.variable(k.constant(identity, term.dtype))
        with k.unrolled(start, stop, step, times=8) as at:
            found.set(combine(k, found.get(), k.load(totals, at)))
        return found.get()

    def scan_segments(stores: bool, template: Template) -> None:
        k, scope, (of_segments, of_blocks) = template.k, template.scope, template.workspaces
        count, span, row_count = template.argument(), template.argument(), scope.size(rows)
        with template.each_item(row_count * count) as number:
            own_row, segment = number % row_count, number // row_count
            row, first = scope.at_offset(kernel.outer, own_row), segment * span
            running = k.variable(k.constant(identity, term.dtype))
            if stores:
                block = segment // span * row_count
                before = total(k, of_blocks, own_row, own_row + block, row_count)
                before = combine(k, before, total(k, of_segments, own_row + block * span, number, row_count))
            with k.unrolled(first, k.minimum(first + span, scope.size(length)), times=8) as at:
                step = row.at_offset(kernel.inner, at)
                running.set(combine(k, running.get(), step.value(term)))
                if stores:
                    step.with_result(combine(k, before, running.get())).store(kernel.stores)
            if not stores:
                k.store(of_segments, number, running.get())

    def add_blocks(template: Template) -> None:
        """All but each row's last, which may be short, and which nothing comes after."""
        k, (of_segments, of_blocks) = template.k, template.workspaces
        count, span, row_count = template.argument(), template.argument(), template.scope.size(rows)
        with template.each_item(row_count * count) as number:
            first = number % row_count + number // row_count * span * row_count
            k.store(of_blocks, number, total(k, of_segments, first, first + span * row_count, row_count))

    workspaces = [
        Workspace(term.dtype, lambda sizes: rows * segments(sizes)[0]),
        Workspace(term.dtype, lambda sizes: rows * blocks(sizes)),
    ]
    first, second, last = (
        Stage(kernel, setting, write, workspaces=workspaces)
        for write in (partial(scan_segments, False), add_blocks, partial(scan_segments, True))
    )

    def calls(sizes: Sizes) -> list[Call]:
        (count, span), whole = segments(sizes), blocks(sizes) - 1
        groups = ceil_div(rows * count, GROUP)
        found = [first.over(groups, count, span)] if sizes.exceeds(count, 1) else []
        if sizes.exceeds(whole, 0):
            found.append(second.over(ceil_div(rows * whole, GROUP), whole, span))
        return [*found, last.over(groups, count, span)]

    earlier = [(first, _SHORTEST_SEGMENT), (second, _SHORTEST_SEGMENT**2)]
    return Lowering([*(stage for stage, spared in earlier if not at_most(length, spared)), last], calls)


def _write_batch(k: GroupBuilder, store: Store, steps: Sequence[tuple[Scope, Value]]) -> None:
    """Those of the steps that are real. All load first, so each takes over what an earlier one writes."""
    place, loads = store.place, loads_in([store.value])
    for step, _ in steps:
        for node in (*place.inputs, *loads):
            step.value(node)
    written: list[tuple[Value, Value, Value]] = []
    for step, is_real in steps:
        offset = step.size(place["offset"])
        for earlier, value, happens in written if place in loads else ():
            step.known[place] = k.select(happens & earlier.equals(offset), value, step.known[place])
        written.append((offset, step.value(store.value), step.value(place.inputs[0])))
        with k.when(is_real):
            step.at().store([store])


def _scatter_in_batches(
    k: GroupBuilder, kernel: Serial, row: Scope, is_own: Callable[[Scope], Value]
) -> None:
    """A work-item queues its own indices, or a frequent one would wait for memory each time it comes up."""
    length, queue, count = (
        row.size(extent(kernel.inner)),
        k.private(k.index_dtype, _SCANNED + _BATCH),
        k.variable(k.index(0)),
    )
    with k.unrolled(0, length, _SCANNED, times=1) as first:
        positions = [k.minimum(first + at, length - 1) for at in range(_SCANNED)]
        for at, found in enumerate([is_own(row.at_offset(kernel.inner, x)) for x in positions]):
            with k.when(found & (first + at < length)):
                k.store(queue, count.get(), first + at)
                count.set(count.get() + 1)
        queued = count.get()
        with k.when((queued >= _BATCH) | (first + _SCANNED >= length)):
            with k.unrolled(0, queued, _BATCH, times=1) as start:
                taken = (k.load(queue, k.minimum(start + at, queued - 1)) for at in range(_BATCH))
                steps = [(row.at_offset(kernel.inner, x), start + at < queued) for at, x in enumerate(taken)]
                _write_batch(k, kernel.stores[0], steps)
            count.set(0)


def _scatter(kernel: Serial, setting: Setting) -> Lowering:
    """Several work-items go through a row's indices in order, each writing only the places that it owns."""
    rows, (store,) = extent(kernel.outer), kernel.stores
    lookups = store.place.inputs[1:]
    is_long = setting.hardware.is_gpu and not at_most(extent(kernel.inner), _SHORTEST_SEGMENT)

    def write(template: Template) -> None:
        k, owners, row_count = template.k, template.argument(), template.scope.size(rows)
        with template.each_item(row_count * owners) as number:
            row = template.scope.at_offset(kernel.outer, number % row_count)

            def is_own(step: Scope) -> Value:
                target = sum((k.convert(step.value(x), k.index_dtype) for x in lookups), k.index(0))
                return (target & owners - 1).equals(number // row_count)

            if is_long:
                return _scatter_in_batches(k, kernel, row, is_own)
            with k.unrolled(0, row.size(extent(kernel.inner)), times=1) as at:
                step = row.at_offset(kernel.inner, at)
                with k.when(is_own(step)):
                    step.at().store(kernel.stores)

    stage = Stage(kernel, setting, write)

    def calls(sizes: Sizes) -> list[Call]:
        worthwhile = min(
            setting.hardware.busy_items // 4 // max(sizes.about(rows), 1),
            sizes.about(extent(kernel.inner)) // 4,
        )
        count = 1 << worthwhile.bit_length() - 1 if worthwhile and lookups else 1
        return [stage.over(ceil_div(rows * count, GROUP), count)]

    return Lowering([stage], calls)


def _rank_runs(kernel: Sort, template: Template) -> None:
    """Each element counts those of its run that go before it."""
    k, (keys, order, _), length = (
        template.k,
        template.scope.buffers,
        template.scope.size(extent(kernel.inner)),
    )
    with template.each_item(extent(kernel.outer + kernel.inner)) as number:
        at, key = number % length, k.load(keys, number)
        first = at & -_RANKED
        rank = k.variable(first)
        with k.loop(first, k.minimum(first + _RANKED, length)) as other:
            rival = k.load(keys, number - at + other)
            rank.set(rank.get() + k.convert(k.select(other < at, rival <= key, rival < key), k.index_dtype))
        k.store(order, number - at + rank.get(), k.convert(at, order.dtype))


def _merge_runs(kernel: Sort, slots: tuple[int, int], template: Template) -> None:
    """Each element finds, by bisection, how many of the neighbouring run go before it."""
    k, width, length = template.k, template.argument(), template.scope.size(extent(kernel.inner))
    with template.each_item(extent(kernel.outer + kernel.inner)) as number:
        at = number % length
        keys, source, target = (k.advance(template.scope.buffers[slot], number - at) for slot in (0, *slots))

        def key_at(position: Value) -> Value:
            return k.load(keys, k.convert(k.load(source, position), k.index_dtype))

        key, own = key_at(at), at & -width
        other = k.minimum(own ^ width, length)
        low, high = k.variable(other), k.variable(other + k.minimum(width, length - other))
        with k.repeat(low.get() < high.get()) as going:
            middle = (low.get() + high.get()) // 2
            rival = key_at(middle)
            goes_before = k.select(other < own, rival <= key, rival < key)
            low.set(k.select(goes_before, middle + 1, low.get()))
            high.set(k.select(goes_before, high.get(), middle))
            going.set(low.get() < high.get())
        k.store(target, (at & ~width) + low.get() - other, k.load(source, at))


def lower_sort(kernel: Sort, setting: Setting) -> Lowering:
    """A merge sort, with a work-item for each element. Passes come in pairs, to end in the order's slot."""
    first, length = Stage(kernel, setting, partial(_rank_runs, kernel)), extent(kernel.inner)
    merges = (
        []
        if at_most(length, _RANKED)
        else [Stage(kernel, setting, partial(_merge_runs, kernel, slots)) for slots in ((1, 2), (2, 1))]
    )

    def calls(sizes: Sizes) -> list[Call]:
        groups, width = ceil_div(extent(kernel.outer + kernel.inner), GROUP), _RANKED
        passes = [first.over(groups)]
        while sizes.exceeds(length, width):
            passes += [merges[0].over(groups, width), merges[1].over(groups, 2 * width)]
            width *= 4
        return passes

    return Lowering([first, *merges], calls)
