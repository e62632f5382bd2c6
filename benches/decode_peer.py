"""llama.cpp as a peer: GGUF files from its quantizer, and its own benchmarks at their fastest settings."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

PROGRAMS = ("llama-bench", "llama-batched-bench", "llama-quantize")
# Departures from its defaults. Of each list, the fastest is kept. A quantized cache needs flash attention.
SETTINGS = (
    ["-fa off", "-fa off -ctk f32 -ctv f32", "-fa on -ctk f32 -ctv f32", "-fa on -ctk q8_0 -ctv q8_0"],
    ["--load-mode none"],
    ["--poll 100"],
)


class Failure(OSError):
    """One of llama.cpp's programs refused or crashed."""


class Shape(NamedTuple):
    vocabulary: int
    width: int
    inner_width: int
    layers: int
    heads: int
    kv_heads: int
    tied: bool = True
    experts: int = 0
    active_experts: int = 0


class Work(NamedTuple):
    """With `decoded` tokens, those are timed. Otherwise the prompt is."""

    texts: int
    prompt: int
    decoded: int


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner, head = shape.width, shape.inner_width, shape.width // shape.heads
    yield from {"token_embd": (shape.vocabulary, width), "output_norm": (width,)}.items()
    if not shape.tied:
        yield "output", (shape.vocabulary, width)
    layer = dict.fromkeys(["attn_norm", "ffn_norm"], (width,)) | dict.fromkeys(
        ["attn_q", "attn_output"], (width, width)
    )
    layer |= dict.fromkeys(["attn_k", "attn_v"], (shape.kv_heads * head, width))
    mlp = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if not shape.tied:
        layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (head,))
    if shape.experts:
        mlp = {f"{name}_exps": (shape.experts, *own) for name, own in mlp.items()} | {
            "ffn_gate_inp": (shape.experts, width)
        }
    for number in range(shape.layers):
        yield from ((f"blk.{number}.{name}", own) for name, own in (layer | mlp).items())


def write_gguf(path: Path, shape: Shape) -> None:
    """Random weights in float16, with no tokenizer: a Llama if its head is tied, and else a Qwen3."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama" if shape.tied else "qwen3moe" if shape.experts else "qwen3")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner_width)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.width // shape.heads)
    writer.add_value_length(shape.width // shape.heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.active_experts)
        writer.add_expert_feed_forward_length(shape.inner_width)
    rng = np.random.default_rng(0)
    pool = rng.standard_normal(1_000_003, np.float32)  # a prime, so that no two rows are alike
    for name, own in _tensors(shape):
        # With large embeddings, each token picks other experts.
        scale, is_small = 1 if name == "token_embd" else 0.3 * own[-1] ** -0.5, len(own) == 1 or "inp" in name
        values = (np.roll(pool, rng.integers(len(pool))) * scale).astype("float32" if is_small else "float16")
        writer.add_tensor(
            f"{name}.weight", np.ones(own, "float32") if len(own) == 1 else np.resize(values, own)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """Its programs, from `folder` or else from PATH."""

    def __init__(self, folder: Path | None, threads: int) -> None:
        self._programs, self._threads = {name: shutil.which(name, path=folder) for name in PROGRAMS}, threads
        if missing := [name for name, path in self._programs.items() if path is None]:
            sys.exit(
                f"error: {missing[0]} is not in {folder or 'PATH'}; build llama.cpp, "
                "and name its folder with --llama-cpp, or pass --no-peer"
            )

    def _run(self, program: str, *arguments: str | Path) -> str:
        command = [str(self._programs[program]), *arguments]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        if result.returncode:
            raise Failure(f"{program} failed:\n{result.stderr[-1000:]}")
        return result.stdout

    def quantize(self, source: Path, target: Path, kind: str) -> None:
        self._run("llama-quantize", source, draft := target.with_suffix(".part"), kind)
        draft.rename(target)

    def seconds(self, model: Path, work: Work, settings: str) -> float:
        """By its own clock, which leaves out loading and warming up."""
        common = f"-t {self._threads} -ngl 0 {settings}".split()
        if work.texts > 1:
            sizes = f"-npp {work.prompt} -ntg {work.decoded} -npl {work.texts} -c {work.texts * 256}"
            lines = self._run(
                "llama-batched-bench", "-m", model, *sizes.split(), *common, "--output-format", "jsonl"
            )
            return float(json.loads(lines[lines.index("{") : lines.index("}") + 1])["t_tg"])
        sizes = f"-p 0 -n {work.decoded} -d {work.prompt - 1}" if work.decoded else f"-p {work.prompt} -n 0"
        (result,) = json.loads(
            self._run("llama-bench", "-m", model, *sizes.split(), *common, "-r", "1", "-o", "json")
        )
        return float(result["samples_ns"][0]) / 1e9

    def fastest_settings(self, model: Path, work: Work) -> str:
        def best_of_two(settings: str) -> float:
            return min(self.seconds(model, work, settings) for _ in range(2))

        best, least = "", best_of_two("")
        for values in SETTINGS:
            so_far = best
            for value in values:
                try:
                    taken = best_of_two(tried := f"{so_far} {value}".strip())
                except Failure:  # not every build and head width takes every setting
                    continue
                if taken < least:
                    best, least = tried, taken
        return best
