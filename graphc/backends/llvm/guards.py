"""The CPU's guards for the checked mode: pages that fault, flush against one end of each buffer."""

from __future__ import annotations

import ctypes
import mmap
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from graphc.backends.checked import POISON, Stray
from graphc.backends.llvm import entry
from graphc.ir.dtypes import Array
from graphc.symbolic import round_up

_GUARD = 1 << 26  # bytes of addresses on each side; they take no memory
_SA_SIGINFO = 4
_libc = ctypes.CDLL(None)
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p)


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def _open(address: int, nbytes: int) -> None:
    _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), mmap.PROT_READ | mmap.PROT_WRITE)


class Guarded:
    """Poisoned bytes that touch the guard after them, or else the one before them."""

    def __init__(self, name: str, nbytes: int, flush_with_end: bool) -> None:
        pages = round_up(nbytes, mmap.PAGESIZE)
        whole = np.frombuffer(mmap.mmap(-1, pages + 2 * _GUARD, mmap.MAP_PRIVATE, prot=0), np.uint8)
        self.name, self._whole = name, whole
        self.reach = range(whole.ctypes.data, whole.ctypes.data + whole.nbytes)
        self.address = self.reach.start + _GUARD + (pages - nbytes) * flush_with_end
        _open(self.reach.start + _GUARD, pages)
        ctypes.memset(self.reach.start + _GUARD, POISON, pages)
        self.bytes: Array = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(self.address))


@contextmanager
def watching(regions: Sequence[Guarded]) -> Iterator[None]:
    """Raises `Stray` afterwards if a guard was touched. The page is opened, so that the kernel can finish."""
    caught: list[str] = []
    previous = _SignalAction()

    def on_fault(number: int, details: Any, context: int) -> None:
        address = details[2]  # si_addr
        for region in regions:
            if address in region.reach:
                offset, nbytes = address - region.address, region.bytes.size
                caught.append(f"touched byte {offset:,} of {region.name}, which has {nbytes:,} bytes")
                _open(address - address % mmap.PAGESIZE, mmap.PAGESIZE)
                return
        _libc.sigaction(number, ctypes.byref(previous), None)  # it faults again, as it would have

    action = _SignalAction(handler=_Handler(on_fault), flags=_SA_SIGINFO)
    with entry.lock:  # a process has one handler
        _libc.sigaction(signal.SIGSEGV, ctypes.byref(action), ctypes.byref(previous))
        try:
            yield
        finally:
            _libc.sigaction(signal.SIGSEGV, ctypes.byref(previous), None)
    if caught:
        raise Stray(caught[0])
