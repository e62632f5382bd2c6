"""Reshaping a kernel's loops so that its addresses are simple. The order of a sum does not change."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.schedule.kernels import (
    Attention,
    Axes,
    Fourier,
    Kernel,
    Loops,
    Sort,
    formula_of,
    variables_under,
    with_formulas,
)
from graphc.symbolic import Dim, Size, axis, linear_in, substitute, variables

AnyKernel = TypeVar("AnyKernel", bound=Kernel)


class _Refinement:
    def __init__(self, formulas: list[Size]) -> None:
        self.current = {formula: formula for formula in formulas}

    def _substitute(self, replacements: dict[Dim, Size]) -> None:
        self.current = {old: substitute(new, replacements) for old, new in self.current.items()}

    def _divisor(self, variable: Dim, may_be_shifted: bool) -> Size | None:
        """A factor of the variable's extent that some formula divides it by."""
        pending = [formula for formula in self.current.values() if isinstance(formula, Dim)]
        while pending:
            for atom in pending.pop().atoms:
                if variable in atom.variables and not atom.is_variable:
                    dividend, divisor = atom.args
                    is_own = dividend == variable or (may_be_shifted and isinstance(dividend - variable, int))
                    if atom.op in ("//", "%") and is_own and variable.extent % divisor == 0:
                        return divisor
                    pending += [arg for arg in atom.args if isinstance(arg, Dim)]
        return None

    def split(self, axes: Axes, may_be_shifted: bool = False) -> Axes:
        """Two loops in place of one whose variable is divided."""
        pending, done = list(axes), []
        while pending:
            variable = pending.pop(0)
            divisor = self._divisor(variable, may_be_shifted)
            if divisor is None or divisor == variable.extent:
                done.append(variable)
                continue
            coarse, fine = axis(f"{variable}a", variable.extent // divisor), axis(f"{variable}b", divisor)
            self._substitute({variable: coarse * divisor + fine})
            pending[:0] = [coarse, fine]
        return tuple(done)

    def _are_one_run(self, coarse: Dim, fine: Dim) -> bool:
        for formula in self.current.values():
            long_step, short_step = linear_in(formula, coarse), linear_in(formula, fine)
            if short_step is None or coarse in variables(short_step) or long_step != short_step * fine.extent:
                return False
        return True

    def merge(self, axes: Axes) -> Axes:
        """One loop in place of neighbours that every formula steps through as one."""
        merged = list(axes[:1])
        for fine in axes[1:]:
            if self._are_one_run(merged[-1], fine):
                coarse = merged.pop()
                merged.append(axis(f"{fine}m", coarse.extent * fine.extent))
                self._substitute({coarse: 0, fine: merged[-1]})
            else:
                merged.append(fine)
        return tuple(merged)


@lru_cache(maxsize=256)
def with_simple_axes(kernel: AnyKernel) -> AnyKernel:
    if isinstance(kernel, Sort) or (isinstance(kernel, Loops) and kernel.is_ragged):
        return kernel
    groups = {"batch": kernel.batch} if isinstance(kernel, Attention) else kernel.axis_groups
    if isinstance(kernel, Fourier):
        del groups["inner"]
    refinement = _Refinement([formula_of(node) for node in kernel.nodes])
    refined = {name: refinement.merge(refinement.split(axes)) for name, axes in groups.items()}
    return kernel if refined == groups else kernel.with_formulas(refinement.current.__getitem__, refined)


def with_phases_last(kernel: Loops) -> Loops:
    """Its last axis in two, where a formula such as `(i + 1) // 2` is plain for each rest of `i`."""
    refinement = _Refinement([formula_of(node) for node in kernel.nodes])
    outer = (*kernel.outer[:-1], *refinement.split(kernel.outer[-1:], may_be_shifted=True))
    if outer == kernel.outer:
        return kernel
    return kernel.with_formulas(refinement.current.__getitem__, {"outer": outer})


def with_merged_axes(value: Node, *groups: Axes) -> tuple[Node, list[Axes]]:
    """One operand may step through axes as one that the rest of its kernel keeps apart."""
    refinement = _Refinement([formula_of(node) for node in walk([value])])
    merged = list(map(refinement.merge, groups))
    return with_formulas([value], refinement.current.__getitem__)[0], merged


def with_shared_heads_as_queries(kernel: Attention) -> Attention:
    """Interleave the heads that share their keys (GQA) with the queries, so decoding reads those once."""
    (query,), head = kernel.query, kernel.batch[-1]
    key_side = variables_under(kernel.k, kernel.v, kernel.diagonal or kernel.k)
    if kernel.is_gradient or head in key_side or not isinstance(head.extent, int) or head.extent < 2:
        return kernel
    both = axis("queries", query.extent * head.extent)
    apart: dict[Dim, Size] = {query: both // head.extent, head: both % head.extent}
    groups = {"batch": kernel.batch[:-1] or (axis("batch", 1),), "query": (both,)}
    return replace(
        kernel.with_formulas(lambda formula: substitute(formula, apart), groups), heads=head.extent
    )
