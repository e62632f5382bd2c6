"""`Builder`: writes a loop IR function. It shares equal values and lifts them out of loops as it goes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from itertools import count
from typing import Any

from graphc.codegen import maths
from graphc.codegen.loop_ir import (
    Function,
    Instruction,
    Loop,
    Operand,
    Statement,
    Value,
    Variable,
    When,
    While,
)
from graphc.ir import dtypes
from graphc.ir.dtypes import DType

_depth_of, _number_of = map(operator.attrgetter, ("depth", "number"))
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")
_FOLDS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "and": operator.and_,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
}


@dataclass
class _Block:
    statements: list[Statement]
    floor: int  # values rise no higher than this depth: what a branch may skip stays inside it
    known: dict[object, Value] = field(default_factory=dict)


class Builder:
    def __init__(self, name: str, *, native_half: bool = True, index_dtype: DType = dtypes.int64) -> None:
        self.function = Function(name)
        self.native_half = native_half  # whether to_half and from_half exist
        self.index_dtype = index_dtype
        # A machine's own maths functions, roundings to 16 bits and "bound", where a template chooses them.
        self.shortcuts: dict[str, Callable[[Value], Value]] = {}
        self.zero_bytes = 0  # the most that the "zeros" instruction can point to, where a machine has it
        self.shuffles_strides = False  # whether two loads and a shuffle beat a gather
        self.masks_stores = False  # as AVX-512 does, where a few masked stores beat a scatter
        self.numbers = count()
        self._blocks = [_Block(self.function.body, 0)]
        self._constants: dict[object, Value] = {}

    def parameter(self, dtype: DType, *, pointer: bool = False) -> Value:
        self.function.parameters.append(Value(self, dtype, is_pointer=pointer))
        return self.function.parameters[-1]

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Value:
        if dtype.kind in "iu":
            low = -(2 ** (8 * dtype.itemsize - 1)) if dtype.kind == "i" else 0
            number = (int(number) - low) % 2 ** (8 * dtype.itemsize) + low
        else:
            number = dtype.type(number).item()
        key = (repr(number), dtype, lanes)
        if key not in self._constants:
            self._constants[key] = Value(self, dtype, lanes)
            self._constants[key].constant = number
        return self._constants[key]

    def typed(self, operand: Operand, dtype: DType) -> Value:
        return operand if isinstance(operand, Value) else self.constant(operand, dtype)

    def index(self, operand: Operand) -> Value:
        return self.typed(operand, self.index_dtype)

    def pure(
        self,
        op: str,
        *operands: Value,
        dtype: DType | None = None,
        lanes: int = 0,
        pointer: bool = False,
        **attributes: Any,
    ) -> Value:
        """An instruction that depends on its operands alone. By default it has the last one's type."""
        depth = max([self._blocks[-1].floor, *map(_depth_of, operands)])
        key = (op, dtype, lanes, *map(_number_of, operands), *attributes.items())
        for block in self._blocks[: depth + 1]:
            if key in block.known:
                return block.known[key]
        result = Value(
            self, operands[-1].dtype if dtype is None else dtype, lanes or operands[-1].lanes, depth, pointer
        )
        self._blocks[depth].statements.append(Instruction(op, result, operands, attributes))
        self._blocks[depth].known[key] = result
        return result

    def effect(self, op: str, *operands: Value, like: Value, lanes: int = 0, **attributes: Any) -> Value:
        """An instruction whose result depends on where it stands."""
        result = Value(self, like.dtype, lanes or like.lanes, len(self._blocks) - 1)
        self._blocks[-1].statements.append(Instruction(op, result, operands, attributes))
        return result

    def statement(self, op: str, *operands: Value, **attributes: Any) -> None:
        self._blocks[-1].statements.append(Instruction(op, None, operands, attributes))

    def matched(self, *operands: Operand) -> list[Value]:
        """The operands with one dtype and one number of lanes."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype, lanes = (
            values[0].dtype if values else self.index_dtype,
            max((x.lanes for x in values), default=1),
        )
        assert all(value.dtype == dtype for value in values), [value.dtype for value in values]
        return [self.splat(self.typed(operand, dtype), lanes) for operand in operands]

    def _matched_pair(self, left: Operand, right: Operand) -> Sequence[Value]:
        """Most pairs match as they are, or are a value and a number."""
        if isinstance(left, Value):
            if not isinstance(right, Value):
                return left, self.constant(right, left.dtype, left.lanes)
            if left.dtype is right.dtype and left.lanes == right.lanes:
                return left, right
        return self.matched(left, right)

    def binary(self, op: str, left: Operand, right: Operand) -> Value:
        a, b = self._matched_pair(left, right)
        dtype = dtypes.bool_ if op in _COMPARISONS else a.dtype
        if a.dtype.kind in "iu":
            if op in _FOLDS and a.constant is not None and b.constant is not None:
                return self.constant(_FOLDS[op](a.constant, b.constant), dtype, a.lanes)
            with_left, with_right = (op, a.constant), (op, b.constant)
            if with_right in (("add", 0), ("subtract", 0), ("multiply", 1)) or with_left == ("multiply", 0):
                return a
            if with_left in (("add", 0), ("multiply", 1)) or with_right == ("multiply", 0):
                return b
        return self.pure(op, a, b, dtype=dtype)

    def divide_index(self, op: str, dividend: Operand, divisor: Operand) -> Value:
        """A divisor of 0 counts as 1: it can only belong to an empty loop, out of which this may rise."""
        positive = self.maximum(divisor, 1) if isinstance(divisor, Value) else max(divisor, 1)
        a, b = self._matched_pair(dividend, positive)
        if b.constant == 1:
            return a if op == "divide" else a * 0
        if a.constant is not None and b.constant is not None:
            return self.constant(divmod(a.constant, b.constant)[op == "rest"], a.dtype, a.lanes)
        unsigned = dtypes.unsigned(a.dtype)
        return self.bitcast(self.pure(op, self.bitcast(a, unsigned), self.bitcast(b, unsigned)), a.dtype)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """`a * b + c`, rounded once."""
        x, y, z = self.matched(a, b, c)
        return self.pure("fma", x, y, z) if x.dtype.kind == "f" else x * y + z

    def quotient(self, a: Value, b: Value) -> Value:
        """`a / b` to the last place or so, for finite floats and a divisor far from 0 and from overflow."""
        return a / b

    def select(self, condition: Value, chosen: Operand, other: Operand) -> Value:
        a, b = self._matched_pair(chosen, other)
        if condition.constant is not None:
            return a if condition.constant else b
        lanes = max(condition.lanes, a.lanes)
        return self.pure("select", *(self.splat(value, lanes) for value in (condition, a, b)))

    def minimum(self, left: Operand, right: Operand) -> Value:
        """`right`, if either is NaN."""
        return self.select(self.binary("less", left, right), left, right)

    def maximum(self, left: Operand, right: Operand) -> Value:
        """`right`, if either is NaN."""
        return self.select(self.binary("less", right, left), left, right)

    def bound(self, x: Value) -> Value:
        """The same value. A constant float is hidden from compilers that mistake a choice for a minimum.

        Some make -0 of `x < 0 ? x : 0`. Some drop `m > 3 ? m : 3` after `maximum(x, 3)`, and so keep a NaN.
        """
        if x.constant is None or x.dtype.kind != "f" or "bound" not in self.shortcuts:
            return x
        return self.splat(self.shortcuts["bound"](self.constant(x.constant, x.dtype)), x.lanes)

    def convert(self, value: Value, dtype: DType) -> Value:
        if value.dtype == dtype:
            return value
        return value.differs(0) if dtype == dtypes.bool_ else self.pure("convert", value, dtype=dtype)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        if value.constant is not None and {value.dtype.kind, dtype.kind} <= {"i", "u"}:
            return self.constant(value.constant, dtype, value.lanes)
        return value if value.dtype == dtype else self.pure("bitcast", value, dtype=dtype)

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        assert value.lanes == 1
        return (
            self.pure("splat", value, lanes=lanes)
            if value.constant is None
            else self.constant(value.constant, value.dtype, lanes)
        )

    def ramp(self, lanes: int, dtype: DType) -> Value:
        """The lanes' own numbers."""
        return self.pure("ramp", dtype=dtype, lanes=lanes) if lanes > 1 else self.constant(0, dtype)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask, for a count from 0 to `lanes`."""
        return self.ramp(lanes, dtypes.int32) < self.convert(count, dtypes.int32)

    def shuffle(self, first: Value, second: Value, order: Sequence[int]) -> Value:
        """The lanes of both, end to end, in `order`."""
        if len(order) == 1:
            return self.pure(
                "lane", (first, second)[order[0] // first.lanes], lanes=1, lane=order[0] % first.lanes
            )
        return self.pure("shuffle", first, second, lanes=len(order), order=tuple(order))

    def any(self, mask: Value) -> Value:
        return self.pure("any", mask, lanes=1) if mask.lanes > 1 else mask

    def library(self, name: str, *operands: Operand) -> Value:
        """The function of C's maths library with this name, in the operands' precision."""
        return self.pure("library", *self.matched(*operands), name=name)

    def maths(self, name: str, *operands: Value) -> Value:
        """One of the functions of `codegen/maths.py`, or the template's shortcut for it."""
        if name in self.shortcuts and operands[0].dtype == dtypes.float32:
            return self.shortcuts[name](*operands)
        return maths.function(self, name, *self.matched(*operands))

    def advance(self, pointer: Value, offset: Operand) -> Value:
        """The pointer, `offset` elements on."""
        step = self.index(offset)
        return (
            pointer
            if step.constant == 0
            else self.pure("advance", pointer, step, dtype=pointer.dtype, pointer=True)
        )

    def as_pointer(self, address: Value, dtype: DType) -> Value:
        return self.pure("as_pointer", address, dtype=dtype, pointer=True)

    def address_of(self, pointer: Value) -> Value:
        return self.pure("address_of", pointer, dtype=dtypes.int64)

    def load(self, pointer: Value, offset: Operand, lanes: int = 1, mask: Value | None = None) -> Value:
        """Neighbouring elements, or those at a vector of offsets. Masked lanes are 0."""
        masks = () if mask is None else (mask,)
        return self.effect("load", pointer, self.index(offset), *masks, like=pointer, lanes=lanes)

    def load_strided(
        self, pointer: Value, offset: Value, step: int, lanes: int, masks: Sequence[Value]
    ) -> Value:
        """Elements that are 1, -1 or a few apart. It touches nothing outside the first and the last.

        Each mask is shuffled by itself, so that those which no loop changes rise out of it.
        """
        none = self.constant(False, dtypes.bool_, lanes)
        masks = sorted((mask for mask in masks if not mask.constant), key=lambda mask: mask.depth)

        def load(start: int, wanted: Sequence[int]) -> Value:
            moved = [x if step == 1 else self.shuffle(x, none, wanted) for x in masks]
            return self.load(pointer, offset + start, lanes, reduce(operator.and_, moved) if moved else None)

        if step == 1:
            return load(0, ())
        if step == -1:
            loaded = load(1 - lanes, order := range(lanes - 1, -1, -1))
            return self.shuffle(loaded, loaded, order)
        # The last part ends at the last element, and so overlaps the one before it.
        result = self.constant(0, pointer.dtype, lanes)
        for start in (*range(0, (step - 1) * lanes, lanes), (step - 1) * (lanes - 1)):
            part = load(start, [lanes if at % step else at // step for at in range(start, start + lanes)])
            taken = [
                lanes + at * step - start if 0 <= at * step - start < lanes else at for at in range(lanes)
            ]
            result = self.shuffle(result, part, taken)
        return result

    def store(self, pointer: Value, offset: Operand, value: Value, mask: Value | None = None) -> None:
        assert value.dtype == pointer.dtype
        self.statement("store", pointer, self.index(offset), value, *(() if mask is None else (mask,)))

    def store_strided(
        self, pointer: Value, offset: Value, step: int, value: Value, mask: Value | None
    ) -> None:
        """Elements that are a few apart. It leaves those between them alone."""
        lanes = value.lanes
        every, none = (self.constant(x, dtypes.bool_, lanes) for x in (True, False))
        for start in range(0, step * (lanes - 1) + 1, lanes):
            places = range(start, start + lanes)
            spread = self.shuffle(value, value, [at // step for at in places])
            wanted = [lanes if at % step else at // step for at in places]
            self.store(
                pointer, offset + start, spread, self.shuffle(every if mask is None else mask, none, wanted)
            )

    def call(self, function: Function, *arguments: Operand) -> None:
        typed = (
            self.typed(x, parameter.dtype)
            for x, parameter in zip(arguments, function.parameters, strict=True)
        )
        self.statement("invoke", *typed, function=function)

    def variable(self, initial: Value) -> Variable:
        variable = Variable(Value(self, initial.dtype, initial.lanes))
        self.statement("set", initial, variable=variable, declares=True)
        return variable

    @contextmanager
    def _inside(self, construct: Loop | While | When) -> Iterator[None]:
        floor = len(self._blocks) if isinstance(construct, When) else self._blocks[-1].floor
        self._blocks.append(_Block(construct.body, floor))
        yield
        self._blocks.pop()
        self._blocks[-1].statements.append(construct)  # after whatever rose out of it

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        first, end, stride = map(self.index, (start, stop, step))
        if (
            None not in (first.constant, end.constant, stride.constant)
            and 0 < end.constant - first.constant <= stride.constant
        ):
            yield first
            return
        loop = Loop(Value(self, self.index_dtype, depth=len(self._blocks)), first, end, stride)
        with self._inside(loop):
            yield loop.counter

    @contextmanager
    def repeat(self, condition: Value) -> Iterator[Variable]:
        """A loop that is entered on `condition`, and goes round again while the variable it gives is true."""
        loop = While(self.variable(condition))
        with self._inside(loop):
            yield loop.going

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition.constant:
            yield
            return
        with self._inside(When(condition)):
            yield
