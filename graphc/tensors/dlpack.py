"""DLPack through NumPy, which does not know bfloat16: those tensors cross it labelled as uint16."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import Array

_UNSIGNED, _BFLOAT = 1, 4
# Where each kind of capsule keeps its element type's code, in bytes.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

# PyTorch may negate or zero a tensor by a flag alone, which DLPack does not carry.
_LAZY_FLAGS = ("is_neg", "_is_zerotensor")

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _name_of(capsule)
    return ctypes.c_uint8.from_address(_address_of(capsule, name) + _CODE_OFFSETS[name])


class _Relabelled:
    def __init__(self, source: Any) -> None:
        self._source, self.is_bfloat = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.is_bfloat = _UNSIGNED, True
        return capsule


def read(source: Any) -> Array:
    """Another library's tensor as an array, without a copy where its memory holds its values."""
    if any(getattr(source, flag, bool)() for flag in _LAZY_FLAGS):
        source = source.clone()
    relabelled = _Relabelled(source)
    array = np.from_dlpack(relabelled)
    return array.view(dtypes.bfloat16) if relabelled.is_bfloat else array


def export(array: Array, **options: Any) -> Any:
    if array.dtype != dtypes.bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(dtypes.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule
