"""Fresh memory, and how much of it there is. Linux grants more than it has, and kills whoever uses it."""

from __future__ import annotations

import mmap
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import finalize

import numpy as np

from graphc.errors import LimitError
from graphc.ir.dtypes import Array
from graphc.symbolic import round_up

HUGE_PAGE = 2 << 20
_SHARED_BYTES = 32 * HUGE_PAGE
_ROOT = Path("/")
# For each version of control groups: its line in /proc/self/cgroup, its mount, and the files of a group.
_GROUPS = (
    (r"^0::/(.*)", "sys/fs/cgroup", "memory.max", "memory.current", ""),
    (r":memory:/(.*)", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_UNASKED = 32 << 20  # so many bytes may be taken without asking, and so are kept spare
_SHARE, _TRUSTED_SECONDS = 16, 1.0

# Each gives up memory that was only being kept for reuse.
releasers: list[Callable[[], None]] = []


def _field(path: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name}:? +(\d+)", path.read_text(), re.MULTILINE)))


def _room_in_groups() -> Iterator[tuple[int, str]]:
    for line, mount, limit_file, usage_file, prefix in _GROUPS:
        for name in re.findall(line, (_ROOT / "proc/self/cgroup").read_text(), re.MULTILINE):
            for group in (_ROOT / mount / part for part in (Path(name), *Path(name).parents)):
                with suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
                    limit, used = (int((group / file).read_text()) for file in (limit_file, usage_file))
                    cached = _field(group / "memory.stat", f"{prefix}(?:in)?active_file")
                    yield limit - used + cached, f"under the control group's limit of {limit:,}"


def available() -> tuple[int, str]:
    """Bytes, and where they run out. Swap does not count, and files that are merely cached do."""
    rooms = [(1 << 62, "in 64-bit addresses")]
    with suppress(OSError):
        rooms.append((1024 * _field(_ROOT / "proc/meminfo", "MemAvailable"), "on this machine"))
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
        self._next, self.left = -np.frombuffer(self._map, np.uint8).ctypes.data % HUGE_PAGE, nbytes
        self._advise(mmap.MADV_HUGEPAGE, self._next, nbytes - nbytes % HUGE_PAGE)

    def take(self, nbytes: int) -> Array:
        """The next bytes. Their pages go back to the system with their last view."""
        start, length = self._next, round_up(nbytes, mmap.PAGESIZE)
        # First, or after Ctrl-C two arrays could share pages, which the end of either would clear.
        self.left, self._next = self.left - length, start + length
        memory = np.frombuffer(self._map, np.uint8, nbytes, start)
        finalize(memory, self._advise, mmap.MADV_DONTNEED, start, length).atexit = False
        return memory

    def _advise(self, advice: int, start: int, nbytes: int) -> None:
        with suppress(OSError):  # the system may have no huge pages, or the process may have locked its own
            self._map.madvise(advice, start, nbytes)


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
