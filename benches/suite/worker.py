"""The process of one library. It answers requests, each of which names a piece of work and a form."""

from __future__ import annotations

import ctypes
import gc
import importlib
import sys
import time
import traceback
from argparse import Namespace
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import harness
import numpy as np
from numpy.typing import NDArray

from suite.peers import LIBRARIES, Forms, Unsupported
from suite.work import Work

_DIGEST = 65_537  # a prime, so that no shape's rows line up with it


class Prepared(NamedTuple):
    digest: NDArray[Any] | None
    to_program: float  # seconds from weights in memory
    to_result: float


def digest(result: Any) -> NDArray[Any]:
    """A short array that stands in for an output. Every value and every size counts towards it."""
    arrays = [np.asarray(part, np.float32) for part in (result if isinstance(result, list) else [result])]
    values = np.concatenate([array.ravel() for array in arrays])
    if values.size > _DIGEST:
        rows = np.pad(values, (0, -values.size % _DIGEST)).reshape(-1, _DIGEST)
        signs = np.random.default_rng(0).choice(np.float32([-1, 1]), len(rows))
        values = np.einsum("r,rc->c", signs, rows)  # not `@`, whose threads would spin
    return np.pad(values, (0, hash(tuple(array.shape for array in arrays)) % 1021))


class Worker:
    def __init__(self, module: Any, options: Namespace) -> None:
        self._module, self._options = module, options
        self._forms: Forms = {}
        self._contenders: dict[str, harness.Contender] = {}
        self._last_timed: str | None = None

    def forms(self, work: Work) -> list[str]:
        self._forms = self._forms or self._module.forms(work, self._options)
        return list(self._forms)

    def prepare(self, work: Work, form: str) -> Prepared:
        self.forms(work)
        begin = time.perf_counter()
        contender = self._contenders[form] = self._forms[form]()
        built = time.perf_counter()
        result = contender.run()
        end = time.perf_counter()
        for _ in range(self._options.warmups - 1):
            result = contender.run()
        output, self._last_timed = contender.read(result), form
        return Prepared(None if output is None else digest(output), built - begin, end - begin)

    def turn(self, work: Work, form: str) -> float:
        if form not in self._contenders:  # another form brought the last process down
            self.prepare(work, form)
        # Other processes are stopped, but the threads of another form in this one may still be spinning.
        on_cpu, switched, self._last_timed = self._options.device == "cpu", form != self._last_timed, form
        pause = harness.pause_on(self._options.device) if switched or not on_cpu else 0
        return harness.turn(self._contenders[form].run, pause)

    def finish(self, work: Work, form: str) -> dict[str, Any]:
        contender = self._contenders.pop(form, None)
        return contender.facts() if contender else {}

    def clear(self, work: Work) -> None:
        self._forms, self._contenders = {}, {}
        gc.collect()
        with suppress(AttributeError):  # glibc was told to keep what is freed
            ctypes.CDLL(None).malloc_trim(0)


def serve(library: str, connection: Connection) -> None:
    options = connection.recv()
    module = importlib.import_module(f"suite.peers.{LIBRARIES[library].module}")
    worker = Worker(module, options)
    with getattr(module, "around_everything", nullcontext)(), suppress(EOFError):
        while True:
            request, *arguments = connection.recv()
            try:
                connection.send(("ok", getattr(worker, request)(*arguments)))
            except Unsupported as reason:
                connection.send(("unsupported", str(reason)))
            except Exception as error:
                traceback.print_exc()
                connection.send(("failed", " ".join(f"{type(error).__name__}: {error}".split())[:200]))


if __name__ == "__main__":
    from suite import worker  # so that what is pickled names this module, and not __main__

    worker.serve(sys.argv[1], Connection(int(sys.argv[2])))
