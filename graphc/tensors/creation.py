"""Making tensors: inputs, data and constants."""

from __future__ import annotations

import math
from collections.abc import Container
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
    as_shape,
    as_size,
    as_tensor,
    built,
    cast,
    converted,
    distinct,
    is_scalar,
    leaf_of,
    require_step,
    scalar_dtype,
    size_if_formula,
    stretch,
)
from graphc.tensors.storage import Contents, Storage

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


def input(name: str, shape: ShapeLike, dtype: DTypeLike = dtypes.float32) -> Tensor:
    """A leaf whose value comes with the call, or from `set`. A str in `shape` is a dynamic dim."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"input: the first argument is the input's name, not {name!r}")
    return built(LEAF(storage=Storage(name=name), shape=as_shape(shape, "input"), dtype=as_dtype(dtype)))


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


@advises_on_keywords
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Tensor:
    """As NumPy's. The bounds may be dims; int64 for integers, float32 for floats."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = map(size_if_formula, (start, stop, step))
    if is_scalar(step) and step == 0:
        raise ShapeError("arange: the step is 0")
    if all(scalar_dtype(bound) == dtypes.int64 or isinstance(bound, str) for bound in (start, stop, step)):
        start, stop, step = (as_size(bound, "arange") for bound in (start, stop, step))
        backwards = at_most(step, 0)
        count = ceil_div(start - stop, -step) if backwards else ceil_div(stop - start, step)
        values = require_step(iota(largest(count, 0)), step, "arange")
        values = values if step == 1 else values * step
        values = values if start == 0 else values + start
        return values if dtype is None else distinct(cast(values, as_dtype(dtype)))
    if any(isinstance(bound, Dim | core.Tensor) for bound in (start, stop, step)):
        raise UsageError(
            "arange: its length cannot depend on a tensor, or on a dim and a float; scale arange(n)"
        )
    # In float64, as NumPy counts, and on the host, since not every device has that type.
    exact = start + step * np.arange(max(math.ceil((stop - start) / step), 0), dtype=dtypes.float64)
    return tensor(exact, dtypes.float32 if dtype is None else dtype)


@advises_on_keywords
def eye(n: Size | str, m: Size | str | None = None, k: Size = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Ones on the `k`th diagonal of an `n` by `m` matrix."""
    rows, columns = as_shape((n, n if m is None else m), "eye")
    diagonal = iota(rows)[:, None] + as_size(k, "eye") == iota(columns)
    return distinct(cast(diagonal, dtypes.float32 if dtype is None else as_dtype(dtype)))
