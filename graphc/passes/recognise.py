"""Rules that find composites in graphs that were written out step by step."""

from __future__ import annotations

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.graph import postorder
from graphc.ir.node import Node
from graphc.ir.sources import PARAMETER, constant, value_of
from graphc.ir.structured import MATMUL, MAX, SUM, Reduce
from graphc.ir.views import BROADCAST, RELABEL, RESHAPE, TRANSPOSE
from graphc.passes import recognise_layers
from graphc.passes.engine import rule, rules_in
from graphc.symbolic import Size
from graphc.tensors.activations import SOFTMAX
from graphc.tensors.attention import ATTENTION, parameter
from graphc.tensors.core import Tensor
from graphc.tensors.maths import ISNAN, where
from graphc.tensors.operands import before_broadcast, cast, widen, wrap

# How many elementwise steps may stand between the scores and their softmax.
_MODIFIER_STEPS = 12


def _spread_reduction(node: Node, op: Reduce, terms: Node) -> tuple[int, ...] | None:
    """The axes, if `node` is `op` over `terms`, broadcast back along those axes."""
    kept = before_broadcast(node)
    total = kept.inputs[0] if kept.op is RESHAPE else kept
    if total.op is not op or total.inputs[0] is not terms:
        return None
    axes: tuple[int, ...] = total["axes"]
    return (
        axes
        if kept.shape == tuple(1 if at in axes else size for at, size in enumerate(terms.shape))
        else None
    )


def softmax_total(total: Node) -> tuple[Node, tuple[int, ...]] | None:
    """x - max(x) and the axes, if `total` is sum(exp(x - max(x))) with those axes kept."""
    summed = total.inputs[0] if total.op is RESHAPE else total
    weights = summed.inputs[0] if summed.op is SUM else total
    if weights.op is not ew.EXP or weights.inputs[0].op is not ew.SUBTRACT:
        return None
    x, top = weights.inputs[0].inputs
    axes = _spread_reduction(total, SUM, weights)
    return (weights.inputs[0], axes) if axes and _spread_reduction(top, MAX, x) == axes else None


@rule(ew.DIVIDE)
def recognise_softmax(node: Node) -> Node | None:
    """exp(x - max(x)) over its own sum. Without the max it overflows where softmax does not, and stays."""
    weights, total = node.inputs
    found = softmax_total(before_broadcast(total))
    if found is None or weights.op is not ew.EXP or weights.inputs[0] is not found[0]:
        return None
    return SOFTMAX(found[0].inputs[0], axes=found[1])


def _is_plain_product(node: Node) -> bool:
    if node.op is not MATMUL or not dtypes.is_float(node.dtype):
        return False
    _, rows, inner, columns = MATMUL.groups(node)
    return len(rows) >= len(inner) == len(columns) == 1


def _regroups_batch(node: Node) -> bool:
    """As where batch and heads are merged for a product and split for a mask, or sizes get other names."""
    keeps_matrices = (
        node.op is RESHAPE and len(node.shape) > 1 and node.shape[-2:] == node.inputs[0].shape[-2:]
    )
    return keeps_matrices or node.op is RELABEL


def _is_score_step(node: Node) -> bool:
    is_elementwise = isinstance(node.op, ew.Elementwise) and node.op not in (ew.BITCAST, ew.CHECK_INDEX)
    return is_elementwise or _regroups_batch(node)


def _path_to_product(node: Node) -> list[Node] | None:
    """The steps between `node` and the nearest product under it: the product first."""
    layers = [[node]]
    while layers[-1] and len(layers) <= _MODIFIER_STEPS and not any(map(_is_plain_product, layers[-1])):
        steps = filter(_is_score_step, layers[-1])
        layers.append(list(dict.fromkeys(source for step in steps for source in step.inputs)))
    product = next(filter(_is_plain_product, layers[-1]), None)
    if product is None:
        return None
    near = {x for layer in layers[:-1] for x in layer if _is_score_step(x)}
    path = [product]
    for step in postorder([node], lambda x: x.inputs if x in near else ()):
        if step in near and not set(path).isdisjoint(step.inputs):
            path.append(step)
    return path


def _unscaled(operand: Node) -> tuple[Node, float]:
    """The operand without a moderate constant factor, and that factor. Exporters scale q and k."""
    if operand.op is TRANSPOSE:
        source, factor = _unscaled(operand.inputs[0])
        return operand.with_inputs((source,)), factor
    product = operand.inputs[0] if operand.op is ew.CAST else operand  # 16 bits are scaled in float32
    for source, other in (product.inputs, product.inputs[::-1]) if product.op is ew.MULTIPLY else ():
        source = source.inputs[0] if product is not operand and source.op is ew.CAST else source
        if source.dtype == operand.dtype and 2**-8 <= (value_of(other) or 0) <= 1:
            return source, float(value_of(other))
    return operand, 1


