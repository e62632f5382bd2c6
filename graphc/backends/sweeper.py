"""One sleeping thread that frees the memory that back ends keep for reuse, once it has lain idle."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from graphc.interrupts import uninterrupted
from graphc.system import forks

TRIFLE = 16 << 20  # so few bytes are not worth a thread to free them
_SECONDS = 5.0


class _Sweeper:
    """Its `rounds` are a clock that is free to read: users note there when they last needed something."""

    def __init__(self) -> None:
        self.rounds = 0
        self._reset()
        forks.in_child(self._reset)

    def _reset(self) -> None:
        self._chores: list[Callable[[], None]] = []

    def add(self, chore: Callable[[], None]) -> None:
        if chore not in self._chores:
            self._take_on(chore)

    @uninterrupted
    def _take_on(self, chore: Callable[[], None]) -> None:
        self._chores.append(chore)
        if self._chores[0] == chore:
            threading.Thread(target=self._live, name="graphc-sweeper", daemon=True).start()

    def is_stale(self, last_needed: int) -> bool:
        return last_needed < self.rounds - 1

    def sweep(self) -> None:
        self.rounds += 1
        for chore in self._chores:
            chore()

    def _live(self) -> None:
        while True:
            time.sleep(_SECONDS)
            self.sweep()


SWEEPER = _Sweeper()
