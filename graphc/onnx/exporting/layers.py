"""Activations, norms and attention, as ONNX's own ops or in the form that runtimes know."""

from __future__ import annotations

import math

from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.node import Node
from graphc.ir.sources import ARGUMENT, CONSTANT, PARAMETER, constant, value_of
from graphc.ir.views import BROADCAST, RESHAPE
from graphc.onnx.exporting.builder import Value
from graphc.onnx.exporting.elementwise import mapped
from graphc.onnx.exporting.translation import Compact, Translation, exports, shortcut
from graphc.passes.engine import rule
from graphc.symbolic import at_most
from graphc.tensors import maths
from graphc.tensors.activations import GELU, LAYER_NORM, LOG_SOFTMAX, RELU, RMS_NORM, SOFTMAX, softmax
from graphc.tensors.attention import ATTENTION, modified
from graphc.tensors.creation import iota
from graphc.tensors.operands import before_broadcast, cast, widen, wrap


def _is_float(node: Node) -> bool:
    return dtypes.is_float(node.dtype)


def is_single(node: Node) -> bool:
    """Whether it is worked out in float32, the one type for which many ops have a kernel."""
    return dtypes.working(node.dtype) == dtypes.float32


@exports(RELU, when=_is_float)
def _relu(t: Translation, node: Node) -> Compact:
    return mapped(t, node, lambda x: x.op("Relu"))


@shortcut(ew.WHERE)
def _leaky_relu(t: Translation, node: Node) -> Compact | None:
    """`where(x < 0, x * slope, x)`, or with `x > 0`. With a positive slope they agree at both zeros."""
    condition, chosen, other = node.inputs
    if condition.op is not ew.LESS or node.dtype != dtypes.float32:
        return None
    for (x, zero), scaled, kept in (
        (condition.inputs, chosen, other),
        (condition.inputs[::-1], other, chosen),
    ):
        if value_of(zero) == 0 and kept is x and scaled.op is ew.MULTIPLY and scaled.inputs[0] is x:
            (value, shape), slope = t.compact(x), value_of(scaled.inputs[1])
            return Compact(value.op("LeakyRelu", alpha=slope), shape) if slope and slope > 0 else None
    return None


@shortcut(ew.WHERE)
def _capped_relu(t: Translation, node: Node) -> Compact | None:
    """`where(x >= 6, 6, relu(x))`, with any positive cap."""
    condition, cap, rectified = node.inputs
    if rectified.op is not RELU or condition.op is not ew.LESS_EQUAL or not (value_of(cap) or 0) > 0:
        return None
    if condition.inputs != (cap, *rectified.inputs):
        return None
    x, shape = t.compact(rectified.inputs[0])
    return Compact(x.op("Clip", *(x.widened().like(bound) for bound in (0, value_of(cap)))), shape)


def _has_plain_bounds(clip: Node) -> bool:
    low, high = map(value_of, clip.inputs[1:])
    return _is_float(clip) and None not in (low, high) and low <= high


@exports(maths.CLIP, when=_has_plain_bounds)
def _clip(t: Translation, node: Node) -> Compact:
    return mapped(t, node, lambda x, low, high: x.op("Clip", low, high))


@exports(GELU, when=is_single)
def _gelu(t: Translation, node: Node) -> Compact:
    return mapped(t, node, lambda x: x.op("Gelu", approximate=node["approximate"]))


@exports(SOFTMAX, LOG_SOFTMAX, when=lambda node: is_single(node) and len(node["axes"]) == 1)
def _softmax(t: Translation, node: Node) -> Value:
    return t.full(node.inputs[0]).op("Softmax" if node.op is SOFTMAX else "LogSoftmax", axis=node["axes"][0])


def _is_plain_norm(node: Node) -> bool:
    """With a number for eps, a last axis that is not empty, and one weight and bias for all rows."""
    _, eps, *affine = node.inputs
    are_rows = all(x.op is CONSTANT or len(before_broadcast(x).shape) <= 1 for x in affine)
    return is_single(node) and eps.op is CONSTANT and at_most(1, node.shape[-1]) and are_rows


@exports(LAYER_NORM, when=_is_plain_norm)
def _layer_norm(t: Translation, node: Node) -> Value:
    x, eps, *affine = node.inputs
    ones = [] if node["has_weight"] else [Compact(t.full(eps).like(1), ())]
    rows = (t.expanded(row, node.shape[-1:]).widened() for row in [*ones, *map(t.compact, affine)])
    return t.full(x).op("LayerNormalization", *rows, epsilon=value_of(eps))


