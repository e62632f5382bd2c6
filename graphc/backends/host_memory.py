"""Fresh memory, and how much there is. A system may grant more than it has, and kill whoever uses it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from graphc.errors import LimitError
from graphc.ir.dtypes import Array
from graphc.locks import fork_waits_for
from graphc.symbolic import round_up
from graphc.system import pages, quotas
from graphc.system.addresses import address_of
from graphc.system.pages import HUGE_PAGE, PAGE
from graphc.weak import when_freed

_SHARED_BYTES = 32 * HUGE_PAGE
_UNASKED = 32 << 20  # so many bytes may be taken without asking, and so are kept spare
_SHARE, _TRUSTED_SECONDS = 16, 1.0

# Held from `require` until the pages are touched, where two threads must not both count on the same room.
lock = fork_waits_for()
# Each gives up memory that was only being kept for reuse.
releasers: list[Callable[[], None]] = []


def available() -> tuple[int, str]:
    """Bytes, and where they run out."""
    room, where = min([(1 << 62, "in 64-bit addresses"), *quotas.memory_headroom()])
    return max(room - _UNASKED, 0), where


class _Ledger:
    """Asking the system takes as long as a small run, so a recent answer serves for a share of the room."""

    taken, room, asked_at = 0, 0, 0.0


_ledger = _Ledger()


def require(nbytes: int, what: str) -> bool:
    """Raise unless there is room for `nbytes` more. True if they take a large share of it."""
    _ledger.taken += nbytes
    if _ledger.taken < _UNASKED or (
        _ledger.taken < _ledger.room // _SHARE and time.monotonic() < _ledger.asked_at + _TRUSTED_SECONDS
    ):
        return False
    room, where = available()
    if nbytes > room:
        for release in releasers:
            release()
        room, where = available()
    _ledger.taken, _ledger.room, _ledger.asked_at = 0, room - nbytes, time.monotonic()
    if nbytes > room:
        raise LimitError(f"{what} needs {nbytes:,} bytes, but {room:,} are available {where}")
    return nbytes > room // _SHARE


@contextmanager
def refusal_explained(nbytes: int, what: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise LimitError(f"{what} needs {nbytes:,} bytes, which the system refuses") from None


class Pages:
    """Fresh memory, on huge pages as far as it fills them. A page takes no room until it is touched."""

    def __init__(self, nbytes: int) -> None:
        self._map = pages.fresh(nbytes + HUGE_PAGE)
        self._address = address_of(np.frombuffer(self._map, np.uint8))
        self._next, self.left = -self._address % HUGE_PAGE, nbytes
        pages.prefer_huge(self._address + self._next, nbytes - nbytes % HUGE_PAGE)

    def take(self, nbytes: int) -> Array:
        """The next bytes. Their pages go back to the system with their last view."""
        start, length = self._next, round_up(nbytes, PAGE)
        # First, or after Ctrl-C two arrays could share pages, which the end of either would clear.
        self.left, self._next = self.left - length, start + length
        memory = np.frombuffer(self._map, np.uint8, nbytes, start)
        # An array calls back before it lets go of its base, so the pages are still mapped then.
        when_freed(memory, pages.discarder(self._address + start, length))
        return memory


class _Shared(threading.local):
    pages: Pages | None = None


_shared = _Shared()


def lasting(nbytes: int, what: str) -> Array:
    """Bytes for a weight. Weights lie one after another, so that all but the last fill their huge pages.

    Small pages are ten times as slow to get, and prefetching stops at the end of each.
    """
    require(nbytes, what)
    if _shared.pages is None or _shared.pages.left < nbytes:
        with refusal_explained(nbytes, what):
            _shared.pages = Pages(max(nbytes, _SHARED_BYTES))
    return _shared.pages.take(nbytes)
