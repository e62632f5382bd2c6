"""Fourier transforms: a call for each pass, with a work-item for each butterfly of each row."""

from __future__ import annotations

from functools import partial

from graphc.backends.opencl.hardware import GROUP
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Lowering, Setting, Stage, Template
from graphc.codegen.fourier import Number, Pass, Planes, factors, planes_of, radices_for
from graphc.schedule.kernels import Fourier, extent
from graphc.symbolic import ceil_div


def _edge(kernel: Fourier, is_start: bool, template: Template) -> None:
    """Into the room, or out of it."""
    scope, side, (along,) = template.scope, template.argument(), kernel.inner
    with template.each_item(extent(kernel.outer + kernel.inner)) as number:
        row, at = number // scope.size(along.extent), number % scope.size(along.extent)
        planes, element = (
            planes_of(scope, kernel, row, side),
            scope.at_offset(kernel.outer, row).at({along: at}),
        )
        if is_start:
            planes.store(at, Number(element.value(kernel.real), element.value(kernel.imag)))
        else:
            result = planes.load(at)
            element.with_result(result.real, imag=result.imag).store(kernel.stores)


def _pass(kernel: Fourier, radix: int | None, template: Template) -> None:
    scope, side, stride = template.scope, template.argument(), template.argument()
    length = scope.size(extent(kernel.inner))
    count = length // (radix or 1)
    with template.each_item(scope.size(extent(kernel.outer)) * count) as number:
        source, target = (planes_of(scope, kernel, number // count, own) for own in (side, 1 - side))
        own, within = Pass(source, target, Planes(scope.buffers[1], length), stride), number % count % stride
        run = number % count - within
        own.step(own.twiddles(radix, run), run, within) if radix else own.last_step(run, within)


def lower(kernel: Fourier, setting: Setting) -> Lowering:
    rows, length = extent(kernel.outer), extent(kernel.inner)
    start, end = (Stage(kernel, setting, partial(_edge, kernel, is_start)) for is_start in (True, False))
    radices, has_last = radices_for(length)
    passes = {x: Stage(kernel, setting, partial(_pass, kernel, x)) for x in [*radices, *[None] * has_last]}

    def calls(sizes: Sizes) -> list[Call]:
        (own, rest), groups, stride = factors(sizes(length)), ceil_div(rows * length, GROUP), 1
        found = [start.over(groups, 0)]
        for at, radix in enumerate([*own, *[None] * (rest > 1)]):
            found.append(passes[radix].over(ceil_div(rows * (length // (radix or 1)), GROUP), at % 2, stride))
            stride *= radix or 1
        return [*found, end.over(groups, (len(found) - 1) % 2)]

    return Lowering([start, *passes.values(), end], calls)
