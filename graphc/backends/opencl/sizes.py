"""A launch's sizes, as a template asks for them when it chooses what to call.

Every question is noted. Sizes that give the same answers get the same calls, so a new size seldom runs a
template's Python. The coarser the questions, the more sizes share their answers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import TypeAlias

from graphc.symbolic import Dim, Evaluator, Size, substitute

# A formula in the run's dims, and what is kept of its value.
Question: TypeAlias = tuple[Size, Callable[[int], int]]
_is_positive = (0).__lt__


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@cache
def _rounding(bits: int) -> Callable[[int], int]:
    return lambda size: size + -size % (1 << max(size.bit_length() - bits, 0))


class Sizes:
    def __init__(
        self,
        values: Evaluator | None = None,
        renamed: Mapping[Dim, Size] | None = None,
        settled: Collection[int] = (),
        asked: dict[Question, None] | None = None,
    ) -> None:
        """`renamed` gives those of the kernel's dims that are not the run's own."""
        self._values, self._renamed = values or Evaluator({}), renamed
        self._asked = {} if asked is None else asked
        self.settled = settled  # the slots that no launch writes, which may be read before the last has ended

    def in_run(self, size: Size) -> Size:
        return substitute(size, self._renamed) if self._renamed else size

    def _ask(self, size: Size, kept: Callable[[int], int]) -> int:
        if not isinstance(size, int):
            self._asked[size, kept] = None
        return kept(self._values(size))

    def __call__(self, size: Size) -> int:
        return self._ask(self.in_run(size), int)

    def is_zero(self, size: Size) -> bool:
        return not self._ask(self.in_run(size), bool)

    def exceeds(self, size: Size, limit: int) -> bool:
        return bool(self._ask(self.in_run(size) - limit, _is_positive))

    def about(self, size: Size, bits: int = 1) -> int:
        """A fixed size itself. Others are rounded up to their leading `bits`: by default, a power of two."""
        if isinstance(size, int):
            return size
        if bits > 1:
            return self._ask(self.in_run(size), _rounding(bits))
        return 1 << self._ask(2 * self.in_run(size) - 1, int.bit_length) >> 1
