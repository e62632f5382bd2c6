"""Gradient rules of reductions and of the matrix product."""

from __future__ import annotations

from graphc.autodiff.reverse import Gradients
from graphc.ir.elementwise import CAST
from graphc.ir.structured import MATMUL, MAX
from graphc.ir.views import TRANSPOSE, WINDOW
from graphc.symbolic import product
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import iota, positions
from graphc.tensors.operands import apply, composite, scalar, widen
from graphc.tensors.products import contract
from graphc.tensors.reductions import ARGMAX, reduce


def sum_(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Gradients:
    return [shapes.expand_dims(g, axes).broadcast_to(x.shape)]


def extreme(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Gradients:
    """Equal extremes share the gradient. In a pool's window the first takes it all, as in PyTorch."""
    g = shapes.expand_dims(g, axes)
    if x.node.op is WINDOW and y.node.op is MAX:
        return [maths.where(positions(x.shape, axes) == reduce(ARGMAX, x, axes, True), g, 0)]
    chosen = (x == shapes.expand_dims(y, axes)) | maths.isnan(x)
    return [maths.where(chosen, widen(g) / chosen.sum(axes, keepdims=True), 0)]


@composite
def PRODUCT_OF_OTHERS(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """For each element, the product of the rest along `axes`, in linear time and without dividing by 0."""
    is_zero = x == 0
    factors = maths.where(is_zero, 1, x)
    other_zeros = is_zero.sum(axes, keepdims=True) - is_zero
    return maths.where(other_zeros == 0, factors.prod(axes, keepdims=True) / factors, 0)


def prod(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Gradients:
    return [shapes.expand_dims(g, axes) * apply(PRODUCT_OF_OTHERS, x, axes=axes)]


def product_of_others(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Gradients:
    """The body is flat at zeros and the product is not, so this leaves out every pair, in quadratic time."""
    numbers = positions(x.shape, axes)
    left_out = numbers[..., None] == iota(numbers.node.size)
    rest = apply(PRODUCT_OF_OTHERS, maths.where(left_out, 1, x[..., None]), axes=axes)
    weights = maths.where(left_out, g[..., None], 0).sum(axes, keepdims=True)
    return [maths.where(left_out, 0, weights * rest).sum(-1)]


def std(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], correction: float) -> Gradients:
    """Equal values get 0, where the square root's slope is infinite."""
    spread = x.std(axes, correction=correction)
    count = scalar(product(x.shape[axis] for axis in axes), x.dtype, "grad") - correction
    slope = maths.where(spread == 0, 0, g / (maths.where(spread == 0, 1, spread) * count))
    return [shapes.expand_dims(slope, axes) * (x - x.mean(axes, keepdims=True))]


def matmul(g: Tensor, y: Tensor, left: Tensor, right: Tensor, batch: int, inner: int) -> Gradients:
    _, rows, _, columns = map(len, MATMUL.groups(y.node))
    to_left = contract(g, _groups_swapped(right, batch, inner), batch=batch, inner=columns)
    if (batch, inner) == (0, 1) and _is_turned_matrix(right):
        # Made the way round that the weight is stored, so that an optimizer's update runs along its rows.
        return to_left, contract(_groups_swapped(g, batch, rows), left, batch=batch, inner=rows).T
    return to_left, contract(_groups_swapped(left, batch, rows), g, batch=batch, inner=rows)


def _is_turned_matrix(x: Tensor) -> bool:
    source = x.node.inputs[0] if x.node.op is CAST else x.node
    return source.op is TRANSPOSE and x.ndim == 2


def _groups_swapped(x: Tensor, batch: int, first: int) -> Tensor:
    """`x` with the `first` axes after the batch moved to the end."""
    return shapes.moveaxis(x, range(batch, batch + first), range(x.ndim - first, x.ndim))
