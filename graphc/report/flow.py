"""Which launches wrote what each launch reads, followed through the steps and into the bodies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from graphc.schedule.buffers import Buffer, Home
from graphc.schedule.plan import Plan
from graphc.schedule.stepped_plan import SteppedPlan
from graphc.schedule.steps import Branch, HostCall, Loop, ReadSize


class Supply(NamedTuple):
    """Where a value comes from: launches, or else one of the program's arguments, or a prepared weight."""

    writers: tuple[int, ...] = ()
    argument: int | None = None


class Flow:
    """A carry comes from before its loop: what one round hands to the next is left out."""

    def __init__(self, plan: Plan, arguments: int) -> None:
        self.reads: list[dict[Buffer, Supply]] = []  # by launch
        self.arguments: list[Sequence[Supply]] = []  # by launch, those of its step
        self.deciders: list[Supply] = []  # for each of the plan's headings, what it waits for
        self.outputs = self._follow(plan, [Supply(argument=at) for at in range(arguments)])

    def _follow(self, plan: Plan, arguments: Sequence[Supply]) -> list[Supply]:
        if isinstance(plan, SteppedPlan):
            return self._follow_steps(plan, arguments)
        writers: dict[Buffer, tuple[int, ...]] = {}

        def supply(buffer: Buffer) -> Supply:
            is_given = (
                buffer not in writers and buffer.home is Home.ARGUMENT and buffer.number < len(arguments)
            )
            return arguments[buffer.number] if is_given else Supply(writers.get(buffer, ()))

        for number, launch in enumerate(plan.launches, len(self.reads)):
            # The writers of one buffer's parts follow each other, and its readers follow them all.
            self.reads.append(
                {
                    x: Supply(writers[x][-1:]) if x in writers and x in launch.written else supply(x)
                    for x in launch.buffers
                    if x in writers or x.home is Home.ARGUMENT
                }
            )
            self.arguments.append(arguments)
            writers |= {buffer: (*writers.get(buffer, ()), number) for buffer in launch.written}
        return list(map(supply, plan.table.outputs))

    def _follow_steps(self, plan: SteppedPlan, arguments: Sequence[Supply]) -> list[Supply]:
        registers, results = defaultdict(Supply, enumerate(arguments)), list[Supply]()
        for step, plans in plan.steps:
            values, sides = [registers[at] for at in step.reads], []
            if isinstance(step, ReadSize):
                self.deciders.append(values[0])
            for own in plans:
                if isinstance(step, Branch):
                    self.deciders.append(values[0])
                elif isinstance(step, Loop):
                    is_while = step.node["length"] is None
                    self.deciders.append(values[step.node["constants"]] if is_while else Supply())
                sides.append(self._follow(own, values[1:] if isinstance(step, Branch) else values))
            results = [Supply(sum((x.writers for x in either), ())) for either in zip(*sides)]
            if isinstance(step, HostCall):
                writers = sum((x.writers for x in values), ())
                self.deciders.append(Supply(writers) if writers else values[0])
                results = [self.deciders[-1]] * len(step.writes)
            registers |= {at: x for at, x in zip(step.writes, results) if at is not None}
        return results
