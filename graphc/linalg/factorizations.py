"""Factorizations and determinants. Each routine stands beside its gradient rule."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from graphc.errors import UsageError
from graphc.ir.dtypes import Array, is_complex
from graphc.ir.gradients import Gradients
from graphc.linalg.lapack import Routine, adjoint, as_matrices, as_squares, with_adjoints
from graphc.linalg.products import diagonal, is_diagonal
from graphc.linalg.solvers import inv, solve, solve_triangular
from graphc.symbolic import Size, smallest
from graphc.tensors import maths, shapes
from graphc.tensors.core import Tensor
from graphc.tensors.creation import zeros
from graphc.tensors.operands import Operand

Arriving: TypeAlias = "Sequence[Tensor | None]"  # a gradient for each result


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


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
    """The Hermitian matrix with the lower triangle of `x`."""
    return shapes.tril(x, -1) + adjoint(shapes.tril(x, -1)) + maths.where(is_diagonal(x.shape[-1]), x.real, 0)


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """x[i, j] / (values[j] - values[i]), with 0 on the diagonal."""
    is_own = is_diagonal(x.shape[-1])
    return maths.where(is_own, 0, x) / maths.where(is_own, 1, values[..., None, :] - values[..., None])


def _skew_over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`_over_gaps` of `x` less its adjoint."""
    return _over_gaps(x - adjoint(x), values)


def _leading_columns(basis: Tensor, g: Tensor | None, count: Size) -> tuple[Tensor, Tensor | None]:
    """Of an orthogonal matrix and its gradient. The other columns turn only to stay orthogonal."""
    if (size := basis.shape[-1]) == count:
        return basis, g
    first, rest = _columns(basis, 0, count), _columns(basis, count, size)
    return first, None if g is None else _columns(g, 0, count) - rest @ (
        adjoint(_columns(g, count, size)) @ first
    )


@with_adjoints
def _cholesky_gradient(g: Sequence[Tensor], y: Sequence[Tensor], a: Tensor) -> Gradients:
    upper = adjoint(y[0])
    return [solve_triangular(upper, adjoint(solve_triangular(upper, _mirrored(upper @ g[0]) / 2)))]


