"""Host memory that the device copies to and from directly, and what is put there."""

from __future__ import annotations

import weakref

import numpy as np

from graphc.backends.opencl.launcher import Block, Launcher
from graphc.backends.opencl.sizes import power_of_two
from graphc.ir.dtypes import Array

SMALL = 64 << 10  # bytes; such arrays travel together
_MAILBOX_BYTES = 1 << 20
_LENT_BYTES, _LOANS_OF_A_SIZE = 256 << 20, 4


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
        self.used, self.places = 0, list[tuple[int, int]]()
        if self._capacity < 2 * least + _MAILBOX_BYTES // 2:
            self._capacity, capacity = 0, 2 * least + _MAILBOX_BYTES
            self.host, self.whole = self._launcher.pinned(capacity), self._launcher.allocate(capacity)
            self._parts.clear()
            self._capacity = capacity

    def takes(self, nbytes: int) -> bool:
        return nbytes <= SMALL and self.used + SMALL <= self._capacity

    def take(self, nbytes: int) -> Block:
        """The next bytes, from `used` on. Room is rounded up, so that a new size seldom moves a part."""
        place = self.used, power_of_two(max(nbytes, self._alignment))
        self.used += place[1]
        self.places.append(place)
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
        room = power_of_two(nbytes)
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
