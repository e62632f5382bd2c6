"""Multi-head attention, with PyTorch's weights and masks, on the fused `attention` op."""

from __future__ import annotations

import math
from functools import reduce
from itertools import groupby

from graphc.errors import DTypeError, ShapeError
from graphc.ir import dtypes
from graphc.ir.dtypes import DTypeLike
from graphc.nn import initial
from graphc.nn.basic import Linear, linear, probability
from graphc.nn.module import Module
from graphc.symbolic import Shape, Size, product
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.attention import attention
from graphc.tensors.attention_dropout import attention_with_dropout
from graphc.tensors.creation import iota
from graphc.tensors.operands import Operand, as_tensor, cast, fit, widen

_LAYER = "MultiheadAttention"


def later_keys(queries: Size, keys: Size) -> Tensor:
    """True where a key comes after its query, with their starts lined up."""
    return iota(keys) > iota(queries)[:, None]


def _checked_mask(value: Operand, name: str, *allowed: Shape) -> Tensor:
    mask = as_tensor(value, _LAYER)
    if dtypes.is_integer(mask.dtype):
        raise DTypeError(
            f"{_LAYER}: {name} is {mask.dtype}; pass a bool mask, which drops True, "
            "or a float mask, which is added"
        )
    complaint = f"{_LAYER}: {name} must be {' or '.join(map(str, allowed))}, not {mask.shape}"
    return fit(mask, next((shape for shape in allowed if len(shape) == mask.ndim), allowed[0]), complaint)


def _combined(first: Tensor, second: Tensor) -> Tensor:
    """Two masks as one. Where either is bool, True drops."""
    if first.dtype == second.dtype == dtypes.bool_:
        return first | second
    if second.dtype == dtypes.bool_:
        first, second = second, first
    return maths.where(first, -math.inf, second) if first.dtype == dtypes.bool_ else first + second


def _weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """What the fused op never holds. As there, a query whose keys are all masked gets zeros."""
    scores = widen(q) @ widen(k).mT * int(q.shape[-1]) ** -0.5
    if mask is None:
        return cast(scores.softmax(), q.dtype)
    scores = _combined(mask, scores)
    blind = (scores == -math.inf).all(-1, keepdims=True)
    return cast(maths.where(blind, 0, maths.where(blind, 0, scores).softmax()), q.dtype)


