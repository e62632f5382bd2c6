"""From a fused group to its launches, choosing the order of its loops and the layouts of what it stores."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import DType
from graphc.ir.graph import transform
from graphc.ir.node import Node
from graphc.ir.sources import PARAMETER, constant
from graphc.ir.structured import ARGSORT, ASSIGN, CUMSUM, FOURIER_PASSES, GATHER, MATMUL, SCATTER, Reduce
from graphc.ir.views import CONCAT, PACKED, SLICE, Rearrangement
from graphc.schedule.axes import with_simple_axes
from graphc.schedule.buffers import Buffer, Launch, Order
from graphc.schedule.diagonals import with_diagonal
from graphc.schedule.expressions import TOP, Expressions, converted, widened
from graphc.schedule.fusion import Group
from graphc.schedule.kernels import (
    FOLD,
    RESULT,
    SIDE,
    Attention,
    Axes,
    Fourier,
    Kernel,
    Loops,
    Product,
    Serial,
    Sort,
    Store,
    loads_in,
)
from graphc.schedule.layouts import by_stride, goes_down_columns, layout_for, order_of_loads
from graphc.schedule.policy import is_packed
from graphc.schedule.target import Target
from graphc.schedule.transposing import Transposer
from graphc.symbolic import (
    Dim,
    Index,
    Size,
    axes_of,
    axis,
    ceil_div,
    ravel,
    smallest,
    unravel,
    variables,
)
from graphc.tensors.attention import ATTENTION, ATTENTION_GRADIENT, SIDE_RESULT, multiplied_inputs
from graphc.tensors.shapes import replaced

# From the graph's names, which the saved format fixes, to the kernels'.
_ATTENTION_FLAGS = {"causal": "causal", "zero_if_masked": "zero_if_masked", "turned": "transposed"}
_STATISTICS = {"top": "row_max", "normaliser": "normaliser"}
# A launch argument, so that the parts of a concatenation can share a kernel.
_START = axis("start", 2**62)


def _loops(index: Iterable[Size], name: str) -> Axes:
    return tuple(at for at in index if isinstance(at, Dim)) or (axis(name, 1),)


def _result(dtype: DType) -> Node:
    return RESULT(shape=(), dtype=dtypes.working(dtype))


class LaunchBuilder:
    """Builds groups' launches in run order. `buffers` has those that are settled, and gains the others."""

    def __init__(
        self,
        buffers: MutableMapping[Node, Buffer],
        stored: Collection[Node],
        readers: Mapping[Node, Sequence[Node]],
        target: Target,
    ) -> None:
        self._buffers, self._stored, self._readers, self._target = buffers, stored, readers, target
        self.launches: list[Launch] = []
        self._transposer = Transposer(buffers, self._copy, target.avoids_gathers)

    def add(self, group: Group) -> None:
        node = group.anchor
        if node is None:
            is_split = group.is_split and not self._target.splits_reductions
            return self._split_reduction(group) if is_split else self._loop_nest(group)
        families: dict[object, Callable[[Group, Node], None]] = {
            MATMUL: self._product,
            ATTENTION: self._attention,
            ATTENTION_GRADIENT: self._attention,
            CUMSUM: self._scan,
            ARGSORT: self._sort,
            FOURIER_PASSES: self._fourier,
            SCATTER: self._scatter,
            ASSIGN: self._assign,
            CONCAT: self._concat,
        }
        return families[node.op](group, node)

    def _launch(
        self,
        family: type[Kernel],
        built: Expressions,
        stores: Iterable[Store],
        sizes: Mapping[Dim, Size] | None = None,
        /,
        **parts: Any,
    ) -> None:
        buffers, stores = tuple(built.slots), tuple(stores)
        kernel = with_simple_axes(family(tuple(buffer.dtype for buffer in buffers), stores, **parts))
        written = tuple(buffers[slot] for slot in kernel.written_slots)
        values = tuple((sizes or {}).get(dim, dim) for dim in kernel.dims)
        self.launches.append(Launch(kernel, buffers, values, written, tuple(built.computed)))

    def _buffer(self, node: Node, order: Order = None) -> Buffer:
        if node not in self._buffers:
            self._buffers[node] = Buffer(node.shape, node.dtype, order=order)
        return self._buffers[node]

    def _settled(self, group: Group) -> dict[Node, Index]:
        """The members whose layouts are chosen already, with their positions."""
        return {node: member.position for node, member in group.members.items() if node in self._buffers}

    def _compute_members(self, group: Group, built: Expressions) -> None:
        for node, member in group.members.items():
            if node in built.at_hand:
                pass
            elif member.terms is None:
                built.at_hand[node] = built.compute(node, member.position)
            else:
                term = widened(built.read(node.inputs[0], member.terms))
                built.at_hand[node] = converted(FOLD(term, reduce=node.op), node.dtype)
            built.computed[node] = None

    def _stores(self, group: Group, built: Expressions, loop_order: Axes) -> list[Store]:
        return [
            Store(
                built.place(self._buffer(node, layout_for(member.position, loop_order)), member.position),
                built.at_hand[node],
                member.per_row,
            )
            for node, member in group.members.items()
            if node in self._stored
        ]

    def _tail(self, group: Group, built: Expressions, anchor: Node, order: Axes | None = None) -> list[Store]:
        """The stores of an anchor and of the elementwise work after it."""
        built.computed[anchor] = None
        built.at_hand[anchor] = converted(_result(anchor.dtype), anchor.dtype)
        self._compute_members(group, built)
        return self._stores(group, built, order or self._order_of_reading(group, built))

    def _order_of_reading(self, group: Group, built: Expressions) -> Axes:
        """A layout that suits the one view of the result, if it keeps the rows whole: merged heads, say."""
        axes = _loops(group.axes, "i")
        node = [node for node, member in group.members.items() if not member.per_row][-1]
        for own, position in self._settled(group).items() if self._target.avoids_gathers else ():
            order = by_stride(axes, self._buffers[own].offset(position))
            if order[-1] != axes[-1] and not group.members[own].per_row:
                return order  # of stores in two orders, one would be scattered
        # A reduction's other operands are likely to lie as this kernel's do, as in a norm's gradient.
        is_reduced = any(isinstance(reader.op, Reduce) for reader in self._readers[node])
        if is_reduced and (order := order_of_loads(axes, [built.at_hand[node]])) != axes:
            return order
        position = group.members[node].position
        while (
            len(views := [reader for reader in self._readers[node] if isinstance(reader.op, Rearrangement)])
            == 1
        ):
            (node,) = views
            assert isinstance(node.op, Rearrangement)
            position = node.op.result_index(node, position)
        order = by_stride(axes, ravel(position, node.shape))
        return order if order[-1] == axes[-1] else axes

    def _copy(self, node: Node, source: Buffer, target: Buffer, group: Group) -> None:
        built, index = Expressions({}), axes_of(node.shape)
        store = Store(built.place(target, index), built.place(source, index))
        outer = by_stride(_loops(index, "i"), target.offset(index))
        built.computed[ew.COPY(node)] = None
        self._launch(Loops, built, [store], outer=outer, inner=_loops((), "j"))
        self.launches[-1] = replace(self.launches[-1], copies_for=[*group.members][-1])

    @contextmanager
    def _transposed_afterwards(self, group: Group, orders: Mapping[Node, Order]) -> Iterator[None]:
        """Within it, the group's stores go to buffers in these orders."""
        finals = {node: self._buffers[node] for node in self._settled(group) if node in orders}
        self._buffers.update((node, Buffer(node.shape, node.dtype, order=orders[node])) for node in finals)
        yield
        for node, final in finals.items():
            self._copy(node, self._buffers[node], final, group)
        self._buffers.update(finals)

    def _loop_nest(self, group: Group) -> None:
        built = Expressions(self._buffers)
        self._compute_members(group, built)
        inner = group.inner or frozenset()
        outer = _loops((at for at in group.axes if at not in inner), "i")
        # Follow a store whose layout is settled, or else the load that moves along the most axes.
        settled = self._settled(group)
        offsets = [self._buffers[node].offset(position) for node, position in settled.items()] or [
            built.as_if_in_order(load["offset"]) for load in loads_in(list(built.at_hand.values()))
        ]
        outer = by_stride(
            outer, max(offsets, key=lambda offset: len(variables(offset) & set(outer)), default=0)
        )
        # Inner axes keep their order: it is the order of the sum.
        inner_axes = _loops((at for at in group.axes if at in inner), "j")
        if found := self._transposer.for_loops(built, settled, outer, inner_axes if inner else ()):
            self._compute_members(group, built := self._transposer.reading(built, found, group))
            outer = tuple(sorted(outer, key=lambda at: at == found.lanes))
        order = outer + inner_axes
        if self._target.folds_down_columns and goes_down_columns(built.at_hand.values(), outer[-1], inner):
            order = outer[:-1] + inner_axes + outer[-1:]
        with self._transposed_afterwards(group, found.orders if found else {}):
            self._launch(Loops, built, self._stores(group, built, order), outer=outer, inner=inner_axes)

    def _split_reduction(self, group: Group) -> None:
        """Blocks of a fixed size, and then their totals: the result does not depend on who sums which."""
        node = next(iter(group.members))
        (terms,), length = node.inputs, self._target.sum_block
        totals = Buffer((ceil_div(terms.size, length),), dtypes.working(node.dtype))
        block = axis("i", totals.shape[0])
        within = axis("j", smallest(length, terms.size - block * length))
        built = Expressions(self._buffers)
        total = FOLD(
            widened(built.read(terms, unravel(block * length + within, terms.shape))), reduce=node.op
        )
        built.computed[node] = None
        self._launch(
            Loops, built, [Store(built.place(totals, (block,)), total, True)], outer=(block,), inner=(within,)
        )

        built = Expressions(self._buffers)
        built.at_hand[node] = converted(FOLD(built.place(totals, (block,)), reduce=node.op), node.dtype)
        self._compute_members(group, built)
        self._launch(Loops, built, self._stores(group, built, ()), outer=_loops((), "o"), inner=(block,))

    def _product(self, group: Group, node: Node) -> None:
        batch_sizes, row_sizes, inner_sizes, _ = MATMUL.groups(node)
        first_row, first_column = len(batch_sizes), len(batch_sizes + row_sizes)
        batch, rows = group.axes[:first_row], group.axes[first_row:first_column]
        columns = group.axes[first_column:]
        inner = axes_of(inner_sizes, "k")
        built, (left, right) = Expressions(self._buffers), node.inputs
        sides: dict[str, Any] = {"left": widened(built.read(left, batch + rows + inner)), "right": None}
        if right.op is GATHER and is_packed(right):
            right, picks = right.inputs
            # What an index out of range gives is never used, but it must not lead outside the weight.
            picked, last = built.read(picks, batch), constant(right.shape[0] - 1, dtypes.int64)
            sides["matrix"] = ew.MINIMUM(ew.MAXIMUM(picked, constant(0, dtypes.int64)), last)
        if right.op is PACKED:
            sides["packed"] = built.slot(self._buffers[right.inputs[0]])
            sides["layout"] = right["layout"]
        else:
            sides["right"] = widened(built.read(right, batch + inner + columns))
        groups = {"batch": batch, "rows": rows, "inner": inner, "columns": columns}
        self._launch(
            Product,
            built,
            self._tail(group, built, node),
            **sides,
            allows_tf32=self._target.allows_tf32,
            **{name: _loops(index, name) for name, index in groups.items()},
        )

    def _attention(self, group: Group, node: Node) -> None:
        inputs, working = multiplied_inputs(node), dtypes.working(node.dtype)
        *batch, query, width = group.axes
        key, depth, second = axes_of((*inputs[1].shape[-2:], inputs[-1].shape[-1] if inputs[3:] else 1), "k")
        built = Expressions(self._buffers)
        places = {
            "q": (query, depth),
            "k": (key, depth),
            "v": (key, width),
            "second_q": (query, second),
            "second_k": (key, second),
        }
        parts: dict[str, Any] = {
            name: widened(built.read(source, (*batch, *places[name]))) for name, source in zip(places, inputs)
        }
        products = [_result(working)]
        if len(inputs) > 3:
            products.append(SIDE(name="second", shape=(), dtype=working))
        arguments = products + [
            built.read(extra, (*batch, query, key)) for extra in node.inputs[len(inputs) :]
        ]

        def in_kernel(step: Node) -> Node:
            if step.op is PARAMETER:
                return arguments[int(step["number"])]
            return step.inputs[0] if step.op is ew.STOP_GRADIENT else step

        parts["score"] = transform([node["modifier"]], in_kernel)[0]
        parts |= {field: node[name] for name, field in _ATTENTION_FLAGS.items() if name in node.attributes}
        if node.op is ATTENTION and not node["causal"]:
            parts |= with_diagonal(parts["score"], query, key)
        loops = {
            "batch": batch,
            "query": [query],
            "key": [key],
            "depth": [depth],
            "second_depth": [second],
            "width": [width],
        }
        parts |= {name: _loops(index, name) for name, index in loops.items()}
        for member in (member for member in group.members if member.op is SIDE_RESULT):
            built.at_hand[member] = SIDE(name=_STATISTICS[member["name"]], shape=(), dtype=working)
        self._launch(
            Attention, built, self._tail(group, built, node), is_gradient=node.op is not ATTENTION, **parts
        )

    def _scan(self, group: Group, node: Node) -> None:
        built = Expressions(self._buffers)
        term = widened(built.read(node.inputs[0], group.axes))
        axes, inner = _loops(group.axes, "i"), _loops(group.axes[-1:], "j")
        order = order_of_loads(axes, [term])
        outer = _loops((at for at in order if at in group.axes[:-1]), "i")
        stores = self._tail(group, built, node, None if order == axes else order)
        self._launch(Serial, built, stores, outer=outer, inner=inner, term=term, **node.attributes)

    def _sort(self, group: Group, node: Node) -> None:
        built = Expressions(self._buffers)
        built.computed[node] = None
        for buffer in (self._buffers[node.inputs[0]], self._buffer(node), Buffer(node.shape, node.dtype)):
            built.slot(buffer)
        outer, inner = _loops(group.axes[:-1], "i"), _loops(group.axes[-1:], "j")
        self._launch(Sort, built, [], outer=outer, inner=inner, **node.attributes)

    def _fourier(self, group: Group, node: Node) -> None:
        built, (*rows, _, at), (real, imag, roots) = Expressions(self._buffers), group.axes, node.inputs
        built.computed[node] = None
        built.slot(Buffer((*node.shape[:-2], Fourier.PLANES, Fourier.pitch(node.shape[-1])), node.dtype))
        built.slot(self._buffers[roots])
        parts = {"real": built.read(real, (*rows, at)), "imag": built.read(imag, (*rows, at))}
        results = _result(node.dtype), SIDE(name="imag", shape=(), dtype=node.dtype)
        stores = [Store(built.place(self._buffer(node), (*rows, part, at)), results[part]) for part in (0, 1)]
        self._launch(Fourier, built, stores, outer=_loops(rows, "i"), inner=_loops([at], "j"), **parts)

    def _write(
        self,
        node: Node,
        source: Node,
        place: Callable[[Index], Index],
        sizes: Mapping[Dim, Size] | None = None,
    ) -> None:
        """A launch that writes `source` into a part of the buffer of `node`."""
        built, index = Expressions(self._buffers), axes_of(source.shape)
        value = built.read(source, index)
        built.computed[node] = None
        store = Store(built.place(self._buffer(node), place(index)), value)
        self._launch(Loops, built, [store], sizes, outer=_loops(index, "i"), inner=_loops((), "j"))

    def _start_from_base(self, node: Node) -> None:
        if self._buffer(node) is not self._buffers.get(node.inputs[0]):
            self._write(node, node.inputs[0], lambda index: index)

    def _assign(self, group: Group, node: Node) -> None:
        self._start_from_base(node)
        self._write(node, node.inputs[1], lambda index: SLICE.source_index(node, index))

    def _concat(self, group: Group, node: Node) -> None:
        along, start = node["axis"], 0
        for part in node.inputs:
            self._write(
                node, part, lambda index: replaced(index, along, index[along] + _START), {_START: start}
            )
            start += part.shape[along]

    def _scatter(self, group: Group, node: Node) -> None:
        self._start_from_base(node)
        _, values, *indices = node.inputs
        index = axes_of(values.shape)
        first, last = node["axis"], node["axis"] + len(indices[0].shape)
        ordered = [index[first + at] for at in SCATTER.colliding_axes(node)]
        outer, inner = _loops((at for at in index if at not in ordered), "i"), _loops(ordered, "j")
        built = self._transposer.for_scatter(group, values, index)
        picked, _, there = built.pointed_at(indices, node.shape[first:], index[first:last], TOP)
        place = built.place(self._buffer(node), index[:first] + picked + index[last:], there)
        value = built.read(values, index)
        if node["add"]:
            value = (ew.OR if node.dtype == dtypes.bool_ else ew.ADD)(place, value)
        elif "reduce" in node.attributes:
            value = node["reduce"].combine(place, value)
        built.computed[node] = None
        self._launch(Serial, built, [Store(place, value)], outer=outer, inner=inner)