@exports(RMS_NORM, when=_is_plain_norm)
def _rms_norm(t: Translation, node: Node) -> Value:
    """The op is of opset 23. These are the steps that runtimes fuse."""
    x, (eps, *affine) = t.full(node.inputs[0]).widened(), (t.compact(x).value for x in node.inputs[1:])
    result = x / (x.combined("Pow", 2).op("ReduceMean", [-1]) + eps).op("Sqrt")
    for at, row in enumerate(affine):
        result = result * row.widened() if node["has_weight"] and at == 0 else result + row.widened()
    return result.cast(node.dtype)


@rule(ew.MULTIPLY, ew.ADD)
def take_in_affine(node: Node) -> Node | None:
    """The weight and the bias after a norm that was written out."""
    for norm, row in (node.inputs, node.inputs[::-1]):
        if norm.op is LAYER_NORM and node.dtype == dtypes.float32 and len(before_broadcast(row).shape) == 1:
            is_weight = node.op is ew.MULTIPLY
            if len(norm.inputs) == 2 + (norm["has_weight"] and not is_weight):
                return LAYER_NORM(*norm.inputs, row, has_weight=norm["has_weight"] or is_weight)
    return None


def _per_channel(node: Node) -> Node | None:
    """The vector that `node` spreads along its second axis."""
    spread = before_broadcast(node)
    vector = spread.inputs[0] if spread.op is RESHAPE else spread
    wanted = node.shape[1:2] + (1,) * (len(node.shape) - 2)
    return vector if node.op is BROADCAST and (spread.shape, vector.shape) == (wanted, wanted[:1]) else None


def _inputs_if(node: Node | None, op: object) -> tuple[Node, ...] | tuple[None, None]:
    return node.inputs if node and node.op is op else (None, None)


@shortcut(ew.ADD)
def _batch_norm(t: Translation, node: Node) -> Value | None:
    """`(x - mean) * (rsqrt(variance + eps) * weight) + bias` with stored statistics."""
    centred, spread_scale = _inputs_if(node.inputs[0], ew.MULTIPLY)
    x, spread_mean = _inputs_if(centred, ew.SUBTRACT)
    if not (x and spread_mean and spread_scale) or node.dtype != dtypes.float32:
        return None
    mean, bias = _per_channel(spread_mean), _per_channel(node.inputs[1])
    inverse, weight = _inputs_if(_per_channel(spread_scale), ew.MULTIPLY)
    one, root = _inputs_if(inverse, ew.DIVIDE)
    variance, eps = _inputs_if(_inputs_if(root, ew.SQRT)[0], ew.ADD)
    if not (mean and bias and weight and one and variance and eps) or value_of(one) != 1:
        return None
    if eps.op is not CONSTANT or (mean.inputs[0] if mean.op is ew.CAST else mean).op is not ARGUMENT:
        return None
    vectors = map(t.full, (weight, bias, mean, variance))
    return t.full(x).op("BatchNormalization", *vectors, epsilon=value_of(eps))


def _with_added_mask(modifier: Node) -> Node:
    """To add a small mask costs far less than to choose among all the scores."""
    if modifier.op is not ew.WHERE or value_of(modifier.inputs[2]) != -math.inf:
        return modifier
    keep, score, hidden = modifier.inputs
    return (
        ew.ADD(score, ew.WHERE(keep, constant(0, score.dtype), hidden)) if keep.op is PARAMETER else modifier
    )


@rule(ATTENTION)
def write_out_attention(node: Node) -> Node:
    """As two products around a `Softmax`. ONNX's own op needs opset 23, and takes no score modifier."""
    q, k, v, *extras = map(wrap, node.inputs)
    scores = modified(_with_added_mask(node["modifier"]), [widen(q) @ widen(k).mT, *extras])
    queries, keys = scores.shape[-2:]
    if node["causal"]:
        is_seen = iota(keys) <= iota(queries)[:, None] + (keys - queries)
        scores += cast(maths.where(is_seen, 0, -math.inf), scores.dtype)
    result = softmax(scores) @ widen(v)
    is_only_scaled = node["modifier"].op is ew.MULTIPLY and len(extras) == 1
    if node["zero_if_masked"] and not (is_only_scaled and (not node["causal"] or at_most(queries, keys))):
        result = maths.where((scores == -math.inf).all(-1, keepdims=True), 0, result)
    return cast(result, node.dtype).node
