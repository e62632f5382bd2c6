"""The chain's compile, cold and cached, against torch.compile's first call. Each gets a fresh process."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import harness
import vit

import graphc as gc

_CACHES = (
    "GRAPHC_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "POCL_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


class Start(NamedTuple):
    """Seconds from a model with its weights in memory; they include building or tracing the graph."""

    to_program: float | None
    to_result: float
    next_call: float
    result: object
    compilations: int | None = None
    new_size_compiled: bool = False


def _graphc(options: argparse.Namespace) -> Start:
    model, x = vit.chain(options), vit.sequence(options)
    begin = time.perf_counter()
    program = vit.compiled(model, options)
    callable_at = time.perf_counter()
    result = program(x=x)
    first = time.perf_counter()
    program(x=x)
    second = time.perf_counter()

    def compiled_so_far() -> tuple[int, set[Path]]:
        return program.stats.compilations, set(Path(os.environ["GRAPHC_CACHE_DIR"]).rglob("*"))

    before = compiled_so_far()
    for tokens in (1, options.tokens // 3):
        program(x=x[:, :tokens])
    changed = compiled_so_far() != before
    return Start(callable_at - begin, first - begin, second - first, result, before[0], changed)


def _torch(options: argparse.Namespace) -> Start:
    import torch
    import vit_peers

    module, x = vit_peers.twin(vit.chain(options), vit.sequence(options), options)
    with torch.inference_mode():
        begin = time.perf_counter()
        forward = torch.compile(module)
        result = vit_peers.as_array(forward(x))
        first = time.perf_counter()
        vit_peers.as_array(forward(x))
        return Start(None, first - begin, time.perf_counter() - first, result)


def bench(options: argparse.Namespace) -> None:
    stages = {"graphc, cold": _graphc, "graphc, cached": _graphc}
    if not options.alone:
        stages["torch.compile, cold"] = _torch
    starts = {}
    with tempfile.TemporaryDirectory() as folder, harness.progress() as bar:
        os.environ.update({name: os.path.join(folder, name.lower()) for name in _CACHES})
        task = bar.add_task("", total=len(stages))
        for name, stage in stages.items():
            bar.update(task, description=name, completed=len(starts), refresh=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                starts[name] = process.submit(stage, options).result()
    tolerance = gc.testing.tolerance(options.dtype, whole_model=True)
    harness.check({name: start.result for name, start in starts.items()}, tolerance)

    title = f"{options.blocks} blocks, {options.tokens} tokens, {options.dtype}; seconds"
    table = harness.table(title, "", "to a program", "to a result", "next call", "compilations")
    for name, start in starts.items():
        seconds = ("" if value is None else f"{value:.3f}" for value in start[:3])
        table.add_row(name, *seconds, "" if start.compilations is None else str(start.compilations))
    harness.console.print(table)
    cold, cached, *peers = starts.values()
    for peer in peers:
        shares = (f"{seconds / peer.to_result:.3f}" for seconds in (cold.to_program, cold.to_result))
        print(
            "cold, as a share of torch.compile's first call: {} to a program, {} to a result".format(*shares)
        )
    if cached.compilations:
        sys.exit("error: the second process compiled, though the cache was full")
    if cold.new_size_compiled or cached.new_size_compiled:
        sys.exit("error: a new size compiled")
    print("two new sizes compiled nothing")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    vit.add_options(parser, tokens=1024)
    parser.add_argument("--alone", action="store_true", help="leave torch.compile out")
    harness.start(bench, parser)
