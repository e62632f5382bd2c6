"""Functions that move elements about without changing them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from graphc.errors import ShapeError, UsageError
from graphc.ir.structured import GATHER
from graphc.ir.views import CONCAT, RESHAPE, SLICE, TRANSPOSE
from graphc.symbolic import Shape, Size, at_most, ceil_div, product
from graphc.symbolic.assumptions import equal_in_example
from graphc.tensors import core, maths
from graphc.tensors.creation import full, iota
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.operands import (
    Axes,
    Operand,
    ShapeLike,
    apply,
    as_axes,
    as_axis,
    as_int,
    as_offset,
    as_shape,
    as_sizes,
    as_tensor,
    fit,
    holds_formulas,
    promoted,
    require,
    simplest,
    stretch,
)

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def reshape(x: Operand, shape: ShapeLike) -> Tensor:
    """The same elements, in row-major order, under another shape. One size may be -1."""
    x, sizes = as_tensor(x, "reshape"), as_sizes(shape, "reshape")
    complaint = f"reshape: the elements of {x.shape} do not fill {sizes}"
    if -1 in sizes:
        known = product(as_shape(replaced(sizes, sizes.index(-1)), "reshape"))
        if known == 0:
            raise ShapeError(f"reshape: beside a size of 0, the -1 in {sizes} could be anything")
        sizes = replaced(sizes, sizes.index(-1), x.size // known)
    x = require(x, x.size, "==", product(as_shape(sizes, "reshape")), complaint)
    return x if x.shape == sizes else apply(RESHAPE, x, shape=sizes)


def flatten(x: Operand, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """The axes from `start_dim` to `end_dim`, both included, as one."""
    x = as_tensor(x, "flatten")
    first, last = (as_axis(axis, max(x.ndim, 1), "flatten") for axis in (start_dim, end_dim))
    if first > last:
        raise ShapeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(x, (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in the order `axes`; by default, reversed."""
    x = as_tensor(x, "transpose")
    order = tuple(reversed(range(x.ndim))) if axes is None else as_axes(axes, x.ndim, "transpose")
    if len(order) != x.ndim:
        raise ShapeError(
            f"transpose: {axes} does not order all the axes of {x.shape}; to swap two, use swapaxes"
        )
    return x if order == tuple(range(x.ndim)) else apply(TRANSPOSE, x, axes=order)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    x = as_tensor(x, "swapaxes")
    order = list(range(x.ndim))
    first, second = (as_axis(axis, x.ndim, "swapaxes") for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return transpose(x, order)


def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """`x` with the `source` axes at `destination`, and the others in their order."""
    x = as_tensor(x, "moveaxis")
    sources, destinations = (as_axes(axes, x.ndim, "moveaxis") for axes in (source, destination))
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis: {source} and {destination} name different numbers of axes")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for to, axis in sorted(zip(destinations, sources)):
        order.insert(to, axis)
    return transpose(x, order)


def broadcast_to(x: Operand, shape: ShapeLike) -> Tensor:
    """`x` repeated along new leading axes and along axes of size 1."""
    x, sizes = as_tensor(x, "broadcast_to"), as_shape(shape, "broadcast_to")
    return stretch(x, sizes, f"broadcast_to: {x.shape} does not broadcast to {sizes}")


@advises_on_keywords
def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """`x` without the given axes, whose size must be 1; by default, without all of fixed size 1."""
    x = as_tensor(x, "squeeze")
    ones = (at for at, size in enumerate(x.shape) if equal_in_example(size, 1))
    axes = as_axes(list(ones) if axis is None else axis, x.ndim, "squeeze")
    complaint = f"squeeze: axis {axis} of {x.shape} does not have size 1"
    x = fit(x, tuple(1 if at in axes else size for at, size in enumerate(x.shape)), complaint)
    return reshape(x, [size for at, size in enumerate(x.shape) if at not in axes])


@advises_on_keywords
def expand_dims(x: Operand, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with new axes of size 1 at the given places."""
    x = as_tensor(x, "expand_dims")
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, old = as_axes(axis, rank, "expand_dims"), iter(x.shape)
    return reshape(x, [1 if at in new else next(old) for at in range(rank)])


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector` as one axis of `rank`, ready to broadcast."""
    return reshape(vector, replaced((1,) * rank, axis % rank, vector.size))


def region(x: Tensor, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    """A slice whose caller knows that it lies inside `x`."""
    if shape == x.shape and set(starts) <= {0} and set(steps) <= {1}:
        return x
    return apply(SLICE, x, starts=starts, steps=steps, shape=shape)


def narrow(x: Tensor, axis: int, start: Size, count: Size, step: Size = 1) -> Tensor:
    """`region` along one axis."""
    starts, steps = replaced((0,) * x.ndim, axis, start), replaced((1,) * x.ndim, axis, step)
    return region(x, starts, steps, replaced(x.shape, axis, count))


@advises_on_keywords
def flip(x: Operand, axis: Axes = None) -> Tensor:
    """`x` reversed along the given axes; by default, along all."""
    x = as_tensor(x, "flip")
    for at in as_axes(axis, x.ndim, "flip"):
        x = narrow(x, at, x.shape[at] - 1, x.shape[at], step=-1)
    return x


def _rolled(x: Tensor, axis: int, shift: Size | Tensor) -> Tensor:
    size = x.shape[axis]
    if isinstance(size, int) and isinstance(shift, int):
        start = -shift % max(size, 1)
        return concat([narrow(x, axis, start, size - start), narrow(x, axis, 0, start)], axis)
    return apply(GATHER, x, (iota(size) - shift) % size, axis=axis, distinct=True)


@advises_on_keywords
def roll(x: Operand, shift: Any, axis: Axes = None) -> Tensor:
    """`x` shifted along each axis, or flattened. What leaves at one end comes back at the other."""
    x = as_tensor(x, "roll")
    if axis is None:
        return reshape(roll(flatten(x), shift, 0), x.shape)
    shifts, axes = (list(given) if _is_sequence(given) else [given] for given in (shift, axis))  # type: ignore[arg-type]
    if 1 not in (len(shifts), len(axes)) and len(shifts) != len(axes):
        raise ShapeError(f"roll: there are {len(shifts)} shifts for {len(axes)} axes")
    for by, at in zip(shifts * len(axes), axes) if len(shifts) == 1 else zip(shifts, axes * len(shifts)):
        x = _rolled(x, as_axis(at, x.ndim, "roll"), as_offset(by, "roll"))
    return x


def _parts(tensors: Iterable[Operand], op: str) -> list[Tensor]:
    parts = promoted(op, *tensors)
    if not parts:
        raise ShapeError(f"{op}: it needs at least one tensor")
    return parts


def _agreeing(parts: list[Tensor], op: str, free_axis: int | None = None) -> list[Tensor]:
    """`parts` with equal sizes on every axis but one."""
    shapes = list(dict.fromkeys(part.shape for part in parts))
    complaint = f"{op}: shapes do not match: {' and '.join(map(str, shapes[:8]))}"
    if len(set(map(len, shapes))) > 1:
        raise ShapeError(complaint)
    common = tuple(map(simplest, zip(*shapes)))
    return [
        fit(
            part,
            common if free_axis is None else replaced(common, free_axis, part.shape[free_axis]),
            complaint,
        )
        for part in parts
    ]


@advises_on_keywords
def concat(tensors: Iterable[Operand], axis: int | None = 0) -> Tensor:
    """The tensors end to end along `axis`; with None, flattened first."""
    parts = _parts(tensors, "concat")
    if axis is None:
        parts, axis = [flatten(part) for part in parts], 0
    axis = as_axis(axis, parts[0].ndim, "concat")
    return parts[0] if len(parts) == 1 else apply(CONCAT, *_agreeing(parts, "concat", axis), axis=axis)


@advises_on_keywords
def concatenate(tensors: Iterable[Operand], axis: int | None = 0) -> Tensor:
    """NumPy's older name for `concat`."""
    return concat(tensors, axis)


def meshgrid(*vectors: Operand, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector along its own axis of their grid. With "xy", as against "ij", the first two axes swap."""
    if indexing not in ("xy", "ij"):
        raise UsageError(f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}")
    lines, axes = [flatten(vector) for vector in vectors], list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [lines[at].shape[0] for at in axes]
    lines = [along(line, at, len(axes)) for line, at in zip(lines, axes)]
    return tuple(line if sparse else broadcast_to(line, shape) for line in lines)


@advises_on_keywords
def stack(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    """The tensors side by side along a new axis."""
    parts = _agreeing(_parts(tensors, "stack"), "stack")
    axis = as_axis(axis, parts[0].ndim + 1, "stack")
    return concat([expand_dims(part, axis) for part in parts], axis)


@advises_on_keywords
def split(x: Operand, indices_or_sections: int | Sequence[Size], axis: int = 0) -> list[Tensor]:
    """As NumPy's: that many equal parts, or the parts between the given indices."""
    x = as_tensor(x, "split")
    axis = as_axis(axis, x.ndim, "split")
    if isinstance(indices_or_sections, Iterable):
        bounds = [None, *(as_offset(at, "split") for at in indices_or_sections), None]
        return [x[(slice(None),) * axis + (slice(a, b),)] for a, b in pairwise(bounds)]
    count = as_int(indices_or_sections, "split", "the number of parts")
    complaint = f"split: axis {axis} of {x.shape} does not divide into {count} equal parts"
    if count < 1:
        raise ShapeError(complaint)
    x = require(x, x.shape[axis] % count, "==", 0, complaint)
    width = x.shape[axis] // count
    return [narrow(x, axis, width * part, width) for part in range(count)]


@advises_on_keywords
def chunk(x: Operand, chunks: int, axis: int = 0) -> list[Tensor]:
    """As PyTorch's: up to `chunks` parts, of which the last may be shorter. A dynamic axis must divide."""
    x = as_tensor(x, "chunk")
    size = x.shape[as_axis(axis, x.ndim, "chunk")]
    if not isinstance(size, int) or not size or as_int(chunks, "chunk", "the number of parts") < 1:
        return split(x, chunks, axis)
    width = ceil_div(size, chunks)
    return split(x, range(width, size, width), axis)


def tile(x: Operand, reps: ShapeLike) -> Tensor:
    """`x` repeated whole, `reps` times along each axis."""
    x, counts = as_tensor(x, "tile"), as_shape(reps, "tile")
    rank = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape))
    x = reshape(x, [size for _, own in pairs for size in (1, own)])
    return reshape(broadcast_to(x, [size for pair in pairs for size in pair]), [n * own for n, own in pairs])


def _repeat_sources(repeats: Any, size: Size) -> Tensor:
    counts = as_tensor(repeats, "repeat")
    complaint = f"repeat: counts of shape {counts.shape} do not fit an axis of {size}"
    counts = stretch(counts, (size,), complaint)
    if isinstance(repeats, core.Tensor) or holds_formulas(repeats) or not isinstance(size, int):
        return core.compaction.repeated_positions(counts)
    known = [as_int(count, "repeat", "a count") for count in np.broadcast_to(repeats, size).tolist()]
    if min(known, default=0) < 0:
        raise ShapeError(f"repeat: the count {min(known)} is negative")
    return as_tensor(np.repeat(np.arange(size), known), "repeat")


@advises_on_keywords
def repeat(x: Operand, repeats: Operand, axis: int | None = None) -> Tensor:
    """Each element `repeats` times in a row, along `axis` or flattened. There may be a count for each."""
    x = flatten(x) if axis is None else as_tensor(x, "repeat")
    axis = as_axis(axis or 0, x.ndim, "repeat")
    if _is_sequence(repeats):
        return apply(GATHER, x, _repeat_sources(repeats, x.shape[axis]), axis=axis)
    (count,) = as_shape([repeats], "repeat")
    stretched = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, x.shape[axis], count))
    return reshape(stretched, replaced(x.shape, axis, x.shape[axis] * count))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (hasattr(value, "ndim") and value.ndim > 0)


