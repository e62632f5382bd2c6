"""A Piper voice beside ONNX Runtime, whole and with its noise off. graphc compiles once for every length."""

from __future__ import annotations

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import harness
from harness import Contender

sys.path.append(str(Path(__file__).parents[1] / "examples"))

_SENTENCES = {
    "short": "Good morning.",
    "medium": "The ferry leaves at seven, so we should pack the boxes tonight.",
    "long": "When the rain had stopped, the gardener walked down to the old bridge, counted the fallen "
    "branches, and decided that the rest of the work could wait until the river was lower.",
}


def bench(options: argparse.Namespace) -> None:
    import onnxruntime
    import speak

    path, settings, begin = speak.default_voice(), onnxruntime.SessionOptions(), time.perf_counter()
    voice = speak.Voice(path, device=options.device, threads=options.threads)
    print(f"loaded and compiled in {time.perf_counter() - begin:.1f} s")
    settings.intra_op_num_threads = options.threads
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    board = harness.Scoreboard("Piper, en_US-ljspeech-medium", "seconds of speech/s")
    for name, sentence in _SENTENCES.items():
        values = voice.inputs(sentence, noise=0)
        contenders = {
            "graphc": Contender(partial(voice.program, values)),
            "ONNX Runtime": Contender(partial(session.run, None, values), lambda results: results[0]),
        }
        board.add(
            name, harness.race(name, contenders, options, 1e-6), voice.program(values).size / voice.rate
        )
        if options.profile:
            print(voice.program.profile(values))
    board.show()


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    harness.add_counts(parser, warmups=2, runs=5)
    parser.add_argument("--profile", action="store_true", help="time each of graphc's kernels too")
    harness.start(bench, parser)
