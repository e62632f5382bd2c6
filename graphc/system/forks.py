"""Hooks around a fork. The child has only the thread that forked."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


def in_child(action: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=action)


def hold_during_fork(lock: threading.RLock) -> None:
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
