"""Matrix products."""

from __future__ import annotations

from typing import Any

from graphc.ir.views import RESHAPE
from graphc.pytorch.ops.arguments import typed
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.tensors import Tensor, products
from graphc.tensors.operands import cast, widen, wrap


def _unflattened(x: Tensor) -> Tensor:
    """PyTorch makes rows of a product's leading axes. Without that step, its neighbours fuse with it."""
    node = x.node
    while node.op is RESHAPE and node.inputs[0].shape[-1:] == x.shape[-1:]:
        node = node.inputs[0]
    return wrap(node, x.history) if len(node.shape) > x.ndim else x


def _is(value: Any, number: int) -> bool:
    return isinstance(value, int | float) and value == number


@lowers("mm.default")
def mm(x: Tensor, y: Tensor, *, call: Call) -> Tensor:
    return (_unflattened(x) @ y).reshape(call.shape)


@lowers("addmm.default", "baddbmm.default")
def add_product(bias: Tensor, x: Tensor, y: Tensor, *, beta: Any, alpha: Any, call: Call) -> Tensor:
    result = (_unflattened(x) if bias.ndim < 2 and y.ndim == 2 else x) @ y
    result = result if _is(alpha, 1) else widen(result) * typed(alpha, widen(result).dtype)
    if not _is(beta, 0):  # which hides a NaN in the bias
        result = result + (bias if _is(beta, 1) else widen(bias) * typed(beta, widen(bias).dtype))
    return cast(result, call.dtype).reshape(call.shape)


lower_all(
    {
        "bmm.default mv dot vdot": products.matmul,
        "mm.dtype bmm.dtype _int_mm": lambda x, y, *dtype, call: cast(x, call.dtype) @ cast(y, call.dtype),
    }
)
