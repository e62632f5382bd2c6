"""Piper and Kokoro beside ONNX Runtime, whole and with noise off. graphc compiles once for every length."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
from harness import Contender

import graphc as gc

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import speak
from model_files import model_folder

Values = dict[str, Any]

_SENTENCES = {
    "short": "Good morning.",
    "medium": "The ferry leaves at seven, so we should pack the boxes tonight.",
    "long": "When the rain had stopped, the gardener walked down to the old bridge, counted the fallen "
    "branches, and decided that the rest of the work could wait until the river was lower.",
}


def _session(model: Path | bytes, options: argparse.Namespace) -> Callable[[Values], Any]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    return lambda values: session.run(None, values)[0]


def piper(options: argparse.Namespace) -> None:
    path, begin = speak.default_voice(), time.perf_counter()
    voice = speak.Voice(path, device=options.device, threads=options.threads)
    print(f"Piper: loaded and compiled in {time.perf_counter() - begin:.1f} s")
    runs = {"graphc": voice.program, "ONNX Runtime": _session(path, options)}
    board = harness.Scoreboard("Piper, en_US-ljspeech-medium", "seconds of speech/s")
    for name, sentence in _SENTENCES.items():
        values = voice.inputs(sentence, noise=0) or {}
        contenders = {side: Contender(partial(run, values)) for side, run in runs.items()}
        board.add(
            name, harness.race(name, contenders, options, 1e-6), voice.program(values).size / voice.rate
        )
    board.show()


def _without_phases(path: Path) -> bytes:
    """Kokoro takes the phases of a spectrum's empty bins, which rounding alone decides.

    So ONNX Runtime's waveform changes with its own optimizations. The check sets those phases to 0.
    """
    import onnx

    model = onnx.load(path)
    (phases,) = (node for node in model.graph.node if node.name.endswith("/generator/Where_1"))
    phases.CopyFrom(onnx.helper.make_node("Sub", [phases.input[2]] * 2, phases.output))
    return bytes(model.SerializeToString())


def kokoro(options: argparse.Namespace) -> None:
    def ours(model: Path | bytes) -> gc.Program:
        return gc.compile(gc.onnx.load(model).outputs["waveform"], options.device, threads=options.threads)

    path = model_folder("onnx-community/Kokoro-82M-v1.0-ONNX", ["onnx/model.onnx"]) / "onnx/model.onnx"
    begin, generator = time.perf_counter(), np.random.default_rng(0)
    program = ours(path)
    print(f"Kokoro: loaded and compiled in {time.perf_counter() - begin:.1f} s")
    steady = _without_phases(path)
    runs = {
        "graphc": (program, ours(steady)),
        "ONNX Runtime": (_session(path, options), _session(steady, options)),
    }
    board = harness.Scoreboard("Kokoro-82M, with random letters and style", "seconds of speech/s")
    for count in (12, 40):
        ids, style = [[0, *generator.integers(43, 69, count), 0]], generator.standard_normal((1, 256)) / 10
        values = {"input_ids": np.array(ids), "style": np.float32(style), "speed": np.ones(1, np.float32)}
        contenders = {
            side: Contender(
                partial(whole, values), partial(lambda checked, values, _: checked(values), checked, values)
            )
            for side, (whole, checked) in runs.items()
        }
        name = f"{count} tokens"
        board.add(name, harness.race(name, contenders, options, 1e-3), program(values).size / 24000)
    board.show()


_CASES = {"piper": piper, "kokoro": kokoro}


def bench(options: argparse.Namespace) -> None:
    for name in options.cases:
        _CASES[name](options)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=2, runs=5)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES), help=" ")
    harness.start(bench, parser)
