"""Attention that drops some of its weights, and still never holds them.

Each query and each key draws 32 random bits, and a hash of the two decides on their weight. So every tiled
pass, forwards and in the gradient, works the same mask out again inside its score modifier.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.gradients import Gradients
from graphc.tensors import maths, random
from graphc.tensors.attention import ATTENTION, TiledWeights, attention_inputs
from graphc.tensors.operands import Operand, apply, cast, composite, scalar

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.core import Tensor


def _factor(of_query: Tensor, of_key: Tensor, p: float, dtype: DType) -> Tensor:
    """0 with probability `p`, and otherwise `1 / (1 - p)`."""
    bits = of_query + of_key
    for shift, multiplier in (
        (16, 0x85EBCA6B),
        (13, 0xC2B2AE35),
    ):  # MurmurHash3's finalizer, for the top bits
        bits = (bits ^ (bits >> shift)) * multiplier
    is_kept = bits >= min(round(p * 2**32), 2**32 - 1)
    return maths.where(is_kept, scalar(1 / (1 - p) if p < 1 else 0, dtype, "dropout"), 0)


def _weights_and_factor(*inputs: Tensor, p: float, **options: Any) -> tuple[TiledWeights, Tensor]:
    """The softmax counts the dropped weights too, so its statistics are those of plain attention."""
    *plain, of_query, of_key = inputs
    weights = TiledWeights(apply(ATTENTION, *plain, **options), *plain, **options)
    return weights, _factor(weights.argument(of_query), weights.argument(of_key), p, weights.weight.dtype)


def _gradient(t: Toolkit, g: Tensor, y: Tensor, *inputs: Tensor, **options: Any) -> Gradients:
    weights, factor = _weights_and_factor(*inputs, **options)
    return weights.gradients(t, g, y, factor)


@composite(gradient=_gradient)
def ATTENTION_WITH_DROPOUT(*inputs: Tensor, **options: Any) -> Tensor:
    """It takes the inputs of `ATTENTION`, and then the queries' and the keys' bits."""
    weights, factor = _weights_and_factor(*inputs, **options)
    return weights.tiled_pass(weights.weight * factor, list(inputs[:3]), turned=False)


def attention_with_dropout(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None,
    causal: bool,
    scale: Operand | None,
    p: float,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`attention`'s result, and the factors on its weights, which cost nothing unless a program uses them.

    A uint64 `seed` decides the mask, which is otherwise drawn afresh.
    """
    inputs, modifier, batch = attention_inputs(q, k, v, mask, scale)
    (*heads, queries, _), keys = inputs[0].shape, inputs[1].shape[-2]
    of_query, of_key = (
        cast(random.bits((*heads, *shape), "dropout", own), dtypes.uint32)
        for shape, own in (((queries, 1), seed), ((1, keys), None if seed is None else ~seed))
    )
    options = {"modifier": modifier, "causal": bool(causal), "zero_if_masked": True, "p": float(p)}
    result = apply(ATTENTION_WITH_DROPOUT, *inputs, of_query, of_key, **options)
    factors = _factor(of_query, of_key, p, dtypes.working(result.dtype))
    return result.reshape(batch + result.shape[-2:]), factors.reshape((*batch, queries, keys))
