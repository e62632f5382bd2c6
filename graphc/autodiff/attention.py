"""Attention's gradients. Each is a tiled pass that works the weights out again from row statistics."""

from __future__ import annotations

from collections.abc import Mapping

from graphc.autodiff.reverse import Gradients, Rule, pull_back, through_body
from graphc.ir.elementwise import SOFTMAX_WEIGHT
from graphc.ir.graph import replace, walk
from graphc.ir.node import Node, Op
from graphc.ir.sources import PARAMETER
from graphc.tensors import Tensor
from graphc.tensors.attention import ATTENTION_GRADIENT, ATTENTION_STATISTIC, parameter
from graphc.tensors.operands import apply, widen, wrap


def _pass(
    weight: Tensor, arguments: Mapping[Node, Tensor], operands: list[Tensor], causal: bool, turned: bool
) -> Tensor:
    """`weight` takes the products of `operands`, whose third is the values, and then `arguments`."""
    parameters = sorted(
        (node for node in walk([weight.node]) if node.op is PARAMETER), key=lambda node: node["number"]
    )
    products = [node for node in parameters if node not in arguments]
    used = [node for node in parameters if node in arguments]
    renumbered = {node: parameter(at, node.dtype).node for at, node in enumerate(products + used)}
    extras = (arguments[node].mT if turned else arguments[node] for node in used)
    modifier = replace([weight.node], renumbered)[0]
    return apply(
        ATTENTION_GRADIENT,
        *operands,
        *extras,
        modifier=modifier,
        causal=causal,
        turned=turned,
        paired=len(operands) > 3,
    )


def attention(
    rules: Mapping[Op, Rule],
    g: Tensor,
    y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *extras: Tensor,
    **attributes: object,
) -> Gradients:
    modifier, causal, dtype = y.node["modifier"], y.node["causal"], widen(y).dtype
    top, normaliser = (
        apply(ATTENTION_STATISTIC, y, q, k, *extras, name=name, **attributes)
        for name in ("top", "normaliser")
    )
    of_rows = top, normaliser, (widen(g) * widen(y)).sum(-1)
    spread = (row[..., None].broadcast_to((*q.shape[:-1], k.shape[-2])) for row in of_rows)
    arguments = {parameter(at, x.dtype).node: x for at, x in enumerate((*extras, *spread), 1)}
    its_top, its_normaliser, row_mean = map(wrap, list(arguments)[-3:])

    weight = apply(SOFTMAX_WEIGHT, wrap(modifier) - its_top) * its_normaliser
    g_times_v = parameter(len(arguments) + 1, dtype)
    (of_product,) = pull_back(modifier, weight * (g_times_v - row_mean), [parameter(0, dtype).node], rules)
    # A mask or scale has the scores' shape, so its gradient holds them. It runs only if it is asked for.
    of_q, of_k, _, *of_extras = through_body(y.node, g, rules)
    if of_product is not None:
        of_q = _pass(of_product, arguments, [q, k, k, g, v], causal, turned=False)
        of_k = _pass(of_product, arguments, [k, q, q, v, g], causal, turned=True)
    return of_q, of_k, _pass(weight, arguments, [k, q, g], causal, turned=True), *of_extras
