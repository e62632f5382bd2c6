"""RNN, GRU and LSTM. PyTorch would trace each step, which fixes the length; here they stay one op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from graphc.nn import recurrent
from graphc.pytorch.registry import lowers
from graphc.tensors import Tensor

_KINDS = {
    function: name.removeprefix("rnn_")
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for function in (getattr(torch, name), getattr(torch.ops.aten, name).input)
}

torch.library.define(
    "graphc::recurrent",
    "(str kind, Tensor x, Tensor[] state, Tensor[] weights, bool bias, int layers, bool both_ways, "
    "bool batch_first) -> Tensor[]",
)


@torch.library.register_fake("graphc::recurrent")  # type: ignore[untyped-decorator]
def _examples(
    kind: str, x: Any, state: Any, weights: Any, bias: bool, layers: int, both_ways: bool, first: bool
) -> Any:
    output = x.new_empty(*x.shape[:2], state[0].shape[-1] * (1 + both_ways))
    return [output, *(x.new_empty(part.shape) for part in state)]


class WholeRecurrentLayers(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            function not in _KINDS or kwargs or not isinstance(args[3], bool)
        ):  # a packed sequence has other ones
            return function(*args, **kwargs or {})
        x, state, weights, bias, layers, dropout, is_training, both_ways, batch_first = args
        if dropout and is_training:
            return function(*args)
        parts = list(state) if _KINDS[function] == "lstm" else [state]
        options = bias, layers, both_ways, batch_first
        return tuple(torch.ops.graphc.recurrent(_KINDS[function], x, parts, weights, *options))


@lowers("graphc.recurrent")
def layers(
    kind: str,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    bias: bool,
    count: int,
    both_ways: bool,
    batch_first: bool,
) -> list[Tensor]:
    features, width, hidden = (int(part.shape[-1]) for part in (weights[0], state[0], state[-1]))
    options: dict[str, Any] = {"bias": bias, "bidirectional": both_ways, "batch_first": batch_first}
    if kind == "lstm":
        layer: Any = recurrent.LSTM(features, hidden, count, proj_size=width * (width != hidden), **options)
    elif kind == "gru":
        layer = recurrent.GRU(features, hidden, count, **options)
    else:
        layer = recurrent.RNN(features, hidden, count, kind, **options)
    vars(layer).update(zip(layer.state_dict(), weights, strict=True))
    output, last = layer(x, state if kind == "lstm" else state[0])
    return [output, *(last if kind == "lstm" else [last])]
