"""Fourier transforms. A task takes whole rows, and all of them use its first row's room, which stays cached.

Passes hold no fused work and take the length as an argument, so all kernels share them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import accumulate, repeat
from operator import mul

from graphc.backends.llvm.microkernels import transposed
from graphc.backends.llvm.partitions import own_rows
from graphc.backends.llvm.template import Lowered, Template, all_of, lanes_for, scalar_loop, vector_loop
from graphc.codegen.builder import Builder
from graphc.codegen.fourier import Number, Pass, Planes, planes_of, radices_for
from graphc.codegen.loop_ir import Function, Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.schedule.kernels import Fourier

_WIDTHS = (8, 4, 1)


def _covering(count: Value, lanes: int, body: Callable[[Value], None]) -> None:
    """The last vector may overlap the one before it, since a pass never writes what it reads."""
    k = count.builder
    with k.loop(0, count, lanes) as at:
        body(k.minimum(at, count - lanes))


def _first_steps(own: Pass, radix: int, at: Value) -> None:
    """With a stride of 1, lanes take neighbouring butterflies, and their results are transposed."""
    k, (first, *others) = at.builder, own.butterfly_at(radix, at, radix)
    results = [first, *map(mul, others, accumulate(repeat(own.roots.load(at, radix), radix - 1), mul))]
    parts = transposed(k, [x.real for x in results]), transposed(k, [x.imag for x in results])
    for row, number in enumerate(map(Number, *parts)):
        own.target.store((at + row) * radix, number)


def _runs(own: Pass, radix: int | None, lanes: int) -> None:
    k, length = own.stride.builder, own.roots.pitch
    with k.loop(0, length // (radix or 1), own.stride) as run:
        if radix is None:
            _covering(own.stride, lanes, lambda within: own.last_step(run, within, lanes))
        else:
            twiddles = own.twiddles(radix, run)
            _covering(own.stride, lanes, lambda within: own.step(twiddles, run, within, lanes))


@cache
def _pass(radix: int | None, dtype: DType) -> Function:
    """`(source, target, roots, pitch, length, stride)`. Without a radix, the last pass."""
    k = Builder(f"fourier_{radix or 'last'}_{dtype}")
    source, target, roots = (k.parameter(dtype, pointer=True) for _ in range(3))
    pitch, length, stride = (k.parameter(dtypes.int64) for _ in range(3))
    own = Pass(Planes(source, pitch), Planes(target, pitch), Planes(roots, length), stride)
    is_open = k.constant(True, dtypes.bool_)
    if radix in (4, 8):
        with k.when(is_first := stride.equals(1) & (length >= radix * radix)):
            _covering(length // radix, radix, lambda at: _first_steps(own, radix, at))
        is_open = is_first.equals(False)
    for lanes in _WIDTHS:
        with k.when(is_open & (stride >= lanes)):
            _runs(own, radix, lanes)
        is_open &= stride < lanes
    return k.function


def lower(template: Template, kernel: Fourier) -> Lowered:
    k, scope, (along,) = template.k, template.scope, kernel.inner
    rows, partition = own_rows(template, kernel, 1)
    length, lanes, dtype = scope.size(along.extent), lanes_for(along, _WIDTHS[0]), kernel.real.dtype
    radices, has_last = radices_for(along.extent)
    with k.when(length > 0), scalar_loop(scope, rows) as (row, _):
        side, stride = k.variable(k.index(0)), k.variable(k.index(1))

        def planes(other: int = 0) -> Planes:
            return planes_of(scope, kernel, rows.start, side.get() ^ other)

        def run(radix: int | None) -> None:
            (source, pitch), target = planes(), planes(1).pointer
            k.call(_pass(radix, dtype), source, target, scope.buffers[1], pitch, length, stride.get())
            side.set(side.get() ^ 1)

        def fill(element: Scope, at: Value) -> None:
            """A last, partial vector fits in the pitch."""
            first.store(at, Number(element.spread(kernel.real), element.spread(kernel.imag)))

        def finish(element: Scope, at: Value) -> None:
            result = last.load(at, lanes)
            element.with_result(result.real, imag=result.imag).store(kernel.stores)

        first = planes()
        vector_loop(row, all_of(row, kernel.inner), lanes, fill, [kernel.real, kernel.imag])
        for radix in radices:
            with k.repeat((length // stride.get() % radix).equals(0)) as going:
                run(radix)
                stride.set(stride.get() * radix)
                going.set((length // stride.get() % radix).equals(0))
        if has_last:
            with k.when(stride.get() < length):
                run(None)
        last = planes()
        vector_loop(row, all_of(row, kernel.inner), lanes, finish)
    return template.finish(partition)
