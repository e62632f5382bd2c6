"""The invariants that every stage may rely on. A failure here is a fault in graphc, not in a user's code."""

from __future__ import annotations

from collections.abc import Iterable

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.structured import ARGSORT, ASSIGN, GATHER, MATMUL, SCATTER, Composite
from graphc.ir.views import BROADCAST, CONCAT, RELABEL, TRANSPOSE


def _same(values: Iterable[object]) -> bool:
    return len(set(values)) <= 1


def _is_well_formed(node: Node) -> bool:
    op, inputs = node.op, node.inputs
    if not isinstance(op, Composite) and op.infer(node) != (node.shape, node.dtype):
        return False
    if op is ew.WHERE:
        return (
            inputs[0].dtype == dtypes.bool_
            and _same(x.shape for x in inputs)
            and _same(x.dtype for x in inputs[1:])
        )
    if isinstance(op, ew.Elementwise):
        return _same((x.shape, x.dtype) for x in inputs)
    if op is MATMUL:
        batch, rows, inner, columns = MATMUL.groups(node)
        wanted = [(batch + rows + inner, node.dtype), (batch + inner + columns, node.dtype)]
        return [(x.shape, x.dtype) for x in inputs] == wanted
    if op is CONCAT:
        return _same((x.dtype, x.shape[: node["axis"]], x.shape[node["axis"] + 1 :]) for x in inputs)
    if op is BROADCAST:
        pairs = zip(reversed(inputs[0].shape), reversed(node.shape))
        return len(inputs[0].shape) <= len(node.shape) and all(old in (1, new) for old, new in pairs)
    if op is TRANSPOSE:
        return sorted(node["axes"]) == list(range(len(inputs[0].shape)))
    if op in (RELABEL, ASSIGN):
        return len(inputs[-1].shape) == len(node.shape) and inputs[-1].dtype == node.dtype
    if op in (GATHER, SCATTER):
        indices = inputs[1 + (op is SCATTER) :]
        picked = GATHER(inputs[0], *indices, axis=node["axis"]).shape
        fits = op is GATHER or (inputs[1].shape, inputs[1].dtype) == (picked, node.dtype)
        return fits and all((x.shape, x.dtype) == (indices[0].shape, dtypes.int64) for x in indices)
    return op is not ARGSORT or dtypes.is_integer(inputs[0].dtype)


def verify(roots: Iterable[Node]) -> None:
    for node in walk(roots):
        if not _is_well_formed(node):
            raise AssertionError(f"malformed node {node} of {node.inputs}{node.place}")
