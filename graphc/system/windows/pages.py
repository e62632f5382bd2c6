"""Virtual memory, through VirtualAlloc and vectored exceptions. `posix/pages.py` says what each call does."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import partial
from typing import Any

import numpy as np

from graphc.system.windows.api import declared, kernel32, require
from graphc.weak import when_freed

_MEM_COMMIT, _MEM_RESERVE, _MEM_RELEASE, _MEM_RESET = 0x1000, 0x2000, 0x8000, 0x80000
_PAGE_NOACCESS, _PAGE_READWRITE = 1, 4
_ACCESS_VIOLATION = 0xC0000005
_CONTINUE_EXECUTION, _CONTINUE_SEARCH = -1, 0


class _ExceptionRecord(ctypes.Structure):
    _fields_ = (
        ("code", c_uint32),
        ("flags", c_uint32),
        ("cause", c_void_p),
        ("instruction", c_void_p),
        ("count", c_uint32),
        ("kind_of_access", c_size_t),
        ("address", c_size_t),
    )


class _MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("length", c_uint32),
        ("load", c_uint32),
        ("physical", c_uint64),
        ("physical_left", c_uint64),
        ("commit_limit", c_uint64),
        ("commit_left", c_uint64),
        ("virtual", c_uint64 * 3),
    )


_Handler = ctypes.WINFUNCTYPE(c_int32, ctypes.POINTER(ctypes.POINTER(_ExceptionRecord)))
_allocate = declared(kernel32.VirtualAlloc, c_void_p, c_void_p, c_size_t, c_uint32, c_uint32)
_free = declared(kernel32.VirtualFree, c_int32, c_void_p, c_size_t, c_uint32)
_unlock = declared(kernel32.VirtualUnlock, c_int32, c_void_p, c_size_t)
_add_handler = declared(kernel32.AddVectoredExceptionHandler, c_void_p, c_uint32, _Handler)
_remove_handler = declared(kernel32.RemoveVectoredExceptionHandler, c_uint32, c_void_p)


def fresh(nbytes: int) -> mmap.mmap:
    return mmap.mmap(-1, nbytes)


def inaccessible(nbytes: int) -> Any:
    """Only reserved, since committed pages count against a limit even if they are never touched."""
    require(address := _allocate(None, nbytes, _MEM_RESERVE, _PAGE_NOACCESS))
    reserved = (ctypes.c_uint8 * nbytes).from_address(address)
    when_freed(reserved, _free, address, 0, _MEM_RELEASE)
    return reserved


def make_accessible(address: int, nbytes: int) -> None:
    require(not nbytes or _allocate(address, nbytes, _MEM_COMMIT, _PAGE_READWRITE))


def prefer_huge(address: int, nbytes: int) -> None:
    """Large pages take a privilege that users lack."""


def discarder(address: int, nbytes: int) -> Callable[[], object]:
    return partial(_allocate, address, nbytes, _MEM_RESET, _PAGE_READWRITE)


def evicter(file: mmap.mmap) -> Callable[[], object]:
    """Unlocking pages that are not locked takes them out of the working set."""
    return partial(_unlock, np.frombuffer(file, np.uint8).ctypes.data, len(file))


@contextmanager
def catching_faults(repair: Callable[[int], bool]) -> Iterator[None]:
    def on_exception(records: Any) -> int:
        record = records[0][0]
        is_repaired = record.code == _ACCESS_VIOLATION and repair(record.address)
        return _CONTINUE_EXECUTION if is_repaired else _CONTINUE_SEARCH

    handler = _Handler(on_exception)
    require(handle := _add_handler(True, handler))  # ahead of all others
    try:
        yield
    finally:
        _remove_handler(handle)


def memory_limits() -> tuple[int, int]:
    """The machine's memory, and how much more this process may commit."""
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    require(kernel32.GlobalMemoryStatusEx(ctypes.byref(status)))
    return status.physical, status.commit_left
