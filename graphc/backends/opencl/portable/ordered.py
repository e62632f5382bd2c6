"""Scans, scatters and sorts, spread over work-items in ways that keep their order. None needs an atomic."""

from __future__ import annotations

from functools import partial

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.hardware import GROUP
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Lowering, Setting, Stage, Template, Workspace
from graphc.codegen.loop_ir import Value
from graphc.schedule.kernels import Serial, Sort, extent
from graphc.symbolic import Size, at_most, ceil_div

_SHORTEST_SEGMENT = 64
_INDICES_AHEAD = 8
_RANKED = 32  # a sort starts from runs this long


def lower_serial(kernel: Serial, setting: Setting) -> Lowering:
    return (_scatter if kernel.term is None else _scan)(kernel, setting)


def _scan(kernel: Serial, setting: Setting) -> Lowering:
    """Each work-item scans one segment of a row, on top of the totals of all that comes before it.

    A block has as many segments as a segment has terms, about the cube root of the length. So no work-item
    adds many totals: those of the earlier blocks, and those of the earlier segments of its own.
    """
    term, rows, length = kernel.term, extent(kernel.outer), extent(kernel.inner)
    assert term is not None

    def segments(sizes: Sizes) -> tuple[Size, int]:
        span = max(1 << sizes.about(length).bit_length() // 3, _SHORTEST_SEGMENT)
        return ceil_div(length, span), span

    def blocks(sizes: Sizes) -> Size:
        return ceil_div(*segments(sizes))

    def total(k: GroupBuilder, totals: Value, start: Value, stop: Value, step: Value) -> Value:
        found = k.variable(k.constant(-0.0, term.dtype))
        with k.unrolled(start, stop, step, times=8) as at:
            found.set(found.get() + k.load(totals, at))
        return found.get()

    def scan_segments(stores: bool, template: Template) -> None:
        k, scope, (of_segments, of_blocks) = template.k, template.scope, template.workspaces
        count, span, row_count = template.argument(), template.argument(), scope.size(rows)
        with template.each_item(row_count * count) as number:
            own_row, segment = number % row_count, number // row_count
            row, first = scope.at_offset(kernel.outer, own_row), segment * span
            running = k.variable(k.constant(-0.0, term.dtype))
            if stores:
                block = segment // span * row_count
                before = total(k, of_blocks, own_row, own_row + block, row_count)
                before += total(k, of_segments, own_row + block * span, number, row_count)
            with k.unrolled(first, k.minimum(first + span, scope.size(length)), times=8) as at:
                step = row.at_offset(kernel.inner, at)
                running.set(running.get() + step.value(term))
                if stores:
                    step.with_result(before + running.get()).store(kernel.stores)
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


def _scatter(kernel: Serial, setting: Setting) -> Lowering:
    """Several work-items go through a row's indices in order, each writing only the places that it owns.

    Where the indices are distinct, each is a row of its own, and has one work-item.
    """
    rows, (store,) = extent(kernel.outer), kernel.stores
    lookups = store.place.inputs[1:]
    ahead = (
        _INDICES_AHEAD
        if setting.hardware.is_gpu and not at_most(extent(kernel.inner), _SHORTEST_SEGMENT)
        else 1
    )

    def write(template: Template) -> None:
        k, owners, row_count = template.k, template.argument(), template.scope.size(rows)
        with template.each_item(row_count * owners) as number:
            row = template.scope.at_offset(kernel.outer, number % row_count)
            length = row.size(extent(kernel.inner))
            with k.unrolled(0, length, ahead, times=1) as first:
                # A compiler would not load an index before the store ahead of it, which might change it.
                steps = [
                    row.at_offset(kernel.inner, k.minimum(first + at, length - 1)) for at in range(ahead)
                ]
                targets = [
                    sum((k.convert(step.value(lookup), k.index_dtype) for lookup in lookups), k.index(0))
                    for step in steps
                ]
                for at, (step, target) in enumerate(zip(steps, targets)):
                    with k.when((target & owners - 1).equals(number // row_count) & (first + at < length)):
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
