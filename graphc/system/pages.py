"""Virtual memory: mapping pages, giving them back, and catching a touch of one that is inaccessible."""

from __future__ import annotations

import ctypes
import mmap
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from graphc.weak import when_freed

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20
_SA_SIGINFO = 4

_libc = ctypes.CDLL(None)
# Unlike `mmap`'s, this madvise does not raise: the system may have no huge pages, or the pages may be locked.
_libc.madvise.argtypes = _libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def fresh(nbytes: int) -> mmap.mmap:
    """Zeros, private to this process. A page takes no room until it is touched."""
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)


def inaccessible(nbytes: int) -> mmap.mmap:
    """Addresses that fault when they are touched."""
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE, prot=0)


def make_accessible(address: int, nbytes: int) -> None:
    _libc.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE)


def prefer_huge(address: int, nbytes: int) -> None:
    _libc.madvise(address, nbytes, mmap.MADV_HUGEPAGE)


def discarder(address: int, nbytes: int) -> Callable[[], object]:
    """A call that gives the pages back to the system. It runs no Python code, so it may be a finalizer."""
    return partial(_libc.madvise, address, nbytes, mmap.MADV_DONTNEED)


def forgetting(view: Any) -> Any:
    """Takes a new view of an array. If that maps a read-only file, its pages leave the process with it."""
    mapping = view
    while not isinstance(mapping, mmap.mmap | None):
        mapping = mapping.obj if isinstance(mapping, memoryview) else getattr(mapping, "base", None)
    if mapping is not None and memoryview(mapping).readonly:
        when_freed(view, mapping.madvise, mmap.MADV_DONTNEED)
    return view


@contextmanager
def catching_faults(repair: Callable[[int], bool]) -> Iterator[None]:
    """`repair` gets the address of each fault. If it returns True the access is tried again.

    A process has one handler, so only one thread may be inside this at a time.
    """
    previous = _SignalAction()

    def on_fault(number: int, details: Any, context: int) -> None:
        if not repair(details[2]):  # si_addr
            _libc.sigaction(number, ctypes.byref(previous), None)  # it faults again, as it would have

    action = _SignalAction(handler=_Handler(on_fault), flags=_SA_SIGINFO)
    _libc.sigaction(signal.SIGSEGV, ctypes.byref(action), ctypes.byref(previous))
    try:
        yield
    finally:
        _libc.sigaction(signal.SIGSEGV, ctypes.byref(previous), None)
