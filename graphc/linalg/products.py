"""Products and diagonals, which need no factorization."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.errors import ShapeError
from graphc.ir.dtypes import DTypeLike
from graphc.ir.structured import GATHER
from graphc.linalg.lapack import with_matrices
from graphc.symbolic import Size, largest, smallest
from graphc.tensors import maths, products, reductions, shapes
from graphc.tensors.core import Tensor
from graphc.tensors.creation import iota
from graphc.tensors.operands import (
    Operand,
    apply,
    as_axes,
    as_axis,
    as_int,
    as_tensor,
    broadcast,
    cast,
    fit,
    promoted,
    simplest,
    widen,
)


def is_diagonal(size: Size, offset: int = 0) -> Tensor:
    return iota(size)[:, None] + offset == iota(size)


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 @ x2`."""
    return products.matmul(x1, x2)


def matrix_transpose(x: Operand, /) -> Tensor:
    """`x` with its last two axes exchanged."""
    return with_matrices(as_tensor(x, "matrix_transpose"), "matrix_transpose").mT


def _diagonal(x: Operand, offset: int, op: str) -> Tensor:
    x, offset = with_matrices(as_tensor(x, op), op), as_int(offset, op, "the offset")
    row, column = max(-offset, 0), max(offset, 0)
    steps = iota(largest(smallest(x.shape[-2] - row, x.shape[-1] - column), 0))
    return apply(GATHER, x, steps + row, steps + column, axis=x.ndim - 2)


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """Each matrix's diagonal, or the one that lies `offset` above it."""
    return _diagonal(x, offset, "diagonal")


def trace(x: Operand, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of `diagonal`."""
    return reductions.sum(_diagonal(x, offset, "trace"), -1, dtype=dtype)


def diag(x: Operand, k: int = 0) -> Tensor:
    """As NumPy's: a matrix's `k`th diagonal, or the matrix that has a vector as that."""
    x, k = as_tensor(x, "diag"), as_int(k, "diag", "k")
    if x.ndim == 2:
        return _diagonal(x, k, "diag")
    if x.ndim != 1:
        raise ShapeError(f"diag: it needs a vector or a matrix, but the shape is {x.shape}")
    by_column = shapes.pad_along(x, 0, max(k, 0), max(-k, 0))
    return maths.where(is_diagonal(by_column.shape[0], k), by_column, False)


def outer(x: Operand, y: Operand) -> Tensor:
    """As NumPy's: each element of `x` times each of `y`, as a matrix."""
    x, y = promoted("outer", x, y)
    return x.ravel()[:, None] * y.ravel()


def outer_of_vectors(x1: Operand, x2: Operand, /) -> Tensor:
    """Each element of the vector `x1` times each of the vector `x2`, as a matrix."""
    x, y = promoted("outer", x1, x2)
    if (x.ndim, y.ndim) != (1, 1):
        raise ShapeError(f"outer: it needs two vectors, but the shapes are {x.shape} and {y.shape}")
    return outer(x, y)


def _contracted(x: Tensor, y: Tensor, left: Sequence[int], right: Sequence[int], op: str) -> Tensor:
    complaint = f"{op}: axes {tuple(left)} of {x.shape} do not match axes {tuple(right)} of {y.shape}"
    if (count := len(left)) != len(right):
        raise ShapeError(complaint)
    inner = tuple(simplest([x.shape[a], y.shape[b]]) for a, b in zip(left, right))
    x, y = shapes.moveaxis(x, left, range(-count, 0)), shapes.moveaxis(y, right, range(count))
    x, y = fit(x, x.shape[: x.ndim - count] + inner, complaint), fit(y, inner + y.shape[count:], complaint)
    return products.contract(x, y, batch=0, inner=count)


def tensordot(x1: Operand, x2: Operand, /, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`, or over two lists."""
    x, y = promoted("tensordot", x1, x2)
    if not isinstance(axes, Sequence):
        count = as_int(axes, "tensordot", "axes")
        if not 0 <= count <= min(x.ndim, y.ndim):
            raise ShapeError(f"tensordot: {x.shape} and {y.shape} have no {count} axes to sum over")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ShapeError(f"tensordot: axes is a count, or a pair with the axes of each side, not {axes}")
    left, right = (as_axes(own, side.ndim, "tensordot") for own, side in zip(axes, (x, y)))
    return _contracted(x, y, left, right, "tensordot")


def dot(x: Operand, y: Operand) -> Tensor:
    """As NumPy's: the sum of products over the last axis of `x` and the last but one of `y`."""
    x, y = promoted("dot", x, y)
    return _contracted(x, y, [x.ndim - 1], [max(y.ndim - 2, 0)], "dot") if x.ndim and y.ndim else x * y


def _vectors(x1: Operand, x2: Operand, axis: int, op: str, size: int | None = None) -> list[Tensor]:
    """Both with `axis` last. The other axes broadcast, and that one does not."""
    sides = promoted(op, x1, x2)
    count = size or "the same number of"
    complaint = f"{op}: along axis {axis}, {sides[0].shape} and {sides[1].shape} must have {count} elements"
    sides = [shapes.moveaxis(x, as_axis(axis, x.ndim, op), -1) for x in sides]
    length = size or simplest(x.shape[-1] for x in sides)
    return broadcast(op, *(fit(x, (*x.shape[:-1], length), complaint) for x in sides))


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`, with the conjugates of those of `x1`."""
    x, y = _vectors(x1, x2, axis, "vecdot")
    return cast((widen(x).conj() * widen(y)).sum(-1), x.dtype)


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of three elements along `axis`."""
    sides = _vectors(x1, x2, axis, "cross", 3)
    x, y = map(widen, sides)
    parts = [x[..., a] * y[..., b] - x[..., b] * y[..., a] for a, b in ((1, 2), (2, 0), (0, 1))]
    return cast(shapes.stack(parts, axis), sides[0].dtype)
