"""Locks that a fork or the process's exit waits for, since neither keeps the threads that hold them."""

from __future__ import annotations

import atexit
import functools
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from graphc.system import forks

Value = TypeVar("Value")


def fork_waits_for() -> threading.RLock:
    """A new lock. A fork takes the newest of these first, so a thread that nests them must too."""
    lock = threading.RLock()
    forks.hold_during_fork(lock)
    return lock


class _ExitHook:
    """`atexit` calls its handlers and then drops them all, so `__del__` comes after the last has run."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action, self._is_exiting = action, False

    def __call__(self) -> None:
        self._is_exiting = True  # a child of `multiprocessing` drops its handlers without exiting

    def __del__(self) -> None:
        if self._is_exiting:
            self._action()


def after_exit_handlers(action: Callable[[], object]) -> None:
    atexit.register(_ExitHook(action))


def exit_waits_for(lock: threading.RLock) -> None:
    """The exiting thread takes `lock` for good, after any exit handler that may wait for another thread.

    A daemon thread that is inside a native library would crash when the library's globals are destroyed.
    """
    after_exit_handlers(lock.acquire)


class cached_property(functools.cached_property[Value]):
    """Without the one lock that Python 3.11 holds for all instances while a value is worked out."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