def _pairs(value: Any, rank: int, what: str) -> list[Sequence[Any]]:
    """One (before, after) pair for each axis, from any of the forms that NumPy's pad takes."""

    def items(item: Any) -> list[Any]:
        return list(item) if _is_sequence(item) else [item]

    rows = [items(row) for row in items(value)]
    if all(len(row) == 1 and row[0] is item for row, item in zip(rows, items(value))):
        rows = [items(value)]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(
            f"pad: {what} must be one value, one (before, after) pair, or {rank} pairs, not {value}"
        )
    return [(row[0], row[-1]) for row in rows * (rank if len(rows) == 1 else 1)]


def padding_sources(size: Size, before: Size, after: Size, mode: str) -> Tensor:
    at = iota(before + size + after) - before
    if mode == "edge":
        return maths.clip(at, 0, size - 1)
    if mode == "wrap":
        return at % size
    period = 2 * size - 2 * (mode == "reflect")
    return maths.minimum(at % period, period - (mode == "symmetric") - at % period)


def pad_by_slices(x: Tensor, before: Size, after: Size, mode: str) -> Tensor:
    """Of the last axis, whose caller knows that it is long enough for the margins to be slices."""
    axis, size, skipped = x.ndim - 1, x.shape[-1], int(mode == "reflect")
    starts, step = {"edge": ((0, size - 1), 0), "wrap": ((size - before, 0), 1)}.get(
        mode, ((before - 1 + skipped, size - 1 - skipped), -1)
    )

    def margin(start: Size, width: Size) -> list[Tensor]:
        if width == 0:
            return []
        return [narrow(x, axis, start, width if step else 1, step or 1).broadcast_to((*x.shape[:-1], width))]

    return concat([*margin(starts[0], before), x, *margin(starts[1], after)], axis)


