"""DLPack through NumPy, which does not know bfloat16: those tensors cross it labelled as uint16."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import Array

_UNSIGNED, _BFLOAT = 1, 4
HOST, CUDA, _ROCM = (1, 0), 2, 10
_HEADER_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # bytes, in each kind of capsule

# PyTorch may negate or zero a tensor by a flag alone, which DLPack does not carry.
_LAZY_FLAGS = ("is_neg", "_is_zerotensor")

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int * 2),
        ("ndim", ctypes.c_int),
        ("code", ctypes.c_uint8),
    )


def _header(capsule: object) -> _Header:
    name = _name_of(capsule)
    return _Header.from_address(_address_of(capsule, name) + _HEADER_OFFSETS[name])


class _Relabelled:
    """With a `stream`, a GPU's array is labelled as the host's: NumPy describes it, but must not read it."""

    def __init__(self, source: Any, stream: int | None) -> None:
        self._source, self._stream, self.is_bfloat = source, stream, False

    def __dlpack__(self, **options: Any) -> Any:
        if self._stream is not None:
            options = {"stream": self._stream}
        elif device_of(self._source)[0] in (CUDA, _ROCM):
            options["dl_device"] = HOST
        capsule = self._source.__dlpack__(**options)
        header = _header(capsule)
        if self._stream is not None:
            header.device[:] = HOST
        if header.code == _BFLOAT:
            header.code, self.is_bfloat = _UNSIGNED, True
        return capsule


def device_of(source: Any) -> tuple[int, int]:
    kind, number = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else HOST
    return int(kind), number


def described(source: Any, stream: int | None) -> Array:
    """As `read`. But with a `stream`, which is made to wait for it, a GPU's array stays out of reach."""
    if any(getattr(source, flag, bool)() for flag in _LAZY_FLAGS):
        source = source.clone()
    relabelled = _Relabelled(source, stream)
    array = np.from_dlpack(relabelled)
    return array.view(dtypes.bfloat16) if relabelled.is_bfloat else array


def read(source: Any) -> Array:
    """Another library's tensor as an array, without a copy where the host's memory holds its values."""
    return described(source, None)


def export(array: Array, device: tuple[int, int] = HOST, **options: Any) -> Any:
    """`device` is where the array's address points."""
    is_bfloat = array.dtype == dtypes.bfloat16
    capsule = (array.view(dtypes.uint16) if is_bfloat else array).__dlpack__(**options)
    header = _header(capsule)
    header.device[:] = device
    if is_bfloat:
        header.code = _BFLOAT
    return capsule
