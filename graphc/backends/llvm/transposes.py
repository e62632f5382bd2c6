"""Elementwise kernels that read along one axis and write along another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from graphc.backends.llvm.packing import pack, pack_then_transpose, row_major
from graphc.backends.llvm.partitions import in_equal_parts, own_part
from graphc.backends.llvm.template import (
    Lowered,
    Span,
    Template,
    block_of,
    contiguity,
    cost_of,
    lanes_for,
    prefetch_ahead,
    scalar_loop,
    vector_loop,
)
from graphc.codegen.conversions import in_memory
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.schedule.axes import with_phases_last
from graphc.schedule.kernels import (
    ALWAYS,
    SHUFFLED_STRIDES,
    Axes,
    Loops,
    at_start,
    extent,
    flat_index,
    loads_in,
    variables_under,
)
from graphc.symbolic import Dim, at_most, axis, ceil_div, linear_in, nominal, substitute

_TILE = 64
_BEYOND_L3 = 1 << 23  # with its result; within the cache, prefetching costs more than it gains
_SMALL_EXPRESSION = 256  # additions, with a copy for each channel
_SHUFFLE_COST = 6  # for each further channel


def _transposed_loads(kernel: Loops) -> tuple[Dim, list[Node]] | None:
    """Loads that jump along the last axis and run along another, as a transpose's do; and that axis."""
    last = kernel.outer[-1]
    loads = [
        load
        for load in loads_in(kernel.roots)
        if not loads_in(load.inputs)
        and load.dtype.itemsize >= 2
        and linear_in(load["offset"], last) not in (0, 1)
    ]
    for across in kernel.outer[:-1]:
        transposed = [load for load in loads if linear_in(load["offset"], across) == 1]
        is_large = min(nominal(across.extent), nominal(last.extent)) >= 8
        if (
            3 * len(transposed) >= max(len(loads), 1)
            and is_large
            and all(linear_in(store.place["offset"], last) == 1 for store in kernel.stores)
        ):
            return across, transposed
    return None


def _tiled(
    template: Template,
    outside: Scope,
    kernel: Loops,
    sides: tuple[Axes, Axes],
    body: Callable[[Scope, Span, Span, Callable[[Value], None]], None],
) -> Lowered:
    """`body` takes a tile's rows and columns, which run through the two `sides`, and a call for each row."""
    counts = [axis(f"tile_{side[0]}", ceil_div(extent(side), _TILE)) for side in sides]
    tiles = (*(x for x in kernel.outer if x not in sides[0] + sides[1]), *counts)
    own, (across,) = own_part(template, tiles), sides[0]
    written, values = [store.place for store in kernel.stores], [store.value for store in kernel.stores]
    nbytes = extent(kernel.outer) * written[0].dtype.itemsize

    def prefetch(following: Scope, at: Value) -> None:
        """A row and a column of the next tile. The hardware does not foresee such short runs."""
        if at_most(nbytes, _BEYOND_L3):
            return
        top, left = (following.bound[tile] * _TILE for tile in counts)
        runs = (values, across, top, left + at), (written, sides[1][-1], top + at, left)
        with template.k.when(following.size(nbytes) > _BEYOND_L3):
            for places, lanes, down, along in runs:
                start = following.at({across: down}).at_offset(sides[1], along)
                run = start.along(lanes, start.bound[lanes], _TILE)
                prefetch_ahead(run, places, lanes, 0, level=1, more_lines=1)

    with scalar_loop(outside, own) as (scope, done):
        rows, columns = (
            block_of(scope, side, scope.size(extent(side)), scope.bound[tile], _TILE)
            for side, tile in zip(sides, counts)
        )
        body(scope, rows, columns, partial(prefetch, outside.at_offset(tiles, own.start + done + 1)))
    return template.finish(in_equal_parts(kernel, extent(tiles)))


def _in_tiles(
    template: Template, outside: Scope, kernel: Loops, across: Dim, loads: Sequence[Node]
) -> Lowered:
    k, lanes = template.k, template.host.lanes
    buffers = [row_major(template, in_memory(load.dtype), _TILE, _TILE) for load in loads]

    def transpose(scope: Scope, rows: Span, columns: Span, prefetch: Callable[[Value], None]) -> None:
        for load, buffer in zip(loads, buffers):
            pack(template, scope, load, rows, columns, buffer)
        with scalar_loop(scope, rows) as (row_scope, row):

            def finish(element: Scope, at: Value) -> None:
                for load, buffer in zip(loads, buffers):
                    element.known[load] = k.load(k.advance(buffer.data, row * buffer.stride), at, lanes)
                element.store(kernel.stores)

            vector_loop(row_scope, columns, lanes, finish)
            prefetch(row)

    return _tiled(template, outside, kernel, ((across,), kernel.outer[-1:]), transpose)


