"""Taking in users' values: arrays in any memory order, numbers, nested lists and DLPack tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphc.errors import DTypeError, ShapeError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.tensors import dlpack


def read_array(value: Any, what: str, wanted: DType | None = None) -> Array:
    """`value` as an array of one of graphc's dtypes, without a copy where none is needed.

    Python ints that no one integer type holds can be read only as the float type that is `wanted`.
    """
    try:
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = dlpack.read(value) if foreign and not hasattr(value, "node") else np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{what}: the value is not a regular array: {error}") from None
    except (BufferError, RuntimeError, TypeError) as error:
        raise DTypeError(f"{what}: cannot read this {type(value).__name__}: {error}") from None
    if isinstance(value, int | list | tuple | range) and _may_have_lost_integers(array):
        array = _with_exact_integers(value, array, what, wanted)
    try:
        return array.astype(dtypes.as_dtype(array.dtype), copy=False)
    except DTypeError:
        found = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else f"{value!r:.60}"
        kinds = "numbers of at most 64 bits a part" if array.dtype.kind in "fc" else "numbers"
        raise DTypeError(f"{what}: expected {kinds}, but got {found}") from None


def _may_have_lost_integers(array: Array) -> bool:
    """NumPy reads 2**63 beside a smaller int as float64, and 2**64 as an object."""
    if array.dtype == dtypes.float64:
        magnitudes = np.abs(array)
        return bool(((magnitudes >= 2.0**53) & (magnitudes <= 2.0**64)).any())  # below, float64 is exact
    return array.dtype.kind == "O"


def _with_exact_integers(value: object, array: Array, what: str, wanted: DType | None) -> Array:
    items = [item.item() if hasattr(item, "item") else item for item in np.array(value, object).flat]
    if not all(isinstance(item, int | float) for item in items):
        return array
    is_whole = [isinstance(item, int) for item in items]
    if dtypes.is_float(wanted) if wanted is not None else not all(is_whole):
        return np.array([as_double(item, what) for item in items]).reshape(array.shape)
    integers = [int(item) for item, whole in zip(items, is_whole) if whole]
    if not integers or wanted == dtypes.bool_:
        return array
    smallest, largest = min(integers), max(integers)
    if wanted is None:
        wanted = dtypes.uint64 if largest >= 2**63 else dtypes.int64
        if smallest < dtypes.limits(wanted)[0] or largest >= 2**64:
            raise DTypeError(f"{what}: no integer type holds the values from {smallest} to {largest}")
    _check_range(smallest, largest, wanted, f"{what}: the dtype")
    exact = dtypes.convert(np.where(is_whole, 0, array.ravel()).astype(dtypes.float64), wanted)
    exact[is_whole] = integers
    return exact.reshape(array.shape)


def as_double(number: Any, what: str) -> float:
    try:
        return float(number)
    except OverflowError:
        raise DTypeError(f"{what}: an int of {number.bit_length()} bits does not fit in any float") from None


def is_python_data(value: object) -> bool:
    """Python's numbers and lists have no dtype of their own."""
    if isinstance(value, np.generic):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | complex | list | tuple | range)


def natural_array(value: object, what: str, beside: DType | None = None) -> Array:
    """`value` in its own dtype. Python floats are float32, or take the float type `beside` them."""
    floats = dtypes.real_of(beside) if beside is not None and dtypes.is_inexact(beside) else None
    array = read_array(value, what, floats)
    if not is_python_data(value) or dtypes.real_of(array.dtype) != dtypes.float64:
        return array
    floats = dtypes.float32 if floats is None else floats
    return dtypes.convert(array, dtypes.complex_of(floats) if dtypes.is_complex(array.dtype) else floats)


def converted_array(value: object, dtype: DType, what: str) -> Array:
    """`value` as `astype` would convert it; but a Python int must fit."""
    array = read_array(value, what, dtypes.real_of(dtype))
    dtypes.check_keeps_parts(array.dtype, dtype, what)
    if array.size and is_python_data(value) and dtypes.is_integer(array.dtype) and dtypes.is_integer(dtype):
        _check_fits(array, dtype, f"{what}: the dtype")
    return dtypes.convert(array, dtype)


def array_for(value: object, dtype: DType, what: str, *, copy: bool = False) -> Array:
    """`value` as a row-major array of `dtype`. Converts only where no kind is lost."""
    array = read_array(value, what, dtypes.real_of(dtype) if dtypes.is_inexact(dtype) else None)
    if array.dtype != dtype:
        dtypes.check_keeps_parts(array.dtype, dtype, what)
        if array.size and not dtypes.is_inexact(dtype) and array.dtype != dtypes.bool_:
            _check_fits(array, dtype, what)
        array, copy = dtypes.convert(array, dtype), False
    return np.array(array, order="C", copy=copy or not array.flags.aligned or None)


def _check_fits(array: Array, dtype: DType, what: str) -> None:
    if dtypes.is_float(array.dtype) or dtype == dtypes.bool_:
        raise DTypeError(
            f"{what} is {dtype}, but the value is {array.dtype}; convert it first, if you mean to"
        )
    _check_range(int(array.min()), int(array.max()), dtype, what)


def _check_range(smallest: int, largest: int, dtype: DType, what: str) -> None:
    low, high = dtypes.limits(dtype)
    for extreme in (smallest, largest):
        if not low <= extreme <= high:
            raise DTypeError(f"{what} is {dtype}, which cannot hold the value {extreme}")
