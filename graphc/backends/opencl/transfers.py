"""Host memory that the device copies to and from directly, and what is put there."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from queue import SimpleQueue

import numpy as np

from graphc.backends.opencl.launcher import Block, Launcher
from graphc.ir.dtypes import Array

SMALL = 64 << 10  # bytes; such arrays travel together
_MAILBOX_BYTES = 1 << 20
_LENT_BYTES, _LOANS_OF_A_SIZE = 256 << 20, 4
_PIECE_BYTES, _COPIERS = 1 << 20, 4


def bytes_of(array: Array) -> Array:
    return array.ravel().view(np.uint8)


class Mailbox:
    """A run's small arrays side by side, on the host and on the device, so that one copy moves them all."""

    def __init__(self, launcher: Launcher, alignment: int) -> None:
        self._launcher, self._alignment = launcher, alignment
        self._capacity = self.used = 0
        self._parts: dict[tuple[int, int], Block] = {}

    def start(self, least: int) -> None:
        """Empty it. The first `least` bytes that are asked for will find room."""
        self.used = 0
        if self._capacity < 2 * least + _MAILBOX_BYTES // 2:
            self._capacity, capacity = 0, 2 * least + _MAILBOX_BYTES
            self.host, self.whole = self._launcher.pinned(capacity), self._launcher.allocate(capacity)
            self._parts.clear()
            self._capacity = capacity

    def takes(self, nbytes: int) -> bool:
        return nbytes <= SMALL and self.used + SMALL <= self._capacity

    def take(self, nbytes: int) -> Block:
        """The next bytes, from `used` on. Room is rounded up, so that a new size seldom moves a part."""
        place = self.used, 1 << (max(nbytes, self._alignment) - 1).bit_length()
        self.used += place[1]
        return self._parts.get(place) or self._parts.setdefault(
            place, self._launcher.part(self.whole, *place)
        )


class Loans:
    """Results arrive in pinned memory that becomes the user's array: a copy would take five times as long."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._by_size: dict[int, list[tuple[Array, weakref.ref[Array]]]] = {}

    def lend(self, nbytes: int) -> Array | None:
        """None, where the user keeps so many results that they should be in ordinary memory."""
        room = 1 << (nbytes - 1).bit_length()
        loans = self._by_size.setdefault(room, [])
        at = next((at for at, (_, user) in enumerate(loans) if user() is None), len(loans))
        if at == len(loans):
            lent = sum(size * len(own) for size, own in self._by_size.items())
            if at == _LOANS_OF_A_SIZE or lent + room > _LENT_BYTES:
                return None
        memory = loans[at][0] if at < len(loans) else self._launcher.pinned(room)
        loan = np.frombuffer(memory.data, np.uint8, nbytes)  # every view of this keeps it alive
        loans[at : at + 1] = [(memory, weakref.ref(loan))]
        return loan

    def free_idle(self) -> None:
        for loans in self._by_size.values():
            loans[:] = [loan for loan in loans if loan[1]() is not None]


class Copiers:
    """Threads that copy a large array: one alone gives a fifth of what the bus takes."""

    def __init__(self) -> None:
        self._pieces: SimpleQueue[tuple[Array, Array, slice, SimpleQueue[slice]]] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def _work(self) -> None:
        while True:
            self._copy(*self._pieces.get())

    @staticmethod
    def _copy(target: Array, source: Array, piece: slice, done: SimpleQueue[slice]) -> None:
        target[piece] = source[piece]
        done.put(piece)

    def copy(self, target: Array, source: Array) -> Iterator[slice]:
        """Gives each piece of the bytes once it has arrived."""
        count = min(len(source) // _PIECE_BYTES, 2 * _COPIERS)
        if count < 2:
            target[:] = source
            yield slice(0, len(source))
            return
        while len(self._threads) < _COPIERS:
            self._threads.append(threading.Thread(target=self._work, name="graphc-copier", daemon=True))
            self._threads[-1].start()
        done, length = SimpleQueue[slice](), -(-len(source) // count // 4096) * 4096
        starts = range(0, len(source), length)
        for start in starts:
            self._pieces.put((target, source, slice(start, start + length), done))
        for _ in starts:
            yield done.get()
