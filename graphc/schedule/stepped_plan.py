"""The plans of a graph's steps as one, for reports. Nothing is built from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, repeat, zip_longest
from typing import NamedTuple

from graphc.ir.control import types_given
from graphc.ir.elementwise import COPY
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT
from graphc.locks import cached_property
from graphc.schedule.buffers import Launch
from graphc.schedule.plan import Plan, Table
from graphc.schedule.steps import HostCall, Loop, ReadSize, Step, Stretch
from graphc.symbolic import Size, product
from graphc.symbolic.extremes import envelope, upper_bound


class Heading(NamedTuple):
    """A loop, one side of a branch, a host call, or a size from data."""

    launches: range  # those under it; for the last two, none, at their place
    depth: int
    node: Node
    side: int


@dataclass(frozen=True)
class SteppedPlan(Plan):
    steps: Sequence[tuple[Step, Sequence[Plan]]]

    @cached_property
    def table(self) -> Table:
        """Its slots are a bound: the most that it holds beside the arena, and then the arena's."""
        last = self.steps[-1][1][0].table
        arenas = (_parts(plan)[1] for _, plans in self.steps for plan in plans)
        slots = [envelope(map(self._at_most, x)) for x in (self._held(), *zip_longest(*arenas, fillvalue=0))]
        results = [replace(x, shape=tuple(map(self._at_most, x.shape))) for x in last.results]
        return Table(list(self._launches()), last.outputs, last.updates, results, slots)

    def _held(self) -> Iterator[Size]:
        """The bytes of the registers during each step, with its own results, but for the last one's."""
        last_read = {x: at for at, (step, _) in enumerate(self.steps) for x in step.reads}
        live: dict[int, Size] = {}
        held: Size = 0
        for at, (step, plans) in enumerate(self.steps[:-1]):
            written = own = [x.nbytes for plan in plans[:1] for x in plan.graph.outputs]
            if isinstance(step, HostCall):
                written = own = [product(shape) * dtype.itemsize for shape, dtype in types_given(step.node)]
            if isinstance(step, Loop):
                count = step.node["carries"]
                written = own[:count] + [size * step.node["length"] for size in own[count:]]
                own = own + written
            yield held + sum(own) + envelope(_parts(plan)[0] for plan in plans)
            kept = {x: size for x, size in zip(step.writes, written) if x is not None}
            live.update(kept)
            held += sum(kept.values()) - sum(live.pop(x, 0) for x in step.reads if last_read[x] == at)
        yield held

    def _launches(self) -> Iterator[Launch]:
        """Regions share their arguments' nodes, so a copy of one has no line but that of its step."""
        makers: dict[int | None, Node] = {}  # by register
        for step, plans in self.steps:
            for launch in (launch for plan in plans for launch in plan.launches):
                if launch.copies_for or any(node.op is not COPY for node in launch.computes):
                    yield launch
                elif isinstance(step, Stretch):
                    read = [
                        step.reads[x.inputs[0]["number"]]
                        for x in launch.computes
                        if x.inputs[0].op is ARGUMENT and x.inputs[0]["number"] < len(step.reads)
                    ]
                    yield replace(launch, copies_for=next(filter(None, map(makers.get, read)), None))
                else:
                    yield replace(launch, copies_for=step.node)
            made = plans[0].graph.outputs if isinstance(step, Stretch) else repeat(step.node)
            makers.update(zip(step.writes, made))

    def _at_most(self, size: Size) -> Size:
        sizes = (step.node for step, _ in self.steps if isinstance(step, ReadSize))
        return upper_bound(size, {x["dim"]: x["most"] for x in sizes if x["most"] is not None})

    @cached_property
    def ranges(self) -> dict[tuple[int, int], range]:
        """The launches of each step's each region."""
        found, start = {}, 0
        for at, (_, plans) in enumerate(self.steps):
            for number, plan in enumerate(plans):
                found[at, number] = range(start, start := start + len(plan.launches))
        return found

    @cached_property
    def starts(self) -> list[int]:
        """For each step, how many launches come before it."""
        return list(accumulate((sum(len(x.launches) for x in plans) for _, plans in self.steps), initial=0))

    @property
    def headings(self) -> list[Heading]:
        found, launches = list[Heading](), range(0)
        for at, (step, plans) in enumerate(self.steps):
            if isinstance(step, ReadSize | HostCall):
                found.append(Heading(range(launches.stop, launches.stop), 0, step.node, 0))
            for side, plan in enumerate(plans):
                launches = self.ranges[at, side]
                if not isinstance(step, Stretch):
                    found.append(Heading(launches, 0, step.node, side))
                for inner in plan.headings if isinstance(plan, SteppedPlan) else ():
                    own = launches[inner.launches.start : inner.launches.stop]
                    found.append(inner._replace(launches=own, depth=inner.depth + 1))
        return found


def _parts(plan: Plan) -> tuple[Size, list[Size]]:
    """What it holds between its own steps, and the slots of the arena, which all steps share."""
    slots = plan.table.slots
    return (slots[0], slots[1:]) if isinstance(plan, SteppedPlan) else (0, slots)
