"""The GPT's training step in PyTorch, with fused attention and fused AdamW."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu, linear, scaled_dot_product_attention


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> Any:
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in self.qkv(self.norm1(x)).chunk(3, 2)
        )
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.down(gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config.width, config.heads) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        logits = linear(self.norm(self.blocks(x)), self.tokens.weight)
        return cross_entropy(logits.flatten(0, 1), targets.flatten())


def place_for(options: argparse.Namespace) -> str:
    """The GPU if graphc runs on one."""
    torch.set_num_threads(options.threads)
    return "cuda" if options.device.startswith("opencl") and torch.cuda.is_available() else "cpu"


def training_step(
    weights: Mapping[str, Any],
    config: Any,
    adamw: Mapping[str, Any],
    options: argparse.Namespace,
    compiled: bool,
) -> Callable[[Any, Any], float]:
    place = place_for(options)
    with torch.device("meta"):
        model = GPT(config)
    model.load_state_dict(
        {name: torch.tensor(value, device=place) for name, value in weights.items()}, assign=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **adamw)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def step(ids: Any, targets: Any) -> float:
        with torch.autocast(place, torch.bfloat16, enabled=options.dtype == "bfloat16"):
            loss = forward(torch.from_numpy(ids).to(place), torch.from_numpy(targets).to(place))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def gpu_memory() -> str:
    if not torch.cuda.is_available():
        return "PyTorch found no GPU, so it ran on the CPU"
    peak = torch.cuda.max_memory_allocated() / 1e6
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}: {peak:.0f} MB at its peak, in all"
