"""The shapes that a product's tiles may have, and a model of what each costs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from graphc.backends.opencl.nvidia.engine import LINE_BYTES, PANEL
from graphc.backends.opencl.nvidia.ptx import WARP_GROUP
from graphc.symbolic import ceil_div, round_up

# The figures are fitted to an H100's times for 39 shapes, in cycles and in bytes for each cycle.
_MULTIPLY_ADDS = 2048  # that a compute unit's tensor cores do
_THROTTLING = 0.17  # how much longer they take when all units' are at work
_SHARED, _RECEIVED = 51, 86  # a unit's share of the L2 cache's rate, and what its local memory takes
_MEMORY = 1550
# How much longer lines take that start inside a cache line, or that are half zeros.
_STRADDLING, _FILLING = 1.85, 2.2
_PAIRED = 0.75  # and those of the longer side, if two work-groups share them. The shorter side's gain nothing
_RESULT_CYCLES, _WORK_CYCLES = 0.023, 0.11  # for a warp group to store a result, and for each further `work`
_PART_CYCLES = 0.5  # for a compute unit to join a result
_START_CYCLES, _CLUSTER_CYCLES, _TASK_CYCLES, _JOIN_CYCLES = 3500, 700, 190, 3400
_CROWDING, _LONG = 1.05, 24  # with two residents, one compute unit may get both while another has none
_MOST_PARTS, _FEWEST_STEPS = 16, 3
_SAMPLES = [32, 64, 128, 256, 512, 1024, 1536, 3072, 5120, 8192, 20480, 131072]  # of a size that is not fixed
# Each tiling is a kernel to compile. Large weights get more, since every few rows more call for another.
# So do smaller ones if lines straddle: only the largest tiles read few enough of those.
_LARGE = 1 << 22
_MOST_AND_LEAST_GAIN = {False: (3, 1.015), True: (6, 1.002)}


class Tiling(NamedTuple):
    rows: int
    columns: int
    groups: int = 2  # warp groups that multiply. With one, two work-groups fit a compute unit
    take_turns: bool = False  # each warp group has tiles of its own; otherwise they share each tile's rows
    stacked: int = 1  # work-groups, one above the other, that share the copying of the right side
    abreast: int = 1  # and those side by side, which share that of the left

    @property
    def cluster(self) -> int:
        return self.stacked * self.abreast

    @property
    def residents(self) -> int:
        return 2 if self.groups == 1 else 1

    @property
    def sums(self) -> int:
        """That each thread holds."""
        return self.rows * self.columns // WARP_GROUP // (1 if self.take_turns else self.groups)

    def __str__(self) -> str:
        notes = ["one warp group"] * (self.groups == 1) + ["in turns"] * self.take_turns
        notes += [f"in clusters of {self.stacked} x {self.abreast}"] * (self.cluster > 1)
        return ", ".join([f"{self.rows} x {self.columns}", *notes])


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
        """A cluster's all count, even those beyond the last row or column."""
        down = ceil_div(self.rows, tiling.rows * tiling.stacked)
        return self.batch * down * ceil_div(self.columns, tiling.columns * tiling.abreast) * tiling.cluster


class Costs(NamedTuple):
    """What sets one kernel apart from another of the same sizes."""

    units: int
    work: float  # on a result, relative to only storing it in 16 bits
    straddles: tuple[bool, bool]  # whether each side's lines start inside cache lines
    columns_in_panels: bool  # the right side lies along its columns, so it is copied 64 at a time


_ALONE, _STACKED, _ABREAST = (1, 1), (2, 1), (1, 2)
HOPPER_TILINGS = [
    *(Tiling(64, columns, groups=1) for columns in (32, 64)),
    *(Tiling(64, columns, take_turns=True) for columns in (64, 128)),
    *(Tiling(128, 64, 2, True, *x) for x in (_ALONE, _STACKED)),
    *(Tiling(128, 128, 2, True, *x) for x in (_ALONE, _STACKED, _ABREAST)),
    Tiling(128, 160, 2, True, *_STACKED),
    *(Tiling(128, 128, 2, False, *x) for x in (_STACKED, _ABREAST)),
    *(Tiling(128, 192, 2, False, *x) for x in (_ALONE, _STACKED)),
    *(Tiling(*shape, 2, False, *_STACKED) for shape in ((128, 256), (256, 192))),
]


def _soft_maximum(a: float, b: float) -> float:
    """Of two times that overlap, though not perfectly."""
    return math.pow(a**4 + b**4, 1 / 4)


def _step_cycles(tiling: Tiling, problem: Problem, costs: Costs, tasks: int) -> float:
    def weighted(lines: int, straddles: bool, sharers: int, is_longer: bool) -> float:
        return lines * (_STRADDLING / sharers if straddles else _PAIRED if is_longer and sharers > 1 else 1)

    columns = round_up(tiling.columns, PANEL) if costs.columns_in_panels else tiling.columns
    left = weighted(tiling.rows, costs.straddles[0], tiling.abreast, problem.rows >= problem.columns)
    left *= _FILLING if problem.rows <= tiling.rows * tiling.stacked // 2 else 1
    right = weighted(columns, costs.straddles[1], tiling.stacked, problem.columns >= problem.rows)
    copying = (left + right) * LINE_BYTES / _SHARED * min(tasks / costs.units, 1)
    busy_share = tasks / max(round_up(tasks, costs.units), 1)
    multiplying = tiling.rows * tiling.columns * PANEL / _MULTIPLY_ADDS * (1 + _THROTTLING * busy_share)
    return _soft_maximum(max(multiplying, (tiling.rows + columns) * LINE_BYTES / _RECEIVED), copying)


def cycles(choice: Choice, problem: Problem, costs: Costs) -> float:
    (tiling, parts), units = choice, costs.units
    tasks, steps = problem.tiles(tiling) * parts, ceil_div(ceil_div(problem.inner, PANEL), parts)
    summing = steps * _step_cycles(tiling, problem, costs, tasks)
    each_result = _RESULT_CYCLES + _WORK_CYCLES * (costs.work - 1) if parts == 1 else 4 * _RESULT_CYCLES
    finishing = _TASK_CYCLES + tiling.rows * tiling.columns * each_result
    rounds = ceil_div(tasks, units)
    if tiling.take_turns or tiling.residents > 1:
        total = summing + finishing + (rounds - 1) * max(summing, (summing + finishing) / 2)
    else:
        total = rounds * (summing + finishing / tiling.groups)
    batch, rows, inner, columns = problem
    total = _soft_maximum(total, 2 * batch * ((rows + columns) * inner + rows * columns) / _MEMORY)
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
    weights = problems[0].inner * problems[0].columns
    most, gain = _MOST_AND_LEAST_GAIN[weights >= (_LARGE // 4 if any(costs.straddles) else _LARGE)]
    while len(found) < most:
        more = min(([*found, tiling] for tiling in tilings), key=slowdown)
        if slowdown(more) * gain >= slowdown(found):
            break
        found = more
    for tiling in found.copy():
        if (fewer := [x for x in found if x != tiling]) and slowdown(fewer) <= slowdown(found) * gain:
            found = fewer
    return found
