"""Adam alone, on gradients that are already on the device, beside torch.optim.Adam(fused=True)."""

from __future__ import annotations

import argparse

import harness
import numpy as np
import torch
from harness import Contender
from train_torch import place_for

import graphc as gc

_BYTES_MOVED = 7 * 4  # for each value: parameter, gradient and two moments are read, and three are written


def bench(options: argparse.Namespace) -> None:
    generator = np.random.default_rng(0)
    # The weights start small, so that an error in the update shows against them.
    starts, gradients = (
        np.array_split(generator.standard_normal(options.values, np.float32) * scale, options.tensors)
        for scale in (1e-3, 1)
    )

    ours = [gc.Parameter(start) for start in starts]
    updates = gc.optim.Adam(ours).updates(grads=[gc.tensor(gradient) for gradient in gradients])
    program = gc.compile((), options.device, updates=updates, threads=options.threads)

    place = place_for(options)
    theirs = [torch.tensor(start, device=place, requires_grad=True) for start in starts]
    for parameter, gradient in zip(theirs, gradients):
        parameter.grad = torch.tensor(gradient, device=place)
    optimizer = torch.optim.Adam(theirs, fused=True)

    def their_step() -> None:
        optimizer.step()
        if place == "cuda":
            torch.cuda.synchronize()

    contenders = {
        "graphc": Contender(program, lambda _: np.concatenate([leaf.numpy() for leaf in ours])),
        f"PyTorch, fused, {place}": Contender(their_step, lambda _: torch.cat(theirs).detach().cpu().numpy()),
    }
    times = harness.race("Adam", contenders, options, 1e-10)
    board = harness.Scoreboard(f"Adam on {options.values:,} values in {options.tensors} tensors", "GB/s")
    board.add("", times, options.values * _BYTES_MOVED / 1e9)
    board.show()
    print(f"kernels: {program.stats.kernels}; temporaries: {program.peak_memory()} bytes")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=5, runs=20)
    parser.add_argument("--values", type=harness.positive, default=25_000_000, help="in all")
    parser.add_argument("--tensors", type=harness.positive, default=25, help="that they are split among")
    harness.start(bench, parser)
