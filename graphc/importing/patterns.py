"""Seeing through the way exporters build masks and positions: from ranges, broadcasts and gathers.

Taken literally, a padding mask becomes a checked gather of `[batch, 1, queries, keys]`. These steps leave it
as `[batch, 1, 1, keys]` under a broadcast, as one would write it by hand.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from graphc.errors import IndexRangeError
from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import Array
from graphc.ir.node import Node, Op
from graphc.ir.sources import CONSTANT, FORMULA, IOTA, REQUIRE, constant, value_of
from graphc.ir.views import BROADCAST, CONCAT, View
from graphc.symbolic import Dim, Index, Size, at_most, axes_of, linear_in, nonnegative, variables
from graphc.tensors import Tensor, indexing, shapes
from graphc.tensors.operands import apply, built, cast, common_shape, require, wrap

Fixed = Callable[[Tensor], Array | None]  # a tensor's value, if the import knows it
_ARITHMETIC: dict[Op, Callable[[Size, Size], Size]] = {ew.ADD: operator.add, ew.MULTIPLY: operator.mul}


def _formula(node: Node, index: Index, depth: int = 12) -> Size | None:
    """An int64 tensor's element at `index`, if it is arithmetic on ranges and dims."""
    if node.dtype != dtypes.int64 or not depth:
        return None
    if node.op in (IOTA, FORMULA, CONSTANT):
        return index[0] if node.op is IOTA else node.attributes.get("formula", value_of(node))
    if isinstance(node.op, View):
        return _formula(node.inputs[0], node.op.source_index(node, index), depth - 1)
    if node.op is CONCAT and isinstance(at := index[node["axis"]], int):
        if all(part.shape[node["axis"]] == 1 for part in node.inputs):
            return _formula(node.inputs[at], shapes.replaced(index, node["axis"], 0), depth - 1)
    elif node.op in _ARITHMETIC:
        left, right = (_formula(source, index, depth - 1) for source in node.inputs)
        return None if left is None or right is None else _ARITHMETIC[node.op](left, right)
    return None


def step_of(starts: Tensor) -> int | None:
    """If this vector is a range from 0, with a fixed step."""
    (at,) = index = axes_of(starts.shape)
    formula = _formula(starts.node, index)
    step = None if formula is None or not isinstance(at, Dim) else linear_in(formula, at)
    return step if isinstance(step, int) and formula == step * at else None


def _is_in_range(indices: Tensor, size: Size, fixed: Fixed) -> bool:
    """Whether these indices need no check in each run: they are formulas, or a view of `fixed` values."""
    source = indices.node
    if (formula := _formula(source, axes_of(source.shape))) is not None:
        return nonnegative(formula) and at_most(formula + 1, size)
    while isinstance(source.op, View) or source.op is REQUIRE:
        (source,) = source.inputs
    values = fixed(wrap(source))
    return values is not None and bool((values >= 0).all()) and at_most(int(values.max(initial=0)) + 1, size)


def checked(
    indices: Tensor, size: Size, caller: str, wrap: bool = False, fixed: Fixed = lambda x: None
) -> Tensor:
    """`indexing.checked`, without the check where they are known to be in range."""
    if _is_in_range(indices, size, fixed):
        return cast(indices, dtypes.int64)
    return indexing.checked(indices, size, caller, wrap=wrap)


def gathered_as_view(x: Tensor, indices: Sequence[Tensor], axis: int, caller: str) -> Tensor | None:
    """A gather as a slice, if each of its indices counts up along an axis of its own, in order."""
    shape = indices[0].shape
    own: list[Size] = [1] * len(shape)
    loops, last = axes_of(shape), -1
    for at, index in enumerate(indices, axis):
        formula = _formula(index.node, loops)
        if formula is None:
            return None
        start: Size = formula
        count: Size = 1
        if counted := [
            n for n, loop in enumerate(loops) if isinstance(loop, Dim) and loop in variables(formula)
        ]:
            if counted[0] <= last:
                return None
            last = counted[0]
            start, count = formula - loops[last], shape[last]
            own[last] = count
        if not nonnegative(start) or not variables(start).isdisjoint(loops):
            return None
        complaint = f"{caller}: an index is out of range for axis {at} of {x.shape}"
        x = shapes.narrow(
            require(x, start + count, "<=", x.shape[at], complaint, IndexRangeError), at, start, count
        )
    before, after = x.shape[:axis], x.shape[axis + len(indices) :]
    return x.reshape(*before, *own, *after).broadcast_to((*before, *shape, *after))


def _always_holds(node: Node) -> bool:
    if node.op is not ew.LESS_EQUAL:
        return False
    left, right = (_formula(source, axes_of(node.shape)) for source in node.inputs)
    return left is not None and right is not None and at_most(left, right)


def _unbroadcast(node: Node, whole: Tensor) -> Tensor:
    while node.op is BROADCAST:
        (node,) = node.inputs
    if node.op is CONSTANT:
        return built(CONSTANT(bits=node["bits"], shape=(), dtype=node.dtype))
    return wrap(node, whole.history)


def thinned(x: Tensor, finish: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """An elementwise op, done before the broadcasts that all its inputs share, and passed to `finish`."""
    node = x.node
    if isinstance(node.op, View) and node.inputs[0].op is CONSTANT:
        return built(CONSTANT(bits=node.inputs[0]["bits"], shape=x.shape, dtype=x.dtype))
    if not isinstance(node.op, ew.Elementwise):
        return x
    if _always_holds(node):
        return built(constant(True, x.dtype, x.shape))
    parts = [_unbroadcast(source, x) for source in node.inputs]
    shape = common_shape([part.shape for part in parts])
    if shape == x.shape:
        return x
    return finish(
        apply(node.op, *(part.broadcast_to(shape) for part in parts), **node.attributes)
    ).broadcast_to(x.shape)
