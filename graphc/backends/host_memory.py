"""Fresh memory, and how much of it there is. Linux grants more than it has, and kills whoever uses it."""

from __future__ import annotations

import ctypes
import mmap
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from graphc.backends import cgroups
from graphc.errors import LimitError
from graphc.ir.dtypes import Array
from graphc.locks import fork_waits_for
from graphc.symbolic import round_up
from graphc.weak import when_freed

HUGE_PAGE = 2 << 20
_SHARED_BYTES = 32 * HUGE_PAGE
# For each version of control groups: the files of a group's limit and use, and its statistics' prefix.
_GROUP_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
_UNASKED = 32 << 20  # so many bytes may be taken without asking, and so are kept spare
_SHARE, _TRUSTED_SECONDS = 16, 1.0

# Unlike `mmap`'s, it does not raise: the system may have no huge pages, or the pages may be locked.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

# Held from `require` until the pages are touched, where two threads must not both count on the same room.
lock = fork_waits_for()
# Each gives up memory that was only being kept for reuse.
releasers: list[Callable[[], None]] = []


def _field(path: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name}:? +(\d+)", path.read_text(), re.MULTILINE)))


def _room_in_groups() -> Iterator[tuple[int, str]]:
    for version, group in cgroups.groups("memory"):
        limit_file, usage_file, prefix = _GROUP_FILES[version]
        with suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
            limit, used = (int((group / file).read_text()) for file in (limit_file, usage_file))
            cached = _field(group / "memory.stat", f"{prefix}(?:in)?active_file")
            yield limit - used + cached, f"under the control group's limit of {limit:,}"


def available() -> tuple[int, str]:
    """Bytes, and where they run out. Swap does not count, and files that are merely cached do."""
    rooms = [(1 << 62, "in 64-bit addresses")]
    with suppress(OSError):
        rooms.append((1024 * _field(cgroups.ROOT / "proc/meminfo", "MemAvailable"), "on this machine"))
        rooms += _room_in_groups()
    room, where = min(rooms)
    return max(room - _UNASKED, 0), where


class _Ledger:
    """Asking the system takes as long as a small run, so a recent answer serves for a share of the room."""

    taken, room, asked_at = 0, 0, 0.0


def require(nbytes: int, what: str) -> bool:
    """Raise unless there is room for `nbytes` more. True if they take a large share of it."""
    _Ledger.taken += nbytes
    if _Ledger.taken < _UNASKED or (
        _Ledger.taken < _Ledger.room // _SHARE and time.monotonic() < _Ledger.asked_at + _TRUSTED_SECONDS
    ):
        return False
    room, where = available()
    if nbytes > room:
        for release in releasers:
            release()
        room, where = available()
    _Ledger.taken, _Ledger.room, _Ledger.asked_at = 0, room - nbytes, time.monotonic()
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
        self._map = mmap.mmap(-1, nbytes + HUGE_PAGE, mmap.MAP_PRIVATE)
        self._address = np.frombuffer(self._map, np.uint8).ctypes.data
        self._next, self.left = -self._address % HUGE_PAGE, nbytes
        _madvise(self._address + self._next, nbytes - nbytes % HUGE_PAGE, mmap.MADV_HUGEPAGE)

    def take(self, nbytes: int) -> Array:
        """The next bytes. Their pages go back to the system with their last view."""
        start, length = self._next, round_up(nbytes, mmap.PAGESIZE)
        # First, or after Ctrl-C two arrays could share pages, which the end of either would clear.
        self.left, self._next = self.left - length, start + length
        memory = np.frombuffer(self._map, np.uint8, nbytes, start)
        # An array calls back before it lets go of its base, so the pages are still mapped then.
        when_freed(memory, _madvise, self._address + start, length, mmap.MADV_DONTNEED)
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
