"""Making tensors: inputs, data and constants."""

from __future__ import annotations

import math
from collections.abc import Container
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from graphc.errors import ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import DTypeLike, as_dtype
from graphc.ir.sources import IOTA, LEAF, SHAPED_BY
from graphc.symbolic import Dim, Shape, Size, at_most, ceil_div, largest, product
from graphc.tensors import core
from graphc.tensors.data import converted_array, natural_array
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.operands import (
    Operand,
    ShapeLike,
    apply,
    as_int64,
    as_offset,
    as_shape,
    as_size,
    as_tensor,
    broadcast,
    built,
    cast,
    converted,
    distinct,
    holds_formulas,
    is_computed,
    is_from_data,
    is_scalar,
    leaf_of,
    promoted,
    require,
    require_step,
    scalar_dtype,
    size_from_data,
    size_if_formula,
    stretch,
    widen,
)
from graphc.tensors.storage import Contents, Storage

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def input(name: str, shape: ShapeLike, dtype: DTypeLike = dtypes.float32) -> Tensor:
    """A leaf whose value comes with the call, or from `set`. A str in `shape` is a dynamic dim."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"input: the first argument is the input's name, not {name!r}")
    if is_from_data(*(sizes := as_shape(shape, "input"))):
        raise ShapeError(f"input: the shape {sizes} has a size from data; give that axis a name of its own")
    return built(LEAF(storage=Storage(name=name), shape=sizes, dtype=as_dtype(dtype)))


@advises_on_keywords
def tensor(data: object, dtype: DTypeLike | None = None) -> Tensor:
    """A leaf holding a copy of `data`. Of a `Tensor`, its value now."""
    if isinstance(data, core.Tensor):
        return (data if dtype is None else data.astype(dtype)).realize()
    array = (
        natural_array(data, "tensor") if dtype is None else converted_array(data, as_dtype(dtype), "tensor")
    )
    return leaf_of(Contents(np.array(array, order="C")))


@advises_on_keywords
def asarray(data: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """`data` as a tensor. Unlike with `tensor`, a tensor stays part of its graph, also inside a list."""
    if isinstance(data, core.Tensor | Dim) or holds_formulas(data):
        return as_tensor(data, "asarray") if dtype is None else converted(data, as_dtype(dtype), "asarray")
    return tensor(data, dtype)


@advises_on_keywords
def full(shape: ShapeLike, fill_value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor with `fill_value` everywhere."""
    value = as_tensor(fill_value, "full") if dtype is None else converted(fill_value, as_dtype(dtype), "full")
    sizes = as_shape(shape, "full")
    return stretch(value, sizes, f"full: a value of shape {value.shape} cannot fill {sizes}")


