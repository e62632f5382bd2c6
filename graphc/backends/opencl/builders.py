"""Building in other processes, since NVIDIA's driver builds one program at a time in each.

Such a process only fills the disk cache. Whatever it fails to leave there, its parent builds.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import PriorityQueue

from graphc.backends.opencl.hardware import Hardware

_MOST = 8
_MEMORY_FOR_EACH = 4 << 30  # its context takes about an eighth of this, while it lasts
_PATIENCE = 180  # seconds; Ctrl-C does not reach it, so one that hung would hold its parent for ever
_SCRIPT = """
import pickle, sys
sys.path[:] = sys.argv[2:]
from graphc.backends import open_device
open_device(sys.argv[1]).compiler.build(*pickle.load(sys.stdin.buffer))
"""


def builders_for(hardware: Hardware) -> int:
    """How many are worth starting. Where Python is embedded or frozen, its executable is the application."""
    is_python = os.path.basename(sys.executable or "").startswith("python") and not hasattr(sys, "frozen")
    if hardware.capability is None or not is_python:
        return 0
    return min(len(os.sched_getaffinity(0)) - 1, hardware.memory_bytes // _MEMORY_FOR_EACH, _MOST)


class Builders:
    def __init__(self, device_name: str, count: int) -> None:
        self._device_name, self._dismissed = device_name, False
        self._free: PriorityQueue[int] = PriorityQueue()
        for number in range(count + 1):  # 0 is this process
            self._free.put(number)

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Wait for a place to build. It is another process only if this one is building already."""
        number = self._free.get()
        try:
            yield number > 0
        finally:
            if number == 0 or not self._dismissed:
                self._free.put(number)

    def dismiss(self) -> None:
        """For when one has left nothing: the cache is off or read-only, or it cannot open the device."""
        self._dismissed = True

    def build(self, *arguments: object) -> None:
        """`Compiler.build`, in a new process."""
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(
                [sys.executable, "-P", "-c", _SCRIPT, self._device_name, *map(str, sys.path)],
                input=pickle.dumps(arguments),
                capture_output=True,
                timeout=_PATIENCE,
                process_group=0,  # or Ctrl-C would leave all their work to this one, before it could stop
            )
