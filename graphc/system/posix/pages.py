"""Virtual memory, through mmap and signals."""

from __future__ import annotations

import ctypes
import mmap
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

if sys.platform == "darwin":
    _DISCARD = mmap.MADV_FREE  # there, MADV_DONTNEED keeps the contents
    _FAULTS = signal.SIGSEGV, signal.SIGBUS
    _SA_SIGINFO, _SI_ADDR, _SignalSet = 0x40, 3, ctypes.c_uint32 * 1
else:
    _DISCARD = mmap.MADV_DONTNEED
    _FAULTS = (signal.SIGSEGV,)
    _SA_SIGINFO, _SI_ADDR, _SignalSet = 4, 2, ctypes.c_uint64 * 16

_libc = ctypes.CDLL(None)
# Unlike `mmap`'s, this madvise does not raise: the system may have no huge pages, or the pages may be locked.
_libc.madvise.argtypes = _libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", _SignalSet),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),  # macOS's ends before this
    )


def fresh(nbytes: int) -> mmap.mmap:
    """Zeros, private to this process. A page takes no room until it is touched."""
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)


def inaccessible(nbytes: int) -> Any:
    """A buffer whose addresses fault when they are touched."""
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE, prot=0)


def make_accessible(address: int, nbytes: int) -> None:
    _libc.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE)


def prefer_huge(address: int, nbytes: int) -> None:
    if sys.platform == "linux":
        _libc.madvise(address, nbytes, mmap.MADV_HUGEPAGE)


def discarder(address: int, nbytes: int) -> Callable[[], object]:
    """A call that gives the pages back to the system. It runs no Python code, so it may be a finalizer."""
    return partial(_libc.madvise, address, nbytes, _DISCARD)


def evicter(file: mmap.mmap) -> Callable[[], object]:
    """As `discarder`, for a file's pages, which are read again when they are next touched."""
    return partial(file.madvise, mmap.MADV_DONTNEED)


@contextmanager
def catching_faults(repair: Callable[[int], bool]) -> Iterator[None]:
    """`repair` gets the address of each fault. If it returns True the access is tried again.

    A process has one handler, so only one thread may be inside this at a time.
    """
    previous = {int(number): _SignalAction() for number in _FAULTS}

    def on_fault(number: int, details: Any, context: int) -> None:
        if not repair(details[_SI_ADDR]):
            _libc.sigaction(number, ctypes.byref(previous[number]), None)  # it faults again, as it would have

    action = _SignalAction(handler=_Handler(on_fault), flags=_SA_SIGINFO)
    for number, old in previous.items():
        _libc.sigaction(number, ctypes.byref(action), ctypes.byref(old))
    try:
        yield
    finally:
        for number, old in previous.items():
            _libc.sigaction(number, ctypes.byref(old), None)
