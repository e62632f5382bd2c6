"""Factorizations and determinants. Each routine stands beside its gradient rule."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from graphc.errors import UsageError
from graphc.ir.dtypes import Array
from graphc.ir.gradients import Gradients
from graphc.linalg.lapack import Routine, as_matrices, as_squares
from graphc.linalg.products import is_diagonal
from graphc.linalg.solvers import inv, solve_triangular
from graphc.symbolic import Size, smallest
from graphc.tensors import maths, shapes
from graphc.tensors.core import Tensor
from graphc.tensors.creation import zeros
from graphc.tensors.operands import Operand

Arriving: TypeAlias = "Sequence[Tensor | None]"  # a gradient for each result


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _columns(x: Tensor, start: Size, stop: Size) -> Tensor:
    return shapes.narrow(x, x.ndim - 1, start, stop - start)


def _mirrored(x: Tensor) -> Tensor:
    """The symmetric matrix with the lower triangle of `x`."""
    return shapes.tril(x) + shapes.tril(x, -1).mT


def _skew_over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """(x[i, j] - x[j, i]) / (values[j] - values[i]), with 0 on the diagonal."""
    gaps = values[..., None, :] - values[..., None]
    return (x - x.mT) / maths.where(is_diagonal(x.shape[-1]), 1, gaps)


def _leading_columns(basis: Tensor, g: Tensor | None, count: Size) -> tuple[Tensor, Tensor | None]:
    """Of an orthogonal matrix and its gradient. The other columns turn only to stay orthogonal."""
    if (size := basis.shape[-1]) == count:
        return basis, g
    first, rest = _columns(basis, 0, count), _columns(basis, count, size)
    return first, None if g is None else _columns(g, 0, count) - rest @ (_columns(g, count, size).mT @ first)


def _cholesky_gradient(g: Sequence[Tensor], y: Sequence[Tensor], a: Tensor) -> Gradients:
    upper = y[0].mT
    return [solve_triangular(upper, solve_triangular(upper, _mirrored(upper @ g[0]) / 2).mT)]


_CHOLESKY = Routine("cholesky", "nn->nn", np.linalg.cholesky, _cholesky_gradient, "is not positive definite")


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` for which `L @ L.mT` is `x`, or with `upper` its transpose."""
    x = as_squares(x, "cholesky")
    return _CHOLESKY(x.mT)[0].mT if upper else _CHOLESKY(x)[0]


def _cofactors(a: Array) -> Array:
    """The gradient of the determinant, which a singular matrix has too."""
    a = a.astype(np.float64)
    if (determinant := np.linalg.det(a)).all():
        return np.asarray(determinant[..., None, None] * np.linalg.inv(a).mT)
    u, s, vh = np.linalg.svd(a)
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return np.asarray(np.linalg.det(u @ vh)[..., None, None] * (u * others[..., None, :]) @ vh)


def _cofactors_gradient(g: Sequence[Tensor], y: Sequence[Tensor], a: Tensor) -> Gradients:
    inverse = inv(a).mT
    return [(g[0] * y[0]).sum((-2, -1), keepdims=True) * inverse - y[0] @ g[0].mT @ inverse]


def _slogdet_gradient(g: Arriving, y: Sequence[Tensor], a: Tensor) -> Gradients:
    return [None if g[1] is None else g[1][..., None, None] * inv(a).mT]


_COFACTORS = Routine("cofactors", "nn->nn", _cofactors, _cofactors_gradient)
_DET = Routine("det", "nn->", np.linalg.det, lambda g, y, a: [g[0][..., None, None] * _COFACTORS(a)[0]])
_SLOGDET = Routine("slogdet", "nn->,", np.linalg.slogdet, _slogdet_gradient)


def det(x: Operand, /) -> Tensor:
    """The determinant."""
    return _DET(as_squares(x, "det"))[0]


