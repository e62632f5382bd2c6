"""Folds over a small sliding window, such as pools and depthwise filters. Neighbours share their loads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from graphc.backends.llvm.template import contiguity, cost_of
from graphc.codegen.folds import Accumulator, fold_passes, only_folds
from graphc.codegen.scope import Scope
from graphc.codegen.serial import every_index
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.structured import MAX, MIN
from graphc.schedule.kernels import LOOKUP, Axes, Loops, extent, loads_in, with_formulas
from graphc.symbolic import Dim, Size, at_most, linear_in, substitute

_UNROLLED, _SMALL_WINDOW = 27, 9  # terms


def is_few(terms: Size, folds: Sequence[Node]) -> bool:
    """Whether to unroll them, which lets their addresses and guards rise out of the loops around."""
    return isinstance(terms, int) and 0 < terms <= _UNROLLED and cost_of(walk(folds)) <= _UNROLLED * 2


def each_index(axes: Axes) -> list[dict[Dim, int]]:
    indices = itertools.product(*(range(int(variable.extent)) for variable in axes))
    return [dict(zip(axes, index)) for index in indices]


def in_any_order(folds: Sequence[Node]) -> bool:
    return all(fold["reduce"] in (MAX, MIN) for fold in folds)


def _is_strided(kernel: Loops, folds: Sequence[Node]) -> bool:
    """Whether its lanes skip every second pixel, which makes each load costly."""
    return {linear_in(load["offset"], kernel.outer[-1]) for load in loads_in(folds)} - {0} == {2}


def _sliding_taps(kernel: Loops, folds: Sequence[Node]) -> list[Dim]:
    strides = (1, 2) if in_any_order(folds) or _is_strided(kernel, folds) else (1,)
    return [
        tap
        for load in loads_in(folds)
        for tap in kernel.inner
        if (step := linear_in(load["offset"], tap)) is not None and step != 0
        for stride in strides
        if linear_in(load["offset"], kernel.outer[-2]) == stride * step and not at_most(tap.extent, stride)
    ]


def as_stencil(kernel: Loops) -> Loops | None:
    """The kernel, if its window slides along the outer axis before the last.

    The taps of a large window that lie along that axis come last, to be unrolled.
    """
    if len(kernel.outer) < 2 or not only_folds(kernel) or any(node.op is LOOKUP for node in kernel.nodes):
        return None
    (folds,), last = fold_passes(kernel), kernel.outer[-1]
    sliding = _sliding_taps(kernel, folds)
    if (
        not sliding
        or not is_few(sliding[0].extent, folds)
        or not (_is_strided(kernel, folds) or contiguity(kernel.roots, last) > 0)
    ):
        return None
    if is_few(extent(kernel.inner), folds):
        return kernel
    return replace(kernel, inner=(*(tap for tap in kernel.inner if tap != sliding[0]), sliding[0]))


def rolled(axes: Axes, folds: Sequence[Node]) -> int:
    """How many of the first axes stay loops."""
    return next(at for at in range(len(axes) + 1) if at == len(axes) or is_few(extent(axes[at:]), folds))


def neighbours(kernel: Loops) -> int:
    (folds,) = fold_passes(kernel)
    shares_much = in_any_order(folds) or _is_strided(kernel, folds)
    return 2 if at_most(extent(kernel.inner), _SMALL_WINDOW) and not shares_much else 4


def _shared_groups(kernel: Loops, loops: int) -> list[list[dict[Dim, int]]]:
    """The unrolled taps. A maximum may go in any order, so neighbours share that of a whole line of them."""
    taps, (folds,) = each_index(kernel.inner[loops:]), fold_passes(kernel)
    sliding = next(iter(_sliding_taps(kernel, folds)), None)
    if sliding not in kernel.inner[loops:] or not in_any_order(folds):
        return [[index] for index in taps]
    return [[index for index in taps if index[sliding] == at] for at in range(int(sliding.extent))]


def reduce_neighbours(row: Scope, kernel: Loops, count: int) -> None:
    """With the window's indices written into their terms, equal loads are one node."""
    across, (folds,) = kernel.outer[-2], fold_passes(kernel)
    terms, loops = [fold.inputs[0] for fold in folds], rolled(kernel.inner, folds)
    totals = [[Accumulator(row.k, fold, row.lanes) for fold in folds] for _ in range(count)]
    with every_index(row, kernel.inner[:loops]) as line:
        for group, (step, own) in itertools.product(_shared_groups(kernel, loops), enumerate(totals)):
            placed = (
                with_formulas(terms, partial(substitute, replacements={**index, across: across + step}))
                for index in group
            )
            for total, *its_terms in zip(own, *placed):
                total.add(reduce(total.combine, map(line.spread, its_terms)))
    for step, own in enumerate(totals):
        results = {fold: total.result() for fold, total in zip(folds, own)}
        replace(row, known=results).at({across: row.bound[across] + step}).store(kernel.stores)
