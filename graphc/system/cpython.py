"""What generated code needs of CPython's stable ABI, and of NumPy's."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple


class _ArrayFields(NamedTuple):
    """Offsets in bytes. NumPy's `PyArrayObject_fields` fixes those after the object's header."""

    type: int
    data: int
    rank: int  # a C int, as the flags are
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int


ARRAY_FIELDS = _ArrayFields(*(object.__basicsize__ + 8 * word for word in range(-1, 7)))
PLAIN_FLAGS = 0x101  # aligned, and in row-major order
_METH_FASTCALL = 0x80


@cache
def address_of_function(name: str) -> int:
    return int(ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0)


class Method(ctypes.Structure):
    """A `PyMethodDef`. It must outlive the functions that are made from it."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )

    def __init__(self, name: bytes, address: int) -> None:
        """Of native code that takes `(bound object, arguments, their count)`."""
        super().__init__(name, address, _METH_FASTCALL)

    def bound_to(self, owner: object) -> Callable[..., Any]:
        return _new_function(ctypes.addressof(self), owner, None)  # type: ignore[no-any-return]


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    address_of_function("PyCFunction_NewEx")
)
