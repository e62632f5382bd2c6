"""A chain of ten elementwise ops, which graphc fuses into one pass, against NumPy."""

from __future__ import annotations

import argparse
from functools import partial
from types import ModuleType
from typing import Any

import harness
import numpy as np
from harness import Contender

import graphc as gc


def ten_ops(library: ModuleType, x: Any, y: Any) -> Any:
    """One expression, so that NumPy reuses its temporaries where it can."""
    return library.maximum(library.tanh(library.sqrt(abs(x * y + 0.5)) - x) * 1.5 + y, 0.0) / 3.0


def bench(options: argparse.Namespace) -> None:
    x, y = np.random.default_rng(0).standard_normal((2, options.values), np.float32)
    graph = ten_ops(gc, gc.input("x", ("n",)), gc.input("y", ("n",)))
    program = gc.compile(graph, options.device, threads=options.threads)
    x_there, y_there = (gc.tensor(array).realize(device=options.device) for array in (x, y))
    contenders = {
        "NumPy (it uses one thread)": Contender(partial(ten_ops, np, x, y)),
        "graphc": Contender(partial(program.realize, x=x_there, y=y_there), np.asarray),
    }
    board = harness.Scoreboard(f"ten elementwise ops on {options.values:,} float32 values", "GB/s")
    times = harness.race("elementwise", contenders, options, gc.testing.tolerance("float32"))
    board.add("", times, 3 * x.nbytes / 1e9)  # two inputs and one result
    board.show()
    print(f"kernels: {program.stats.kernels}")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=3, runs=10)
    parser.add_argument("--values", type=harness.positive, default=2**24, help="in each input")
    harness.start(bench, parser)
