"""A GPU's fused attention with dropout, whose backward op makes the mask again from a saved seed.

PyTorch and graphc make different masks of one seed, and either op might be left to PyTorch, as under
checkpointing. So both are first rewritten as ops that only graphc has, and the seed as a plain random draw.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from graphc.ir import dtypes
from graphc.ir.graph import replace
from graphc.pytorch.ops.attention import as_given, attention_gradients
from graphc.pytorch.registry import lowers
from graphc.tensors import Tensor
from graphc.tensors.attention import from_first_key
from graphc.tensors.attention_dropout import attention_with_dropout
from graphc.tensors.operands import cast, rebuilt

_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor seed, float p, bool causal, float? scale"
torch.library.define("graphc::attention_with_dropout", f"(Tensor like, {_ARGUMENTS}) -> Tensor")
torch.library.define(
    "graphc::attention_with_dropout_backward", f"(Tensor g, Tensor y, {_ARGUMENTS}) -> Tensor[]"
)
torch.library.register_fake("graphc::attention_with_dropout", lambda like, *rest: torch.empty_like(like))
torch.library.register_fake(
    "graphc::attention_with_dropout_backward",
    lambda g, y, *rest: [torch.empty_like(x) for x in rest[:4] if x is not None],
)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor, p: float, causal: bool, scale: Any
) -> Tensor:
    masks = from_first_key(None if mask is None else as_given(mask), causal, q.shape[-2], k.shape[-2])
    return attention_with_dropout(q, k, v, *masks, scale, p, cast(seed.flatten()[0], dtypes.uint64))[0]


lowers("graphc.attention_with_dropout")(lambda like, *arguments: _attention(*arguments))


@lowers("graphc.attention_with_dropout_backward")
def _backward(
    g: Tensor, y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any
) -> list[Tensor | None]:
    parts, node = attention_gradients(_attention, g, q, k, v, mask, *options)
    known = {node: y.reshape(node.shape).node}
    parts = rebuilt([*parts, y], lambda: replace([part.node for part in parts], known))
    return [*parts, None][: 3 + (mask is not None)]


def _named(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {item.name: item.default_value for item in op._schema.arguments}
    return defaults | dict(zip(defaults, args)) | dict(kwargs)


def _own_arguments(named: dict[str, Any], seed: Any) -> list[Any]:
    tensors = map(named.get, ("query", "key", "value", "attn_bias"))
    return [*tensors, seed, named["dropout_p"], named["is_causal"], named["scale"]]


def _rewritten(op: Any, seed_at: int, *args: Any, **kwargs: Any) -> Any:
    named = _named(op, args, kwargs)
    if not named["dropout_p"]:
        return NotImplemented
    y, *_ = results = list(op(**named | {"dropout_p": 0.0}))  # for their shapes and strides
    old = results[seed_at]
    seed = results[seed_at] = torch.randint(2**62, old.shape, device=y.device).to(old.dtype)
    like = torch.empty_strided(y.shape, y.stride(), dtype=y.dtype, device=y.device)
    return torch.ops.graphc.attention_with_dropout(like, *_own_arguments(named, seed)), *results[1:]


def _rewritten_backward(op: Any, *args: Any, **kwargs: Any) -> Any:
    named = _named(op, args, kwargs)
    if not named["dropout_p"]:
        return NotImplemented
    arguments = _own_arguments(named, named["philox_seed"])
    parts = torch.ops.graphc.attention_with_dropout_backward(args[0], named["out"], *arguments)
    if "grad_input_mask" not in named:
        return tuple(parts[:3])
    return *parts[:3], parts[3] if named["grad_input_mask"][3] and parts[3:] else None


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
for _kind, _seed_at in (("flash", 6), ("efficient", 2), ("cudnn", 6)):
    _op, _backward_op = (
        getattr(torch.ops.aten, f"_scaled_dot_product_{_kind}_attention{end}").default
        for end in ("", "_backward")
    )
    DECOMPOSITIONS[_op] = partial(_rewritten, _op, _seed_at)
    DECOMPOSITIONS[_backward_op] = partial(_rewritten_backward, _backward_op)
