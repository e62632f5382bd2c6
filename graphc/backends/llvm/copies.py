"""Kernels that join long runs, as `concat`, `pad` and `roll` do. No condition changes within a run.

So there are no masks. A plain run is one `memmove` or `memset`, which write whole cache lines unread.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from graphc.backends.llvm.partitions import own_rows
from graphc.backends.llvm.template import Lowered, Template, each_run, vectors
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope, room_of
from graphc.ir.dtypes import int32
from graphc.ir.elementwise import WHERE
from graphc.ir.graph import postorder, walk
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT
from graphc.schedule.kernels import (
    ALWAYS,
    LOAD,
    LOOKUP,
    Loops,
    Store,
    at_start,
    formula_of,
    loads_in,
    variables_under,
)
from graphc.symbolic import Dim, Size, at_most, ceil_div, linear_in, nominal, substitute, variables

_LONG_ROW = 640  # elements, or words; in shorter ones, the calls cost more than they save
_LONGEST_RUN = 1 << 18  # bytes; beyond its L2 cache, AMD's `memmove` reads the lines that it writes
_FEW = 4  # elements, which go one by one
_MOST_PARTS = 16  # choices, and what they choose


def _is_choice(node: Node, last: Dim) -> bool:
    """By the place alone, or by data that holds for a whole row."""
    return node.op is WHERE and last not in variables_under(*loads_in([node.inputs[0]]))


def _bounds(value: Node, last: Dim, unit: Size) -> dict[Node, Size] | None:
    """The comparisons that decide where the value comes from, with their rooms; or None if it has no runs."""
    is_choice = partial(_is_choice, last=last)
    tree, loads = postorder([value], lambda x: x.inputs[1:] if is_choice(x) else ()), loads_in([value])
    if len(tree) > _MOST_PARTS or any(linear_in(load["offset"], last) not in (-1, 0, unit) for load in loads):
        return None
    conditions = [node.inputs[0] for node in (*filter(is_choice, tree), *loads)]
    parts = postorder(conditions, lambda node: () if room_of(node, last) is not None else node.inputs)
    if any(last in variables(formula_of(node)) for node in parts):
        return None
    bounds = {node: room for node in parts if (room := room_of(node, last)) is not None}
    if last in variables_under(*(node for node in walk([value]) if node.op is LOOKUP)):
        return None
    return bounds if bounds or all(is_choice(x) or x.op in (LOAD, CONSTANT) for x in tree) else None


def _write(template: Template, scope: Scope, store: Store, last: Dim, count: Value) -> None:
    """A run from the scope's place on."""
    k, place, value = scope.k, store.place, store.value
    target = k.advance(scope.buffers[place["slot"]], scope.size(place["offset"]))
    unit = linear_in(place["offset"], last)
    assert unit is not None
    nbytes = count * scope.size(unit) * target.dtype.itemsize

    def compute(lanes: Scope, _: Value) -> None:
        lanes.store([store])

    def clear() -> None:
        k.statement("command", target, k.constant(0, int32), nbytes, name="memset")

    if _is_choice(value, last):
        holds = scope.value(value.inputs[0])
        for condition, chosen in zip((holds, ~holds), value.inputs[1:]):
            with k.when(condition):
                _write(template, scope.at(), replace(store, value=chosen), last, count)
    elif value.op is CONSTANT and value["bits"] == 0:
        clear()
    elif value.op is LOAD and linear_in(value["offset"], last) == unit:
        with k.when(holds := scope.value(value.inputs[0])):
            (inside := scope.at()).hoist(value.inputs[1:])
            source = k.advance(scope.buffers[value["slot"]], inside.size(value["offset"]))
            k.statement("command", target, source, nbytes, name="memmove")
        if not holds.constant:
            with k.when(~holds):
                clear()
    elif value.op is LOAD and value.inputs[0] is not ALWAYS:
        holds, plain = scope.value(value.inputs[0]), value.with_inputs((ALWAYS, *value.inputs[1:]))
        with k.when(holds):
            _write(template, scope.at(), replace(store, value=plain), last, count)
        with k.when(~holds):
            clear()
    else:
        with k.when(count <= _FEW), k.loop(0, count) as at:
            scope.at({last: scope.bound[last] + at}).store([store])
        with k.when(count > _FEW):
            vectors(scope, last, scope.bound[last], count, template.host.lanes, compute, is_aligned=False)


def _is_long(row: Size, store: Store) -> bool:
    return at_most(_LONG_ROW, row * ceil_div(store.value.dtype.itemsize, 4))


def _with_whole_rows(kernel: Loops) -> tuple[Loops, Size]:
    """If it only moves short rows that lie end to end, it takes each as one element. Also their length."""
    if len(kernel.outer) < 2 or any(x.op is LOOKUP for x in kernel.nodes):
        return kernel, 1
    (*_, down, last), (store,) = kernel.outer, kernel.stores
    tree = postorder([store.value], lambda x: x.inputs[1:] if x.op is WHERE else ())
    places = [store.place, *(x for x in tree if x.op is LOAD)]
    conditions = [x.inputs[0] for x in tree if x.inputs]
    only_moves = (
        all(x.op in (WHERE, LOAD) or (x.op is CONSTANT and x["bits"] == 0) for x in tree)
        and all([linear_in(x["offset"], at) for at in (down, last)] == [last.extent, 1] for x in places)
        and last not in variables_under(*conditions)
        and not loads_in(conditions)
    )
    if not only_moves or _is_long(last.extent, store):
        return kernel, 1
    return kernel.with_formulas(partial(at_start, axes=[last]), {"outer": kernel.outer[:-1]}), last.extent


def lower(template: Template, scope: Scope, kernel: Loops) -> Lowered | None:
    """None if the kernel is not of this kind."""
    if len(kernel.stores) > 1 or kernel.stores[0].place.inputs != (ALWAYS,):
        return None
    kernel, unit = _with_whole_rows(kernel)
    k, last, (store,) = template.k, kernel.outer[-1], kernel.stores
    if linear_in(store.place["offset"], last) != unit:
        return None
    shortest = substitute(row := last.extent * unit, dict.fromkeys(variables(row), 1))
    is_long = _is_long(shortest, store)
    steps = {linear_in(load["offset"], last) for load in loads_in([store.value])}
    # Masks are slow to reverse.
    is_mirrored = steps >= {-1, 1} and not at_most(last.extent, template.host.lanes)
    is_plain = -1 not in steps and not any(x.op is LOOKUP for x in kernel.nodes)
    if not (is_mirrored or (is_long and is_plain)) or (bounds := _bounds(store.value, last, unit)) is None:
        return None
    own, partition = own_rows(template, kernel, template.host.lanes if unit == 1 else 1)
    longest = ceil_div(_LONGEST_RUN // store.value.dtype.itemsize, max(nominal(unit), 1))
    with each_run(scope, own) as (line, first, length, _):
        at, stop = k.variable(first), first + length
        line.hoist([store.value])
        with k.repeat(length > 0) as going:
            start = line.at({last: at.get()})
            count = k.minimum(stop - start.bound[last], longest)
            for bound, edge in bounds.items():
                room, start.known[bound] = start.size(edge), start.at().value(bound)  # for the whole run
                ahead = room if linear_in(edge, last) == -1 else 1 - room
                count = k.select(ahead > 0, k.minimum(ahead, count), count)
            _write(template, start, store, last, count)
            at.set(start.bound[last] + count)
            going.set(at.get() < stop)
    return template.finish(replace(partition, work=partition.work * unit))
