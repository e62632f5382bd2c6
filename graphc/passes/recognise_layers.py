"""Rules that find norms and activations which were written out step by step, as exporters leave them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, value_of
from graphc.ir.views import RESHAPE
from graphc.passes.engine import rule, rules_in
from graphc.tensors import activations
from graphc.tensors.activations import GELU, GELU_CUBIC, GELU_SLOPE, RMS_NORM, SILU
from graphc.tensors.maths import RSQRT
from graphc.tensors.operands import before_broadcast, wrap
from graphc.tensors.reductions import MEAN

# The factor of each term, by the powers of x and of the gate in it.
Polynomial = Mapping[tuple[int, int], float]

_ARITHMETIC = (ew.ADD, ew.MULTIPLY, ew.DIVIDE, ew.POW)
# For each gate: GELU's `approximate`, and the gate's argument.
_GELUS = {
    ew.ERF: ("none", {(1, 0): math.sqrt(0.5)}),
    ew.TANH: ("tanh", {(1, 0): GELU_SLOPE, (3, 0): GELU_SLOPE * GELU_CUBIC}),
}


def _row_mean_of(node: Node) -> Node | None:
    """x, if `node` is its mean over the last axis, with that axis kept."""
    mean = node.inputs[0] if node.op is RESHAPE else node
    if mean.op is not MEAN:
        return None
    (x,) = mean.inputs
    return x if mean["axes"] == (len(x.shape) - 1,) and node.shape == (*x.shape[:-1], 1) else None


def _is_square(node: Node | None, x: Node) -> bool:
    return node is not None and _polynomial(node, x) == {(2, 0): 1}


def _radicand(scale: Node, divides: bool) -> Node | None:
    """y, if to divide or else multiply by `scale` is to divide by sqrt(y)."""
    scale = before_broadcast(scale)
    if not divides and scale.op is ew.DIVIDE and value_of(scale.inputs[0]) == 1:
        scale, divides = scale.inputs[1], True
    return scale.inputs[0] if scale.op is (ew.SQRT if divides else RSQRT) else None


def _as_rms_norm(node: Node) -> tuple[Node, float] | None:
    """x and eps, if `node` is x / sqrt(mean(x * x) + eps)."""
    divides = node.op is ew.DIVIDE
    for x, scale in (node.inputs,) if divides else (node.inputs, node.inputs[::-1]):
        total = _radicand(scale, divides)
        for mean, eps in (total.inputs, total.inputs[::-1]) if total and total.op is ew.ADD else ():
            if eps.op is CONSTANT and _is_square(_row_mean_of(mean), x):
                return x, float(value_of(eps))
    return None


@rule(ew.DIVIDE, ew.MULTIPLY)
def recognise_rms_norm(node: Node) -> Node | None:
    """x / sqrt(mean(x * x) + eps), over the last axis. A weight and a bias fuse with it as they are."""
    found = _as_rms_norm(node)
    return activations.rms_norm(wrap(found[0]), eps=found[1]).node if found else None


@rule(RMS_NORM)
def recognise_layer_norm(node: Node) -> Node | None:
    """The RMS norm of x - mean(x)."""
    centred, *rest = node.inputs
    if centred.op is not ew.SUBTRACT:
        return None
    x, mean = centred.inputs
    if _row_mean_of(before_broadcast(mean)) is not x:
        return None
    return activations.LAYER_NORM(x, *rest, **node.attributes)


def _polynomial(node: Node, x: Node, gate: Node | None = None, depth: int = 8) -> Polynomial | None:
    """`node` multiplied out, if it is a few steps of arithmetic on x, the gate and constants."""
    # A 16-bit power or product with a number is worked out in float32.
    while node not in (x, gate) and node.op is ew.CAST and dtypes.is_float(node.dtype):
        (node,) = node.inputs
    if node in (x, gate):
        return {(int(node is x), int(node is gate)): 1}
    if node.op is CONSTANT:
        return {(0, 0): float(value_of(node))}
    if node.op not in _ARITHMETIC or not depth:
        return None
    left, right = (_polynomial(source, x, gate, depth - 1) for source in node.inputs)
    number = value_of(node.inputs[1])
    if left is None or right is None:
        return None
    if node.op is ew.POW:
        return {(int(number), 0): 1} if node.inputs[0] is x and number in (2, 3) else None
    if node.op is ew.DIVIDE:
        return {powers: factor / number for powers, factor in left.items()} if number else None
    terms = [*left.items(), *right.items()]
    if node.op is ew.MULTIPLY:
        terms = [((a + c, b + d), m * n) for (a, b), m in left.items() for (c, d), n in right.items()]
    total: dict[tuple[int, int], float] = defaultdict(float)
    for powers, factor in terms:
        total[powers] += factor
    return total


def _is_near(found: Polynomial | None, wanted: Polynomial, dtype: dtypes.DType) -> bool:
    """Equal, but for the rounding of a few constants."""
    if found is None or found.keys() != wanted.keys():
        return False
    return all(
        math.isclose(found[key], wanted[key], rel_tol=2.0 ** (2 - dtypes.digits(dtype))) for key in wanted
    )


def _operands_near(node: Node) -> list[Node]:
    layers = [[node]]
    for _ in range(3):
        layers.append([source for step in layers[-1] if step.op in _ARITHMETIC for source in step.inputs])
    return list(dict.fromkeys(source for layer in layers[1:] for source in layer))


@rule(ew.MULTIPLY, ew.DIVIDE)
def recognise_gelu(node: Node) -> Node | None:
    """x * (1 + gate) / 2 in any order, where the gate is GELU's erf or its tanh."""
    near = _operands_near(node)
    for gate in (source for source in near if source.op in _GELUS):
        approximate, argument = _GELUS[gate.op]  # type: ignore[index]
        for x in near:
            is_gated = _is_near(_polynomial(node, x, gate), {(1, 0): 0.5, (1, 1): 0.5}, node.dtype)
            if is_gated and _is_near(_polynomial(gate.inputs[0], x, gate), argument, node.dtype):
                return GELU(x, approximate=approximate)
    return None


@rule(ew.MULTIPLY)
def recognise_silu(node: Node) -> Node | None:
    """x * sigmoid(x)."""
    for x, gate in (node.inputs, node.inputs[::-1]):
        if gate.op is ew.SIGMOID and gate.inputs[0] is x:
            return SILU(x)
    return None


RULES = rules_in(list(globals().values()))
