"""The CPU's guards for the checked mode: pages that fault, flush against one end of each buffer."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from graphc.backends.checked import POISON, Stray
from graphc.backends.llvm import entry
from graphc.ir.dtypes import Array
from graphc.symbolic import round_up
from graphc.system import pages
from graphc.system.pages import PAGE

_GUARD = 1 << 26  # bytes of addresses on each side; they take no memory


class Guarded:
    """Poisoned bytes that touch the guard after them, or else the one before them."""

    def __init__(self, name: str, nbytes: int, flush_with_end: bool) -> None:
        length = round_up(nbytes, PAGE)
        whole = np.frombuffer(pages.inaccessible(length + 2 * _GUARD), np.uint8)
        self.name, self._whole = name, whole
        self.reach = range(whole.ctypes.data, whole.ctypes.data + whole.nbytes)
        self.address = self.reach.start + _GUARD + (length - nbytes if flush_with_end else 0)
        pages.make_accessible(self.reach.start + _GUARD, length)
        ctypes.memset(self.reach.start + _GUARD, POISON, length)
        self.bytes: Array = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(self.address))


@contextmanager
def watching(regions: Sequence[Guarded]) -> Iterator[None]:
    """Raises `Stray` afterwards if a guard was touched. The page is opened, so that the kernel can finish."""
    caught: list[str] = []

    def repair(address: int) -> bool:
        for region in regions:
            if address in region.reach:
                offset, nbytes = address - region.address, region.bytes.size
                caught.append(f"touched byte {offset:,} of {region.name}, which has {nbytes:,} bytes")
                pages.make_accessible(address - address % PAGE, PAGE)
                return True
        return False

    with entry.lock, pages.catching_faults(repair):
        yield
    if caught:
        raise Stray(caught[0])
