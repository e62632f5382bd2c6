"""Finding a causal mask in an attention's score, where data says how many keys come before each batch's."""

from __future__ import annotations

import math
from typing import Any

from graphc.ir import elementwise as ew
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, value_of
from graphc.schedule.expressions import number
from graphc.schedule.kernels import RESULT, SIDE, formula_of
from graphc.symbolic import Size, variables


def with_diagonal(score: Node, query: Size, key: Size) -> dict[str, Any]:
    """The kernel's fields, for `where(key - query <= diagonal, score, -inf)` and a window inside that."""

    def kept_if(node: Node) -> tuple[Node, ...]:
        """The two sides of its comparison, and the score that it keeps."""
        hides = (
            node.op is ew.WHERE and node.inputs[2].op is CONSTANT and value_of(node.inputs[2]) == -math.inf
        )
        return (
            (*node.inputs[0].inputs, node.inputs[1]) if hides and node.inputs[0].op is ew.LESS_EQUAL else ()
        )

    if not kept_if(score):
        return {}
    distance, diagonal, inner = kept_if(score)
    steps = walk([diagonal])
    is_steady = variables(*map(formula_of, steps)).isdisjoint(variables(query, key)) and not any(
        step.op in (RESULT, SIDE) for step in steps
    )
    if not (is_steady and distance.op is ew.SUBTRACT and distance.inputs == (number(key), number(query))):
        return {}
    fields = {"score": inner, "causal": True, "diagonal": diagonal}
    if (sides := kept_if(inner)) and sides[1] is distance and sides[0].op is ew.SUBTRACT:
        edge, reach = sides[0].inputs
        if edge is diagonal and reach.op is CONSTANT and 0 <= value_of(reach) < 2**29:
            fields["window"] = int(value_of(reach)) + 1
    return fields
