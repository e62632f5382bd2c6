"""What a run of the file starts from: its inputs, the dims that their shapes give, and random keys."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphc.ir.dtypes import float32, int64, uint64
from graphc.onnx.exporting.builder import Builder, Value
from graphc.onnx.exporting.sizes import Sizes
from graphc.onnx.exporting.translation import Compact
from graphc.symbolic import Dim, Size, linear_in, variables

_PIECES, _BITS = 3, 21  # of a key; a float32 fraction has 24


def _solution(formula: Size, known: set[Dim]) -> tuple[Dim, int] | None:
    """The one dim of `formula` that is not known, and its factor, if the formula's value gives it."""
    unknown, *others = variables(formula) - known or [None]
    step = None if unknown is None or others else linear_in(formula, unknown)
    return (unknown, step) if unknown is not None and isinstance(step, int) else None


def solving_order(
    shapes: Sequence[Sequence[Size]], dims: set[Dim]
) -> list[tuple[Dim, tuple[int, int] | None]]:
    """Each dim, with the input and the axis that give it; or None, if it must be an input of its own."""
    places = [(size, (at, axis)) for at, shape in enumerate(shapes) for axis, size in enumerate(shape)]
    places.sort(key=lambda place: variables(place[0]) != {place[0]})  # plain names first
    order: dict[Dim, tuple[int, int] | None] = {}
    while missing := dims - order.keys():
        solved = ((found[0], place) for size, place in places if (found := _solution(size, set(order))))
        variable, place = next(solved, (min(missing, key=str), None))
        order[variable] = place
    return list(order.items())


def read_dim(sizes: Sizes, variable: Dim, given: Compact, axis: int) -> None:
    actual = given.value.builder.node("Shape", given.value, dtype=int64, start=axis, end=axis + 1)
    formula = given.shape[axis]
    step = linear_in(formula, variable)
    assert step is not None
    rest = formula - variable * step
    actual = actual if rest == 0 else actual - sizes.vector((rest,))
    actual = actual if step == 1 else actual / sizes.vector((step,))
    sizes.define(variable, actual if formula == variable else actual.at_least(0))


def check_shape(sizes: Sizes, given: Compact) -> None:
    """A runtime checks the fixed sizes, but not that two axes with one name agree."""
    value, shape = given
    actual = value.builder.node("Shape", value, dtype=int64)
    value.builder.forbid(~actual.equals(sizes.vector(shape)), f"input '{value.name}' must have shape {shape}")


def random_key(builder: Builder) -> Value:
    """A stream's key, which the runtime's own generator draws afresh in each run."""
    fractions = builder.fresh("RandomUniform", float32)
    builder.write("RandomUniform", [], [fractions], shape=[_PIECES])
    places = builder.constant(np.array([1 << _BITS * at for at in range(_PIECES)], uint64))
    return (fractions * (1 << _BITS)).cast(uint64).combined("MatMul", places)
