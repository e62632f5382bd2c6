"""What every CPU kernel shares: its calling convention, its scratch memory, and loops over ranges of axes.

A kernel is `void kernel(i64* arguments, i64* bases, i64 task, i8* scratch, i64 previous)`. Its arguments are
a base number and a byte offset for each buffer, then its dims, then whatever its template chooses at launch.
`previous` is the task of this launch that last used this scratch, or -1 where none is known.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from graphc.backends.llvm.abi import KERNEL
from graphc.backends.llvm.builder import CpuBuilder
from graphc.backends.llvm.host import Host
from graphc.codegen import maths
from graphc.codegen.conversions import in_memory
from graphc.codegen.loop_ir import Function, Operand, Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.elementwise import Elementwise
from graphc.ir.node import Node
from graphc.schedule.kernels import Axes, Kernel, extent, loads_in, variables_under
from graphc.symbolic import Dim, Evaluator, Size, at_most, linear_in, nominal, round_up, variables

LINE = 64
_SHORT_ROW = 64
_STEPS_AHEAD = 8
_BYTES_AHEAD, _SHORTEST_STREAM, _L1_CACHE = 1 << 10, 1 << 12, 1 << 15
_BEYOND_L2 = 1 << 21
_GAP = 16  # elements that a stream may skip between two runs
_MOST_STREAMS = 4
_CURRENT_ROUNDING = 4


class Partition(Protocol):
    """How a kernel's work is split into tasks. It is frozen data, since the compilation cache stores it."""

    def at(self, sizes: Evaluator, threads: int) -> Sequence[int]:
        """Given the kernel's dims: the number of tasks, and then the template's own arguments."""


@dataclass(frozen=True)
class Lowered:
    function: Function
    scratch_bytes: int
    partition: Partition


def _exp_by_scalef(x: Value) -> Value:
    """With the bits of the plain function, in three quarters of its instructions."""
    k, lanes = x.builder, 16
    if x.lanes not in (lanes, 2 * lanes):
        return maths.function(k, "exp", x)

    def scaled(*operands: Value) -> Value:
        if operands[0].lanes > lanes:
            low, high = (
                scaled(*(k.shuffle(x, x, range(at, at + lanes)) for x in operands)) for at in (0, lanes)
            )
            return k.shuffle(low, high, range(2 * lanes))
        unmasked = operands[0], k.constant(-1, dtypes.int16), k.constant(_CURRENT_ROUNDING, dtypes.int32)
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        return k.pure("intrinsic", *operands, *unmasked, dtype=x.dtype, lanes=lanes, name=name)

    return scaled(*maths.exp_parts(k, x))


def _fenced_if_zero(x: Value) -> Value:
    """ARM's minimum and maximum differ from a choice only in the sign of a zero."""
    name = f"llvm.arithmetic.fence.f{8 * x.dtype.itemsize}"
    return x if x.constant else x.builder.pure("intrinsic", x, name=name)


class Template:
    def __init__(self, kernel: Kernel, host: Host) -> None:
        self.host = host
        self.k = k = CpuBuilder(KERNEL, host)
        k.zero_bytes, k.shuffles_strides, k.masks_stores = 1 << 16, True, host.has_mask_registers
        if host.has_scalef:
            k.shortcuts["exp"] = _exp_by_scalef
        if not host.is_x86:
            k.shortcuts["bound"] = _fenced_if_zero
        self._arguments, bases = (
            k.parameter(dtypes.int64, pointer=True),
            k.parameter(dtypes.int64, pointer=True),
        )
        self.task, self._scratch = k.parameter(dtypes.int64), k.parameter(dtypes.uint8, pointer=True)
        self.previous = k.parameter(dtypes.int64)
        self._numbers, self._scratch_sizes = count(), list[int]()
        buffers = [
            k.as_pointer(k.load(bases, self.argument()) + self.argument(), in_memory(dtype))
            for dtype in kernel.slots
        ]
        self.scope = Scope(k, buffers, {dim: self.argument() for dim in kernel.dims})

    def argument(self) -> Value:
        return self.k.load(self._arguments, next(self._numbers))

    def tiled_for(self, host: Host) -> Template:
        """The same kernel, arguments and scratch, for a part that has other tiles."""
        other = copy(self)
        other.host = host
        return other

    def scratch(self, dtype: DType, count: int) -> Value:
        """Memory of the running thread's own, on a cache line's boundary."""
        start = sum(self._scratch_sizes)
        self._scratch_sizes.append(round_up(count * dtype.itemsize, LINE))
        return self.k.as_pointer(self.k.advance(self._scratch, start), dtype)

    def finish(self, partition: Partition) -> Lowered:
        return Lowered(self.k.function, sum(self._scratch_sizes), partition)


