"""The C functions that generated code calls in order to wait and to tell the time."""

from __future__ import annotations

from typing import NamedTuple


class Clock(NamedTuple):
    """`function(*arguments, address)` writes 64-bit integers there, which together are the time."""

    function: str
    arguments: tuple[int, ...]  # C ints
    nanoseconds: tuple[int, ...]  # the unit of each integer


YIELD = "sched_yield"  # lets another thread have the core; it takes no arguments
# CLOCK_MONOTONIC_COARSE, which is read without a system call or a hardware timer.
CLOCK = Clock("clock_gettime", (6,), (10**9, 1))
