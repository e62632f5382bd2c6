"""The model that every family is. Its layers have their published names, joined as Phi-3 joins them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphc.ir.dtypes import HALVES
from graphc.ir.structured import GATHER
from graphc.llm.cache import Cache
from graphc.llm.checkpoint import Checkpoint, holding
from graphc.llm.config import Config
from graphc.llm.rotary import Rotary, Rotation
from graphc.nn import Linear, Module, ModuleList
from graphc.nn.basic import linear
from graphc.nn.quantized_weight import QuantizedWeight
from graphc.tensors import Tensor, activations, maths, shapes, sorting
from graphc.tensors.attention import attention_after
from graphc.tensors.creation import full, iota, zeros
from graphc.tensors.operands import Operand, apply, as_tensor


def _alone(layers: Sequence[Linear]) -> Any:
    return layers[0] if len(layers) == 1 else ModuleList(layers)


def _results(layers: Module, *inputs: Tensor) -> Tensor:
    """Of one layer, or of several side by side."""
    return (
        shapes.concat([layer(*inputs) for layer in layers], -1)
        if isinstance(layers, ModuleList)
        else layers(*inputs)
    )


def _last(x: Tensor) -> Tensor:
    return x[:, -1][:, None]


def _picked(table: Tensor, rows: Tensor) -> Tensor:
    """With no index check, for which every write to the cache would wait."""
    if isinstance(table, QuantizedWeight):
        return table.of_leaves(lambda leaf: _picked(leaf, rows))
    return apply(GATHER, table, rows, axis=0)


class Attention(Module):
    def __init__(self, weights: Checkpoint, prefix: str, window: int) -> None:
        self.config = config = weights.config
        self.window, queries, keys = window, config.heads * config.head_dim, config.kv_heads * config.head_dim
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv_proj = _alone(weights.joined(prefix, "qkv_proj", parts, config.width))
        self.q_norm, self.k_norm = weights.optional_norms(prefix, ("q_norm", "k_norm"), config.head_dim)
        self.o_proj = weights.linear(f"{prefix}o_proj", queries, config.width)

    def forward(self, x: Tensor, rotation: Rotation | None, cache: Cache | None, only_last: bool) -> Any:
        config, turned = self.config, self.config.heads + self.config.kv_heads
        qkv = _results(self.qkv_proj, x).reshape(*x.shape[:2], turned + config.kv_heads, config.head_dim)
        both, v = shapes.split(qkv, [turned], 2)
        if self.q_norm and self.k_norm:
            q, k = shapes.split(both, [config.heads], 2)
            both = shapes.concat([self.q_norm(q), self.k_norm(k)], 2)
        q, k = shapes.split(rotation(both) if rotation else both, [config.heads], 2)
        q, past = _last(q) if only_last else q, cache.past if cache else zeros(x.shape[:1], "int64")
        if getattr(self.o_proj.weight, "activation_bits", None):  # beside that rounding, this is nothing
            k, v = k.astype("float16"), v.astype("float16")
        k, v = (
            x.astype(q.dtype)
            for x in (cache.extended(k, v) if cache else (k.swapaxes(1, 2), v.swapaxes(1, 2)))
        )
        before = (past + (x.shape[1] - q.shape[1]))[:, None, None, None]
        mixed = attention_after(q.swapaxes(1, 2), k, v, before, config.score_scale, self.window)
        return self.o_proj(mixed.swapaxes(1, 2).flatten(2))


def _gated(config: Config, gate: Tensor, up: Tensor) -> Tensor:
    return (
        activations.silu(gate) if config.activation == "silu" else activations.gelu(gate, config.activation)
    ) * up


class Mlp(Module):
    def __init__(self, weights: Checkpoint, prefix: str) -> None:
        self.config = config = weights.config
        parts = dict.fromkeys(("gate_proj", "up_proj"), config.inner_width)
        self.gate_up_proj = _alone(weights.joined(prefix, "gate_up_proj", parts, config.width))
        self.down_proj = weights.linear(f"{prefix}down_proj", config.inner_width, config.width)

    def forward(self, x: Tensor) -> Any:
        both = self.gate_up_proj
        if x.dtype not in HALVES or isinstance(both, ModuleList) or isinstance(both.weight, QuantizedWeight):
            return self.down_proj(_gated(self.config, *shapes.split(_results(both, x), 2, -1)))
        # As two products, the second has the gating as its epilogue. On a GPU, that keeps weights streaming.
        biases = [None] * 2 if both.bias is None else shapes.split(both.bias, 2)
        return self.down_proj(_gated(self.config, *map(linear, (x, x), shapes.split(both.weight, 2), biases)))


class PickedLinear(Linear):
    """Each row of `x` by the matrix that `picks` names for it."""

    def forward(self, x: Operand, picks: Tensor) -> Tensor:  # type: ignore[override]
        return linear(as_tensor(x, "experts")[:, None], _picked(self.weight, picks), None)[:, 0]


class Mixture(Module):
    """Each token goes to a few experts. Sorted by expert, neighbouring rows share their weights."""

    def __init__(self, weights: Checkpoint, prefix: str) -> None:
        self.config = config = weights.config
        self.gate = weights.router(f"{prefix}gate")

        def experts(whole: str, parts: Mapping[str, int], inputs: int) -> Any:
            stacks = weights.experts(f"{prefix}experts.", whole, parts, inputs)
            return _alone([holding(PickedLinear, stack) for stack in stacks])

        parts = dict.fromkeys(("gate_proj", "up_proj"), config.expert_width)
        self.gate_up_proj = experts("gate_up_proj", parts, config.width)
        self.down_proj = experts("down_proj", {"down_proj": config.width}, config.expert_width)

    def forward(self, x: Tensor) -> Tensor:
        tokens, each = x.flatten(0, 1), self.config.experts_for_a_token
        shares, experts = sorting.topk(
            activations.softmax(linear(tokens, self.gate, None).astype("float32")), each
        )
        if self.config.normalises_experts:
            shares /= shares.sum(-1, keepdims=True)
        order = sorting.argsort(experts.flatten())
        picks = _picked(experts.flatten(), order)
        both = _results(self.gate_up_proj, _picked(tokens, order // each), picks)
        inner = _gated(self.config, *shapes.split(both, 2, -1))
        results = _picked(self.down_proj(inner, picks), sorting.argsort(order).reshape(experts.shape))
        return (results * shares[..., None]).sum(1).astype(x.dtype).reshape(x.shape)


class Layer(Module):
    def __init__(self, weights: Checkpoint, number: int) -> None:
        prefix, config = f"layers.{number}.", weights.config
        self.input_layernorm = weights.norm(f"{prefix}input_layernorm", config.width)
        self.self_attn = Attention(weights, f"{prefix}self_attn.", config.layers[number].window)
        self.post_attention_layernorm = weights.norm(f"{prefix}post_attention_layernorm", config.width)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = weights.optional_norms(
            prefix, ("pre_feedforward_layernorm", "post_feedforward_layernorm"), config.width
        )
        kind: Callable[..., Module] = Mixture if f"{prefix}mlp.gate.weight" in weights else Mlp
        self.mlp = kind(weights, f"{prefix}mlp.")

    def forward(
        self, x: Tensor, rotation: Rotation | None, cache: Cache | None = None, only_last: bool = False
    ) -> Any:
        mixed = self.self_attn(self.input_layernorm(x), rotation, cache, only_last)
        x = _last(x) if only_last else x
        if self.pre_feedforward_layernorm and self.post_feedforward_layernorm:
            x = x + self.post_attention_layernorm(mixed)
            return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        x = x + mixed
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(Module):
    """Token ids, `[tokens]` or `[texts, tokens]`, as the logits of what follows each of them."""

    def __init__(self, weights: Checkpoint) -> None:
        self.config = config = weights.config
        self.embed_tokens, head = weights.embeddings_and_head()
        self.layers = ModuleList(Layer(weights, number) for number in range(len(config.layers)))
        self.norm, self.lm_head = weights.norm("norm", config.width), head
        weights.finish()

    def embedded(self, ids: Tensor, are_valid: bool = False) -> Tensor:
        assert self.norm.weight is not None
        rows: Tensor = _picked(self.embed_tokens.weight, ids) if are_valid else self.embed_tokens(ids)
        return rows.astype(self.norm.weight.dtype) * self.config.embedding_scale

    def rotations(self, ids: Tensor, cache: Cache | None = None) -> list[Rotation | None]:
        """For each layer."""
        positions = iota(ids.shape[1]) + (cache.past[:, None] if cache else zeros((1, 1), "int64"))
        lengths = cache.lengths if cache else full((1,), ids.shape[1], "int64")
        made: dict[Rotary | None, Rotation] = {
            rotary: Rotation(rotary, positions, lengths)
            for rotary in dict.fromkeys(layer.rotary for layer in self.config.layers)
            if rotary
        }
        return [made.get(layer.rotary) for layer in self.config.layers]

    def forward(self, ids: Operand, cache: Cache | None = None, only_last: bool = False) -> Any:
        if (ids := as_tensor(ids, "Transformer")).ndim == 1:
            return self(ids[None], cache, only_last)[0]
        x = self.embedded(ids, are_valid=cache is not None)  # a decoder checks its prompts
        for layer, rotation in zip(self.layers, self.rotations(ids, cache)):
            x = layer(x, rotation, cache, only_last and layer is self.layers[-1])
        logits, cap = self.lm_head(self.norm(x)), self.config.logit_cap
        return maths.tanh(logits / cap) * cap if cap else logits
