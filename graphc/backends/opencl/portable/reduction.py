"""Row reductions. A team of work-items shares each row, and meets in local memory once for each fold.

A row that several passes need is held in the team's registers, and so is read once. Longer rows are streamed.
A few very long ones are split among work-groups, whose totals a second stage folds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial, reduce

from graphc.backends.opencl.hardware import GROUP, WARP
from graphc.backends.opencl.portable.vectors import Vectors, contiguity, lanes_along
from graphc.backends.opencl.sizes import Sizes, power_of_two
from graphc.backends.opencl.template import (
    Call,
    Lowering,
    Setting,
    Stage,
    Template,
    Workspace,
    lowering_of,
)
from graphc.codegen.conversions import in_memory
from graphc.codegen.folds import Accumulator, fold_passes, only_folds
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.dtypes import DType
from graphc.ir.node import Node
from graphc.schedule.kernels import Loops, at_start, extent, flat_index, loads_in
from graphc.symbolic import Size, at_most, ceil_div, round_up

_STEPS = 4  # vectors for each work-item that keep memory busy
_MOST_STEPS = 16
_MOST_HELD = 64  # elements of a row in one work-item's registers
_MOST_EARLY_LOADS = 12
_BLOCK = 64  # steps that are summed apart before they join the total, which keeps long sums accurate
_DELEGATES = 8  # the members of a team that fold the others' totals
_NEIGHBOURS = 8  # work-items that must read side by side to use whole cache lines
_MORE_NEIGHBOURS = 32  # where splitting the rows can make up for the smaller teams
_SHORTEST_SPLIT = 1024
_JOINING_TEAM = 32


class _Layout:
    """Vectors go along the rows, or across neighbouring rows, whichever way memory runs."""

    def __init__(self, kernel: Loops, has_vectors: bool = True) -> None:
        outer, inner, roots = kernel.outer[-1], kernel.inner[-1], kernel.roots
        along, across = contiguity(roots, inner, kernel.outer), contiguity(roots, outer, kernel.inner)
        self.is_across = across > along and not kernel.is_ragged
        self.rows = Vectors(kernel.outer, lanes_along(roots, outer) if self.is_across and has_vectors else 1)
        self.terms = Vectors(kernel.inner, 1 if self.is_across else lanes_along(roots, inner))
        self.length = at_start(self.terms.count, kernel.outer)  # the first is the longest
        self.lanes = self.rows.lanes * self.terms.lanes


class _Team:
    """One stage's work on its row. Without a fixed `size`, the first argument is the size's logarithm."""

    def __init__(self, template: Template, kernel: Loops, layout: _Layout, size: int | None = None) -> None:
        self.k = k = template.k
        self.kernel, self.layout = kernel, layout
        self._shift = shift = template.argument() if size is None else k.index(size.bit_length() - 1)
        self.size = k.index(1) << shift if size is None else k.index(size)
        self._teams = k.index(GROUP) >> shift
        if layout.is_across:
            self._number, self.member = k.item & self._teams - 1, k.item >> GROUP.bit_length() - 1 - shift
        else:
            self._number, self.member = k.item >> shift, k.item & self.size - 1
        self._scope, self._has_warps = template.scope, template.hardware.capability is not None
        self._exchange: Callable[[DType, bool], Value] = cache(
            lambda dtype, _: k.local(in_memory(dtype), GROUP * layout.rows.lanes)
        )

    def take_row(self, group: Value) -> None:
        number = group * self._teams + self._number
        self.row, self.is_real = self.layout.rows.near(self._scope, number)
        self.row.hoist(self.kernel.roots)  # so that nothing is loaded after another member may have stored it

    def _slot_of(self, member: Value) -> Value:
        slot = (
            member * self._teams + self._number
            if self.layout.is_across
            else self._number * self.size + member
        )
        return slot * self.layout.rows.lanes

    def share(self, fold: Node, own: Accumulator) -> Value:
        """The fold of all members' totals."""
        k, lanes = self.k, self.layout.rows.lanes
        total = own.result() if self.layout.is_across else own.across_lanes()
        if self.size.constant == 1:
            return total
        if self._has_warps and self.size.constant and not self.layout.is_across and total.dtype.itemsize == 4:
            return self._share_in_warps(own, total, self.size.constant)
        members, delegates = self._exchange(fold.dtype, False), self._exchange(fold.dtype, True)

        def folded(totals: Value, first: Value, stop: Value, step: int) -> Value:
            accumulator = Accumulator(k, fold, lanes)
            with k.loop(first, stop, step) as member:
                accumulator.add(k.load(totals, self._slot_of(member), lanes))
            return accumulator.result()

        k.store(members, self._slot_of(self.member), k.convert(total, members.dtype))
        k.barrier()
        with k.when(self.member < _DELEGATES):
            part = folded(members, self.member, self.size, _DELEGATES)
            k.store(delegates, self._slot_of(self.member), k.convert(part, delegates.dtype))
        k.barrier()
        return folded(delegates, k.index(0), k.minimum(self.size, _DELEGATES), 1)

    def _share_in_warps(self, own: Accumulator, total: Value, size: int) -> Value:
        """Both neighbours combine in one order, which decides between equal values such as 0 and -0."""
        k = self.k
        for bit in range(min(size, WARP).bit_length() - 1):
            is_low, other = (k.item & 1 << bit).equals(0), k.from_neighbour(total, 1 << bit)
            total = own.combine(k.select(is_low, total, other), k.select(is_low, other, total))
        if size <= WARP:
            return total
        totals = k.local(total.dtype, GROUP // WARP)
        with k.when((k.item % WARP).equals(0)):
            k.store(totals, k.item // WARP, total)
        k.barrier()
        return reduce(
            own.combine, (k.load(totals, self._number * (size // WARP) + at) for at in range(size // WARP))
        )

    @contextmanager
    def own_steps(self, first: Value, stop: Value) -> Iterator[Value]:
        """The member's share. It is counted, or a compiler would test for the end between its loads."""
        k, start = self.k, first + self.member
        with k.unrolled(0, stop - start + self.size - 1 >> self._shift, times=_STEPS) as step:
            yield start + step * self.size

    def stream(self, folds: Sequence[Node], first: Value, stop: Value) -> list[Accumulator]:
        k, lanes = self.k, self.layout.lanes
        totals = [Accumulator(k, fold, lanes) for fold in folds]
        with k.loop(first, stop, self.size * _BLOCK) as block:
            parts = [Accumulator(k, fold, lanes) for fold in folds]
            end = k.minimum(stop, block + self.size * _BLOCK)
            with self.own_steps(block, end) as number:
                terms = self.layout.terms.at(self.row, number)
                for fold, part in zip(folds, parts):
                    part.add(terms.spread(fold.inputs[0]), None if self.layout.is_across else terms.mask)
            for total, part in zip(totals, parts):
                total.add(part.result())
        return totals

    def run_streamed(self) -> None:
        k, length = self.k, self.row.size(self.layout.terms.count)
        for folds in fold_passes(self.kernel):
            for fold, total in zip(folds, self.stream(folds, k.index(0), length)):
                self.row.known[fold] = self.share(fold, total)
            self.row.hoist(self.kernel.roots)
        if self.kernel.element_stores:
            with k.when(self.is_real), self.own_steps(k.index(0), length) as number:
                self.layout.terms.at(self.row, number).store(self.kernel.element_stores)
        self.store_row()

    def _fold_lanes(self, fold: Node, scope: Scope, own: Accumulator) -> Value:
        k, terms = self.k, scope.spread(fold.inputs[0])
        if scope.mask is not None:
            terms = k.select(scope.mask, terms, fold["reduce"].identity(fold.dtype))
        return reduce(own.combine, (k.lane(terms, at) for at in range(terms.lanes)))

    def run_held(self, terms: Vectors, steps: int) -> None:
        """Each step keeps its scope, and with it every value that an earlier pass worked out."""
        k, tile = self.k, self.size.constant and self.size.constant * steps
        places = [terms.near(self.row, self.member + step * self.size, tile) for step in range(steps)]
        loads = loads_in([store.value for store in self.kernel.element_stores])
        # A row that has the device to itself waits for each load's whole latency, so all start at once.
        for place in places if len(loads) * steps <= _MOST_EARLY_LOADS else ():
            place.scope.hoist(loads)
        for fold in (fold for folds in fold_passes(self.kernel) for fold in folds):
            for place in places:  # all loads first, so that they are under way together
                place.scope.hoist(loads_in([fold]))
            own = Accumulator(k, fold, 1)
            for place in places:
                own.add(self._fold_lanes(fold, place.scope, own), place.is_real)
            total = self.share(fold, own)
            for scope in (self.row, *(place.scope for place in places)):
                scope.known[fold] = total
        for place in places:
            place.scope.hoist(self.kernel.roots)
        for scope, is_real in places:
            with k.when(is_real & self.is_real):
                scope.at().store(self.kernel.element_stores)
        self.store_row()

    def store_row(self) -> None:
        if stores := self.kernel.row_stores:
            with self.k.when(self.is_real & self.member.equals(0)):
                self.row.at().store(stores)


class _Reduction:
    def __init__(self, kernel: Loops, setting: Setting) -> None:
        self._kernel, self._setting, self._layout = kernel, setting, _Layout(kernel)
        self._passes, length = fold_passes(kernel), self._layout.length
        self._is_one_pass = only_folds(kernel)
        self._may_split = self._is_one_pass and not kernel.is_ragged and not at_most(length, _SHORTEST_SPLIT)
        self._totals = [
            Workspace(fold.dtype, self._count_totals) for fold in self._passes[0] if self._may_split
        ]
        known_rows = math.prod(axis.extent for axis in kernel.outer if isinstance(axis.extent, int))
        self._fixed_team = (
            self._team_for(known_rows, length)
            if isinstance(length, int) and not self._layout.is_across
            else None
        )
        self._held_steps = 0
        if not (self._is_one_pass or self._layout.is_across or length == 0):
            steps = ceil_div(length, self._fixed_team or 1) if isinstance(length, int) else _STEPS
            self._held_steps = steps if steps * self._layout.lanes <= _MOST_HELD else 0
        # A dim that is the rows' length gets a stage without masks, for when it is a whole number of vectors.
        self._free_length = [
            dim for dim in kernel.dims if dim == kernel.inner[-1].extent and self._layout.lanes > 1
        ]
        stage = partial(Stage, kernel, setting, workspaces=self._totals)
        self.whole, self.parts, self.joined = map(stage, (self._whole, self._parts, self._joined))
        self.held = [stage(partial(self._held, is_whole)) for is_whole in (False, True)]

    def _team_for(self, rows: int, length: int) -> int:
        enough = min(power_of_two(ceil_div(length, _STEPS)), GROUP)
        to_fill = power_of_two(self._setting.hardware.busy_items // max(rows, 1))
        if not self._layout.is_across:
            # Where the rows alone fill the device, a smaller team spends less of its time meeting.
            least = max(power_of_two(ceil_div(length, _MOST_STEPS)), _NEIGHBOURS)
            return min(enough, max(to_fill, least)) if self._is_one_pass else enough
        neighbours = _MORE_NEIGHBOURS if self._may_split else _NEIGHBOURS
        return min(enough, to_fill, GROUP // min(power_of_two(rows), neighbours))

    def _shape(self, sizes: Sizes) -> tuple[int, Size, int]:
        """The team's size, the groups that cover the rows, and the parts that each row is split into."""
        rows, length = self._layout.rows.count, self._layout.length
        team = self._fixed_team or self._team_for(sizes.about(rows), sizes.about(length))
        groups = ceil_div(rows, GROUP // team)
        if not self._may_split:
            return team, groups, 1
        to_fill = self._setting.hardware.busy_items // GROUP // max(sizes.about(groups), 1)
        wanted = min(to_fill, sizes.about(length) // (team * 2 * _STEPS))
        return team, groups, wanted if wanted >= 3 else 1

    def _count_totals(self, sizes: Sizes) -> Size:
        parts = self._shape(sizes)[2]
        return 0 if parts == 1 else parts * self._layout.rows.count * self._layout.rows.lanes

    def _team(self, template: Template) -> _Team:
        return _Team(template, self._kernel, self._layout, self._fixed_team)

    def _whole(self, template: Template) -> None:
        team = self._team(template)
        team.take_row(team.k.group)
        team.run_streamed()

    def _held(self, is_whole: bool, template: Template) -> None:
        team = self._team(template)
        bound = template.scope.bound
        if is_whole:
            bound |= {dim: team.k.multiple_of(bound[dim], self._layout.lanes) for dim in self._free_length}
        team.take_row(team.k.group)
        team.run_held(replace(self._layout.terms, is_whole=is_whole), self._held_steps)

    def _total_at(self, row: Scope, part: Value) -> Value:
        (*leading, last), rows = self._kernel.outer, self._layout.rows
        own = flat_index(tuple(leading)) * round_up(last.extent, rows.lanes) + last
        return part * row.size(rows.count * rows.lanes) + row.size(own, first_lane=True)

    def _parts(self, template: Template) -> None:
        team = self._team(template)
        k, groups, share = team.k, template.argument(), template.argument()
        part = k.group // groups
        team.take_row(k.group % groups)
        stop = k.minimum(team.row.size(self._layout.length), (part + 1) * share)
        for fold, own, totals in zip(
            self._passes[0], team.stream(self._passes[0], part * share, stop), template.workspaces
        ):
            total = k.convert(team.share(fold, own), totals.dtype)
            with k.when(team.is_real & team.member.equals(0)):
                k.store(totals, self._total_at(team.row, part), total)

    def _joined(self, template: Template) -> None:
        """Without vectors: it has little to read, and its code is long enough for one row."""
        team = _Team(template, self._kernel, _Layout(self._kernel, has_vectors=False), _JOINING_TEAM)
        k, parts = team.k, template.argument()
        team.take_row(k.group)
        for fold, totals in zip(self._passes[0], template.workspaces):
            own = Accumulator(k, fold, 1)
            with team.own_steps(k.index(0), parts) as part:
                own.add(k.load(totals, self._total_at(team.row, part)))
            team.row.known[fold] = team.share(fold, own)
        team.store_row()

    def possible_stages(self) -> list[Stage]:
        stages = [] if self._held_steps and self._fixed_team else [self.whole]
        if self._held_steps:
            stages += self.held[: 1 + len(self._free_length)]
        return stages + ([self.parts, self.joined] if self._may_split else [])

    def calls(self, sizes: Sizes) -> list[Call]:
        (team, groups, parts), length = self._shape(sizes), self._layout.length
        chosen = [] if self._fixed_team else [team.bit_length() - 1]
        if self._held_steps and not sizes.is_zero(length) and sizes.about(length) <= self._held_steps * team:
            is_whole = any(sizes.is_zero(dim % self._layout.lanes) for dim in self._free_length)
            return [self.held[is_whole].over(groups, *chosen)]
        if parts == 1:
            return [self.whole.over(groups, *chosen)]
        return [
            self.parts.over(groups * parts, *chosen, groups, ceil_div(length, parts)),
            self.joined.over(ceil_div(extent(self._kernel.outer), GROUP // _JOINING_TEAM), parts),
        ]


def lower(kernel: Loops, setting: Setting) -> Lowering:
    reduction = _Reduction(kernel, setting)
    return lowering_of(kernel, reduction.possible_stages, reduction.calls)
