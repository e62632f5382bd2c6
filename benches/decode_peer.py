"""llama.cpp as a peer: a model's weights in its files, and its own benchmark at its fastest settings."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

PROGRAMS = ("llama-bench", "llama-quantize")
# Departures from its defaults. Of each list, the fastest is kept. A quantized cache needs flash attention.
SETTINGS = (
    ["-ctk f32 -ctv f32", "-fa 1", "-fa 1 -ctk f32 -ctv f32", "-fa 1 -ctk q8_0 -ctv q8_0"],
    ["-mmp 0"],
    ["--poll 100"],
)


class Failure(OSError):
    """One of llama.cpp's programs refused or crashed."""


def write_gguf(path: Path, config: Any, weights: Mapping[str, Any]) -> None:
    """The published `weights` in float32, for timing alone: with no tokenizer, and rotary pairs unsorted."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocabulary)
    writer.add_context_length(config.positions)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.inner_width)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for published, values in weights.items():
        name = names.get_name(published, try_suffixes=(".weight", ".bias"))
        if name and not (config.tied and published == "lm_head.weight"):
            writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """Its programs, from `folder` or else from PATH, set to decode `tokens` tokens after `depth` others."""

    def __init__(self, folder: Path | None, threads: int, tokens: int, depth: int) -> None:
        self._programs = {name: shutil.which(name, path=folder) for name in PROGRAMS}
        if missing := [name for name, path in self._programs.items() if path is None]:
            sys.exit(
                f"error: {missing[0]} is not in {folder or 'PATH'}; install llama.cpp (conda-forge has it) "
                "and name its folder with --llama-cpp, or pass --no-peer"
            )
        self._work = f"-p 0 -n {tokens} -d {depth} -t {threads} -ngl 0 -o json"
        self.build = ""

    def _run(self, program: str, *arguments: str | Path) -> str:
        command = [str(self._programs[program]), *arguments]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        if result.returncode:
            raise Failure(f"{program} failed:\n{result.stderr[-1000:]}")
        return result.stdout

    def quantized(self, source: Path, kind: str) -> Path:
        """Every matrix in that `kind`, as graphc's are: by default the head would stay larger and slower."""
        target = source.with_stem(kind)
        self._run("llama-quantize", "--pure", source, target, kind)
        return target

    def seconds(self, model: Path, settings: str, runs: int = 1) -> float:
        """By its own clock, which leaves out loading and warming up. The best of `runs`."""
        arguments = f"{self._work} {settings} -r {runs}".split()
        (result,) = json.loads(self._run("llama-bench", "-m", model, *arguments))
        self.build = f"build {result['build_number']} ({result['build_commit']})"
        return float(min(result["samples_ns"])) / 1e9

    def fastest_settings(self, model: Path) -> str:
        best, least = "", self.seconds(model, "", runs=2)
        for values in SETTINGS:
            so_far = best
            for value in values:
                try:
                    taken = self.seconds(model, tried := f"{so_far} {value}".strip(), runs=2)
                except Failure:  # not every build and head width takes every setting
                    continue
                if taken < least:
                    best, least = tried, taken
        return best
