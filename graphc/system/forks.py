"""Hooks around a fork. The child has only the thread that forked. Windows has no forks."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable


def in_child(action: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def hold_during_fork(lock: threading.RLock) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
