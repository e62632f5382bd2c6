"""The reverse walk: from a result's gradient to those of the nodes under it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from graphc.autodiff.accumulation import total_of
from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.graph import replace, walk
from graphc.ir.node import Node, Op, on_behalf_of
from graphc.ir.sources import PARAMETER
from graphc.ir.structured import Composite
from graphc.tensors import Tensor
from graphc.tensors.operands import cast, wrap

# One for each input, in its shape and any float dtype. None where nothing flows.
Gradients: TypeAlias = "Sequence[Tensor | None]"
# Called as `rule(g, y, *inputs, **attributes)`, where `g` is the gradient of the op's result `y`.
Rule: TypeAlias = "Callable[..., Gradients]"


def pull_back(
    result: Node, gradient: Tensor, sources: Sequence[Node], rules: Mapping[Op, Rule]
) -> list[Tensor | None]:
    """The gradient of each of `sources`, given that of `result`. One source may lie under another."""
    order, wanted = walk([result]), set(sources)
    varying = set(sources)
    for node in order:
        if dtypes.is_float(node.dtype) and not varying.isdisjoint(node.inputs):
            varying.add(node)

    arriving: dict[Node, list[Tensor]] = {result: [gradient]}
    found: dict[Node, Tensor] = {}
    for node in reversed(order):
        if node not in arriving:
            continue
        with on_behalf_of(node):
            total = total_of(arriving.pop(node))
            if node in wanted:
                found[node] = total
            if varying.isdisjoint(node.inputs):
                continue
            for source, part in zip(node.inputs, _of_inputs(node, total, rules), strict=True):
                if part is not None and source in varying:
                    assert part.shape == source.shape, f"the rule of {node} gave {part!r} for {source}"
                    arriving.setdefault(source, []).append(cast(part, source.dtype))
    return [found.get(source) for source in sources]


def _of_inputs(node: Node, gradient: Tensor, rules: Mapping[Op, Rule]) -> Gradients:
    if node.op in rules:
        return rules[node.op](gradient, wrap(node), *map(wrap, node.inputs), **node.attributes)
    if isinstance(node.op, Composite):
        return through_body(node, gradient, rules)
    raise UsageError(f"grad: {node.op.name} has no gradient rule{node.place}")


def through_body(node: Node, gradient: Tensor, rules: Mapping[Op, Rule]) -> Gradients:
    """The gradients of a composite's inputs, from the ops that it is made of."""
    assert isinstance(node.op, Composite)
    # Stand-ins keep apart inputs that are one node, and keep the walks out of the graph around the body.
    actual = {
        PARAMETER(number=number, shape=value.shape, dtype=value.dtype): value
        for number, value in enumerate((gradient.node, *node.inputs))
    }
    seed, *inputs = actual
    parts = pull_back(node.op.body(node.with_inputs(tuple(inputs))), wrap(seed), inputs, rules)
    return substituted(parts, actual)


def substituted(gradients: Gradients, replacements: Mapping[Node, Node]) -> list[Tensor | None]:
    nodes = iter(replace([part.node for part in gradients if part is not None], replacements))
    return [None if part is None else wrap(next(nodes)) for part in gradients]
