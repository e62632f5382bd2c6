"""The shapes that a product's tiles may have, and a model of what each costs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from graphc.backends.opencl.nvidia.engine import LINE_BYTES, PANEL
from graphc.symbolic import ceil_div

# The figures are fitted to an H100's times for 35 shapes, in cycles and in bytes for each cycle.
_MULTIPLY_ADDS = 2048  # that a compute unit's tensor cores do
_ALONE, _SHARED = 70, 54  # what one compute unit can take from the L2 cache, and its share when all do
_RECEIVED = 90  # what its local memory takes, a cluster's copies included
_MEMORY, _STREAMED = 1900, 28  # from memory: for the whole device, and for one work-group
_STRADDLING, _FILLING = 2.4, 2  # how much longer lines take that start inside a cache line, or are half zeros
_RESULT_CYCLES, _PART_CYCLES = (
    0.11,
    0.45,
)  # for a warp group to store a result, and a compute unit to join one
_START_CYCLES, _CLUSTER_CYCLES, _TASK_CYCLES, _JOIN_CYCLES = 2500, 500, 500, 4000
_CROWDING, _LONG = 1.1, 24  # with two residents, one compute unit may get both while another has none
_MOST_PARTS, _FEWEST_STEPS = 16, 3
_SAMPLES = [32, 64, 128, 256, 512, 1024, 1536, 3072, 5120, 8192, 20480, 131072]  # of a size that is not fixed
# Each tiling is a kernel to compile. Large weights get more, since every few rows more call for another.
_LARGE = 1 << 22
_MOST_AND_LEAST_GAIN = {False: (3, 1.015), True: (6, 1.002)}


class Tiling(NamedTuple):
    rows: int
    columns: int
    groups: int = 2  # warp groups that multiply. With one, two work-groups fit a compute unit
    take_turns: bool = False  # each warp group has tiles of its own; otherwise they share each tile's rows
    cluster: int = 1  # work-groups, one above the other, that share the copying of the right side

    @property
    def residents(self) -> int:
        return 2 if self.groups == 1 else 1

    def __str__(self) -> str:
        notes = ["one warp group"] * (self.groups == 1) + ["in turns"] * self.take_turns
        return ", ".join([f"{self.rows} x {self.columns}", *notes, *["in pairs"] * (self.cluster > 1)])


class Choice(NamedTuple):
    tiling: Tiling
    parts: int = 1  # that the sum is split into

    def __str__(self) -> str:
        return f"{self.tiling}, split-K in {self.parts}" if self.parts > 1 else str(self.tiling)


class Problem(NamedTuple):
    batch: int
    rows: int
    inner: int
    columns: int

    def tiles(self, tiling: Tiling) -> int:
        """A cluster's all count, even those below the last row."""
        down = ceil_div(self.rows, tiling.rows * tiling.cluster) * tiling.cluster
        return self.batch * down * ceil_div(self.columns, tiling.columns)


class Costs(NamedTuple):
    """What sets one kernel apart from another of the same sizes."""

    units: int
    work: float  # on a result, relative to only storing it in 16 bits
    straddles: tuple[bool, bool]  # whether each side's lines start inside cache lines


HOPPER_TILINGS = [
    *(Tiling(64, columns, groups=1) for columns in (32, 64)),
    *(Tiling(64, columns, take_turns=True) for columns in (32, 64)),
    Tiling(64, 64, take_turns=True, cluster=2),
    *(Tiling(128, columns, take_turns=True, cluster=x) for columns in (64, 128) for x in (1, 2)),
    *(Tiling(128, columns, cluster=x) for columns in (128, 192, 256) for x in (1, 2)),
    Tiling(256, 192, cluster=2),
]