def slogdet(x: Operand, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude. A singular matrix has 0 and -inf."""
    return SlogdetResult(*_SLOGDET(as_squares(x, "slogdet")))


def _eigh_gradient(g: Arriving, y: Sequence[Tensor], a: Tensor) -> Gradients:
    (of_values, of_vectors), (values, vectors) = g, y
    parts = [] if of_values is None else [vectors * of_values[..., None, :]]
    if of_vectors is not None:
        parts.append(vectors @ _skew_over_gaps(vectors.mT @ of_vectors, values) / 2)
    return [sum(parts[1:], parts[0]) @ vectors.mT]


_EIGH = Routine("eigh", "nn->n,nn", np.linalg.eigh, _eigh_gradient)
_EIGVALSH = Routine(
    "eigvalsh", "nn->n", np.linalg.eigvalsh, lambda g, y, a: _eigh_gradient([*g, None], _EIGH(a), a)
)


def eigh(x: Operand, /) -> EighResult:
    """A symmetric matrix's eigenvalues, smallest first, and its eigenvectors as columns."""
    return EighResult(*_EIGH(as_squares(x, "eigh")))


def eigvalsh(x: Operand, /) -> Tensor:
    """A symmetric matrix's eigenvalues, smallest first."""
    return _EIGVALSH(as_squares(x, "eigvalsh"))[0]


def _qr_gradient(g: Arriving, y: Sequence[Tensor], a: Tensor) -> Gradients:
    """The first columns of a wide matrix decide Q, and the rest of R is Q's transpose times the others."""
    count, width = smallest(*a.shape[-2:]), a.shape[-1]
    of_q, of_r = (zeros(x.shape, x.dtype) if own is None else own for own, x in zip(g, y))
    q, of_first = _leading_columns(y[0], of_q, count)
    assert of_first is not None
    r, of_r = (shapes.narrow(x, x.ndim - 2, 0, count) for x in (y[1], of_r))
    triangle, of_rest = _columns(r, 0, count), _columns(of_r, count, width)
    if count != width:
        of_first = of_first + _columns(a, count, width) @ of_rest.mT
    inner = _mirrored(triangle @ _columns(of_r, 0, count).mT - of_first.mT @ q)
    first = solve_triangular(triangle, (of_first + q @ inner).mT).mT
    return [first if count == width else shapes.concat([first, q @ of_rest], -1)]


_QR = {
    "reduced": Routine("qr", "mn->mk,kn", np.linalg.qr, _qr_gradient),
    "complete": Routine("qr_complete", "mn->mm,mn", partial(np.linalg.qr, mode="complete"), _qr_gradient),
}


def qr(x: Operand, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """`Q` with orthonormal columns and the upper triangle `R`, whose product is `x`. `Q` may be square."""
    if mode not in tuple(_QR):
        raise UsageError(f"qr: mode is 'reduced' or 'complete', not {mode!r}")
    return QRResult(*_QR[mode](as_matrices(x, "qr")))


def _through_left_vectors(u: Tensor, s: Tensor, v: Tensor, of_u: Tensor) -> Tensor:
    """The part of the gradient of `u * s @ v.mT` that comes from that of `u`."""
    inside, row = u.mT @ of_u, s[..., None, :]
    turned = u @ (_skew_over_gaps(inside, s * s) * row)
    return (turned if u.shape[-2] == u.shape[-1] else turned + (of_u - u @ inside) / row) @ v.mT


def _svd_gradient(g: Arriving, y: Sequence[Tensor], a: Tensor) -> Gradients:
    s, of_s = y[1], g[1]
    u, of_u = _leading_columns(y[0], g[0], s.shape[-1])
    v, of_v = _leading_columns(y[2].mT, None if g[2] is None else g[2].mT, s.shape[-1])
    parts = [] if of_s is None else [(u * of_s[..., None, :]) @ v.mT]
    parts += [] if of_u is None else [_through_left_vectors(u, s, v, of_u)]
    parts += [] if of_v is None else [_through_left_vectors(v, s, u, of_v).mT]
    return [sum(parts[1:], parts[0])]


_SVD = Routine("svd", "mn->mk,k,kn", partial(np.linalg.svd, full_matrices=False), _svd_gradient)
_FULL_SVD = Routine("svd_full", "mn->mm,k,nn", np.linalg.svd, _svd_gradient)
_SVDVALS = Routine(
    "svdvals", "mn->k", np.linalg.svdvals, lambda g, y, a: _svd_gradient([None, *g, None], _SVD(a), a)
)


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular values `S`, largest first, between their vectors. `full_matrices` makes those square."""
    return SVDResult(*(_FULL_SVD if full_matrices else _SVD)(as_matrices(x, "svd")))


def svdvals(x: Operand, /) -> Tensor:
    """The singular values, largest first."""
    return _SVDVALS(as_matrices(x, "svdvals"))[0]
