"""ONNX Runtime on graphc's exports, beside its speed on PyTorch's export of the same model.

gpt is the model of examples/gpt.py. The others are PyTorch's files, imported and exported again.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import exports
import harness
import numpy as np
from harness import Contender

import graphc as gc

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import gpt
import speak

_CASES = ("resnet50", "mobilenet", "minilm", "gpt", "piper")
_TOKENS = 128


def _gpt(own: Path, peer: Path) -> dict[str, Any]:
    import torch
    import train_torch

    config = gpt.Config(layers=6)
    model, twin = gpt.GPT(config), train_torch.GPT(config).eval()
    twin.load_state_dict({name: torch.from_numpy(x.numpy()) for name, x in model.state_dict().items()})
    ids, targets = np.random.default_rng(0).integers(config.vocabulary, size=(2, 2, _TOKENS))
    values = {"ids": ids, "targets": targets}
    gc.onnx.export(model.loss(*(gc.input(name, ("batch", "seq"), "int64") for name in values)), own)
    examples, axes = tuple(map(torch.from_numpy, values.values())), {0: "batch", 1: "seq"}
    torch.onnx.export(twin, examples, peer, dynamic_shapes=(axes, axes), verbose=False)
    return values


def _files(name: str, folder: Path) -> tuple[Path, Path, dict[str, Any]]:
    """graphc's file, the peer's, and their inputs."""
    own, peer = folder / "own.onnx", folder / "peer.onnx"
    if name == "gpt":
        return own, peer, _gpt(own, peer)
    if name == "piper":
        ids, without_noise = (
            np.random.default_rng(0).integers(1, 100, (1, 80)),
            np.array([0, 1, 0], np.float32),
        )
        peer, values = (
            speak.default_voice(),
            {"input": ids, "input_lengths": np.array([80]), "scales": without_noise},
        )
    else:
        peer, values = exports.path(name, "torchscript"), exports.inputs(name, seq=_TOKENS)
    gc.onnx.export(gc.onnx.load(peer).outputs, own)
    return own, peer, values


def _contender(path: Path, values: dict[str, Any], threads: int) -> Contender:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    return Contender(partial(session.run, None, values), lambda results: results[0])


def bench(options: argparse.Namespace) -> None:
    board = harness.Scoreboard("In ONNX Runtime", "calls/s")
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            *paths, values = _files(name, Path(folder))
            sides = zip(("graphc's export", "PyTorch's export"), paths)
            contenders = {side: _contender(path, values, options.threads) for side, path in sides}
            board.add(name, harness.race(name, contenders, options, 1e-7), 1)
    board.show()


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=2, runs=9)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES), help=" ")
    harness.start(bench, parser)
