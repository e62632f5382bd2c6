"""Which buffers of a kernel to transpose in a launch of their own.

Where its operands lie in different orders, a CPU would gather some of them. That takes several times as
long as transposing them in tiles.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import NamedTuple

from graphc.ir.node import Node
from graphc.schedule.buffers import Buffer, Order
from graphc.schedule.expressions import Expressions
from graphc.schedule.fusion import Group
from graphc.schedule.kernels import SHUFFLED_STRIDES, Axes, extent
from graphc.schedule.layouts import layout_for, stride_of
from graphc.symbolic import Dim, Index, linear_in, nominal, variables

_GATHER_COST, _FEWEST_STEPS = 4, 1 << 14  # against transposing an element
_SHORTEST_RUN, _FULL_RUN = 7, 12
_SMALL_WINDOW = 27
_LONG_COLUMN = 1 << 12
_ENLARGED = 0.75  # at most this share of the result's size


class _Access(NamedTuple):
    node: Node
    buffer: Buffer
    position: Index
    is_looked_up: bool  # then it has only about this position


class Transpositions(NamedTuple):
    lanes: Dim  # the loop along which the buffers then agree
    orders: Mapping[Node, Order]
    cost: int


def _along(lanes: Dim, accesses: Sequence[_Access], loops: Axes, terms: Axes) -> Transpositions:
    orders, cost = dict[Node, Order](), 0
    # Down a few long columns, threads would share every cache line.
    is_column = lanes in terms and nominal(lanes.extent) >= _LONG_COLUMN
    shuffled = (-1,) if is_column else SHUFFLED_STRIDES
    for node, buffer, position, is_looked_up in accesses:
        step = linear_in(offset := buffer.offset(position), lanes)
        if step in (0, 1) or (step in shuffled and not is_looked_up):
            continue
        order = layout_for(position, (*(x for x in loops if x != lanes), lanes))
        turned = Buffer(buffer.shape, buffer.dtype, order=order).offset(position)
        helps = 0 < stride_of(turned, loops, lanes) <= 1 < stride_of(offset, loops, lanes)
        reads = extent(tuple(variables(offset).intersection(loops)))
        gathering = _GATHER_COST * nominal(reads)
        # With a dim of its own, it may be any number of times larger than the part that is read.
        is_bounded = variables(node.size) <= variables(reads) and nominal(node.size) < gathering
        if helps and is_bounded and buffer.dtype.itemsize > 1:
            cost += nominal(node.size) * (node not in orders)
            orders.setdefault(node, order)
        else:
            cost += gathering
    return Transpositions(lanes, orders, cost)


def _cheapest(
    accesses: Sequence[_Access], loops: Axes, choices: Axes, terms: Axes = ()
) -> Transpositions | None:
    """For lanes along one of `choices`; or None if nothing is to be transposed."""
    # Short axes may join into a long run, but not a window's taps.
    overlaps = all(2 * nominal(access.node.size) <= nominal(extent(loops)) for access in accesses)
    shortest = dict.fromkeys(choices, _FULL_RUN if overlaps else _SHORTEST_RUN)
    if len(terms) > 1 and nominal(extent(terms)) <= _SMALL_WINDOW:
        # Half-empty vectors along a row cost less than transposing pixels that few windows read.
        shortest[choices[1]] -= 4
    plans = [_along(x, accesses, loops, terms) for x in choices if nominal(x.extent) >= shortest[x]]
    best = min(plans, key=lambda plan: plan.cost, default=None)
    return best if best and best.orders else None


class Transposer:
    """`copy` adds a launch that copies a value from one buffer to another, for a group."""

    def __init__(
        self,
        buffers: MutableMapping[Node, Buffer],
        copy: Callable[[Node, Buffer, Buffer, Group], None],
        is_on: bool,
    ) -> None:
        self._buffers, self._copy, self._is_on = buffers, copy, is_on
        self._copies: dict[tuple[Node, Order], Buffer] = {}

    def _may_pay(self, loops: Axes) -> bool:
        return self._is_on and nominal(extent(loops)) >= _FEWEST_STEPS

    def _accesses(self, built: Expressions, stored: Mapping[Node, Index]) -> list[_Access]:
        return [
            _Access(node, self._buffers[node], plain := tuple(map(built.as_if_in_order, at)), plain != at)
            for node, at in (*built.loaded, *stored.items())
        ]

    def for_loops(
        self, built: Expressions, stored: Mapping[Node, Index], outer: Axes, inner: Axes
    ) -> Transpositions | None:
        if not self._may_pay(outer + inner):
            return None
        if inner:
            return _cheapest(self._accesses(built, stored), outer + inner, (inner[-1], *outer[::-1]), inner)
        # An elementwise kernel transposes in tiles itself, but what it enlarges takes less time beforehand.
        most = _ENLARGED * nominal(extent(outer))
        return _cheapest(
            [x for x in self._accesses(built, {}) if nominal(x.node.size) <= most], outer, outer[-1:]
        )

    def for_scatter(self, group: Group, values: Node, index: Index) -> Expressions:
        """To build it with. Its values follow its table, which is row-major."""
        if self._may_pay(loops := tuple(at for at in index if isinstance(at, Dim))):
            (trial := Expressions(self._buffers)).read(values, index)
            if found := _cheapest(self._accesses(trial, {}), loops, loops[-1:]):
                return self.reading(trial, found, group)
        return Expressions(self._buffers)

    def reading(self, built: Expressions, found: Transpositions, group: Group) -> Expressions:
        """To build the kernel again, from copies. Later kernels share those."""
        own = {}
        for node, _ in built.loaded:
            if node in found.orders:
                if (key := (node, found.orders[node])) not in self._copies:
                    self._copies[key] = Buffer(node.shape, node.dtype, order=found.orders[node])
                    self._copy(node, self._buffers[node], self._copies[key], group)
                own[node] = self._copies[key]
        return Expressions(ChainMap(own, self._buffers))
