"""Twelve vision transformer blocks: a sync after each against one at the end. On a CPU, try --tokens 1024."""

from __future__ import annotations

import argparse

import harness
from suite import session
from suite.rows import FASTEST, MODELS, Row, Target
from suite.work import Chain

EACH_BLOCK = "a sync each block"


def bench(options: argparse.Namespace) -> None:
    peers = ["torch", "onnxruntime"] if options.device == "cpu" else ["torch"]
    options.peers = peers * (options.peers or options.compiled) + ["torch.compile"] * options.compiled
    work = Chain(options.tokens, options.blocks, options.dtype, read_back=options.read_back)
    targets = [Target(f"speed-up over {EACH_BLOCK}", None, (f"graphc, {EACH_BLOCK}",))]
    targets += [Target(FASTEST, None, (FASTEST,))] * bool(options.peers)
    name = f"{options.blocks} blocks, {options.tokens} tokens, {options.dtype}"
    (run,) = session.measure([Row(name, MODELS, work, tuple(targets), forms=("", EACH_BLOCK))], options)
    session.end([run])
    facts = run["rows"][0]["entries"][0]["facts"]
    print(f"kernels a block: {facts['kernels'] / options.blocks:g}")
    print(f"peak memory: {facts['peak bytes'] / 1e6:.1f} MB, besides weights and input")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    session.add_options(parser, warmups=20)
    parser.set_defaults(quick=False, seconds=0, limit=3600)
    parser.add_argument("--runs", dest="rounds", type=harness.positive, default=10, help="timed rounds")
    parser.add_argument("--tokens", type=harness.positive, default=7200, help="the sequence's length")
    parser.add_argument("--blocks", type=harness.positive, default=12, help="the chain's length")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32", help=" ")
    parser.add_argument(
        "--peers",
        action="store_true",
        help="beside PyTorch and ONNX Runtime; on a GPU, beside PyTorch's CUDA",
    )
    parser.add_argument("--compiled", action="store_true", help="beside the peers and torch.compile")
    parser.add_argument("--read-back", action="store_true", help="time the result's copy to the host too")
    harness.start(bench, parser, peers_here=False)
