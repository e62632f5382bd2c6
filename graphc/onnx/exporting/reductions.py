"""Reductions and running sums."""

from __future__ import annotations

from collections.abc import Callable

from graphc.ir import dtypes
from graphc.ir.elementwise import CAST
from graphc.ir.node import Node
from graphc.ir.structured import CUMSUM, MAX, MIN, PROD, SUM
from graphc.onnx.exporting.builder import Value
from graphc.onnx.exporting.control import counted_loop
from graphc.onnx.exporting.indexing import ordered_as_signed
from graphc.onnx.exporting.translation import Compact, Translation, exports
from graphc.onnx.exporting.views import reshaped
from graphc.symbolic import Size, at_most, product
from graphc.tensors.reductions import ARGMAX, ARGMIN, MEAN


def _reduced(x: Value, op: str, node: Node) -> Value:
    return x.op(op, node["axes"], keepdims=0) if node["axes"] else x


def _term_count(node: Node) -> Size:
    return product(node.inputs[0].shape[axis] for axis in node["axes"])


def _terms_last(t: Translation, node: Node) -> Value:
    """The input as `[results, terms]`."""
    (source,) = node.inputs
    order = [*(axis for axis in range(len(source.shape)) if axis not in node["axes"]), *node["axes"]]
    moved = tuple(source.shape[axis] for axis in order)
    return reshaped(t, t.full(source).transposed(order), moved, (node.size, _term_count(node)))


@exports(SUM)
def _sum(t: Translation, node: Node) -> Value:
    (source,) = node.inputs
    if dtypes.is_float(node.dtype):
        return _reduced(t.full(source), "ReduceSum", node)
    # ONNX Runtime adds integers up in float64, which is exact only for small ones. Its products wrap.
    narrow = source.inputs[0] if source.op is CAST and not dtypes.is_float(source.inputs[0].dtype) else source
    if narrow.dtype.itemsize <= 2 and node.dtype == dtypes.int64:
        return _reduced(t.full(source), "ReduceSum", node)
    terms = _terms_last(t, node)
    ones = t.expanded(Compact(terms.like(1), ()), (_term_count(node), 1))
    return reshaped(t, terms.combined("MatMul", ones), (node.size, 1), node.shape)


@exports(PROD)
def _prod(t: Translation, node: Node) -> Value:
    if dtypes.is_float(node.dtype):
        return _reduced(t.full(node.inputs[0]), "ReduceProd", node)
    terms = _terms_last(t, node)  # `ReduceProd` would round and saturate
    ones = t.expanded(Compact(terms.like(1), ()), (node.size,))
    total = counted_loop(
        t,
        _term_count(node),
        Compact(ones, (node.size,)),
        lambda at, so_far: so_far * terms.op("Gather", at, axis=1),
    )
    return reshaped(t, total, (node.size,), node.shape)


def with_nan(extreme: Value, magnitudes: Value, add_up: Callable[[Value], Value]) -> Value:
    """ONNX Runtime's extremes may pass over a NaN. A sum of magnitudes is NaN only if one of them is."""
    return extreme - add_up(magnitudes).at_most(0)


@exports(MAX, MIN)
def _extreme(t: Translation, node: Node) -> Value:
    x = t.full(node.inputs[0]).widened()
    result = _reduced(ordered_as_signed(x), f"Reduce{node.op.name.title()}", node)
    if dtypes.is_float(x.dtype):
        result = with_nan(result, abs(x), lambda terms: _reduced(terms, "ReduceSum", node))
    return result.cast(node.dtype) ^ 1 << 63 if node.dtype == dtypes.uint64 else result.cast(node.dtype)


@exports(MEAN, when=lambda node: at_most(1, _term_count(node)))
def _mean(t: Translation, node: Node) -> Value:
    """Of no terms, ONNX Runtime's is 0."""
    return _reduced(t.full(node.inputs[0]), "ReduceMean", node)


@exports(ARGMAX, ARGMIN, when=lambda node: len(node["axes"]) == 1)
def _first_extreme(t: Translation, node: Node) -> Value:
    def first(x: Value, op: str) -> Value:
        return x.op(op, gives=dtypes.int64, axis=node["axes"][0], keepdims=0)

    x = t.full(node.inputs[0])
    place = first(ordered_as_signed(x), "ArgMax" if node.op is ARGMAX else "ArgMin")
    if not dtypes.is_float(x.dtype):
        return place
    return place.unless(_reduced(x.isnan(), "ReduceMax", node), first(x.isnan(), "ArgMax"))


@exports(CUMSUM)
def _cumsum(t: Translation, node: Node) -> Value:
    return t.full(node.inputs[0]).op("CumSum", t.sizes.scalar(len(node.shape) - 1))
