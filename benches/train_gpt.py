"""One AdamW step of a GPT, beside its twins in PyTorch and JAX, whose losses must agree.

On the CPU: 4 layers of width 256 at 16 x 128 tokens, in float32. With --device opencl: GPT-2 small at
8 x 1,024 tokens, in bfloat16 over float32 weights.
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import gc as garbage
import itertools
import multiprocessing
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import harness
import numpy as np
from harness import Contender

import graphc as gc

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from gpt import GPT, Config

ADAMW: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
ON_CPU = {"layers": 4, "width": 256, "heads": 4, "vocabulary": 256, "batch": 16, "tokens": 128}
ON_GPU = {"layers": 12, "width": 768, "heads": 12, "vocabulary": 50257, "batch": 8, "tokens": 1024}
PEERS = {"torch": "PyTorch", "compiled": "torch.compile", "jax": "JAX"}
TOLERANCES = {"float32": 1e-8, "bfloat16": 1e-5}  # the losses' NMSE: 1 part in 10,000, and 1 in 300

Step = Callable[[Any, Any], float]


def new_model(options: argparse.Namespace) -> GPT:
    return GPT(Config(options.vocabulary, options.tokens, options.layers, options.width, options.heads))


def batches(options: argparse.Namespace) -> Iterator[tuple[Any, Any]]:
    """Fresh tokens, since a memorised batch has tiny gradients. They are skewed, so that the loss falls."""
    generator = np.random.default_rng(0)
    text = (generator.random((64, options.batch, options.tokens + 1)) ** 4 * options.vocabulary).astype(
        np.int64
    )
    return itertools.cycle([(rows[:, :-1].copy(), rows[:, 1:].copy()) for rows in text])


def compiled(model: GPT, options: argparse.Namespace) -> gc.Program:
    shape = (options.batch, options.tokens) if options.static else ("batch", "seq")
    loss = model.loss(gc.input("ids", shape, "int64"), gc.input("targets", shape, "int64"))
    if options.dtype == "bfloat16":
        loss = gc.autocast(loss)
    updates = gc.optim.AdamW(model.parameters(), **ADAMW).updates(loss)
    return gc.compile(loss, options.device, updates=updates, threads=options.threads)


def our_step(program: gc.Program) -> Step:
    return lambda ids, targets: float(program(ids=ids, targets=targets))


def peer_step(peer: str, options: argparse.Namespace) -> Step:
    model = new_model(options)
    weights = {name: leaf.numpy() for name, leaf in model.state_dict().items()}
    if peer == "jax":
        import train_jax

        return train_jax.training_step(weights, model.config, ADAMW, options)
    import train_torch

    return train_torch.training_step(weights, model.config, ADAMW, options, compiled=peer == "compiled")


def contender(step: Step, options: argparse.Namespace) -> Contender:
    losses: list[float] = []
    data = batches(options)
    return Contender(lambda: losses.append(step(*next(data))), lambda _: np.array(losses))


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _forget_the_peak() -> None:
    garbage.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _warm(name: str, options: argparse.Namespace) -> Callable[[], object]:
    step = peer_step(name, options) if name in PEERS else our_step(compiled(new_model(options), options))
    run = contender(step, options).run
    run()
    return run


def peak_resident(name: str, options: argparse.Namespace) -> int:
    """Run in a new process. A tiny model goes first, so that loading the framework does not count."""
    tiny = copy.copy(options)
    vars(tiny).update(layers=1, width=8, heads=1, vocabulary=8, batch=2, tokens=4)
    _warm(name, tiny)
    _forget_the_peak()
    before = _resident("VmRSS")
    run = _warm(name, options)
    _forget_the_peak()  # that of compiling
    for _ in range(3):
        run()
    return _resident("VmHWM") - before


def show_memory(options: argparse.Namespace) -> None:
    table = harness.table("peak memory", "", "resident MB, with weights and state")
    for name in ("graphc", *options.peers):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            table.add_row(
                PEERS.get(name, name), f"{process.submit(peak_resident, name, options).result() / 1e6:.0f}"
            )
    harness.console.print(table)


def bench(options: argparse.Namespace) -> None:
    on_cpu = options.device == "cpu"
    usual = (
        {"dtype": "float32", "peers": list(PEERS)} if on_cpu else {"dtype": "bfloat16", "peers": ["torch"]}
    )
    for name, value in (usual | (ON_CPU if on_cpu else ON_GPU)).items():
        if getattr(options, name) is None:
            setattr(options, name, value)
    if "jax" in options.peers and (not on_cpu or options.dtype != "float32"):
        sys.exit("error: the JAX peer runs on the CPU in float32; leave it out with --peers")

    model = new_model(options)
    program = compiled(model, options)
    steps = {"graphc": our_step(program)} | {PEERS[peer]: peer_step(peer, options) for peer in options.peers}
    contenders = {name: contender(step, options) for name, step in steps.items()}
    times = harness.race("step", contenders, options, TOLERANCES[options.dtype])

    sizes = f"{options.layers} layers of {options.width}, {options.batch} x {options.tokens} tokens"
    board = harness.Scoreboard(f"{sizes}, {options.dtype}", "tokens/s")
    board.add("", times, options.batch * options.tokens)
    board.show()
    dims = {} if options.static else {"batch": options.batch, "seq": options.tokens}
    state = 3 * 4 * sum(int(parameter.size) for parameter in model.parameters())
    print(f"kernels: {program.stats.kernels}")
    planned = int(program.peak_memory(dims))
    print(f"planned memory: {planned / 1e6:.0f} MB, and {state / 1e6:.0f} MB of weights and state")
    if options.profile:
        print(program.profile(dict(zip(("ids", "targets"), next(batches(options))))))
    if not on_cpu and {"torch", "compiled"} & set(options.peers):
        import train_torch

        print(train_torch.gpu_memory())
    if on_cpu and options.memory and sys.platform == "linux":
        show_memory(options)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=5, runs=10)
    for size in ON_CPU:
        parser.add_argument(
            f"--{size}", type=harness.positive, help=f"CPU {ON_CPU[size]}, GPU {ON_GPU[size]}"
        )
    parser.add_argument("--dtype", choices=TOLERANCES, help="CPU float32, GPU bfloat16")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="CPU all, GPU torch")
    parser.add_argument("--static", action="store_true", help="compile for one size, as the peers do")
    parser.add_argument("--profile", action="store_true", help="time each of graphc's kernels too")
    parser.add_argument(
        "--memory", action=argparse.BooleanOptionalAction, default=True, help="measure it on a Linux CPU"
    )
    harness.start(bench, parser)
