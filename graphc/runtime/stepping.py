"""Running steps. Each stretch and each body is an executable of its own, so every device has loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from graphc.backends import host_memory
from graphc.backends.interface import Executable, Outcome, Pause, Rounds, SizedRun, Timing
from graphc.backends.syncs import SYNCS
from graphc.errors import IndexRangeError, LimitError, LinAlgError, NaNError, ShapeError
from graphc.ir.control import types_given
from graphc.ir.graph import NO_FAULT
from graphc.ir.host import HOST_FUNCTIONS
from graphc.ir.node import Node
from graphc.ir.sources import value_of
from graphc.runtime.binding import OverflowGuard
from graphc.schedule.plan import Plan
from graphc.schedule.stepped_plan import SteppedPlan
from graphc.schedule.steps import Branch, HostCall, Loop, ReadSize, Step, Stretch
from graphc.symbolic import Evaluator, product
from graphc.tensors.storage import HOST, Memory

_SIZES_KEPT = 64  # for each size from data
# Called after each round of a while loop that goes on, with the rounds so far. It may raise.
ROUND_WATCHER: ContextVar[Callable[[int], None] | None] = ContextVar("round_watcher", default=None)


class OnEntry(NamedTuple):
    """Work on a loop's constants, done each time that the loop starts."""

    executable: Executable
    sources: tuple[int, ...]  # the body's arguments that it reads
    first: int  # the first of those that it gives


