"""Folds over a small sliding window, such as pools and depthwise filters. Neighbours share their loads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from graphc.backends.llvm.template import contiguity, cost_of
from graphc.codegen.folds import Accumulator, fold_passes, only_folds
from graphc.codegen.scope import Scope
from graphc.codegen.serial import every_index
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.schedule.kernels import LOOKUP, Axes, Loops, extent, loads_in, with_formulas
from graphc.symbolic import Dim, Size, at_most, linear_in, substitute

_UNROLLED = 27  # terms


def is_few(terms: Size, folds: Sequence[Node]) -> bool:
    """Whether to unroll them, which lets their addresses and guards rise out of the loops around."""
    return isinstance(terms, int) and 0 < terms <= _UNROLLED and cost_of(walk(folds)) <= _UNROLLED * 2


def each_index(axes: Axes) -> list[dict[Dim, int]]:
    indices = itertools.product(*(range(int(variable.extent)) for variable in axes))
    return [dict(zip(axes, index)) for index in indices]


def as_stencil(kernel: Loops) -> Loops | None:
    """The kernel, if its window slides one step at a time along the outer axis before the last.

    The taps of a large window that lie along that axis come last, to be unrolled.
    """
    if len(kernel.outer) < 2 or not only_folds(kernel) or any(node.op is LOOKUP for node in kernel.nodes):
        return None
    (folds,), (*_, across, last) = fold_passes(kernel), kernel.outer
    sliding = [
        tap
        for load in loads_in(folds)
        for tap in kernel.inner
        if linear_in(load["offset"], across) == linear_in(load["offset"], tap) not in (0, None)
    ]
    if not sliding or not is_few(sliding[0].extent, folds) or contiguity(kernel.roots, last) <= 0:
        return None
    if is_few(extent(kernel.inner), folds):
        return kernel
    return replace(kernel, inner=(*(tap for tap in kernel.inner if tap != sliding[0]), sliding[0]))


def rolled(axes: Axes, folds: Sequence[Node]) -> int:
    """How many of the first axes stay loops."""
    return next(at for at in range(len(axes) + 1) if at == len(axes) or is_few(extent(axes[at:]), folds))


def neighbours(kernel: Loops) -> int:
    return 2 if at_most(extent(kernel.inner), _UNROLLED) else 4


def reduce_neighbours(row: Scope, kernel: Loops) -> None:
    """With the window's indices written into their terms, equal loads are one node."""
    across, (folds,) = kernel.outer[-2], fold_passes(kernel)
    terms, loops = [fold.inputs[0] for fold in folds], rolled(kernel.inner, folds)
    totals = [[Accumulator(row.k, fold, row.lanes) for fold in folds] for _ in range(neighbours(kernel))]
    with every_index(row, kernel.inner[:loops]) as line:
        for index, (step, own) in itertools.product(each_index(kernel.inner[loops:]), enumerate(totals)):
            placed = with_formulas(terms, partial(substitute, replacements={**index, across: across + step}))
            for total, term in zip(own, placed):
                total.add(line.spread(term))
    for step, own in enumerate(totals):
        results = {fold: total.result() for fold, total in zip(folds, own)}
        replace(row, known=results).at({across: row.bound[across] + step}).store(kernel.stores)
