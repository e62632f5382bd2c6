"""Locks that a forked child finds free, though it has none of the threads that held them."""

from __future__ import annotations

import os
import threading


def fork_waits_for() -> threading.RLock:
    """A new lock. A fork takes the newest of these first, so a thread that nests them must too."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
