"""Gathering named values into kernels.

Invariants:
- Every member of a group has a position: its index, as formulas in the group's loop variables. A member reads
  another member only at that one's position, so the value is at hand and is never computed twice.
- Groups are ranked, and read only from lower ranks. One that nothing has read yet may move to the end.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from graphc.ir.elementwise import Elementwise
from graphc.ir.node import Node
from graphc.ir.structured import ASSIGN, CUMSUM, MATMUL, SCATTER, Reduce
from graphc.ir.views import Rearrangement, View
from graphc.schedule.policy import LARGEST_EXPRESSION, Expression, is_buffer, is_inlinable, scans_rows
from graphc.schedule.target import Target
from graphc.symbolic import Dim, Index, Shape, Size, at_most, axes_of, nominal, product, variables
from graphc.tensors.attention import SIDE_RESULT, TILED

_LONG_COLUMN, _WORTH_TILES = 512, 1 << 14
_LARGEST_KERNEL = 3 * LARGEST_EXPRESSION
# For each named value or argument that is read, where: None stands for anywhere.
Reads = dict[Node, set[Index | None]]


@dataclass(frozen=True)
class Member:
    position: Index
    terms: Index | None = None  # for a reduction, the position of its input
    per_row: bool = False  # it has one value for each row, not one for each term


@dataclass(eq=False)
class Group:
    axes: Index
    anchor: Node | None  # the op that decides the kernel's family; None for plain loops
    rank: int
    members: dict[Node, Member] = field(default_factory=dict)
    reads: Reads = field(default_factory=dict)
    inner: frozenset[Dim] | None = None  # the variables that its reductions run over
    is_split: bool = False  # one long reduction, shared among threads in blocks
    is_read: bool = False
    size: int = 0
    # Where the values that span the whole loop nest stand, by their shape.
    spanning: dict[Shape, Index] = field(default_factory=dict)


def loops_in(index: Iterable[Size]) -> frozenset[Dim]:
    """Its loop variables, without the named dims that its strides hold."""
    return frozenset(at for at in variables(*index) if at.atom and at.atom.op == "axis")


def _last_loops(member: Member) -> frozenset[Dim]:
    return loops_in([at for at in member.position if at != 0][-1:])


def _reduced(node: Node, terms: Index) -> tuple[Index, frozenset[Dim]]:
    kept = tuple(at for axis, at in enumerate(terms) if axis not in node["axes"])
    return kept, loops_in(terms[axis] for axis in node["axes"])


def _inputs_at(node: Node, index: Index | None) -> Iterator[tuple[Node, Index | None]]:
    if index is not None and isinstance(node.op, View):
        index = node.op.source_index(node, index)
    elif not isinstance(node.op, Elementwise | Reduce):
        index = None
    return ((source, index) for source in reversed(node.inputs))


def reads_of(node: Node, member: Member | None, is_named: Callable[[Node], bool]) -> Reads:
    reads: Reads = {}
    index = None if member is None else member.position if member.terms is None else member.terms
    pending, seen = list(_inputs_at(node, index)), set()
    while pending:
        source, index = step = pending.pop()
        if is_named(source) or is_buffer(source):
            reads.setdefault(source, set()).add(index)
        elif step not in seen:
            seen.add(step)
            pending += _inputs_at(source, index)
    return reads


def _has_long_columns(group: Group, inner: frozenset[Dim] | None) -> bool:
    """Whether its reductions go far down the columns. Those are best alone, where they can be split."""
    if not inner or [at for at in group.axes if at != 0][-1] in inner:
        return False
    return nominal(product(variable.extent for variable in inner)) > _LONG_COLUMN


class _Fuser:
    def __init__(self, named: Mapping[Node, Expression], target: Target, fusions: Collection[str]) -> None:
        self._named, self._target, self._fusions = named, target, fusions
        self._ranks = count()
        self._scalars: Group | None = None
        self.group_of: dict[Node, Group] = {}

    def _reads(self, node: Node, member: Member | None) -> Reads:
        return reads_of(node, member, self._named.__contains__)

    def _carried(self, node: Node, group: Group, top: bool = False) -> Iterator[Member]:
        """Where `node` stands, by each path from a member that keeps every element exactly once."""
        if node in group.members:
            yield group.members[node]
        elif top or node not in self._named:
            if isinstance(node.op, Elementwise):
                for source in dict.fromkeys(node.inputs):
                    yield from self._carried(source, group)
            elif isinstance(node.op, Rearrangement):
                for member in self._carried(node.inputs[0], group):
                    yield Member(node.op.result_index(node, member.position), per_row=member.per_row)

    def _placements(self, node: Node, group: Group) -> Iterator[Member]:
        is_reduction = isinstance(node.op, Reduce)
        spanned = node.inputs[0] if is_reduction else node
        options = [
            Member(found.position, None, found.per_row)
            for found in self._carried(spanned, group, not is_reduction)
        ]
        if spanned.shape in group.spanning:
            options.append(Member(group.spanning[spanned.shape]))
        for option in dict.fromkeys(options):
            if not is_reduction:
                if option.per_row or not (group.is_split or _has_long_columns(group, group.inner)):
                    yield option
                continue
            kept, inner = _reduced(node, option.position)
            whole_rows = loops_in(kept) == variables(*group.axes) - inner
            # An axis of at most one element has no loop, which would know whether it has none.
            whole_rows &= all(
                loops_in([at]) or at_most(1, size) for at, size in zip(option.position, spanned.shape)
            )
            suits = group.inner == inner or (group.inner is None and not _has_long_columns(group, inner))
            if whole_rows and suits and not option.per_row:
                yield Member(kept, option.position, per_row=True)

    def _is_long_sum(self, node: Node) -> bool:
        return (
            isinstance(node.op, Reduce)
            and not node.shape
            and not at_most(node.inputs[0].size, self._target.sum_block)
        )

    def _may_join(self, node: Node, group: Group) -> bool:
        if 0 in node.shape or any(isinstance(at, Dim) and at.extent == 0 for at in group.axes):
            return False  # positions say nothing in a loop that never runs
        if isinstance(node.op, Reduce):
            fits = group.anchor is None and not group.is_split and not self._is_long_sum(node)
            fits = fits and not any(self._named[member].stands_alone for member in group.members)
            return fits and "fuse_reductions" in self._fusions
        if not is_inlinable(node) or (isinstance(node.op, View) and "fold_views" not in self._fusions):
            return False
        if group.anchor is not None:
            if scans_rows(group.anchor) and self._named[node].cost > self._target.costliest_in_a_scan:
                return False
            return group.anchor.op in (MATMUL, *TILED, CUMSUM) and "fuse_epilogue" in self._fusions
        return ("fuse_elementwise" if group.inner is None else "fuse_reductions") in self._fusions

    def _has_room(self, node: Node, reads: Reads, *groups: Group) -> bool:
        buffers = {source for group in groups for source in (*group.reads, *group.members)} | reads.keys()
        size = self._named[node].size + sum(group.size for group in groups)
        return size <= _LARGEST_KERNEL and len(buffers) < self._target.buffers_for_each_kernel

    @staticmethod
    def _is_aligned(member: Member, reads: Reads, group: Group) -> bool:
        sees_terms = not member.per_row or member.terms is not None
        return all(
            indices == {group.members[source].position}
            and (group.anchor is None if group.members[source].per_row else sees_terms)
            for source, indices in reads.items()
            if source in group.members
        )

    def _would_scatter(self, node: Node, member: Member, group: Group) -> bool:
        """Whether its rows run across those of another stored value. Tiles transpose far quicker."""
        if not (self._target.avoids_gathers and self._named[node].is_row_major) or member.per_row:
            return False
        others = (own for x, own in group.members.items() if self._named[x].is_row_major and not own.per_row)
        is_crossed = any(_last_loops(member).isdisjoint(_last_loops(other)) for other in others)
        return is_crossed and nominal(node.size) >= _WORTH_TILES

    def _add(self, node: Node, member: Member, reads: Reads, group: Group) -> None:
        group.members[node], self.group_of[node] = member, group
        group.size += self._named[node].size
        if member.terms is not None:
            group.inner = _reduced(node, member.terms)[1]
            group.spanning.setdefault(node.inputs[0].shape, member.terms)
        elif not member.per_row:
            group.spanning.setdefault(node.shape, member.position)
        for source, indices in reads.items():
            if source not in group.members:
                group.reads.setdefault(source, set()).update(indices)
                if source in self.group_of:
                    self.group_of[source].is_read = True

    def _absorb(self, other: Group, group: Group) -> None:
        group.members = other.members | group.members
        group.size += other.size
        group.inner = other.inner if group.inner is None else group.inner
        self.group_of.update(dict.fromkeys(other.members, group))
        for source, indices in other.reads.items():
            group.reads.setdefault(source, set()).update(indices)

    def _can_absorb(self, other: Group, group: Group, inner: frozenset[Dim] | None) -> bool:
        if (
            other is group
            or other.anchor
            or other.is_read
            or other.is_split
            or group.is_split
            or other.axes != group.axes
        ):
            return False
        if any(source in group.members for source in other.reads):
            return False
        if _has_long_columns(group, other.inner if inner is None else inner):
            return inner == other.inner
        return other.inner is None or (group.anchor is None and inner in (None, other.inner))

    def _try_join(self, node: Node, group: Group, producers: list[Group]) -> bool:
        for member in self._placements(node, group):
            reads = self._reads(node, member)
            if not (self._is_aligned(member, reads, group) and self._has_room(node, reads, group)):
                continue
            if self._would_scatter(node, member, group):
                continue
            if not group.is_read:
                group.rank = next(self._ranks)
            for other in producers:
                inner = group.inner if member.terms is None else _reduced(node, member.terms)[1]
                fits = self._can_absorb(other, group, inner) and self._has_room(node, reads, group, other)
                if fits and self._may_join(node, other) and self._is_aligned(member, reads, other):
                    self._absorb(other, group)
            self._add(node, member, reads, group)
            return True
        return False

    def _start(self, node: Node) -> None:
        if isinstance(node.op, Reduce):
            axes = axes_of(node.inputs[0].shape)
            member = Member(_reduced(node, axes)[0], axes, per_row=True)
            group = Group(axes, None, next(self._ranks), is_split=self._is_long_sum(node))
        else:
            axes = axes_of(node.shape)
            member = Member(axes)
            group = Group(axes, None if is_inlinable(node) else node, next(self._ranks))
        self._add(node, member, self._reads(node, member), group)

    def place(self, node: Node) -> None:
        if node.op is SIDE_RESULT:
            group = self.group_of[node.inputs[0]]
            return self._add(node, Member(group.axes[:-1], per_row=True), {}, group)
        sources = (source for source in self._reads(node, None) if source in self.group_of)
        producers = sorted({self.group_of[source] for source in sources}, key=lambda group: -group.rank)
        movable = [group for group in producers if group is producers[0] or not group.is_read]
        # A product's tail comes first: that saves a pass over a value that is otherwise stored.
        for group in sorted(movable, key=lambda group: group.anchor is None):
            if self._may_join(node, group) and self._try_join(node, group, producers):
                return None
        return (
            self._start(node) if node.shape or producers or not is_inlinable(node) else self._add_scalar(node)
        )

    def _add_scalar(self, node: Node) -> None:
        """Scalars made from arguments alone, such as an optimizer's step sizes, share one kernel."""
        group = self._scalars
        # Another group may have absorbed it, or it may have come to wait for one.
        is_open = (
            group
            and self.group_of[next(iter(group.members))] is group
            and not any(x in self.group_of for x in group.reads)
        )
        if not (group and is_open and self._may_join(node, group) and self._try_join(node, group, [])):
            self._start(node)
            self._scalars = self.group_of[node]


def fuse(named: Mapping[Node, Expression], target: Target, fusions: Collection[str]) -> dict[Node, Group]:
    """The group of each named value."""
    fuser = _Fuser(named, target, fusions)
    for node in named:
        fuser.place(node)
    return fuser.group_of


def overwrites_base(group: Group) -> bool:
    """Whether the group's result is its first input with some elements changed."""
    return group.anchor is not None and group.anchor.op in (ASSIGN, SCATTER)
