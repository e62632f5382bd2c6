"""Models from transformers under torch.compile(backend="graphc"), against eager PyTorch and Inductor.

Each case runs in a process of its own, with empty caches. graphc is strict, so no op runs in PyTorch.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import harness
from harness import Contender


class Case(NamedTuple):
    kind: str  # a class of transformers
    source: str
    inputs: dict[str, tuple[int, ...]]


def _text(batch: int) -> dict[str, tuple[int, ...]]:
    return {"input_ids": (batch, 128), "attention_mask": (batch, 128)}


_IMAGE = {"pixel_values": (1, 3, 224, 224)}
_MINILM, _GPT2, _RESNET = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "microsoft/resnet-50",
)
INFERENCE = {
    "minilm": Case("AutoModel", _MINILM, _text(1)),
    "mpnet": Case("AutoModel", "sentence-transformers/all-mpnet-base-v2", _text(1)),
    "distilbert": Case("AutoModel", "distilbert/distilbert-base-uncased", _text(1)),
    "gpt2": Case("AutoModelForCausalLM", _GPT2, _text(1)),
    "smollm2": Case("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", _text(1)),
    "t5": Case("AutoModelForSeq2SeqLM", "google-t5/t5-small", _text(1) | {"decoder_input_ids": (1, 32)}),
    "resnet": Case("AutoModel", _RESNET, _IMAGE),
    "vit": Case("AutoModel", "google/vit-base-patch16-224", _IMAGE),
    "dinov2": Case("AutoModel", "facebook/dinov2-small", _IMAGE),
    "swin": Case("AutoModel", "microsoft/swin-tiny-patch4-window7-224", _IMAGE),
    "whisper": Case(
        "AutoModelForSpeechSeq2Seq",
        "openai/whisper-tiny",
        {"input_features": (1, 80, 3000), "decoder_input_ids": (1, 16)},
    ),
    "wav2vec2": Case("AutoModelForCTC", "facebook/wav2vec2-base-960h", {"input_values": (1, 32000)}),
}
TRAINING = {
    "train-minilm": Case("AutoModelForSequenceClassification", _MINILM, _text(8) | {"labels": (8,)}),
    "train-gpt2": Case("AutoModelForCausalLM", _GPT2, _text(4) | {"labels": (4, 128)}),
    "train-t5": Case("AutoModelForSeq2SeqLM", "google-t5/t5-small", _text(4) | {"labels": (4, 32)}),
    "train-resnet": Case(
        "AutoModelForImageClassification", _RESNET, {"pixel_values": (4, 3, 224, 224), "labels": (4,)}
    ),
}
CASES = INFERENCE | TRAINING
_TRAINING_NMSE = 2e-3  # rounding flips some of ResNet's ReLUs, and Inductor's gradients are 3e-4 from eager's
PEERS = {
    "eager": None,
    "inductor": {},
    "inductor-frozen": {"freezing": True},  # which packs weights, and no longer follows writes to them
}


def _input(name: str, shape: tuple[int, ...]) -> Any:
    import torch

    if name == "attention_mask":
        return torch.ones(shape, dtype=torch.int64)
    if name == "labels" and len(shape) == 1:
        return torch.randint(2, shape)
    return torch.randint(1000, 20000, shape) if name.endswith(("ids", "labels")) else torch.randn(shape)


def _inferring(model: Any, call: Callable[..., Any], inputs: dict[str, Any]) -> Contender:
    import torch

    return Contender(torch.no_grad()(lambda: call(**inputs)[0]))


def _training(model: Any, call: Callable[..., Any], inputs: dict[str, Any]) -> Contender:
    """A whole step with PyTorch's fused AdamW. Dropout's draws differ, so the check is made without it."""
    import torch

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        call(**inputs).loss.backward()
        optimizer.step()

    return Contender(step, lambda _: torch.cat([x.grad.flatten()[:1000] for x in model.parameters()]))


def _without_dropout(model: Any) -> None:
    import torch

    for part in model.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
        elif isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0


def measured(name: str, options: argparse.Namespace) -> tuple[dict[str, harness.Times], dict[str, float]]:
    """The contenders' times for a call, and for their first, which compiles."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    case, is_training = CASES[name], name in TRAINING
    model = getattr(transformers, case.kind).from_pretrained(case.source, dtype=torch.float32).eval()
    _without_dropout(model)
    inputs = {key: _input(key, shape) for key, shape in case.inputs.items()}
    settings = {peer: PEERS[peer] for peer in options.peers if not (is_training and "frozen" in peer)}
    contenders, first = {}, {}
    for contender, own in (settings | {"graphc": {"strict": True}}).items():
        twin = copy.deepcopy(model)
        backend = contender.partition("-")[0]
        if own is not None:  # neither pays for its imports or its probes of the machine
            torch.compile(lambda x: x.sin() + 1, backend=backend, options=own)(torch.ones(64))
        # Inductor's freezing also decides how Dynamo traces, so it must be on before that.
        with torch._inductor.config.patch(own if backend == "inductor" else {}):
            call = twin if own is None else torch.compile(twin, backend=backend, options=own, dynamic=False)
            contenders[contender] = (_training if is_training else _inferring)(twin, call, inputs)
            start = time.perf_counter()
            contenders[contender].run()
            first[contender] = time.perf_counter() - start
    return harness.race(name, contenders, options, _TRAINING_NMSE if is_training else 1e-8), first


def bench(options: argparse.Namespace) -> None:
    names = [*options.peers, "graphc"]
    shown = harness.table("Median ms", "", *names, "speed", "first call s: inductor", "graphc", "share")
    speeds = {}
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as empty:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["GRAPHC_CACHE_DIR"] = options.cache or empty
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                times, first = process.submit(measured, name, options).result()
        speeds[name] = min(x.median for peer, x in times.items() if peer != "graphc") / times["graphc"].median
        theirs = first.get("inductor", float("nan"))
        row = [f"{times[x].median * 1e3:.1f}" if x in times else "" for x in names]
        row += [
            f"{speeds[name]:.2f}x",
            f"{theirs:.1f}",
            f"{first['graphc']:.1f}",
            f"{first['graphc'] / theirs:.2f}",
        ]
        shown.add_row(name, *row)
        harness.console.print(name, *row)
    if inferred := [speed for name, speed in speeds.items() if name in INFERENCE]:
        shown.caption = f"The geometric mean for inference is {statistics.geometric_mean(inferred):.2f}x"
    harness.console.print(shown)


def _case(name: str) -> str:
    if name not in CASES:
        raise argparse.ArgumentTypeError(f"there is no case {name!r}; the cases are {', '.join(CASES)}")
    return name


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("cases", nargs="*", type=_case, help=f"by default, all of {', '.join(CASES)}")
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--cache", help="a folder that keeps both compilers' caches, in place of empty ones")
    harness.add_counts(parser, warmups=2, runs=7)
    harness.start(bench, parser, peers_here=False)
