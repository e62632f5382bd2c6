"""Working a block of an operand out into scratch, in the order that the multiply routine reads.

Views, padding, casts and a convolution's windows all happen here, so the routine sees plain dense tiles.
"""

from __future__ import annotations

from typing import NamedTuple

from graphc.backends.llvm import routines
from graphc.backends.llvm.template import (
    Span,
    Template,
    contiguity,
    fetch_ahead,
    is_whole_vectors,
    steps,
    sweep,
)
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.dtypes import DType
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.symbolic import nominal, round_up

_SMALL_EXPRESSION = 4  # nodes, of which a square has a copy for each row


class Block(NamedTuple):
    """Scratch for up to `majors` rows, `stride` apart, whose panels are `panel_stride` apart."""

    data: Value
    majors: int
    stride: int
    panel_stride: int


def row_major(template: Template, dtype: DType, majors: int, minors: int) -> Block:
    # Rows are an odd number of panels apart, so that they spread over the cache's sets. The spare panel also
    # takes what a last, partial vector writes beyond its row.
    width = template.host.panel_width(dtype)
    stride = (round_up(minors, width) // width + 1 | 1) * width
    return Block(template.scratch(dtype, round_up(majors, width) * stride), majors, stride, width)


def in_panels(template: Template, dtype: DType, majors: int, minors: int) -> Block:
    width = template.host.panel_width(dtype)
    panel_stride = (
        round_up(majors, width) + 1
    ) * width  # one more row, so that panels start in different sets
    return Block(
        template.scratch(dtype, round_up(minors, width) // width * panel_stride), majors, width, panel_stride
    )


def pack(template: Template, scope: Scope, value: Node, major: Span, minor: Span, block: Block) -> None:
    """Fill `block` with `value`, running along whichever side is contiguous where it comes from."""
    width = template.host.panel_width(value.dtype)
    merit = [
        (contiguity([value], span.axes[-1]), min(nominal(span.axes[-1].extent), width))
        for span in (major, minor)
    ]
    straddles_panels = (
        block.panel_stride != width and len(minor.axes) > 1 and not is_whole_vectors(minor.axes[-1], width)
    )
    if not straddles_panels and merit[0] <= merit[1]:
        _pack_along(template, scope, value, major, minor, block)
    elif len(major.axes) == 1 and merit[0][0] > 0 and len(walk([value])) <= _SMALL_EXPRESSION:
        _pack_turning(template, scope, value, major, minor, block)
    else:
        _pack_across(template, scope, value, major, minor, block)


def _pack_along(
    template: Template, scope: Scope, value: Node, major: Span, minor: Span, block: Block
) -> None:
    k, width = template.k, template.host.panel_width(value.dtype)
    with steps(scope, major) as (row_scope, row):

        def store(lanes: Scope, at: Value) -> None:
            offset = at if block.panel_stride == width else at // width * block.panel_stride
            k.store(k.advance(block.data, row * block.stride), offset, lanes.spread(value))
            fetch_ahead(lanes, [value], major.axes[-1])

        sweep(row_scope, minor, width, store, [value])


def _pack_turning(
    template: Template, scope: Scope, value: Node, major: Span, minor: Span, block: Block
) -> None:
    """Square by square, turned in registers."""
    k, width = template.k, template.host.panel_width(block.data.dtype)
    side = routines.transpose_block(template.host, value.dtype)
    with k.loop(0, minor.count, side) as first:
        rows = [
            scope.at_offset(minor.axes, minor.start + k.minimum(first + at, minor.count - 1))
            for at in range(side)
        ]
        target = k.advance(block.data, first // width * block.panel_stride + first % width)

        def turn(lanes: Scope, at: Value) -> None:
            start = lanes.bound[major.axes[0]]
            square = [row.along(major.axes[0], start, side, lanes.mask).spread(value) for row in rows]
            for row, vector in enumerate(routines.transposed(k, square)):
                k.store(k.advance(target, at * block.stride), row * block.stride, vector)

        sweep(scope, major, side, turn)


def _pack_across(
    template: Template, scope: Scope, value: Node, major: Span, minor: Span, block: Block
) -> None:
    k, width = template.k, template.host.panel_width(value.dtype)
    turned = row_major(template, value.dtype, width, block.majors)
    with k.loop(0, minor.count, width) as first:
        strip = Span(minor.axes, minor.start + first, k.minimum(width, minor.count - first))
        _pack_along(template, scope, value, strip, major, turned)
        target = k.advance(block.data, first // width * block.panel_stride)
        k.call(
            routines.transpose(template.host, value.dtype),
            turned.data,
            turned.stride,
            target,
            block.stride,
            width,
            major.count,
        )