class StepAtFault(Exception):
    """The cause of an error in a step. Only the runner knows the line of its `node`."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Callee(NamedTuple):
    """One region of a step, compiled."""

    executable: Executable
    guard: OverflowGuard
    frozen: Sequence[int | None]  # for each argument, the caller's frozen or prepared one that it is
    on_entry: Sequence[OnEntry] | None  # None unless it takes a loop's other constants for frozen too

    def held_from(self, buffers: Sequence[Any | None]) -> list[Any | None]:
        return [None if at is None else buffers[at] for at in self.frozen]


class _Held(NamedTuple):
    buffers: Sequence[Any]
    of_callees: list[list[Any]]  # by step


class SteppedExecutable:
    def __init__(
        self, plan: SteppedPlan, callees: Sequence[Sequence[Callee]], memory: Memory, compiled: bool
    ) -> None:
        self.plan, self.callees, self.memory, self.compiled = plan, callees, memory, compiled
        self.steps = steps = [step for step, _ in plan.steps]
        self.dead: list[list[int]] = [[] for _ in steps]  # the registers that nothing reads after each step
        for register, at in {x: at for at, step in enumerate(steps) for x in step.reads}.items():
            self.dead[at].append(register)

    def hold(self, buffers: Sequence[Any | None]) -> _Held:
        return _Held(
            buffers, [[x.executable.hold(x.held_from(buffers)) for x in own] for own in self.callees]
        )

    def at(self, sizes: Evaluator, threads: int | None) -> _SizedSteps:
        return _SizedSteps(self, sizes, threads)

    def source(self, launch: int) -> str:
        (at, number), own = next(pair for pair in self.plan.ranges.items() if launch in pair[1])
        return self.callees[at][number].executable.source(launch - own.start)

    def straight_parts(self, first: int = 0) -> Iterator[tuple[int, Plan, Executable]]:
        """The regions that have no steps, at any depth, each after the number of its first launch."""
        for (at, number), launches in self.plan.ranges.items():
            own, start = self.callees[at][number].executable, first + launches.start
            if isinstance(own, SteppedExecutable):
                yield from own.straight_parts(start)
            else:
                yield start, self.plan.steps[at][1][number], own


def with_part(whole: Executable, old: Executable, new: Executable) -> Executable:
    """With `new` wherever `old` runs."""
    if not isinstance(whole, SteppedExecutable):
        return new if whole is old else whole
    whole = copy(whole)
    whole.callees = [
        [x._replace(executable=with_part(x.executable, old, new)) for x in own] for own in whole.callees
    ]
    return whole


class _SizedSteps(SizedRun):
    """At the sizes that are known so far. A callee is sized when it is reached, so only then can it fail."""

    def __init__(self, executable: SteppedExecutable, sizes: Evaluator, threads: int | None) -> None:
        self.executable, self.sizes, self.threads = executable, sizes, threads
        for requirement, place in executable.plan.graph.requirements:
            if all(str(x) in sizes.values for x in requirement.dims):
                requirement.check(sizes, place)
        self._callees: dict[tuple[int, int], SizedRun] = {}
        self._continuations: dict[int, _SizedSteps] = {}

    @property
    def workspace_bytes(self) -> int:
        """Of the stretches that come before the first size from data."""
        steps, known = self.executable.steps, list[int]()
        for at, step in enumerate(steps):
            if isinstance(step, ReadSize):
                break
            if isinstance(step, Stretch | Loop):
                known.append(self.callee(at, 0).workspace_bytes)
        return max(known, default=0)

    def callee(self, step: int, number: int) -> SizedRun:
        if (sized := self._callees.get((step, number))) is None:
            callee = self.executable.callees[step][number]
            callee.guard.check(self.sizes)
            sized = self._callees[step, number] = callee.executable.at(self.sizes, self.threads)
        return sized

    def after(self, step: ReadSize, size: int) -> _SizedSteps:
        if (found := self._continuations.get(size)) is None:
            if not 0 <= size < 2**62:
                kind = ShapeError if size < 0 else LimitError
                raise kind(f"{step.node['name']}: the data gives {size:,} as a size") from StepAtFault(
                    step.node
                )
            if len(self._continuations) >= _SIZES_KEPT:
                self._continuations.clear()
            sizes = Evaluator({**self.sizes.values, str(step.node["dim"]): size})
            found = self._continuations[size] = _SizedSteps(self.executable, sizes, self.threads)
        return found

    def run(
        self,
        held: _Held,
        fed: Mapping[int, Any],
        fetch: bool,
        timings: list[Timing] | None = None,
        pause: Pause | None = None,
    ) -> Outcome:
        return _Run(self, held, fed, timings, pause).outcome(fetch)

    def call(self, held: _Held, fed: Mapping[int, Any], pause: Pause | None) -> list[Any]:
        return _Run(self, held, fed, None, pause).outputs()

    def prepare(self, held: _Held) -> list[Any]:
        return self.call(held, {}, None)


class _Run:
    def __init__(
        self,
        sized: _SizedSteps,
        held: _Held,
        fed: Mapping[int, Any],
        timings: list[Timing] | None,
        pause: Pause | None,
    ) -> None:
        self._sized, self._held, self._timings, self._pause = sized, held, timings, pause
        self._of_callees = held.of_callees.copy()
        self._executable, self._memory = sized.executable, sized.executable.memory
        self._last_size: Node | None = None
        self._registers = {
            at: self._memory.upload(x) if type(x) is np.ndarray else x for at, x in fed.items()
        }

    def _read(self, step: Step) -> list[Any]:
        return [self._registers[at] if at in self._registers else self._held.buffers[at] for at in step.reads]

    def _fed(self, at: int, number: int, values: Sequence[Any]) -> dict[int, Any]:
        frozen = self._executable.callees[at][number].frozen
        return {place: value for place, value in enumerate(values) if frozen[place] is None}

    def _run(self, at: int, number: int, values: Sequence[Any], fetch: bool) -> Outcome:
        own = None if self._timings is None else list[Timing]()
        held, fed = self._of_callees[at][number], self._fed(at, number, values)
        outcome = self._sized.callee(at, number).run(held, fed, fetch, own, self._pause)
        if own and self._timings is not None:
            first, sizes = self._executable.plan.ranges[at, number].start, self._sized.sizes
            self._timings += [replace(x, launch=first + x.launch, sizes=x.sizes or sizes) for x in own]
        return outcome

    def _call(self, at: int, number: int, values: Sequence[Any]) -> list[Any]:
        if self._pause:
            self._pause()
        if self._timings is not None:
            return self._run(at, number, values, fetch=False).outputs
        held, fed = self._of_callees[at][number], self._fed(at, number, values)
        return self._sized.callee(at, number).call(held, fed, self._pause)

    def _enter(self, at: int, constants: Sequence[Any]) -> None:
        (callee,) = self._executable.callees[at]
        if callee.on_entry is None:
            return
        buffers = [*constants, *callee.held_from(self._held.buffers)[len(constants) :]]
        for executable, sources, first in callee.on_entry:
            held = executable.hold([buffers[source] for source in sources])
            prepared = executable.at(Evaluator({}), self._sized.threads).call(held, {}, self._pause)
            buffers[first : first + len(prepared)] = prepared
        self._of_callees[at] = [callee.executable.hold(buffers)]

    def _loop(self, at: int, step: Loop, values: list[Any]) -> list[Any]:
        node, memory, sizes = step.node, self._memory, self._sized.sizes
        first, second = node["constants"], node["constants"] + node["carries"]
        constants, carries, sequences = values[:first], values[first:second], values[second:]
        length = None if node["length"] is None else sizes(node["length"])
        stacked = node["regions"][0].graph.outputs[len(carries) :]
        try:
            if memory is HOST:
                nbytes = (length or 0) * sum(sizes(x.nbytes) for x in stacked)
                host_memory.require(nbytes, f"a loop of {length or 0:,} rounds")
            stacks = [memory.empty((length or 0, *sizes.shape(x.shape)), x.dtype) for x in stacked]
        except LimitError as error:
            raise error from StepAtFault(node)
        if length == 0 or (length is None and not memory.download(carries[0])):
            # Copies, since the last stretch may overwrite an argument while it reads these.
            return [*map(memory.copy, carries), *stacks]
        self._enter(at, constants)
        watcher = ROUND_WATCHER.get() if length is None else None
        if self._timings is None and watcher is None:
            rounds = Rounds(first, carries, sequences, stacks, length, node["reverse"])
            held, fed = self._of_callees[at][0], self._fed(at, 0, constants)
            if (finals := self._sized.callee(at, 0).loop(held, fed, rounds, self._pause)) is not None:
                return finals + stacks
        for row in count() if length is None else range(length)[:: -1 if node["reverse"] else 1]:
            results = self._call(at, 0, [*constants, *carries, *(memory.row(x, row) for x in sequences)])
            carries = results[: len(carries)]
            for stack, value in zip(stacks, results[len(carries) :]):
                memory.set_row(stack, row, value)
            if length is None and not memory.download(carries[0]):
                break
            if watcher:
                watcher(row + 1)
        return carries + stacks

    def _host_call(self, at: int, node: Node, values: Sequence[Any]) -> list[Any]:
        if self._pause:
            self._pause()
        memory, sizes, types, before = self._memory, self._sized.sizes, types_given(node), SYNCS.count
        arrays = list(map(memory.download, values))
        SYNCS.count, begin = before + 1, perf_counter()  # on every device, the launches before it have ended
        try:
            nbytes = sum(sizes(product(shape)) * dtype.itemsize for shape, dtype in types)
            host_memory.require(nbytes, node["function"])
            with np.errstate(all="ignore"):
                found = HOST_FUNCTIONS[node["function"]].run(node, *arrays)
                # Copies, since a later stretch may overwrite an input while it reads these.
                results = [np.array(x, dtype, order="C") for x, (_, dtype) in zip(found, types, strict=True)]
        except (LimitError, LinAlgError) as error:
            raise error from StepAtFault(node)
        assert [x.shape for x in results] == [sizes.shape(shape) for shape, _ in types], "kernels trust these"
        if self._timings is not None:
            self._timings.append(
                Timing(self._executable.plan.starts[at], perf_counter() - begin, sizes, node)
            )
        return list(map(memory.upload, results))

    def _results(self, at: int, step: Step) -> list[Any]:
        values = self._read(step)
        if isinstance(step, Stretch):
            return self._call(at, 0, values)
        if isinstance(step, Loop):
            return self._loop(at, step, values)
        if isinstance(step, Branch) and (known := value_of(step.node.inputs[0])) is not None:
            return self._call(at, 0 if known else 1, values[1:])  # as `remat`'s is, which needs no sync
        if isinstance(step, HostCall):
            return self._host_call(at, step.node, values)
        before = SYNCS.count
        value = self._memory.download(values[0]).item()
        if isinstance(step, Branch):
            return self._call(at, 0 if value else 1, values[1:])
        SYNCS.count = before + 1  # on every device, what follows can be sized only now
        self._last_size = step.node
        self._sized = self._sized.after(step, value)
        return []

    def _until_last(self) -> tuple[int, list[Any]]:
        """It gives the last stretch's number and arguments."""
        *steps, last = self._executable.steps
        for at, step in enumerate(steps):
            self._registers |= {x: y for x, y in zip(step.writes, self._results(at, step)) if x is not None}
            for register in self._executable.dead[at]:
                self._registers.pop(register, None)
        return len(steps), self._read(last)

    def outcome(self, fetch: bool) -> Outcome:
        try:
            at, values = self._until_last()
            return self._run(at, 0, values, fetch)
        except (ShapeError, IndexRangeError, LimitError, LinAlgError, NaNError) as error:
            # A size or a value that came from a bad index is not the cause.
            is_from_data = self._last_size or isinstance(error, LinAlgError | NaNError)
            if is_from_data and set(faults := self._faults_so_far()) - {NO_FAULT}:
                return Outcome([], [], faults)
            if self._last_size and isinstance(error, LimitError) and not error.__cause__:
                raise error from StepAtFault(self._last_size)
            raise

    def _faults_so_far(self) -> list[int]:
        last = self._executable.steps[-1]
        registers = dict(zip(last.regions[0].arguments, last.reads))
        found = (self._registers.get(registers.get(check, -1)) for check in last.regions[0].graph.checks)
        return [NO_FAULT if fault is None else self._memory.download(fault).item() for fault in found]

    def outputs(self) -> list[Any]:
        at, values = self._until_last()
        return self._call(at, 0, values)
