"""The standard's linear algebra: `gc.linalg`, on arrays."""

from __future__ import annotations

from typing import Any

from graphc import linalg
from graphc.array_api.dispatch import as_view, on_arrays
from graphc.array_api.statistics import accumulator
from graphc.errors import LinAlgError
from graphc.ir.dtypes import DType
from graphc.tensors import Tensor

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

matrix_transpose = as_view(linalg.matrix_transpose)
matmul, outer, vecdot, cross = map(on_arrays, (linalg.matmul, linalg.outer, linalg.vecdot, linalg.cross))
diagonal, matrix_power = map(on_arrays, (linalg.diagonal, linalg.matrix_power))
cholesky, qr, svd, svdvals = map(on_arrays, (linalg.cholesky, linalg.qr, linalg.svd, linalg.svdvals))
eig, eigvals, eigh, eigvalsh = map(on_arrays, (linalg.eig, linalg.eigvals, linalg.eigh, linalg.eigvalsh))
det, slogdet, matrix_rank = map(on_arrays, (linalg.det, linalg.slogdet, linalg.matrix_rank))
inv, pinv, solve = map(on_arrays, (linalg.inv, linalg.pinv, linalg.solve))
matrix_norm, vector_norm = map(on_arrays, (linalg.matrix_norm, linalg.vector_norm))


@on_arrays
def tensordot(x1: Tensor, x2: Tensor, /, *, axes: Any = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`, or over two lists."""
    return linalg.tensordot(x1, x2, axes)


@on_arrays
def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """The sum of `diagonal`. Integers give 64 bits."""
    return linalg.trace(x, offset=offset, dtype=accumulator(x, dtype))
