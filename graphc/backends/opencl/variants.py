"""A plan's calls at given sizes. Most sizes make the same calls, and differ only in the table of integers."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Sequence
from itertools import cycle
from operator import call
from typing import NamedTuple, TypeAlias

from graphc.backends.opencl.launcher import Replay, Step
from graphc.backends.opencl.routes import Route
from graphc.backends.opencl.routines import Routine, Routines
from graphc.backends.opencl.sizes import Question, Sizes
from graphc.backends.opencl.template import Stage
from graphc.schedule.buffers import Buffer, Home
from graphc.schedule.plan import Plan
from graphc.symbolic import Dim, Evaluator, Formulas, Size, largest

_ANSWERS_KEPT, _VARIANTS_KEPT, _INDEXES_KEPT = 4096, 64, 32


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
        self.steps, is_cache_shrunk = [], False
        for names, (number, (stage, record, _)) in zip(spaces, run):
            if record not in starts:
                starts[record] = len(numbers)
                numbers += record
            own = *map(place, plan.launches[number].buffers), *map(place_of.__getitem__, names)
            own += (*[places.all_checks] * stage.setting.is_guarded, places.table)
            function = variants.routines.of_launch[number].functions[stage]
            may_overlap = not (is_cache_shrunk and stage.needs_cache)
            is_cache_shrunk = stage.shrinks_cache or (is_cache_shrunk and may_overlap)
            is_exact = isinstance(record[0], int)
            self.steps.append(Step(function, stage.group_size, own, starts[record], is_exact, may_overlap))
        self.numbers = Formulas([*numbers, *(needs[name] for name in order)])  # the table, and then the arena
        self.table_length = len(numbers)
        self.packed = struct.Struct(f"{len(numbers)}{variants.routines.index_dtype.char}").pack
        self.replays: dict[tuple[int, ...], list[Replay]] = {}  # by where a long run stops for the device
        self.route: Route | None = None  # of the last run, for as long as the replays are bound to it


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
        # The last one used comes first. Small sizes are spared the finer questions that large ones are asked.
        self._indexes: list[_Index] = []
        self._lock = threading.RLock()

    def _calls_of(self, case: _Case, values: Evaluator, asked: dict[Question, None]) -> tuple[SizedCall, ...]:
        pairs = zip(case.routine.kernel.dims, case.dims)
        renamed: dict[Dim, Size] = {dim: size for dim, size in pairs if dim != size}
        sizes, found = Sizes(values, renamed, case.settled, asked), []
        for stage, groups, arguments in case.routine.lowering.calls(sizes):
            if not sizes.is_zero(groups):
                checks = [len(self.plan.graph.checks)] * stage.setting.is_guarded
                record = sizes.in_run(groups), *checks, *case.dims, *map(sizes.in_run, arguments)
                nbytes = (sizes.in_run(space.nbytes(sizes)) for space in stage.workspaces)
                found.append(SizedCall(stage, record, tuple(nbytes)))
        return tuple(found)

    def at(self, sizes: Evaluator) -> Variant:
        for index in (indexes := self._indexes):
            if variant := index.variants.get(index.answers(sizes)):
                if index is not indexes[0]:
                    self._put_first(index)
                return variant
        with self._lock:
            return self._work_out(sizes)

    def _put_first(self, index: _Index) -> None:
        with self._lock:
            self._indexes = [index, *(x for x in self._indexes if x is not index)][:_INDEXES_KEPT]

    def _work_out(self, sizes: Evaluator) -> Variant:
        asked: dict[Question, None] = {}
        calls = tuple(self._calls_of(case, sizes, asked) for case in self._cases)
        if len(self._by_calls) >= _VARIANTS_KEPT and calls not in self._by_calls:
            self._indexes = []
            del self._by_calls[next(iter(self._by_calls))]
        variant = self._by_calls.get(calls) or self._by_calls.setdefault(calls, Variant(self, calls, sizes))
        index = next((x for x in self._indexes if x.questions == asked.keys()), None) or _Index(list(asked))
        if len(index.variants) >= _ANSWERS_KEPT:
            index.variants.clear()
        index.variants[index.answers(sizes)] = variant
        self._put_first(index)
        return variant


class _Index:
    """Variants, by the answers to the one set of questions that led to each."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.questions, self._formulas = frozenset(questions), Formulas([size for size, _ in questions])
        self._kept: list[Callable[[int], int]] = [kept for _, kept in questions]
        self.variants: dict[tuple[int, ...], Variant] = {}

    def answers(self, sizes: Evaluator) -> tuple[int, ...]:
        return tuple(map(call, self._kept, self._formulas(sizes)))
