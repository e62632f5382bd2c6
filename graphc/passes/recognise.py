"""Rules that find composites in graphs that were written out step by step."""

from __future__ import annotations

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.graph import postorder
from graphc.ir.node import Node
from graphc.ir.sources import PARAMETER, value_of
from graphc.ir.structured import MATMUL, MAX, SUM, Reduce
from graphc.ir.views import BROADCAST, RESHAPE
from graphc.passes import recognise_layers
from graphc.passes.engine import rule, rules_in
from graphc.tensors.activations import SOFTMAX
from graphc.tensors.attention import ATTENTION, parameter
from graphc.tensors.core import Tensor
from graphc.tensors.maths import ISNAN
from graphc.tensors.operands import cast, widen, wrap

# How many elementwise steps may stand between the scores and their softmax.
_MODIFIER_STEPS = 12


def _spread_reduction(node: Node, op: Reduce, terms: Node) -> tuple[int, ...] | None:
    """The axes, if `node` is `op` over `terms`, broadcast back along those axes."""
    kept = node.inputs[0] if node.op is BROADCAST else node
    total = kept.inputs[0] if kept.op is RESHAPE else kept
    if total.op is not op or total.inputs[0] is not terms:
        return None
    axes: tuple[int, ...] = total["axes"]
    return (
        axes
        if kept.shape == tuple(1 if at in axes else size for at, size in enumerate(terms.shape))
        else None
    )


@rule(ew.DIVIDE)
def recognise_softmax(node: Node) -> Node | None:
    """exp(x - max(x)) over its own sum. Without the max it overflows where softmax does not, and stays."""
    weights, total = node.inputs
    if weights.op is not ew.EXP or weights.inputs[0].op is not ew.SUBTRACT:
        return None
    x, top = weights.inputs[0].inputs
    axes = _spread_reduction(total, SUM, weights)
    return SOFTMAX(x, axes=axes) if axes and _spread_reduction(top, MAX, x) == axes else None


def _is_plain_product(node: Node) -> bool:
    if node.op is not MATMUL or not dtypes.is_float(node.dtype):
        return False
    _, rows, inner, columns = MATMUL.groups(node)
    return len(rows) >= len(inner) == len(columns) == 1


def _path_to_product(node: Node) -> list[Node] | None:
    """The elementwise nodes between `node` and the nearest product under it: the product first."""
    layers = [[node]]
    while layers[-1] and len(layers) <= _MODIFIER_STEPS and not any(map(_is_plain_product, layers[-1])):
        steps = (
            x
            for x in layers[-1]
            if isinstance(x.op, ew.Elementwise) and x.op not in (ew.BITCAST, ew.CHECK_INDEX)
        )
        layers.append(list(dict.fromkeys(source for step in steps for source in step.inputs)))
    product = next(filter(_is_plain_product, layers[-1]), None)
    if product is None:
        return None
    near = {x for layer in layers[:-1] for x in layer if isinstance(x.op, ew.Elementwise)}
    path = [product]
    for step in postorder([node], lambda x: x.inputs if x in near else ()):
        if (
            step in near
            and step.op not in (ew.BITCAST, ew.CHECK_INDEX)
            and not set(path).isdisjoint(step.inputs)
        ):
            path.append(step)
    return path


def _as_modifier(path: list[Node]) -> tuple[Node, list[Node]]:
    """The steps after the product as a scalar function that never rounds to 16 bits, and its other inputs."""
    working = dtypes.working(path[0].dtype)
    scalars = {path[0]: parameter(0, working).node}
    extras: list[Node] = []
    for step in path[1:]:
        for source in step.inputs:
            if source not in scalars:
                extras.append(source)
                scalars[source] = widen(
                    wrap(PARAMETER(number=len(extras), shape=(), dtype=source.dtype))
                ).node
        operands = [scalars[source] for source in step.inputs]
        if step.op is ew.CAST:
            scalars[step] = cast(wrap(operands[0]), dtypes.working(step.dtype)).node
        else:
            scalars[step] = step.op(*operands, **step.attributes)
    return cast(wrap(scalars[path[-1]]), working).node, extras


def _right_side_for_each_batch(product: Node) -> Tensor:
    """The right operand, repeated along the row axes that attention counts as batch axes."""
    batch, rows, inner, columns = MATMUL.groups(product)
    right = wrap(product.inputs[1]).reshape(batch + (1,) * (len(rows) - 1) + inner + columns)
    return right.broadcast_to(batch + rows[:-1] + inner + columns)


def _under_weights(weights: Node) -> tuple[Node, bool]:
    """What is under casts, and under the step with which PyTorch's exports zero a row that is all masked."""
    zeroed = False
    while True:
        if weights.op is ew.CAST and dtypes.is_float(weights.dtype):
            weights = weights.inputs[0]
        elif (
            weights.op is ew.WHERE
            and weights.inputs[0] is ISNAN(weights.inputs[2])
            and value_of(weights.inputs[1]) == 0
        ):
            weights, zeroed = weights.inputs[2], True
        else:
            return weights, zeroed


@rule(MATMUL)
def recognise_attention(node: Node) -> Node | None:
    """softmax(f(q @ k.T)) @ v, for any elementwise f: scales, masks, soft caps."""
    weights, zeroed = _under_weights(node.inputs[0])
    if (
        not _is_plain_product(node)
        or weights.op is not SOFTMAX
        or weights["axes"] != (len(weights.shape) - 1,)
    ):
        return None
    path = _path_to_product(weights.inputs[0])
    if path is None or path[0].dtype != node.dtype:
        return None
    modifier, extras = _as_modifier(path)
    q, k, v = (
        path[0].inputs[0],
        _right_side_for_each_batch(path[0]).mT.node,
        _right_side_for_each_batch(node).node,
    )
    return ATTENTION(q, k, v, *extras, modifier=modifier, causal=False, zero_if_masked=zeroed)


RULES = [*rules_in(list(globals().values())), *recognise_layers.RULES]
