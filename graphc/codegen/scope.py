"""`Scope`: emits a kernel's formulas and scalar expressions at one point of its loop nest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_

from graphc.codegen import meaning
from graphc.codegen.builder import Builder
from graphc.codegen.conversions import in_registers
from graphc.codegen.loop_ir import Operand, Value
from graphc.ir import dtypes
from graphc.ir.arithmetic import floor_divmod
from graphc.ir.dtypes import DType
from graphc.ir.elementwise import ADD, AND, CAST, LESS, LESS_EQUAL, WHERE, Elementwise
from graphc.ir.graph import postorder, walk
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, FORMULA, value_of
from graphc.schedule.kernels import (
    ALWAYS,
    LOAD,
    LOOKUP,
    RESULT,
    SHUFFLED_STRIDES,
    SIDE,
    Axes,
    Store,
    at_start,
    formula_of,
)
from graphc.symbolic import Atom, Dim, Size, linear_in, nonnegative, variables

_Atoms = dict[tuple[Atom, bool], Value]


@dataclass(frozen=True)
class Scope:
    """With a `vector` variable, each value stands for `lanes` neighbouring steps of it, under `mask`.

    Values that are the same in every lane stay scalars.
    """

    k: Builder
    buffers: Sequence[Value]
    bound: dict[Dim, Value]  # for the vector variable, its first lane
    known: dict[Node, Value] = field(default_factory=dict)
    vector: Dim | None = None
    lanes: int = 1
    mask: Value | None = None

    def at(self, values: Mapping[Dim, Operand] | None = None) -> Scope:
        """The scope of a block inside this one, with more variables set."""
        bound = {variable: self.k.index(value) for variable, value in (values or {}).items()}
        return replace(self, bound=self.bound | bound, known=dict(self.known))

    def at_offset(self, axes: Axes, offset: Operand) -> Scope:
        """`at`, with `axes` at a row-major position."""
        values, rest = {}, self.k.index(offset)
        for axis in reversed(axes[1:]):
            values[axis], rest = rest % self.size(axis.extent), rest // self.size(axis.extent)
        return self.at(values | dict.fromkeys(axes[:1], rest))

    def along(self, variable: Dim, first: Operand, lanes: int, mask: Value | None = None) -> Scope:
        """`at`, with `variable` spread over the lanes."""
        return replace(
            self.at({variable: first}), vector=variable if lanes > 1 else None, lanes=lanes, mask=mask
        )

    def with_buffer(self, pointer: Value) -> Scope:
        """`at`, with one more slot."""
        return replace(self.at(), buffers=[*self.buffers, pointer])

    def with_result(self, value: Value | None = None, **sides: Value) -> Scope:
        """`at`, with the kernel's own RESULT and SIDE results."""
        inner = self.at()
        if value is not None:
            inner.known[RESULT(shape=(), dtype=value.dtype)] = value
        inner.known.update(
            (SIDE(name=name, shape=(), dtype=side.dtype), side) for name, side in sides.items()
        )
        return inner

    def with_products(self, products: Sequence[Value]) -> Scope:
        """`with_result`, for an attention's score."""
        return self.with_result(products[0], **dict(zip(["second"], products[1:])))

    def size(self, formula: Size, first_lane: bool = False) -> Value:
        return self._size(formula, first_lane, {})

    def _size(self, formula: Size, first_lane: bool, known: _Atoms) -> Value:
        if isinstance(formula, int):
            return self.k.index(formula)
        step = linear_in(formula, self.vector) if self.vector is not None and not first_lane else None
        if step is not None and step != 0:
            first = self._size(formula, True, known)
            return first + self.k.ramp(self.lanes, self.k.index_dtype) * self.size(step)
        terms = []
        for monomial, factor in formula.terms:
            term = self.k.index(factor)
            for value in sorted(
                (self._atom(atom, first_lane, known) for atom in monomial), key=_slowest_first
            ):
                term = term * value
            terms.append(term)
        return sum(sorted(terms, key=_slowest_first), self.k.index(0))

    def _atom(self, atom: Atom, first_lane: bool, known: _Atoms) -> Value:
        if atom.is_variable:
            spread = atom.size == self.vector and not first_lane
            return self.bound[atom.size] + (self.k.ramp(self.lanes, self.k.index_dtype) if spread else 0)
        if (atom, first_lane) not in known:
            known[atom, first_lane] = self._compound(atom, first_lane, known)
        return known[atom, first_lane]

    def _compound(self, atom: Atom, first_lane: bool, known: _Atoms) -> Value:
        left, right = (self._size(arg, first_lane, known) for arg in atom.args)
        if atom.op in ("min", "max"):
            return self.k.minimum(left, right) if atom.op == "min" else self.k.maximum(left, right)
        if all(map(nonnegative, atom.args)):
            return left // right if atom.op == "//" else left % right
        return floor_divmod(self.k, left, right)[atom.op == "%"]

    def value(self, root: Node) -> Value:
        for node in walk([root], stop=self.known):
            if node not in self.known:
                self.known[node] = self._emit(node)
        return self.known[root]

    def spread(self, root: Node) -> Value:
        """`value`, in every lane."""
        return self.k.splat(self.value(root), self.lanes)

    def hoist(self, roots: Iterable[Node]) -> None:
        """Emit here every part of `roots` that needs no variable which is not yet set."""
        ready = set(self.known)
        for node in walk(roots, stop=self.known):
            is_own = node.op in (CONSTANT, FORMULA, LOAD, LOOKUP) or isinstance(node.op, Elementwise)
            if is_own and ready.issuperset(node.inputs) and variables(formula_of(node)) <= self.bound.keys():
                self.value(node)
                ready.add(node)

    def _emit(self, node: Node) -> Value:
        k, operands = self.k, [self.known[source] for source in node.inputs]
        if node.op is CONSTANT:
            return k.constant(
                node["bits"] if node.dtype in dtypes.HALVES else value_of(node), in_registers(node.dtype)
            )
        if node.op is FORMULA:
            return k.convert(self.size(node["formula"]), dtypes.int64)
        if node.op is LOOKUP:
            self.bound[node["variable"]] = k.convert(operands[0], k.index_dtype)
            return operands[0]
        if node.op is LOAD:
            return k.convert(self._load(node), in_registers(node.dtype))
        if k.shuffles_strides and (mask := self._leading_lanes(node)) is not None:
            return mask
        load = load_under_zero_padding(node) if k.zero_bytes else None
        if load and self.value(load.inputs[0]).lanes <= self.value(load).lanes:
            return operands[1]
        if k.zero_bytes and _pads_twice(node) and self.known.keys() >= set(node.inputs[1].inputs):
            condition, chosen, fill = (self.known[x] for x in node.inputs[1].inputs)
            return k.select(operands[0] & condition, chosen, fill)
        return meaning.emit(k, node, operands)

    def _leading_lanes(self, comparison: Node) -> Value | None:
        """A bound on the vector variable, as a count of lanes: those take half the room that indices do."""
        if self.vector is None or (room := room_of(comparison, self.vector)) is None:
            return None
        step = int(linear_in(room, self.vector) or 0)
        k, lanes = self.k, self.k.ramp(self.lanes, dtypes.int32)
        count = k.maximum(k.minimum(self.size(room, first_lane=True), self.lanes), -self.lanes)
        return lanes * -step < k.convert(count, dtypes.int32)

    def _is_scattered(self, place: Node) -> bool:
        return max((self.value(lookup).lanes for lookup in place.inputs[1:]), default=1) > 1

    def _access(self, place: Node) -> tuple[Value, int, Value | None, Value | None]:
        """How to reach `place`: the offset, the lanes, a mask for them, and a condition for all of them."""
        formula, guard = place["offset"], None if place.inputs[0] is ALWAYS else self.value(place.inputs[0])
        scattered = self._is_scattered(place)
        step = None if scattered else 0 if self.vector is None else linear_in(formula, self.vector)
        mask = self.mask
        if guard is not None and guard.lanes > 1:
            mask, guard = guard if mask is None else guard & mask, None
            if step == 0:
                guard = self.k.any(mask)
        if step == 0:
            return self.size(formula), 1, None, guard
        return self.size(formula, first_lane=step == 1), self.lanes, mask, guard

    def _short_step(self, place: Node, lanes: int) -> int | None:
        """From lane to lane, if shuffles can cover it."""
        if not self.k.shuffles_strides or self.vector is None or lanes < 4 or self._is_scattered(place):
            return None
        step = linear_in(place["offset"], self.vector)
        return step if isinstance(step, int) and step in SHUFFLED_STRIDES else None

    def _load_run(self, place: Node, step: int) -> Value:
        """What holds for all lanes chooses the address. So the masks need not change from row to row."""
        k, pointer, start = self.k, self.buffers[place["slot"]], self.size(place["offset"], first_lane=True)
        guards = [x for x in (*map(self.value, conjuncts(place.inputs[0])), self.mask) if x is not None]
        if uniform := [x for x in guards if x.lanes == 1 and not x.constant]:
            reach = abs(step) * self.lanes
            zeros = k.pure("zeros", dtype=pointer.dtype, lanes=1, pointer=True, nbytes=16 * reach)
            choices = k.advance(pointer, start), k.advance(zeros, reach)
            pointer, start = k.pure("select", reduce(and_, uniform), *choices, pointer=True), k.index(0)
        return k.load_strided(pointer, start, step, self.lanes, [x for x in guards if x.lanes > 1])

    def _load(self, place: Node) -> Value:
        k, pointer = self.k, self.buffers[place["slot"]]
        offset, lanes, mask, condition = self._access(place)
        if condition is None:
            is_cheap = mask is None or pointer.dtype.itemsize >= 4  # few machines mask narrower lanes
            is_run = k.shuffles_strides and lanes > 1 == offset.lanes
            if step := 1 if is_run else is_cheap and self._short_step(place, lanes):
                return self._load_run(place, step)
            return k.load(pointer, offset, lanes, mask)
        if self.vector is not None and lanes > 1 == offset.lanes and isinstance(self.vector.extent, int):
            reach = (self.vector.extent + lanes) * pointer.dtype.itemsize
            if reach <= k.zero_bytes:
                # No branch, and the choice of a row to read rises out of the loop along that row.
                row = k.advance(pointer, self.size(at_start(place["offset"], [self.vector])))
                zeros = k.pure("zeros", dtype=pointer.dtype, lanes=1, pointer=True, nbytes=reach)
                chosen = k.pure("select", condition, row, zeros, pointer=True)
                return k.load(chosen, self.bound[self.vector], lanes, mask)
        loaded = k.variable(k.constant(0, pointer.dtype, lanes))
        with k.when(condition):
            loaded.set(k.load(pointer, offset, lanes, mask))
        return loaded.get()

    def store(self, stores: Sequence[Store]) -> None:
        """Work out all the values, and then write them."""
        k = self.k
        values = [self.value(store.value) for store in stores]
        for store, value in zip(stores, values):
            pointer = self.buffers[store.place["slot"]]
            offset, lanes, mask, condition = self._access(store.place)
            if value.lanes > lanes:  # only an axis that is required to have one element leaves no step
                value = k.shuffle(value, value, [0])
            with k.when(k.constant(True, dtypes.bool_) if condition is None else condition):
                value, step = (
                    k.splat(k.convert(value, pointer.dtype), lanes),
                    self._short_step(store.place, lanes),
                )
                if step and step > 1 and k.masks_stores and pointer.dtype.itemsize >= 4:
                    k.store_strided(pointer, self.size(store.place["offset"], True), step, value, mask)
                else:
                    k.store(pointer, offset, value, mask)


