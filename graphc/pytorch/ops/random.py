"""Random draws. They have PyTorch's distributions, but not its bits."""

from __future__ import annotations

from typing import Any

from graphc.ir import dtypes
from graphc.pytorch.ops.arguments import typed
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.tensors import Tensor, creation, random
from graphc.tensors.operands import widen


@lowers("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, creation.ones(x.shape, dtypes.bool_)
    kept = random.uniform(x.shape) >= p
    return widen(x) * kept * (1 / (1 - p) if p < 1 else 0), kept


def _bernoulli(p: Any, call: Call) -> Tensor:
    return random.uniform(call.shape) < typed(p, dtypes.float32)


lower_all(
    {
        "rand.default rand_like.default": lambda *ignored, call: random.uniform(call.shape, dtype=call.dtype),
        "randn.default randn_like.default": lambda *ignored, call: random.normal(
            call.shape, dtype=call.dtype
        ),
        "uniform": lambda x, low, high, *, call: random.uniform(call.shape, low, high, call.dtype),
        "normal_functional": lambda x, mean, std, *, call: random.normal(call.shape, mean, std, call.dtype),
        "bernoulli.default": lambda p, *, call: _bernoulli(p, call),
        "bernoulli": lambda x, p, *, call: _bernoulli(p, call),
    }
)
