"""Matrix products and determinants."""

from __future__ import annotations

from graphc import control
from graphc.onnx.registry import op, ops
from graphc.tensors import Tensor, maths, products
from graphc.tensors.creation import iota, ones
from graphc.tensors.operands import cast, fit, widen

ops({"MatMul": products.matmul, "Einsum": lambda *operands, equation: products.einsum(equation, *operands)})


@op("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    left, right = a.mT if transA and a.ndim > 1 else a, b.mT if transB and b.ndim > 1 else b
    # A small alpha is there to bring a product back into 16 bits' range.
    result = left @ right if alpha == 1 else widen(left) @ widen(right) * alpha
    if c is not None and beta != 0:
        result = result + (c if beta == 1 else widen(c) * beta)
    return cast(result, a.dtype)


@op("Det")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, a column in each round."""
    x = fit(x, (*x.shape[:-1], x.shape[-2]), f"Det: the matrices of {x.shape} are not square")
    places = iota(x.shape[-1])

    def eliminate(state: tuple[Tensor, Tensor], at: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[()]]:
        matrix, total = state
        best = maths.where(places >= at, abs(matrix.take(at, -1)), -1).argmax(-1, keepdims=True)
        order = maths.where(places == at, best, maths.where(places == best, at, places))
        matrix = matrix.take_along_axis(order[..., None], -2)
        row = matrix.take(at, -2)
        pivot = row.take(at, -1)
        factors = maths.where(
            places > at, matrix.take(at, -1) / maths.where(pivot == 0, 1, pivot)[..., None], 0
        )
        total = total * maths.where(best[..., 0] == at, pivot, -pivot)
        return (matrix - factors[..., None] * row[..., None, :], total), ()

    wide = widen(x)
    return cast(control.scan(eliminate, (wide, ones(x.shape[:-2], wide.dtype)), places)[0][1], x.dtype)
