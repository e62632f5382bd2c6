"""Square float32 products against NumPy's BLAS: with a weight on the right, and with two inputs."""

from __future__ import annotations

import argparse
from functools import partial

import harness
import numpy as np
from harness import Contender
from threadpoolctl import threadpool_info

import graphc as gc


def _contenders(size: int, options: argparse.Namespace) -> dict[str, Contender]:
    a, b = np.random.default_rng(size).standard_normal((2, size, size), np.float32)
    left, right = gc.input("a", ("rows", size)), gc.input("b", (size, size))
    with_weight, with_inputs = (
        gc.compile(left @ other, options.device, threads=options.threads) for other in (gc.tensor(b), right)
    )
    a_there, b_there = (gc.tensor(array).realize(device=options.device) for array in (a, b))
    return {
        "NumPy": Contender(partial(np.matmul, a, b)),
        "graphc, a weight": Contender(partial(with_weight.realize, a=a_there), np.asarray),
        "graphc, two inputs": Contender(partial(with_inputs.realize, a=a_there, b=b_there), np.asarray),
    }


def bench(options: argparse.Namespace) -> None:
    for pool in threadpool_info():
        if pool["user_api"] == "blas":
            print(
                f"NumPy's BLAS: {pool['internal_api']} {pool['version']}, {pool.get('architecture')} kernels"
            )
    board = harness.Scoreboard("matmul, float32", "GFLOP/s")
    for size in options.sizes:
        case = f"{size} x {size} x {size}"
        times = harness.race(case, _contenders(size, options), options, gc.testing.tolerance("float32"))
        board.add(case, times, 2 * size**3 / 1e9)
    board.show()


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=3, runs=10)
    parser.add_argument(
        "--sizes", type=harness.positive, nargs="+", default=[512, 1024, 2048, 4096], help="the sides"
    )
    harness.start(bench, parser)
