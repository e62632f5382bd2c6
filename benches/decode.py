"""Decoding one text, token by token: examples/llama.py in float32, 8 bits and 4 bits, against llama.cpp.

graphc's time includes choosing each token and handing it to Python; llama-bench's includes neither.
llama.cpp always runs on the CPU. Give it a build for this processor: conda-forge's 9222 uses no AVX.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import decode_peer
import harness
import machine
import numpy as np

import graphc as gc

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import llama
from mistakes import Mistake, mistakes_as_messages
from model_files import model_folder

FORMATS = {"float32": (None, "F32"), "int8": (8, "Q8_0"), "int4": (4, "Q4_0")}  # bits, and llama.cpp's name
_PAUSE = 0.25  # seconds for the last contender's threads to stop spinning
_NEAR_TIE = 1e-3  # logits that are closer may swap places with the order of a sum


@dataclass
class Entry:
    """A contender that times itself."""

    seconds: Callable[[], float]
    bytes_read: float = 0  # for each token
    samples: list[float] = field(default_factory=list)


def _bytes_read(model: llama.Llama, options: argparse.Namespace) -> float:
    """For an average token: every weight that is multiplied, and the keys and values so far."""
    config = model.config
    looked_up = 0 if config.tied else llama.weight_bytes(model.embed_tokens)
    position = 2 * config.layers * config.kv_heads * config.head_dim * 4
    return llama.weight_bytes(model) - looked_up + position * (options.depth + (options.tokens + 1) / 2)


def _logits_of_transformers(folder: Path, ids: list[int]) -> Any:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return model(torch.tensor([ids])).logits[0].numpy()


def _ours(folder: Path, name: str, options: argparse.Namespace) -> Entry:
    """Each token must be the likeliest by transformers; if quantized, by the model without its cache."""
    bits, _ = FORMATS[name]
    model = llama.load(folder, bits)
    context = options.depth + options.tokens + 1
    decoder = llama.Decoder(model, context, device=options.device, threads=options.threads)
    prompt = np.random.default_rng(0).integers(model.config.vocabulary, size=options.depth + 1).tolist()
    tokens = list(decoder.generate(prompt))
    ids = [*prompt, *tokens[:-1]]
    logits = (
        model(gc.tensor(ids)).numpy(device=options.device) if bits else _logits_of_transformers(folder, ids)
    )
    logits = logits[options.depth :]
    behind = logits.max(-1) - logits[np.arange(len(tokens)), tokens]
    if not behind.max() <= _NEAR_TIE:
        raise Mistake(f"graphc's {name} token {behind.argmax()} is {behind.max():.3g} behind the likeliest")

    def seconds() -> float:
        """The cache holds the prompt by now, so every step is one token."""
        begin = time.perf_counter()
        list(decoder.generate(prompt))
        return time.perf_counter() - begin

    return Entry(seconds, _bytes_read(model, options))


def _contenders(options: argparse.Namespace, scratch: Path, say: Callable[[str], None]) -> dict[Any, Entry]:
    """By format and library, in the order in which they take turns."""
    work = options.threads, options.tokens, options.depth
    peer = None if options.no_peer else decode_peer.LlamaCpp(options.llama_cpp, *work)
    folder, source = model_folder(options.model, llama.FILES), scratch / "F32.gguf"
    if peer:
        decode_peer.write_gguf(source, llama.read_config(folder), gc.load_weights(folder))
    entries = {}
    for name in dict.fromkeys(options.formats):
        say(f"checking graphc in {name}")
        entries[name, "graphc"] = _ours(folder, name, options)
        if peer:
            bits, kind = FORMATS[name]
            say(f"finding llama.cpp's fastest settings for {kind}")
            path = peer.quantized(source, kind) if bits else source
            settings = "" if options.peer_defaults else peer.fastest_settings(path)
            entries[name, "llama.cpp"] = Entry(partial(peer.seconds, path, settings))
            peer.seconds(path, settings)
            print(f"llama.cpp {peer.build}, {kind}: {settings or 'default settings'}")
    return entries


def _show(entries: dict[Any, Entry], bandwidth: float, options: argparse.Namespace) -> None:
    title = f"{options.model}: tokens/s over {options.tokens} tokens, after {options.depth}"
    table = harness.table(title, "", "best", "median", "x peer", "x float32", "GB/s", "share")
    rates = {key: options.tokens / statistics.median(entry.samples) for key, entry in entries.items()}
    for (name, library), entry in entries.items():
        rate = rates[name, library]
        ratios = [
            rate / rates[key] if key in rates else 0 for key in ((name, "llama.cpp"), ("float32", library))
        ]
        read = rate * entry.bytes_read
        figures = *ratios, read / 1e9, read / bandwidth if bandwidth else 0
        table.add_row(
            f"{library} {name if library == 'graphc' else FORMATS[name][1]}",
            f"{options.tokens / min(entry.samples):.1f}",
            f"{rate:.1f}",
            *(f"{figure:.2f}" if figure else "" for figure in figures),
        )
    table.caption = "by medians" + (
        f"; share: of the {bandwidth / 1e9:.1f} GB/s that can be read" if bandwidth else ""
    )
    harness.console.print(table)


@mistakes_as_messages()
def bench(options: argparse.Namespace) -> None:
    if options.depth < 0:
        raise Mistake(f"--depth must be 0 or more, not {options.depth}")
    with tempfile.TemporaryDirectory() as scratch, harness.progress() as bar:
        task = bar.add_task("", total=None)

        def say(description: str) -> None:
            bar.update(task, description=description, refresh=True)

        entries = _contenders(options, Path(scratch), say)
        bandwidths = []
        for number in range(1, options.runs + 1):
            for (name, library), entry in entries.items():
                say(f"round {number} of {options.runs}: {library} in {name}")
                time.sleep(_PAUSE)
                entry.samples.append(entry.seconds())
            time.sleep(_PAUSE)
            bandwidths.append(machine.read_bandwidth(options.threads) if options.device == "cpu" else 0)
    _show(entries, statistics.median(bandwidths), options)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    add = parser.add_argument
    add("--model", default=llama.DEFAULT_MODEL, help="a folder or a hub name")
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="of the weights")
    add("--tokens", type=harness.positive, default=128, help="decoded in each turn")
    add("--depth", type=int, default=0, help="tokens that are in the cache before them")
    add("--runs", type=harness.positive, default=7, help="timed rounds")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="where llama-bench is, if not on PATH")
    add("--peer-defaults", action="store_true", help="skip the search for llama.cpp's fastest settings")
    add("--no-peer", action="store_true", help="time graphc alone")
    harness.start(bench, parser)
