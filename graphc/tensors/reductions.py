"""Reductions and running sums. `axis` is one axis, several, or None for all."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from graphc.errors import UsageError
from graphc.ir import checks, dtypes
from graphc.ir.dtypes import DTypeLike, as_dtype
from graphc.ir.forms import ALONG_AXES, Saved, Signature
from graphc.ir.gradients import Gradients, widened
from graphc.ir.node import Fields, Op
from graphc.ir.structured import CUMSUM, MAX, MIN, PROD, SUM
from graphc.symbolic import Size, product
from graphc.tensors import maths, shapes
from graphc.tensors.creation import iota, ones, positions
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.operands import (
    Axes,
    Operand,
    apply,
    as_axes,
    as_axis,
    as_float,
    as_tensor,
    cast,
    composite,
    require,
    scalar,
    widen,
)

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.core import Tensor


def reduce(op: Op, x: Tensor, axis: Axes, keepdims: bool, **attributes: object) -> Tensor:
    if isinstance(keepdims, str | type | np.dtype):  # NumPy's functions have their dtype in this place
        raise UsageError(f"{op.name}: keepdims is True or False, not {keepdims!r}; convert x with astype")
    axes = tuple(sorted(as_axes(axis, x.ndim, op.name)))
    result = apply(op, x, axes=axes, **attributes)
    return shapes.expand_dims(result, axes) if keepdims else result


def _count(x: Tensor, axes: tuple[int, ...]) -> Size:
    return product(x.shape[axis] for axis in axes)


def summable(value: Operand, dtype: DTypeLike | None, op: str) -> Tensor:
    if dtype is not None:
        return cast(as_tensor(value, op, as_dtype(dtype)), as_dtype(dtype))
    x = as_tensor(value, op)
    return x if dtypes.is_inexact(x.dtype) else cast(x, dtypes.int64)


def _not_empty(value: Operand, axis: Axes, op: str) -> Tensor:
    x = as_tensor(value, op)
    for at in as_axes(axis, x.ndim, op):
        x = require(x, 1, "<=", x.shape[at], f"{op}: axis {at} of {x.shape} is empty, so there is no answer")
    return x


@advises_on_keywords
def sum(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The sum. Integers and bools give int64."""
    x = summable(x, dtype, "sum")
    return reduce(MAX if x.dtype == dtypes.bool_ else SUM, x, axis, keepdims)