@dataclass(frozen=True)
class Span:
    """`count` steps through `axes` in row-major order, from `start`."""

    axes: Axes
    start: Value
    count: Value
    whole_runs: bool = False  # it starts and stops where the last axis does
    is_aligned: bool = True  # it starts on a multiple of any lanes used


def block_of(scope: Scope, axes: Axes, total: Value, number: Value, length: Operand) -> Span:
    start = number * length
    return Span(axes, start, scope.k.minimum(length, total - start))


def all_of(scope: Scope, axes: Axes) -> Span:
    return Span(axes, scope.k.index(0), scope.size(extent(axes)), whole_runs=True)


@contextmanager
def scalar_loop(scope: Scope, span: Span) -> Iterator[tuple[Scope, Value]]:
    """A scalar loop over the span. It gives the scope, and how far along the span that is."""
    with scope.k.loop(0, span.count) as done:
        yield scope.at_offset(span.axes, span.start + done), done


def is_whole_vectors(axis: Dim, lanes: int) -> bool:
    return lanes == 1 or axis.extent % lanes == 0


def vectors(
    scope: Scope,
    axis: Dim,
    first: Value,
    count: Value,
    lanes: int,
    body: Callable[[Scope, Value], None],
    is_aligned: bool = True,
    tail: int = 0,
) -> None:
    """Run `body` on whole vectors along `axis`, and once more under a mask on what is left.

    That takes `tail` lanes, if the caller knows that they are enough.
    """
    k = scope.k
    whole = count if is_aligned and is_whole_vectors(axis, lanes) else count & -lanes
    if not (isinstance(axis.extent, int) and axis.extent < lanes):
        with k.loop(0, whole, lanes) as done:
            body(scope.along(axis, first + done, lanes), done)
    if whole is count:
        return
    lanes = tail or lanes
    with k.when(whole < count):
        body(scope.along(axis, first + whole, lanes, k.first_lanes(count - whole, lanes)), whole)


