"""Answering Python's questions about dims from an example's sizes, and noting what the answers assume."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from graphc.locks import fork_waits_for
from graphc.symbolic.evaluation import Evaluator
from graphc.symbolic.polynomial import EXAMPLE, Dim, Size, variables
from graphc.symbolic.requirements import Fact

_lock = fork_waits_for()
_open: list[Example] = []
_NOT_USERS = {"graphc", *sys.stdlib_module_names}


class Example:
    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._sizes = Evaluator(dict(sizes))
        self.facts: dict[Fact, str] = {}  # each with the place that asked

    def knows(self, size: Size) -> bool:
        return all(str(variable) in self._sizes.values for variable in variables(size))

    def _assume(self, fact: Fact) -> None:
        frame: Any = sys._getframe()
        while frame.f_back and not _is_users(frame):
            frame = frame.f_back
        self.facts.setdefault(fact, f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def value(self, size: Size) -> int:
        self._assume((size, "==", value := self._sizes(size)))
        return value

    def is_nonnegative(self, size: Size) -> bool:
        answer = self._sizes(size) >= 0
        self._assume((0, "<=", size if answer else -size - 1))
        return answer

    def are_equal(self, left: Size, right: Size) -> bool:
        answer = self._sizes(left - right) == 0
        self._assume((left, "==", right) if answer else (1, "<=", abs(left - right)))
        return answer


def _is_users(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_USERS


def equal_in_example(left: Size, right: Size) -> bool:
    """`==` of the formulas; or under `assuming`, of their values."""
    example, difference = EXAMPLE.get(), left - right
    if isinstance(difference, Dim) and example and example.knows(difference):
        return example.are_equal(left, right)
    return difference == 0


def _equal(size: Dim, other: object) -> Any:
    if EXAMPLE.get() and isinstance(other, Dim | Integral) and _is_users(sys._getframe(1)):
        return equal_in_example(size, other if isinstance(other, Dim) else int(other))
    return NotImplemented


@contextmanager
def assuming(example: Example) -> Iterator[None]:
    """Dims are compared at every step of a compile, so only in here do they have an `==` of their own."""
    token = EXAMPLE.set(example)
    try:
        with _lock:
            _open.append(example)
            Dim.__eq__ = _equal  # type: ignore[assignment]
        yield
    finally:
        EXAMPLE.reset(token)
        with _lock:
            _open.remove(example)
            if not _open:
                del Dim.__eq__
