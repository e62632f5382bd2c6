"""How a compile's time and memory grow with the layers of a transformer, for inference and for training.

Kernels are compiled beforehand: LLVM's share does not grow, and would flatter the ratio.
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
from concurrent.futures import ProcessPoolExecutor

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


def _in_a_new_process(*arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_cost, *arguments).result()


def bench(options: argparse.Namespace) -> None:
    works = {
        "inference": max(4 * options.layers, 8),  # fewer would skip the disk cache, unlike the larger case
        "training": options.layers,
        "chain of ops": 500 * options.layers,
    }
    table = harness.table("From a model to its first result", "", "layers", "CPU seconds", "MiB")
    ratios = []
    for work, fewer in works.items():
        cases = [(work, layers, options.device) for layers in (fewer, _FACTOR * fewer)]
        peaks = [_in_a_new_process(*case, True) for case in cases]  # first, since it compiles the kernels
        rounds = [[_in_a_new_process(*case, False) for case in cases] for _ in range(options.runs)]
        costs = np.transpose([np.min(rounds, 0), peaks])
        for (_, layers, _), (seconds, memory) in zip(cases, costs):
            table.add_row(work, f"{layers:,}", f"{seconds:.2f}", f"{memory:.1f}")
        ratios.append(costs[1] / costs[0])
        table.add_row("", f"{_FACTOR} times", *(f"{ratio:.1f} times" for ratio in ratios[-1]))
    harness.console.print(table)
    if not np.max(ratios) <= _MOST:
        sys.exit(f"error: {_FACTOR} times the layers cost more than {_MOST} times as much")


def _with_a_cache_of_its_own(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as os.environ["GRAPHC_CACHE_DIR"]:
        bench(options)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--layers", type=harness.positive, default=10, help="of the smaller trained model")
    parser.add_argument("--runs", type=harness.positive, default=3, help="interleaved; the quickest counts")
    harness.start(_with_a_cache_of_its_own, parser)
