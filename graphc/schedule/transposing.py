"""Which buffers of a kernel to transpose in a launch of their own.

Where its operands lie in different orders, a CPU would gather some of them. That takes several times as
long as transposing them in tiles.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphc.ir.node import Node
from graphc.schedule.buffers import Buffer
from graphc.schedule.kernels import Axes, extent
from graphc.schedule.layouts import layout_for, stride_of
from graphc.symbolic import Dim, Index, linear_in, nominal, variables

_GATHER_COST, _FEWEST_STEPS = 4, 1 << 14  # against transposing an element
_SHORTEST_RUN, _FULL_RUN = 7, 16
_NEAR = range(-1, 7)  # steps that loads and shuffles cover


class Access(NamedTuple):
    node: Node
    buffer: Buffer
    position: Index
    is_looked_up: bool = False  # then it has only about this position


class Transpositions(NamedTuple):
    lanes: Dim  # the loop along which the buffers then agree
    orders: Mapping[Node, tuple[int, ...] | None]
    cost: int


def _along(lanes: Dim, accesses: Sequence[Access], loops: Axes) -> Transpositions:
    orders, cost = dict[Node, tuple[int, ...] | None](), 0
    for node, buffer, position, is_looked_up in accesses:
        step = linear_in(offset := buffer.offset(position), lanes)
        if step in (0, 1) or (step in _NEAR and not is_looked_up):
            continue
        order = layout_for(position, (*(x for x in loops if x != lanes), lanes))
        turned = Buffer(buffer.shape, buffer.dtype, order=order).offset(position)
        helps = 0 < stride_of(turned, loops, lanes) <= 1 < stride_of(offset, loops, lanes)
        gathering = _GATHER_COST * nominal(extent(tuple(variables(offset).intersection(loops))))
        if helps and buffer.dtype.itemsize > 1 and nominal(node.size) < gathering:
            cost += nominal(node.size) * (node not in orders)
            orders.setdefault(node, order)
        else:
            cost += gathering
    return Transpositions(lanes, orders, cost)


def transpositions(accesses: Sequence[Access], loops: Axes, choices: Axes) -> Transpositions | None:
    """The cheapest, for lanes along one of `choices`; or None if nothing is to be transposed."""
    if nominal(extent(loops)) < _FEWEST_STEPS:
        return None
    # Short axes may join into a long run, but not a window's taps.
    has_windows = all(2 * nominal(access.node.size) <= nominal(extent(loops)) for access in accesses)
    shortest = _FULL_RUN if has_windows else _SHORTEST_RUN
    plans = [_along(x, accesses, loops) for x in choices if nominal(x.extent) >= shortest]
    best = min(plans, key=lambda plan: plan.cost, default=None)
    return best if best and best.orders else None
