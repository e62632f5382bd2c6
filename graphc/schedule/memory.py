"""The memory plan: which values overwrite others, and which arena slot holds each of the rest."""

from __future__ import annotations

from bisect import bisect, insort
from collections.abc import Mapping, Sequence
from itertools import chain

from graphc.ir.graph import Graph, walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT
from graphc.schedule.buffers import Buffer, Home, Launch
from graphc.schedule.fusion import Group, overwrites_base
from graphc.symbolic import Size, largest, nominal

# A buffer tries this many of the oldest slots and of the newest, which keeps planning linear.
_SLOTS_TRIED = 48


def overwritten(graph: Graph, groups: Sequence[Group], group_of: Mapping[Node, Group]) -> dict[Node, Node]:
    """For each value that is written over another, that other. Nothing reads the old value afterwards.

    An argument is overwritten only on the way to its own update, and only after the last check.
    """
    time = {group: at for at, group in enumerate(groups)}
    last_read = {source: time[group] for group in groups for source in group.reads}
    checked = max((time[group_of[check]] for check in graph.checks), default=-1)
    roots = set(graph.roots)
    bases: dict[Node, Node] = {}
    for group in filter(overwrites_base, groups):
        (node,) = group.members
        base = node.inputs[0]
        if (
            last_read.get(base) == time[group]
            and base not in roots
            and base not in walk(node.inputs[1:], group.reads)
        ):
            bases[node] = base

    arguments = {source["number"]: source for source in last_read if source.op is ARGUMENT}
    in_place = {node: base for node, base in bases.items() if base.op is not ARGUMENT}
    for number, first in zip(graph.updated, graph.updates):
        while first in in_place:
            first = in_place[first]
        argument, group = arguments.get(number), group_of[first]
        if argument is None or time[group] <= checked or last_read[argument] > time[group]:
            continue
        if bases.get(first) is argument or group.reads.get(argument, set()) <= {
            group.members[first].position
        }:
            in_place[first] = argument
    return in_place


def _is_free(tenants: list[tuple[int, int]], life: tuple[int, int]) -> bool:
    at = bisect(tenants, life)
    return (at == 0 or tenants[at - 1][1] < life[0]) and (at == len(tenants) or life[1] < tenants[at][0])


def assign_slots(launches: Sequence[Launch]) -> list[Size]:
    """Number the arena's buffers by slot, and return the slots' sizes. The largest buffers choose first."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for now, launch in enumerate(launches):
        for buffer in launch.buffers:
            if buffer.home is Home.ARENA:
                lives[buffer] = (lives.get(buffer, (now,))[0], now)
    sizes: list[Size] = []
    tenants: list[list[tuple[int, int]]] = []
    for buffer in sorted(lives, key=lambda buffer: -nominal(buffer.nbytes)):
        slots = range(len(sizes))
        tried = chain(slots[:_SLOTS_TRIED], slots[_SLOTS_TRIED:][-_SLOTS_TRIED:])
        buffer.number = next((slot for slot in tried if _is_free(tenants[slot], lives[buffer])), len(sizes))
        if buffer.number == len(sizes):
            sizes.append(0)
            tenants.append([])
        sizes[buffer.number] = largest(sizes[buffer.number], buffer.nbytes)
        insort(tenants[buffer.number], lives[buffer])
    return sizes