def room_of(comparison: Node, variable: Dim) -> Size | None:
    """For a bound on the variable: a formula that is positive where it holds, and steps by 1 or -1."""
    if comparison.op not in (LESS, LESS_EQUAL) or comparison.inputs[0].dtype != dtypes.int64:
        return None
    sides = [side.inputs if side.op is ADD else (side,) for side in comparison.inputs]
    if not all(x.op in (FORMULA, CONSTANT) for side in sides for x in side):
        return None
    left, right = ([x["formula"] if x.op is FORMULA else int(value_of(x)) for x in side] for side in sides)
    room: Size = sum(right) - sum(left) + (comparison.op is LESS_EQUAL)
    may_overflow = any(isinstance(x, int) and abs(x) > 2**60 for x in (*left, *right))
    return room if linear_in(room, variable) in (1, -1) and not may_overflow else None


def conjuncts(condition: Node) -> list[Node]:
    nodes = postorder([condition], lambda node: node.inputs if node.op is AND else ())
    return [node for node in nodes if node.op is not AND]


def load_under_zero_padding(node: Node, stored: DType | None = None) -> Node | None:
    """The load, if `node` is one, or chooses 0 in its place only where its guard makes it 0 anyway.

    With `stored`, it is a load of that dtype, which may have been widened.
    """
    conditions: set[Node] = set()
    while node.op is WHERE and node.inputs[2].op is CONSTANT and node.inputs[2]["bits"] == 0:
        conditions.update(conjuncts(node.inputs[0]))
        node = node.inputs[1]
    node = node.inputs[0] if stored is not None and node.op is CAST else node
    is_guarded = node.op is LOAD and conditions.issubset(conjuncts(node.inputs[0]))
    return node if is_guarded and (stored is None or node.dtype == stored) else None


def _pads_twice(node: Node) -> bool:
    return node.op is WHERE and node.inputs[1].op is WHERE and node.inputs[1].inputs[2] is node.inputs[2]


def _slowest_first(value: Value) -> tuple[int, int]:
    """The order of operands that lets the most work rise out of inner loops."""
    return value.lanes, value.depth