def _as_modifier(path: list[Node], scale: float) -> tuple[Node, list[Node]]:
    """The steps after the product as a scalar function that never rounds to 16 bits, and its other inputs."""
    working = dtypes.working(path[0].dtype)
    scalars = {path[0]: parameter(0, working).node}
    extras: list[Node] = []
    if scale != 1:
        extras.append(constant(scale, working, path[0].shape))
        scalars[path[0]] = (parameter(0, working) * parameter(1, working)).node
    for step in path[1:]:
        adds_nothing = step.op is ew.ADD and step.inputs[0] in scalars and value_of(step.inputs[1]) == 0
        if adds_nothing or _regroups_batch(step):
            scalars[step] = scalars[step.inputs[0]]
            continue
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


def _regrouped(x: Node, *shape: Size) -> Node:
    """`x` after the same steps as the scores."""
    x = x if x.shape[-2:] == shape[-2:] else RELABEL(x, shape=x.shape[:-2] + shape[-2:])
    return x if x.shape == shape else RESHAPE(x, shape=shape)


def _unflattened(weights: Node) -> Node:
    """A softmax over rows without the reshapes around it, which ONNX's opset converter adds."""
    if (
        weights.op is RESHAPE
        and (softmax := weights.inputs[0]).op is SOFTMAX
        and softmax["axes"] == (len(softmax.shape) - 1,)
    ):
        (flat,) = softmax.inputs
        if (
            flat.op is RESHAPE
            and flat.inputs[0].shape == weights.shape
            and flat.shape[-1:] == weights.shape[-1:]
        ):
            return SOFTMAX(flat.inputs[0], axes=(len(weights.shape) - 1,))
    return weights


def _is_by_row(condition: Node) -> bool:
    return condition.op is BROADCAST and condition.inputs[0].shape[-1:] in ((), (1,))


def _under_weights(weights: Node) -> tuple[Node, bool, Node | None]:
    """What is under casts, and under the steps with which exporters zero a row whose keys are all masked.

    Also whether NaN is zeroed, and which rows are.
    """
    zeroes_nan, zeroed_rows = False, None
    while True:
        weights = _unflattened(weights)
        if (weights.op is ew.CAST and dtypes.is_float(weights.dtype)) or _regroups_batch(weights):
            (weights,) = weights.inputs
            continue
        if weights.op is not ew.WHERE or value_of(weights.inputs[1]) != 0:
            return weights, zeroes_nan, zeroed_rows
        condition, _, kept = weights.inputs
        if condition.op is ISNAN and condition.inputs[0] is kept:
            weights, zeroes_nan = kept, True
        elif zeroed_rows is None and _is_by_row(condition):
            weights, zeroed_rows = kept, wrap(condition.inputs[0]).broadcast_to((*kept.shape[:-1], 1)).node
        else:
            return weights, zeroes_nan, zeroed_rows


@rule(MATMUL)
def recognise_attention(node: Node) -> Node | None:
    """softmax(f(q @ k.T)) @ v, for any elementwise f: scales, masks, soft caps."""
    weights, zeroes_nan, zeroed_rows = _under_weights(node.inputs[0])
    if (
        not _is_plain_product(node)
        or weights.op is not SOFTMAX
        or weights["axes"] != (len(weights.shape) - 1,)
    ):
        return None
    path = _path_to_product(weights.inputs[0])
    if path is None or path[0].dtype != node.dtype:
        return None
    (q, q_scale), (keys, k_scale) = map(_unscaled, path[0].inputs)
    modifier, extras = _as_modifier(path, q_scale * k_scale)
    k = _right_side_for_each_batch(path[0].with_inputs((q, keys))).mT.node
    *batch, rows, columns = node.inputs[0].shape
    q, k = _regrouped(q, *batch, rows, q.shape[-1]), _regrouped(k, *batch, columns, k.shape[-1])
    extras = [_regrouped(x, *batch, rows, columns) for x in extras]
    v = _right_side_for_each_batch(node).node
    result = ATTENTION(q, k, v, *extras, modifier=modifier, causal=False, zero_if_masked=zeroes_nan)
    return (
        result
        if zeroed_rows is None
        else where(wrap(_regrouped(zeroed_rows, *batch, rows, 1)), 0, wrap(result)).node
    )


RULES = [*rules_in(list(globals().values())), *recognise_layers.RULES]
