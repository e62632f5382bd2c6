"""The ops that a user's rule can be for, and each one's arguments as the user would have written them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphc.ir import elementwise as ew
from graphc.ir.node import Node, Op
from graphc.ir.sources import CONSTANT, value_of
from graphc.ir.structured import MATMUL, MAX, MIN, PROD, SUM
from graphc.ir.views import BROADCAST
from graphc.tensors import activations, maths, reductions
from graphc.tensors.attention import ATTENTION, attention
from graphc.tensors.operands import wrap


def _inputs(node: Node) -> dict[str, Any] | None:
    options = {"axis" if name == "axes" else name: value for name, value in node.attributes.items()}
    return dict(zip(RULE_OPS[_NAMES[node.op]].inputs, map(wrap, node.inputs))) | options


@dataclass(frozen=True)
class RuleOp:
    op: Op
    inputs: tuple[str, ...]
    optional: tuple[str, ...] = ()  # further tensors, each of which may be None
    options: tuple[str, ...] = ()
    # A node's arguments by name, or None if the function of this name could not have made the node.
    arguments: Callable[[Node], dict[str, Any] | None] = _inputs


def _as_given(node: Node) -> Any:
    """An operand from before it was broadcast."""
    return wrap(node.inputs[0] if node.op is BROADCAST else node)


def _number_or_tensor(node: Node) -> Any:
    return value_of(node) if node.op is CONSTANT else _as_given(node)


def _of_matmul(node: Node) -> dict[str, Any] | None:
    batch, rows, inner, columns = MATMUL.groups(node)
    is_plain = len(inner) == 1 and (len(rows) == len(columns) == 1 if batch else len(columns) <= 1)
    return dict(zip("xy", map(wrap, node.inputs))) if is_plain else None


def _of_norm(node: Node) -> dict[str, Any]:
    x, eps, *rest = node.inputs
    affine = map(_as_given, rest)
    weight, bias = next(affine) if node["has_weight"] else None, next(affine, None)
    return {"x": wrap(x), "weight": weight, "bias": bias, "eps": _number_or_tensor(eps)}


def _of_attention(node: Node) -> dict[str, Any] | None:
    if not node["zero_if_masked"] or len(node.inputs) not in (4, 5):
        return None
    q, k, v, scale = map(wrap, node.inputs[:4])
    mask = wrap(node.inputs[4]) if node.inputs[4:] else None
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v, "mask": mask, "causal": node["causal"]}
    if attention(**arguments, scale=scale).node is not node:
        return None
    return arguments | {"scale": _number_or_tensor(node.inputs[3])}


_OF_ONE = (
    *(ew.NEGATIVE, ew.ABS, ew.INVERT, ew.FLOOR, ew.CEIL, ew.ROUND, ew.SQRT, ew.EXP, ew.EXPM1, ew.LOG),
    *(ew.LOG1P, ew.SIN, ew.COS, ew.TANH, ew.ERF, ew.SIGMOID, maths.RSQRT, maths.SIGN, maths.ISNAN),
    *(maths.ISINF, activations.RELU, activations.SILU),
)
_OF_TWO = (
    *(ew.ADD, ew.SUBTRACT, ew.MULTIPLY, ew.DIVIDE, ew.FLOOR_DIVIDE, ew.REMAINDER, ew.POW, ew.MAXIMUM),
    *(ew.MINIMUM, ew.AND, ew.OR, ew.XOR, ew.LEFT_SHIFT, ew.RIGHT_SHIFT, ew.EQUAL, ew.NOT_EQUAL, ew.LESS),
    ew.LESS_EQUAL,
)
_ALONG_AXES = (
    *(SUM, PROD, MAX, MIN, reductions.MEAN, reductions.ANY, reductions.ALL, reductions.ARGMAX),
    *(reductions.ARGMIN, reductions.LOGSUMEXP, activations.SOFTMAX, activations.LOG_SOFTMAX),
)
_ENTRIES = (
    *(RuleOp(op, ("x",)) for op in _OF_ONE),
    *(RuleOp(op, ("x", "y")) for op in _OF_TWO),
    *(RuleOp(op, ("x",), options=("axis",)) for op in _ALONG_AXES),
    *(RuleOp(op, ("x",), options=("axis", "correction")) for op in (reductions.VAR, reductions.STD)),
    *(RuleOp(op, ("x",), options=("dtype",)) for op in (ew.CAST, ew.BITCAST)),
    *(
        RuleOp(op, ("x",), ("weight", "bias"), ("eps",), _of_norm)
        for op in (activations.LAYER_NORM, activations.RMS_NORM)
    ),
    RuleOp(ew.WHERE, ("condition", "x", "y")),
    RuleOp(maths.CLIP, ("x", "min", "max")),
    RuleOp(activations.GELU, ("x",), options=("approximate",)),
    RuleOp(MATMUL, ("x", "y"), arguments=_of_matmul),
    RuleOp(ATTENTION, ("q", "k", "v"), ("mask",), ("causal", "scale"), _of_attention),
)
_NAMES = {entry.op: "astype" if entry.op is ew.CAST else entry.op.name for entry in _ENTRIES}
RULE_OPS = {_NAMES[entry.op]: entry for entry in _ENTRIES}
