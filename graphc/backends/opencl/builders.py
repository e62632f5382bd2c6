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
_SCRIPT = """
import pickle, sys
sys.path[:] = sys.argv[2:]
from graphc.backends import open_device
open_device(sys.argv[1]).compiler.build(*pickle.load(sys.stdin.buffer))
"""


def builders_for(hardware: Hardware) -> int:
    """How many are worth starting. A frozen application has no interpreter to start."""
    if hardware.capability is None or not sys.executable or hasattr(sys, "frozen"):
        return 0
    return min(len(os.sched_getaffinity(0)) - 1, hardware.memory_bytes // _MEMORY_FOR_EACH, _MOST)


class Builders:
    def __init__(self, device_name: str, count: int) -> None:
        self._device_name = device_name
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
            self._free.put(number)

    def build(self, *arguments: object) -> None:
        """`Compiler.build`, in a new process."""
        with suppress(OSError):
            subprocess.run(
                [sys.executable, "-P", "-c", _SCRIPT, self._device_name, *map(str, sys.path)],
                input=pickle.dumps(arguments),
                capture_output=True,
                process_group=0,  # or Ctrl-C would leave all their work to this one, before it could stop
            )
