"""`Plan`: a graph as a table of launches over planned buffers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from graphc.ir.elementwise import COPY
from graphc.ir.graph import Graph, postorder, readers, walk
from graphc.ir.node import Node, on_behalf_of
from graphc.ir.sources import ARGUMENT
from graphc.locks import cached_property
from graphc.schedule.buffers import Buffer, Home, Launch
from graphc.schedule.bundles import bundle_small_updates
from graphc.schedule.fusion import Group, fuse
from graphc.schedule.launches import LaunchBuilder
from graphc.schedule.memory import assign_slots, overwritten
from graphc.schedule.policy import READ_ROW_MAJOR, is_buffer, name_values
from graphc.schedule.recompute import store_less
from graphc.schedule.sharing import share_kernels
from graphc.schedule.target import Target
from graphc.symbolic import Size


@dataclass(frozen=True)
class Table:
    launches: list[Launch]
    outputs: list[Buffer]
    updates: list[Buffer]  # the argument itself, where it is written in place
    results: list[Buffer]  # what each run allocates, by number
    slots: list[Size]  # the bytes of each part of the arena


@dataclass(frozen=True)
class Plan:
    graph: Graph
    target: Target
    fusions: frozenset[str]
    complex_roots: frozenset[int] = field(default=frozenset(), kw_only=True)  # which the graph gives as pairs

    @cached_property
    def table(self) -> Table:
        """Built when it is first needed: the reference device runs without one."""
        table = _schedule(_with_distinct_roots(self.graph), self.target, self.fusions)
        for at in self.complex_roots:
            (table.outputs + table.updates)[at].is_complex = True
        return table

    @property
    def launches(self) -> list[Launch]:
        return self.table.launches

    @property
    def peak_memory(self) -> Size:
        return sum(self.table.slots) + sum(buffer.nbytes for buffer in self.table.results)


def _with_distinct_roots(graph: Graph) -> Graph:
    """Results do not alias each other or an argument. Updates have first claim, as they may stay in place."""
    roots, seen = list(graph.roots), set()
    for at in reversed(range(len(roots))):
        if roots[at] in seen or not roots[at].inputs:
            with on_behalf_of(roots[at]):
                roots[at] = COPY(roots[at], number=at)
        seen.add(roots[at])
    return graph.with_roots(roots)


def _run_order(graph: Graph, group_of: Mapping[Node, Group]) -> list[Group]:
    """Depth first, with the checks first, which keeps few values alive.

    An update that nothing reads goes as early as lets it stay in place, and so frees its gradient.
    """

    def producers(group: Group) -> list[Group]:
        return [group_of[source] for source in group.reads if source in group_of]

    checks = [group_of[root] for root in graph.checks]
    results = [group_of[root] for root in graph.outputs + graph.updates]
    # Scalars made from scalars, such as a step size, hold no memory, and every update may wait for them.
    scalars: dict[Group, None] = {}
    for group in postorder(results, producers):
        if (
            group.is_read
            and not any(at != 0 for at in group.axes)
            and all(x in scalars for x in producers(group))
        ):
            scalars[group] = None
    groups = postorder([*checks, *scalars, *results], producers)
    writers = {number: group_of[root] for number, root in zip(graph.updated, graph.updates)}
    last = {group for group in writers.values() if not group.is_read} - set(checks)
    time = {group: (at, 0) for at, group in enumerate(groups)}
    last_check = sorted(checks, key=time.__getitem__)[-1:]
    waits = {group: [*last_check, *producers(group)] for group in last}
    for group in groups:
        for source in group.reads:
            writer = writers.get(source["number"], group) if source.op is ARGUMENT else group
            if writer is not group and writer in last:
                waits[writer].append(group)
    # An update that nothing reads goes right after the last group that it waits for, in dependency order.
    for group in postorder(groups, lambda group: waits.get(group, ())):
        if group in last:
            at, behind = max((time[other] for other in waits[group]), default=(-1, 0))
            time[group] = at, behind + 1
    return sorted(groups, key=time.__getitem__)


def _schedule(graph: Graph, target: Target, fusions: frozenset[str]) -> Table:
    order = walk(graph.roots)
    read_by = readers(order)
    named = name_values(order, read_by, set(graph.roots), fusions, target)
    group_of = fuse(named, target, fusions)
    if {"recompute_cheap_values", "fuse_elementwise"} <= fusions:
        store_less(read_by, group_of, [*graph.roots, *(node for node in named if named[node].stands_alone)])
    groups = _run_order(graph, group_of)
    in_place = overwritten(graph, groups, group_of) if "update_in_place" in fusions else {}

    # These buffers are row-major. The others get their layouts from the kernels that write them.
    buffers = {
        node: Buffer(node.shape, node.dtype, Home.ARGUMENT, node["number"])
        for node in order
        if is_buffer(node)
    }
    plain = [node.inputs[-1] for node in order if node.op in READ_ROW_MAJOR]
    for node in (*graph.roots, *plain, *in_place, *in_place.values()):
        buffers.setdefault(node, Buffer(node.shape, node.dtype))
    for node in (node for group in groups for node in group.members if node in in_place):
        buffers[node] = buffers[in_place[node]]
    results = [buffers[root] for root in graph.outputs + graph.updates if buffers[root].home is Home.ARENA]
    for home, owned in ((Home.RESULT, results), (Home.CHECK, [buffers[check] for check in graph.checks])):
        for number, buffer in enumerate(owned):
            buffer.home, buffer.number = home, number

    builder = LaunchBuilder(
        buffers, {*graph.roots, *(source for group in groups for source in group.reads)}, read_by, target
    )
    for group in groups:
        builder.add(group)
    outputs, updates = ([buffers[root] for root in roots] for roots in (graph.outputs, graph.updates))
    launches = builder.launches
    if "bundle_small_updates" in fusions:
        launches = bundle_small_updates(launches, target.buffers_for_each_kernel)
    if "share_kernels" in fusions:
        launches = share_kernels(launches, target.integers_for_each_kernel)
    return Table(launches, outputs, updates, results, assign_slots(launches))
