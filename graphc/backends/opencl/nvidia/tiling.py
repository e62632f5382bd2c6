"""The shapes that a product's tiles may have, and a model of what each costs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from graphc.backends.opencl.nvidia.engine import PANEL
from graphc.symbolic import ceil_div

_MULTIPLY_ADDS = 2048  # that a compute unit's tensor cores do in a cycle
# Bytes in a cycle: what one compute unit can take from the L2 cache, and its share when all do.
_ALONE, _SHARED = 56, 44
_MEMORY_BYTES = 2400  # for the whole device
# Cycles: for a warp group to finish one result, to fill the pipeline, and to join a split's parts.
_RESULT_CYCLES, _START_CYCLES, _JOIN_CYCLES = 0.14, 1500, 3000
_MOST_PARTS, _FEWEST_STEPS = 16, 3
_SAMPLES = [64 << shift for shift in range(13)]  # of a size that is not fixed
_MOST_TILINGS, _LEAST_GAIN = 3, 1.03  # each one more is a kernel to compile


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


HOPPER_TILINGS = [
    *(Tiling(64, columns, groups=1) for columns in (32, 64, 128)),
    *(Tiling(64, columns, take_turns=True) for columns in (32, 64)),
    *(Tiling(64, columns, take_turns=True, cluster=2) for columns in (64, 96, 128, 256)),
    *(Tiling(128, columns, take_turns=True, cluster=x) for columns in (64, 96, 128) for x in (1, 2)),
    *(Tiling(128, columns, cluster=x) for columns in (128, 192, 256) for x in (1, 2)),
    *(Tiling(128, columns, cluster=2) for columns in (96, 160)),
]


def cycles(choice: Choice, problem: Problem, units: int, work: float) -> float:
    """`work` is what finishing a result costs, relative to only storing it."""
    tiling, parts = choice
    tasks, steps = problem.tiles(tiling) * parts, ceil_div(ceil_div(problem.inner, PANEL), parts)
    rate = min(_ALONE, _SHARED * units / min(tasks, units))
    lines = min(tiling.rows, problem.rows) + min(tiling.columns, problem.columns) / tiling.cluster
    summing = steps * max(tiling.rows * tiling.columns * PANEL / _MULTIPLY_ADDS, lines * PANEL * 2 / rate)
    finishing = tiling.rows * tiling.columns * _RESULT_CYCLES * (work if parts == 1 else 1)
    rounds = ceil_div(tasks, units)
    if tiling.take_turns or tiling.residents > 1:
        total = summing + finishing + (rounds - 1) * max(summing, (summing + finishing) / 2)
    else:
        total = rounds * (summing + finishing / tiling.groups)
    results = problem.batch * problem.rows * problem.columns
    nbytes = 2 * (problem.batch * problem.inner * problem.columns + results)
    joining = (parts > 1) * (_JOIN_CYCLES + results * parts * 8 / (_SHARED * units))
    # Memory is a floor for every tiling, but among those that reach it the quicker is still the safer.
    return _START_CYCLES + max(total, nbytes / _MEMORY_BYTES + total / 8) + joining


def choices(tilings: Sequence[Tiling], problem: Problem, units: int) -> Iterator[Choice]:
    steps = ceil_div(problem.inner, PANEL)
    for tiling in tilings:
        most = min(
            units * tiling.residents // max(problem.tiles(tiling), 1), steps // _FEWEST_STEPS, _MOST_PARTS
        )
        for parts in range(1, max(most, 1) + 1):
            if ceil_div(steps, ceil_div(steps, parts)) == parts:  # no part is empty
                yield Choice(tiling, parts)


def best(tilings: Sequence[Tiling], problem: Problem, units: int, work: float) -> Choice:
    return min(choices(tilings, problem, units), key=lambda choice: cycles(choice, problem, units, work))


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


def worth_building(
    tilings: Sequence[Tiling], problems: Sequence[Problem], units: int, work: float
) -> list[Tiling]:
    """The few tilings that together come closest to the best on all the problems."""
    times = {
        tiling: [cycles(best([tiling], problem, units, work), problem, units, work) for problem in problems]
        for tiling in tilings
    }
    least = list(map(min, zip(*times.values())))

    def slowdown(some: Sequence[Tiling]) -> float:
        return sum(min(times[x][at] for x in some) / time for at, time in enumerate(least)) / len(least)

    found: list[Tiling] = []
    for count in range(1, _MOST_TILINGS + 1):
        better = list(min(combinations(tilings, count), key=slowdown, default=found))
        if not found or slowdown(better) * _LEAST_GAIN < slowdown(found):
            found = better
    return found