@advises_on_keywords
def prod(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The product. Integers and bools give int64."""
    x = summable(x, dtype, "prod")
    if dtypes.is_complex(x.dtype):
        axes = as_axes(axis, x.ndim, "prod")
        last = shapes.moveaxis(x, axes, range(-len(axes), 0))
        factors = last.reshape((*last.shape[: x.ndim - len(axes)], _count(x, axes)))
        result = shapes.concat([factors, ones((*factors.shape[:-1], 1), x.dtype)], -1).cumprod(-1)[..., -1]
        return shapes.expand_dims(result, axes) if keepdims else result
    return reduce(MIN if x.dtype == dtypes.bool_ else PROD, x, axis, keepdims)


def _others_gradient(t: Toolkit, g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...]) -> Gradients:
    """The body is flat at zeros and the product is not, so this leaves out every pair, in quadratic time."""
    numbers = positions(x.shape, axes)
    left_out = numbers[..., None] == iota(numbers.node.size)
    rest = apply(PRODUCT_OF_OTHERS, maths.where(left_out, 1, x[..., None]), axes=axes)
    weights = maths.where(left_out, g[..., None], 0).sum(axes, keepdims=True)
    return [maths.where(left_out, 0, weights * rest).sum(-1)]


@composite(gradient=_others_gradient)
def PRODUCT_OF_OTHERS(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """For each element, the product of the rest along `axes`, in linear time and without dividing by 0."""
    is_zero = x == 0
    factors = maths.where(is_zero, 1, x)
    other_zeros = is_zero.sum(axes, keepdims=True) - is_zero
    return maths.where(other_zeros == 0, factors.prod(axes, keepdims=True) / factors, 0)


@advises_on_keywords
def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest value; NaN if there is one."""
    return reduce(MAX, _not_empty(x, axis, "max"), axis, keepdims)


@advises_on_keywords
def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest value; NaN if there is one."""
    return reduce(MIN, _not_empty(x, axis, "min"), axis, keepdims)


@composite(check=checks.along_axes, saved=Saved(1, axes="counts"), signature=ALONG_AXES, takes_complex=True)
def ANY(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reduce(MAX, cast(x, dtypes.bool_), axes, False)


@advises_on_keywords
def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any value is true or not zero."""
    return reduce(ANY, as_tensor(x, "any"), axis, keepdims)


@composite(check=checks.along_axes, saved=Saved(1, axes="counts"), signature=ALONG_AXES, takes_complex=True)
def ALL(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reduce(MIN, cast(x, dtypes.bool_), axes, False)


@advises_on_keywords
def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every value is true or not zero."""
    return reduce(ALL, as_tensor(x, "all"), axis, keepdims)


@composite(
    check=checks.floats_along_axes, saved=Saved(1, axes="counts"), signature=ALONG_AXES, takes_complex=True
)
def MEAN(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return cast(sum(widen(x), axes) / _count(x, axes), x.dtype)


@advises_on_keywords
def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean. Integers and bools give float32."""
    return reduce(MEAN, as_float(x, "mean"), axis, keepdims)


_SPREAD = Fields(
    check=checks.floats_along_axes,
    saved=Saved(1, axes="counts", correction="real"),
    signature=Signature(("x",), options=("axis", "correction")),
)


@composite(**_SPREAD)
def VAR(x: Tensor, axes: tuple[int, ...], correction: float) -> Tensor:
    centred = widen(x) - mean(widen(x), axes, keepdims=True)
    count = cast(as_tensor(_count(x, axes), "var"), centred.dtype)
    return cast(sum(centred * centred, axes) / maths.maximum(count - correction, 0), x.dtype)


@advises_on_keywords
def var(x: Operand, axis: Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
    """The variance, over the count less `correction`."""
    x = as_float(x, "var")
    if dtypes.is_complex(x.dtype):
        return maths.add(*(var(part, axis, keepdims, correction=correction) for part in (x.real, x.imag)))
    return reduce(VAR, x, axis, keepdims, correction=float(correction))


def _std_gradient(
    t: Toolkit, g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], correction: float
) -> Gradients:
    """Equal values get 0, where the square root's slope is infinite."""
    spread = x.std(axes, correction=correction)
    count = scalar(_count(x, axes), x.dtype, "grad") - correction
    slope = maths.where(spread == 0, 0, g / (maths.where(spread == 0, 1, spread) * count))
    return [shapes.expand_dims(slope, axes) * (x - x.mean(axes, keepdims=True))]


@composite(**_SPREAD | Fields(gradient=widened(_std_gradient)))
def STD(x: Tensor, axes: tuple[int, ...], correction: float) -> Tensor:
    return cast(maths.sqrt(var(widen(x), axes, correction=correction)), x.dtype)


@advises_on_keywords
def std(x: Operand, axis: Axes = None, keepdims: bool = False, *, correction: float = 0) -> Tensor:
    """The square root of `var`."""
    x = as_float(x, "std")
    if dtypes.is_complex(x.dtype):
        return maths.sqrt(var(x, axis, keepdims, correction=correction))
    return reduce(STD, x, axis, keepdims, correction=float(correction))


@composite(check=checks.floats_along_axes, saved=Saved(1, axes="counts"), signature=ALONG_AXES)
def LOGSUMEXP(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    top = maths.without_gradient(reduce(MAX, widen(x), axes, False))
    shift = maths.where(abs(top) < math.inf, top, 0)
    return cast(maths.log(sum(maths.exp(widen(x) - shapes.expand_dims(shift, axes)), axes)) + shift, x.dtype)


@advises_on_keywords
def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    return reduce(LOGSUMEXP, as_float(x, "logsumexp"), axis, keepdims)


def _first_extreme(extreme: Op, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    is_extreme = (x == reduce(extreme, x, axes, True)) | (x != x)
    return reduce(MIN, maths.where(is_extreme, positions(x.shape, axes), _count(x, axes)), axes, False)


@composite(check=checks.along_axes, saved=Saved(1, axes="counts"), signature=ALONG_AXES)
def ARGMAX(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return _first_extreme(MAX, x, axes)


@advises_on_keywords
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first largest value, or the first NaN, stands. Without `axis`, in the flattened tensor."""
    return reduce(ARGMAX, _not_empty(x, axis, "argmax"), axis, keepdims)


@composite(check=checks.along_axes, saved=Saved(1, axes="counts"), signature=ALONG_AXES)
def ARGMIN(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return _first_extreme(MIN, x, axes)


@advises_on_keywords
def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first smallest value, or the first NaN, stands. Without `axis`, in the flattened tensor."""
    return reduce(ARGMIN, _not_empty(x, axis, "argmin"), axis, keepdims)


@advises_on_keywords
def cumsum(x: Operand, axis: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """Running sums along `axis`, or through the flattened tensor. Integers and bools give int64."""
    x = summable(x, dtype, "cumsum")
    if x.dtype == dtypes.bool_:
        return cumsum(x, axis) > 0
    if axis is None:
        return apply(CUMSUM, shapes.flatten(x))
    axis = as_axis(axis, x.ndim, "cumsum")
    return shapes.swapaxes(apply(CUMSUM, shapes.swapaxes(x, axis, -1)), axis, -1)
