"""The address of a NumPy array's data.

`array.ctypes.data` takes over a microsecond, which would make the smallest calls half as slow again. So where
an object's `id` is its address, as in CPython, the pointer is read from the array object itself.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from graphc.system.cpython import ARRAY_FIELDS

_FIRST_FIELDS = ctypes.cast(ARRAY_FIELDS.data, ctypes.POINTER(ctypes.c_uint64))


def _from_object(array: np.ndarray[Any, Any]) -> int:
    return _FIRST_FIELDS[id(array) >> 3]  # type: ignore[no-any-return]


def _from_numpy(array: np.ndarray[Any, Any]) -> int:
    return array.ctypes.data


def _can_read_objects() -> bool:
    view = np.empty(2)[1:]
    return sys.implementation.name == "cpython" and _from_object(view) == _from_numpy(view)


address_of = _from_object if _can_read_objects() else _from_numpy
