"""Runs of 16 bytes that a thread takes from global memory by itself, with no tile in between."""

from __future__ import annotations

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.nvidia import ptx
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope, load_under_zero_padding
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.schedule.kernels import ALWAYS, Axes, at_start, extent, flat_index, loads_in, variables_under
from graphc.symbolic import Dim, Size, linear_in

CHUNK = 8  # 16-bit elements in 16 bytes


class Stream:
    """For loads of what is read once, which stays out of the L1 cache.

    If it `is_large`, it is also the first to leave the L2 cache, which then keeps code and activations.
    """

    def __init__(self, k: GroupBuilder, is_large: bool) -> None:
        text = f"createpolicy.fractional.L2::evict_{'first' if is_large else 'normal'}.b64 $0,1.0;"
        (self.policy,) = k.asm(text, results=[(dtypes.uint64, 1)])


def depends_on(node: Node, *axes: Dim) -> bool:
    return not variables_under(node).isdisjoint(axes)


def stride_along(offset: Size, axes: Axes) -> Size | None:
    """Of one step through all the axes together, if they lie as one."""
    step = linear_in(offset, axes[-1])
    return step if step is not None and offset - at_start(offset, axes) == step * flat_index(axes) else None


def runs_along(value: Node, axes: Axes) -> int:
    """How many of its loads do."""
    return sum(linear_in(load["offset"], axes[-1]) == 1 for load in loads_in([value]))


def has_aligned_runs(load: Node, axes: Axes) -> bool:
    """Whether every 16 bytes along the axes are one access, at any size."""
    length, offset = 16 // load.dtype.itemsize, load["offset"]
    return (
        stride_along(offset, axes) == 1
        and extent(axes) % length == 0
        and at_start(offset, axes) % length == 0
        and not any(depends_on(source, *axes) for source in load.inputs)
    )


def load_of_runs(value: Node, axes: Axes) -> Node | None:
    """The load, if `value` is one with aligned runs along `axes`. Zeros may pad it, as they do an image."""
    load = load_under_zero_padding(value)
    return load if load and any(has_aligned_runs(load, axes[at:]) for at in range(len(axes))) else None


def address_of(scope: Scope, load: Node, wanted: Value) -> tuple[Value, Value]:
    """Where the load reads, and whether it does."""
    k, guard = scope.k, load.inputs[0]
    assert isinstance(k, GroupBuilder)
    for lookup in load.inputs[1:]:
        scope.value(lookup)
    address = k.address(k.advance(scope.buffers[load["slot"]], scope.size(load["offset"])))
    return address, wanted if guard is ALWAYS else wanted & scope.value(guard)


def prefetch(scope: Scope, load: Node) -> None:
    """Start to bring the load's cache line into the L2 cache."""
    k = scope.k
    assert isinstance(k, GroupBuilder)
    k.asm("prefetch.global.L2 [$0];", address_of(scope, load, k.constant(True, dtypes.bool_))[0])


def load_words(scope: Scope, load: Node, wanted: Value, stream: Stream | None = None) -> Value:
    """Four words, or zeros."""
    k, (address, is_read) = scope.k, address_of(scope, load, wanted)
    assert isinstance(k, GroupBuilder)
    text, inputs = "ld.global.v4.b32 {$0},[$1];", [address]
    if stream:
        text = "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {$0},[$1],$2;"
        inputs.append(stream.policy)
    if is_read.constant:
        return ptx.load_four(k, text, dtypes.uint32, *inputs)
    words = k.variable(k.constant(0, dtypes.uint32, 4))
    guarded = f"{{ .reg .pred p; setp.ne.u32 p,${len(inputs) + 1},0; @p {text} }}"
    k.asm(guarded, *inputs, ptx.word(k, is_read), updates=[words], touches_memory=True)
    return words.get()


def worked_out(line: Scope, value: Node, axes: Axes, first: Value) -> Value:
    """Eight elements from `first` on, which is inside `axes`. Those beyond their end are unspecified."""
    k, last, length = line.k, axes[-1], line.size(extent(axes))
    assert isinstance(k, GroupBuilder)
    if last.extent % CHUNK == 0:
        start = line.at_offset(axes, first)
        return start.along(last, k.multiple_of(start.bound[last], CHUNK), CHUNK).spread(value)
    if len(axes) == 1:
        return line.along(last, first, CHUNK, k.ramp(CHUNK, k.index_dtype) < length - first).spread(value)
    return k.joined(
        [line.at_offset(axes, k.minimum(first + at, length - 1)).value(value) for at in range(CHUNK)]
    )


def words_of(
    line: Scope,
    value: Node,
    axes: Axes,
    first: Value,
    wanted: Value | None = None,
    stream: Stream | None = None,
) -> Value:
    """Eight 16-bit elements from `first` on, as four words. They are 0 beyond the end, or unless `wanted`."""
    k, length = line.k, line.size(extent(axes))
    assert isinstance(k, GroupBuilder)
    wanted = first < length if wanted is None else wanted & (first < length)
    if (load := load_of_runs(value, axes)) and len(load.inputs) == 1:
        if has_aligned_runs(load, axes):  # which spares taking `first` apart into the axes
            return load_words(line.at(dict.fromkeys(axes[:-1], 0) | {axes[-1]: first}), load, wanted, stream)
        return load_words(line.at_offset(axes, first), load, wanted, stream)
    words = k.variable(k.constant(0, dtypes.uint32, 4))
    with k.when(wanted):
        halves = worked_out(line, value, axes, k.multiple_of(first, CHUNK))
        if extent(axes) % CHUNK != 0:
            halves = k.select(k.ramp(CHUNK, k.index_dtype) < length - first, halves, 0)
        words.set(k.joined([ptx.word_of_pair(k, k.part(halves, at, 2)) for at in range(0, CHUNK, 2)]))
    return words.get()