def cycles(choice: Choice, problem: Problem, costs: Costs) -> float:
    (tiling, parts), units = choice, costs.units
    tasks, steps = problem.tiles(tiling) * parts, ceil_div(ceil_div(problem.inner, PANEL), parts)
    left, right = (_STRADDLING if straddles else 1 for straddles in costs.straddles)
    left *= _FILLING if problem.rows <= tiling.rows * tiling.cluster // 2 else 1
    lines = tiling.rows * left + tiling.columns * right / tiling.cluster
    copying = lines * LINE_BYTES / min(_ALONE, _SHARED * units / min(tasks, units))
    receiving = (tiling.rows + tiling.columns) * LINE_BYTES / _RECEIVED
    # Copies cost power even where they hide behind the products, and a GPU under load is short of that.
    summing = steps * (
        max(tiling.rows * tiling.columns * PANEL / _MULTIPLY_ADDS, copying, receiving) + copying / 8
    )
    finishing = _TASK_CYCLES + tiling.rows * tiling.columns * _RESULT_CYCLES * (
        costs.work if parts == 1 else 4
    )
    rounds = ceil_div(tasks, units)
    if tiling.take_turns or tiling.residents > 1:
        total = summing + finishing + (rounds - 1) * max(summing, (summing + finishing) / 2)
    else:
        total = rounds * (summing + finishing / tiling.groups)
    batch, rows, inner, columns = problem
    nbytes = 2 * batch * ((rows + columns) * inner + rows * columns)
    total = math.hypot(total, nbytes / min(_MEMORY, _STREAMED * tasks))
    total *= _CROWDING if tiling.residents > 1 and steps > _LONG else 1
    joining = _JOIN_CYCLES + batch * rows * columns * parts * _PART_CYCLES / units
    return _START_CYCLES + _CLUSTER_CYCLES * (tiling.cluster > 1) + total + joining * (parts > 1)


def choices(tilings: Sequence[Tiling], problem: Problem, units: int) -> Iterator[Choice]:
    steps = ceil_div(problem.inner, PANEL)
    for tiling in tilings:
        most = min(
            units * tiling.residents // max(problem.tiles(tiling), 1), steps // _FEWEST_STEPS, _MOST_PARTS
        )
        for parts in range(1, max(most, 1) + 1):
            if ceil_div(steps, ceil_div(steps, parts)) == parts:  # no part is empty
                yield Choice(tiling, parts)


def best(tilings: Sequence[Tiling], problem: Problem, costs: Costs) -> Choice:
    return min(choices(tilings, problem, costs.units), key=lambda choice: cycles(choice, problem, costs))


def samples(fixed: Sequence[int | None], factors: Sequence[int]) -> list[Problem]:
    """Typical problems. Sizes that are not `fixed` are multiples of their `factors`, and grow together."""
    free = max(fixed.count(None), 1)
    grown = (
        Problem(
            *(
                size or max(round(scale ** (1 / free)) // factor, 1) * factor
                for size, factor in zip(fixed, factors)
            )
        )
        for scale in (sample * 8 ** (free - 1) for sample in _SAMPLES)
    )
    return list(dict.fromkeys(grown))


def worth_building(tilings: Sequence[Tiling], problems: Sequence[Problem], costs: Costs) -> list[Tiling]:
    """The few tilings that together come closest to the best on all the problems."""
    times = {x: [cycles(best([x], problem, costs), problem, costs) for problem in problems] for x in tilings}
    least = list(map(min, zip(*times.values())))

    def slowdown(some: Sequence[Tiling]) -> float:
        """A mean in which the worst count the most."""
        ratios = [min(times[x][at] for x in some) / time for at, time in enumerate(least)]
        return math.pow(sum(ratio**8 for ratio in ratios) / len(ratios), 1 / 8)

    found = list(min(combinations(tilings, min(len(tilings), 2)), key=slowdown))
    most, gain = _MOST_AND_LEAST_GAIN[problems[0].inner * problems[0].columns >= _LARGE]
    while len(found) < most:
        more = min(([*found, tiling] for tiling in tilings), key=slowdown)
        if slowdown(more) * gain >= slowdown(found):
            break
        found = more
    for tiling in found.copy():
        if (fewer := [x for x in found if x != tiling]) and slowdown(fewer) <= slowdown(found) * gain:
            found = fewer
    return found
