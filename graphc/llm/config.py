"""The families of model, as data over one decoder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphc.errors import FormatError, UsageError
from graphc.llm.rotary import Rotary, rotary_of
from graphc.llm.settings import Settings, listed, positive, section

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "tanh",
    "gelu_new": "tanh",
    "gelu": "none",
}
_ABSURD = 4096  # layers, or features in a head


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any]  # for what config.json leaves out, where those differ from llama's
    slides: Callable[[Settings, int], Any] = lambda settings, layer: False  # unless `layer_types` says


def _turns(settings: Settings, layer: int) -> bool:
    if settings.get("no_rope_layers") is not None:  # despite its name, 1 is a layer that turns
        return bool(listed(settings, "no_rope_layers", (int, bool), layer + 1)[layer])
    return (
        "no_rope_layer_interval" not in settings
        or (layer + 1) % positive(settings, "no_rope_layer_interval") != 0
    )


def _is_late(settings: Settings, layer: int) -> bool:
    return settings.get("max_window_layers") == 0 or layer >= positive(
        settings, "max_window_layers", default=28
    )


_COMMON = {"rope_theta": 10000, "rms_norm_eps": 1e-6, "hidden_act": "silu", "max_position_embeddings": 2048}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_position_embeddings": 32768}
_GEMMA = {
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "query_pre_attn_scalar": 256,
    "sliding_window": 4096, "rope_theta": 1e6, "rope_local_base_freq": 10000, "norm_offset": 1,
}  # fmt: skip
_SMOLLM = {
    "use_sliding_window": False, "no_rope_layer_interval": 4, "rope_theta": 2e6, "tie_word_embeddings": True,
    "max_position_embeddings": 32768,
}  # fmt: skip
# Biases, norms of queries and keys, norms after a block and experts are there if their weights are.
FAMILIES = {
    "llama": Family({}),
    "mistral": Family({"sliding_window": 4096, "max_position_embeddings": 131072}, lambda *_: True),
    "qwen2": Family(_QWEN, _is_late),
    "qwen3": Family(_QWEN | {"head_dim": 128}, _is_late),
    "qwen3_moe": Family(_QWEN | {"num_experts_per_tok": 8}, lambda *_: True),
    "gemma3_text": Family(
        _GEMMA, lambda settings, layer: (layer + 1) % positive(settings, "sliding_window_pattern", default=6)
    ),
    "phi3": Family(
        {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        lambda *_: True,
    ),
    "smollm3": Family(_SMOLLM, lambda settings, layer: not _turns(settings, layer)),
}


class LayerConfig(NamedTuple):
    window: int  # how many tokens each one sees, itself included; or 0 for all
    rotary: Rotary | None


def _rope(settings: Settings, slides: bool) -> dict[str, Any]:
    given = section(settings, "rope_parameters")
    scaling = section(settings, "rope_scaling")
    if settings["model_type"] == "gemma3_text":  # its sliding layers have a rotation of their own
        local = {"rope_theta": settings["rope_local_base_freq"]} | section(given, "sliding_attention")
        return {**settings, **(local if slides else section(given, "full_attention") | scaling)}
    rope = {**settings, **(scaling or given)}
    if settings["model_type"] == "phi3" and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
        rope["rope_type"] = "longrope"
    return rope | {
        name: settings[name] for name in ["original_max_position_embeddings"] if settings.get(name)
    }


def _layer(settings: Settings, family: Family, number: int, head_dim: int) -> LayerConfig:
    if settings.get("layer_types") is None or settings["model_type"] in (
        "llama",
        "mistral",
        "phi3",
        "qwen3_moe",
    ):
        slides = bool(family.slides(settings, number))
    else:
        kind = listed(settings, "layer_types", (str,), number + 1)[number]
        if kind not in ("sliding_attention", "full_attention"):
            raise FormatError(f"the model has a layer of {kind!r:.60}, which graphc lacks")
        slides = kind == "sliding_attention"
    has_window = slides and settings.get("use_sliding_window", True) and settings.get("sliding_window")
    return LayerConfig(
        positive(settings, "sliding_window") if has_window else 0,
        rotary_of(_rope(settings, slides), head_dim) if _turns(settings, number) else None,
    )


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    inner_width: int
    layers: tuple[LayerConfig, ...]
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    eps: float
    tied: bool
    activation: str  # "silu", or how GELU is approximated
    score_scale: float
    embedding_scale: float
    norm_offset: float  # which is added to the norms' weights
    logit_cap: float
    experts: int
    expert_width: int
    experts_for_a_token: int
    normalises_experts: bool

    @classmethod
    def from_dict(cls, given: Settings) -> Config:
        """From the contents of a config.json."""
        kind = given.get("model_type")
        if not isinstance(kind, str) or kind not in FAMILIES:
            raise FormatError(f"the model's model_type is {kind!r:.60}; graphc has {', '.join(FAMILIES)}")
        family = FAMILIES[kind]
        settings = {**_COMMON, **family.defaults, **given}
        activation = settings["hidden_activation" if kind == "gemma3_text" else "hidden_act"]
        if not isinstance(activation, str) or activation not in _ACTIVATIONS:
            raise FormatError(
                f"the model's hidden_act is {activation!r:.60}; graphc has {', '.join(_ACTIVATIONS)}"
            )
        if settings.get("quantization_config"):
            raise FormatError(
                "the model was quantized by another tool; use its float weights, or a GGUF file"
            )
        for name in ("use_bidirectional_attention", "attn_logit_softcapping"):
            if settings.get(name):
                raise FormatError(f"the model has {name}, which graphc lacks")

        def count(name: str, default: object = None) -> int:
            return positive(settings, name, int, default)  # type: ignore[no-any-return]

        width, heads, depth = count("hidden_size"), count("num_attention_heads"), count("num_hidden_layers")
        kv_heads, head_dim = count("num_key_value_heads", heads), count("head_dim", width // heads)
        if heads % kv_heads or head_dim % 2:
            raise FormatError(
                f"config.json has {heads} heads of {head_dim} on {kv_heads}, which do not pair up"
            )
        if max(depth, head_dim) > _ABSURD:
            raise FormatError(
                f"config.json describes {depth:,} layers with heads of {head_dim:,}, which is absurd"
            )
        experts = count("num_local_experts", settings.get("num_experts", 128)) if kind == "qwen3_moe" else 0
        return cls(
            vocabulary=count("vocab_size"),
            width=width,
            inner_width=count("intermediate_size"),
            layers=tuple(_layer(settings, family, number, head_dim) for number in range(depth)),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            positions=count("max_position_embeddings"),
            eps=positive(settings, "rms_norm_eps", float),
            tied=bool(settings.get("tie_word_embeddings")),
            activation=_ACTIVATIONS[activation],
            score_scale=positive(settings, "query_pre_attn_scalar", float, head_dim) ** -0.5,
            embedding_scale=width**0.5 if kind == "gemma3_text" else 1,
            norm_offset=float(bool(settings.get("norm_offset"))),
            logit_cap=(
                settings.get("final_logit_softcapping")
                and positive(settings, "final_logit_softcapping", float)
            )
            or 0,
            experts=experts,
            expert_width=experts and count("moe_intermediate_size", 768),
            experts_for_a_token=experts and min(count("num_experts_per_tok"), experts),
            normalises_experts=bool(settings.get("norm_topk_prob")),
        )

    def context(self, wanted: int | None = None) -> int:
        """The most tokens that a text may have."""
        if wanted is not None and not 0 < wanted <= self.positions:
            raise UsageError(
                f"the model takes a context of at least 1 and at most {self.positions} tokens, not {wanted}"
            )
        return wanted or self.positions
