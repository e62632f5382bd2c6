"""Embeddings of tokens and of positions."""

from __future__ import annotations

import math

from graphc.ir import dtypes
from graphc.onnx import data_sizes
from graphc.onnx.ops.attention import merge_heads, split_heads
from graphc.onnx.ops.indexing import gather
from graphc.onnx.ops.onnxruntime.fusions import contributed
from graphc.onnx.ops.onnxruntime.quantized import real
from graphc.tensors import Tensor, activations, creation, maths, shapes
from graphc.tensors.indexing import embedding
from graphc.tensors.operands import cast, widen


def _lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return creation.zeros(ids.shape[0], dtypes.int32)
    return (mask == 1).sum(1, dtype=dtypes.int32)


def _rows(ids: Tensor, kinds: Tensor | None, places: Tensor | None, *tables: Tensor | None) -> list[Tensor]:
    """Of the tables of words, positions and, where it is given, segments."""
    words, positions, segments = tables
    assert words is not None and positions is not None
    rows = [
        embedding(ids, words),
        gather(positions, creation.iota(ids.shape[1]), axis=0)
        if places is None
        else embedding(places, positions),
    ]
    return rows if kinds is None or segments is None else [*rows, embedding(kinds, segments)]


@contributed("EmbedLayerNormalization")
def embed(
    ids: Tensor,
    kinds: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    places: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    first, *others = map(widen, _rows(ids, kinds, places, words, positions, segments))
    total = sum(others, first)
    result = activations.layer_norm(total, scale, shift, epsilon)
    return cast(result, words.dtype), _lengths(ids, mask), cast(total, words.dtype)


@contributed("QEmbedLayerNormalization")
def embed_quantized(
    ids: Tensor, kinds: Tensor | None, *given: Tensor, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    tables, mask, scales, zeros = given[:5], given[5], given[6:11], given[11:]
    first, *others = map(real, _rows(ids, kinds, None, *tables[:3]), scales, zeros)
    scale, shift = map(real, tables[3:], scales[3:], zeros[3:])
    return activations.layer_norm(sum(others, first), scale, shift, epsilon), _lengths(ids, mask)


def rotated(x: Tensor, places: Tensor, cosines: Tensor, sines: Tensor, interleaved: int) -> Tensor:
    """`x` is `[batch, heads, tokens, dim]`, and `places` is `[batch, tokens]`."""
    cos, sin = (widen(embedding(places, table))[:, None] for table in (cosines, sines))
    half, axis = cosines.shape[1], -1 if interleaved else -2
    pairs = widen(x[..., : 2 * half]).reshape(*x.shape[:-1], *((half, 2) if interleaved else (2, half)))
    first, second = pairs.moveaxis(axis, 0)
    turned = shapes.stack([first * cos - second * sin, second * cos + first * sin], axis).flatten(-2)
    turned = cast(turned, x.dtype)
    return turned if 2 * half == x.shape[-1] else shapes.concat([turned, x[..., 2 * half :]], -1)


@contributed("RotaryEmbedding")
def rotate(
    x: Tensor,
    places: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,  # ONNX Runtime does not apply it
) -> Tensor:
    heads = split_heads(x, num_heads or int(x.shape[-1] // (2 * cosines.shape[1])))
    if places.ndim < 2:  # the first token's
        places = places.reshape(1, 1) + creation.iota(heads.shape[2])
    half = (rotary_embedding_dim or heads.shape[-1]) // 2
    result = rotated(heads, places, cosines[:, :half], sines[:, :half], interleaved)
    return result if x.ndim == 4 else merge_heads(result)


@contributed("RelativePositionBias")
def position_bias(
    table: Tensor, queries: Tensor, keys: Tensor, *, max_distance: int, is_bidirectional: int = 0
) -> Tensor:
    """T5's buckets: one for each near distance, and then logarithmic ones."""
    rows, columns = (creation.iota(data_sizes.size(x, "RelativePositionBias")) for x in (queries, keys))
    ahead, count = columns - rows[:, None], int(table.shape[0]) // (2 if is_bidirectional else 1)
    distance, near = abs(ahead) if is_bidirectional else maths.maximum(-ahead, 0), count // 2
    far = maths.log(distance / near) / math.log(max_distance / near) * (count - near)
    bucket = maths.where(distance < near, distance, maths.minimum(near + cast(far, dtypes.int64), count - 1))
    return embedding(bucket + (ahead > 0) * count * bool(is_bidirectional), table).moveaxis(-1, 0)[None]
