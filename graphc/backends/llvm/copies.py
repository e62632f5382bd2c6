"""Kernels that only join long runs, as `concat`, `pad` and `roll` do. Each run is one `memmove` or one fill.

That needs no masks, and the C library writes whole cache lines without reading them first.
"""

from __future__ import annotations

from graphc.backends.llvm.partitions import own_rows
from graphc.backends.llvm.template import Lowered, Template, vectors
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope, room_of
from graphc.ir.dtypes import int32
from graphc.ir.elementwise import WHERE
from graphc.ir.graph import postorder
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT
from graphc.schedule.kernels import ALWAYS, LOAD, LOOKUP, Loops, Store, formula_of
from graphc.symbolic import Dim, Size, at_most, linear_in, substitute, variables

_LONG_ROW = 2560  # bytes; in shorter ones, the calls cost more than they save
_MOST_PARTS = 16  # choices, loads and constants


def _edges(value: Node, last: Dim) -> list[Size] | None:
    """Formulas whose signs decide where the value comes from; or None if it is more than a choice of runs."""
    tree = postorder([value], lambda node: node.inputs[1:] if node.op is WHERE else ())
    sources = [node for node in tree if node.op not in (WHERE, CONSTANT)]
    if len(tree) > _MOST_PARTS or any(
        node.op is not LOAD or linear_in(node["offset"], last) not in (0, 1) for node in sources
    ):
        return None
    conditions = [node.inputs[0] for node in tree if node.op is not CONSTANT]
    parts = postorder(conditions, lambda node: () if room_of(node, last) is not None else node.inputs)
    if any(last in variables(formula_of(node)) for node in parts):
        return None
    return [room for node in parts if (room := room_of(node, last)) is not None]


def _write(template: Template, scope: Scope, store: Store, value: Node, last: Dim, count: Value) -> None:
    """A run from the scope's place on, in which no condition changes."""
    k, place = scope.k, store.place
    target = k.advance(scope.buffers[place["slot"]], scope.size(place["offset"]))

    def fill(number: Value) -> None:
        def step(lanes: Scope, at: Value) -> None:
            k.store(target, at, k.splat(k.convert(number, target.dtype), lanes.lanes), lanes.mask)

        vectors(scope, last, k.index(0), count, template.host.lanes, step, is_aligned=False)

    def clear() -> None:
        k.statement("command", target, k.constant(0, int32), count * target.dtype.itemsize, name="memset")

    if value.op is CONSTANT and value["bits"] == 0:
        return clear()
    if value.op is CONSTANT or (value.op is LOAD and linear_in(value["offset"], last) == 0):
        return fill(scope.value(value))
    holds = scope.value(value.inputs[0])
    with k.when(holds):
        if value.op is WHERE:
            _write(template, scope.at(), store, value.inputs[1], last, count)
        else:
            source = k.advance(scope.buffers[value["slot"]], scope.size(value["offset"]))
            k.statement("command", target, source, count * target.dtype.itemsize, name="memmove")
    if not holds.constant:
        with k.when(~holds):
            if value.op is WHERE:
                _write(template, scope.at(), store, value.inputs[2], last, count)
            else:
                clear()


def lower(template: Template, scope: Scope, kernel: Loops) -> Lowered | None:
    """None if the kernel is not of this kind."""
    k, last, (store, *others) = template.k, kernel.outer[-1], kernel.stores
    if others or store.place.inputs != (ALWAYS,) or linear_in(store.place["offset"], last) != 1:
        return None
    shortest = substitute(last.extent, dict.fromkeys(variables(last.extent), 1))
    is_long = at_most(_LONG_ROW, shortest * store.value.dtype.itemsize)
    if (
        not is_long
        or any(x.op is LOOKUP for x in kernel.nodes)
        or (edges := _edges(store.value, last)) is None
    ):
        return None
    own, partition = own_rows(template, kernel, template.host.lanes)
    done, length = k.variable(k.index(0)), scope.size(last.extent)
    with k.repeat(own.count > 0) as going:
        start = scope.at_offset(kernel.outer, own.start + (before := done.get()))
        count = k.minimum(own.count - before, length - start.bound[last])
        for edge in edges:
            room = start.size(edge)
            ahead = room if linear_in(edge, last) == -1 else 1 - room
            count = k.select(ahead > 0, k.minimum(ahead, count), count)
        _write(template, start, store, store.value, last, count)
        done.set(before + count)
        going.set(before + count < own.count)
    return template.finish(partition)
