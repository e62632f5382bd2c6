"""Finding the blocks that repeat back to back in a sequence, such as a model's layers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_LONGEST_BLOCK = 4000
_FEWEST_SAVED = 5  # to fold away fewer items would hide more than it tidies


class Repeat(NamedTuple):
    start: int
    length: int  # of one block
    times: int

    @property
    def saved(self) -> int:
        return self.length * (self.times - 1)


def _runs(flags: np.ndarray, shortest: int) -> list[tuple[int, int]]:
    """Where each long enough stretch of true flags starts and stops."""
    starts, stops = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).T
    long = stops - starts >= shortest
    return list(zip(starts[long].tolist(), stops[long].tolist()))


def find_repeats(items: Sequence[Hashable]) -> list[Repeat]:
    """Repeats that do not overlap, in order. Those that save the most have first choice."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(item, len(numbers)) for item in items])
    stretches = [
        (start, stop + length, length)
        for length in range(1, min(len(items) // 2, _LONGEST_BLOCK) + 1)
        for start, stop in _runs(codes[length:] == codes[:-length], max(length, _FEWEST_SAVED))
    ]
    free = np.ones(len(items), bool)
    found = []
    for start, stop, length in sorted(stretches, key=lambda s: -Repeat(0, s[2], (s[1] - s[0]) // s[2]).saved):
        for first, last in _runs(free[start:stop], 2 * length):
            repeat = Repeat(start + first, length, (last - first) // length)
            if repeat.saved >= _FEWEST_SAVED:
                free[repeat.start : repeat.start + length * repeat.times] = False
                found.append(repeat)
    return sorted(found)
