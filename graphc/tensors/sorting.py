"""Sorting. It is stable, NaN sorts last, and 0.0 equals -0.0."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from graphc.ir import dtypes
from graphc.ir.structured import ARGSORT
from graphc.symbolic import Size
from graphc.tensors import maths, shapes
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.indexing import pick_along
from graphc.tensors.operands import Operand, apply, as_axis, as_shape, as_tensor, cast, require, widen

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def _keys(x: Tensor) -> Tensor:
    """Integers in the order of `x`, so that kernels need to compare nothing else."""
    if not dtypes.is_float(x.dtype):
        return cast(x, dtypes.uint8) if x.dtype == dtypes.bool_ else x
    x = widen(x)
    magnitude = maths.bitcast(abs(x), dtypes.signed(x.dtype))
    return maths.where(x != x, dtypes.limits(magnitude.dtype)[1], maths.where(x < 0, -magnitude, magnitude))


@advises_on_keywords
def argsort(x: Operand, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort `x` along `axis`, or flattened. It is stable, asked to be or not."""
    x = shapes.flatten(x) if axis is None else as_tensor(x, "argsort")
    axis = as_axis(axis or 0, x.ndim, "argsort")
    keys = shapes.swapaxes(_keys(x), axis, -1)
    return shapes.swapaxes(apply(ARGSORT, ~keys if descending else keys), axis, -1)


@advises_on_keywords
def sort(x: Operand, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along `axis`, or flattened. It is stable, asked to be or not."""
    x = shapes.flatten(x) if axis is None else as_tensor(x, "sort")
    axis = as_axis(axis or 0, x.ndim, "sort")
    return pick_along(x, argsort(x, axis, descending=descending), axis)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@advises_on_keywords
def topk(x: Operand, k: Size, axis: int = -1) -> TopK:
    """The `k` largest values along `axis`, largest first, and their indices."""
    x = as_tensor(x, "topk")
    axis, (count,) = as_axis(axis, x.ndim, "topk"), as_shape([k], "topk")
    x = require(
        x, count, "<=", x.shape[axis], f"topk: k = {count} is more than axis {axis} of {x.shape} holds"
    )
    indices = shapes.narrow(argsort(x, axis, descending=True), axis, 0, count)
    return TopK(pick_along(x, indices, axis), indices)
