"""Fused attention. Each kind becomes graphc's one attention op, unless its scores are an output."""

from __future__ import annotations

import math
from typing import Any

from graphc.errors import ShapeError
from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.structured import GATHER
from graphc.onnx import data_sizes
from graphc.onnx.ops.attention import full_mask, merge_heads, split_heads, step_by_step
from graphc.onnx.ops.indexing import unchecked_gather
from graphc.onnx.ops.onnxruntime.embeddings import rotated
from graphc.onnx.ops.onnxruntime.fusions import biased, contributed
from graphc.onnx.ops.onnxruntime.quantized import scaled_integer_product
from graphc.onnx.ops.shapes import pieces
from graphc.onnx.registry import Call, chosen
from graphc.symbolic import Size, largest
from graphc.tensors import Tensor, activations, maths, shapes
from graphc.tensors.attention import attention
from graphc.tensors.creation import iota
from graphc.tensors.operands import apply, cast, require, widen
from graphc.tensors.shapes import along, pad_along

_SELF_ATTENTION = (
    *("num_heads", "unidirectional", "scale", "mask_filter_value"),
    *("do_rotary", "rotary_embedding_dim", "past_present_share_buffer"),
)


def _kept_keys(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """A vector holds where each row's keys end; one twice as long then holds where they start."""
    if mask.ndim == 1 and mask.shape[0] == batch:
        return iota(keys) < along(mask, 0, 4)
    if mask.ndim == 1:
        length = mask.shape[0]
        complaint = f"a mask of {length} ends and starts does not fit a batch of {batch}"
        mask = require(
            mask, (length - batch) * (length - 2 * batch) * (length - 3 * batch - 2), "==", 0, complaint
        )
        starts = unchecked_gather(mask, maths.minimum(iota(batch) + batch, length - 1))
        starts = maths.where(maths.equal(length, 2 * batch), starts, 0)
        ends = unchecked_gather(mask, iota(batch))
        return (iota(keys) >= along(starts, 0, 4)) & (iota(keys) < along(ends, 0, 4))
    if mask.ndim > 3:
        raise ShapeError(f"a mask has at most 3 axes, but this has the shape {mask.shape}")
    return mask.expand_dims((1, 2) if mask.ndim == 2 else 1) > 0


def _attended(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: Size,
    *,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
    gives_scores: bool = False,
) -> tuple[Tensor, ...]:
    """The result, and the scores if they are asked for. Padding gets a finite penalty, and is not hidden."""
    queries, keys = q.shape[2], k.shape[2]
    bias = None if bias is None else widen(bias)
    if mask is not None:
        bias = biased(maths.where(_kept_keys(mask, q.shape[0], keys), 0.0, mask_filter_value), bias)
    is_causal = bool(unidirectional) and past + queries == keys and not gives_scores
    if unidirectional and not is_causal:
        is_seen = (iota(keys) <= iota(queries)[:, None] + past) | maths.equal(queries, 1)
        bias = maths.where(is_seen, 0.0 if bias is None else bias, -math.inf)
    if not gives_scores:
        return (merge_heads(attention(q, k, v, bias, is_causal, scale or None)),)
    result, steps = step_by_step(q, k, v, bias, scale or None, 0)
    return cast(merge_heads(result), q.dtype), cast(steps[2], q.dtype)


def _self_attention(
    projections: list[Tensor],
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    call: Call,
    *,
    num_heads: int,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> tuple[Tensor, ...]:
    if do_rotary or past_present_share_buffer:
        raise UnsupportedError(
            "do_rotary and past_present_share_buffer, which are for GPUs, are not supported"
        )
    q, k, v = (split_heads(x, num_heads) for x in projections)
    if past is not None:
        k, v = shapes.concat([past[0], k], 2), shapes.concat([past[1], v], 2)
    (result,) = _attended(q, k, v, mask, bias, k.shape[2] - q.shape[2], **options)
    return (result, shapes.stack([k, v])) if call.uses(1) else (result,)


@contributed("Attention", also=_SELF_ATTENTION)
def project_and_attend(
    x: Tensor,
    weight: Tensor,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    qkv_hidden_sizes: list[Size] | None = None,
    call: Call,
    **options: Any,
) -> tuple[Tensor, ...]:
    joined = cast(biased(x @ weight, shift), x.dtype)
    projections = pieces(joined, 2, qkv_hidden_sizes or [weight.shape[1] // 3] * 3)
    return _self_attention(projections, mask, past, bias, call, **options)


@contributed("QAttention", also=_SELF_ATTENTION)
def project_quantized_and_attend(
    x: Tensor,
    weight: Tensor,
    shift: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    call: Call,
    **options: Any,
) -> tuple[Tensor, ...]:
    joined = scaled_integer_product(x, weight, x_scale, weight_scale, x_zero, weight_zero, shift)
    return _self_attention(pieces(joined, 2, [weight.shape[1] // 3] * 3), mask, past, None, call, **options)


@contributed("MultiHeadAttention", also=["unidirectional", "scale", "mask_filter_value"])
def attend_by_heads(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    past_length: Tensor | None = None,
    beams: Tensor | None = None,
    *,
    num_heads: int,
    call: Call,
    **options: Any,
) -> tuple[Tensor, ...]:
    if past_length is not None or beams is not None:
        raise UnsupportedError(
            "past_sequence_length and cache_indirection, of beam search, are not supported"
        )
    if k is None:  # packed, as [batch, tokens, heads, 3, dim]
        q, k, v = (x.flatten(2) for x in q.moveaxis(3, 0))
    elif v is None:
        k, v = (x.flatten(2) for x in k.moveaxis(3, 0))
    parts = [q, k, v]
    if shift is not None:  # keys and values that come by heads have had theirs
        shifts = pieces(shift, 0, [q.shape[2], q.shape[2], shift.shape[0] - 2 * q.shape[2]])
        parts = [x if x.ndim == 4 else x + own for x, own in zip(parts, shifts)]
    q, k, v = (split_heads(x, num_heads) for x in parts)
    past: Size = 0
    if past_k is not None and past_v is not None:
        past, k, v = past_k.shape[2], shapes.concat([past_k, k], 2), shapes.concat([past_v, v], 2)
    result, *scores = _attended(q, k, v, mask, bias, past, gives_scores=call.uses(3), **options)
    return result, k, v, *scores


def _appended(cache: Tensor | None, new: Tensor, starts: Tensor, length: Size) -> Tensor:
    """Each row's first `starts` entries, then its new ones, and then zeros."""
    held, places = 0 if cache is None else cache.shape[2], iota(length)[:, None]
    joined = new if cache is None else shapes.concat([cache, new], 2)
    sources = maths.where(places < starts, places, places - starts + held).clip(0, joined.shape[2] - 1)
    rows = along(iota(new.shape[0]), 0, 2).broadcast_to((new.shape[0], length))
    entries = apply(GATHER, joined.swapaxes(1, 2), rows, sources[:, 0, :, 0].broadcast_to(rows.shape), axis=0)
    return maths.where(places < starts + new.shape[2], entries.swapaxes(1, 2), 0)


def _with_sink(k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One more key, which comes first: its value is 0, and its score is the head's sink."""
    bias = maths.where(mask, 0.0, -math.inf) if mask.dtype == dtypes.bool_ else widen(mask)
    bias = maths.where(iota(k.shape[2] + 1) == 0, along(widen(sinks), 1, 4), pad_along(bias, 3, 1, 0))
    return pad_along(k, 2, 1, 0), pad_along(v, 2, 1, 0), bias


@contributed("GroupQueryAttention")
def attend_by_groups(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_k: Tensor | None,
    past_v: Tensor | None,
    last_places: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    places: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    sliding_window_cache: int = 0,
) -> tuple[Tensor, ...]:
    if {k_quant_type, v_quant_type} != {"NONE"} or sliding_window_cache or query_lengths is not None:
        raise UnsupportedError("quantized caches, sliding_window_cache and query_seqlens are not supported")
    if k is None or v is None:
        width = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = pieces(q, 2, [num_heads * width, kv_num_heads * width, kv_num_heads * width])
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if q_gain is not None and k_gain is not None:
        q, k = (activations.rms_norm(*pair, eps=qk_norm_epsilon) for pair in ((q, q_gain), (k, k_gain)))
    queries, total = q.shape[2], data_sizes.size(total_length, "GroupQueryAttention")
    ends = along(cast(last_places, dtypes.int64) + 1, 0, 4)
    starts = maths.where(maths.equal(total, queries), 0, ends - queries)  # a prompt may be padded at its end
    own = starts + iota(queries)[:, None]
    if do_rotary and cosines is not None and sines is not None:
        if places is None:
            places = own[:, 0, :, 0]
        else:  # of a prompt's, only the first counts
            places = maths.where(maths.equal(total, queries), places[:1, :1] + iota(queries), places)
        q, k = (rotated(x, places, cosines, sines, rotary_interleaved) for x in (q, k))
    keys = total if past_k is None else largest(total, past_k.shape[2])  # a cache may have room to spare
    k, v = present = _appended(past_k, k, starts, keys), _appended(past_v, v, starts, keys)
    allowed = [iota(keys) < ends, *([iota(keys) <= own] if causal else [])]
    if local_window_size >= 0:
        allowed.append(iota(keys) > own - local_window_size)
    mask = full_mask(bias, keys, allowed, q.dtype)
    assert mask is not None
    if has_sink := sinks is not None or smooth_softmax == 1:
        k, v, mask = _with_sink(k, v, mask, cast(iota(1), q.dtype) if sinks is None else sinks)
    if not softcap and not qk_output:
        return merge_heads(attention(q, k, v, mask, bool(causal), scale or None)), *present
    result, steps = step_by_step(q, k, v, mask, scale or None, softcap)
    scores = chosen("qk_output", qk_output, {0: steps[3], 1: steps[2], 2: steps[3]})
    scores = cast(scores[..., has_sink : has_sink + total], q.dtype)
    return cast(merge_heads(result), q.dtype), *present, scores