@advises_on_keywords
def zeros(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of zeros; float32 unless `dtype` says otherwise."""
    return full(shape, 0.0, dtype)


@advises_on_keywords
def ones(shape: ShapeLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of ones; float32 unless `dtype` says otherwise."""
    return full(shape, 1.0, dtype)


@advises_on_keywords
def full_like(x: Operand, fill_value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """`fill_value` in the shape and dtype of `x`."""
    x = as_tensor(x, "full_like")
    return distinct(apply(SHAPED_BY, full(x.shape, fill_value, x.dtype if dtype is None else dtype), x))


@advises_on_keywords
def zeros_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros in the shape and dtype of `x`."""
    return full_like(x, 0, dtype)


@advises_on_keywords
def ones_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Ones in the shape and dtype of `x`."""
    return full_like(x, 1, dtype)


def iota(size: Size) -> Tensor:
    return built(IOTA(size=size))


def positions(shape: Shape, axes: Container[int]) -> Tensor:
    """Each element's row-major number along `axes`. The other axes have size 1, to be broadcast."""
    counted = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return iota(product(counted)).reshape(counted)


def count_of_steps(distance: Tensor, step: Tensor) -> Tensor:
    """How many of 0, step, 2 * step, ... come before `distance`."""
    count = core.maths.ceil(distance / step) if dtypes.is_float(step.dtype) else -(-distance // step)
    return core.maths.maximum(cast(count, dtypes.int64), 0)


def _computed_arange(*bounds: Any) -> Tensor:
    tensors = [as_tensor(as_size(x, "arange") if isinstance(x, str) else x, "arange") for x in bounds]
    if shaped := [x.shape for x in tensors if x.ndim]:
        raise ShapeError(f"arange: a bound must be one number, but its shape is {shaped[0]}")
    if any(dtypes.is_float(x.dtype) for x in tensors):
        start, stop, step = map(widen, promoted("arange", *bounds, floating=True))
    else:
        start, stop, step = map(as_int64, tensors)
    values = iota(size_from_data(count_of_steps(stop - start, step), "arange"))
    if is_computed(bounds[2]) or isinstance(bounds[2], Dim):
        moves = size_from_data(cast(step != 0, dtypes.int64), "step", most=1)
        values = require(values, 1, "<=", moves, "arange: the step is 0")
    return start + cast(values, step.dtype) * step


@advises_on_keywords
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Tensor:
    """As NumPy's. The bounds may be dims or tensors; int64 for integers, float32 for floats."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = map(size_if_formula, (start, stop, step))
    if is_scalar(step) and step == 0:
        raise ShapeError("arange: the step is 0")
    if any(isinstance(x, core.Tensor) and not isinstance(x, core.DimScalar) for x in (start, stop, step)):
        values = _computed_arange(start, stop, step)
        return values if dtype is None else cast(values, as_dtype(dtype))
    if all(scalar_dtype(bound) == dtypes.int64 or isinstance(bound, str) for bound in (start, stop, step)):
        start, stop, step = (as_size(bound, "arange") for bound in (start, stop, step))
        backwards = at_most(step, 0)
        count = ceil_div(start - stop, -step) if backwards else ceil_div(stop - start, step)
        values = require_step(iota(largest(count, 0)), step, "arange")
        values = values if step == 1 else values * step
        values = values if start == 0 else values + start
        return values if dtype is None else distinct(cast(values, as_dtype(dtype)))
    if any(isinstance(bound, Dim | core.Tensor) for bound in (start, stop, step)):
        raise UsageError("arange: its length cannot depend on a dim and a float; scale arange(n)")
    # In float64, as NumPy counts, and on the host, since not every device has that type.
    exact = start + step * np.arange(max(math.ceil((stop - start) / step), 0), dtype=dtypes.float64)
    return tensor(exact, dtypes.float32 if dtype is None else dtype)


@advises_on_keywords
def linspace(
    start: Operand,
    stop: Operand,
    num: Size | str = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Any:
    """As NumPy's: `num` evenly spaced values, and with `retstep` their spacing. `num` may be a dim."""
    (count,), wanted = as_shape([num], "linspace"), None if dtype is None else as_dtype(dtype)
    is_known = isinstance(count, int) and all(isinstance(x, Real) for x in (start, stop))
    if is_known:  # in float64 and on the host, as `arange`
        exact = np.linspace(float(start), float(stop), count, endpoint, True, axis=axis)  # type: ignore[arg-type,call-overload]
        is_whole = wanted is not None and dtypes.is_integer(wanted)
        values = tensor(
            np.floor(exact[0]) if is_whole else exact[0], dtypes.float32 if wanted is None else wanted
        )
        return (values, full((), exact[1], None if is_whole else wanted)) if retstep else values
    like = () if wanted is None else [zeros((), dtypes.working(wanted))]
    ends = broadcast("linspace", *promoted("linspace", start, stop, *like, floating=True)[:2])
    first, last = map(widen, ends)
    at, gaps = iota(count).reshape(count, *[1] * first.ndim), count - bool(endpoint)
    step = (last - first) / largest(gaps, 1)
    values = core.maths.where((at == gaps) & (at > 0), last, first + at * step).moveaxis(0, axis)
    wanted = ends[0].dtype if wanted is None else wanted
    values = distinct(cast(values.floor() if dtypes.is_integer(wanted) else values, wanted))
    return (values, core.maths.where(as_tensor(gaps, "linspace") > 0, step, math.nan)) if retstep else values


@advises_on_keywords
def eye(n: Size | str, m: Size | str | None = None, k: Size = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Ones on the `k`th diagonal of an `n` by `m` matrix."""
    rows, columns = as_shape((n, n if m is None else m), "eye")
    diagonal = iota(rows)[:, None] + as_offset(k, "eye") == iota(columns)
    return distinct(cast(diagonal, dtypes.float32 if dtype is None else as_dtype(dtype)))
