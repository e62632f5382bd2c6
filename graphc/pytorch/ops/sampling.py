"""Reading images at computed places: grids, antialiased resizing, and pools with uneven windows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.structured import GATHER, MAX, MIN, SCATTER
from graphc.pytorch.ops.arguments import gradients, typed
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.symbolic import Size, ceil_div, largest, product
from graphc.tensors import Tensor, creation, maths, resizing, shapes
from graphc.tensors.operands import apply, cast, require, widen
from graphc.tensors.reductions import reduce
from graphc.tensors.sampling import CUBIC, LINEAR, Grid


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    radius, space = (LINEAR, None, CUBIC)[mode], x.shape[2:]
    layout = Grid(("zeros", "border", "reflection")[padding], align_corners)
    coordinates = layout.coordinates(grid, space)
    return layout.sample(
        x, coordinates if radius == CUBIC else [*map(layout.padded, coordinates, space)], radius
    )


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(g: Tensor, x: Tensor, grid: Tensor, *rest: Any, call: Call) -> list[Tensor | None]:
    parts = gradients(lambda x, grid: grid_sample(x, grid, *rest[:-1]), [x, grid], g)
    return [None if example is None else part for part, example in zip(parts, call.results)]


def _antialiased(radius: int, x: Tensor, sizes: Sequence[Size], align_corners: bool, *factors: Any) -> Tensor:
    if not dtypes.is_float(x.dtype):
        raise UnsupportedError("graphc does not resize integers in PyTorch's fixed point")
    if not all(isinstance(factor, float | None) for factor in factors):
        raise UnsupportedError("graphc needs an antialiasing filter's scale as a number")
    result = widen(x)
    for axis, (new, factor) in enumerate(zip(sizes, factors), 2):
        result = resizing.antialiased(result, axis, new, factor, radius, align_corners)
    return cast(result, x.dtype)


def _antialiased_backward(
    radius: int, g: Tensor, sizes: Any, shape: Any, *options: Any, call: Call
) -> Tensor:
    x = creation.zeros(call.shape, g.dtype)
    return gradients(lambda x: _antialiased(radius, x, g.shape[2:], *options), [x], g)[0]


def _planes(x: Tensor, rank: int) -> Tensor:
    return x.reshape(product(x.shape[:-rank]), product(x.shape[-rank:]))


def _largest_in_boxes(x: Tensor, places: Sequence[Tensor], call: Call) -> tuple[Tensor, Tensor]:
    """For each axis, `places` has `[planes or 1, results, taps]`. The first largest wins, or the last NaN."""
    rank, offsets = len(places), creation.zeros((), dtypes.int64)
    for at, (own, size) in enumerate(zip(places, x.shape[-rank:])):
        offsets = offsets * size + own.expand_dims([n + 1 for n in range(2 * rank) if n % rank != at])
    planes, axes = _planes(x, rank), range(-rank, 0)
    shape = (planes.shape[0], *offsets.shape[1:])
    numbers = creation.positions(shape, [0]).broadcast_to(shape)
    boxes = apply(GATHER, planes, numbers, offsets.broadcast_to(shape), axis=0)
    top = reduce(MAX, boxes, axes, False)
    first = reduce(MIN, maths.where(boxes == top.expand_dims(axes), offsets, planes.shape[1]), axes, False)
    last = reduce(MAX, maths.where(boxes != boxes, offsets, 0), axes, False)
    return top.reshape(call.shape), maths.where(top == top, first, last).reshape(call.shape)


@lowers("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Tensor, sizes: Sequence[Size], *, call: Call) -> tuple[Tensor, Tensor]:
    places = []
    for old, new in zip(x.shape[-len(sizes) :], call.shape[-len(sizes) :]):
        at, parts = creation.iota(new)[None, :, None], largest(new, 1)
        taps = creation.iota(ceil_div(old, parts) + (old % parts != 0))
        places.append(maths.minimum(at * old // parts + taps, ((at + 1) * old - 1) // parts))
    return _largest_in_boxes(x, places, call)


@lowers("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(x: Tensor, window: Sequence[Size], sizes: Any, draws: Tensor, *, call: Call) -> Any:
    rank, places = len(window), []
    draws = draws.reshape(product(x.shape[:-rank]), 1, 1, rank)
    draws = draws.flip(-1) if rank == 2 else draws  # in two dimensions, the width's comes first
    for axis, (old, new, taps) in enumerate(zip(x.shape[-rank:], call.shape[-rank:], window)):
        at, draw = creation.iota(new)[:, None], draws[..., axis]
        step = typed(old - taps, x.dtype) / typed(new - 1, x.dtype)
        starts = cast((at + draw) * step, dtypes.int64) - cast(draw * step, dtypes.int64)
        places.append(maths.where(at == new - 1, old - taps, starts) + creation.iota(taps))
    return _largest_in_boxes(x, places, call)


def _to_winners(rank: int, g: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """A pool's gradient. Its last argument has the indices."""
    indices, total = _planes(rest[-1], rank), creation.zeros(_planes(x, rank).shape, widen(g).dtype)
    planes = creation.positions(indices.shape, [0]).broadcast_to(indices.shape)
    return apply(SCATTER, total, _planes(widen(g), rank), planes, indices, axis=0, add=True).reshape(x.shape)


def _padded(mode: str, x: Tensor, widths: Sequence[Size]) -> Tensor:
    """A negative width crops."""
    for axis, before, after in zip(reversed(range(x.ndim)), widths[::2], widths[1::2]):
        size = x.shape[axis]
        for width in (before, after):
            x = require(x, width if mode == "reflect" else 0, "<=", size - 1, f"pad: {x.shape} is too short")
        if axis == x.ndim - 1 and all(isinstance(width, int) and width >= 0 for width in (before, after)):
            x = shapes.pad_by_slices(x, before, after, mode)
        else:
            x = apply(GATHER, x, shapes.padding_sources(size, before, after, mode), axis=axis)
    return x


def _padded_backward(mode: str, g: Tensor, x: Tensor, widths: Sequence[Size]) -> Any:
    return gradients(partial(_padded, mode, widths=widths), [x], g)[0]


lower_all(
    {
        "_upsample_bilinear2d_aa.default": partial(_antialiased, LINEAR),
        "_upsample_bicubic2d_aa.default": partial(_antialiased, CUBIC),
        "_upsample_bilinear2d_aa_backward": partial(_antialiased_backward, LINEAR),
        "_upsample_bicubic2d_aa_backward": partial(_antialiased_backward, CUBIC),
        "adaptive_max_pool2d_backward fractional_max_pool2d_backward": partial(_to_winners, 2),
        "adaptive_max_pool3d_backward fractional_max_pool3d_backward": partial(_to_winners, 3),
    }
)
for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    for _rank in (1, 2, 3):
        lowers(f"{_name}_pad{_rank}d")(partial(_padded, _mode))
        lowers(f"{_name}_pad{_rank}d_backward")(partial(_padded_backward, _mode))
