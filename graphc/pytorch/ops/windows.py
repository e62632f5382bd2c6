"""Convolution and pooling. Their gradients are graphc's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphc.importing import windows
from graphc.ir import dtypes
from graphc.ir.structured import MAX
from graphc.pytorch.ops.arguments import gradients
from graphc.pytorch.registry import Call, lowers
from graphc.symbolic import at_most, product
from graphc.tensors import Tensor, maths, pooling
from graphc.tensors.operands import cast
from graphc.tensors.reductions import reduce
from graphc.tensors.shapes import along
from graphc.tensors.windows import Windows

Ints = Sequence[int]


def _each(values: Sequence[Any], rank: int) -> list[Any]:
    return list(values) * (rank // len(values))


@lowers("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    rank = x.ndim - 2
    stride, padding, dilation = (_each(values, rank) for values in (stride, padding, dilation))
    where = Windows(x.shape[2:], weight.shape[2:], stride, dilation, [*padding, *padding])
    if not transposed:
        return windows.convolve(x, weight, bias, groups, where)
    result = windows.convolve_transposed(x, weight, groups, where)
    for axis, (crop, extra) in enumerate(zip(padding, _each(output_padding, rank)), 2):
        result = windows.cropped(result, axis, crop, result.shape[axis] - 2 * crop + extra)
    return result if bias is None else result + along(bias, 1, x.ndim)


@lowers("convolution_backward")
def convolution_backward(g: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> list[Any]:
    *options, wanted = rest
    parts = gradients(lambda x, weight: convolution(x, weight, None, *options), [x, weight], g)
    parts.append(g.sum([0, *range(2, g.ndim)]))
    return [part if is_wanted else None for part, is_wanted in zip(parts, wanted)]


def _pooled(
    x: Tensor, rank: int, taps: Ints, stride: Ints, padding: Ints, dilation: Ints, up: bool
) -> Windows:
    taps, stride, padding, dilation = (_each(v, rank) for v in (taps, stride or taps, padding, dilation))
    return Windows(x.shape[-rank:], taps, stride, dilation, [*padding, *padding], ceil_mode=up)


def _max_pool(rank: int, x: Tensor, *options: Any, call: Call | None = None) -> tuple[Tensor, Tensor | None]:
    where = _pooled(x, rank, *options)
    patches = where.of(x, dtypes.limits(x.dtype)[0])
    top = reduce(MAX, patches, where.axes, False)
    if call is None or not call.uses(1):
        return top, None
    offsets, inside = windows.flat_places(where, top.shape[-rank:])
    # One reduction finds the first of the largest values, or else the last NaN.
    area = product(where.space)
    offsets = cast(offsets, dtypes.int32) if at_most(area, 2**30) else offsets
    is_top = inside & (patches == top.expand_dims(where.axes))
    keys = maths.where(patches != patches, offsets, maths.where(is_top, ~offsets, -area - 1))
    best = reduce(MAX, keys, where.axes, False)
    return top, maths.where(best < 0, ~best, best)


def _average_pool(
    rank: int,
    x: Tensor,
    taps: Ints,
    stride: Ints,
    padding: Ints,
    up: bool,
    with_padding: bool,
    divisor: int | None,
) -> Tensor:
    where = _pooled(x, rank, taps, stride, padding, [1], up)
    return pooling.window_means(x, where, with_padding, divisor, "the window")


_adaptive_average = partial(pooling.adapted, is_mean=True)


def _backward(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda g, x, *options: gradients(lambda x: forward(x, *options), [x], g)[0]


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward")(
        _backward(lambda x, *options, rank=_rank: _max_pool(rank, x, *options[:-1])[0])
    )
    lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    lowers(f"avg_pool{_rank}d_backward")(_backward(partial(_average_pool, _rank)))
    lowers(f"_adaptive_avg_pool{_rank}d")(_adaptive_average)
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(
        lambda g, x, rank=_rank: _backward(_adaptive_average)(g, x, g.shape[-rank:])
    )
