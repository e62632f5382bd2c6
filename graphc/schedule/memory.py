"""The memory plan: which values overwrite others, and which arena slot holds each of the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphc.ir.graph import Graph, walk
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT
from graphc.schedule.buffers import Home, Launch
from graphc.schedule.fusion import Group, overwrites_base
from graphc.symbolic import Size, largest, nominal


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


def assign_slots(launches: Sequence[Launch]) -> list[Size]:
    """Number the arena's buffers by slot, and return the slots' sizes. A slot is reused once it is dead."""
    last_use = {buffer: launch for launch in launches for buffer in launch.buffers}
    sizes: list[Size] = []
    free: list[int] = []
    for launch in launches:
        buffers = [buffer for buffer in launch.buffers if buffer.home is Home.ARENA]
        for buffer in (buffer for buffer in buffers if buffer.number < 0):
            wanted = nominal(buffer.nbytes)
            spare = {slot: nominal(sizes[slot]) - wanted for slot in free[-32:]}
            # The tightest that is large enough, or else the one that has to grow least.
            slot = min(spare, key=lambda slot: (spare[slot] < 0, abs(spare[slot]), -slot), default=len(sizes))
            if slot < len(sizes):
                free.remove(slot)
                sizes[slot] = largest(sizes[slot], buffer.nbytes)
            else:
                sizes.append(buffer.nbytes)
            buffer.number = slot
        free += [buffer.number for buffer in buffers if last_use[buffer] is launch]
    return sizes