def _axis_of_sources(kernel: Loops) -> int | None:
    """Where most loads run, if it stores one dense value from several, or in short runs."""
    (store, *others), loads = kernel.stores, loads_in([store.value for store in kernel.stores])
    if others or store.place.inputs != (ALWAYS,) or store.value.dtype.itemsize < 4:
        return None
    if any(loads_in(load.inputs) for load in loads):
        return None
    for at, across in enumerate(kernel.outer[:-1]):
        after, offset = kernel.outer[at + 1 :], store.place["offset"]
        moving = [load for load in loads if not variables_under(load).isdisjoint(after)]
        is_large = min(nominal(across.extent), nominal(extent(after))) >= 16
        is_dense = offset - at_start(offset, after) == flat_index(after)
        runs = sum(linear_in(load["offset"], across) == 1 for load in moving)
        is_plain = runs == 1 and nominal(after[-1].extent) >= 16  # `_in_tiles` transposes that in registers
        if is_large and is_dense and 2 * runs > len(moving) and not is_plain:
            return at
    return None


def _computed_in_tiles(template: Template, outside: Scope, kernel: Loops, at: int) -> Lowered:
    """The value is worked out along its loads, and transposed once."""
    k, lanes, (store,) = template.k, template.host.lanes, kernel.stores
    across, after = kernel.outer[at], kernel.outer[at + 1 :]
    flat, buffer = axis("flat", extent(after)), row_major(template, store.value.dtype, _TILE, _TILE)

    def transpose(scope: Scope, rows: Span, columns: Span, prefetch: Callable[[Value], None]) -> None:
        pack_then_transpose(template, scope, store.value, rows, columns, buffer)
        with scalar_loop(scope, rows) as (row_scope, row):
            start = row_scope.size(at_start(store.place["offset"], after)) + columns.start

            def copy(element: Scope, done: Value) -> None:
                value = k.load(k.advance(buffer.data, row * buffer.stride), done, lanes)
                k.store(scope.buffers[store.place["slot"]], start + done, value, element.mask)

            vector_loop(row_scope, replace(columns, axes=(flat,)), lanes, copy)
            prefetch(row)

    return _tiled(template, outside, kernel, ((across,), after), transpose)


def _interleaves(kernel: Loops) -> bool:
    """Whether its last axis is a few channels, which are best worked out as planes and then interleaved."""
    if len(kernel.outer) < 2:
        return False
    *_, along, last = kernel.outer
    is_dense = all(
        store.place.inputs == (ALWAYS,)
        and (linear_in(store.place["offset"], along), linear_in(store.place["offset"], last))
        == (last.extent, 1)
        for store in kernel.stores
    )
    values = [store.value for store in kernel.stores]
    cost = cost_of(walk(values))
    if not is_dense or last.extent not in range(2, 8) or cost * int(last.extent) > _SMALL_EXPRESSION:
        return False
    # Channels that are read side by side too are shuffled apart, if the work on them is worth full vectors.
    can_part = nominal(along.extent) >= _TILE and all(
        x.inputs == (ALWAYS,) and linear_in(x["offset"], along) in (0, 1, *SHUFFLED_STRIDES)
        for x in loads_in(values)
    )
    is_worth_it = cost > _SHUFFLE_COST * (int(last.extent) - 3)
    return (can_part and is_worth_it) or contiguity(values, along) > contiguity(values, last)


def _interleaved(template: Template, scope: Scope, kernel: Loops) -> Lowered:
    k, (*pixels, last) = template.k, kernel.outer
    lanes = max(lanes_for(pixels[-1], template.host.lanes // 2), 2)
    channels, count = int(last.extent), extent(tuple(pixels))
    own = own_part(template, tuple(pixels))

    def write(pixel: Scope, _: Value) -> None:
        planes = [pixel.at({last: channel}) for channel in range(channels)]
        mask = None if pixel.mask is None else k.repeated_lanes(pixel.mask, channels)
        values = [k.interleaved([plane.spread(store.value) for plane in planes]) for store in kernel.stores]
        for store, value in zip(kernel.stores, values):
            target, start = (
                pixel.buffers[store.place["slot"]],
                planes[0].size(store.place["offset"], first_lane=True),
            )
            k.store(target, start, k.convert(value, target.dtype), mask)

    vector_loop(scope, own, lanes, write)
    return template.finish(in_equal_parts(kernel, count, lanes))


def _reading_forwards(kernel: Loops) -> Loops:
    """Flipped filters are transposed in tiles too, if the stores go backwards in place of the loads."""
    loads = loads_in([store.value for store in kernel.stores])
    flipped = {
        x: x.extent - 1 - x
        for x in kernel.outer[:-1]
        if loads and all(linear_in(load["offset"], x) == -1 for load in loads)
    }
    return kernel.with_formulas(partial(substitute, replacements=flipped), {}) if flipped else kernel


def lower(template: Template, scope: Scope, kernel: Loops) -> Lowered | None:
    """None if the kernel is not of this kind."""
    kernel = _reading_forwards(kernel)
    if (at := _axis_of_sources(kernel)) is not None:
        return _computed_in_tiles(template, scope, kernel, at)
    if transposed := _transposed_loads(kernel):
        return _in_tiles(template, scope, kernel, *transposed)
    kernel = with_phases_last(kernel)
    return _interleaved(template, scope, kernel) if _interleaves(kernel) else None
