"""The standard's functions that move elements about."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphc.array_api.dispatch import as_view, for_each_shape, on_arrays
from graphc.errors import IndexRangeError, ShapeError
from graphc.symbolic import Shape
from graphc.tensors import Tensor, indexing, shapes
from graphc.tensors.operands import Axes, broadcast, common_shape


@as_view
def reshape(x: Tensor, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements under another shape. Arrays never share their writes, so `copy` changes nothing."""
    return shapes.reshape(x, shape)


@as_view
def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """The axes in this order."""
    return shapes.transpose(x, axes)


@as_view
def moveaxis(x: Tensor, source: Any, destination: Any, /) -> Tensor:
    """`x` with the `source` axes at `destination`."""
    return shapes.moveaxis(x, source, destination)


@as_view
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with new axes of size 1."""
    try:
        return shapes.expand_dims(x, axis)
    except ShapeError as error:  # the standard names the kind of error
        raise IndexRangeError(str(error)) from None


@as_view
def squeeze(x: Tensor, /, axis: Axes) -> Tensor:
    """`x` without these axes, whose size is 1."""
    return shapes.squeeze(x, axis)


@as_view
def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """`x` reversed along these axes; by default, along all."""
    return shapes.flip(x, axis)


@as_view
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along `axis`."""
    return tuple(shapes.moveaxis(x, axis, 0))


@as_view
def broadcast_to(x: Tensor, /, shape: Any) -> Tensor:
    """`x` repeated along new leading axes and along axes of size 1."""
    return shapes.broadcast_to(x, shape)


@as_view
def broadcast_arrays(*arrays: Tensor) -> list[Tensor]:
    """All under their common shape."""
    return broadcast("broadcast_arrays", *arrays) if arrays else []


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that they broadcast to."""
    common = common_shape([(), *map(tuple, shapes)])
    pairs = (pair for shape in shapes for pair in zip(shape[::-1], common[::-1]))
    if any(isinstance(own, int) and isinstance(size, int) and own not in (1, size) for own, size in pairs):
        raise ShapeError(f"broadcast_shapes: shapes do not broadcast: {' and '.join(map(str, shapes))}")
    return common


@on_arrays
def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """The arrays end to end along `axis`; with None, flattened first."""
    return shapes.concat(arrays, axis)


@on_arrays
def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """The arrays side by side along a new axis."""
    return shapes.stack(arrays, axis)


@for_each_shape
def roll(x: Tensor, /, shift: Any, *, axis: Axes = None) -> Tensor:
    """`x` shifted along each axis, or flattened."""
    return shapes.roll(x, shift, axis)


@for_each_shape
def repeat(x: Tensor, repeats: Any, /, *, axis: int | None = None) -> Tensor:
    """Each element `repeats` times in a row."""
    return shapes.repeat(x, repeats, axis)


@on_arrays
def tile(x: Tensor, repetitions: Sequence[int], /) -> Tensor:
    """`x` repeated whole."""
    return shapes.tile(x, repetitions)


@on_arrays
def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """`x` with zeros above the `k`th diagonal."""
    return shapes.tril(x, k)


@on_arrays
def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """`x` with zeros below the `k`th diagonal."""
    return shapes.triu(x, k)


@on_arrays
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`."""
    return indexing.take(x, indices, axis)


@on_arrays
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """From each line along `axis`, the elements that the matching line of `indices` names."""
    return indexing.take_along_axis(x, indices, axis)
