"""Attention. Rotary embeddings and the other kinds of attention are expanded to their definitions."""

from __future__ import annotations

import functools
import math

from graphc.ir import dtypes
from graphc.onnx.registry import Call, chosen, op
from graphc.symbolic import Size, largest
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.attention import attention
from graphc.tensors.creation import iota
from graphc.tensors.operands import cast, widen
from graphc.tensors.shapes import along


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    if x.ndim == 4 or heads is None:
        return x
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.swapaxes(1, 2).flatten(2)


def full_mask(mask: Tensor | None, keys: Size, allowed: list[Tensor], dtype: dtypes.DType) -> Tensor | None:
    """A bool mask, or a float one to add, that also hides the keys which are not `allowed`."""
    if mask is not None:
        is_bool = mask.dtype == dtypes.bool_
        mask = mask if is_bool else cast(mask, dtype)
        if mask.shape[-1] != keys:  # keys beyond the mask's end are hidden
            missing = largest(keys - mask.shape[-1], 0)
            mask = shapes.pad_along(mask, mask.ndim - 1, 0, missing, False if is_bool else -math.inf)
        if not is_bool:
            return functools.reduce(lambda bias, kept: maths.where(kept, bias, -math.inf), allowed, mask)
        allowed = [mask, *allowed]
    return functools.reduce(maths.bitwise_and, allowed) if allowed else None


def step_by_step(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, softcap: float
) -> tuple[Tensor, list[Tensor]]:
    """The result, and the scores after each step. If nothing reads those, a rule makes it one op again."""
    q, k, v = (shapes.repeat(widen(x), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scaled = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    masked = capped = maths.tanh(scaled / softcap) * softcap if softcap else scaled
    if mask is not None:
        masked = maths.where(mask, capped, -math.inf) if mask.dtype == dtypes.bool_ else capped + mask
    weights = masked.softmax()
    weights = maths.where(weights.isnan(), 0, weights)
    return weights @ v, [scaled, capped, masked, weights]


@op("Attention")
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    q_num_heads: int | None,
    kv_num_heads: int | None,
    scale: float | None,
    softcap: float,
    is_causal: int,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int,
    softmax_precision: int | None,
    call: Call,
) -> tuple[Tensor, ...]:
    merges_heads = q.ndim == 3
    q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    past: Size = 0
    if past_k is not None and past_v is not None:
        past, k, v = past_k.shape[2], shapes.concat([past_k, k], 2), shapes.concat([past_v, v], 2)
    queries, keys = q.shape[2], k.shape[2]
    allowed = [] if lengths is None else [iota(keys) < along(lengths, 0, 4)]
    ahead = (
        iota(keys) - iota(queries)[:, None] - (past if lengths is None else along(lengths, 0, 4) - queries)
    )
    is_plain = not softcap and not call.uses(3)
    ends_line_up = bool(is_causal) and is_plain and lengths is None and past + queries == keys
    if is_causal and not ends_line_up:
        allowed.append(ahead <= 0)
    if left_window_size >= 0:
        allowed.append(ahead >= -left_window_size)
    if right_window_size >= 0:
        allowed.append(ahead <= right_window_size)
    mask = full_mask(mask, keys, allowed, q.dtype)
    extra = []
    if is_plain:
        result = attention(q, k, v, mask, ends_line_up, scale)
    else:
        result, steps = step_by_step(q, k, v, mask, scale, softcap)
        extra = [
            cast(chosen("qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate(steps))), q.dtype)
        ]
    return cast(merge_heads(result) if merges_heads else result, q.dtype), k, v, *extra
