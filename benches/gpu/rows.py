"""What is timed, with its goal, and how the sides' outputs are compared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import train_gpt

import graphc as gc


@dataclass(frozen=True)
class Check:
    name: str
    error: Callable[[Any, Any], float]
    limit: float


def _differing_share(expected: Any, found: Any) -> float:
    return float(np.mean(expected != found))


FLOAT16 = Check("NMSE", gc.testing.nmse, gc.testing.tolerance("float16", whole_model=True))
LOSSES = Check("NMSE of the losses", gc.testing.nmse, train_gpt.TOLERANCES["bfloat16"])
# Rounding swaps the two likeliest tokens of a random model now and then. A fault changes most of them.
TOKENS = Check("share of tokens that differ", _differing_share, 0.35)


@dataclass(frozen=True)
class Row:
    name: str
    model: str  # rows of one model share graphc's program
    goal: float
    check: Check
    batch: int = 1
    size: int = 0  # tokens, or an image's side
    decoded: int = 0  # tokens that one run decodes after the `size` in the cache
    baseline: str | None = None  # graphc's row that stands in for the peer
    turn_seconds: float = 0.15
    is_tiny: bool = False

    def tiny(self) -> Row:
        """The same row, on a model so small that it only shows that everything runs and agrees."""
        sizes = {"batch": min(self.batch, 2), "size": min(self.size, 24), "decoded": min(self.decoded, 8)}
        return replace(self, **sizes, turn_seconds=0, is_tiny=True)


ROWS = {
    row.name: row
    for row in (
        Row("minilm-1x16", "minilm", 1, FLOAT16, size=16),
        Row("minilm-32x128", "minilm", 1.1, FLOAT16, batch=32, size=128),
        Row("resnet-1", "resnet", 1, FLOAT16, size=224),
        Row("resnet-32", "resnet", 1, FLOAT16, batch=32, size=224),
        Row("llama-decode", "llama", 1.15, TOKENS, size=512, decoded=128),
        Row("llama-decode-4bit", "llama-4bit", 1.5, TOKENS, size=512, decoded=128, baseline="llama-decode"),
        # 32 texts at 20 times the rate of one.
        Row("llama-decode-32", "llama", 20 / 32, TOKENS, 32, size=512, decoded=128, baseline="llama-decode"),
        Row("llama-prompt", "llama", 1, TOKENS, size=512),
        # Long enough for the clock to settle at what the power limit allows.
        Row("chain", "chain", 1.45, FLOAT16, size=7200, turn_seconds=0.8),
        Row("gpt2-step", "gpt2", 1.1, LOSSES, batch=8, size=1024, turn_seconds=0.3),
    )
}
