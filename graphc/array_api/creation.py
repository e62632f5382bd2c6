"""Making arrays. From numbers they are data; from a tensor or a dim, formulas."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphc.array_api import dispatch
from graphc.array_api.arrays import Array, converted, device_named, from_data, holding, standing_for
from graphc.errors import ShapeError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, as_dtype
from graphc.symbolic import Dim
from graphc.tensors import Tensor, creation, shapes
from graphc.tensors.operands import as_shape, holds_formulas

Device = str | None


def _is_data(value: object) -> bool:
    """Lists of data included."""
    if isinstance(value, list | tuple):
        return not holds_formulas(value) or all(map(_is_data, value))
    return value._data is not None if isinstance(value, Tensor) else not isinstance(value, Dim)


def _plain(value: Any) -> Any:
    """With NumPy's arrays and numbers for those that are data."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value)) if holds_formulas(value) else value
    return value._data[()] if isinstance(value, Tensor) and value._data is not None else value


def asarray(
    obj: Any, /, *, dtype: DType | None = None, device: Device = None, copy: bool | None = None
) -> Array:
    """`obj` as an array. A tensor stays part of its graph, and anything else is copied."""
    if isinstance(obj, Array) and (dtype is None or as_dtype(dtype) == obj.dtype):
        is_moved = device is not None and device_named(device) != obj.device
        return obj.to_device(device or obj.device) if copy or is_moved else obj
    if copy is False and not (isinstance(obj, Tensor) and (dtype is None or dtype == obj.dtype)):
        raise ValueError("asarray: copy=False cannot be had; arrays share no memory with other values")
    if isinstance(obj, Array) and dtype is not None:
        result: Array = converted(obj, as_dtype(dtype))
        return result.to_device(device or obj.device)
    if _is_data(obj):
        return from_data(_plain(obj), dtype, device)
    return standing_for(device_named(device), creation.asarray(obj, dtype))


def astype(x: Tensor, dtype: DType, /, *, copy: bool = True, device: Device = None) -> Array:
    """`x` in another dtype. Float to integer truncates and saturates, and NaN gives 0."""
    return asarray(asarray(x), dtype=as_dtype(dtype), device=device, copy=copy or None)


def from_dlpack(x: Any, /, *, device: Device = None, copy: bool | None = None) -> Array:
    """The values that `x` has now, as data."""
    if isinstance(x, Array) and x._data is not None:
        return asarray(x, device=device, copy=copy)
    if copy is False:
        raise BufferError("from_dlpack: copy=False cannot be had; arrays share no memory with other values")
    return from_data(x, None, device)


def full(shape: Any, fill_value: Any, *, dtype: DType | None = None, device: Device = None) -> Array:
    """`fill_value` everywhere."""
    sizes, value = as_shape(_plain(shape), "full"), asarray(fill_value, dtype=dtype, device=device)
    if value._data is None or not _is_data(sizes):
        return standing_for(value.device, creation.full(sizes, value))
    return holding(value.device, np.full(tuple(map(int, sizes)), value._data))


def zeros(shape: Any, *, dtype: DType | None = None, device: Device = None) -> Array:
    """Zeros, in float32 by default."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: Any, *, dtype: DType | None = None, device: Device = None) -> Array:
    """Ones, in float32 by default."""
    return full(shape, 1.0, dtype=dtype, device=device)


def full_like(x: Tensor, /, fill_value: Any, *, dtype: DType | None = None, device: Device = None) -> Array:
    """`fill_value` in the shape, dtype and device of `x`."""
    dtype, device = x.dtype if dtype is None else dtype, device or x.device
    if _is_data(x.shape):
        return full(x.shape, fill_value, dtype=dtype, device=device)
    return standing_for(device_named(device), creation.full_like(x, fill_value, dtype))


def zeros_like(x: Tensor, /, *, dtype: DType | None = None, device: Device = None) -> Array:
    """Zeros in the shape, dtype and device of `x`."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Tensor, /, *, dtype: DType | None = None, device: Device = None) -> Array:
    """Ones in the shape, dtype and device of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


empty, empty_like = zeros, zeros_like


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: DType | None = None, device: Device = None
) -> Array:
    """From `start` to before `stop`: int64 for integers, and else float32."""
    if not _is_data(bounds := _plain([0, start, step] if stop is None else [start, stop, step])):
        return standing_for(device_named(device), creation.arange(bounds[0], bounds[1], bounds[2], dtype))
    start, stop, step = (np.asarray(bound).item() for bound in bounds)
    if step == 0:
        raise ShapeError("arange: the step is 0")
    is_whole = all(isinstance(bound, int) for bound in (start, stop, step))
    dtype = (dtypes.int64 if is_whole else dtypes.float32) if dtype is None else as_dtype(dtype)
    count = max(-((start - stop) // step) if is_whole else math.ceil((stop - start) / step), 0)
    if is_whole and dtypes.is_integer(dtype):  # sums that wrap keep every digit
        values = (start % 2**64 + step % 2**64 * np.arange(count, dtype=dtypes.uint64)).astype(dtype)
        return holding(device_named(device), values)
    return from_data(start + float(step) * np.arange(count), dtype, device)


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: Device = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced values."""
    start, stop, num = given = _plain([start, stop, num])
    if not _is_data(given):
        return standing_for(device_named(device), creation.linspace(start, stop, num, endpoint, dtype=dtype))
    with np.errstate(all="ignore"):
        values = np.linspace(start * 1.0, stop * 1.0, num, endpoint)
    values[:1] = start  # even where the step overflows
    natural = dtypes.complex64 if dtypes.is_complex(values.dtype) else dtypes.float32
    return from_data(values, natural if dtype is None else dtype, device)


def eye(
    n_rows: Any, n_cols: Any = None, /, *, k: int = 0, dtype: DType | None = None, device: Device = None
) -> Array:
    """Ones on the `k`th diagonal."""
    rows, columns = sizes = as_shape(_plain([n_rows, n_rows if n_cols is None else n_cols]), "eye")
    if not _is_data([*sizes, k]):
        return standing_for(device_named(device), creation.eye(rows, columns, k, dtype))
    values = np.eye(int(rows), int(columns), max(k, -int(rows)), dtypes.bool_)
    return from_data(values, dtypes.float32 if dtype is None else dtype, device)


@dispatch.as_view
def meshgrid(*arrays: Tensor, indexing: str = "xy") -> Any:
    """Each vector along its own axis of their grid. With "xy", as against "ij", the first two axes swap."""
    return shapes.meshgrid(*arrays, indexing=indexing)
