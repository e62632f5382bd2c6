"""How a compile's time and memory grow with the graph.

First for unrolled loops, with an empty cache. Then for the layers of a transformer, whose kernels are
compiled beforehand: LLVM's share does not grow, and would flatter the ratio.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import secrets
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import harness
import numpy as np

import graphc as gc

_WIDTH, _FACTOR, _MOST = 16, 10, 12
# A new name in each process, which then finds its kernels on disk, but no whole compilation.
_BATCH = f"batch_{secrets.token_hex()}"


def _to_first_result(work: str, layers: int, device: str, warm_up: bool = False) -> None:
    x = y = gc.input("x", (_BATCH, "seq", _WIDTH))
    updates = {}
    if work == "chain of ops":
        for _ in range(layers):
            y = gc.tanh(y) + x
    else:
        model = gc.nn.Sequential(
            *(gc.nn.TransformerEncoderLayer(_WIDTH, 2, 32, 0.0, batch_first=True) for _ in range(layers))
        )
        y = model.train(work == "training")(x)
        if work == "training":
            y = (y * y).mean()
            updates = gc.optim.AdamW(model.parameters()).updates(y)
    # One more argument renumbers the others. So later graphs share its kernels, but none of its nodes.
    outputs = (gc.tensor(0.0), y) if warm_up else y
    gc.compile(outputs, device, updates=updates, threads=1)(x=np.ones((1, 3, _WIDTH)))


def _cost(work: str, layers: int, device: str, traced: bool) -> float:
    """CPU seconds, or MiB at the peak, beyond what the first compile in a process costs."""
    _to_first_result(work, 500 if work == "chain of ops" else 3, device, warm_up=True)
    start = time.process_time()
    if traced:
        tracemalloc.start()  # the resident size would hide a small compile in what the last one freed
    _to_first_result(work, layers, device)
    return tracemalloc.get_traced_memory()[1] / 2**20 if traced else time.process_time() - start


def _recurrent(x: gc.Tensor, w: gc.Tensor) -> gc.Tensor:
    h = gc.zeros(x.shape[1:])
    for row in range(int(x.shape[0])):
        h = gc.tanh(h @ w + x[row])
    return h


def _written(x: gc.Tensor, _: gc.Tensor) -> gc.Tensor:
    for row in range(1, int(x.shape[0])):
        x = x.at[row].set(gc.tanh(x[row - 1]))
    return x


_UNROLLED: dict[str, Callable[[gc.Tensor, gc.Tensor], object]] = {
    "recurrent steps": _recurrent,
    "their gradient": lambda x, w: gc.grad(_recurrent(x, w).sum(), [x, w]),
    "writes to rows": _written,
    "scaled outputs": lambda x, _: [x[0] * factor for factor in range(int(x.shape[0]))],
}


def _unrolled_cost(work: str, steps: int, device: str) -> tuple[str, float]:
    """The launches and kernels, and the CPU seconds to the first result with nothing cached."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(GRAPHC_CACHE_DIR=folder, POCL_CACHE_DIR=folder, CUDA_CACHE_PATH=folder)
        (gc.tensor(1.0) + 1).numpy(device=device)  # opening the device is not counted
        start, x = sum(os.times()[:4]), gc.input("x", (steps, 8, 64))
        program = gc.compile(_UNROLLED[work](x, gc.Parameter(np.eye(64, dtype="float32"))), device, threads=1)
        program(x=np.ones(x.shape))
        seconds = sum(os.times()[:4]) - start
        return program.explain().partition(" on ")[0], seconds


def _in_a_new_process(measure: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def _unrolled_loops(options: argparse.Namespace) -> list[float]:
    """Print the table, and give the ratios of the longest loops' costs to the shortest's."""
    table = harness.table("From an unrolled loop to its first result", "", "steps", "", "CPU seconds")
    counts, ratios = [options.steps * times for times in (1, _FACTOR // 2, _FACTOR)], []
    for work in _UNROLLED:
        costs = [_in_a_new_process(_unrolled_cost, work, steps, options.device) for steps in counts]
        for steps, (kernels, seconds) in zip(counts, costs):
            table.add_row(work, f"{steps:,}", kernels, f"{seconds:.2f}")
        ratios.append(costs[-1][1] / costs[0][1])
    harness.console.print(table)
    return ratios


def _layers(options: argparse.Namespace) -> list[float]:
    works = {
        "inference": max(4 * options.layers, 8),  # fewer would skip the disk cache, unlike the larger case
        "training": options.layers,
        "chain of ops": 500 * options.layers,
    }
    table = harness.table("From a model to its first result", "", "layers", "CPU seconds", "MiB")
    ratios = []
    for work, fewer in works.items():
        cases = [(work, layers, options.device) for layers in (fewer, _FACTOR * fewer)]
        peaks = [_in_a_new_process(_cost, *case, True) for case in cases]  # first, as it compiles the kernels
        rounds = [[_in_a_new_process(_cost, *case, False) for case in cases] for _ in range(options.runs)]
        costs = np.transpose([np.min(rounds, 0), peaks])
        for (_, layers, _), (seconds, memory) in zip(cases, costs):
            table.add_row(work, f"{layers:,}", f"{seconds:.2f}", f"{memory:.1f}")
        ratios.append(costs[1] / costs[0])
        table.add_row("", f"{_FACTOR} times", *(f"{ratio:.1f} times" for ratio in ratios[-1]))
    harness.console.print(table)
    return list(np.ravel(ratios))


def bench(options: argparse.Namespace) -> None:
    if not np.max(_unrolled_loops(options) + _layers(options)) <= _MOST:
        sys.exit(f"error: {_FACTOR} times the graph cost more than {_MOST} times as much")


def _with_a_cache_of_its_own(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as os.environ["GRAPHC_CACHE_DIR"]:
        bench(options)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--layers", type=harness.positive, default=10, help="of the smaller trained model")
    parser.add_argument("--steps", type=harness.positive, default=200, help="of the shortest unrolled loop")
    parser.add_argument("--runs", type=harness.positive, default=3, help="interleaved; the quickest counts")
    harness.start(_with_a_cache_of_its_own, parser)
