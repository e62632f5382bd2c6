"""From a new process to a model's first result, with warm caches, against ONNX Runtime."""

from __future__ import annotations

import argparse
import compileall
import subprocess
import sys
import tempfile
from pathlib import Path

import exports
import harness
import numpy as np

import graphc

_SCRIPT = """
import os, sys, numpy, {module} as ort
model, inputs, output, threads = sys.argv[1:]
options = ort.SessionOptions()
options.intra_op_num_threads = int(threads)
numpy.save(output, ort.InferenceSession(model, options).run(None, dict(numpy.load(inputs)))[0])
os._exit(0)  # only the way to the result is timed
"""


def bench(options: argparse.Namespace) -> None:
    compileall.compile_dir(Path(graphc.__file__).parent, quiet=1)  # as pip has for the peer
    with tempfile.TemporaryDirectory() as folder:
        inputs, output = Path(folder, "inputs.npz"), Path(folder, "output.npy")
        np.savez(inputs, **exports.inputs(options.model))
        arguments = [exports.path(options.model), inputs, output, str(options.threads)]

        def contender(module: str) -> harness.Contender:
            command = [sys.executable, "-c", _SCRIPT.format(module=module), *arguments]
            return harness.Contender(lambda: subprocess.run(command, check=True), lambda _: np.load(output))

        contenders = {"graphc": contender("graphc.onnx"), "ONNX Runtime": contender("onnxruntime")}
        board = harness.Scoreboard(f"{options.model}, from a new process", "starts/s")
        board.add("", harness.race("start-up", contenders, options, 1e-8), 1)
    board.show()


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", choices=exports.MODELS, default="minilm")
    harness.add_counts(parser, warmups=2, runs=9)
    harness.start(bench, parser, peers_here=False)
