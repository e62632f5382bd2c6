"""A chain of pre-norm vision transformer blocks, in gc.nn, with random weights."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
from harness import positive
from numpy.typing import NDArray

import graphc as gc
from graphc import nn

WIDTH, HEADS, HIDDEN, EPS = 768, 12, 3072, 1e-6


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, EPS), nn.LayerNorm(WIDTH, EPS)
        self.qkv, self.projection = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: gc.Tensor) -> Any:
        batch, seq, _ = x.shape
        packed = self.qkv(self.norm1(x)).reshape(batch, seq, 3, HEADS, WIDTH // HEADS)
        q, k, v = packed.transpose(2, 0, 3, 1, 4)
        x = x + self.projection(gc.attention(q, k, v).swapaxes(1, 2).reshape(batch, seq, WIDTH))
        return x + self.down(gc.gelu(self.up(self.norm2(x)), approximate="tanh"))


def add_options(parser: argparse.ArgumentParser, tokens: int) -> None:
    parser.add_argument("--tokens", type=positive, default=tokens, help="the sequence's length")
    parser.add_argument("--blocks", type=positive, default=12, help="the chain's length")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32", help=" ")


def chain(options: argparse.Namespace) -> nn.Sequential:
    gc.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(options.blocks)))
    model.astype(options.dtype)
    return model


def sequence(options: argparse.Namespace) -> NDArray[Any]:
    return np.random.default_rng(0).standard_normal((1, options.tokens, WIDTH)).astype(options.dtype)


def compiled(model: nn.Module, options: argparse.Namespace) -> gc.Program:
    """A program of `x`, for sequences of every length."""
    x = gc.input("x", (1, "seq", WIDTH), options.dtype)
    return gc.compile(model(x), options.device, threads=options.threads)


def flops(options: argparse.Namespace) -> int:
    """Of the products and of attention."""
    for_each_token = 2 * WIDTH * (4 * WIDTH + 2 * HIDDEN) + 4 * options.tokens * WIDTH
    return int(options.blocks * options.tokens * for_each_token)