def pad(x: Operand, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """As NumPy's, with the modes constant, edge, reflect, symmetric and wrap. Widths may be dims."""
    x = as_tensor(x, "pad")
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UsageError(f"pad: unknown mode {mode!r}; it has constant, edge, reflect, symmetric and wrap")
    fills = _pairs(constant_values, x.ndim, "constant_values")
    for axis, widths in enumerate(_pairs(pad_width, x.ndim, "pad_width")):
        before, after = as_shape(widths, "pad")
        if (before, after) == (0, 0):
            continue
        if mode == "constant":
            left, right = (
                [full(replaced(x.shape, axis, width), fill, x.dtype)] * (width != 0)
                for width, fill in zip((before, after), fills[axis])
            )
            x = concat([*left, x, *right], axis)
        else:
            x = require(
                x, 1, "<=", x.shape[axis], f"pad: mode {mode!r} cannot extend an empty axis of {x.shape}"
            )
            # Along a row, slices are far quicker than a gather.
            if axis == x.ndim - 1 and all(at_most(width + 1, x.shape[axis]) for width in (before, after)):
                x = pad_by_slices(x, before, after, mode)
            else:
                x = apply(GATHER, x, padding_sources(x.shape[axis], before, after, mode), axis=axis)
    return x


def pad_along(x: Tensor, axis: int, before: Size, after: Size, fill: Any = 0) -> Tensor:
    """`pad` with a constant, along one axis."""
    return pad(x, [(before, after) if at == axis else (0, 0) for at in range(x.ndim)], constant_values=fill)


def _triangle(value: Operand, k: Size, op: str) -> Tensor:
    x = as_tensor(value, op)
    if x.ndim < 2:
        raise ShapeError(f"{op}: it needs at least two axes, but the shape is {x.shape}")
    diagonal, columns = iota(x.shape[-2])[:, None] + as_offset(k, op), iota(x.shape[-1])
    return maths.where(columns <= diagonal if op == "tril" else columns >= diagonal, x, False)


def tril(x: Operand, k: Size = 0) -> Tensor:
    """`x` with zeros above the `k`th diagonal of its last two axes."""
    return _triangle(x, k, "tril")


def triu(x: Operand, k: Size = 0) -> Tensor:
    """`x` with zeros below the `k`th diagonal of its last two axes."""
    return _triangle(x, k, "triu")
