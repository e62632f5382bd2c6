"""Building in other processes, since NVIDIA's driver builds one program at a time in each.

Whatever they have not begun, or fail at, this process builds.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, PriorityQueue
from typing import Any

from graphc.backends.opencl.hardware import Hardware
from graphc.system.quotas import usable_cores
from graphc.system.signals import DEAF_TO_CTRL_C

_MOST = 12
_MEMORY_FOR_EACH = 8 << 30  # its contexts take about an eighth of this, while it lasts
_JOBS_FOR_EACH = 2  # starting one takes about as long as building these
_START_SECONDS, _IDLE_SECONDS = 0.2, 1.0
_SCRIPT = """
import os, pickle, sys
sys.path[:] = sys.argv[2:]
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
from graphc.backends import open_device
compiler, answer = open_device(sys.argv[1]).compiler, None
while True:
    pickle.dump(answer, answers)
    answers.flush()
    answer = compiler.compile(*pickle.load(sys.stdin.buffer))[0]
"""


def build_processes_for(hardware: Hardware) -> int:
    """How many are worth starting. Where Python is embedded or frozen, its executable is the application."""
    is_python = os.path.basename(sys.executable or "").startswith("python") and not hasattr(sys, "frozen")
    if hardware.capability is None or not is_python:
        return 0
    return min(usable_cores() - 1, hardware.memory_bytes // _MEMORY_FOR_EACH, _MOST)


class BuildProcesses:
    def __init__(self, device_name: str, launcher_name: str, most: int) -> None:
        self._device_name, self._launcher_name, self._most = device_name, launcher_name, most
        self._jobs: PriorityQueue[tuple[int, int, Any, Future[bytes | None]]] = PriorityQueue()
        self._threads: list[threading.Thread] = []

    def expect(self, jobs: int) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        for number in range(min((jobs - 1) // _JOBS_FOR_EACH, self._most) - len(self._threads)):
            serve = partial(self._serve, number * _START_SECONDS)
            self._threads.append(threading.Thread(target=serve, name="graphc-builder", daemon=True))
            self._threads[-1].start()

    def offer(self, text: str, *arguments: object) -> Future[bytes | None]:
        """The binary that `Compiler.compile` gives, or None. Cancelling it takes the job back."""
        future: Future[bytes | None] = Future()
        if self._threads:
            self._jobs.put((-len(text), id(future), (text, *arguments), future))  # the longest first
        return future

    def _serve(self, delay: float) -> None:
        # The driver makes contexts one at a time, but shares its time among all who ask.
        time.sleep(delay)
        if delay and all(job[-1].cancelled() for job in list(self._jobs.queue)):
            return
        future = None
        try:
            with subprocess.Popen(
                [sys.executable, "-P", "-c", _SCRIPT, self._device_name, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                # A busy driver may refuse it this launcher, and another's binaries give wrong results here.
                env=os.environ | {"GRAPHC_OPENCL_LAUNCHER": self._launcher_name},
                **DEAF_TO_CTRL_C,  # it ends when its input does
            ) as process:
                assert process.stdin and process.stdout
                pickle.load(process.stdout)  # once it is ready
                with suppress(Empty):
                    while True:
                        _, _, arguments, future = self._jobs.get(timeout=_IDLE_SECONDS)
                        if future.set_running_or_notify_cancel():
                            pickle.dump(arguments, process.stdin)
                            process.stdin.flush()
                            future.set_result(pickle.load(process.stdout))
        except (OSError, EOFError, pickle.UnpicklingError):
            self._most = 0
            if future and not future.done():
                future.set_result(None)
