"""Rotary positions: each pair of a head's features is a point that turns as the position grows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphc.errors import FormatError
from graphc.ir.dtypes import Array
from graphc.llm.settings import Settings, listed, positive
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import tensor


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # the angle by which each pair turns from one position to the next
    gain: float = 1.0
    # longrope turns all of a text by other angles, once it has more tokens than this.
    short_length: int = 0
    long_frequencies: tuple[float, ...] = ()


def _llama3(rope: Settings, frequencies: Array) -> Array:
    """Pairs that made few turns over the first training's length are slowed, and those with many are not."""
    turns = frequencies * positive(rope, "original_max_position_embeddings") / math.tau
    limits = [positive(rope, name, float) for name in ("low_freq_factor", "high_freq_factor")]
    return _blended(frequencies, positive(rope, "factor", float), np.interp(turns, limits, [0, 1]))


def _blended(frequencies: Array, factor: float, kept: Any) -> Array:
    share = kept.astype(np.float32)
    return share * frequencies + (1 - share) * (frequencies / factor)  # type: ignore[no-any-return]


def _stretch(rope: Settings) -> tuple[int, float]:
    """The length of the first training, and how many times as long a text may now be."""
    most = positive(rope, "max_position_embeddings")
    first = positive(rope, "original_max_position_embeddings", default=most)
    return first, positive(rope, "factor", float, most / first)


def _yarn(rope: Settings, frequencies: Array) -> Rotary:
    """As `_llama3`, but the blend is straight in the pair's number."""
    (first, factor), pairs = _stretch(rope), len(frequencies)
    low, high = (
        pairs * math.log(first / math.tau / positive(rope, name, float, turns)) / math.log(rope["rope_theta"])
        for name, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    growth, names = 0.1 * math.log(max(factor, 1)), ("mscale", "mscale_all_dim")
    above, below = (positive(rope, name, float) for name in names) if all(map(rope.get, names)) else (1, 0)
    gain = positive(rope, "attention_factor", float, (1 + above * growth) / (1 + below * growth))
    return Rotary(tuple(_blended(frequencies, factor, 1 - slowed).tolist()), gain)


def _divided(rope: Settings, frequencies: Array, name: str) -> tuple[float, ...]:
    factors = np.array(listed(rope, name, (float, int), len(frequencies))[: len(frequencies)], np.float32)
    if not (factors > 0).all():
        raise FormatError(f"config.json must give {name} as positive numbers")
    return tuple((frequencies / factors).tolist())


def _longrope(rope: Settings, frequencies: Array) -> Rotary:
    first, factor = _stretch(rope)
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(first, 2)))
    short, long = (_divided(rope, frequencies, f"{name}_factor") for name in ("short", "long"))
    return Rotary(short, positive(rope, "attention_factor", float, gain), first, long)


def rotary_of(rope: Settings, head_dim: int) -> Rotary:
    """`rope` has the model's settings, under those of its rotation."""
    turned = int(head_dim * positive(rope, "partial_rotary_factor", float, 1))
    if turned % 2 or not 0 < turned <= head_dim or positive(rope, "rope_theta", float) <= 1:
        raise FormatError(
            f"config.json turns {turned} of a head's {head_dim} features, by {rope['rope_theta']}"
        )
    frequencies = 1 / np.float32(rope["rope_theta"]) ** (np.arange(0, turned, 2, dtype=np.float32) / turned)
    match kind := rope.get("rope_type") or rope.get("type") or "default":
        case "yarn":
            return _yarn(rope, frequencies)
        case "longrope":
            return _longrope(rope, frequencies)
        case "divided":  # how a GGUF file gives llama3's
            return Rotary(_divided(rope, frequencies, "factors"))
        case "llama3":
            frequencies = _llama3(rope, frequencies)
        case "linear":
            frequencies /= positive(rope, "factor", float)
        case _ if kind not in ("default", "dynamic"):  # the second differs only beyond the longest context
            raise FormatError(
                f"the model's rope_type is {kind!r:.60}; graphc has linear, dynamic, llama3, yarn, longrope"
            )
    return Rotary(tuple(frequencies.tolist()))


class Rotation:
    """For `positions` of `[texts, tokens]`, in texts whose whole `lengths` are `[texts]`."""

    def __init__(self, rotary: Rotary, positions: Tensor, lengths: Any) -> None:
        def signed(frequencies: tuple[float, ...]) -> Tensor:
            return tensor(np.outer([-1, 1], frequencies), "float32")

        frequencies = signed(rotary.frequencies)
        if rotary.short_length:
            is_long = lengths[:, None, None, None, None] > rotary.short_length
            frequencies = maths.where(is_long, signed(rotary.long_frequencies), frequencies)
        angles = positions.astype("float32")[:, :, None, None, None] * frequencies
        self._cos, self._sin = maths.cos(angles) * rotary.gain, maths.sin(angles) * rotary.gain

    def __call__(self, x: Tensor) -> Tensor:
        """Of `[texts, tokens, heads, dim]`. Feature i pairs with i + pairs."""
        pairs = int(self._cos.shape[-1])
        halves = x[..., : 2 * pairs].reshape(*x.shape[:-1], 2, pairs)
        turned = (halves * self._cos + shapes.flip(halves, -2) * self._sin).astype(x.dtype).flatten(-2)
        return turned if 2 * pairs == x.shape[-1] else shapes.concat([turned, x[..., 2 * pairs :]], -1)
