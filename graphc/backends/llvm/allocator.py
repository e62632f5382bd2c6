"""Memory for arenas and results. Fresh pages are slow, so allocations are reused for a while."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from graphc.backends import host_memory
from graphc.backends.llvm.template import LINE
from graphc.backends.sweeper import SWEEPER, TRIFLE
from graphc.ir.dtypes import Array, DType, uint8
from graphc.symbolic import round_up
from graphc.system.addresses import address_of
from graphc.system.pages import HUGE_PAGE, PAGE
from graphc.weak import watched

SMALL_RESULT = 1 << 20  # bytes; below this, NumPy's own allocation is the quicker
_WORTH_ALIGNING = 32 << 10


def small_result(shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
    # Vectors that straddle cache lines cost more than aligning does, except in the smallest arrays.
    if nbytes < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    host_memory.require(nbytes, "a result")
    memory = np.empty(nbytes + LINE, uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % LINE)


def lasting_result(shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
    if nbytes < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    return host_memory.lasting(nbytes, "a prepared weight").view(dtype).reshape(shape)


class Allocation:
    __slots__ = ("address", "buffer_type", "last_needed", "memory", "nbytes")

    def __init__(self, nbytes: int) -> None:
        if nbytes < HUGE_PAGE:
            whole = np.empty(nbytes + PAGE, np.uint8)
            self.memory = whole[-address_of(whole) % PAGE :][:nbytes]
        else:
            self.memory = host_memory.Pages(nbytes).take(nbytes)
        self.nbytes, self.address = nbytes, address_of(self.memory)
        self.buffer_type: Any = ctypes.c_char * nbytes
        self.last_needed: int | None = SWEEPER.rounds  # None if it has been lent since the last sweep

    @property
    def is_stale(self) -> bool:
        return self.last_needed is not None and SWEEPER.is_stale(self.last_needed)


def _rounded(nbytes: int) -> int:
    """Up by at most a sixteenth, so that a size that creeps up from run to run seldom needs new memory."""
    return round_up(nbytes, max(1 << nbytes.bit_length() >> 5, PAGE))


def _remove(idle: list[Allocation], allocation: Allocation) -> bool:
    """False if another thread has taken it."""
    try:
        idle.remove(allocation)
    except ValueError:
        return False
    return True


class Allocator:
    """Programs share arenas, since one lives only during a run. Concurrent runs each take their own."""

    def __init__(self) -> None:
        self.idle_arenas: list[Allocation] = []
        self.idle_results: list[Allocation] = []
        self._bytes_made = 0
        host_memory.releasers += self.idle_arenas.clear, self.idle_results.clear

    def arena(self, nbytes: int) -> Allocation | None:
        """An idle one that fits, if there is one. The caller puts it back in `idle_arenas`."""
        try:
            arena = self.idle_arenas.pop()
        except IndexError:
            return None
        if arena.nbytes < TRIFLE or arena.nbytes <= 4 * nbytes:
            arena.last_needed = SWEEPER.rounds
        elif arena.is_stale:  # small runs keep no large arena alive
            return None
        return arena if arena.nbytes >= nbytes else None

    def for_run(self, arena_bytes: int, result_bytes: Sequence[int], what: str) -> list[Allocation]:
        """An arena, and memory for each result. Raises `LimitError` unless there is room for all."""
        sizes = [_rounded(nbytes) for nbytes in (arena_bytes, *result_bytes)]
        found = [self.arena(arena_bytes), *map(self._take_idle, sizes[1:])]
        if missing := [at for at, allocation in enumerate(found) if allocation is None]:
            for at, allocation in zip(missing, self._new([sizes[at] for at in missing], what)):
                found[at] = allocation
        return found  # type: ignore[return-value]

    def maker(self, shape: tuple[int, ...], dtype: DType, nbytes: int) -> Callable[[], Array | None]:
        """Of such results, by a shorter way than `for_run`. It gives None where that is needed after all."""
        if nbytes < _WORTH_ALIGNING:
            return partial(np.empty, shape, dtype)
        if nbytes < SMALL_RESULT:
            return partial(small_result, shape, dtype, nbytes)
        return partial(self._idle_result, shape, dtype, _rounded(nbytes))

    def _idle_result(self, shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array | None:
        allocation = self._take_idle(nbytes)
        return self.lend(allocation, shape, dtype) if allocation else None

    def lend(self, allocation: Allocation, shape: tuple[int, ...], dtype: DType) -> Array:
        """When the last view of the result goes, so does its base, and its memory is idle again."""
        base, allocation.last_needed = allocation.buffer_type.from_address(allocation.address), None
        watched(base, self.idle_results.append, allocation)
        return np.ndarray(shape, dtype, base)

    def _take_idle(self, nbytes: int) -> Allocation | None:
        for allocation in self.idle_results[::-1]:
            if allocation.nbytes == nbytes and _remove(self.idle_results, allocation):
                return allocation
        return None

    def _new(self, sizes: Sequence[int], what: str) -> list[Allocation]:
        total = owed = sum(sizes)
        # The oldest idle results are freed, so that the process holds no more than it has ever used at once.
        with suppress(IndexError):
            while owed > 0:
                owed -= self.idle_results.pop(0).nbytes
        with host_memory.lock:
            is_large_share = host_memory.require(total, what)
            with host_memory.refusal_explained(total, what):
                allocations = [Allocation(nbytes) for nbytes in sizes]
            if is_large_share:  # pages count once they are touched, and another run may be about to ask
                for allocation in allocations:
                    allocation.memory[::PAGE] = 0
            self._bytes_made += total
            if self._bytes_made > TRIFLE:
                SWEEPER.add(self._sweep)
        return allocations

    def _sweep(self) -> None:
        for idle in (self.idle_arenas, self.idle_results):
            for allocation in idle.copy():
                if allocation.last_needed is None:
                    allocation.last_needed = SWEEPER.rounds - 1
                if allocation.is_stale:
                    _remove(idle, allocation)


ALLOCATOR = Allocator()
