"""The invariants that every stage may rely on. A failure here is a fault in graphc, not in a user's code."""

from __future__ import annotations

from collections.abc import Iterable

from graphc.ir.checks import Malformed, expect
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.structured import Composite


def verify(roots: Iterable[Node]) -> None:
    for node in walk(roots):
        if isinstance(node.op, Composite):
            continue
        try:
            node.op.check(*node.inputs, **node.attributes)
            expect(node.op.infer(node) == (node.shape, node.dtype), "its type is not the one that it infers")
        except Malformed as error:
            raise AssertionError(f"malformed node {node} of {node.inputs}: {error}{node.place}") from None
