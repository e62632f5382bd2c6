"""Taking in users' values: arrays in any memory order, numbers, nested lists and DLPack tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.errors import DTypeError, ShapeError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.tensors import dlpack


def read_array(value: Any, what: str) -> Array:
    """`value` as an array of one of graphc's dtypes, without a copy where none is needed."""
    try:
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = dlpack.read(value) if foreign and not hasattr(value, "node") else np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{what}: the value is not a regular array: {error}") from None
    except (BufferError, RuntimeError, TypeError) as error:
        raise DTypeError(f"{what}: cannot read this {type(value).__name__}: {error}") from None
    try:
        return array.astype(dtypes.as_dtype(array.dtype), copy=False)
    except DTypeError:
        found = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else f"{value!r:.60}"
        raise DTypeError(f"{what}: expected real numbers of at most 64 bits, but got {found}") from None


def is_python_data(value: object) -> bool:
    """Python's numbers and lists have no dtype of their own."""
    if isinstance(value, np.generic):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | list | tuple | range)


def natural_array(value: object, what: str, floats: DType = dtypes.float32) -> Array:
    """`value` in its own dtype; Python floats become `floats`."""
    array = read_array(value, what)
    is_python_float = is_python_data(value) and array.dtype == dtypes.float64
    return dtypes.convert(array, floats) if is_python_float else array


def converted_array(value: object, dtype: DType, what: str) -> Array:
    """`value` as `astype` would convert it; but a Python int must fit."""
    array = read_array(value, what)
    if array.size and is_python_data(value) and dtypes.is_integer(array.dtype) and dtypes.is_integer(dtype):
        _check_fits(array, dtype, f"{what}: the dtype")
    return dtypes.convert(array, dtype)


def array_for(value: object, dtype: DType, what: str, *, copy: bool = False) -> Array:
    """`value` as a row-major array of `dtype`. Converts only where no kind is lost."""
    array = read_array(value, what)
    if array.dtype != dtype:
        if array.size and not dtypes.is_float(dtype) and array.dtype != dtypes.bool_:
            _check_fits(array, dtype, what)
        array, copy = dtypes.convert(array, dtype), False
    return np.array(array, order="C", copy=copy or not array.flags.aligned or None)


def _check_fits(array: Array, dtype: DType, what: str) -> None:
    if dtypes.is_float(array.dtype) or dtype == dtypes.bool_:
        raise DTypeError(
            f"{what} is {dtype}, but the value is {array.dtype}; convert it first, if you mean to"
        )
    low, high = dtypes.limits(dtype)
    for extreme in (int(array.min()), int(array.max())):
        if not low <= extreme <= high:
            raise DTypeError(f"{what} is {dtype}, which cannot hold the value {extreme}")
