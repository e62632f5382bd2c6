"""Small elementwise updates share a launch: an optimizer has hundreds, each quicker than launching it."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir.elementwise import LESS
from graphc.ir.graph import transform
from graphc.ir.node import Node
from graphc.ir.sources import FORMULA
from graphc.schedule.buffers import Buffer, Launch
from graphc.schedule.expressions import both, number
from graphc.schedule.kernels import ALWAYS, FOLD, LOAD, LOOKUP, Loops, Store, extent, formula_of
from graphc.symbolic import Dim, Size, axis, substitute, unravel, variables

_SMALL = 4096  # elements


def _is_small_update(launch: Launch) -> bool:
    kernel = launch.kernel
    if not isinstance(kernel, Loops) or not launch.writes_state or kernel.dims:
        return False
    return 1 < int(extent(kernel.outer)) <= _SMALL and not any(
        node.op in (FOLD, LOOKUP) for node in kernel.nodes
    )


def _stores_along(step: Dim, launch: Launch, slots: Sequence[Buffer]) -> list[Store]:
    """The launch's stores in a loop that may be longer than its own, over other slots."""
    kernel = launch.kernel
    assert isinstance(kernel, Loops)
    length = extent(kernel.outer)
    inside = ALWAYS if length == step.extent else LESS(number(step), number(length))
    index: dict[Dim, Size] = dict(zip(kernel.outer, unravel(step, tuple(own.extent for own in kernel.outer))))

    def moved(node: Node) -> Node:
        formula = substitute(formula_of(node), index)
        if node.op is not LOAD:
            return FORMULA(formula=formula) if node.op is FORMULA else node
        slot = slots.index(launch.buffers[node["slot"]])
        guard = both(inside, node.inputs[0]) if variables(formula) else node.inputs[0]
        return LOAD(guard, slot=slot, offset=formula, shape=(), dtype=node.dtype)

    roots = iter(transform(kernel.roots, moved))
    return [Store(next(roots), next(roots)) for _ in kernel.stores]


def _bundled(launches: Sequence[Launch]) -> list[Launch]:
    if len(launches) < 2:
        return list(launches)
    slots = tuple(dict.fromkeys(buffer for launch in launches for buffer in launch.buffers))
    step = axis("i", max(int(extent(launch.kernel.axis_groups["outer"])) for launch in launches))
    stores = tuple(store for launch in launches for store in _stores_along(step, launch, slots))
    kernel = Loops(tuple(buffer.dtype for buffer in slots), stores, (step,), (axis("j", 1),))
    written = tuple(buffer for launch in launches for buffer in launch.written)
    return [
        Launch(kernel, slots, (), written, tuple(node for launch in launches for node in launch.computes))
    ]


def bundle_small_updates(launches: Sequence[Launch], most_buffers: int) -> list[Launch]:
    """Small updates are delayed and merged, until a launch touches what they write or writes their inputs."""
    done: list[Launch] = []
    waiting: list[Launch] = []
    for launch in launches:
        touched = {buffer for other in waiting for buffer in other.buffers}
        written = {buffer for other in waiting for buffer in other.written}
        is_small = _is_small_update(launch)
        is_full = is_small and len(touched.union(launch.buffers)) > most_buffers
        if is_full or not (written.isdisjoint(launch.buffers) and touched.isdisjoint(launch.written)):
            done += _bundled(waiting)
            waiting = []
        (waiting if is_small else done).append(launch)
    return done + _bundled(waiting)
