"""Formulas in the dims, as ONNX's arithmetic on int64 vectors of one element."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from itertools import groupby

from graphc.ir.dtypes import int64
from graphc.onnx.exporting.builder import Builder, Value
from graphc.symbolic import Atom, Dim, Shape, Size, nonnegative, variables


class Sizes:
    """Those of one scope. A formula is worked out in the outermost scope that has its dims."""

    def __init__(self, builder: Builder, outer: Sizes | None = None) -> None:
        self._builder, self._scope, self._outer = builder, builder.scope, outer
        self._values: dict[Dim, Value] = {}
        self.defined: set[Dim] = set()

    def define(self, variable: Dim, vector: Value) -> None:
        self._values[variable] = vector
        self.defined.add(variable)

    def vector(self, shape: Shape) -> Value:
        return self._outermost(shape, lambda sizes: sizes._joined(shape))

    def scalar(self, size: Size) -> Value:
        if isinstance(size, int):
            return self._builder.integers(size)
        return self._outermost((size,), lambda sizes: sizes._formula(size).op("Squeeze", [0]))

    def _outermost(self, shape: Shape, build: Callable[[Sizes], Value]) -> Value:
        used, owner = variables(*shape), self
        if not used:
            return build(self)
        while owner._outer and used.isdisjoint(owner.defined):
            owner = owner._outer
        with self._builder.inside(owner._scope):
            return build(owner)

    def _joined(self, shape: Shape) -> Value:
        parts: list[Value] = []
        for is_fixed, group in groupby(shape, lambda size: isinstance(size, int)):
            run = list(group)
            parts += [self._builder.integers(list(map(int, run)))] if is_fixed else map(self._formula, run)
        if len(parts) > 1:
            return self._builder.node("Concat", *parts, dtype=int64, axis=0)
        return parts[0] if parts else self._builder.integers([])

    def _formula(self, size: Size) -> Value:
        if isinstance(size, int):
            return self._builder.integers([size])
        if self._outer and variables(size).isdisjoint(self.defined):
            return self.vector((size,))
        if size not in self._values:
            terms = (
                [
                    *map(self._atom, monomial),
                    *([self._formula(factor)] if factor != 1 or not monomial else []),
                ]
                for monomial, factor in size.terms
            )
            self._values[size] = reduce(operator.add, (reduce(operator.mul, term) for term in terms))
        return self._values[size]

    def _atom(self, atom: Atom) -> Value:
        if atom.is_variable:
            return self._values[atom.size] if atom.size in self.defined else self._inherited(atom.size)
        (dividend, divisor), (left, right) = atom.args, map(self._formula, atom.args)
        if atom.op in ("min", "max"):
            return left.combined(atom.op.title(), right)
        if not nonnegative(divisor - 1):
            # It may be 0, in a branch that is not taken or in a run that a check will end.
            right = right + right.equals(0).cast(int64)
        if atom.op == "%":
            return left.combined("Mod", right)
        is_plain = nonnegative(dividend) and nonnegative(divisor)
        return (left if is_plain else left - left.combined("Mod", right)) / right

    def _inherited(self, variable: Dim) -> Value:
        assert self._outer, f"nothing defines the dim {variable}"
        return self.vector((variable,))
