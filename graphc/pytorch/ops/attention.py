"""The fused forms that `scaled_dot_product_attention` turns into, on the CPU and on NVIDIA's GPUs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.graph import replace
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, value_of
from graphc.ir.views import RESHAPE
from graphc.pytorch.examples import dtype_of
from graphc.pytorch.ops.arguments import gradients
from graphc.pytorch.registry import Call, lower_all
from graphc.tensors import Tensor, creation, maths, shapes
from graphc.tensors.attention import ATTENTION_STATISTIC, attention, from_first_key
from graphc.tensors.operands import before_broadcast, cast, rebuilt, wrap


def as_given(mask: Tensor) -> Tensor:
    """PyTorch has made a bool mask one of 0 and -inf."""
    node = before_broadcast(mask.node)
    if node.op is ew.WHERE and all(x.op is CONSTANT for x in node.inputs[1:]):
        values = tuple(map(value_of, node.inputs[1:]))
        if values in ((0, -math.inf), (-math.inf, 0)):
            condition = wrap(node.inputs[0], mask.history)
            return ~condition if values[0] else condition
    return mask


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: Any
) -> Tensor:
    if dropout:
        raise UnsupportedError("graphc has no dropout in the CPU's fused attention")
    mask = None if mask is None else as_given(mask)
    return attention(q, k, v, *from_first_key(mask, causal, q.shape[-2], k.shape[-2]), scale)


def _own_node(result: Tensor) -> Node:
    """Under the reshape of grouped heads."""
    return result.node.inputs[0] if result.node.op is RESHAPE else result.node


def _statistic(node: Node, name: str) -> Node:
    q, k, _, *extras = node.inputs
    return ATTENTION_STATISTIC(node, q, k, *extras, name=name, **node.attributes)


def _forward(call: Call, *arguments: Any) -> list[Tensor | None]:
    """The result, the logarithm of each row's total, and zeros for the state of a dropout that it has not."""
    result = _attention(*arguments)
    top, normaliser = rebuilt(
        [result], lambda: [_statistic(_own_node(result), x) for x in ("top", "normaliser")]
    )
    totals = (top - maths.log(normaliser)).reshape(result.shape[:-1])
    wanted = call.shape_of(1)  # some kernels pad it, and some give it another axis
    totals = totals if wanted[-1] == 1 else shapes.pad_along(totals, 2, 0, wanted[2] - totals.shape[2])
    rest = (
        creation.zeros(call.shape_of(at), dtype_of(x)) if hasattr(x, "dtype") else None
        for at, x in enumerate(call.results[2:], 2)
    )
    return [result, totals.reshape(wanted) if call.uses(1) else None, *rest]


def attention_gradients(attend: Callable[..., Tensor], g: Tensor, *given: Any) -> tuple[list[Tensor], Node]:
    """Those of q, k, v and a float mask, and the node under them that works the result out again."""
    (q, k, v, mask, *options), made = given, list[Node]()

    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = mask) -> Tensor:
        result = attend(q, k, v, mask, *options)
        made.append(_own_node(result))
        return result

    learnt = [mask] if mask is not None and as_given(mask) is mask and dtypes.is_float(mask.dtype) else []
    return gradients(forward, [q, k, v, *learnt], g), made[0]


def _backward(
    g: Tensor, y: Tensor, totals: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any
) -> list[Tensor]:
    """graphc's gradient, reading the forward pass's results where it would work them out again."""
    parts, node = attention_gradients(_attention, g, q, k, v, mask, *options)
    totals = shapes.narrow(totals.flatten(2), 2, 0, q.shape[2]).reshape(node.shape[:-1])
    known = {
        node: y.reshape(node.shape).node,
        _statistic(node, "top"): cast(totals, dtypes.working(y.dtype)).node,
        _statistic(node, "normaliser"): creation.ones(totals.shape, dtypes.working(y.dtype)).node,
    }
    return rebuilt([*parts, y, totals], lambda: replace([part.node for part in parts], known))


lower_all(
    {
        "_scaled_dot_product_flash_attention_for_cpu": lambda q, k, v, p, causal, *, attn_mask, scale, call: (
            _forward(call, q, k, v, attn_mask, p, causal, scale)
        ),
        "_scaled_dot_product_flash_attention_for_cpu_backward": (
            lambda g, q, k, v, y, totals, p, causal, *, attn_mask, scale: _backward(
                g, y, totals, q, k, v, attn_mask, p, causal, scale
            )[:3]
        ),
        "_scaled_dot_product_flash_attention.default": lambda q, k, v, p, causal, debug, *, scale, call: (
            _forward(call, q, k, v, None, p, causal, scale)
        ),
        "_scaled_dot_product_flash_attention_backward": (
            lambda g, q, k, v, y, totals, _a, _b, _c, _d, p, causal, _seed, _offset, *, scale: _backward(
                g, y, totals, q, k, v, None, p, causal, scale
            )
        ),
        "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": (
            lambda q, k, v, mask, with_totals, p, causal, *debug, scale, call: _forward(
                call, q, k, v, mask, p, causal, scale
            )
        ),
        "_scaled_dot_product_efficient_attention_backward": (
            lambda g, q, k, v, mask, y, totals, _seed, _offset, p, wanted, causal, *, scale: [
                *_backward(g, y, totals, q, k, v, mask, p, causal, scale),
                None,
            ][:4]
        ),
        "_scaled_dot_product_cudnn_attention_backward": (
            lambda g, q, k, v, y, totals, _seed, _offset, mask, _a, _b, _c, _d, p, causal, *, scale: (
                _backward(g, y, totals, q, k, v, mask, p, causal, scale)[:3]
            )
        ),
    }
)
