"""A plan's calls at given sizes. Most sizes make the same calls, and differ only in the table of integers."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Sequence
from itertools import cycle
from operator import call
from typing import NamedTuple, TypeAlias

from graphc.backends.opencl.launcher import Replay, Step
from graphc.backends.opencl.routines import Routine, Routines
from graphc.backends.opencl.sizes import Question, Sizes
from graphc.backends.opencl.template import Stage
from graphc.schedule.buffers import Buffer, Home
from graphc.schedule.plan import Plan
from graphc.symbolic import Dim, Evaluator, Formulas, Size, largest

_ANSWERS_KEPT, _VARIANTS_KEPT = 4096, 64


class Places:
    """A run's buffers in one row: arguments, the table of sizes, checks, results, and then the arena."""

    def __init__(self, plan: Plan) -> None:
        used = (buffer for launch in plan.launches for buffer in launch.buffers)
        self.read = {buffer.number: buffer for buffer in used if buffer.home is Home.ARGUMENT}
        self.table = max(self.read, default=-1) + 1
        self.all_checks = self.table + 1
        results = self.all_checks + 1 + len(plan.graph.checks)
        self.arena = results + len(plan.table.results)
        self.first = {Home.ARGUMENT: 0, Home.CHECK: self.all_checks + 1, Home.RESULT: results}


class _Case(NamedTuple):
    """Layers repeat, so launches with one routine and the same formulas for its dims are worked out once."""

    routine: Routine
    dims: tuple[Size, ...]
    settled: frozenset[int]


class SizedCall(NamedTuple):
    """A `Call` in the run's dims."""

    stage: Stage
    record: tuple[Size, ...]
    workspaces: tuple[Size, ...]  # bytes


_Calls: TypeAlias = tuple[tuple[SizedCall, ...], ...]  # for each case


class Variant:
    """One sequence of steps."""

    def __init__(self, variants: Variants, calls: _Calls, sizes: Evaluator) -> None:
        plan, places = variants.plan, variants.places
        self.calls = [calls[case] for case in variants.case_of_launch]
        run = [(number, sized) for number, own in enumerate(self.calls) for sized in own]
        self.launch_of_step = [number for number, _ in run]
        # A private workspace is in use while the next call that has one starts, so they take turns at two.
        turns = cycle((0, 1))
        spaces = [
            [
                ("private", next(turns)) if x.is_private else ("shared", at)
                for at, x in enumerate(sized.stage.workspaces)
            ]
            for _, sized in run
        ]
        needs: dict[object, Size] = dict(enumerate(plan.table.slots))
        for name, nbytes in dict.fromkeys(
            pair for names, (_, sized) in zip(spaces, run) for pair in zip(names, sized.workspaces)
        ):
            needs[name] = largest(needs.get(name, 0), nbytes)
        # With the largest first, programs' needs overlap the most.
        order = sorted(needs, key=lambda name: -sizes(needs[name]))
        place_of = {name: places.arena + at for at, name in enumerate(order)}

        def place(buffer: Buffer) -> int:
            return (
                place_of[buffer.number]
                if buffer.home is Home.ARENA
                else places.first[buffer.home] + buffer.number
            )

        numbers: list[Size] = []
        starts: dict[tuple[Size, ...], int] = {}
        self.steps = []
        for names, (number, (stage, record, _)) in zip(spaces, run):
            if record not in starts:
                starts[record] = len(numbers)
                numbers += record
            own = *map(place, plan.launches[number].buffers), *map(place_of.__getitem__, names)
            own += (*[places.all_checks] * stage.setting.is_guarded, places.table)
            function = variants.routines.of_launch[number].functions[stage]
            self.steps.append(
                Step(function, stage.group_size, own, starts[record], isinstance(record[0], int))
            )
        self.numbers = Formulas([*numbers, *(needs[name] for name in order)])  # the table, and then the arena
        self.table_length = len(numbers)
        self.packed = struct.Struct(f"{len(numbers)}{variants.routines.index_dtype.char}").pack
        self.replays: dict[tuple[int, ...], list[Replay]] = {}  # by where a long run stops for the device


class Variants:
    def __init__(self, plan: Plan, places: Places, routines: Routines) -> None:
        self.plan, self.places, self.routines = plan, places, routines
        written = {buffer for launch in plan.launches for buffer in launch.written}
        cases: dict[_Case, int] = {}
        self.case_of_launch = []
        for launch, routine in zip(plan.launches, routines.of_launch):
            settled = frozenset(slot for slot, buffer in enumerate(launch.buffers) if buffer not in written)
            self.case_of_launch.append(cases.setdefault(_Case(routine, launch.sizes, settled), len(cases)))
        self._cases = list(cases)
        self._by_calls: dict[_Calls, Variant] = {}
        self._asked: dict[Question, None] = {}
        self._index, self._lock = _Index([]), threading.RLock()

    def _calls_of(self, case: _Case, values: Evaluator) -> tuple[SizedCall, ...]:
        pairs = zip(case.routine.kernel.dims, case.dims)
        renamed: dict[Dim, Size] = {dim: size for dim, size in pairs if dim != size}
        sizes, found = Sizes(values, renamed, case.settled, self._asked), []
        for stage, groups, arguments in case.routine.lowering.calls(sizes):
            if not sizes.is_zero(groups):
                checks = [len(self.plan.graph.checks)] * stage.setting.is_guarded
                record = sizes.in_run(groups), *checks, *case.dims, *map(sizes.in_run, arguments)
                nbytes = (sizes.in_run(space.nbytes(sizes)) for space in stage.workspaces)
                found.append(SizedCall(stage, record, tuple(nbytes)))
        return tuple(found)

    def at(self, sizes: Evaluator) -> Variant:
        index = self._index
        if variant := index.variants.get(index.answers(sizes)):
            return variant
        with self._lock:
            return self._work_out(sizes)

    def _work_out(self, sizes: Evaluator) -> Variant:
        calls = tuple(self._calls_of(case, sizes) for case in self._cases)
        if len(self._by_calls) >= _VARIANTS_KEPT and calls not in self._by_calls:
            self._index.variants.clear()
            del self._by_calls[next(iter(self._by_calls))]
        variant = self._by_calls.get(calls) or self._by_calls.setdefault(calls, Variant(self, calls, sizes))
        if len(self._asked) != self._index.count or len(self._index.variants) >= _ANSWERS_KEPT:
            self._index = _Index(list(self._asked))
        self._index.variants[self._index.answers(sizes)] = variant
        return variant


class _Index:
    """Variants, by the answers to all that templates have asked so far."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.count, self._formulas = len(questions), Formulas([size for size, _ in questions])
        self._kept: list[Callable[[int], int]] = [kept for _, kept in questions]
        self.variants: dict[tuple[int, ...], Variant] = {}

    def answers(self, sizes: Evaluator) -> tuple[int, ...]:
        return tuple(map(call, self._kept, self._formulas(sizes)))