_CHOLESKY = Routine("cholesky", "nn->nn", np.linalg.cholesky, _cholesky_gradient, "is not positive definite")


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` for which `L @ L.conj().mT` is `x`, or with `upper` its adjoint."""
    x = as_squares(x, "cholesky")
    return _CHOLESKY(x.mT)[0].mT if upper else _CHOLESKY(x)[0]


def _cofactors(a: Array) -> Array:
    """The gradient of the determinant, which a singular matrix has too."""
    a = a.astype(np.result_type(a, np.float64))
    if (determinant := np.linalg.det(a)).all():
        return np.asarray(determinant[..., None, None] * np.linalg.inv(a).mT)
    u, s, vh = np.linalg.svd(a)
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return np.asarray(np.linalg.det(u @ vh)[..., None, None] * (u * others[..., None, :]) @ vh)


def _cofactors_gradient(g: Sequence[Tensor], y: Sequence[Tensor], a: Tensor) -> Gradients:
    inverse = inv(a).mT
    return [(g[0] * y[0]).sum((-2, -1), keepdims=True) * inverse - y[0] @ g[0].mT @ inverse]


def _slogdet_gradient(g: Arriving, y: Sequence[Tensor], a: Tensor) -> Gradients:
    factors = [] if g[1] is None else [g[1]]
    if g[0] is not None and is_complex(a.dtype):  # a real sign only jumps
        factors.append((g[0] * y[0]).imag * 1j)
    return [sum(factors[1:], factors[0])[..., None, None] * inv(a).mT if factors else None]


_COFACTORS = Routine("cofactors", "nn->nn", _cofactors, _cofactors_gradient)
_DET = Routine("det", "nn->", np.linalg.det, lambda g, y, a: [g[0][..., None, None] * _COFACTORS(a)[0]])
_SLOGDET = Routine("slogdet", "nn->,|", np.linalg.slogdet, _slogdet_gradient)


def det(x: Operand, /) -> Tensor:
    """The determinant."""
    return _DET(as_squares(x, "det"))[0]


def slogdet(x: Operand, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude. A singular matrix has 0 and -inf."""
    return SlogdetResult(*_SLOGDET(as_squares(x, "slogdet")))


@with_adjoints
def _eigh_gradient(g: Arriving, y: Sequence[Tensor], a: Tensor) -> Gradients:
    (of_values, of_vectors), (values, vectors) = g, y
    parts = [] if of_values is None else [vectors * of_values[..., None, :]]
    if of_vectors is not None:
        parts.append(vectors @ _skew_over_gaps(adjoint(vectors) @ of_vectors, values) / 2)
    return [sum(parts[1:], parts[0]) @ adjoint(vectors)]


_EIGH = Routine("eigh", "nn->|n,nn", np.linalg.eigh, _eigh_gradient)
_EIGVALSH = Routine(
    "eigvalsh", "nn->|n", np.linalg.eigvalsh, lambda g, y, a: _eigh_gradient([*g, None], _EIGH(a), a)
)


def eigh(x: Operand, /) -> EighResult:
    """A Hermitian matrix's eigenvalues, smallest first, and its eigenvectors as columns."""
    return EighResult(*_EIGH(as_squares(x, "eigh")))


def eigvalsh(x: Operand, /) -> Tensor:
    """A Hermitian matrix's eigenvalues, smallest first."""
    return _EIGVALSH(as_squares(x, "eigvalsh"))[0]


@with_adjoints
def _eig_gradient(g: Arriving, y: Sequence[Tensor], a: Tensor) -> Gradients:
    (of_values, of_vectors), (values, vectors) = g, y
    parts = [] if of_values is None else [maths.where(is_diagonal(a.shape[-1]), of_values[..., None], 0)]
    if of_vectors is not None:  # less what would change their lengths
        inside = adjoint(vectors) @ of_vectors
        inside = inside - adjoint(vectors) @ (vectors * diagonal(inside).real[..., None, :])
        parts.append(_over_gaps(inside, values.conj()))
    return [solve(adjoint(vectors), sum(parts[1:], parts[0]) @ adjoint(vectors))]


_EIG = Routine("eig", "nn->*n,*nn", np.linalg.eig, _eig_gradient)


def eig(x: Operand, /) -> EigResult:
    """Any square matrix's eigenvalues, and its eigenvectors as columns of length 1. Both are complex."""
    return EigResult(*_EIG(as_squares(x, "eig")))


def eigvals(x: Operand, /) -> Tensor:
    """The eigenvalues of `eig`, in its order."""
    return eig(x).eigenvalues


@with_adjoints
def _qr_gradient(g: Arriving, y: Sequence[Tensor], a: Tensor) -> Gradients:
    """The first columns of a wide matrix decide Q, and the rest of R is Q's transpose times the others."""
    count, width = smallest(*a.shape[-2:]), a.shape[-1]
    of_q, of_r = (zeros(x.shape, x.dtype) if own is None else own for own, x in zip(g, y))
    q, of_first = _leading_columns(y[0], of_q, count)
    assert of_first is not None
    r, of_r = (shapes.narrow(x, x.ndim - 2, 0, count) for x in (y[1], of_r))
    triangle, of_rest = _columns(r, 0, count), _columns(of_r, count, width)
    if count != width:
        of_first = of_first + _columns(a, count, width) @ adjoint(of_rest)
    inner = _mirrored(triangle @ adjoint(_columns(of_r, 0, count)) - adjoint(of_first) @ q)
    first = adjoint(solve_triangular(triangle, adjoint(of_first + q @ inner)))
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
    """The part of the gradient of `u * s @ adjoint(v)` that comes from that of `u`."""
    inside, row = adjoint(u) @ of_u, s[..., None, :]
    turned = u @ (_skew_over_gaps(inside, s * s) * row)
    if is_complex(u.dtype):  # a phase that passes from one side's vector to the other's
        turned = turned + u * (diagonal(inside).imag / s * 0.5j)[..., None, :]
    return (turned if u.shape[-2] == u.shape[-1] else turned + (of_u - u @ inside) / row) @ adjoint(v)


@with_adjoints
def _svd_gradient(g: Arriving, y: Sequence[Tensor], a: Tensor) -> Gradients:
    s, of_s = y[1], g[1]
    u, of_u = _leading_columns(y[0], g[0], s.shape[-1])
    v, of_v = _leading_columns(adjoint(y[2]), None if g[2] is None else adjoint(g[2]), s.shape[-1])
    parts = [] if of_s is None else [(u * of_s[..., None, :]) @ adjoint(v)]
    parts += [] if of_u is None else [_through_left_vectors(u, s, v, of_u)]
    parts += [] if of_v is None else [adjoint(_through_left_vectors(v, s, u, of_v))]
    return [sum(parts[1:], parts[0])]


_SVD = Routine("svd", "mn->mk,|k,kn", partial(np.linalg.svd, full_matrices=False), _svd_gradient)
_FULL_SVD = Routine("svd_full", "mn->mm,|k,nn", np.linalg.svd, _svd_gradient)
_SVDVALS = Routine(
    "svdvals", "mn->|k", np.linalg.svdvals, lambda g, y, a: _svd_gradient([None, *g, None], _SVD(a), a)
)


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular values `S`, largest first, between their vectors. `full_matrices` makes those square."""
    return SVDResult(*(_FULL_SVD if full_matrices else _SVD)(as_matrices(x, "svd")))


def svdvals(x: Operand, /) -> Tensor:
    """The singular values, largest first."""
    return _SVDVALS(as_matrices(x, "svdvals"))[0]
