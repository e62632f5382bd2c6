"""GPT-2's architecture in gc.nn, for train_gpt.py and the training benchmark."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

import graphc as gc
from graphc import nn


@dataclass(frozen=True)
class Config:
    """The defaults are GPT-2 small's."""

    vocabulary: int = 50257
    context: int = 1024
    layers: int = 12
    width: int = 768
    heads: int = 12
    dropout: float = 0.0


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        width, self.heads = config.width, config.heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: gc.Tensor) -> gc.Tensor:
        batch, seq, width = x.shape
        q, k, v = (
            part.reshape(batch, seq, self.heads, width // self.heads).swapaxes(1, 2)
            for part in gc.split(self.qkv(self.norm1(x)), 3, axis=-1)
        )
        mixed = gc.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape)
        x = x + self.dropout(self.projection(mixed))
        change: gc.Tensor = self.dropout(self.down(gc.gelu(self.up(self.norm2(x)), approximate="tanh")))
        return x + change


class GPT(nn.Module):
    """Token ids `[batch, seq]` to the next tokens' logits `[batch, seq, vocabulary]`."""

    def __init__(self, config: Config, seed: int = 0) -> None:
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)
        self._initialise(np.random.default_rng(seed))

    def _initialise(self, generator: np.random.Generator) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                parameter.set(np.zeros(parameter.shape))
            elif parameter.ndim == 2:
                # Smaller where they add to the residual stream, so that its size does not grow with depth.
                sums = 2 * self.config.layers if name.endswith(("projection.weight", "down.weight")) else 1
                parameter.set(generator.standard_normal(parameter.shape, np.float32) * (0.02 * sums**-0.5))

    def forward(self, ids: gc.Tensor) -> gc.Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return gc.matmul(self.norm(self.blocks(x)), self.tokens.weight.T)

    def loss(self, ids: gc.Tensor, targets: gc.Tensor) -> gc.Tensor:
        return nn.cross_entropy(self(ids), targets, axis=-1)
