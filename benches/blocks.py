"""A few layers of many kinds of model, against eager PyTorch and ONNX Runtime.

Single ops do not show what fusion and layouts cost. With --train, each side takes the weights' gradients.
"""

from __future__ import annotations

import argparse
import copy
import statistics
from typing import Any

import harness
import op_sweep
import torch
from block_models import BLOCKS
from harness import Contender

import graphc as gc

_TOLERANCE, _GRADIENT_TOLERANCE = 1e-9, 1e-4  # a ReLU or a maximum may fall the other way


def for_inference(module: Any, x: Any, dynamic: tuple[int, ...], threads: int) -> dict[str, Contender]:
    module, array = module.eval().requires_grad_(False), x.numpy()
    (result,) = gc.from_torch(
        module, {"x": x}, dynamic={"x": {at: f"n{at}" for at in dynamic}}
    ).outputs.values()
    program = gc.compile(result, threads=threads)
    session = op_sweep.exported(module, {"x": array}, threads)
    return {
        "graphc": Contender(lambda: program(array)),
        "PyTorch": Contender(lambda: module(x), torch.Tensor.numpy),
        "ONNX Runtime": Contender(lambda: session()[0]),
    }


def for_training(module: Any, x: Any) -> dict[str, Contender]:
    given = torch.randn_like(module(x))

    def contender(own: Any) -> Contender:
        weights = list(own.parameters())
        return Contender(
            lambda: torch.autograd.grad(own(x), weights, given),
            lambda gradients: torch.cat([gradient.flatten() for gradient in gradients]).numpy(),
        )

    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(module), backend="graphc", fullgraph=True)
    return {"graphc": contender(compiled), "PyTorch": contender(module)}


def bench(options: argparse.Namespace) -> None:
    op_sweep.prepare_peers(options.threads)
    table, ratios = harness.table("Blocks", "", "graphc ms", "fastest peer", "ms", "ratio"), []
    for name in options.blocks or BLOCKS:
        torch.manual_seed(0)
        make, shape, dynamic = BLOCKS[name]
        module, x = make(), torch.randn(shape)
        sides = (
            for_training(module, x)
            if options.train
            else for_inference(module, x, () if options.static else dynamic, options.threads)
        )
        times = harness.race(name, sides, options, _GRADIENT_TOLERANCE if options.train else _TOLERANCE)
        own = times.pop("graphc").median
        seconds, peer = min((found.median, peer) for peer, found in times.items())
        ratios.append(seconds / own)
        table.add_row(name, f"{own * 1e3:.3g}", peer, f"{seconds * 1e3:.3g}", f"{ratios[-1]:.2f}")
    table.caption = f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}"
    harness.console.print(table)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, metavar="NAME", help=", ".join(BLOCKS))
    parser.add_argument("--train", action="store_true", help="under torch.compile, against eager PyTorch")
    parser.add_argument("--static", action="store_true", help="compile for one size, as --train does")
    harness.add_counts(parser, warmups=2, runs=3)
    harness.start(bench, parser)
