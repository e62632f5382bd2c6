"""graphc.llm against llama.cpp on the same GGUF files: decoding, a prompt, a batch, and a mixture of experts.

graphc's time includes choosing each token and handing it to Python; llama.cpp's includes neither.
llama.cpp always runs on the CPU. Give it a build for this processor: conda-forge's 9222 uses no AVX.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import machine
import numpy as np
from decode_peer import LlamaCpp, Shape, Work, write_gguf

import graphc as gc
from graphc import llm

SHAPES = {
    "smol": Shape(49152, 576, 1536, 30, 9, 3),  # SmolLM2-135M's
    "llama-1b": Shape(128256, 2048, 8192, 16, 32, 8),  # Llama-3.2-1B's
    "experts": Shape(8192, 1024, 384, 16, 16, 4, tied=False, experts=64, active_experts=8),
    "dense": Shape(8192, 1024, 8 * 384, 16, 16, 4, tied=False),  # of the same active size
    "tiny": Shape(300, 64, 128, 2, 2, 1),
}
WORK = {
    "decode": Work(1, 1, 128),
    "prompt": Work(1, 512, 0),
    "batch": Work(8, 1, 128),
    "deep": Work(1, 1024, 64),
}
_PAUSE = 0.25  # seconds for the last contender's threads to stop spinning
_NEAR_TIE = 1e-3  # logits that are closer may swap places with the order of a sum
_CHECKED_TOKENS = 24


def _file(shape: str, kind: str, peer: LlamaCpp | None, folder: Path) -> Path:
    source, path = (folder / f"{shape}-{own}.gguf" for own in ("F16", kind))
    if not (path.exists() or source.exists()):
        write_gguf(draft := source.with_suffix(".part"), SHAPES[shape])
        draft.rename(source)
    if not path.exists():
        if peer is None:
            sys.exit(f"error: {path} takes llama.cpp's quantizer to make")
        peer.quantize(source, path, kind)
    return path


def _prompts(model: llm.Model, work: Work) -> list[list[int]]:
    return (
        np.random.default_rng(0)
        .integers(model.network.config.vocabulary, size=(work.texts, work.prompt))
        .tolist()
    )


def _check(model: llm.Model, device: str) -> None:
    """Each token of a batch must be the likeliest by the model without its cache."""
    texts = [model.decoder.text(prompt, _CHECKED_TOKENS) for prompt in _prompts(model, Work(2, 9, 0))]
    list(model.decoder.run(texts))
    ids = np.array([text.tokens for text in texts])
    logits = gc.compile(model.network(gc.input("ids", ("texts", "tokens"), "int64")), device)(ids[:, :-1])[
        :, 8:
    ]
    behind = logits.max(-1) - np.take_along_axis(logits, ids[:, 9:, None], -1)[..., 0]
    if not (harness.is_telling(logits) and behind.max() <= _NEAR_TIE):
        sys.exit(f"error: one of graphc's tokens is {behind.max():.3g} behind the likeliest")


def _seconds(model: llm.Model, work: Work) -> float:
    decoder, prompts = model.decoder, _prompts(model, work)
    decoder.forget()
    if work.decoded:  # then the cache holds the prompts, and every step is one token
        decoder.make_room(work.texts, work.prompt + work.decoded)
        list(decoder.run([decoder.text(prompt, 1) for prompt in prompts]))
    texts, begin = [decoder.text(prompt, work.decoded or 1) for prompt in prompts], time.perf_counter()
    list(decoder.run(texts))
    return time.perf_counter() - begin


def _bytes_read(path: Path, shape: Shape, work: Work) -> float:
    """For an average step: the keys and values, and the file, all of which a tied model multiplies."""
    position = 2 * shape.layers * shape.kv_heads * shape.width // shape.heads * 2
    return path.stat().st_size + position * work.texts * (work.prompt + work.decoded / 2)


def _settings(peer: LlamaCpp, path: Path, name: str, options: argparse.Namespace) -> str:
    """The search is long, so its results are kept beside the model."""
    kept, key = path.with_suffix(".json"), f"{name} on {options.threads} threads"
    found = json.loads(kept.read_text()) if kept.exists() else {}
    if key not in found and not options.peer_defaults:
        found[key] = peer.fastest_settings(path, WORK[name]._replace(decoded=min(WORK[name].decoded, 32)))
        kept.write_text(json.dumps(found))
    return found.get(key, "")


def _medians(contenders: dict[str, Callable[[], float]], runs: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, measure in contenders.items():
            time.sleep(_PAUSE)
            samples[name].append(measure())
    return {name: statistics.median(own) for name, own in samples.items()}


def bench(options: argparse.Namespace) -> None:
    peer = None if options.no_peer else LlamaCpp(options.llama_cpp, options.threads)
    options.folder.mkdir(parents=True, exist_ok=True)
    load = partial(llm.load, device=options.device, threads=options.threads)
    for shape, kind in ((shape, kind) for shape in options.shapes for kind in options.formats):
        model = load(path := _file(shape, kind, peer, options.folder))
        dense = load(_file("dense", kind, peer, options.folder)) if SHAPES[shape].experts else None
        _check(model, options.device)
        for name in options.work:
            work, contenders = WORK[name], {"graphc": partial(_seconds, model, WORK[name])}
            if dense:
                contenders["dense"] = partial(_seconds, dense, work)
            if peer:
                settings = _settings(peer, path, name, options)
                contenders[f"llama.cpp {settings}".strip()] = partial(peer.seconds, path, work, settings)
            if work.decoded and SHAPES[shape].tied and options.device == "cpu":
                nbytes = _bytes_read(path, SHAPES[shape], work) * work.decoded
                contenders["the read bandwidth"] = lambda n=nbytes: (
                    n / machine.read_bandwidth(options.threads, tries=1)
                )
            contenders["graphc"]()
            times, tokens = _medians(contenders, options.runs), work.texts * (work.decoded or work.prompt)
            own = times.pop("graphc")
            others = (f"; {other} {tokens / x:.1f}, ratio {x / own:.2f}" for other, x in times.items())
            print(f"{shape} {kind} {name}, tokens/s: graphc {tokens / own:.1f}{''.join(others)}", flush=True)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    add = parser.add_argument
    add(
        "--shapes",
        nargs="+",
        choices=SHAPES,
        default=["smol", "llama-1b", "experts"],
        help="of random models",
    )
    add("--formats", nargs="+", default=["Q4_0", "Q4_K_M", "Q8_0"], help="F16, or any of llama-quantize's")
    add(
        "--work",
        nargs="+",
        choices=WORK,
        default=["decode", "prompt", "batch"],
        help="deep: after 1,024 tokens",
    )
    add("--runs", type=harness.positive, default=5, help="timed rounds")
    add("--folder", type=Path, default=Path("build/gguf"), help="where the models are kept")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="where llama-bench is, if not on PATH")
    add("--peer-defaults", action="store_true", help="skip the search for llama.cpp's fastest settings")
    add("--no-peer", action="store_true", help="time graphc alone")
    harness.start(bench, parser)
