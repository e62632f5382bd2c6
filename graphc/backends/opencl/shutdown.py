"""Forks and exits, which a driver takes badly."""

from __future__ import annotations

import os
import threading

from graphc.errors import DeviceError
from graphc.locks import after_exit_handlers

_PATIENCE = 60  # seconds; a thread that is stuck in the driver does not come back to abort


class Process:
    first_user: int | None = None
    is_exiting = False
    locks: list[threading.RLock] = []  # noqa: RUF012


def claim_process() -> None:
    """A driver's threads and handles do not survive a fork: a child that used them would hang."""
    if Process.first_user != os.getpid():
        if Process.first_user is not None:
            raise DeviceError(
                "OpenCL does not work in a forked child of a process that has used it; "
                'start children with multiprocessing.get_context("spawn")'
            )
        Process.first_user = os.getpid()
        after_exit_handlers(_keep_other_threads_out)


def driver_lock() -> threading.RLock:
    """A lock to hold while in the driver. An exit takes them all, the oldest first.

    Python ends a daemon thread that returns from a library during the exit, and pyopencl then aborts.
    """
    Process.locks.append(threading.RLock())
    return Process.locks[-1]


def _keep_other_threads_out() -> None:
    if Process.first_user == os.getpid():
        Process.is_exiting = True
        for lock in Process.locks:
            lock.acquire(timeout=_PATIENCE)


def end_daemon_at_exit() -> None:
    """For a long run to call now and then, so that it does not hold the exit up."""
    if Process.is_exiting and threading.current_thread().daemon:
        raise SystemExit
