"""Folds over a small sliding window, such as pools and depthwise filters. Neighbours share their loads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from graphc.backends.llvm.template import contiguity, cost_of
from graphc.codegen.folds import Accumulator, fold_passes, only_folds
from graphc.codegen.scope import Scope
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.schedule.kernels import LOOKUP, Axes, Loops, extent, loads_in, with_formulas
from graphc.symbolic import Dim, Size, linear_in, substitute

_UNROLLED = 27  # terms


def is_few(terms: Size, folds: Sequence[Node]) -> bool:
    """Whether to unroll them, which lets their addresses and guards rise out of the loops around."""
    return isinstance(terms, int) and 0 < terms <= _UNROLLED and cost_of(walk(folds)) <= _UNROLLED * 2


def each_index(axes: Axes) -> list[dict[Dim, int]]:
    indices = itertools.product(*(range(int(variable.extent)) for variable in axes))
    return [dict(zip(axes, index)) for index in indices]


def is_stencil(kernel: Loops) -> bool:
    """Whether its window slides one step at a time along the outer axis before the last."""
    if len(kernel.outer) < 2 or not only_folds(kernel) or any(node.op is LOOKUP for node in kernel.nodes):
        return False
    (folds,), (*_, across, last) = fold_passes(kernel), kernel.outer
    slides = any(
        linear_in(load["offset"], across) == linear_in(load["offset"], tap) not in (0, None)
        for load in loads_in(folds)
        for tap in kernel.inner
    )
    return slides and is_few(extent(kernel.inner), folds) and contiguity(kernel.roots, last) > 0


def reduce_pair(row: Scope, kernel: Loops) -> None:
    """Two neighbours. With the window's indices written into their terms, equal loads are one node."""
    across, (folds,) = kernel.outer[-2], fold_passes(kernel)
    terms = [fold.inputs[0] for fold in folds]
    totals = [[Accumulator(row.k, fold, row.lanes) for fold in folds] for _ in range(2)]
    for index, (step, own) in itertools.product(each_index(kernel.inner), enumerate(totals)):
        placed = with_formulas(terms, partial(substitute, replacements={**index, across: across + step}))
        for total, term in zip(own, placed):
            total.add(row.spread(term))
    for step, own in enumerate(totals):
        results = {fold: total.result() for fold, total in zip(folds, own)}
        replace(row, known=results).at({across: row.bound[across] + step}).store(kernel.stores)
