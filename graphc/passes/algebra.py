"""Folding and algebra. Every rule holds for NaN, infinity, signed zeros and overflow too."""

from __future__ import annotations

import math

import numpy as np

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, constant, scalar_of, value_of
from graphc.ir.structured import MATMUL, Reduce
from graphc.ir.views import RESHAPE
from graphc.passes.engine import rule, rules_in
from graphc.symbolic import Evaluator, product
from graphc.tensors.operands import cast, widen, wrap

SMALL_POWERS = (1, 2, 3, 4)


@rule(ew.Elementwise)
def fold_constants(node: Node) -> Node | None:
    """An op on constants is a constant."""
    if node.op is ew.CHECK_INDEX or any(source.op is not CONSTANT for source in node.inputs):
        return None
    with np.errstate(all="ignore"):
        value = node.op.evaluate(node, [scalar_of(source) for source in node.inputs], Evaluator({}))
    return constant(value, node.dtype, node.shape)


def _is(node: Node, value: float) -> bool:
    """Whether `node` is this very constant: 0.0 is not -0.0."""
    return node.op is CONSTANT and node is constant(value, node.dtype, node.shape)


@rule(ew.ADD, ew.SUBTRACT, ew.MULTIPLY, ew.DIVIDE)
def drop_identity(node: Node) -> Node | None:
    """x * 1, x / 1, x - 0.0 and x + -0.0 are x. x + 0.0 is not: it turns -0.0 into 0.0."""
    neutral = {ew.ADD: -0.0, ew.SUBTRACT: 0.0}.get(node.op, 1)  # type: ignore[call-overload]
    left, right = node.inputs
    if _is(right, neutral):
        return left
    return right if node.op in (ew.ADD, ew.MULTIPLY) and _is(left, neutral) else None


@rule(ew.NEGATIVE, ew.INVERT)
def drop_double_negation(node: Node) -> Node | None:
    """Each undoes itself."""
    (inner,) = node.inputs
    return inner.inputs[0] if inner.op is node.op else None


@rule(ew.CAST)
def drop_exact_cast(node: Node) -> Node | None:
    """Widening and then converting is converting; the other order rounds."""
    (inner,) = node.inputs
    if inner.op is not ew.CAST:
        return None
    (source,) = inner.inputs
    # An integer wraps where the same number as a float saturates.
    same_kind = dtypes.is_float(source.dtype) == dtypes.is_float(inner.dtype) or source.dtype == node.dtype
    return (
        cast(wrap(source), node.dtype).node if same_kind and dtypes.holds(inner.dtype, source.dtype) else None
    )


@rule(ew.WHERE)
def decide_where(node: Node) -> Node | None:
    """A constant condition, or two equal choices, leave nothing to choose."""
    condition, chosen, other = node.inputs
    if condition.op is CONSTANT:
        return chosen if value_of(condition) else other
    return chosen if chosen is other else None


@rule(ew.DIVIDE)
def multiply_by_exact_reciprocal(node: Node) -> Node | None:
    """Only a power of two has a reciprocal that rounds nothing."""
    dividend, divisor = node.inputs[0], value_of(node.inputs[1])
    if divisor and abs(math.frexp(divisor)[0]) == 0.5 and 2.0**-14 <= abs(divisor) <= 2.0**14:
        return ew.MULTIPLY(dividend, constant(1 / divisor, node.dtype, node.shape))
    return None


@rule(ew.POW)
def multiply_out_small_power(node: Node) -> Node | None:
    """Products are far cheaper than a general power, and for these exponents as accurate."""
    base, exponent = widen(wrap(node.inputs[0])), value_of(node.inputs[1])
    if exponent not in SMALL_POWERS:
        return None
    square = base * base
    return cast([base, square, square * base, square * square][int(exponent) - 1], node.dtype).node


@rule(Reduce)
def drop_single_term_reduction(node: Node) -> Node | None:
    """The largest, smallest or product of one term is that term. A sum turns -0.0 into 0.0, so it stays."""
    (terms,) = node.inputs
    assert isinstance(node.op, Reduce)
    if all(terms.shape[axis] == 1 for axis in node["axes"]) and node.op.combine is not ew.ADD:
        return RESHAPE(terms, shape=node.shape)
    return None


@rule(MATMUL)
def sum_thin_product(node: Node) -> Node | None:
    """With one column, a tile would be nearly all padding; a row reduction reads each element once."""
    batch, rows, inner, columns = MATMUL.groups(node)
    if product(columns) != 1:
        return None
    left, right = (widen(wrap(operand)) for operand in node.inputs)
    terms = left * wrap(RESHAPE(right.node, shape=batch + (1,) * len(rows) + inner))
    total = terms.sum(range(len(batch + rows), terms.ndim), dtype=terms.dtype)
    return RESHAPE(cast(total, node.dtype).node, shape=node.shape)


RULES = rules_in(list(globals().values()))
