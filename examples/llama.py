"""The Llama family in gc.nn, and a decoder that keeps its keys and values on the device."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mistakes import Mistake
from model_files import read_settings
from numpy.typing import NDArray

import graphc as gc
from graphc import nn

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("*config.json", "tokenizer.json", "special_tokens_map.json", "*.jinja", "model*.safetensors*")
FAMILY = ("llama", "mistral", "qwen2")
DEFAULT_CONTEXT = 4096
# One wide product beats several, so these published layers are joined as they are loaded.
JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def positive(settings: Mapping[str, Any], name: str, kind: type = int, default: object = None) -> Any:
    number = default if settings.get(name) is None else settings[name]
    if type(number) not in (int, kind) or not number > 0:
        raise Mistake(f"config.json must give {name} as a positive {kind.__name__}, not {number!r}")
    return number


def rotary_frequencies(settings: Mapping[str, Any], head_dim: int) -> NDArray[np.float32]:
    """The angle by which each pair of a head's features turns from one position to the next."""
    scaling = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(scaling, dict):
        raise Mistake(f"config.json must give the rope settings as an object, not {scaling!r}")
    rope = {**settings, **scaling}
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise Mistake("the model has a partial_rotary_factor; this example turns all of a head's features")
    base = np.float32(positive(rope, "rope_theta", float, 10000))
    frequencies = 1 / base ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind in ("default", "dynamic"):  # the second differs only beyond max_position_embeddings
        return frequencies
    if kind not in ("linear", "llama3"):
        raise Mistake(f"the model's rope_type is {kind!r}; this example defines linear, dynamic and llama3")
    slowed = frequencies / positive(rope, "factor", float)
    if kind == "linear":
        return slowed
    # Pairs that made few turns over the first training's length are slowed, and those that made many are not.
    turns = frequencies * positive(rope, "original_max_position_embeddings") / (2 * np.pi)
    limits = [positive(rope, name, float) for name in ("low_freq_factor", "high_freq_factor")]
    kept = np.interp(turns, limits, [0, 1]).astype(np.float32)
    return kept * frequencies + (1 - kept) * slowed


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    inner_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    eps: float
    frequencies: NDArray[np.float32]
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Config:
        """From the contents of a config.json."""
        kind = settings.get("model_type")
        if kind not in FAMILY:
            raise Mistake(f"the model's model_type is {kind!r}; this example defines {', '.join(FAMILY)}")
        if settings.get("hidden_act", "silu") != "silu":
            raise Mistake(f"the model's hidden_act is {settings['hidden_act']!r}; this example defines silu")
        if settings.get("quantization_config"):
            raise Mistake("the model was quantized by another tool; use its float weights, with --bits")
        width, heads = positive(settings, "hidden_size"), positive(settings, "num_attention_heads")
        kv_heads = positive(settings, "num_key_value_heads", default=heads)
        head_dim = positive(settings, "head_dim", default=width // heads)
        if heads % kv_heads or head_dim % 2:
            raise Mistake(f"config.json has {heads} heads of {head_dim} on {kv_heads}, which do not pair up")
        positions = positive(settings, "max_position_embeddings")
        if settings.get("use_sliding_window", kind == "mistral"):  # within one window, nothing slides
            positions = min(positions, positive(settings, "sliding_window", default=positions))
        return cls(
            vocabulary=positive(settings, "vocab_size"),
            width=width,
            inner_width=positive(settings, "intermediate_size"),
            layers=positive(settings, "num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            positions=positions,
            eps=positive(settings, "rms_norm_eps", float, 1e-6),
            frequencies=rotary_frequencies(settings, head_dim),
            tied=bool(settings.get("tie_word_embeddings")),
            qkv_bias=bool(settings.get("attention_bias")) or kind == "qwen2",
            output_bias=bool(settings.get("attention_bias")),
            mlp_bias=bool(settings.get("mlp_bias")),
        )

    def context(self, wanted: int | None = None) -> int:
        """The most tokens that a text may have."""
        if wanted and wanted > self.positions:
            raise Mistake(f"the model takes a context of at most {self.positions} tokens, not {wanted}")
        return wanted or min(self.positions, DEFAULT_CONTEXT)


class Cache:
    """Every layer's keys and values for `length` positions, of which the first `past` are filled."""

    def __init__(self, length: int) -> None:
        self.length, self.past = length, gc.dim("past")
        self.updates: dict[gc.Tensor, gc.Tensor] = {}

    def extended(self, new: gc.Tensor) -> gc.Tensor:
        """All tokens so far, given the new ones as `[heads, tokens, dim]`. Each call has its own leaf."""
        heads, tokens, dim = new.shape
        leaf, end = gc.tensor(np.zeros((heads, self.length, dim), new.dtype)), self.past + tokens
        self.updates[leaf] = leaf.at[:, self.past : end].set(new)
        return self.updates[leaf][:, :end]


class Rotation:
    """Rotary positions for `tokens` tokens. Feature i and feature i + dim / 2 are a point that is turned."""

    def __init__(self, frequencies: NDArray[np.float32], first: Any, tokens: Any) -> None:
        positions = (gc.arange(tokens) + first).astype("float32")
        angles = positions[:, None, None] * np.stack([-frequencies, frequencies])
        self.cos, self.sin = gc.cos(angles), gc.sin(angles)

    def __call__(self, x: gc.Tensor, count: int) -> gc.Tensor:
        """`[heads, tokens, dim]` with the first `count` heads turned: one kernel for queries and keys."""
        halves = x.reshape(*x.shape[:-1], 2, x.shape[-1] // 2)
        turned = (halves * self.cos + gc.flip(halves, -2) * self.sin).astype(x.dtype)
        return gc.where(gc.arange(x.shape[0])[:, None, None, None] < count, turned, halves).reshape(x.shape)


# Attributes are named as the published weights are, but for those in JOINED.


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = config.heads, config.kv_heads, config.head_dim
        self.qkv_proj = nn.Linear(
            config.width, (self.heads + 2 * self.kv_heads) * self.head_dim, config.qkv_bias
        )
        self.o_proj = nn.Linear(self.heads * self.head_dim, config.width, config.output_bias)

    def forward(self, x: gc.Tensor, rotation: Rotation, cache: Cache | None) -> Any:
        qkv = self.qkv_proj(x).reshape(x.shape[0], self.heads + 2 * self.kv_heads, self.head_dim)
        q, kv = gc.split(rotation(qkv.swapaxes(0, 1), self.heads + self.kv_heads), [self.heads])
        k, v = gc.split(cache.extended(kv) if cache else kv, 2)
        return self.o_proj(gc.attention(q, k, v, causal=True).swapaxes(0, 1).flatten(1))


class Mlp(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(config.width, 2 * config.inner_width, config.mlp_bias)
        self.down_proj = nn.Linear(config.inner_width, config.width, config.mlp_bias)

    def forward(self, x: gc.Tensor) -> Any:
        gate, up = gc.split(self.gate_up_proj(x), 2, -1)
        return self.down_proj(gc.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.width, config.eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.width, config.eps)
        self.mlp = Mlp(config)

    def forward(self, x: gc.Tensor, rotation: Rotation, cache: Cache | None) -> Any:
        x = x + self.self_attn(self.input_layernorm(x), rotation, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """One text's token ids as the logits of what follows each of them."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocabulary, config.width)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, config.eps)
        self.lm_head = nn.Linear(config.width, config.vocabulary, bias=False)
        if config.tied:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids: gc.Tensor, cache: Cache | None = None, only_last: bool = False) -> Any:
        rotation = Rotation(self.config.frequencies, cache.past if cache else 0, ids.shape[0])
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x, rotation, cache)
        return self.lm_head(self.norm(x[-1][None] if only_last else x))

    def load_published(self, published: Mapping[str, Any]) -> None:
        """Load the weights of a LlamaForCausalLM."""
        weights = {name.removeprefix("model."): value for name, value in published.items()}
        for name, (whole, parts) in itertools.product(self.state_dict(), JOINED.items()):
            names = [name.replace(whole, part) for part in parts]
            if whole in name and weights.keys() >= set(names):
                weights[name] = np.concatenate([weights.pop(part) for part in names])
        self.load_state_dict({name: value for name, value in weights.items() if "inv_freq" not in name})


def read_config(folder: Path) -> Config:
    return Config.from_dict(read_settings(folder / "config.json", required=True))


def load(folder: Path, bits: int | None = None, head_bits: int | None = None) -> Llama:
    """The model in a folder of the hub's layout. `head_bits` sets the embeddings and the head apart."""
    config, weights = read_config(folder), gc.load_weights(folder)
    held = sum(value.size for value in weights.values())
    if (least := config.width * (config.vocabulary + config.layers * config.inner_width)) > held:
        raise Mistake(f"config.json describes over {least:,} weights, and {folder} holds only {held:,}")
    model = Llama(config)
    model.load_published(weights)
    if head_bits:
        nn.quantize(nn.ModuleList([model.embed_tokens, model.lm_head]), head_bits)
    return nn.quantize(model, bits) if bits else model


def weight_bytes(model: nn.Module) -> int:
    """Tied weights count once."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in set(model.state_dict().values()))


def chosen(logits: gc.Tensor, temperature: float, top_p: float) -> gc.Tensor:
    """The likeliest token; or one drawn from the fewest that hold `top_p` of the probability."""
    if temperature == 0:
        return logits.argmax()
    scores = (logits.astype("float32") - logits.max()) / max(temperature, 1e-30)  # less would round to 0
    if top_p < 1:
        ranked = gc.sort(scores, descending=True)
        shares = gc.softmax(ranked)
        lowest = gc.where(shares.cumsum() - shares < top_p, ranked, 0).min()
        scores = gc.where(scores >= lowest, scores, -np.inf)
    return gc.random.categorical(scores)


class Decoder:
    """One program, for prompts and single tokens alike. Only a token's id comes back from the device."""

    def __init__(
        self,
        model: Llama,
        context: int | None = None,
        temperature: float = 0,
        top_p: float = 1,
        **options: Any,
    ) -> None:
        """`context` is the most tokens that a text may have. The other options are `gc.compile`'s."""
        self.context = model.config.context(context)
        cache = Cache(self.context)
        logits = model(gc.input("ids", ("tokens",), "int64"), cache, only_last=True)[0]
        self.program = gc.compile(chosen(logits, temperature, top_p), updates=cache.updates, **options)
        self.cached: list[int] = []

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """The tokens that follow, until the context is full. What the cache holds is not run again."""
        if not prompt:
            raise Mistake("the prompt is empty")
        if len(prompt) >= self.context:
            raise Mistake(f"the prompt has {len(prompt)} tokens, and the context only {self.context}")
        differing = (at for at, (old, new) in enumerate(zip(self.cached, prompt)) if old != new)
        del self.cached[min(next(differing, self.context), len(prompt) - 1) :]
        fresh = list(prompt[len(self.cached) :])
        for _ in range(self.context - len(prompt)):
            token = int(self.program(ids=np.array(fresh), past=len(self.cached)))
            self.cached += fresh
            fresh = [token]
            yield token
