"""The order of the passes, from a traced graph to one of primitives."""

from __future__ import annotations

from collections.abc import Callable, Collection

from graphc.ir.elementwise import STOP_GRADIENT
from graphc.ir.graph import Graph
from graphc.ir.node import Node
from graphc.ir.structured import Composite
from graphc.passes import algebra, recognise, views
from graphc.passes.engine import Firing, rewrite, rule

SIMPLIFIERS = [*views.RULES, *algebra.RULES]
RULES = [*recognise.RULES, *SIMPLIFIERS]


def optimize(
    graph: Graph, disabled: Collection[str], has_kernel: Callable[[Node], bool], log: list[Firing]
) -> Graph:
    """Recognise and simplify, then open up the composites that the target has no kernel for, and simplify.

    Interning has already merged common subexpressions, and dead code is never reached from a root.
    """

    @rule(Composite, STOP_GRADIENT)
    def expand(node: Node) -> Node | None:
        if isinstance(node.op, Composite):
            return None if has_kernel(node) else node.op.body(node)
        return node.inputs[0]

    roots = rewrite(graph.roots, [rule for rule in RULES if rule.name not in disabled], log)
    roots = rewrite(roots, [expand], [])
    return graph.with_roots(rewrite(roots, [rule for rule in SIMPLIFIERS if rule.name not in disabled], log))
