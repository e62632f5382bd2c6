"""What the standard lets a program ask about dtypes, devices and capabilities."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from graphc import backends
from graphc.array_api.arrays import device_named
from graphc.errors import DTypeError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, as_dtype
from graphc.tensors import Tensor
from graphc.tensors.operands import is_scalar, promoted

_KINDS = {
    "bool": (dtypes.bool_,),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMBERS + dtypes.COMPLEX,
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Any) -> DType:
    return value.dtype if isinstance(value, Tensor | np.ndarray) else as_dtype(value)


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float, or of a complex number's parts."""
    if not dtypes.is_float(dtype := dtypes.real_of(_dtype_of(type))):
        raise ValueError(f"finfo: {dtype} is no float; use iinfo")
    found = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return FloatInfo(
        found.bits, float(found.eps), float(found.max), float(found.min), float(found.tiny), dtype
    )


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer."""
    found = np.iinfo(dtype := _dtype_of(type))
    return IntegerInfo(found.bits, found.max, found.min, dtype)


def isdtype(dtype: DType, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, the name of a kind of them, or one of a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ValueError(f"isdtype: the kinds are {', '.join(_KINDS)}; {kind!r} is none")
    return dtype in _KINDS[kind] if isinstance(kind, str) else bool(dtype == kind)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype of their sum. Numbers may be among them."""
    if all(map(is_scalar, arrays_and_dtypes)):
        raise UsageError("result_type: it needs at least one array or dtype")
    operands = (x if is_scalar(x) else np.zeros((), _dtype_of(x)) for x in arrays_and_dtypes)
    return promoted("result_type", *operands)[0].dtype


def can_cast(from_: Any, to: DType, /) -> bool:
    """Whether the standard's promotions lead from one to the other. None leads from an integer to a float."""
    source, target = _dtype_of(from_), as_dtype(to)
    if any(is_kind(source) != is_kind(target) for is_kind in (dtypes.is_integer, dtypes.is_inexact)):
        return False
    try:
        return dtypes.promote(source, target) == target
    except DTypeError:
        return False


class Info:
    """What `__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> str:
        return device_named(None)

    def devices(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(device_named, backends.devices())))

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        floats = {"real floating": dtypes.float32, "complex floating": dtypes.complex64}
        return floats | dict.fromkeys(("integral", "indexing"), dtypes.int64)

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        lacking = [*dtypes.HALVES]  # the standard has none
        lacking += [] if backends.open_device(device).target.has_float64 else [dtypes.float64]
        taken = (x for x in dtypes.WITH_COMPLEX if dtypes.real_of(x) not in lacking)
        return {x.name: x for x in taken if kind is None or isdtype(x, kind)}


def __array_namespace_info__() -> Info:
    """The standard's way to ask about devices, dtypes and capabilities."""
    return Info()
