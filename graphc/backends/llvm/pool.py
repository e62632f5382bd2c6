"""The process's one thread pool. Workers spin in native code during and just after a run, and then sleep."""

from __future__ import annotations

import ctypes
import threading
from contextlib import suppress
from functools import cache

from graphc.backends.llvm import jit
from graphc.backends.llvm.entry import enters_llvm
from graphc.backends.llvm.host import this_host
from graphc.backends.llvm.stealing import CELL_BYTES, STATE_BYTES, worker
from graphc.backends.llvm.walker import walker
from graphc.interrupts import uninterrupted
from graphc.symbolic import round_up
from graphc.system import forks


class Pool:
    def __init__(self) -> None:
        self._libraries = walk, work = jit.load(walker(this_host())), jit.load(worker(this_host()))
        for library in self._libraries:
            library.keep_forever()
        address, integer = ctypes.c_void_p, ctypes.c_int64
        # ctypes releases the GIL around these.
        self.walk = ctypes.CFUNCTYPE(integer, address, address)(walk.address("walk"))
        self._work = ctypes.CFUNCTYPE(None, address, integer)(work.address("work"))
        self._memory = ctypes.create_string_buffer(STATE_BYTES + CELL_BYTES)
        self.state = round_up(ctypes.addressof(self._memory), CELL_BYTES)
        self._reset()
        forks.in_child(self._reset)

    def _reset(self) -> None:
        """A forked child has none of the parent's threads, nor its run in progress."""
        ctypes.memset(self.state, 0, STATE_BYTES)
        self._alarms: list[threading.Lock] = []
        self._lock = threading.Lock()

    def _live(self, alarm: threading.Lock, number: int) -> None:
        while alarm.acquire():
            self._work(self.state, number)

    @uninterrupted
    def _hire(self, workers: int) -> None:
        with self._lock:
            while len(self._alarms) < workers:
                self._alarms.append(threading.Lock())
                number = len(self._alarms)
                threading.Thread(
                    target=self._live, args=(self._alarms[-1], number), name=f"graphc-{number}", daemon=True
                ).start()

    def wake(self, threads: int) -> None:
        """Have `threads - 1` workers look for tasks. One that is about to sleep goes round once more."""
        if len(self._alarms) < threads - 1:
            self._hire(threads - 1)
        for alarm in self._alarms[: threads - 1]:
            if alarm.locked():
                with suppress(RuntimeError):  # another run got there first
                    alarm.release()


@enters_llvm
@cache
def the_pool() -> Pool:
    return Pool()
