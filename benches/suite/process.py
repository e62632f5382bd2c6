"""A library's process, seen from outside. It is stopped between requests, so that no idle thread can spin."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from suite.peers import LIBRARIES

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUM_CPU_THREADS")
# What tuning guides get from another allocator: freed memory is used again, and lies on huge pages.
# Only peers get this; graphc runs as it does for a user.
_ALLOCATOR = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}:glibc.malloc.hugetlb=1"


class NoResult(Exception):
    def __init__(self, status: str, reason: str) -> None:
        self.status, self.reason = status, reason


class Process:
    """Started at the first request, and again after one that it did not survive."""

    def __init__(
        self,
        library: str,
        options: Namespace,
        environment: Mapping[str, str] = {},
        worker: str = "suite.worker",
        name: str | None = None,
    ) -> None:
        """`worker` is the module that it runs, and `name` that of its log."""
        self._library, self._options, self._worker = library, options, worker
        self._child: subprocess.Popen[bytes] | None = None
        folders = [str(Path(__file__).parents[2] / name) for name in ("benches", "examples")]
        paths = filter(None, [*folders, os.environ.get("PYTHONPATH")])
        self._environment = {
            **os.environ,
            **dict.fromkeys(_THREAD_COUNTS, str(options.threads)),
            **({} if library == "graphc" else {"GLIBC_TUNABLES": _ALLOCATOR}),
            "PYTHONPATH": os.pathsep.join(paths),
            "ORT_DISABLE_TELEMETRY": "1",
            **environment,
        }
        self.log = options.output / "logs" / f"{name or library}.txt"
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_bytes(b"")

    def _start(self) -> None:
        package = LIBRARIES[self._library].package
        if importlib.util.find_spec(package) is None:
            raise NoResult("missing", f"{package} is not installed")
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, self.log.open("ab") as log:
            # A group of its own takes in its compilers. The system ends a stopped group whose parent dies.
            self._child = subprocess.Popen(
                [sys.executable, "-m", self._worker, self._library, str(theirs.fileno())],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._connection.send(self._options)

    def _signal(self, number: int) -> None:
        if self._child:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, number)

    @property
    def is_started(self) -> bool:
        return self._child is not None

    def ask(self, *request: Any) -> Any:
        """Call a method of its `Worker`."""
        try:
            if not self.is_started:
                self._start()
            self._signal(signal.SIGCONT)
            self._connection.send(request)
            if not self._connection.poll(self._options.limit):
                self.close()
                raise NoResult("out of time", f"no answer in {self._options.limit:g} s")
            status, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise NoResult("failed", f"its process ended; see logs/{self.log.name}") from None
        self._signal(signal.SIGSTOP)
        if status != "ok":
            raise NoResult(status, answer)
        return answer

    def close(self) -> None:
        if self._child:
            self._signal(signal.SIGKILL)
            self._child.wait()
            self._connection.close()
            self._child = None
