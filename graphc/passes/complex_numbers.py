"""Splitting complex values into their real and imaginary parts, so that no kernel knows of them.

An argument or a result keeps its memory: it becomes floats, with a last axis for the two parts. An op says
with `takes_complex` that this pass can split it; a composite is split as its body.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.graph import Graph, walk
from graphc.ir.node import Node, Op, on_behalf_of
from graphc.ir.sources import ARGUMENT, CONSTANT, constant, constant_with_shape, scalar_of
from graphc.ir.structured import MATMUL, Composite
from graphc.ir.views import View
from graphc.passes.algebra import SMALL_POWERS
from graphc.tensors import Tensor, complex_maths, shapes
from graphc.tensors.complex_maths import Parts
from graphc.tensors.operands import apply, cast, wrap

_FUNCTIONS: dict[Op, Callable[..., Parts]] = {
    op: getattr(complex_maths, op.name)
    for op in (ew.DIVIDE, ew.POW, ew.SQRT, ew.EXP, ew.EXPM1, ew.LOG, ew.LOG1P, ew.SIN, ew.COS, ew.TANH)
}


def _is_zero(x: Tensor) -> bool:
    return x.node.op is CONSTANT and x.node["bits"] == 0


def _product(times: Callable[[Tensor, Tensor], Tensor], left: Parts, right: Parts) -> Parts:
    """A factor that is known to be real scales both parts."""
    (a, b), (x, y) = left, right
    if _is_zero(y) or _is_zero(b):
        return times(a, x), times(b, x) if _is_zero(y) else times(a, y)
    return times(a, x) - times(b, y), times(a, y) + times(b, x)


def _source(node: Node) -> Parts:
    dtype = dtypes.real_of(node.dtype)
    if node.op is ARGUMENT:
        pairs = wrap(ARGUMENT(number=node["number"], shape=(*node.shape, 2), dtype=dtype))
        real, imag = (shapes.narrow(pairs, len(node.shape), at, 1).reshape(node.shape) for at in (0, 1))
    else:
        real, imag = (wrap(constant(part, dtype, node.shape)) for part in dtypes.as_pairs(scalar_of(node)))
    return real, imag


def _converted(x: Any, dtype: dtypes.DType) -> Tensor | Parts:
    if dtype == dtypes.bool_:
        return (x[0] != 0) | (x[1] != 0)  # type: ignore[no-any-return]
    dtype = dtypes.real_of(dtype)
    if isinstance(x, tuple):
        return cast(x[0], dtype), cast(x[1], dtype)
    return cast(x, dtype), wrap(constant(0, dtype, x.shape))


def _split(node: Node, inputs: Sequence[Any]) -> Any:
    """Each input, and the result, is a real tensor or a pair of them."""
    op, (first, *_, last) = node.op, [*inputs[:1], *inputs]

    def same(*operands: Tensor) -> Tensor:
        if isinstance(op, View) and operands[0].node.op is CONSTANT:
            return wrap(constant_with_shape(operands[0].node, node.shape))
        return apply(op, *operands, **node.attributes)

    if op in (ew.COMPLEX, ew.REAL, ew.IMAG):
        return tuple(inputs) if op is ew.COMPLEX else first[op is ew.IMAG]
    if op is ew.CAST:
        return _converted(first, node.dtype)
    if op in (ew.EQUAL, ew.NOT_EQUAL):
        return apply(ew.AND if op is ew.EQUAL else ew.OR, *map(same, first, last))
    if op in (ew.MULTIPLY, MATMUL):
        return _product(same, first, last)
    if op is ew.DIVIDE and _is_zero(last[1]):
        return same(first[0], last[0]), same(first[1], last[0])
    if (
        op is ew.POW
        and node.inputs[1].op is CONSTANT
        and (power := scalar_of(node.inputs[1])) in SMALL_POWERS
    ):
        return reduce(lambda a, b: complex_maths.multiply(*a, *b), [first] * int(power.real))
    if op in _FUNCTIONS:
        return _FUNCTIONS[op](*(part for pair in inputs for part in pair))
    # The others are linear, or only move their elements.
    return tuple(same(*(x[at] if isinstance(x, tuple) else x for x in inputs)) for at in (0, 1))


def _split_all(roots: Sequence[Node], done: dict[Node, Any]) -> None:
    for node in walk(roots, stop=done):
        if node in done:
            continue
        inputs = [done[source] for source in node.inputs]
        if not any(dtypes.is_complex(x.dtype) for x in (node, *node.inputs)):
            done[node] = wrap(node.with_inputs(tuple(x.node for x in inputs)))
        elif isinstance(node.op, Composite):
            _split_all([body := node.op.body(node)], done)
            done[node] = done[body]
        else:
            with on_behalf_of(node):
                done[node] = _split(node, inputs) if inputs else _source(node)


def split_complex(graph: Graph) -> Graph:
    """Of a graph without steps."""
    if not any(dtypes.is_complex(node.dtype) for node in walk(graph.roots)):
        return graph
    done: dict[Node, Any] = {}
    _split_all(graph.roots, done)
    roots = []
    for root in graph.roots:
        with on_behalf_of(root):
            roots.append((shapes.stack(done[root], -1) if dtypes.is_complex(root.dtype) else done[root]).node)
    return graph.with_roots(roots)
