"""Turning one element of a graph's node into a scalar expression: views fold into its loads' offsets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import DType
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, FORMULA, IOTA, constant, constant_with_shape
from graphc.ir.structured import GATHER
from graphc.ir.views import CONCAT, View
from graphc.schedule.buffers import Buffer
from graphc.schedule.channels import ROW_MAJOR
from graphc.schedule.fusion import loops_in
from graphc.schedule.kernels import ALWAYS, LOAD, LOOKUP, variables_under
from graphc.symbolic import Index, Shape, Size, at_most, axis, substitute, variables
from graphc.tensors.shapes import replaced


class Context(NamedTuple):
    guard: Node = ALWAYS  # where it is false the index may be out of range, and nothing may be loaded
    lookups: tuple[Node, ...] = ()  # what the index's data-dependent variables stand for
    plain_guard: Node = ALWAYS  # all of the guard that an index without those variables needs

    def within(self, inside: Node, is_plain: bool) -> Context:
        plain = both(self.plain_guard, inside) if is_plain else self.plain_guard
        return self._replace(guard=both(self.guard, inside), plain_guard=plain)

    def for_index(self, index: Index) -> Context:
        if any(_lookups_for(at, self) for at in index):
            return self
        return Context(self.plain_guard, (), self.plain_guard)


TOP = Context()
_MOST_TAPS = 16  # of a resizing filter


def both(first: Node, second: Node) -> Node:
    return second if first is ALWAYS else first if second is ALWAYS else ew.AND(first, second)


def converted(value: Node, dtype: DType) -> Node:
    return value if value.dtype == dtype else ew.CAST(value, dtype=dtype)


def widened(value: Node) -> Node:
    return converted(value, dtypes.working(value.dtype))


def _lookups_for(formula: Size, context: Context) -> list[Node]:
    used = variables(formula) if context.lookups else frozenset()
    return [lookup for lookup in context.lookups if lookup["variable"] in used]


def number(formula: Size, context: Context = TOP) -> Node:
    if isinstance(formula, int):
        return constant(formula, dtypes.int64)
    return FORMULA(*_lookups_for(formula, context), formula=formula)


class Expressions:
    """Builds the expressions of one kernel, and numbers the buffers that they touch."""

    def __init__(self, stored: Mapping[Node, Buffer]) -> None:
        self._stored = stored
        self._known: dict[tuple[Node, Index, Context], Node] = {}
        self._lookups: dict[tuple[Node, Size], Node] = {}
        self.at_hand: dict[Node, Node] = {}  # the kernel's own values, each at its position
        self.slots: dict[Buffer, int] = {}
        self.computed: dict[Node, None] = {}
        self.loaded: dict[tuple[Node, Index], None] = {}

    def slot(self, buffer: Buffer) -> int:
        return self.slots.setdefault(buffer, len(self.slots))

    def place(self, buffer: Buffer, index: Index, context: Context = TOP) -> Node:
        offset = buffer.offset(index)
        lookups = _lookups_for(offset, context)
        return LOAD(
            context.guard, *lookups, slot=self.slot(buffer), offset=offset, shape=(), dtype=buffer.dtype
        )

    def read(self, node: Node, index: Index, context: Context = TOP) -> Node:
        if node in self.at_hand:
            return self.at_hand[node]
        key = (node, index, context)
        if key not in self._known:
            if stored := self._stored.get(node):
                self._known[key], self.loaded[node, index] = self.place(stored, index, context), None
            else:
                self._known[key] = self.compute(node, index, context)
        return self._known[key]

    def as_if_in_order(self, formula: Size) -> Size:
        """With each index that is looked up along one loop, as in resizing, taken for that loop's own."""
        for (value, _), lookup in self._lookups.items():
            loops = list(loops_in(variables_under(value)))
            loops = [x for x in loops if len(loops) == 1 or not at_most(x.extent, _MOST_TAPS)]
            if len(loops) == 1:
                formula = substitute(formula, {lookup["variable"]: loops[0]})
        return formula

    def compute(self, node: Node, index: Index, context: Context = TOP) -> Node:
        """The element from the node's inputs, whether or not the node itself is stored."""
        op = node.op
        if op is CONSTANT:
            return constant_with_shape(node, ())
        if op is IOTA or op is FORMULA:
            return number(index[0] if op is IOTA else node["formula"], context)
        if isinstance(op, View):
            value = self.read(node.inputs[0], op.source_index(node, index), context)
        elif op is CONCAT:
            value = self._choose_part(node, index, context)
        elif op is GATHER:
            value = self._gather(node, index, context)
        else:
            value = _applied(node, [self.read(source, index, context) for source in node.inputs])
        self.computed[node] = None
        return value

    def _choose_part(self, node: Node, index: Index, context: Context) -> Node:
        along = node["axis"]
        at, start = index[along], 0
        choices = []
        for part in node.inputs:
            stop = start + part.shape[along]
            if not (part.shape[along] == 0 or at_most(stop, at) or at_most(at + 1, start)):
                # The first and last parts need no outer test: beyond them the context's guard is false.
                from_start = (
                    ALWAYS
                    if start == 0 or at_most(start, at)
                    else ew.LESS_EQUAL(number(start), number(at, context))
                )
                is_last = stop == node.shape[along] or at_most(at + 1, stop)
                inside = both(from_start, ALWAYS if is_last else ew.LESS(number(at, context), number(stop)))
                shifted = replaced(index, along, 0 if part.shape[along] == 1 else at - start)
                there = context.within(inside, is_plain=not _lookups_for(at, context))
                choices.append((inside, self.read(part, shifted, there)))
            start = stop
        # Padding goes last, as the value that needs no test.
        choices.sort(key=lambda choice: choice[1].op is CONSTANT)
        value = choices.pop()[1] if choices else constant(0, node.dtype)
        for inside, chosen in reversed(choices):
            value = value if chosen is value else ew.WHERE(inside, chosen, value)
        return value

    def pointed_at(
        self, indices: Sequence[Node], sizes: Shape, index: Index, context: Context
    ) -> tuple[Index, Node, Context]:
        """Where index tensors point, whether that is inside `sizes`, and the context for reading there."""
        found: list[Size] = []
        inside, lookups = ALWAYS, context.lookups
        for source, size in zip(indices, sizes):
            value = self.read(source, index, context.for_index(index))
            if value.op is FORMULA and at_most(0, value["formula"]) and at_most(value["formula"] + 1, size):
                found.append(value["formula"])
                continue
            # As unsigned numbers, negative indices are too large.
            inside = both(
                inside, ew.LESS(*(ew.BITCAST(x, dtype=dtypes.uint64) for x in (value, number(size))))
            )
            if (value, size) not in self._lookups:
                self._lookups[value, size] = LOOKUP(value, variable=axis(f"g{len(self._lookups)}", size))
            lookups += (self._lookups[value, size],)
            found.append(lookups[-1]["variable"])
        there = context.within(inside, is_plain=False)._replace(lookups=tuple(dict.fromkeys(lookups)))
        return tuple(found), inside, there

    def _gather(self, node: Node, index: Index, context: Context) -> Node:
        table, *indices = node.inputs
        first, last = node["axis"], node["axis"] + len(indices[0].shape)
        picked, inside, there = self.pointed_at(indices, table.shape[first:], index[first:last], context)
        value = self.read(table, index[:first] + picked + index[last:], there)
        return value if inside is ALWAYS else ew.WHERE(inside, value, constant(0, node.dtype))


def _applied(node: Node, operands: list[Node]) -> Node:
    if node.op in (ew.COPY, ROW_MAJOR):
        return operands[0]
    if node.op is not ew.CHECK_INDEX:
        return node.op(*operands, **node.attributes)
    (index,) = operands
    if not node["wrap"] or (index.op is FORMULA and at_most(0, index["formula"])):
        return index
    return ew.WHERE(ew.LESS(index, number(0)), ew.ADD(index, number(node["size"])), index)
