"""Which of a kernel's values go to memory for later kernels, and which those work out again.

A backward pass needs an activation's steps long after the forward one. Keeping only what they are cheaply
made from saves memory and time. Elementwise ops give the same bits wherever they run, so no result changes.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from graphc.ir.elementwise import Elementwise
from graphc.ir.node import Node
from graphc.ir.views import BROADCAST, RELABEL, RESHAPE
from graphc.schedule.fusion import Group, Member, reads_of
from graphc.schedule.policy import is_buffer
from graphc.symbolic import Dim, nominal, product

_COST_OF_A_BYTE = 8  # in additions
_MOST_COST, _MOST_SOURCES, _DEEPEST = 48, 4, 12
_BUSY_READER = 24  # buffers, beyond which a kernel is given no more


class _Recipe(NamedTuple):
    """A value, from these stored ones, with this much arithmetic for each element."""

    sources: Mapping[Node, Member | None]  # each with where it stands, if it is the kernel's own
    cost: int


class _Chooser:
    def __init__(
        self,
        group: Group,
        group_of: Mapping[Node, Group],
        read_by: Mapping[Node, Sequence[Node]],
        stored: set[Node],
    ) -> None:
        self._group, self._group_of, self._read_by, self._stored = group, group_of, read_by, stored

    def _price(self, node: Node, recipe: _Recipe, readers: int) -> int:
        traffic = sum(
            nominal(source.nbytes) * (readers + (member is not None and source not in self._stored))
            for source, member in recipe.sources.items()
        )
        return traffic * _COST_OF_A_BYTE + recipe.cost * readers * nominal(node.size)

    def cheapest(self, node: Node, member: Member | None, readers: int, depth: int = 0) -> _Recipe | None:
        """`member` is where the value stands, if that is known."""
        if is_buffer(node) or self._group_of.get(node, self._group) is not self._group:
            return _Recipe({node: None}, 0) if is_buffer(node) or node in self._stored else None
        if not node.inputs:
            return _Recipe({}, 0)
        member = self._group.members.get(node, member)
        is_elementwise = isinstance(node.op, Elementwise)
        has_one_place = node in self._group.members or (is_elementwise and len(self._read_by[node]) == 1)
        kept = _Recipe({node: member}, 0) if member and has_one_place else None
        if (
            node in self._stored
            or depth == _DEEPEST
            or not (is_elementwise or node.op in (BROADCAST, RESHAPE, RELABEL))
        ):
            return kept
        sources: dict[Node, Member | None] = {}
        cost = node.op.cost if isinstance(node.op, Elementwise) else 0
        for source in dict.fromkeys(node.inputs):
            part = self.cheapest(source, member if is_elementwise else None, readers, depth + 1)
            if part is None:
                return kept
            sources |= part.sources
            cost += part.cost
        again = _Recipe(sources, cost)
        if cost > _MOST_COST or len(sources) > _MOST_SOURCES:
            return kept
        return (
            kept if kept and self._price(node, kept, readers) <= self._price(node, again, readers) else again
        )


def _reads_once(reader: Group, node: Node) -> bool:
    """Element by element, outside a product's operands, and under no broadcast."""
    steps = product(at.extent for at in reader.axes if isinstance(at, Dim))
    return (
        None not in reader.reads[node]
        and nominal(steps) <= nominal(node.size)
        and len(reader.reads) < _BUSY_READER
    )


def _find_reads(group: Group, group_of: Mapping[Node, Group], stored: Collection[Node]) -> None:
    def is_named(node: Node) -> bool:
        return node in group.members or (
            node in stored and node in group_of and group_of[node].rank < group.rank
        )

    group.reads = {}
    for node, member in group.members.items():
        for source, indices in reads_of(node, member, is_named).items():
            if source not in group.members:
                group.reads.setdefault(source, set()).update(indices)


def store_less(
    read_by: Mapping[Node, Sequence[Node]], group_of: dict[Node, Group], roots: Collection[Node]
) -> None:
    """Change the groups' reads, and name what is stored in place of what is worked out again."""
    groups = sorted(set(group_of.values()), key=lambda group: group.rank)
    readers: dict[Node, list[Group]] = {}
    for group in groups:
        for source in group.reads:
            readers.setdefault(source, []).append(group)
    stored = {
        *roots,
        *(node for node, users in readers.items() if not all(_reads_once(user, node) for user in users)),
    }
    place = {node: at for at, node in enumerate(read_by)}
    changed: set[Group] = set()
    for group in groups:
        chooser = _Chooser(group, group_of, read_by, stored)
        kept: dict[Node, Member] = {}
        for node in (node for node in group.members if node in readers and node not in stored):
            recipe = chooser.cheapest(node, None, len(readers[node]))
            assert recipe is not None
            own = {source: member for source, member in recipe.sources.items() if member}
            stored.update(own)
            kept |= own
            if node not in own:
                changed.update(readers[node])
        if kept.keys() - group.members.keys():
            group.members = dict(sorted((kept | group.members).items(), key=lambda item: place[item[0]]))
            group_of.update(dict.fromkeys(kept, group))
    for group in changed:
        _find_reads(group, group_of, stored)
