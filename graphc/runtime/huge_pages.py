"""Small prepared weights share large blocks of memory, for which NumPy asks the system for huge pages.

Each run streams through all of them. On pages of 4 KiB, prefetching stops and an address is looked up 256
times in every megabyte.
"""

from __future__ import annotations

import threading

import numpy as np

from graphc.backends.host_memory import HUGE_PAGE
from graphc.ir.dtypes import Array
from graphc.symbolic import round_up

_BLOCK = 4 * HUGE_PAGE  # it is freed with the last array in it
_SMALLEST = 1 << 15


class _Free(threading.local):
    bytes: Array = np.empty(0, np.uint8)


_free = _Free()


def moved_onto_huge_pages(array: Array) -> Array:
    """A large array has its own already, and a small one would keep a whole block alive for little gain."""
    if not _SMALLEST <= array.nbytes < HUGE_PAGE:
        return array
    if _free.bytes.size < array.nbytes:
        block = np.empty(_BLOCK + HUGE_PAGE, np.uint8)
        _free.bytes = block[-block.ctypes.data % HUGE_PAGE :][:_BLOCK]
    moved = _free.bytes[: array.nbytes].view(array.dtype).reshape(array.shape)
    _free.bytes = _free.bytes[round_up(array.nbytes, 64) :]
    moved[...] = array
    return moved
