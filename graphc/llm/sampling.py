"""Choosing each text's next token on the device, in transformers' order of steps."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, creation, maths, random, shapes

NO_TOKEN = -1
_PART = 1024
_BITS = 2  # of a threshold, that one pass over the logits finds


def _within_float32(factor: float) -> float:
    """Beyond these limits, the logits that it scales would overflow, or all round to 0."""
    return min(max(factor, 1e-30), 1e30)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        rules: dict[str, tuple[type, Any, str]] = {
            "temperature": (Real, lambda x: 0 <= x < math.inf, "0 or more"),
            "top_k": (Integral, lambda x: x >= 0, "a whole number, 0 or more"),
            "top_p": (Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
            "min_p": (Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
            "repetition_penalty": (Real, lambda x: 0 < x < math.inf, "above 0"),
            "seed": (Integral, lambda x: True, "a whole number"),
        }
        for name, (kind, holds, wanted) in rules.items():
            value = getattr(self, name)
            if not ((value is None and kind is Integral) or (isinstance(value, kind) and holds(value))):
                raise UsageError(f"{name} must be {wanted}, not {value!r}")

    @property
    def steps(self) -> dict[str, float]:
        """The settings that change anything. With none, the likeliest token is taken."""
        found = {}
        if self.repetition_penalty != 1:
            found["repetition_penalty"] = _within_float32(self.repetition_penalty)
        if self.temperature:
            found["temperature"] = _within_float32(self.temperature)
            if self.top_k:
                found["top_k"] = min(self.top_k, 2**24)
            if self.top_p < 1:
                found["top_p"] = self.top_p
            if self.min_p:
                found["min_p"] = self.min_p
        return found


def likeliest(scores: Tensor) -> Tensor:
    """`argmax` of `[texts, vocabulary]`, or `NO_TOKEN` for a row whose largest is not finite.

    It goes in parts, so that a whole GPU shares the work on one row.
    """
    count = ceil_div(size := int(scores.shape[1]), _PART)
    parts = shapes.pad(scores, [(0, 0), (0, count * _PART - size)], constant_values=-math.inf)
    parts = parts.reshape(scores.shape[0], count, _PART)
    tops = parts.max(-1)
    part = tops.argmax(-1, keepdims=True)
    is_best = (creation.iota(count) == part) & (abs(tops) < math.inf)
    return maths.where(is_best, part * _PART + parts.argmax(-1), NO_TOKEN).max(-1)


def _kept(scores: Tensor, mass: Any, wanted: Tensor) -> Tensor:
    """The fewest of the highest scores whose `mass` is `wanted`. A search for the threshold needs no sort."""
    distances = abs(scores).bitcast(dtypes.uint32)  # in the same order, since no score is above 0
    found = creation.zeros((scores.shape[0], 1), dtypes.uint32)
    for shift in reversed(range(0, 32, _BITS)):
        tried = found + (creation.arange(1, 2**_BITS, dtype=dtypes.uint32) << shift)
        reached = maths.where(distances[:, None] < tried[..., None], mass, 0.0).sum(-1)
        found += (reached < wanted).sum(-1, keepdims=True, dtype=dtypes.uint32) << shift
    return maths.where(distances <= found, scores, -math.inf)


def chosen(logits: Tensor, steps: frozenset[str]) -> Tensor:
    """For `[texts, vocabulary]`. Each step is an input, as are each text's `history` and its random `key`."""
    setting = {name: creation.input(name, ()) for name in sorted(steps)}
    scores = logits.astype(dtypes.float32)
    if (penalty := setting.get("repetition_penalty")) is not None:
        history = creation.input("history", (logits.shape[0], "tokens"), dtypes.int64)
        is_seen = (
            creation.zeros(logits.shape, dtypes.bool_)
            .at[creation.iota(logits.shape[0])[:, None], history]
            .set(True)
        )
        scores = maths.where(is_seen, maths.where(scores < 0, scores * penalty, scores / penalty), scores)
    if "temperature" not in steps:
        return likeliest(scores)
    scores = (scores - scores.max(-1, keepdims=True)) / setting["temperature"]
    if "top_k" in steps:
        scores = _kept(scores, 1.0, setting["top_k"])
    if "top_p" in steps:
        shares = maths.exp(scores)
        wanted = maths.maximum(setting["top_p"] * shares.sum(-1, keepdims=True), 1)
        scores = _kept(scores, shares[:, None], wanted)
    if "min_p" in steps:
        scores = maths.where(maths.exp(scores) < setting["min_p"], -math.inf, scores)
    bits = random.bits(
        logits.shape[1:], "sampling", creation.input("key", (logits.shape[0], 1), dtypes.uint64)
    )
    uniform = ((bits >> 41).astype(dtypes.float32) + 0.5) * 2.0**-23
    return likeliest(scores - maths.log(-maths.log(uniform)))
