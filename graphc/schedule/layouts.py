"""Matching the order of a kernel's loops with the order of a value's axes in memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from graphc.ir.node import Node
from graphc.schedule.buffers import Order
from graphc.schedule.kernels import Axes, at_start, loads_in, variables_under
from graphc.symbolic import Dim, Index, Size, linear_in, nominal, substitute, variables

_SPEEDS = 8  # powers of 4 that are tried as numbers of steps


def _after_steps(formula: Size, axes: Axes, variable: Dim, steps: int = 1) -> Size:
    return substitute(formula, dict.fromkeys(axes, 0) | {variable: steps})


def stride_of(offset: Size, axes: Axes, variable: Dim) -> float:
    """Roughly. A variable that is divided moves only after some steps, or comes back near to where it was."""
    first = at_start(offset, axes)
    moves = (nominal(_after_steps(offset, axes, variable, steps) - first) / steps for steps in (1, 2, 4, 8))
    return min(map(abs, filter(None, moves)), default=0)


def by_stride(axes: Axes, offset: Size) -> Axes:
    """The loop order that walks through `offset` most directly. Axes that it ignores keep their places."""
    moving = [variable for variable in axes if linear_in(offset, variable) != 0]
    ordered = iter(sorted(moving, key=lambda variable: -stride_of(offset, axes, variable)))
    return tuple(next(ordered) if variable in moving else variable for variable in axes)


def order_of_loads(axes: Axes, values: Sequence[Node]) -> Axes:
    """That of the first load which moves along them all, or else their own."""
    offsets = (load["offset"] for load in loads_in(values))
    return next((by_stride(axes, offset) for offset in offsets if variables(offset).issuperset(axes)), axes)


def goes_down_columns(values: Iterable[Node], across: Dim, inner: Collection[Dim]) -> bool:
    """Whether each term that it loads lies beside that of the next row."""
    terms = [x for x in loads_in(list(values)) if {across} < variables_under(x) & {across, *inner}]
    return bool(terms) and all(linear_in(load["offset"], across) == 1 for load in terms)


def layout_for(position: Index, loop_order: Axes) -> Order:
    """The order of a value's axes in which its kernel writes it front to back."""

    def speed(at: int) -> tuple[int, int]:
        """Its last loop, and how soon that moves it."""
        used = variables(position[at])
        rank = max((rank for rank, variable in enumerate(loop_order) if variable in used), default=-1)
        if rank < 0 or linear_in(position[at], loop_order[rank]) is not None:
            return rank, 0
        first = at_start(position[at], loop_order)
        moved = (
            _after_steps(position[at], loop_order, loop_order[rank], 4**x) != first for x in range(_SPEEDS)
        )
        return rank, -next((x for x, has_moved in enumerate(moved) if has_moved), _SPEEDS)

    order = sorted(range(len(position)), key=speed)
    moving = [at for at in order if position[at] != 0]
    return None if moving == sorted(moving) else tuple(order)
