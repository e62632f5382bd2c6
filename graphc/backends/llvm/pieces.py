"""Joining short rows of a fixed length, as `concat`, `pad` and `roll` do, with any cheap work on them.

A row is cut where a condition on its index changes. Each run takes whole vectors and then ever narrower ones,
so there are no masks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from graphc.backends.llvm.builder import halvings
from graphc.backends.llvm.partitions import SHORT_RUN, in_equal_parts, own_part
from graphc.backends.llvm.template import Lowered, Template, cost_of, each_row
from graphc.codegen.scope import Scope, room_of
from graphc.ir import graph
from graphc.ir.dtypes import bool_
from graphc.ir.elementwise import AND, WHERE
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, constant
from graphc.passes.algebra import decide_where
from graphc.schedule.kernels import ALWAYS, LOAD, LOOKUP, Loops, at_start, extent, variables_under
from graphc.symbolic import Dim, Size, linear_in, substitute, variables

_MOST_CODE = 160  # additions, in all the pieces of a row
_NEVER = constant(False, bool_)


def _decided(node: Node) -> Node:
    """Without the choices that a constant condition makes."""
    if node.op is AND and node.dtype == bool_ and any(x.op is CONSTANT for x in node.inputs):
        return _NEVER if _NEVER in node.inputs else node.inputs[node.inputs[0] is ALWAYS]
    if node.op is LOAD and node.inputs[0] is _NEVER:
        return constant(0, node.dtype)
    return (decide_where.rewrite(node) if node.op is WHERE else None) or node


def _runs(values: list[Node], last: Dim, rooms: dict[Node, Size]) -> Iterator[tuple[int, int, list[Node]]]:
    """Each one's start and stop, and what the values are there."""
    width, first = int(last.extent), {room: int(at_start(room, [last])) for room in rooms.values()}
    edges = (at if linear_in(room, last) == -1 else 1 - at for room, at in first.items())
    for start, stop in pairwise(sorted({0, width, *(edge for edge in edges if 0 < edge < width)})):
        holds = {x: constant(int(substitute(room, {last: start})) > 0, bool_) for x, room in rooms.items()}
        yield start, stop, graph.transform(graph.replace(values, holds), _decided)


def lower(template: Template, scope: Scope, kernel: Loops) -> Lowered | None:
    """None if the kernel is not of this kind."""
    k, rows, last, most = template.k, kernel.outer[:-1], kernel.outer[-1], template.host.lanes
    values, lookups = [store.value for store in kernel.stores], [x for x in kernel.nodes if x.op is LOOKUP]
    is_short = isinstance(last.extent, int) and 1 < last.extent <= SHORT_RUN
    if not rows or not is_short or last in variables_under(*lookups):
        return None
    rooms = {x: room for x in graph.walk(values) if (room := room_of(x, last)) is not None}
    if {variables(room) for room in rooms.values()} != {frozenset([last])}:
        return None
    pieces = []
    for start, stop, own in _runs(values, last, rooms):
        for lanes in halvings(most):
            if whole := (stop - start) // lanes * lanes:
                pieces.append((start, start := start + whole, lanes, own))
    if sum(cost_of(graph.walk(own)) for *_, own in pieces) > _MOST_CODE:
        return None
    with each_row(scope, own_part(template, rows), last) as (row, _):
        for start, stop, lanes, own in pieces:
            row.hoist(own)
            with k.loop(start, stop, lanes) as at:
                row.along(last, at, lanes).store([replace(x, value=y) for x, y in zip(kernel.stores, own)])
    return template.finish(in_equal_parts(kernel, extent(rows)))
