"""What quantization costs a language model: its perplexity on a text, in float32, 8 bits and 4 bits.

The text is cut into windows that are scored one by one. It is by default Python's own language reference,
as `help()` shows it, which differs a little between Python versions. With --llama-cpp, the model is a GGUF
file, which is scored as it is, by graphc and by llama-perplexity, in that program's way.
"""

from __future__ import annotations

import argparse
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import harness
import numpy as np
from numpy.typing import NDArray

import graphc as gc
from graphc import llm
from graphc.llm.files import read_text

FORMATS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "int8": {"bits": 8},
    "int4": {"bits": 4},
    "int4, int8 head": {"bits": 4, "head_bits": 8},
}


def _text(path: Path | None) -> str:
    if path:
        return read_text(path) if path.is_file() else sys.exit(f"error: there is no file {path}")
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in ("objects", "execmodel", "types"))


def _load(name: str, options: argparse.Namespace, source: str | None = None, **precision: Any) -> llm.Model:
    with harness.progress() as bar:
        task = bar.add_task(f"loading {name}", total=1)
        return llm.load(
            source or options.model,
            options.device,
            context=options.window,
            threads=options.threads,
            progress=lambda share: bar.update(task, completed=share, refresh=True),
            **precision,
        )


def _scores(
    model: llm.Model, windows: list[list[int]], name: str, options: argparse.Namespace, first: int = 0
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """For each token of a window after number `first`: its loss, and the model's likeliest token."""
    ids, labels = (gc.input(name, ("tokens",), "int64") for name in ("ids", "labels"))
    logits = model.network(ids).astype("float32")
    outputs = gc.nn.cross_entropy(logits, labels, reduction="none"), logits.argmax(-1)
    program = gc.compile(outputs, options.device, threads=options.threads)
    results = []
    with harness.progress() as bar:
        task = bar.add_task(name, total=len(windows))
        for window in windows:
            results.append([scores[first:] for scores in program(ids=window[:-1], labels=window[1:])])
            bar.update(task, advance=1, refresh=True)
    losses, likeliest = map(np.concatenate, zip(*results))
    return losses.astype(np.float64), likeliest


def _megabytes(model: llm.Model) -> float:
    """Floats count as float32, whatever their file holds."""
    leaves, floats = set(model.network.state_dict().values()), set(model.network.parameters())
    return sum(int(x.size) * (4 if x in floats else x.dtype.itemsize) for x in leaves) / 1e6


def _compare_formats(text: str, options: argparse.Namespace) -> None:
    formats = dict(FORMATS)
    if options.calibration:
        formats["int4, calibrated"] = {"bits": 4, "calibration": options.calibration}
    formats |= {Path(path).name: {"source": path} for path in options.saved}
    table, scores = harness.table("", "weights", "MB", "perplexity", "change", "same top token"), {}
    for name, precision in formats.items():
        model, is_first = _load(name, options, **precision), not scores
        if len(tokens := model.codec.encode(text)[: options.tokens + 1]) < 3:
            sys.exit(f"error: the text has {len(tokens)} tokens, which is too few to score")
        windows = [tokens[at : at + options.window + 1] for at in range(0, len(tokens) - 1, options.window)]
        losses, likeliest = scores[name] = _scores(model, windows, name, options)
        extra = losses - scores["float32"][0]
        ratio, error = math.exp(extra.mean()), extra.std(ddof=1) / math.sqrt(len(extra))
        table.add_row(
            name,
            f"{_megabytes(model):,.0f}",
            f"{math.exp(losses.mean()):.3f}",
            "" if is_first else f"{ratio - 1:+.1%} ± {ratio * error:.1%}",
            "" if is_first else f"{np.mean(likeliest == scores['float32'][1]):.1%}",
        )
    table.title = f"{options.model}: {len(tokens) - 1:,} tokens of {options.text or 'the Python reference'}"
    table.caption = "±: one standard error over the tokens"
    harness.console.print(table)


def _of_llama_cpp(text: str, chunks: int, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # It drops a last newline.
        (path := Path(folder, "text.txt")).write_bytes(f"{text}\n".encode())
        settings = {"-m": options.model, "-f": path, "-c": options.window, "-b": options.window}
        settings |= {"--chunks": chunks, "-t": options.threads}
        command = [options.llama_cpp / "llama-perplexity", "--no-escape", *sum(settings.items(), ())]
        try:
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        except OSError as error:
            sys.exit(f"error: {error}")
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)):
        sys.exit(f"error: llama-perplexity gave no perplexity:\n{done.stderr[-2000:]}")
    return float(found[1])


def _compare_with_llama_cpp(text: str, options: argparse.Namespace) -> None:
    """Its chunks are whole windows, with BOS in place of the first token. Only their second halves count."""
    model, length = _load("the file", options), options.window
    model.codec.tokenizer.encode_special_tokens = True  # it reads their names as plain text
    tokens, start = model.codec.encode(text), model.codec.encode("")
    if len(tokens) < 2 * length or length < 3:
        sys.exit(
            f"error: llama-perplexity needs two windows of 3 tokens or more, and the text has {len(tokens)}"
        )
    count = max(min(len(tokens), options.tokens) // length, 1)
    theirs = _of_llama_cpp(text, count, options)
    chunks = [start + tokens[at + len(start) : at + length] for at in range(0, count * length, length)]
    ours = math.exp(_scores(model, chunks, "graphc", options, length // 2)[0].mean())
    title = f"{Path(options.model).name}: {count} chunks of {options.text or 'the Python reference'}"
    table = harness.table(title, "program", "perplexity", "change")
    table.add_row("llama.cpp", f"{theirs:.4f}", "")
    table.add_row("graphc", f"{ours:.4f}", f"{ours / theirs - 1:+.2%}")
    harness.console.print(table)


def bench(options: argparse.Namespace) -> None:
    (_compare_with_llama_cpp if options.llama_cpp else _compare_formats)(_text(options.text), options)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a UTF-8 text file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, a folder or a GGUF file")
    add("--tokens", type=harness.positive, default=4096, help="how many to score, at most")
    add("--window", type=harness.positive, default=512, help="tokens in each window")
    add("--calibration", type=Path, metavar="FILE", help="another text, for a row of calibrated 4 bits")
    add(
        "--saved",
        action="append",
        default=[],
        metavar="FILE",
        help="a row for the model as Model.save kept it",
    )
    add("--llama-cpp", type=Path, metavar="FOLDER", help="where llama-perplexity is")
    harness.start(bench, parser)
