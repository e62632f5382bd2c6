"""Ranks, pseudo-inverses and least squares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphc.errors import ShapeError
from graphc.ir import dtypes
from graphc.ir.gradients import Gradients
from graphc.linalg import factorizations
from graphc.linalg.lapack import Routine, adjoint, as_matrices, with_adjoints
from graphc.symbolic import largest
from graphc.tensors import shapes
from graphc.tensors.core import Tensor
from graphc.tensors.operands import (
    Operand,
    cast,
    converted,
    fit,
    promoted,
    stretch,
    widen,
)


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _tolerance(x: Tensor, rtol: Operand | None, op: str) -> Tensor:
    """For each matrix, the share of its largest singular value up to which others count as 0."""
    dtype = dtypes.real_of(dtypes.working(x.dtype))
    if rtol is None:
        rtol = converted(largest(*x.shape[-2:]), dtype, op) * float(np.finfo(dtype).eps)
    rtol = converted(rtol, dtype, op)
    return stretch(rtol, x.shape[:-2], f"{op}: rtol {rtol.shape} does not fit the batch {x.shape[:-2]}")


@with_adjoints
def _pinv_gradient(gradients: Sequence[Tensor], y: Sequence[Tensor], a: Tensor, rtol: Tensor) -> Gradients:
    """Golub and Pereyra's, for a constant rank. Unlike the SVD's, it holds where singular values repeat."""
    (g,), (p,) = gradients, y
    left, right = (adjoint(g) @ p) @ adjoint(p), adjoint(p) @ (p @ adjoint(g))
    return [left - a @ (p @ left) + right - (right @ p) @ a - adjoint(p) @ (g @ adjoint(p)), None]


_PINV = Routine("pinv", "mn,|->nm", np.linalg.pinv, _pinv_gradient)


def pinv(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as 0: see `matrix_rank`."""
    x = as_matrices(x, "pinv")
    return cast(_PINV(widen(x), _tolerance(x, rtol, "pinv"))[0], x.dtype)


def matrix_rank(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest. Its default is epsilon times max(m, n)."""
    x = as_matrices(x, "matrix_rank")
    values = factorizations.svdvals(widen(x))
    top = values[..., :1].sum(-1, keepdims=True)
    return (values > top * _tolerance(x, rtol, "matrix_rank")[..., None]).sum(-1)


def lstsq(a: Operand, b: Operand, rcond: Operand | None = None) -> LstsqResult:
    """The shortest `x` that brings `a @ x` closest to `b`, as NumPy's. `residuals` is never left empty."""
    a, b = promoted("lstsq", a, b, floating=True)
    a, complaint = (
        as_matrices(a, "lstsq"),
        f"lstsq: the right side {b.shape} does not fit the matrix {a.shape}",
    )
    if not b.ndim:
        raise ShapeError(complaint)
    if isinstance(rcond, int | float) and rcond < 0:  # LAPACK's way to ask for epsilon
        rcond = float(np.finfo(dtypes.working(a.dtype)).eps)
    wide, columns = widen(a), widen(b[:, None] if b.ndim == 1 else b)
    columns = fit(columns, shapes.replaced(columns.shape, columns.ndim - 2, a.shape[-2]), complaint)
    x = pinv(wide, rtol=rcond) @ columns
    residuals = (abs(wide @ x - columns) ** 2).sum(-2)
    return LstsqResult(
        cast(x[..., 0] if b.ndim == 1 else x, a.dtype),
        cast(residuals, dtypes.real_of(a.dtype)),
        matrix_rank(a, rtol=rcond),
        factorizations.svdvals(a),
    )
