"""Twelve vision transformer blocks: a sync after each against one at the end. On a CPU, try --tokens 1024."""

from __future__ import annotations

import argparse

import harness
import numpy as np
import vit
from harness import Contender

import graphc as gc

EACH_BLOCK, ONE_SYNC = "graphc, a sync each block", "graphc, one sync"


def _in_turn(programs: list[gc.Program], first: gc.Tensor, read_back: bool) -> Contender:
    *leading, last = programs

    def run() -> object:
        x = first
        for program in leading:
            x = program.realize(x=x)
        return last(x=x) if read_back else last.realize(x=x)

    return Contender(run, np.asarray)


def bench(options: argparse.Namespace) -> None:
    model, data = vit.chain(options), vit.sequence(options)
    x = gc.tensor(data).realize(device=options.device)
    whole, blocks = vit.compiled(model, options), [vit.compiled(block, options) for block in model]
    contenders = {
        EACH_BLOCK: _in_turn(blocks, x, options.read_back),
        ONE_SYNC: _in_turn([whole], x, options.read_back),
    }
    if options.peers or options.compiled:
        import vit_peers

        contenders |= vit_peers.contenders(model, data, options)
    times = harness.race("chain", contenders, options, gc.testing.tolerance(options.dtype, whole_model=True))

    board = harness.Scoreboard(
        f"{options.blocks} blocks, {options.tokens} tokens, {options.dtype}", "GFLOP/s"
    )
    board.add("", times, vit.flops(options) / 1e9)
    board.show()
    each, once = times[EACH_BLOCK], times[ONE_SYNC]
    print(f"speed-up of one sync: {each.best / once.best:.3f}x best, {each.median / once.median:.3f}x median")
    print(f"kernels a block: {whole.stats.kernels / options.blocks:g}")
    print(
        f"peak memory: {int(whole.peak_memory(seq=options.tokens)) / 1e6:.1f} MB, besides weights and input"
    )


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=20, runs=10)
    vit.add_options(parser, tokens=7200)
    parser.add_argument(
        "--peers",
        action="store_true",
        help="beside PyTorch and ONNX Runtime; on a GPU, beside PyTorch's CUDA",
    )
    parser.add_argument("--compiled", action="store_true", help="beside the peers and torch.compile")
    parser.add_argument("--read-back", action="store_true", help="time the result's copy to the host too")
    harness.start(bench, parser)
