"""Resident memory over many training steps at changing sizes, and over many compiled and dropped programs.

Bounded caches fill during the first half, so the second half is what must stay flat.
"""

from __future__ import annotations

import argparse
import gc as collector
import resource
import sys
from collections.abc import Callable
from pathlib import Path

import harness
import numpy as np

import graphc as gc

_QUARTERS, _MOST_GROWTH = 4, 8  # MiB


def _resident() -> float:
    collector.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def _stepping(options: argparse.Namespace) -> Callable[[int], object]:
    model = gc.nn.Sequential(gc.nn.Linear(3, 4), gc.nn.ReLU(), gc.nn.Dropout(), gc.nn.Linear(4, 2))
    loss = (model(gc.input("x", ("batch", 3))) ** 2).mean()
    updates = gc.optim.Adam(model.parameters()).updates(loss)
    step, data = gc.compile(loss, options.device, updates=updates, threads=options.threads), np.ones((300, 3))
    return lambda turn: step(x=data[: 1 + turn % len(data)])


def _compiling(options: argparse.Namespace) -> Callable[[int], object]:
    def compile_and_run(turn: int) -> object:
        """Each has kernels and weights of its own."""
        y = gc.tanh(gc.input("x", ("batch", 64)) @ np.ones((64, 1000 + turn), "float32"))
        return gc.compile(y, options.device, threads=options.threads)(x=np.ones((2, 64)))

    return compile_and_run


def bench(options: argparse.Namespace) -> None:
    marks = (f"after {100 * (quarter + 1) // _QUARTERS}%" for quarter in range(_QUARTERS))
    table, growths = harness.table("Resident MiB", "", *marks), []
    for name, count, work in (("runs", options.runs, _stepping), ("programs", options.programs, _compiling)):
        once, sizes = work(options), []
        for turns in np.array_split(np.arange(count), _QUARTERS):
            for turn in turns:
                once(int(turn))
            sizes.append(_resident())
        table.add_row(f"{count:,} {name}", *(f"{size:.1f}" for size in sizes))
        growths.append(sizes[-1] - sizes[1])
    harness.console.print(table)
    if max(growths) > _MOST_GROWTH:
        sys.exit(f"error: memory grew by {max(growths):.1f} MiB in a second half")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--runs", type=harness.positive, default=100_000)
    parser.add_argument("--programs", type=harness.positive, default=1000)
    harness.start(bench, parser)
