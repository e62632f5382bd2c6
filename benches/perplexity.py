"""What quantization costs a language model: its perplexity on a text, in float32, 8 bits and 4 bits.

The text is cut into windows that are scored one by one. It is by default Python's own language reference,
as `help()` shows it, which differs a little between Python versions.
"""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path

import harness
import numpy as np
from numpy.typing import NDArray

import graphc as gc

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import llama
from mistakes import Mistake, mistakes_as_messages, read_text
from model_files import model_folder, read_tokenizer

FORMATS = {"float32": (), "int8": (8,), "int4": (4,), "int4, int8 head": (4, 8)}


def _text(path: Path | None) -> str:
    if path:
        return read_text(path)
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in ("objects", "execmodel", "types"))


def _scores(
    model: llama.Llama, windows: list[list[int]], name: str, options: argparse.Namespace
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """For each token but a window's first: its loss, and the token that the model found likeliest."""
    ids, labels = (gc.input(name, ("tokens",), "int64") for name in ("ids", "labels"))
    logits = model(ids)
    outputs = gc.nn.cross_entropy(logits, labels, reduction="none"), logits.argmax(-1)
    program = gc.compile(outputs, options.device, threads=options.threads)
    results = []
    with harness.progress() as bar:
        task = bar.add_task(name, total=len(windows))
        for window in windows:
            results.append(program(ids=window[:-1], labels=window[1:]))
            bar.update(task, advance=1, refresh=True)
    losses, likeliest = map(np.concatenate, zip(*results))
    return losses.astype(np.float64), likeliest


@mistakes_as_messages()
def bench(options: argparse.Namespace) -> None:
    folder = model_folder(options.model, llama.FILES)
    length = llama.read_config(folder).context(options.window)
    tokens = read_tokenizer(folder).encode(_text(options.text)).ids[: options.tokens + 1]
    if len(tokens) < 3:
        raise Mistake(f"the text has {len(tokens)} tokens, which is too few to score")
    windows = [tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length)]
    title = f"{options.model}: {len(tokens) - 1:,} tokens of {options.text or 'the Python reference'}"
    table = harness.table(title, "weights", "MB", "perplexity", "change", "same top token")
    scores = {}
    for name, bits in FORMATS.items():
        model = llama.load(folder, *bits)
        losses, likeliest = scores[name] = _scores(model, windows, name, options)
        extra = losses - scores["float32"][0]
        ratio, error = math.exp(extra.mean()), extra.std(ddof=1) / math.sqrt(len(extra))
        table.add_row(
            name,
            f"{llama.weight_bytes(model) / 1e6:,.0f}",
            f"{math.exp(losses.mean()):.3f}",
            f"{ratio - 1:+.1%} ± {ratio * error:.1%}" if bits else "",
            f"{np.mean(likeliest == scores['float32'][1]):.1%}" if bits else "",
        )
    table.caption = "±: one standard error over the tokens"
    harness.console.print(table)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default=llama.DEFAULT_MODEL, help="a folder or a hub name")
    parser.add_argument("--tokens", type=harness.positive, default=4096, help="how many to score, at most")
    parser.add_argument("--window", type=harness.positive, default=512, help="tokens in each window")
    harness.start(bench, parser)
