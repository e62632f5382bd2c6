"""Linear systems and inverses. Each routine stands beside its gradient rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from graphc.errors import ShapeError
from graphc.ir.dtypes import Array
from graphc.ir.gradients import Gradients
from graphc.linalg.lapack import Routine, as_squares, squared_up
from graphc.linalg.products import is_diagonal
from graphc.symbolic import product
from graphc.tensors import maths, shapes
from graphc.tensors.core import Tensor
from graphc.tensors.creation import ones_like
from graphc.tensors.operands import (
    Operand,
    as_int,
    as_tensor,
    common_shape,
    fit,
    promoted,
    simplest,
    stretch,
)

_SINGULAR = "is singular"
_BLOCK = 64  # rows of a triangle that go to LAPACK's general solver at once


def _solved(op: str, x1: Operand, x2: Operand, solver: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`solver` gets square matrices and right sides of one batch."""
    a, b = promoted(op, x1, x2, floating=True)
    complaint = f"{op}: the right side {b.shape} does not fit the matrix {a.shape}"
    a = squared_up(a, op)
    if not b.ndim:
        raise ShapeError(complaint)
    if b.ndim == 1:
        return _solved(op, a, fit(b, a.shape[-1:], complaint)[:, None], solver)[..., 0]
    size, batch = simplest([a.shape[-1], b.shape[-2]]), common_shape([a.shape[:-2], b.shape[:-2]])
    a = fit(a, (*a.shape[:-2], size, size), complaint)
    b = stretch(
        fit(b, shapes.replaced(b.shape, b.ndim - 2, size), complaint), (*batch, size, b.shape[-1]), complaint
    )
    if a.ndim == 2 and batch:  # one factorization serves all
        columns = shapes.moveaxis(b, -2, 0)
        flat = solver(a, columns.reshape((size, product(columns.shape[1:]))))
        return shapes.moveaxis(flat.reshape(columns.shape), 0, -2)
    return solver(stretch(a, (*batch, size, size), complaint), b)


def _solve_gradient(g: Sequence[Tensor], y: Sequence[Tensor], a: Tensor, b: Tensor) -> Gradients:
    (of_b,) = _SOLVE(a.mT, g[0])
    return [-(of_b @ y[0].mT), of_b]


_SOLVE = Routine("solve", "nn,nr->nr", np.linalg.solve, _solve_gradient, _SINGULAR)


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """The `x` for which `x1 @ x` is `x2`, which is one vector or else matrices. Batches broadcast."""
    return _solved("solve", x1, x2, lambda a, b: _SOLVE(a, b)[0])


def _back_substituted(upper: Array, b: Array) -> Array:
    """NumPy has no triangular solver. Its general one swaps no rows of an upper triangle, but costs n³."""
    if (size := upper.shape[-1]) <= _BLOCK:
        return np.linalg.solve(upper, b)
    half = size // 2
    last = _back_substituted(upper[..., half:, half:], b[..., half:, :])
    first = _back_substituted(upper[..., :half, :half], b[..., :half, :] - upper[..., :half, half:] @ last)
    return np.concatenate([first, last], -2)


def _triangular_gradient(g: Sequence[Tensor], y: Sequence[Tensor], upper: Tensor, b: Tensor) -> Gradients:
    of_b = solve_triangular(upper.mT, g[0], lower=True)
    return [-(of_b @ y[0].mT), of_b]


_SOLVE_UPPER = Routine("solve_triangular", "nn,nr->nr", _back_substituted, _triangular_gradient, _SINGULAR)


def solve_triangular(
    a: Operand, b: Operand, /, *, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """`solve` that reads only the upper or the `lower` triangle of `a`, perhaps with a diagonal of 1."""

    def solver(a: Tensor, b: Tensor) -> Tensor:
        if lower:
            a, b = shapes.flip(a, (-2, -1)), shapes.flip(b, -2)
        upper = shapes.triu(maths.where(is_diagonal(a.shape[-1]), 1, a) if unit_diagonal else a)
        (x,) = _SOLVE_UPPER(upper, b)
        return shapes.flip(x, -2) if lower else x

    return _solved("solve_triangular", a, b, solver)


_INV = Routine("inv", "nn->nn", np.linalg.inv, lambda g, y, a: [-(y[0].mT @ g[0] @ y[0].mT)], _SINGULAR)


def inv(x: Operand, /) -> Tensor:
    """The inverse. To apply it, `solve` is faster and more accurate."""
    return _INV(as_squares(x, "inv"))[0]


def matrix_power(x: Operand, n: int, /) -> Tensor:
    """`x` multiplied by itself `n` times; for a negative `n`, its inverse."""
    x, n = squared_up(as_tensor(x, "matrix_power"), "matrix_power"), as_int(n, "matrix_power", "n")
    if n == 0:
        return maths.where(is_diagonal(x.shape[-1]), ones_like(x), False)
    result = base = inv(x) if n < 0 else x
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if digit == "1" else result @ result
    return result