class MultiheadAttention(Module):
    """`out_proj` of each head's `softmax(q @ k.T / sqrt(head_dim) + mask) @ v`.

    Inputs are `[tokens, batch, features]`, with `batch_first` `[batch, tokens, features]`, or without a
    batch. A call gives the output and the attention weights, which cost nothing unless a program uses them.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.embed_dim = initial.count(embed_dim, _LAYER, "embed_dim", lowest=1)
        self.num_heads = initial.count(num_heads, _LAYER, "num_heads", lowest=1)
        if embed_dim % num_heads:
            raise ShapeError(f"{_LAYER}: embed_dim {embed_dim} does not divide into {num_heads} heads")
        self.head_dim = embed_dim // num_heads
        self.kdim = embed_dim if kdim is None else initial.count(kdim, _LAYER, "kdim")
        self.vdim = embed_dim if vdim is None else initial.count(vdim, _LAYER, "vdim")
        self.dropout = probability(dropout, _LAYER)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = initial.xavier((3 * embed_dim, embed_dim), dtype) if packed else None
        if not packed:
            self.q_proj_weight = initial.xavier((embed_dim, embed_dim), dtype)
            self.k_proj_weight = initial.xavier((embed_dim, self.kdim), dtype)
            self.v_proj_weight = initial.xavier((embed_dim, self.vdim), dtype)
        self.in_proj_bias = initial.constant((3 * embed_dim,), 0, dtype) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias=False, dtype=dtype)
        self.out_proj.bias = initial.constant((embed_dim,), 0, dtype) if bias else None
        self.bias_k, self.bias_v = (
            initial.normal((1, 1, embed_dim), embed_dim**-0.5, dtype) if add_bias_kv else None
            for _ in range(2)
        )

    def forward(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        key_padding_mask: Operand | None = None,
        need_weights: bool = True,
        attn_mask: Operand | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """A bool mask drops True, and a float mask is added. `is_causal` works without `attn_mask` too.

        `key_padding_mask` is `[batch, keys]`; `attn_mask` is `[queries, keys]`, or that for `batch * heads`.
        """
        q, k, v = self._projected(self._batch_first([as_tensor(x, _LAYER) for x in (query, key, value)]))
        batch, queries, keys = q.shape[:-2], q.shape[-2], k.shape[-2]
        masks = self._masks(batch, queries, keys, attn_mask, key_padding_mask)
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        extra = k.shape[-2] - keys
        q, k, v = (
            x.reshape(*x.shape[:-1], self.num_heads, self.head_dim).swapaxes(-3, -2) for x in (q, k, v)
        )

        def as_one(parts: list[Tensor]) -> Tensor | None:
            if not parts:
                return None
            mask = reduce(_combined, parts)
            return shapes.pad_along(mask, mask.ndim - 1, 0, extra)

        with_causal = [*masks, later_keys(queries, keys)] if is_causal and attn_mask is None else masks
        weights = _weights(q, k, as_one(with_causal))
        # The fused op lines up the ends, which is the same only for as many keys as queries.
        causal = bool(is_causal) and queries == keys and extra == 0
        mask = as_one(masks if causal else with_causal)
        mask = ~mask if mask is not None and mask.dtype == bool else mask
        if self.training and self.dropout:
            heads, factors = attention_with_dropout(q, k, v, mask, causal, None, self.dropout)
            weights = cast(weights * factors, weights.dtype)
        else:
            heads = attention(q, k, v, mask, causal)
        output = self.out_proj(heads.swapaxes(-3, -2).flatten(-2))
        output = output.swapaxes(0, 1) if batch and not self.batch_first else output
        if not need_weights:
            return output, None
        return output, weights.mean(-3) if average_attn_weights else weights

    def _batch_first(self, inputs: list[Tensor]) -> list[Tensor]:
        """Query, key and value as `[batch, tokens, features]` or `[tokens, features]`, with equal sizes."""
        layout = "[batch, tokens, features]" if self.batch_first else "[tokens, batch, features]"
        widths = self.embed_dim, self.kdim, self.vdim
        complaint = (
            f"{_LAYER}: query, key and value must be {layout} with {widths} features, "
            f"but they are {', '.join(str(x.shape) for x in inputs)}"
        )
        if {x.ndim for x in inputs} not in ({2}, {3}):
            raise ShapeError(complaint)
        q, k, v = (x if self.batch_first or x.ndim == 2 else x.swapaxes(0, 1) for x in inputs)
        return [
            fit(x, (*q.shape[:-2], like.shape[-2], width), complaint)
            for x, like, width in zip((q, k, v), (q, k, k), widths)
        ]

    def _projected(self, inputs: list[Tensor]) -> list[Tensor]:
        """q, k and v. Neighbours that come from one input come from one product."""
        if self.in_proj_weight is None:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
            biases = [None] * 3 if self.in_proj_bias is None else shapes.split(self.in_proj_bias, 3)
            return list(map(linear, inputs, weights, biases))
        projections: list[Tensor] = []
        for _, run in groupby(inputs, key=lambda x: x.node):
            first, count = len(projections), len(list(run))
            rows = slice(first * self.embed_dim, (first + count) * self.embed_dim)
            bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
            projections += shapes.split(linear(inputs[first], self.in_proj_weight[rows], bias), count, -1)
        return projections

    def _masks(
        self, batch: Shape, queries: Size, keys: Size, pairs: Operand | None, padding: Operand | None
    ) -> list[Tensor]:
        """The masks that were given, in shapes that broadcast to `[batch, heads, queries, keys]`."""
        masks = []
        if pairs is not None:
            scores = (*batch, self.num_heads, queries, keys)
            mask = _checked_mask(pairs, "attn_mask", scores[-2:], (product(scores[:-2]), queries, keys))
            masks.append(mask if mask.ndim == 2 else mask.reshape(scores))
        if padding is not None:
            masks.append(_checked_mask(padding, "key_padding_mask", (*batch, keys))[..., None, None, :])
        return masks

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Keys or values, followed by the learned one and the one of zeros, if the layer has those."""
        if bias is not None:
            x = shapes.concat([x, bias[0].broadcast_to((*x.shape[:-2], 1, self.embed_dim))], -2)
        return shapes.pad_along(x, x.ndim - 2, 0, int(self.add_zero_attn))
