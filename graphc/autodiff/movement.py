"""Gradient rules of the ops that move elements: each sends the gradient back the way the element came."""

from __future__ import annotations

from itertools import accumulate

from graphc.autodiff.reverse import Gradients
from graphc.ir import dtypes
from graphc.ir.structured import ASSIGN, GATHER, SCATTER
from graphc.symbolic import Shape, nonnegative
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import iota, zeros
from graphc.tensors.operands import apply


def _blank(x: Tensor) -> Tensor:
    return zeros(x.shape, x.dtype)


def broadcast(g: Tensor, y: Tensor, x: Tensor, shape: Shape) -> Gradients:
    before = (1,) * (g.ndim - x.ndim) + x.shape
    repeated = [axis for axis, size in enumerate(shape) if size != before[axis]]
    return [(g.sum(repeated) if repeated else g).reshape(x.shape)]


def slice_(g: Tensor, y: Tensor, x: Tensor, starts: Shape, steps: Shape, shape: Shape) -> Gradients:
    """Where it can be a view, which fuses into its reader, it is one."""
    margins = [(start, size - start - count) for start, size, count in zip(starts, x.shape, shape)]
    if set(steps) == {1} and all(nonnegative(width) for pair in margins for width in pair):
        return [shapes.pad(g, margins)]
    cuts = zip(starts, steps, shape)
    if shape == x.shape and all((start, step) in ((0, 1), (size - 1, -1)) for start, step, size in cuts):
        return [shapes.region(g, starts, steps, shape)]
    return [apply(ASSIGN, _blank(x), g, starts=starts, steps=steps)]


def concat(g: Tensor, y: Tensor, *parts: Tensor, axis: int) -> Gradients:
    counts = [part.shape[axis] for part in parts]
    return [shapes.narrow(g, axis, start, count) for start, count in zip(accumulate([0, *counts]), counts)]


def assign(g: Tensor, y: Tensor, base: Tensor, values: Tensor, starts: Shape, steps: Shape) -> Gradients:
    return (
        apply(ASSIGN, g, _blank(values), starts=starts, steps=steps),
        shapes.region(g, starts, steps, values.shape),
    )


def gather(g: Tensor, y: Tensor, table: Tensor, *indices: Tensor, axis: int) -> Gradients:
    return [apply(SCATTER, _blank(table), g, *indices, axis=axis, add=True), *[None] * len(indices)]


def scatter(
    g: Tensor, y: Tensor, table: Tensor, values: Tensor, *indices: Tensor, axis: int, add: bool
) -> Gradients:
    to_table, to_values = g, apply(GATHER, g, *indices, axis=axis)
    if not add:
        to_table = apply(SCATTER, g, _blank(values), *indices, axis=axis, add=False)
        end = axis + len(indices)
        survives = _is_last_write(indices, table.shape[axis:end])
        to_values = maths.where(survives.reshape(survives.shape + (1,) * (table.ndim - end)), to_values, 0)
    return [to_table, to_values, *[None] * len(indices)]


def _is_last_write(indices: tuple[Tensor, ...], places: Shape) -> Tensor:
    """Every write leaves its own number; those that read it back were not overwritten."""
    numbers = iota(indices[0].node.size).reshape(indices[0].shape)
    written = apply(SCATTER, zeros(places, dtypes.int64), numbers, *indices, axis=0, add=False)
    return apply(GATHER, written, *indices, axis=0) == numbers