@contextmanager
def each_row(scope: Scope, rows: Span, along: Dim) -> Iterator[tuple[Scope, Value]]:
    """It gives the scope and the row's number. Working out all its indices would outlast a short row."""
    k, stop, height = scope.k, rows.start + rows.count, rows.axes[-1].extent if rows.axes[1:] else 0
    if not (isinstance(height, int) and height > 3 and at_most(along.extent, _SHORT_ROW)):
        with k.loop(rows.start, stop) as row:
            yield scope.at_offset(rows.axes, row), row
        return
    with k.loop(rows.start // height, (stop + height - 1) // height) as plane:
        inside, top = scope.at_offset(rows.axes[:-1], plane), plane * height
        with k.loop(k.maximum(rows.start - top, 0), k.minimum(stop - top, height)) as row:
            yield inside.at({rows.axes[-1]: row}), top + row


@contextmanager
def each_run(scope: Scope, span: Span) -> Iterator[tuple[Scope, Value, Value, Value]]:
    """Along the span's last axis. It gives the scope, the run's start and length, and the steps before it."""
    k, length, stop = scope.k, scope.size(span.axes[-1].extent), span.start + span.count
    runs = Span(span.axes[:-1], span.start // length, (stop + length - 1) // length - span.start // length)
    with each_row(scope, runs, span.axes[-1]) as (row, run):
        first = k.index(0) if span.whole_runs else k.maximum(span.start - run * length, 0)
        count = length if span.whole_runs else k.minimum(stop - run * length, length) - first
        before = run * length + first - span.start
        yield row, first, count, before


def vector_loop(
    scope: Scope,
    span: Span,
    lanes: int,
    body: Callable[[Scope, Value], None],
    needs: Iterable[Node] = (),
    tail: int = 0,
) -> None:
    """A vector loop over the span, in runs along its last axis. `needs` are hoisted where they can be."""
    k, (*leading, last) = scope.k, span.axes
    if not leading:
        with k.when(span.count > 0):
            scope = scope.at()
            scope.hoist(needs)
            first, count = (
                (k.index(0), scope.size(last.extent)) if span.whole_runs else (span.start, span.count)
            )
            vectors(scope, last, first, count, lanes, body, span.is_aligned, tail)
        return
    with each_run(scope, span) as (inside, first, count, before):
        inside.hoist(needs)
        vectors(
            inside,
            last,
            first,
            count,
            lanes,
            lambda lane_scope, done: body(lane_scope, before + done),
            span.is_aligned,
            tail,
        )


def prefetch_ahead(
    scope: Scope,
    roots: Sequence[Node],
    across: Dim,
    ahead: Size = _STEPS_AHEAD,
    level: int = 2,
    more_lines: int = 0,
) -> None:
    """Prefetch what `roots` load a few steps of `across` later. The hardware does not, for short runs."""
    for load in loads_in(roots):
        offset, step = load["offset"], linear_in(load["offset"], across)
        apart = linear_in(offset, scope.vector) if len(load.inputs) == 1 and scope.vector is not None else 0
        if isinstance(apart, int) and apart in (1, 2) and step is not None and step != 0:
            start = scope.size(offset + step * ahead, first_lane=True)
            line = LINE // load.dtype.itemsize
            for first in range(0, apart * scope.lanes + more_lines * line, line):
                scope.k.statement("prefetch", scope.buffers[load["slot"]], start + first, level=level)


def streams_in(host: Host, roots: Sequence[Node], axes: Axes) -> list[Node]:
    """The loads and stores that go through much memory front to back, as `axes` do; none if they are many."""

    def is_stream(place: Node) -> bool:
        run: Size = 1
        for variable in reversed(axes if len(place.inputs) == 1 else ()):
            step = linear_in(place["offset"], variable)
            if step is None or not 0 < nominal(step) <= nominal(run) + _GAP * (variable != axes[-1]):
                break
            run = step * variable.extent
        return nominal(run) * place.dtype.itemsize >= _SHORTEST_STREAM

    def is_large(place: Node) -> bool:
        moving = tuple(variables(place["offset"]).intersection(axes))
        nbytes = nominal(extent(moving)) * place.dtype.itemsize
        if host.needs_stream_prefetch:
            return nbytes >= _L1_CACHE
        is_short = at_most(axes[-1].extent, 2 * host.lanes) and not is_whole_vectors(
            axes[-1], host.lanes // 2
        )
        return nbytes >= _BEYOND_L2 and (is_short or axes[-1] in variables_under(place.inputs[0]))

    found = [place for place in loads_in(roots) if is_stream(place) and is_large(place)]
    found = list({(place["slot"], place.inputs): place for place in found}.values())
    return found if len(found) <= _MOST_STREAMS else []


def beyond_the_cache(roots: Sequence[Node], axes: Axes) -> list[Node]:
    """The loads without lookups that span more than the L2 cache."""

    def span(load: Node) -> int:
        steps = ((linear_in(load["offset"], x), x.extent) for x in axes)
        return max(abs(nominal(step * count)) if step is not None else 0 for step, count in steps)

    plain = (load for load in loads_in(roots) if len(load.inputs) == 1)
    return [load for load in plain if span(load) * load.dtype.itemsize >= _BEYOND_L2]


def prefetch_streams(scope: Scope, streams: Iterable[Node]) -> None:
    """Into the L1 cache. A vector that straddles two lines is slow unless both are already there."""
    for place in streams:
        start, size = scope.size(place["offset"], first_lane=True), place.dtype.itemsize
        # Where a guard is false, the address may be on no page, and finding that out is slow.
        start = scope.k.select(scope.k.any(scope.value(place.inputs[0])), start, 0)
        for ahead in range(_BYTES_AHEAD, _BYTES_AHEAD + scope.lanes * size, LINE):
            scope.k.statement("prefetch", scope.buffers[place["slot"]], start + ahead // size, level=1)


def lanes_for(axis: Dim, most: int) -> int:
    """No more lanes than a short fixed axis can fill."""
    return min(most, 1 << max(axis.extent - 1, 0).bit_length()) if isinstance(axis.extent, int) else most


def tail_lanes(axis: Dim, lanes: int) -> int:
    """Enough for what whole vectors leave of a fixed axis."""
    rest = axis.extent % lanes if isinstance(axis.extent, int) else 0
    return min(lanes, max(1 << (rest - 1).bit_length(), 4)) if rest else lanes


def contiguity(roots: Sequence[Node], axis: Dim) -> int:
    """How much better the accesses under `roots` go as vectors along `axis` than lane by lane."""
    strides = [linear_in(load["offset"], axis) for load in loads_in(roots)]
    return sum(1 if stride == 1 else -1 for stride in strides if stride != 0)


def cost_of(nodes: Iterable[Node]) -> int:
    """In additions."""
    return sum(node.op.cost if isinstance(node.op, Elementwise) else 1 for node in nodes)
