"""Linear algebra, with the array API standard's signatures. A matrix is a tensor's last two axes."""

from graphc.errors import LinAlgError
from graphc.linalg.factorizations import (
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    qr,
    slogdet,
    svd,
    svdvals,
)
from graphc.linalg.least_squares import lstsq, matrix_rank, pinv
from graphc.linalg.norms import matrix_norm, norm, vector_norm
from graphc.linalg.products import cross, diagonal, matmul, matrix_transpose, tensordot, trace, vecdot
from graphc.linalg.products import outer_of_vectors as outer
from graphc.linalg.solvers import inv, matrix_power, solve, solve_triangular

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv",
    "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer",
    "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals", "tensordot", "trace", "vecdot",
    "vector_norm",
]  # fmt: skip
