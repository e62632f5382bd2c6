"""Norms of vectors and of matrices. At zero their gradient is zero, as in PyTorch."""

from __future__ import annotations

from math import inf
from numbers import Real

from graphc.errors import ShapeError, UsageError
from graphc.ir.dtypes import is_complex, real_of
from graphc.linalg.factorizations import svdvals
from graphc.linalg.lapack import as_matrices
from graphc.tensors import maths, shapes
from graphc.tensors.core import Tensor
from graphc.tensors.operands import Axes, Operand, as_axes, as_float, cast, widen


def _power(x: Tensor, exponent: float) -> Tensor:
    """With no slope at zero, where it may be infinite."""
    is_zero = x == 0
    safe = maths.where(is_zero, 1, x)
    return maths.where(
        is_zero, 0 if exponent > 0 else inf, maths.sqrt(safe) if exponent == 0.5 else safe**exponent
    )


def vector_norm(x: Operand, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, or its limit. With an `ord` of 0, how many are not 0."""
    x = as_float(x, "vector_norm")
    x = abs(x) if is_complex(x.dtype) else x
    if not isinstance(ord, Real):
        raise UsageError(f"vector_norm: ord must be a number, not {ord!r}")
    axes, wide = as_axes(axis, x.ndim, "vector_norm"), widen(x)
    if ord == 0:
        result = (wide != 0).sum(axes, keepdims)
    elif ord == 1:
        result = abs(wide).sum(axes, keepdims)
    elif abs(ord) == inf:
        result = abs(wide).max(axes, keepdims) if ord > 0 else abs(wide).min(axes, keepdims)
    else:
        powers = wide * wide if ord == 2 else _power(abs(wide), ord)
        result = _power(powers.sum(axes, keepdims), 1 / ord)
    return cast(result, x.dtype)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """Frobenius's or the nuclear norm, or the one that a vector norm induces: 1, 2 or inf.

    Their negatives take the smallest column sum, singular value or row sum in place of the largest.
    """
    x = as_matrices(x, "matrix_norm")
    if ord == "fro":
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = svdvals(widen(x)).sum(-1)
    elif ord in (1, -1, 2, -2, inf, -inf) and not isinstance(ord, str):
        sizes = svdvals(x) if abs(ord) == 2 else abs(widen(x)).sum(-2 if abs(ord) == 1 else -1)
        result = sizes.max(-1) if ord > 0 else sizes.min(-1)
    else:
        raise UsageError(f"matrix_norm: ord is 'fro', 'nuc', or 1, 2 or inf with either sign, not {ord!r}")
    return cast(result[..., None, None] if keepdims else result, real_of(x.dtype))


def norm(x: Operand, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """As NumPy's: `vector_norm` over one axis, `matrix_norm` over two, and by default the 2-norm of all."""
    x = as_float(x, "norm")
    axes = as_axes(axis, x.ndim, "norm")
    if ord is None and (axis is None or len(axes) in (1, 2)):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if ord is None or len(axes) not in (1, 2):
        raise ShapeError(f"norm: it goes over one axis or two, not over {axes} of {x.shape}")
    if len(axes) == 2:
        result = matrix_norm(shapes.moveaxis(x, axes, (-2, -1)), ord=ord)
        return shapes.expand_dims(result, axes) if keepdims else result
    if isinstance(ord, str):
        raise UsageError(f"norm: a vector's ord must be a number, not {ord!r}")
    return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
