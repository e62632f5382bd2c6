"""The process's one thread pool. Workers spin in native code during and just after a run, and then sleep."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache, partial

from graphc.backends.llvm import jit
from graphc.backends.llvm.entry import enters_llvm
from graphc.backends.llvm.host import this_host
from graphc.backends.llvm.repeats import repeater
from graphc.backends.llvm.stealing import CELL_BYTES, STATE_BYTES, worker
from graphc.backends.llvm.walker import walker
from graphc.interrupts import uninterrupted
from graphc.symbolic import round_up
from graphc.system import forks
from graphc.system.cpython import Method


class Pool:
    def __init__(self) -> None:
        functions = walker(this_host()), worker(this_host()), repeater()
        self._libraries = walk, work, repeat = list(map(jit.load, functions))
        for library in self._libraries:
            library.keep_forever()
        address, integer = ctypes.c_void_p, ctypes.c_int64
        # ctypes releases the GIL around these.
        self.walk = ctypes.CFUNCTYPE(integer, address, address)(walk.address("walk"))
        self.walk_address, self._repeat = walk.address("walk"), Method(b"repeat", repeat.address("repeat"))
        self._work = ctypes.CFUNCTYPE(None, address, integer)(work.address("work"))
        self._memory = ctypes.create_string_buffer(STATE_BYTES + CELL_BYTES)
        self.state = round_up(ctypes.addressof(self._memory), CELL_BYTES)
        self._reset()
        forks.in_child(self._reset)

    def _reset(self) -> None:
        """A forked child has none of the parent's threads, nor its run in progress."""
        ctypes.memset(self.state, 0, STATE_BYTES)
        self._wakeups: list[threading.Lock] = []
        self._lock = threading.Lock()

    def _worker_loop(self, wakeup: threading.Lock, number: int) -> None:
        while wakeup.acquire():
            self._work(self.state, number)

    @uninterrupted
    def _start_workers(self, workers: int) -> None:
        with self._lock:
            while len(self._wakeups) < workers:
                self._wakeups.append(threading.Lock())
                number = len(self._wakeups)
                threading.Thread(
                    target=self._worker_loop,
                    args=(self._wakeups[-1], number),
                    name=f"graphc-{number}",
                    daemon=True,
                ).start()

    def repeater_for(self, threads: int) -> Callable[..., bool]:
        return self._repeat.bound_to(partial(self.wake, threads))

    def wake(self, threads: int) -> None:
        """Have `threads - 1` workers look for tasks. One that is about to sleep goes round once more."""
        if len(self._wakeups) < threads - 1:
            self._start_workers(threads - 1)
        for wakeup in self._wakeups[: threads - 1]:
            if wakeup.locked():
                try:  # noqa: SIM105 (quicker)
                    wakeup.release()
                except RuntimeError:  # another run got there first
                    pass


@enters_llvm
@cache
def the_pool() -> Pool:
    return Pool()
