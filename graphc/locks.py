"""Locks that a forked child finds free, though it has none of the threads that held them."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

Value = TypeVar("Value")


def fork_waits_for() -> threading.RLock:
    """A new lock. A fork takes the newest of these first, so a thread that nests them must too."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class cached_property(functools.cached_property[Value]):
    """Without the one lock that Python 3.11 holds for all instances while a value is worked out."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
