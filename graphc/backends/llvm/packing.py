"""Packing: computing a block of an operand into scratch, in the order that a microkernel reads.

Views, padding, casts and im2col all happen here, so the microkernel sees plain dense tiles.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from graphc.backends.llvm import microkernels
from graphc.backends.llvm.template import (
    Span,
    Template,
    contiguity,
    is_whole_vectors,
    prefetch_ahead,
    scalar_loop,
    vector_loop,
)
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.dtypes import DType, int32
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.schedule.axes import with_merged_axes
from graphc.symbolic import nominal, round_up

_SMALL_EXPRESSION = 4  # nodes, of which a square has a copy for each row


class PackBuffer(NamedTuple):
    """Scratch for up to `majors` rows, `stride` apart, whose panels are `panel_stride` apart."""

    data: Value
    majors: int
    stride: int
    panel_stride: int


def row_major(template: Template, dtype: DType, majors: int, minors: int) -> PackBuffer:
    # Rows are an odd number of panels apart, so that they spread over the cache's sets. The spare panel also
    # takes what a last, partial vector writes beyond its row.
    width = template.host.panel_width(dtype)
    stride = (round_up(minors, width) // width + 1 | 1) * width
    return PackBuffer(template.scratch(dtype, round_up(majors, width) * stride), majors, stride, width)


def in_panels(template: Template, dtype: DType, majors: int, minors: int) -> PackBuffer:
    width = template.host.panel_width(dtype)
    panel_stride = (
        round_up(majors, width) + 1
    ) * width  # one more row, so that panels start in different sets
    spare = microkernels.transpose_block(template.host, dtype) * width  # for a last square
    data = template.scratch(dtype, round_up(minors, width) // width * panel_stride + spare)
    return PackBuffer(data, majors, width, panel_stride)


def pack(template: Template, scope: Scope, value: Node, major: Span, minor: Span, buffer: PackBuffer) -> None:
    """Fill `buffer` with `value`, running along whichever side is contiguous where it comes from."""
    width = template.host.panel_width(value.dtype)
    if len(major.axes + minor.axes) > 2:
        value, groups = with_merged_axes(value, major.axes, minor.axes)
        major, minor = (
            span if axes == span.axes else replace(span, axes=axes, is_aligned=False)
            for span, axes in zip((major, minor), groups)
        )
    merit = [
        (contiguity([value], span.axes[-1]), min(nominal(span.axes[-1].extent), width))
        for span in (major, minor)
    ]
    if merit[0] <= merit[1]:
        _pack_along(template, scope, value, major, minor, buffer)
    elif merit[0][0] > 0 and len(walk([value])) <= _SMALL_EXPRESSION:
        _pack_transposing(template, scope, value, major, minor, buffer)
    else:
        pack_then_transpose(template, scope, value, major, minor, buffer)


def _pack_along(
    template: Template, scope: Scope, value: Node, major: Span, minor: Span, buffer: PackBuffer
) -> None:
    k, width = template.k, template.host.panel_width(value.dtype)
    in_one_run = buffer.panel_stride == width
    straddles = not in_one_run and len(minor.axes) > 1 and not is_whole_vectors(minor.axes[-1], width)
    with scalar_loop(scope, major) as (row_scope, row):
        start, lane = k.advance(buffer.data, row * buffer.stride), k.ramp(width, int32)
        if straddles:  # a panel is multiplied whole, so none of it is left as it was
            k.store(
                start,
                (minor.count - 1) // width * buffer.panel_stride,
                k.constant(0, buffer.data.dtype, width),
            )

        def store(lanes: Scope, at: Value) -> None:
            offset, vector = at if in_one_run else at // width * buffer.panel_stride, lanes.spread(value)
            if straddles:
                is_early = lane < k.convert(width - at % width, int32)
                for shift, mask in ((0, is_early), (buffer.panel_stride - width, ~is_early)):
                    k.store(
                        start,
                        offset + at % width + shift,
                        vector,
                        mask if lanes.mask is None else mask & lanes.mask,
                    )
            else:
                k.store(start, offset, vector)
            prefetch_ahead(lanes, [value], major.axes[-1])

        vector_loop(row_scope, minor, width, store, [value])


def _pack_transposing(
    template: Template, scope: Scope, value: Node, major: Span, minor: Span, buffer: PackBuffer
) -> None:
    """Square by square, transposed in registers."""
    k, width = template.k, template.host.panel_width(buffer.data.dtype)
    side, (*leading, last) = microkernels.transpose_block(template.host, value.dtype), major.axes
    # A panel is multiplied whole, so none of it is left as it was.
    with k.loop(
        0, minor.count if buffer.panel_stride == width else minor.count + width - 1 & -width, side
    ) as first:
        rows = [
            scope.at_offset(minor.axes, minor.start + k.minimum(first + at, minor.count - 1))
            for at in range(side)
        ]
        target = k.advance(buffer.data, first // width * buffer.panel_stride + first % width)

        def transpose(lanes: Scope, at: Value) -> None:
            run, start = {x: lanes.bound[x] for x in leading}, lanes.bound[last]
            square = [row.at(run).along(last, start, side, lanes.mask).spread(value) for row in rows]
            for row, vector in enumerate(microkernels.transposed(k, square)):
                k.store(k.advance(target, at * buffer.stride), row * buffer.stride, vector)

        vector_loop(scope, major, side, transpose)


def pack_then_transpose(
    template: Template, scope: Scope, value: Node, major: Span, minor: Span, buffer: PackBuffer
) -> None:
    k, width = template.k, template.host.panel_width(value.dtype)
    staging = row_major(template, buffer.data.dtype, width, buffer.majors)
    with k.loop(0, minor.count, width) as first:
        strip = Span(minor.axes, minor.start + first, k.minimum(width, minor.count - first))
        _pack_along(template, scope, value, strip, major, staging)
        # What scratch last held may read as subnormal numbers, which multiply dozens of times slower.
        with k.loop(strip.count, width) as row, k.loop(0, major.count, width) as at:
            k.store(staging.data, row * staging.stride + at, k.constant(0, staging.data.dtype, width))
        target = k.advance(buffer.data, first // width * buffer.panel_stride)
        k.call(
            microkernels.transpose(template.host, buffer.data.dtype),
            staging.data,
            staging.stride,
            target,
            buffer.stride,
            width,
            major.count,
        )
