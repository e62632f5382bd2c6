"""Element types. They are NumPy's own dtype objects, with bfloat16 from ml_dtypes."""

from __future__ import annotations

import builtins
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from graphc.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]
DTypeLike: TypeAlias = "DType | str | type"

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

SIGNED = (int8, int16, int32, int64)
UNSIGNED = (uint8, uint16, uint32, uint64)
INTEGERS = SIGNED + UNSIGNED
BYTES = (int8, uint8)
HALVES = (float16, bfloat16)
FLOATS = (*HALVES, float32, float64)
NUMBERS = INTEGERS + FLOATS
ALL = (bool_, *NUMBERS)  # that kernels have
COMPLEX = (complex64, complex128)  # which a pass splits into pairs of floats
WITH_COMPLEX = ALL + COMPLEX
_CANONICAL = {dtype: dtype for dtype in WITH_COMPLEX}


def as_dtype(spec: object) -> DType:
    """The dtype that a name, a NumPy dtype or a Python type stands for."""
    if spec is builtins.float or spec is builtins.complex:
        return float32 if spec is builtins.float else complex64
    try:
        if spec is not None:
            return _CANONICAL[np.dtype(spec).newbyteorder("=")]  # type: ignore[call-overload]
    except (TypeError, KeyError, ValueError):
        pass
    raise DTypeError(f"{spec!r} is not a dtype of graphc; it has {', '.join(map(str, WITH_COMPLEX))}")


def is_float(dtype: DType) -> bool:
    return dtype.kind in "fV"


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    """Whether it is a float or complex, and so has gradients."""
    return dtype.kind in "fVc"


def real_of(dtype: DType) -> DType:
    """The dtype of a complex number's parts; any other as it is."""
    return (float32 if dtype == complex64 else float64) if is_complex(dtype) else dtype


def complex_of(dtype: DType) -> DType:
    return complex128 if dtype in (float64, complex128) else complex64


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def unsigned(dtype: DType) -> DType:
    """The unsigned integer of the same width."""
    return UNSIGNED[dtype.itemsize.bit_length() - 1]


def signed(dtype: DType) -> DType:
    """The signed integer of the same width."""
    return SIGNED[dtype.itemsize.bit_length() - 1]


def working(dtype: DType) -> DType:
    """What arithmetic on `dtype` is carried out in: 16-bit floats are storage formats."""
    return float32 if dtype.itemsize == 2 and is_float(dtype) else dtype


@cache
def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest values, infinities included."""
    if is_integer(dtype):
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (-np.inf, np.inf) if is_float(dtype) else (False, True)


def digits(dtype: DType) -> int:
    """The bits in a float's significand, the implied one included."""
    return 8 if dtype == bfloat16 else int(np.finfo(dtype).nmant) + 1


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is exactly a value of `wide`."""
    if wide == narrow or narrow == bool_:
        return True
    if is_float(narrow):
        return is_float(wide) and wide.itemsize > narrow.itemsize
    if is_float(wide):
        return limits(narrow)[1] <= 1 << digits(wide)
    return bool(np.can_cast(narrow, wide))


@cache
def promote(left: DType, right: DType) -> DType:
    """The dtype of an op on two tensors."""
    if left == right:
        return left
    if is_complex(left) or is_complex(right):
        return complex_of(promote(real_of(left), real_of(right)))
    if is_float(left) and is_float(right):
        return float64 if float64 in (left, right) else float32
    if is_float(left) or is_float(right):
        return left if is_float(left) else right
    common = np.promote_types(left, right)
    if is_float(common):
        raise DTypeError(f"no integer type holds both {left} and {right}; convert one with astype")
    return _CANONICAL[common]


def check_keeps_parts(source: DType, target: DType, what: str) -> None:
    if is_complex(source) and not is_complex(target) and target != bool_:
        raise DTypeError(f"{what}: {source} does not convert to {target}; take its real, imag or abs")


def as_pairs(values: Array) -> Array:
    """Complex numbers as floats, with a last axis for their two parts. Other values as they are."""
    return values[..., None].view(real_of(values.dtype)) if is_complex(values.dtype) else values


def from_pairs(pairs: Array) -> Array:
    """Of a row-major array."""
    return pairs.view(complex_of(pairs.dtype))[..., 0]


def convert(values: Array, dtype: DType) -> Array:
    """`astype`, with graphc's meaning: float to integer truncates and saturates, and NaN gives 0."""
    with np.errstate(all="ignore"):
        if is_float(values.dtype) and is_integer(dtype):
            wide = np.nan_to_num(values.astype(float64), nan=0.0)
            low, high = limits(dtype)
            inside = np.clip(wide, low, np.nextafter(high + 1.0, 0)).astype(dtype)
            return np.asarray(np.where(wide >= high + 1.0, dtype.type(high), inside))
        if bfloat16 in (values.dtype, dtype) and values.dtype != dtype:
            values = values.astype(float32)
        return values.astype(dtype, copy=False)
