"""Matrix products."""

from __future__ import annotations

from graphc.onnx.registry import op, ops
from graphc.tensors import Tensor, products
from graphc.tensors.operands import cast, widen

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
