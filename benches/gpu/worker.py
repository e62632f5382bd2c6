"""The process of one side. It answers the requests of gpu_models.py, each of which names a row."""

from __future__ import annotations

import faulthandler
import statistics
import sys
import time
import timeit
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from gpu import with_graphc
from gpu.rows import Row
from graphc.backends import open_device


def _seconds(run: Callable[[], object]) -> float:
    return timeit.timeit(run, setup="gc.enable()", number=1)


class Worker:
    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._runs: dict[Row, Callable[[], object]] = {}

    def turn(self, row: Row) -> list[float]:
        """The seconds of each of some back-to-back runs, after one that wakes the process and the GPU."""
        run = self._runs[row]
        run()
        samples, end = [], time.perf_counter() + row.turn_seconds
        while True:
            begin = time.perf_counter()
            run()
            samples.append(time.perf_counter() - begin)
            if begin >= end:
                return samples


class Peer(Worker):
    def __init__(self, options: Namespace, compiled: bool) -> None:
        super().__init__(options)
        self._compiled = compiled

    def prepare(self, row: Row) -> Any:
        """The outputs to check."""
        from gpu import with_torch

        contender = with_torch.build(row, self._compiled, self._options.autotune)
        self._runs[row] = contender.run
        return contender.read(contender.run())


class Ours(Worker):
    """Its rows share one model."""

    def __init__(self, options: Namespace) -> None:
        super().__init__(options)
        self._cases: dict[Row, with_graphc.Case] = {}

    def compile(self, row: Row) -> tuple[float, float]:
        """The seconds from the weights to a program, and of its first call, which uploads them."""
        self._model = with_graphc.MODELS[row.model](row)
        open_device(self._options.device)
        compiling = _seconds(partial(self._model.compile, self._options.device))
        case = self._cases[row] = self._model.case(row)
        return compiling, _seconds(partial(case.program, case.inputs) if row.decoded else case.run)

    def prepare(self, row: Row) -> Any:
        """The outputs to check."""
        case = self._cases[row] = self._cases.get(row) or self._model.case(row)
        self._runs[row] = case.run
        return case.outputs()

    def new_size_cost(self, row: Row) -> float | None:
        """The first call at a size, over the calls that follow at the same size."""
        case, ratios = self._cases[row], []
        for inputs in case.new_sizes:
            first, *repeats = (_seconds(partial(case.program, **inputs)) for _ in range(6))
            ratios.append(first / statistics.median(repeats))
        return statistics.median(ratios) if ratios else None

    def profile(self, row: Row) -> str:
        case = self._cases[row]
        return str(case.program.profile(case.inputs))


def serve(side: str, connection: Connection) -> None:
    faulthandler.enable()
    options = connection.recv()
    worker = Ours(options) if side == "graphc" else Peer(options, compiled=side == "torch.compile")
    with suppress(EOFError):
        while True:
            request, row = connection.recv()
            try:
                connection.send(("ok", getattr(worker, request)(row)))
            except Exception:
                connection.send(("failed", traceback.format_exc()))


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
